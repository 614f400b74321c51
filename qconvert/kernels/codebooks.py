"""The 16 uneven levels of ggml's IQ4 types and of bitsandbytes' NF4 and FP4, and the code that is nearest a value."""

import numpy as np

from qconvert.base.dtypes import Floats
from qconvert.kernels.floats import clamp
from qconvert.kernels.jit import inline
from qconvert.kernels.lanes import Lanes, fma, lookup, splat_int, to_int, where

IQ4_LEVELS = np.array([-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113], np.float32)
NF4_LEVELS = np.array([
    -1.0, -0.6961928009986877, -0.5250730514526367, -0.39491748809814453, -0.28444138169288635, -0.18477343022823334,
    -0.09105003625154495, 0.0, 0.07958029955625534, 0.16093020141124725, 0.24611230194568634, 0.33791524171829224,
    0.44070982933044434, 0.5626170039176941, 0.7229568362236023, 1.0,
], np.float32)  # fmt: skip
# bitsandbytes' `get_4bit_type("fp4")`, in order of value. Zero has two codes.
_FP4_SIZES = np.array([0, 0.0625, 2, 3, 4, 6, 8, 12], np.float32) / np.float32(12)
_FP4_LEVELS = np.concatenate([-_FP4_SIZES[::-1], _FP4_SIZES])

_IQ4_MIDPOINTS, _NF4_MIDPOINTS, _FP4_MIDPOINTS = (
    np.array([*(levels[1:] + levels[:-1]) / 2, np.inf], np.float32) for levels in (IQ4_LEVELS, NF4_LEVELS, _FP4_LEVELS)
)


@inline
def _nearest_code(places: Lanes, midpoints: Floats, first_edge: float, cell_width: float) -> Lanes:
    """Even cells must part the levels' midpoints, with only the ith in cell i."""
    cell = to_int(clamp(fma(places, 1 / cell_width, -first_edge / cell_width), 0, 14))
    return where(places > lookup(midpoints, cell), cell + 1, cell)


@inline
def nearest_iq4_code(places: Lanes) -> Lanes:
    return _nearest_code(places, _IQ4_MIDPOINTS, first_edge=-110, cell_width=14)


@inline
def nearest_nf4(places: Lanes) -> Lanes:
    return lookup(NF4_LEVELS, _nearest_code(places, _NF4_MIDPOINTS, first_edge=-0.72, cell_width=0.1))


@inline
def nearest_fp4(places: Lanes) -> Lanes:
    """FP4's levels are too uneven for cells, so this halves their range four times."""
    code = splat_int(0)
    for halving in range(4):
        step = 8 >> halving
        code = where(places > lookup(_FP4_MIDPOINTS, code + (step - 1)), code + step, code)
    return lookup(_FP4_LEVELS, code)
