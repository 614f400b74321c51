"""Some rows of a tensor, as the bytes of each entry that holds it."""

import math
from collections.abc import Iterator, Sequence
from functools import reduce

import numpy as np

from qconvert.base.dtypes import NUMPY_TYPES, Bytes, Floats, as_floats, byte_size
from qconvert.base.errors import Refusal, refusal
from qconvert.core.plan import Entry
from qconvert.core.tally import Tally
from qconvert.core.tensor import TILE_WEIGHTS, may_be_infinite
from qconvert.engine.compensation import balance_merges, encode_merged, round_merged
from qconvert.engine.merges import Merges
from qconvert.kernels import floats, operand
from qconvert.kernels.compensation import Compensation
from qconvert.kernels.finite import all_finite

JOB_BYTES = 9 << 19  # what a job reads, and what it writes, unless one tile is more: 8M weights of Q4_K

# How many standard deviations a loss must stand clear of chance before it is compensated. On a quantized base a
# loss is expected; on a float base there is none, unless the floats were once quantized.
_SIGNIFICANCE_IF_FLOAT = 4.0
_SAMPLE_EVERY = 8 * TILE_WEIGHTS  # float outputs that round nothing away measure the update once in so many weights,
_SAMPLE_WEIGHTS = 1 << 16  # on about this many


