"""Bringing an update through a block type whose grid the base's weights already lie on.

A base of 4-bit integers in groups of 32 goes into Q4_0 with no error, and every small update rounds back to it. The
encoder's own push (`kernels/steering.py`) is bounded by the rounding error, and so cannot help. Such a tile is encoded
again with each weight nudged along the update after the scales are set, by as much as brings the update.
"""

import math
from functools import partial

from qconvert.dtypes import Bytes, Floats
from qconvert.keep.making_up import make_up
from qconvert.keep.tally import Tally
from qconvert.kernels.encode import Keeping, encode_tiles
from qconvert.recipe import ABSENT, Recipe


def encode_merged(
    dtype: str, base: Recipe, width: int, out: Bytes, importance: Floats | None, update: Recipe, keeping: Keeping
) -> tuple[float, Tally]:
    """As `encode`. Returns the squared error, and how much of the update arrived."""

    def encode_rows(rows: slice, how: Keeping) -> list[tuple[float, Tally]]:
        values, change = (recipe._replace(order=recipe.order[rows]) for recipe in (base, update))
        sums = encode_tiles(dtype, values, width, out[rows], importance, change, how)
        return [(squares, Tally(arrived, energy)) for squares, arrived, energy in sums.tolist()]

    def nudge(rows: slice, plain: Tally, amount: float) -> float:
        lost = plain.energy - plain.arrived
        ((_, nudged),) = encode_rows(rows, Keeping(nudge=math.copysign(amount, lost)))
        return (nudged.arrived - plain.arrived) / lost

    all_squares, whole = 0.0, Tally()
    for index, (squares, tally) in enumerate(encode_rows(slice(None), keeping)):
        rows = slice(index * keeping.tile_rows, (index + 1) * keeping.tile_rows)
        if update.form != ABSENT and _is_astray(tally, squares / (len(out[rows]) * width), keeping.doubt):
            ((_, tally),) = encode_rows(rows, Keeping())
            if lost := tally.energy - tally.arrived:
                tally += Tally(lost * make_up(partial(nudge, rows, tally), first=16.0))
        all_squares += squares
        whole += tally
    return all_squares, whole


def _is_astray(tally: Tally, noise: float, doubt: float) -> bool:
    """`noise` is the mean squared rounding error."""
    chance = math.sqrt(noise * tally.energy)
    return tally.is_astray and doubt < math.inf and abs(tally.energy - tally.arrived) > (1 + doubt) * chance
