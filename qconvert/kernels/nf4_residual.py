"""Finding the update in weights that another tool merged from an NF4 base.

Such weights are NF4's 16 levels, times a scale for each 64, plus something small. The nearest levels and their
least-squares scale give the base back, and the residual is the update with its 16-bit rounding.
"""

from qconvert.kernels.codebooks import nearest_nf4
from qconvert.kernels.floats import clamp, inverse, rounded_to
from qconvert.kernels.jit import step
from qconvert.kernels.lanes import LANES, absolute, fma, load, maximum, minimum, splat, store, total, where
from qconvert.kernels.operand import BF16
from qconvert.kernels.panel import Panel

NF4_BLOCK = 64
# Ordinary weights lie about 0.03 of their block's largest away from the levels, as a root mean square.
_CLOSE = 0.022
_SCALE_ERROR = 0.0006
# Some of the update hides in the fitted scale or was lost to 16-bit rounding, so what is found is enlarged.
UNSEEN = 0.09


@step
def find_residual(panel: Panel, rows: int, columns: int) -> bool:
    """Put each value's residual from its NF4 level in `panel.update`. Returns whether they lie close."""
    distance = splat(0)
    for first in range(0, columns * LANES, NF4_BLOCK * LANES):
        last = first + NF4_BLOCK * LANES
        peak = sum_ll = sum_lx = squares = squares_in_bf16 = splat(0)
        for at in range(first, last, LANES):
            peak = maximum(peak, absolute(load(panel.values, at)))
        per_peak = inverse(peak)
        for at in range(first, last, LANES):
            x = load(panel.values, at)
            level = nearest_nf4(x * per_peak)
            sum_ll = fma(level, level, sum_ll)
            sum_lx = fma(level, x, sum_lx)
            store(panel.update, at, level)
        scale = sum_lx * inverse(sum_ll)
        # A base is usually unpacked to bf16, whose rounding is as large as an update. Use it where it fits.
        for at in range(first, last, LANES):
            x, base = load(panel.values, at), load(panel.update, at) * scale
            residual, residual_in_bf16 = x - base, x - rounded_to(BF16, base)
            squares = fma(residual, residual, squares)
            squares_in_bf16 = fma(residual_in_bf16, residual_in_bf16, squares_in_bf16)
        for at in range(first, last, LANES):
            x, base = load(panel.values, at), load(panel.update, at) * scale
            # The scale is an estimate, so a level near the middle of two bf16 values may have gone to either.
            a, b = rounded_to(BF16, base * (1 - _SCALE_ERROR)), rounded_to(BF16, base * (1 + _SCALE_ERROR))
            in_bf16 = clamp(x, minimum(a, b), maximum(a, b))
            store(panel.update, at, x - where(squares_in_bf16 < 1.5 * squares, in_bf16, base))
        distance += squares * per_peak * per_peak
    return bool(total(distance) < _CLOSE**2 * rows * columns)
