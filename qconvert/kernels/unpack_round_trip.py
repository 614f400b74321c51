"""Floats through NF4 or FP4 and back, in blocks of 64, without storing the codes."""

import numpy as np
from numpy.typing import NDArray

from qconvert.base.dtypes import Floats
from qconvert.kernels.floats import rounded_to
from qconvert.kernels.jit import inline, kernel
from qconvert.kernels.lanes import LANES, Lanes, load, lookup, splat, store, to_int, where
from qconvert.kernels.nibbles import NF4_LEVELS
from qconvert.kernels.search import midpoints, nearest_level

BLOCK = 64
_NF4_MIDPOINTS = midpoints(NF4_LEVELS)
# bitsandbytes' `get_4bit_type("fp4")`, in order of value. Zero has two codes.
_FP4_SIZES = np.array([0, 0.0625, 2, 3, 4, 6, 8, 12], np.float32) / np.float32(12)
_FP4_LEVELS = np.concatenate([-_FP4_SIZES[::-1], _FP4_SIZES])
_FP4_MIDPOINTS = midpoints(_FP4_LEVELS)


@inline
def _nearest_fp4(places: Lanes) -> Lanes:
    """FP4's levels are too uneven for cells, so this halves their range four times."""
    code = to_int(splat(0))
    for halving in range(4):
        step = 8 >> halving
        code = where(places > lookup(_FP4_MIDPOINTS, code + (step - 1)), code + step, code)
    return lookup(_FP4_LEVELS, code)


@inline
def _nearest_nf4(places: Lanes) -> Lanes:
    return lookup(NF4_LEVELS, nearest_level(_NF4_MIDPOINTS, -0.72, 0.1, places))


@kernel
def largest(bits: NDArray[np.int32], out: NDArray[np.int32]) -> None:
    """Each block's largest magnitude. Floats order as their bits do, and a NaN comes out on top."""
    for block in range(out.size):
        top = np.int32(0)
        for at in range(BLOCK):
            top = max(top, np.int32(bits[np.uintp(block * BLOCK + at)] & 0x7FFFFFFF))
        out[block] = top


@kernel
def snap(values: Floats, sizes: Floats, scales: Floats, is_fp4: bool, kind: int) -> None:
    """Choose each value's level by its block's entry in `sizes`, and scale the level by its entry in `scales`."""
    for block in range(sizes.size):
        inverse = np.float32(1) / max(sizes[block], np.float32(1e-38))
        for at in range(block * BLOCK, (block + 1) * BLOCK, LANES):
            places = load(values, at) * inverse
            levels = _nearest_fp4(places) if is_fp4 else _nearest_nf4(places)
            store(values, at, rounded_to(kind, levels * scales[block]))
