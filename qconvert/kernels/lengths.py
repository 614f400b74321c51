"""DoRA's last step: bringing each row to a trained length."""

import numpy as np

from qconvert.base.dtypes import Floats
from qconvert.kernels.jit import kernel
from qconvert.kernels.lanes import LANES, fma, load, splat, total


@kernel
def set_lengths(base: Floats, lengths: Floats, less_base: bool, out: Floats) -> None:
    """Replace each row of `out` by `base + out` at its length, or by the change that this makes to `base`."""
    width = out.shape[1]
    whole = width - width % LANES
    for row in range(len(out)):
        base_row, out_row, sums = base[row], out[row], splat(0)
        for at in range(0, whole, LANES):
            merged = load(base_row, at) + load(out_row, at)
            sums = fma(merged, merged, sums)
        squares = total(sums)
        for at in range(whole, width):
            squares += np.square(base_row[at] + out_row[at])
        gain = lengths[row] / np.sqrt(squares) if squares else np.float32(0)  # zeros have no direction
        for at in range(width):
            out_row[at] = (base_row[at] + out_row[at]) * gain - base_row[at] * np.float32(less_base)
