"""Floats through NF4 or FP4 and back, in blocks of 64, without storing the codes."""

import numpy as np
from numpy.typing import NDArray

from qconvert.base.dtypes import Floats
from qconvert.kernels.codebooks import nearest_fp4, nearest_nf4
from qconvert.kernels.floats import rounded_to
from qconvert.kernels.jit import kernel
from qconvert.kernels.lanes import LANES, load, store

BLOCK = 64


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
            levels = nearest_fp4(places) if is_fp4 else nearest_nf4(places)
            store(values, at, rounded_to(kind, levels * scales[block]))
