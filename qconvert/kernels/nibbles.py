"""bitsandbytes' 4-bit codes: each picks one of 16 levels, which its block's scale multiplies."""

import numpy as np

from qconvert.base.dtypes import Bytes, Floats
from qconvert.kernels.floats import rounded_to
from qconvert.kernels.jit import inline, kernel
from qconvert.kernels.lanes import LANES, Lanes, load_pairs, lookup, store


@inline
def nibble_values(codes: Lanes, levels: Floats, scale: Lanes, kind: int) -> Lanes:
    return rounded_to(kind, lookup(levels, codes) * scale)


@kernel
def decode(packed: Bytes, levels: Floats, scales: Floats, block: int, kind: int, out: Floats) -> None:
    """Decode `len(scales)` whole blocks, of a multiple of 32 values each, rounding to the float type `kind`."""
    for index in range(scales.size):
        for at in range(index * block, (index + 1) * block, LANES):
            store(out, at, nibble_values(load_pairs(packed, at >> 1, 4), levels, scales[index], kind))


@kernel
def decode_scales(
    codes: Bytes, first: int, levels: Floats, scales: Floats, block: int, offset: np.float32, out: Floats
) -> None:
    """Undo double quantization for the blocks from number `first` on. The product is rounded before the sum."""
    done = 0
    while done < out.size:
        group = (first + done) // block
        end = min(out.size, (group + 1) * block - first)
        for at in range(done, end):
            out[np.uintp(at)] = levels[codes[np.uintp(at)]] * scales[group] + offset
        done = end
