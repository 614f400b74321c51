"""Decoding the block types that we encode, by running the same layout tables backwards."""

import numpy as np
from numpy.typing import NDArray

from qconvert.base.dtypes import Bytes, Floats, byte_size
from qconvert.kernels.grids import FIELDS, SPAN, Grid, block_type
from qconvert.kernels.jit import kernel
from qconvert.kernels.lanes import LANES, copy_bytes, load, lookup, splat_int, store
from qconvert.kernels.panel import WORDS, Panel, from_byte, run_scale, thread_panel, turn_in, turn_out


def decode(dtype: str, data: Bytes, out: Floats) -> None:
    """Fill the [rows, width] array `out` from its bytes in one of `BLOCK_TYPES`."""
    rows, width = out.shape
    if width % 32 or data.size != rows * byte_size(dtype, (width,)):
        raise ValueError(f"{data.size} bytes of {dtype} for {out.shape} values")
    if out.size:
        _decode(*block_type(dtype), data.reshape(rows, -1), thread_panel(), out)


@kernel
def _decode(
    grid: Grid, codebook: Floats | None, moves: NDArray[np.int32], data: Bytes, panel: Panel, out: Floats
) -> None:
    width, row_bytes, fields = out.shape[1], data.shape[1], panel.fields
    for top in range(0, len(out), LANES):
        for left in range(0, width, SPAN):
            rows, columns = min(LANES, len(out) - top), min(SPAN, width - left)
            at, size = row_bytes * left // width, row_bytes * columns // width
            for row in range(rows):
                copy_bytes(data, (top + row) * row_bytes + at, panel.rows, row * WORDS, size)
            turn_in(panel.rows, (size + 3) // 4, panel.words)
            for field in range(FIELDS):
                store(fields, field * LANES, splat_int(0))
            for move in range(len(moves)):
                bits = (load(panel.words, moves[move, 0] * LANES) & moves[move, 4]) >> moves[move, 3] << moves[move, 2]
                store(fields, moves[move, 1] * LANES, load(fields, moves[move, 1] * LANES) | bits)
            for run in range(columns // grid.run):
                scale, offset = run_scale(grid, fields, run)
                for column in range(run * grid.run, (run + 1) * grid.run):
                    code = (load(fields, (column >> 2) * LANES) >> (8 * (column & 3))) & 255
                    level = from_byte(code, grid.low)
                    if codebook is not None:
                        level = lookup(codebook, code)
                    store(panel.values, column * LANES, level * scale + offset)
            turn_out(panel.values, columns, panel.flat)
            for row in range(rows):
                copy_bytes(panel.flat, row * SPAN, out, (top + row) * width + left, 4 * columns)
