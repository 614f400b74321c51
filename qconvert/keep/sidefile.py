"""`qconvert.update`: what a merged folder remembers of its update, so that quantizing it later can keep it too.

The file is safetensors under a name that no loader looks for. For each merged tensor K it holds `K.left`
[matrices, rows, rank] and `K.right` [matrices, rank, width] in bf16. With DoRA, `K.gain` [rows] holds what the base's
rows were multiplied by before `left @ right` was added. The metadata has the format's version and,
for each K: whether its base was packed, the share of the update that the 16-bit weights hold, and two checksums
of those weights.
"""

import json
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from qconvert.adapters.dora import DoraUpdate
from qconvert.checkpoint import Checkpoint
from qconvert.dtypes import TORCH_NAMES, Bytes, Floats
from qconvert.errors import Refusal
from qconvert.formats.json_file import parse_object
from qconvert.formats.safetensors import read_header, weight_file
from qconvert.formats.stored import Stored
from qconvert.lowrank import LowRank, Merged
from qconvert.memory import recent
from qconvert.plan import Entry, Epilogue, Outcome, WeightFile
from qconvert.tensor import Parts, Tensor, pieces
from qconvert.views import Computed

NAME = "qconvert.update"
VERSION = "1"
_PROBE_BYTES = 4096
_CHUNK_BYTES = 1 << 20


def plan_side_file(files: Sequence[WeightFile]) -> Epilogue | None:
    """The side file for these shards."""
    updates = {entry: update for file in files for entry in file.entries if (update := _low_rank(entry.tensor))}
    if not updates:
        return None
    factors = [factor for entry, update in updates.items() for factor in _factor_entries(entry.name, update)]
    for entry in updates:
        if entry.tensor.parts and isinstance(dora := entry.tensor.parts.update, DoraUpdate):
            factors.append(Entry(f"{entry.name}.gain", _gain_of(dora), "F32"))

    def side_file(records: Mapping[Entry, tuple[float, int, int]]) -> WeightFile:
        # Fields of fixed width, so that the plan knows the file's size.
        texts = {
            entry.name: f"{_base_kind(entry.tensor)} {kept:+.4f} {probe:08x} {whole:08x}"
            for entry, (kept, probe, whole) in records.items()
        }
        return weight_file(NAME, factors, {"qconvert.update": VERSION, "tensors": json.dumps(texts)})

    def write(folder: Path, outcomes: Mapping[Entry, Outcome], threads: int | None) -> None:
        from qconvert.executor import run

        written = {name: tensor for file in files for name, tensor in read_header(folder / file.name)[0].items()}
        records = {}
        for entry in updates:
            outcome = outcomes[entry]
            kept = 1 if outcome.tally.kept is None else min(max(outcome.tally.kept, 0), 2)
            records[entry] = kept, _probe(written[entry.name]), outcome.checksum
        run([side_file(records)], folder, threads, None, keep_update=False)

    return Epilogue(NAME, side_file(dict.fromkeys(updates, (0, 0, 0))).nbytes, write)


def _base_kind(tensor: Tensor) -> str:
    return "packed" if tensor.parts and tensor.parts.base.packing else "float"


def _low_rank(tensor: Tensor) -> LowRank | None:
    if not (tensor.parts and tensor.size):
        return None
    update = tensor.parts.update.low_rank if isinstance(tensor.parts.update, DoraUpdate) else tensor.parts.update
    return update if isinstance(update, LowRank) and update.shape == tensor.shape else None


def _gain_of(dora: DoraUpdate) -> Tensor:
    return Computed((dora.rows,), "F32", lambda _, out: np.copyto(out, dora.row_gain()))


