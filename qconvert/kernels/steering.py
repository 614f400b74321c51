"""Bringing an adapter's update through an encoder whole.

NF4 weights sit on 16 levels. An encoder fits its grid around those levels, and then rounds much of a small update
away, or sometimes inflates it. So the encoder is given `base + (1 + push) * update`, and after every panel the push
is set again from what has arrived so far, aiming to end the tile with nothing lost. That minimizes the squared
error subject to keeping the update, whatever the block type.
"""

import math

import numpy as np

from qconvert.kernels.grids import Grid
from qconvert.kernels.jit import inline, step
from qconvert.kernels.lanes import LANES, fma, load, splat, store, total
from qconvert.kernels.panel import Panel

_TOLERANCE = 0.015  # of a tile's update may be lost or gained before the push starts
_RESPONSE = 0.55  # about how much of a push arrives; the feedback makes up for the rest
_LARGEST_PUSH = 0.5  # as a share of the rounding error, so that it adds little to that error


@step
def add_update(grid: Grid, panel: Panel, columns: int, share: float, push: float) -> tuple[float, float]:
    """Add `share` of the update to the values, and push it. Returns its energy, and the energy that was pushed.

    An offset takes up a run's mean in full, so that part is not pushed. It would be inflated by half, and it weighs
    heavily in a model, since activations seldom average zero.
    """
    energy = of_means = splat(0)
    for first in range(0, columns * LANES, grid.run * LANES):
        last, mean = first + grid.run * LANES, splat(0)
        if grid.has_offset:
            for at in range(first, last, 2 * LANES):
                mean += load(panel.update, at) + load(panel.update, at + LANES)
            mean *= np.float32(1 / grid.run)
        of_means, unpushed = fma(mean, mean, of_means), mean * -push
        for at in range(first, last, 2 * LANES):
            a, b = load(panel.update, at), load(panel.update, at + LANES)
            store(panel.values, at, load(panel.values, at) + fma(a, share + push, unpushed))
            store(panel.values, at + LANES, load(panel.values, at + LANES) + fma(b, share + push, unpushed))
            energy += fma(a, a, b * b)
    return total(energy), total(energy) - grid.run * total(of_means)


@inline
def needs_push(lost: float, energy: float, noise: float, share: float, doubt: float) -> bool:
    """Whether the loss so far matters, and stands `doubt` standard deviations clear of chance.

    `noise` is the mean squared rounding error, and `share` is how much of the tile is done.
    """
    chance = math.sqrt(noise * energy)
    # Either the rate of loss is clearly too high, or the loss is already too much for the whole tile.
    return abs(lost) > min(_TOLERANCE * energy + 3 * chance, _TOLERANCE * energy / share) + doubt * chance


@inline
def next_push(lost: float, energy: float, pushed: float, squares: float, done: int, steps: int) -> float:
    """`pushed` is the sum of push times energy, and `squares` of the squared errors, over `done` of `steps` panels."""
    per_step = energy / done
    natural_loss = (lost + _RESPONSE * pushed) / (energy + 0.5 * per_step)  # damped while there is little to go by
    catching_up = lost / (per_step * (steps - done + 0.1))
    limit = _LARGEST_PUSH * math.sqrt(squares / energy)
    return min(max((natural_loss + catching_up) / _RESPONSE, -limit), limit)
