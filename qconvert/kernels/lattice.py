"""Finding the update in weights that another tool merged from an NF4 base.

Such weights are NF4's 16 levels, times a scale for each 64, plus something small. The nearest levels and their
least-squares scale give the base back, and the rest is the update with its 16-bit rounding.
"""

import numpy as np

from qconvert.dtypes import Floats
from qconvert.kernels.grids import SPAN
from qconvert.kernels.jit import kernel
from qconvert.kernels.lanes import LANES, absolute, fma, load, lookup, maximum, splat, store, total
from qconvert.kernels.nibbles import NF4_LEVELS
from qconvert.kernels.panel import Panel, turn_in, turn_out
from qconvert.kernels.search import inverse, midpoints, nearest_level

NF4_BLOCK = 64
_MIDPOINTS = midpoints(NF4_LEVELS)
# Ordinary weights lie about 0.03 of their block's largest away from the levels, as a root mean square.
_CLOSE = np.float32(0.022**2)


@kernel
def split_nf4(values: Floats, base: Floats, update: Floats, panel: Panel) -> bool:
    """Take `values` apart into `base` and `update`, unless the first panel shows ordinary weights.

    All hold whole panels, and their width is a multiple of `NF4_BLOCK`.
    """
    for top in range(0, len(values), LANES):
        for left in range(0, values.shape[1], SPAN):
            columns = min(SPAN, values.shape[1] - left)
            turn_in(values, top, left, columns, panel.values)
            distance = splat(0)
            for first in range(0, columns * LANES, NF4_BLOCK * LANES):
                block = range(first, first + NF4_BLOCK * LANES, LANES)
                peak = sum_ll = sum_lx = squares = splat(0)
                for at in block:
                    peak = maximum(peak, absolute(load(panel.values, at)))
                per_peak = inverse(peak)
                for at in block:
                    x = load(panel.values, at)
                    level = lookup(NF4_LEVELS, nearest_level(_MIDPOINTS, -0.72, 0.1, x * per_peak))
                    sum_ll, sum_lx = fma(level, level, sum_ll), fma(level, x, sum_lx)
                    store(panel.update, at, level)
                scale = sum_lx * inverse(sum_ll)
                for at in block:
                    on_level = load(panel.update, at) * scale
                    rest = load(panel.values, at) - on_level
                    store(panel.values, at, on_level)
                    store(panel.update, at, rest)
                    squares = fma(rest, rest, squares)
                distance += squares * per_peak * per_peak
            if top == left == 0 and not total(distance) < _CLOSE * columns * LANES:
                return False
            turn_out(panel.values, columns, base, top, left)
            turn_out(panel.update, columns, update, top, left)
    return True