def _factor_entries(name: str, update: LowRank) -> list[Entry]:
    def entry(side: str, rows: int, width: int) -> Entry:
        def fill(start: int, out: Floats) -> None:
            for index, first, part in pieces(start, len(out), rows):
                out[part] = getattr(update, side)(index)[first : first + part.stop - part.start]

        return Entry(f"{name}.{side}", Computed((update.rows // update.matrix_rows, rows, width), "F32", fill), "BF16")

    return [entry("left", update.matrix_rows, update.rank), entry("right", update.rank, update.width)]


def recall_update(checkpoint: Checkpoint) -> Checkpoint:
    """The checkpoint with `parts` on its merged tensors, if its folder has a side file that is still true."""
    path = checkpoint.folder / NAME
    if not path.is_file() or checkpoint.adapter_folders:
        return checkpoint
    try:
        recalled = _recall(checkpoint, path)
    except (Refusal, ValueError) as reason:
        why = reason.problems[0].message if isinstance(reason, Refusal) else reason
        return replace(checkpoint, notes=(*checkpoint.notes, f"`{NAME}` is ignored: {why}"))
    return replace(checkpoint, tensors=checkpoint.tensors | recalled)


def _recall(checkpoint: Checkpoint, path: Path) -> dict[str, Tensor]:
    factors, metadata = read_header(path)
    if metadata.get("qconvert.update") != VERSION:
        raise ValueError("it is in a format that this release does not know")
    changed = ValueError("the weights have changed since they were merged")
    written = path.stat().st_mtime_ns
    recalled: dict[str, Tensor] = {}
    for name, text in parse_object(metadata.get("tensors", ""), "its record").items():
        base_kind, kept, probe, whole = str(text).split()
        stored, left, right = checkpoint.tensors.get(name), factors.get(f"{name}.left"), factors.get(f"{name}.right")
        if not isinstance(stored, Stored) or stored.dtype not in TORCH_NAMES or _probe(stored) != int(probe, 16):
            raise changed
        # The side file is written last, so only a shard that is newer needs reading in full.
        if stored.file.modified > written and _checksum(stored) != int(whole, 16):
            raise changed
        gain = factors.get(f"{name}.gain")
        if not (left and right and _fit(stored, left, right, gain) and 0 <= float(kept) <= 2):
            raise ValueError(f"its record of `{name}` is damaged")
        recalled[name] = _Recalled(stored, left, right, gain, float(kept), base_kind == "packed")
    return recalled


def _fit(stored: Stored, left: Stored, right: Stored, gain: Stored | None) -> bool:
    if gain and (gain.shape, gain.dtype) != ((stored.rows,), "F32"):
        return False
    count, rank = stored.rows // max(1, stored.matrix_rows), left.width
    shapes = (count, stored.matrix_rows, rank), (count, rank, stored.width)
    return (left.shape, right.shape) == shapes and left.dtype == right.dtype == "BF16" and left.size * right.size > 0


def _probe(stored: Stored) -> int:
    return zlib.crc32(stored.byte_range(0, min(stored.nbytes, _PROBE_BYTES), "side file").data)


def _checksum(stored: Stored) -> int:
    from qconvert.kernels.finite import checksum

    starts = range(0, stored.nbytes, _CHUNK_BYTES)
    chunks = (stored.byte_range(at, min(at + _CHUNK_BYTES, stored.nbytes), "side file") for at in starts)
    return sum(map(checksum, chunks)) % 2**32


class _Recalled(Tensor):
    """The stored values, which hold the share `kept` of their update."""

    def __init__(
        self, stored: Stored, left: Stored, right: Stored, gain: Stored | None, kept: float, was_packed: bool
    ) -> None:
        super().__init__(stored.shape, stored.dtype)
        self._stored = stored

        def update(scale: float) -> Tensor:
            product = LowRank(self.shape, left.width, lambda i: scale * _matrix(left, i), lambda i: _matrix(right, i))
            if gain is None:
                return product

            def fill(start: int, out: Floats) -> None:
                """values = gain * base + product, so values - base = ((gain - 1) * values + product) / gain."""
                gains = recent(gain, gain.array)[start : start + len(out), None]
                stored.read_into(start, out)
                out *= scale * (gains - 1)
                product.read_into(start, out, add=True)
                out /= np.where(gains == 0, np.inf, gains)

            return Computed(self.shape, "F32", fill)

        base = Computed(self.shape, self.dtype, Merged(stored, update(-kept)).read_into)
        base.packing = "packed" if was_packed else None
        self.parts = Parts(base, update(1), is_exact=False)

    def read_into(self, start: int, out: Floats) -> None:
        self._stored.read_into(start, out)

    def copy_into(self, start: int, out: Bytes) -> bool:
        return self._stored.copy_into(start, out)


def _matrix(stack: Stored, index: int) -> Floats:
    return stack.read(index * stack.matrix_rows, (index + 1) * stack.matrix_rows)
