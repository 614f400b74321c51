"""Error compensation for a whole tile: measure how much of an update arrived, and round again until all of it does.

An update of less than half a step rounds back to a base whose weights are values of the type, as in bf16, or with
4-bit groups of 32 in Q4_0. The rounding with the least squared error that still keeps the update is, by a Lagrange
multiplier, that of `value + bias * update`, so that one bias is searched for. A block type seldom needs this, since
the encoder compensates as it goes (`kernels/compensation.py`), by as much as hides in its rounding error.
"""

import math
from collections.abc import Callable
from functools import partial

import numpy as np

from qconvert.base.dtypes import Bytes, Floats
from qconvert.base.memory import scratch
from qconvert.core.dora import DoraMerged
from qconvert.core.tally import Tally
from qconvert.core.tensor import Tensor
from qconvert.engine.merges import Merges
from qconvert.kernels.compensation import Compensation
from qconvert.kernels.decode import decode
from qconvert.kernels.encode import encode
from qconvert.kernels.floats import narrow, widen
from qconvert.kernels.operand import ABSENT, Operand, floats
from qconvert.kernels.rounding import dot, round_biased, round_nearest

_TOLERANCE = 0.005  # of what was lost
_MOST_ATTEMPTS = 24
_FASTEST_GROWTH = 16  # of the bias, from one attempt to the next
_LEFT_BY_ENCODER = 0.5  # where the encoder's own compensation works, it leaves less than this of a loss by chance
_BALANCING_ROUNDS = 3


def round_merged(tensor: Tensor, start: int, dtype: str, out: Bytes, keep_update: bool) -> Tally:
    """Fill `out` with one tile of a merged tensor in bf16 or f16, and measure how much of the update it holds."""
    assert tensor.parts
    parts = tensor.parts
    stop = start + out.size // 2 // tensor.width
    if parts.earlier:
        return _round_merges(tensor, start, stop, dtype, out, keep_update)
    if parts.is_exact:
        update = parts.update.read_scratch(start, stop, "merge update")
        halves = scratch("stored", update.shape, np.uint16)
        is_stored = parts.base.dtype == dtype and parts.base.copy_into(start, halves.reshape(-1).view(np.uint8))
        stored = halves if is_stored else parts.base.read_scratch(start, stop, "merge base")
        tally = Tally(*round_nearest(stored, update, dtype, out, is_merged=False))
        if not (keep_update and tally.is_distorted):
            return tally
        values = parts.base.read_scratch(start, stop, "merge base")
        values += update
    else:
        values = scratch("merge values", (stop - start, tensor.width), np.float32)
        if isinstance(tensor, DoraMerged):
            base = tensor.read_with_base(start, values)
        else:
            tensor.read_into(start, values)
            base = parts.base.read_scratch(start, stop, "merge base")
        tally = Tally(*round_nearest(base, values, dtype, out, is_merged=True))
        if not (keep_update and tally.is_distorted):
            return tally
        update = np.subtract(values, base, out=base)
    return tally + Tally(_round_along(values, update, tally.lost, tally.energy, dtype, out))


def _round_merges(tensor: Tensor, start: int, stop: int, dtype: str, out: Bytes, keep_update: bool) -> Tally:
    """Of two merges, rounding may lose either. Only what is missing is compensated."""
    values = tensor.read_scratch(start, stop, "merge values")
    merges = Merges(tensor, start, stop)
    written = scratch("written", values.shape, np.float32)
    narrow(values, dtype, out)
    widen(out, dtype, written)
    tally = merges.tally(written)
    if not (keep_update and tally.is_distorted):
        return tally
    missing = merges.missing(written)
    if energy := dot(missing, missing):
        _round_along(values, missing, energy, energy, dtype, out)
    widen(out, dtype, written)
    return merges.tally(written)


def _round_along(values: Floats, direction: Floats, lost: float, energy: float, dtype: str, out: Bytes) -> float:
    unit = lost / energy  # the bias that would do if the type had no steps
    return _search_bias(lambda bias: round_biased(values, direction, bias * unit, dtype, out), lost, first=2.0)


def encode_merged(
    dtype: str, base: Operand, update: Operand, width: int, importance: Floats | None, how: Compensation, out: Bytes
) -> tuple[float, Tally]:
    """As `encode`. Returns the squared error, and how much of the update arrived."""

    def encode_tile(rows: slice, bias: float) -> Tally:
        values, change = (operand._replace(order=operand.order[rows]) for operand in (base, update))
        sums = encode(dtype, values, change, width, importance, Compensation(bias=bias), out[rows])
        return Tally(*sums[0, 1:].tolist())

    def regained(rows: slice, plain: Tally, bias: float) -> float:
        return encode_tile(rows, math.copysign(bias, plain.lost)).arrived - plain.arrived

    sums = encode(dtype, base, update, width, importance, how, out)
    whole = Tally()
    for index, (squares, arrived, energy) in enumerate(sums.tolist()):
        rows = slice(index * how.tile_rows, (index + 1) * how.tile_rows)
        tally = Tally(arrived, energy)
        if update.form != ABSENT and tally.is_distorted and how.significance < math.inf:
            chance = math.sqrt(squares / (len(out[rows]) * width) * energy)
            if abs(tally.lost) > (_LEFT_BY_ENCODER + how.significance) * chance:
                tally = encode_tile(rows, bias=0.0)
                tally += Tally(_search_bias(partial(regained, rows, tally), tally.lost, first=16.0))
        whole += tally
    return float(sums[:, 0].sum()), whole


def balance_merges(merges: Merges, dtype: str, importance: Floats | None, how: Compensation, out: Bytes) -> Tally:
    """Measure each of two merges in an encoded tile, and encode it again while either is distorted.

    The encoder compensates their sum. The earlier one lies in the stored weights as whole steps of their type, so it
    can arrive more readily than the latest, and at its cost.
    """
    written = scratch("written", merges.base.shape, np.float32)
    decode(dtype, out, written)
    tally = merges.tally(written)
    target = merges.base
    for _ in range(_BALANCING_ROUNDS):
        if not (tally.is_distorted and how.significance < math.inf):
            break
        target = target + merges.missing(written)
        encode_merged(dtype, floats(target), floats(merges.update), target.shape[1], importance, how, out)
        decode(dtype, out, written)
        tally = merges.tally(written)
    return tally


def _search_bias(attempt: Callable[[float], float], lost: float, first: float) -> float:
    """`attempt(bias)` rounds again, and returns what that regains. The last attempt, which is returned, is the best.

    What is regained grows about as the square of the bias, so the search is by secants on its root.
    """
    if not lost:
        return 0.0
    shares = {0.0: 0.0}
    before, bias = 0.0, first
    for _ in range(_MOST_ATTEMPTS):
        shares[bias] = attempt(bias) / lost
        if abs(shares[bias] - 1) < _TOLERANCE:
            return shares[bias] * lost
        before, bias = bias, _next_bias(shares, before, bias)
    return attempt(min(shares, key=lambda tried: abs(shares[tried] - 1)))


def _next_bias(shares: dict[float, float], before: float, last: float) -> float:
    low = max(bias for bias, share in shares.items() if share < 1)
    high = min((bias for bias, share in shares.items() if share > 1), default=math.inf)
    old_root, root = (math.sqrt(max(shares[bias], 0)) for bias in (before, last))
    secant = last + (1 - root) * (last - before) / (root - old_root) if root != old_root else math.inf
    if high == math.inf:
        return secant if low < secant < _FASTEST_GROWTH * low else _FASTEST_GROWTH * low
    return secant if low < secant < high else (low + high) / 2