def row_ranges(entries: Sequence[Entry]) -> Iterator[tuple[int, int]]:
    """How to cut the work on the one tensor of these entries: as many tiles at once as fit in `JOB_BYTES`."""
    tensor = entries[0].tensor
    if not (tensor.size and all(entry.is_encoded for entry in entries)):
        return tensor.tiles()
    sources = (tensor.parts.base, tensor.parts.update) if tensor.parts else (tensor,)
    read = sum(source.operand_bits for source in sources) * tensor.width // 8
    written = sum(byte_size(entry.type, (tensor.width,)) for entry in entries)
    return tensor.tiles(joined=max(1, JOB_BYTES // (max(read, written) * tensor.tile_rows())))


def _may_lose_update(entry: Entry) -> bool:
    """A merged folder's own values go whole into their own type, and from bf16 into the finer f16."""
    parts = entry.tensor.parts
    if not (parts and entry.type in ("BF16", "F16")):
        return False
    is_as_stored = parts.earlier is parts.update and not parts.is_exact
    return not (is_as_stored and entry.tensor.dtype in (entry.type, "BF16"))


class Rows:
    """Rows start..stop of the one tensor of some entries. They are read once, for all of them."""

    def __init__(self, entries: Sequence[Entry], start: int, stop: int, keep_update: bool) -> None:
        self._tensor = entries[0].tensor
        self._start, self._stop = start, stop
        self._keep_update = keep_update
        self._values: Floats | None = None
        plain_types = [entry.type for entry in entries if not entry.is_encoded]
        if len(plain_types) == len(entries):
            return
        parts = self._tensor.parts
        sources = {"values": parts.base, "update": parts.update} if parts else {"values": self._tensor}
        shares_values = (parts.is_exact and "F32" in plain_types) if parts else bool(plain_types)
        if shares_values:
            arrays = [source.read(start, stop) for source in sources.values()]
            self._operands = [operand.floats(array) for array in arrays]
            self._values = reduce(np.add, arrays)
        else:
            self._operands = [source.operand(start, stop, purpose) for purpose, source in sources.items()]

    def encode(self, entry: Entry, out: Bytes) -> Tally:
        """Fill `out`, and measure how much of the update it holds."""
        if entry.is_encoded:
            return self._as_blocks(entry, out.reshape(self._stop - self._start, -1))
        if _may_lose_update(entry):
            tally = round_merged(self._tensor, self._start, entry.type, out, self._keep_update)
            if not math.isfinite(tally.arrived + tally.earlier_arrived):  # every written value is a term of these
                self._require_finite(entry, out)
            return tally
        self._as_elements(entry, out)
        self._require_finite(entry, out)
        return self._sample(entry, out)

    def _read_values(self) -> Floats:
        if self._values is None:
            self._values = self._tensor.read_scratch(self._start, self._stop, "floats")
        return self._values

    def _as_blocks(self, entry: Entry, out: Bytes) -> Tally:
        tensor, parts = self._tensor, self._tensor.parts
        importance = _normalized_importance(entry, self._start)
        how = Compensation()
        if self._keep_update:
            how = Compensation(
                significance=_SIGNIFICANCE_IF_FLOAT if parts and not parts.base.packing else 0.0,
                tile_rows=tensor.tile_rows(),
                # Q8_0 is fine enough to keep another tool's merge unaided, and so stays ggml's to the byte.
                seek_nf4=not tensor.packing and entry.type != "Q8_0",
            )
        update = self._operands[1] if parts else operand.NOTHING
        error, tally = encode_merged(entry.type, self._operands[0], update, tensor.width, importance, how, out)
        if not math.isfinite(error):
            raise self._not_finite(entry)
        if not parts:
            return Tally()
        if not parts.earlier:
            return tally
        if parts.earlier is parts.update:
            return Tally(earlier_arrived=tally.arrived, earlier_energy=tally.energy)
        tally = Tally()
        for start in range(self._start, self._stop, tensor.tile_rows()):
            tile = out[start - self._start :][: tensor.tile_rows()]
            tally += balance_merges(Merges(tensor, start, start + len(tile)), entry.type, importance, how, tile)
        return tally

    def _as_elements(self, entry: Entry, out: Bytes) -> None:
        if not (entry.type == self._tensor.dtype and self._tensor.copy_into(self._start, out)):
            values = self._read_values()
            if entry.type in ("BF16", "F16"):
                floats.narrow(values, entry.type, out)
            else:
                out.view(NUMPY_TYPES[entry.type])[:] = values.reshape(-1)

    def _require_finite(self, entry: Entry, out: Bytes) -> None:
        if entry.type in NUMPY_TYPES and not all_finite(out, entry.type):
            is_bound = may_be_infinite(entry.name, self._tensor) and not np.isnan(self._tensor.read()).any()
            if not is_bound:
                raise self._not_finite(entry)

    def _sample(self, entry: Entry, out: Bytes) -> Tally:
        """Measure the tiles that cross a multiple of `_SAMPLE_EVERY`, each standing for the rows up to the next."""
        tensor = self._tensor
        every = max(1, _SAMPLE_EVERY // tensor.width)
        marks = range(math.ceil(self._start / every) * every, self._stop, every)
        if not (tensor.parts and marks):
            return Tally()
        rows = self._stop - self._start
        count = min(rows, math.ceil(_SAMPLE_WEIGHTS / tensor.width))
        first = (rows - count) // 2
        written = as_floats(out.reshape(rows, -1)[first : first + count], entry.type)
        tally = Merges(tensor, self._start + first, self._start + first + count).tally(written)
        return tally * ((min(marks[-1] + every, tensor.rows) - marks[0]) / count)

    def _not_finite(self, entry: Entry) -> Refusal:
        with np.errstate(all="ignore"):
            largest = float(np.abs(self._read_values()).max())
        if math.isfinite(largest):
            message = f"`{entry.name}` holds {largest:.4g}, which overflows {entry.type}"
            return refusal("overflow", message, "write bf16 or f32, which have the range")
        hint = "check the base and the adapter with `qconvert verify`; if training diverged, use an earlier checkpoint"
        return refusal("not-finite", f"`{entry.name}` holds NaN or infinity", hint)


def _normalized_importance(entry: Entry, row: int) -> Floats | None:
    """Importances around 1, with a floor: a column that calibration never used must still be encoded."""
    if (given := entry.importance_at(row)) is None:
        return None
    importance = given.astype(np.float64)
    return np.array(np.maximum(importance / (importance.mean() or 1), 1e-4), np.float32)
