"""Bringing an update through rounding to bf16 or f16.

A base's weights are values of the type, so an update of less than half a step rounds back to them. The rounding with
the least squared error that still keeps the update is, by a Lagrange multiplier, that of `value + push * update`. So
where rounding to nearest loses a tile's update, the one `push` is searched for that brings all of it.
"""

import numpy as np

from qconvert.base.dtypes import Bytes, Floats
from qconvert.base.memory import scratch
from qconvert.core.dora import DoraMerged
from qconvert.core.tally import Tally
from qconvert.core.tensor import Tensor
from qconvert.engine.keep.making_up import make_up
from qconvert.engine.keep.merges import Merges
from qconvert.kernels import floats
from qconvert.kernels.neighbours import Halves, dot, narrow_pushed, narrow_sum, narrow_values


def round_merged(tensor: Tensor, start: int, dtype: str, out: Bytes, keep_update: bool) -> Tally:
    """Fill `out` with one tile of a merged tensor, and measure how much of the update it holds."""
    assert tensor.parts
    parts = tensor.parts
    stop = start + out.size // 2 // tensor.width
    if parts.earlier:
        return _narrow_merges(tensor, start, stop, dtype, out, keep_update)
    if parts.is_exact:
        update = parts.update.read_scratch(start, stop, "merge update")
        tally = Tally(*narrow_sum(_as_stored(parts.base, start, stop, dtype), update, dtype, out))
        if not (keep_update and tally.is_distorted):
            return tally
        values = parts.base.read_scratch(start, stop, "merge base")
        values += update
    else:
        base, values = _base_and_values(tensor, start, stop)
        tally = Tally(*narrow_values(base, values, dtype, out))
        if not (keep_update and tally.is_distorted):
            return tally
        update = np.subtract(values, base, out=base)
    lost = tally.energy - tally.arrived
    return tally + Tally(_push(values, update, lost, tally.energy, dtype, out))


def _as_stored(base: Tensor, start: int, stop: int, dtype: str) -> Floats | Halves:
    halves = scratch("stored", ((stop - start) * base.width,), np.uint16)
    if base.dtype == dtype and base.copy_into(start, halves.view(np.uint8)):
        return halves
    return base.read_scratch(start, stop, "merge base")


def _base_and_values(tensor: Tensor, start: int, stop: int) -> tuple[Floats, Floats]:
    assert tensor.parts
    values = scratch("merge values", (stop - start, tensor.width), np.float32)
    if isinstance(tensor, DoraMerged):
        return tensor.read_with_base(start, values), values
    tensor.read_into(start, values)
    return tensor.parts.base.read_scratch(start, stop, "merge base"), values


def _narrow_merges(tensor: Tensor, start: int, stop: int, dtype: str, out: Bytes, keep_update: bool) -> Tally:
    """Of two merges, rounding may lose either. Only what is missing is pushed."""
    values = tensor.read_scratch(start, stop, "merge values")
    merges = Merges(tensor, start, stop)
    written = scratch("written", values.shape, np.float32)
    floats.narrow(values, dtype, out)
    floats.widen(out, dtype, written)
    tally = merges.tally(written)
    if not (keep_update and tally.is_distorted):
        return tally
    missing = merges.missing(written)
    if energy := dot(missing, missing):
        _push(values, missing, energy, energy, dtype, out)
    floats.widen(out, dtype, written)
    return merges.tally(written)


def _push(values: Floats, direction: Floats, wanted: float, energy: float, dtype: str, out: Bytes) -> float:
    """Round so that <out - nearest, direction> is as near to `wanted` as it can be. Returns that product."""
    unit = wanted / energy  # the push that would do if the type had no steps

    def attempt(push: float) -> float:
        return narrow_pushed(values, direction, push * unit, dtype, out) / wanted

    return wanted * make_up(attempt, first=2.0)
