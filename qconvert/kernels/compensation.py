"""Error compensation inside the block encoder, which brings an adapter's update through it whole.

NF4 weights sit on 16 levels. An encoder fits its grid around those levels, and then rounds much of a small update
away, or sometimes inflates it. So the encoder is given the merged weights plus a gain times the update. Feedback sets
the gain again after every panel, from what has arrived so far, aiming to end the tile with nothing lost.
"""

import math
from typing import NamedTuple

import numpy as np

from qconvert.base.dtypes import Floats
from qconvert.kernels.floats import clamp
from qconvert.kernels.grids import Grid
from qconvert.kernels.jit import inline, step
from qconvert.kernels.lanes import LANES, absolute, fma, load, splat, store, total
from qconvert.kernels.panel import Panel, group_scale
from qconvert.kernels.search import extremes

_TOLERANCE = 0.015  # of a tile's update may be lost or gained before compensation starts
_RESPONSE = 0.55  # about how much of what is added arrives; the feedback makes up for the rest
_LARGEST_ENTRY = 0.06  # that is amplified in full, as a share of a step
_LARGEST_ADDITION = 0.5  # as a share of the rounding error, so that it adds little to that error
_TINY = 0.0025  # of the weights' size. Exact ties among 16-bit weights, which an update decides, inflate one this small
_LARGEST_BIAS = 0.75  # of a step: to the next code, and no further


class Compensation(NamedTuple):
    """When the encoder makes up for what it loses of an update."""

    significance: float = math.inf  # once the loss is so many standard deviations beyond chance: never, by default
    tile_rows: int = 1 << 40  # in each tile by itself, so that bytes do not depend on how jobs are cut
    seek_nf4: bool = False  # with no update given, take the residual from NF4's levels for one, where it is small
    bias: float = 0.0  # once the scales are set, round as if the update were larger by so many times itself


@step
def add_update(grid: Grid, panel: Panel, groups: int, share: float, gain: float, is_on: bool) -> tuple[float, float]:
    """Add `share` of the update, and `gain` times a part of it. Returns its energy, and its leverage: <part, update>.

    What an encoder keeps by itself is not in that part, or it would be inflated: the mean of a group, which an offset
    takes up, and whatever of an entry goes beyond a fraction of a step. Both weigh heavily in what a model does.
    """
    energy = leverage = splat(0)
    per_reach = np.float32(_LARGEST_ENTRY / grid.steps)
    for group in range(groups):
        first = group * grid.group_size * LANES
        last = first + grid.group_size * LANES
        mean = splat(0)
        if is_on and grid.has_offset:
            for at in range(first, last, 2 * LANES):
                mean += load(panel.update, at) + load(panel.update, at + LANES)
            mean *= np.float32(1 / grid.group_size)
        most = absolute(extremes(grid, panel.values, group)[1]) * per_reach if is_on else splat(0)
        for at in range(first, last, LANES):
            update = load(panel.update, at)
            part = clamp(update - mean, 0 - most, most)
            store(panel.values, at, fma(part, gain, fma(update, share, load(panel.values, at))))
            energy = fma(update, update, energy)
            leverage = fma(part, update, leverage)
    return total(energy), total(leverage)


@step
def mean_square(values: Floats, rows: int, columns: int) -> float:
    squares = splat(0)
    for at in range(0, columns * LANES, LANES):
        squares = fma(load(values, at), load(values, at), squares)
    return float(total(squares) / (rows * columns))


@inline
def dithered(gain: float, index: int) -> float:
    """The gain, plus up to an eighth of it, in the golden ratio's sequence.

    If an update's entries are all of one size, a single gain would move a whole class of weights or none.
    """
    return gain * (1 + (index * 40503 & 0xFFFF) / 0x80000)


@step
def add_bias(grid: Grid, panel: Panel, columns: int, bias: float) -> float:
    """Move the values along the update, once their scales are set. Returns the move's product with the update."""
    moved = splat(0)
    for column in range(columns):
        at = column * LANES
        most = absolute(group_scale(grid, panel.fields, column // grid.group_size)[0]) * _LARGEST_BIAS
        before, update = load(panel.values, at), load(panel.update, at)
        after = before + clamp(update * dithered(bias, column), 0 - most, most)
        store(panel.values, at, after)
        moved = fma(after - before, update, moved)
    return float(total(moved))


@inline
def is_significant(
    how: Compensation, lost: float, energy: float, weights_energy: float, noise: float, share: float
) -> bool:
    """Whether the loss so far matters. `noise` is the mean squared error, and `share` how much of the tile is done."""
    chance = math.sqrt(noise * energy)
    significance = 0.0 if energy < _TINY**2 * weights_energy else how.significance
    # Either the rate of loss is clearly too high, or the loss is already too much for the whole tile.
    return abs(lost) > min(_TOLERANCE * energy + 3 * chance, _TOLERANCE * energy / share) + significance * chance


@inline
def next_gain(lost: float, leverage: float, added: float, squares: float, done: int, panels: int) -> float:
    """The sums are over `done` of the `panels`: `added` of gain times leverage, and `squares` of squared errors."""
    per_panel = leverage / done
    natural_loss = (lost + _RESPONSE * added) / (leverage + 0.5 * per_panel)  # damped while there is little to go by
    catching_up = lost / (per_panel * (panels - done + 0.1))
    limit = _LARGEST_ADDITION * math.sqrt(squares / leverage)
    return min(max((natural_loss + catching_up) / _RESPONSE, -limit), limit)
