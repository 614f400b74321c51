"""Bringing an update through a block type where the encoder's own push (`kernels/steering.py`) does not."""

import math
from functools import partial

import numpy as np

from qconvert.base.dtypes import Bytes, Floats
from qconvert.base.memory import scratch
from qconvert.core.tally import Tally
from qconvert.engine.keep.making_up import make_up
from qconvert.engine.keep.merges import Merges
from qconvert.kernels.decode import decode
from qconvert.kernels.encode import Keeping, encode_tiles
from qconvert.kernels.operand import ABSENT, Operand, floats

_BEYOND_STEERING = 0.5  # a push that works leaves less than this of the loss that chance would give
_BALANCING_ROUNDS = 3


def encode_merged(
    dtype: str, base: Operand, width: int, out: Bytes, importance: Floats | None, update: Operand, keeping: Keeping
) -> tuple[float, Tally]:
    """As `encode`. Returns the squared error, and how much of the update arrived.

    A base of 4-bit integers in groups of 32 goes into Q4_0 with no error, and every small update rounds back to it.
    The push is bounded by the rounding error, and so cannot help. Such a tile is encoded again with each weight nudged
    along the update after the scales are set, by as much as brings the update.
    """

    def encode_rows(rows: slice, how: Keeping) -> list[tuple[float, Tally]]:
        values, change = (operand._replace(order=operand.order[rows]) for operand in (base, update))
        sums = encode_tiles(dtype, values, width, out[rows], importance, change, how)
        return [(squares, Tally(arrived, energy)) for squares, arrived, energy in sums.tolist()]

    def nudge(rows: slice, plain: Tally, amount: float) -> float:
        lost = plain.energy - plain.arrived
        ((_, nudged),) = encode_rows(rows, Keeping(nudge=math.copysign(amount, lost)))
        return (nudged.arrived - plain.arrived) / lost

    all_squares, whole = 0.0, Tally()
    for index, (squares, tally) in enumerate(encode_rows(slice(None), keeping)):
        rows = slice(index * keeping.tile_rows, (index + 1) * keeping.tile_rows)
        if update.form != ABSENT and _is_distorted(tally, squares / (len(out[rows]) * width), keeping.doubt):
            ((_, tally),) = encode_rows(rows, Keeping())
            if lost := tally.energy - tally.arrived:
                tally += Tally(lost * make_up(partial(nudge, rows, tally), first=16.0))
        all_squares += squares
        whole += tally
    return all_squares, whole


def balance_merges(merges: Merges, dtype: str, out: Bytes, importance: Floats | None, keeping: Keeping) -> Tally:
    """Measure each of two merges in an encoded tile, and encode it again while either is astray.

    The encoder steers their sum. The earlier one lies in the stored weights as whole steps of their type, so it can
    arrive more readily than the latest, and at its cost.
    """
    written = scratch("written", merges.base.shape, np.float32)
    decode(dtype, out, written)
    tally, aim = merges.tally(written), merges.base
    for _ in range(_BALANCING_ROUNDS if keeping.doubt < math.inf else 0):
        if not tally.is_distorted:
            break
        aim = aim + merges.missing(written)
        encode_merged(dtype, floats(aim), aim.shape[1], out, importance, floats(merges.update), keeping)
        decode(dtype, out, written)
        tally = merges.tally(written)
    return tally


def _is_distorted(tally: Tally, noise: float, doubt: float) -> bool:
    """`noise` is the mean squared rounding error."""
    chance = math.sqrt(noise * tally.energy)
    return (
        tally.is_distorted
        and doubt < math.inf
        and abs(tally.energy - tally.arrived) > (_BEYOND_STEERING + doubt) * chance
    )
