"""Bringing an adapter's update through an encoder whole.

NF4 weights sit on 16 levels. An encoder fits its grid around those levels, and then rounds much of a small update
away, or sometimes inflates it. So the encoder is given `base + (1 + push) * update`, and after every panel the push
is set again from what has arrived so far, aiming to end the tile with nothing lost. That minimizes the squared
error subject to keeping the update, and it needs no knowledge of the block type.
"""

import math

from qconvert.kernels.jit import inline

_TOLERANCE = 0.015  # of a tile's update may be lost or gained before the push starts
_RESPONSE = 0.55  # about how much of a push arrives; the feedback makes up for the rest
_LARGEST_PUSH = 0.5  # as a share of the rounding error, so that it adds little to that error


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
