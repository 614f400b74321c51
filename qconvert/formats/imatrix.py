"""The importance matrices that `llama-imatrix` writes: the mean square of each input to each weight matrix.

As a GGUF, a matrix has `NAME.in_sum2` [experts, inputs] and `NAME.counts` [experts, 1]. The older `.dat` has an
int32 count of entries; for each, the name's length, the name, a call count, a value count and float32 values; and
then, optionally, the number of chunks and the data set's path. Experts follow each other in the values.
"""

import re
import struct
from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from qconvert.base.dtypes import Floats
from qconvert.base.errors import Refusal, fold_names, refusal, show_shape
from qconvert.base.limits import require_within
from qconvert.core.stored import InputFile
from qconvert.core.tensor import Tensor
from qconvert.formats.gguf_reader import MAX_TENSORS, is_gguf, read_gguf
from qconvert.formats.gguf_values import MAX_NAME_BYTES

MAX_BYTES = 1 << 31  # the file is held in memory; that of a 1T mixture of experts has 1.5 GB

_MAKE_ONE = "make one with `llama-imatrix -m MODEL.gguf -f TEXT -o imatrix.gguf`, from a GGUF of this model"


@dataclass(frozen=True)
class Imatrix:
    path: Path
    values: dict[str, Floats]  # by GGUF tensor name, flat
    dataset: str
    chunks: int

    def importance(self, tensors: Mapping[str, Tensor]) -> dict[str, Floats]:
        """A [matrices, width] array for each of `tensors` that this covers. One made for another model is refused."""
        found, misfits = {}, []
        for name, tensor in tensors.items():
            if (values := self.values.get(name)) is None:
                continue
            if tensor.size == values.size * tensor.matrix_rows:
                found[name] = values.reshape(-1, tensor.width)
            elif not name.endswith("token_embd.weight"):  # its inputs are token ids, and llama.cpp ignores it too
                misfits.append(name)
        if misfits:
            first = tensors[misfits[0]]
            raise refusal(
                "imatrix-shape",
                f"`{self.path}` does not fit {fold_names(misfits)}",
                _MAKE_ONE,
                expected=f"{show_shape((*first.shape[:-2], first.width))} values",
                found=str(self.values[misfits[0]].size),
            )
        if not found:
            raise refusal("imatrix-shape", f"`{self.path}` covers none of this model's tensors", _MAKE_ONE)
        return found

    def notes(self, searched: Sequence[str], names: Container[str]) -> list[str]:
        """What went unused or uncovered. `searched` are those of the model's `names` whose encoder takes weights."""
        if not searched:
            return ["the imatrix has no effect on this type"]
        notes = []
        # `llama-imatrix` leaves out the embeddings, and by default the head.
        if uncovered := [name for name in searched if name not in self.values and name.startswith("blk.")]:
            notes.append(f"the imatrix lacks {fold_names(uncovered, 2)}, which were quantized without it")
        if strangers := [name for name in self.values if name not in names]:
            notes.append(f"the imatrix may be another model's: this one has no {fold_names(strangers, 2)}")
        return notes

    def metadata(self) -> dict[str, Any]:
        """The keys that `llama-quantize` records, with file names where it has whole paths."""
        record = {
            "file": self.path.name.encode(errors="replace").decode(),
            "dataset": re.split(r"[/\\]", self.dataset)[-1],
            "entries_count": len(self.values),
            "chunks_count": self.chunks,
        }
        return {f"quantize.imatrix.{key}": value for key, value in record.items() if value}


def read_imatrix(path: Path) -> Imatrix:
    file = InputFile(path)
    require_within(file.size, MAX_BYTES, f"the size of `{path}`")
    with np.errstate(all="ignore"):
        imatrix = _from_gguf(path) if is_gguf(path) else _from_dat(file)
    if not imatrix.values:
        raise _not_imatrix(path, "it has no entries")
    if bad := [name for name, values in imatrix.values.items() if not (np.isfinite(values) & (values >= 0)).all()]:
        message = f"`{path}` has negative or non-finite values for {fold_names(bad)}"
        raise refusal("imatrix-values", message, f"{_MAKE_ONE}; if that was f16 and overflowed, use bf16 or q8_0")
    return imatrix


def _from_gguf(path: Path) -> Imatrix:
    source = read_gguf(path)
    values = {}
    for name in dict.fromkeys(name.rpartition(".")[0] for name in source.tensors):
        sums, counts = source.tensors.get(f"{name}.in_sum2"), source.tensors.get(f"{name}.counts")
        if sums is None or counts is None:
            raise _not_imatrix(path, f"it lacks the sums or the counts of `{name}`")
        if (sums.dtype, counts.dtype) != ("F32", "F32") or not sums.size or not counts.size or sums.size % counts.size:
            raise _not_imatrix(path, f"the sums and the counts of `{name}` do not go together")
        tokens = np.rint(counts.load()).reshape(-1, 1)
        # An expert that no token reached has no statistics, so its inputs count alike.
        values[name] = np.where(tokens == 0, np.float32(1), sums.load().reshape(len(tokens), -1) / tokens).ravel()
    datasets, chunks = source.metadata.get("imatrix.datasets"), source.metadata.get("imatrix.chunk_count")
    dataset = str(datasets[0]) if isinstance(datasets, list) and datasets else ""
    return Imatrix(path, values, dataset, chunks if type(chunks) is int and 0 <= chunks < 1 << 32 else 0)


def _from_dat(file: InputFile) -> Imatrix:
    position = 0

    def take(size: int) -> bytes:
        nonlocal position
        if size > file.size - position:
            raise _not_imatrix(file.path, "it ends early")
        position += size
        return file.read(position - size, size)

    def count(limit: int = (1 << 31) - 1) -> int:
        number: int = struct.unpack("<I", take(4))[0]
        if number > limit:
            raise _not_imatrix(file.path, f"the count at byte {position - 4} is {number:,}")
        return number

    values = {}
    for _ in range(count(MAX_TENSORS)):
        name = take(count(MAX_NAME_BYTES)).decode(errors="replace")
        calls = count()
        values[name] = np.frombuffer(take(4 * count()), "<f4") / np.float32(calls or 1)
    if position == file.size:
        return Imatrix(file.path, values, "", 0)
    chunks = count()
    return Imatrix(file.path, values, take(count(1 << 16)).decode(errors="replace"), chunks)


def _not_imatrix(path: Path, reason: str) -> Refusal:
    return refusal("imatrix-file", f"`{path}` is not an importance matrix: {reason}", _MAKE_ONE)
