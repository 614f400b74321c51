"""One tile of a tensor, as the bytes of each entry that holds it."""

import math

import numpy as np

from qconvert.dtypes import BLOCK_TYPES, NUMPY_TYPES, Bytes, Floats
from qconvert.errors import Refusal, refusal
from qconvert.keep.tally import Tally
from qconvert.kernels import floats
from qconvert.kernels.encode import encode
from qconvert.kernels.finite import all_finite
from qconvert.kernels.lattice import NF4_BLOCK, split_nf4
from qconvert.kernels.panel import thread_panel, whole_panels
from qconvert.memory import recent, scratch
from qconvert.plan import Entry
from qconvert.tensor import TILE_WEIGHTS, Tensor, may_be_infinite

# How many standard deviations a loss must stand clear of chance before it is made up. On a quantized base a loss
# is expected; on a float base there is none, unless the floats were once quantized.
_DOUBT_IF_FLOAT = 4.0
_SAMPLE_EVERY = 8 * TILE_WEIGHTS  # float outputs measure the update once in so many weights,
_SAMPLE_WEIGHTS = 1 << 16  # on about this many


class Tile:
    """Rows start..stop of a tensor. They are read once, however many types they are encoded as."""

    def __init__(self, tensor: Tensor, start: int, stop: int, keep_update: bool) -> None:
        self._tensor, self._start, self._rows, self._keep_update = tensor, start, stop - start, keep_update
        self._values: Floats | None = None
        self._parts: tuple[Floats, Floats] | None = None

    def encode(self, entry: Entry, out: Bytes) -> Tally:
        """Fill `out`, and measure how much of the update it holds. Block types must come before float types."""
        if entry.type in BLOCK_TYPES and entry.type != self._tensor.dtype:
            return self._as_blocks(entry, out.reshape(self._rows, -1))
        self._as_elements(entry, out)
        return self._sample(entry, out)

    def _read(self, tensor: Tensor, purpose: str) -> Floats:
        room = whole_panels(purpose, self._rows, tensor.width)
        tensor.read_into(self._start, room[: self._rows])
        return room

    def _read_values(self) -> Floats:
        if self._values is None:
            if self._parts and self._tensor.parts and self._tensor.parts.is_exact:
                self._values = np.add(*self._parts, out=scratch("values", self._parts[0].shape, np.float32))
            else:
                self._values = self._read(self._tensor, "values")
        return self._values

    def _as_blocks(self, entry: Entry, out: Bytes) -> Tally:
        tensor, importance = self._tensor, None
        if entry.importance is not None:
            matrix = self._start // tensor.matrix_rows if len(entry.importance) > 1 else 0
            importance = recent((entry, matrix), lambda: _usable(entry, matrix))
        doubt = 0.0 if self._keep_update else math.inf
        update: Floats | None = None
        if tensor.parts:
            self._parts = self._parts or (
                self._read(tensor.parts.base, "base"),
                self._read(tensor.parts.update, "update"),
            )
            values, update = self._parts
            doubt += 0 if tensor.parts.base.packing else _DOUBT_IF_FLOAT
        else:
            values = self._read_values()
            # Q8_0 is fine enough to keep an update unaided, and so stays ggml's to the byte.
            if self._keep_update and not tensor.packing and entry.type != "Q8_0" and tensor.width % NF4_BLOCK == 0:
                found = scratch("base", values.shape, np.float32), scratch("update", values.shape, np.float32)
                if self._parts or split_nf4(values, *found, thread_panel()):
                    values, update = self._parts = found
        error, *sums = encode(entry.type, values, out, importance, update, doubt)
        if not math.isfinite(error):
            raise self._not_finite(entry)
        return Tally(*sums) if tensor.parts else Tally()

    def _as_elements(self, entry: Entry, out: Bytes) -> None:
        if not (entry.type == self._tensor.dtype and self._tensor.copy_into(self._start, out)):
            values = self._read_values()[: self._rows]
            if entry.type in ("BF16", "F16"):
                floats.narrow(values, entry.type, out)
            else:
                out.view(NUMPY_TYPES[entry.type])[:] = values.reshape(-1)
        if entry.type in NUMPY_TYPES and not all_finite(out, entry.type):
            is_bound = may_be_infinite(entry.name, self._tensor) and not np.isnan(self._tensor.read()).any()
            if not is_bound:
                raise self._not_finite(entry)

    def _sample(self, entry: Entry, out: Bytes) -> Tally:
        """Measure the tiles that cross a multiple of `_SAMPLE_EVERY`, and let each stand for the rows up to the next."""
        tensor = self._tensor
        every = max(1, _SAMPLE_EVERY // tensor.width)
        marks = range(-(-self._start // every) * every, self._start + self._rows, every)
        if not (tensor.parts and marks):
            return Tally()
        count = min(self._rows, -(-_SAMPLE_WEIGHTS // tensor.width))
        first = (self._rows - count) // 2
        written = out.view(NUMPY_TYPES[entry.type]).reshape(self._rows, -1)[first : first + count]
        span = self._start + first, self._start + first + count
        tally = Tally.of(written.astype(np.float32), tensor.parts.base.read(*span), tensor.parts.update.read(*span))
        return tally * ((min(marks[-1] + every, tensor.rows) - marks[0]) / count)

    def _not_finite(self, entry: Entry) -> Refusal:
        with np.errstate(all="ignore"):
            largest = float(np.abs(self._read_values()).max())
        if math.isfinite(largest):
            message = f"`{entry.name}` holds {largest:.4g}, which overflows {entry.type}"
            return refusal("overflow", message, "write bf16 or f32, which have the range")
        hint = "check the base and the adapter with `qconvert verify`; if training diverged, use an earlier checkpoint"
        return refusal("not-finite", f"`{entry.name}` holds NaN or infinity", hint)


def _usable(entry: Entry, matrix: int) -> Floats:
    """Importances around 1, with a floor: a column that calibration never used must still be encoded."""
    assert entry.importance is not None
    importance = entry.importance[matrix].astype(np.float64)
    return np.maximum(importance / (importance.mean() or 1), 1e-4).astype(np.float32)
