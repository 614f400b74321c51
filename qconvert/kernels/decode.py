"""Decoding the block types that we encode, by running their bit moves backwards."""

import numpy as np
from numpy.typing import NDArray

from qconvert.base.dtypes import Bytes, Floats, byte_size
from qconvert.kernels.grids import FIELDS, SUPERBLOCK, Grid, codec
from qconvert.kernels.jit import kernel
from qconvert.kernels.lanes import LANES, copy_bytes, load, lookup, splat_int, store
from qconvert.kernels.panel import WORDS, Panel, from_byte, group_scale, thread_panel, transpose


def decode(dtype: str, data: Bytes, out: Floats) -> None:
    """Fill the [rows, width] array `out` from its bytes in one of `BLOCK_TYPES`."""
    rows, width = out.shape
    if width % 32 or data.size != rows * byte_size(dtype, (width,)):
        raise ValueError(f"{data.size} bytes of {dtype} for {out.shape} values")
    if out.size:
        _decode(*codec(dtype), data.reshape(rows, -1), thread_panel(), out)


@kernel
def _decode(
    grid: Grid, codebook: Floats | None, moves: NDArray[np.int32], data: Bytes, panel: Panel, out: Floats
) -> None:
    width, row_bytes = out.shape[1], data.shape[1]
    fields = panel.fields
    for top in range(0, len(out), LANES):
        for left in range(0, width, SUPERBLOCK):
            rows, columns = min(LANES, len(out) - top), min(SUPERBLOCK, width - left)
            at, size = row_bytes * left // width, row_bytes * columns // width
            for row in range(rows):
                copy_bytes(data, (top + row) * row_bytes + at, panel.rows, row * WORDS, size)
            transpose(panel.rows, LANES, (size + 3) // 4, panel.words)
            for field in range(FIELDS):
                store(fields, field * LANES, splat_int(0))
            for move in range(len(moves)):
                bits = (load(panel.words, moves[move, 0] * LANES) & moves[move, 4]) >> moves[move, 3] << moves[move, 2]
                store(fields, moves[move, 1] * LANES, load(fields, moves[move, 1] * LANES) | bits)
            for group in range(columns // grid.group_size):
                scale, offset = group_scale(grid, fields, group)
                for column in range(group * grid.group_size, (group + 1) * grid.group_size):
                    code = (load(fields, (column >> 2) * LANES) >> (8 * (column & 3))) & 255
                    level = from_byte(code, grid.low)
                    if codebook is not None:
                        level = lookup(codebook, code)
                    store(panel.values, column * LANES, level * scale + offset)
            transpose(panel.values, columns, LANES, panel.flat)
            for row in range(rows):
                copy_bytes(panel.flat, row * SUPERBLOCK, out, (top + row) * width + left, 4 * columns)
