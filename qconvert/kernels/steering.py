"""Bringing an adapter's update through an encoder whole.

NF4 weights sit on 16 levels. An encoder fits its grid around those levels, and then rounds much of a small update
away, or sometimes inflates it. So the encoder is given the merged weights plus a push along the update, and after
every panel the push is set again from what has arrived so far, aiming to end the tile with nothing lost.
"""

import math

import numpy as np

from qconvert.base.dtypes import Floats
from qconvert.kernels.grids import Grid
from qconvert.kernels.jit import inline, step
from qconvert.kernels.lanes import LANES, absolute, fma, load, splat, store, total
from qconvert.kernels.panel import Panel, run_scale
from qconvert.kernels.search import clamp, extremes

_TOLERANCE = 0.015  # of a tile's update may be lost or gained before the push starts
_RESPONSE = 0.55  # about how much of a push arrives; the feedback makes up for the rest
_PUSHED_STEP = 0.06  # the largest entry that is pushed in full, as a share of a step
_LARGEST_PUSH = 0.5  # as a share of the rounding error, so that it adds little to that error
_TINY = 0.0025  # of the weights' size. Exact ties among 16-bit weights, which an update decides, inflate one this small
_LARGEST_NUDGE = 0.75  # of a step: to the next code, and no further


@step
def add_update(
    grid: Grid, panel: Panel, columns: int, share: float, push: float, may_push: bool
) -> tuple[float, float]:
    """Add `share` of the update to the values, and push it. Returns its energy, and its product with what was pushed.

    What an encoder keeps by itself is not pushed, or it would be inflated: the mean of a run, which an offset takes
    up, and whatever of an entry goes beyond a fraction of a step. Both weigh heavily in what a model does.
    """
    energy = leverage = splat(0)
    per_reach = np.float32(_PUSHED_STEP / grid.steps)
    for run in range(columns // grid.run):
        first, last, mean = run * grid.run * LANES, (run + 1) * grid.run * LANES, splat(0)
        if may_push and grid.has_offset:
            for at in range(first, last, 2 * LANES):
                mean += load(panel.update, at) + load(panel.update, at + LANES)
            mean *= np.float32(1 / grid.run)
        most = absolute(extremes(grid, panel.values, run)[1]) * per_reach if may_push else splat(0)
        for at in range(first, last, LANES):
            update = load(panel.update, at)
            pushed = clamp(update - mean, 0 - most, most)
            store(panel.values, at, fma(pushed, push, fma(update, share, load(panel.values, at))))
            energy, leverage = fma(update, update, energy), fma(pushed, update, leverage)
    return total(energy), total(leverage)


@step
def mean_square(values: Floats, rows: int, columns: int) -> float:
    squares = splat(0)
    for at in range(0, columns * LANES, LANES):
        squares = fma(load(values, at), load(values, at), squares)
    return float(total(squares) / (rows * columns))


@inline
def is_tiny(energy: float, weights_energy: float) -> bool:
    return energy < _TINY**2 * weights_energy


@inline
def varied(push: float, index: int) -> float:
    """The push, plus up to an eighth of it, in the golden ratio's sequence.

    If an update's entries are all of one size, a single push would move a whole class of weights or none.
    """
    return push * (1 + (index * 40503 & 0xFFFF) / 0x80000)


@step
def nudge_values(grid: Grid, panel: Panel, columns: int, nudge: float) -> float:
    """Move the values along the update, once their scales are set. Returns the move's product with the update."""
    moved = splat(0)
    for column in range(columns):
        at = column * LANES
        most = absolute(run_scale(grid, panel.fields, column // grid.run)[0]) * _LARGEST_NUDGE
        before, update = load(panel.values, at), load(panel.update, at)
        after = before + clamp(update * varied(nudge, column), 0 - most, most)
        store(panel.values, at, after)
        moved = fma(after - before, update, moved)
    return float(total(moved))


@inline
def needs_push(lost: float, energy: float, noise: float, share: float, doubt: float) -> bool:
    """Whether the loss so far matters, and stands `doubt` standard deviations clear of chance.

    `noise` is the mean squared rounding error, and `share` is how much of the tile is done.
    """
    chance = math.sqrt(noise * energy)
    # Either the rate of loss is clearly too high, or the loss is already too much for the whole tile.
    return abs(lost) > min(_TOLERANCE * energy + 3 * chance, _TOLERANCE * energy / share) + doubt * chance


@inline
def next_push(lost: float, leverage: float, pushed: float, squares: float, done: int, steps: int) -> float:
    """The sums are over `done` of `steps` panels: `pushed` of push times leverage, and `squares` of squared errors."""
    per_step = leverage / done
    natural_loss = (lost + _RESPONSE * pushed) / (leverage + 0.5 * per_step)  # damped while there is little to go by
    catching_up = lost / (per_step * (steps - done + 0.1))
    limit = _LARGEST_PUSH * math.sqrt(squares / leverage)
    return min(max((natural_loss + catching_up) / _RESPONSE, -limit), limit)
