"""The search for the push that makes up what rounding lost of an update."""

import math
from collections.abc import Callable

_TOLERANCE = 0.005  # of what was lost
_MOST_TRIES = 24
_FASTEST_GROWTH = 16  # of the push, from one try to the next


def make_up(attempt: Callable[[float], float], first: float) -> float:
    """`attempt(push)` rounds again, and returns the share of the loss that this made up. The last attempt is the best.

    That share grows about as the square of the push, so the search is by secants on its root. Returns the share.
    """
    shares = {0.0: 0.0}
    before, push = 0.0, first
    for _ in range(_MOST_TRIES):
        shares[push] = attempt(push)
        if abs(shares[push] - 1) < _TOLERANCE:
            return shares[push]
        before, push = push, _next_push(shares, before, push)
    return attempt(min(shares, key=lambda tried: abs(shares[tried] - 1)))


def _next_push(shares: dict[float, float], before: float, last: float) -> float:
    low = max(push for push, share in shares.items() if share < 1)
    high = min((push for push, share in shares.items() if share > 1), default=math.inf)
    old_root, root = (math.sqrt(max(shares[push], 0)) for push in (before, last))
    secant = last + (1 - root) * (last - before) / (root - old_root) if root != old_root else math.inf
    if high == math.inf:
        return secant if low < secant < _FASTEST_GROWTH * low else _FASTEST_GROWTH * low
    return secant if low < secant < high else (low + high) / 2
