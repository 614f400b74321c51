"""`qconvert.update`: what a merged folder remembers of its update, so that quantizing it later can keep it too.

The file is safetensors under a name that no loader looks for. For each merged tensor K it holds `K.left`
[matrices, rows, rank] and `K.right` [matrices, rank, width] in bf16. With DoRA, `K.gain` [rows] holds what the base's
rows were multiplied by before `left @ right` was added. The metadata has the format's version and,
for each K: whether its base was packed, the share of the update that the 16-bit weights hold, and two checksums
of those weights. A second merge into the folder appends its factors to the first's, along the rank.
"""

import json
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from qconvert.adapters.recalled import Change, Recalled, Record, change_of
from qconvert.base.dtypes import TORCH_NAMES
from qconvert.base.errors import Refusal
from qconvert.base.warning import warn
from qconvert.core.checkpoint import Checkpoint
from qconvert.core.lowrank import product
from qconvert.core.plan import DeferredFile, Entry, Outcome, WeightFile
from qconvert.core.stored import Stored
from qconvert.core.tensor import Tensor, base_of
from qconvert.core.views import reshape
from qconvert.formats.json_file import parse_object
from qconvert.formats.safetensors import read_header, weight_file

NAME = "qconvert.update"
VERSION = "1"
_PROBE_BYTES = 4096
_CHUNK_BYTES = 1 << 20


def plan_update_file(files: Sequence[WeightFile]) -> DeferredFile | None:
    """The update file for these shards."""
    updates = {entry: update for file in files for entry in file.entries if (update := change_of(entry.tensor))}
    if not updates:
        return None
    factors = [factor for entry, update in updates.items() for factor in _factor_entries(entry.name, update)]
    factors += [Entry(f"{entry.name}.gain", update.gain, "F32") for entry, update in updates.items() if update.gain]

    def update_file(records: Mapping[Entry, tuple[float, int, int]]) -> WeightFile:
        # Fields of fixed width, so that the plan knows the file's size.
        texts = {
            entry.name: f"{_base_kind(entry.tensor)} {kept:+.4f} {probe:08x} {whole:08x}"
            for entry, (kept, probe, whole) in records.items()
        }
        return weight_file(NAME, factors, {"qconvert.update": VERSION, "tensors": json.dumps(texts)})

    def write(folder: Path, outcomes: Mapping[Entry, Outcome], threads: int | None) -> None:
        from qconvert.engine.executor import run

        written = {name: tensor for file in files for name, tensor in read_header(folder / file.name)[0].items()}
        records = {}
        for entry in updates:
            outcome = outcomes[entry]
            share = outcome.tally.kept_of_all
            kept = 1 if share is None else min(max(share, 0), 2)
            records[entry] = kept, _probe(written[entry.name]), outcome.checksum
        run([update_file(records)], folder, threads, None, keep_update=False)

    return DeferredFile(NAME, update_file(dict.fromkeys(updates, (0, 0, 0))).nbytes, write)


def _base_kind(tensor: Tensor) -> str:
    return "packed" if tensor.parts and tensor.parts.base.packing else "float"


def _factor_entries(name: str, change: Change) -> list[Entry]:
    left, right = (reshape(factor, (-1, *factor.shape[-2:])) for factor in change.factors.factors())
    return [Entry(f"{name}.left", left, "BF16"), Entry(f"{name}.right", right, "BF16")]


def recall_update(checkpoint: Checkpoint) -> Checkpoint:
    """The checkpoint with its folder's update among its tensors' `parts`, if the update file is still true.

    Adapters may have been merged on top. They rename and share tensors, so these are found by identity.
    """
    path = checkpoint.folder / NAME
    if not path.is_file():
        return checkpoint
    if checkpoint.unmerged and any(tensor.packing for tensor in checkpoint.unmerged.values()):
        return checkpoint  # the new adapters were trained on these rounded weights, whatever they kept of the update
    try:
        records = _read_records(checkpoint.unmerged or checkpoint.tensors, path)
    except (Refusal, ValueError) as reason:
        why = reason.problems[0].message if isinstance(reason, Refusal) else reason
        warn(
            f"`{NAME}` in `{checkpoint.label}` is ignored: {why}. Rounding may lose part of the update that was merged "
            "there; converting from the original base and the adapter keeps it"
        )
        return checkpoint
    recalled: dict[Tensor, Tensor] = {}
    for tensor in checkpoint.tensors.values():
        record = records.get(base_of(tensor))
        recalled[tensor] = Recalled(tensor, record) if record else tensor
    return replace(checkpoint, tensors={name: recalled[tensor] for name, tensor in checkpoint.tensors.items()})


def _read_records(tensors: Mapping[str, Tensor], path: Path) -> dict[Tensor, Record]:
    factors, metadata = read_header(path)
    if metadata.get("qconvert.update") != VERSION:
        raise ValueError("it is in a format that this release does not know")
    changed = ValueError("the weights have changed since they were merged")
    written = path.stat().st_mtime_ns
    records: dict[Tensor, Record] = {}
    for name, text in parse_object(metadata.get("tensors", ""), "its record").items():
        base_kind, kept, probe, whole = str(text).split()
        stored = tensors.get(name)
        if stored and stored.packing:
            raise ValueError(f"the merged weights are packed as {stored.packing}")
        if not isinstance(stored, Stored) or stored.dtype not in TORCH_NAMES or _probe(stored) != int(probe, 16):
            raise changed
        # The update file is written last, so only a shard that is newer needs reading in full.
        if stored.file.modified > written and _checksum(stored) != int(whole, 16):
            raise changed
        left, right, gain = (factors.get(f"{name}.{part}") for part in ("left", "right", "gain"))
        if not (left and right and _fit(stored, left, right, gain) and 0 <= float(kept) <= 2):
            raise ValueError(f"its record of `{name}` is damaged")
        stack = stored.shape[:-2]
        update = product(reshape(left, stack + left.shape[1:]), reshape(right, stack + right.shape[1:]))
        records[stored] = Record(stored, Change(update, gain), float(kept), was_packed=base_kind == "packed")
    return records


def _fit(stored: Stored, left: Stored, right: Stored, gain: Stored | None) -> bool:
    if gain and (gain.shape, gain.dtype) != ((stored.rows,), "F32"):
        return False
    count = stored.rows // max(1, stored.matrix_rows)
    shapes = (count, stored.matrix_rows, left.width), (count, left.width, stored.width)
    return (left.shape, right.shape) == shapes and left.dtype == right.dtype == "BF16" and left.size * right.size > 0


def _probe(stored: Stored) -> int:
    return zlib.crc32(stored.byte_range(0, min(stored.nbytes, _PROBE_BYTES), "update file").data)


def _checksum(stored: Stored) -> int:
    from qconvert.kernels.finite import checksum

    starts = range(0, stored.nbytes, _CHUNK_BYTES)
    chunks = (stored.byte_range(at, min(at + _CHUNK_BYTES, stored.nbytes), "update file") for at in starts)
    return sum(map(checksum, chunks)) % 2**32
