"""Encoding rows as any of ggml's block types."""

import math

import numpy as np
from numpy.typing import NDArray

from qconvert.base.dtypes import Bytes, Floats, block_layout, byte_size
from qconvert.kernels.codebooks import nearest_iq4_code
from qconvert.kernels.compensation import Compensation, add_bias, add_update, is_significant, mean_square, next_gain
from qconvert.kernels.floats import clamp, inverse
from qconvert.kernels.grids import SUPERBLOCK, Grid, codec, scale_candidates
from qconvert.kernels.jit import kernel, step
from qconvert.kernels.lanes import LANES, copy_bytes, fma, load, lookup, round_away, splat, splat_int, store, total
from qconvert.kernels.nf4_residual import NF4_BLOCK, UNSEEN, find_residual
from qconvert.kernels.operand import ABSENT, Operand
from qconvert.kernels.panel import WORDS, Panel, group_scale, load_panel, thread_panel, to_byte, transpose
from qconvert.kernels.search import absmax_scales, search


def encode(
    dtype: str, values: Operand, update: Operand, width: int, importance: Floats | None, how: Compensation, out: Bytes
) -> NDArray[np.float64]:
    """Encode `values + update` into the rows of `out`.

    Returns for each tile the squared error, which is not finite if a value or a scale is not, and a `Tally`'s two sums.
    """
    shape = len(values.order), byte_size(dtype, (width,))
    if out.shape != shape or width % block_layout(dtype)[0] or len(update.order) not in (0, len(out)):
        raise ValueError(f"cannot encode rows of {width} as {out.shape} bytes of {dtype}")
    if importance is not None and importance.shape != (width,):
        raise ValueError(f"{importance.shape} importances for rows of {width}")
    candidates = scale_candidates(dtype, has_imatrix=importance is not None)
    sums = np.empty((math.ceil(len(out) / how.tile_rows), 3))
    _encode(*codec(dtype), candidates, importance, values, update, width, how, thread_panel(), out, sums)
    return sums


@step
def _round(
    grid: Grid, codebook: Floats | None, is_absmax: bool, panel: Panel, groups: int, has_update: bool
) -> tuple[float, float]:
    """Fill in the codes. Returns the sums of error times error, and of error times update."""
    squares = along = splat(0)
    for group in range(groups):
        scale, offset = group_scale(grid, panel.fields, group)
        stretch = inverse(load(panel.groups, group * LANES) if is_absmax else scale)
        shift = (0 - offset) * stretch
        for field in range(group * grid.group_size >> 2, (group + 1) * grid.group_size >> 2):
            codes = splat_int(0)
            for byte in range(4):
                at = (4 * field + byte) * LANES
                x = load(panel.values, at)
                if codebook is not None:
                    code = nearest_iq4_code(fma(x, stretch, shift))
                    level = lookup(codebook, code)
                else:
                    level = round_away(clamp(fma(x, stretch, shift), grid.low, grid.high))
                    code = to_byte(level, grid.low)
                codes |= code << (8 * byte)
                error = fma(level, scale, offset) - x
                squares = fma(error, error, squares)
                if has_update:
                    along = fma(error, load(panel.update, at), along)
            store(panel.fields, field * LANES, codes)
    return total(squares), total(along)


@step
def _pack(moves: NDArray[np.int32], panel: Panel, size: int, out: Bytes, top: int, at: int) -> None:
    """Move the fields' bits to their places, and `size` bytes of each row to byte `at` of its row in `out`."""
    word = splat_int(0)
    current = 0
    for move in range(len(moves)):
        if moves[move, 0] != current:
            store(panel.words, current * LANES, word)
            word = splat_int(0)
            current = moves[move, 0]
        word |= ((load(panel.fields, moves[move, 1] * LANES) >> moves[move, 2]) << moves[move, 3]) & moves[move, 4]
    store(panel.words, current * LANES, word)
    transpose(panel.words, (size + 3) // 4, LANES, panel.rows)
    for row in range(min(LANES, len(out) - top)):
        copy_bytes(panel.rows, row * WORDS, out, (top + row) * out.shape[1] + at, size)


@kernel
def _encode(
    grid: Grid,
    codebook: Floats | None,
    moves: NDArray[np.int32],
    candidates: Floats,
    importance: Floats | None,
    values: Operand,
    update: Operand,
    width: int,
    how: Compensation,
    panel: Panel,
    out: Bytes,
    sums: NDArray[np.float64],
) -> None:
    row_bytes = out.shape[1]
    is_given = update.form != ABSENT
    is_absmax = len(candidates) == 0
    share = 1.0 if is_given else UNSEEN
    for tile in range(len(sums)):
        first = tile * how.tile_rows
        last = min(first + how.tile_rows, len(out))
        panels = math.ceil((last - first) / LANES) * math.ceil(width / SUPERBLOCK)
        done = 0
        squares = lost = energy = leverage = added = gain = weight_size = 0.0
        is_compensating = False
        has_residual = how.seek_nf4 and not is_given and width % NF4_BLOCK == 0
        for top in range(first, last, LANES):
            rows = min(LANES, last - top)
            for left in range(0, width, SUPERBLOCK):
                columns = min(SUPERBLOCK, width - left)
                groups = columns // grid.group_size
                load_panel(values, width, top, left, columns, panel, panel.values)
                if is_given and done == 0:
                    weight_size = mean_square(panel.values, rows, columns)
                if is_given:
                    load_panel(update, width, top, left, columns, panel, panel.update)
                elif has_residual:  # a tile's first panel decides for it
                    has_residual = find_residual(panel, rows, columns) or done > 0
                own_energy = own_leverage = 0.0
                if is_given or has_residual:
                    own_energy, own_leverage = add_update(grid, panel, groups, share, gain, how.significance < math.inf)

                if is_absmax:
                    absmax_scales(grid, panel, groups)
                else:
                    search(grid, codebook, candidates, importance, left, panel, groups)
                if how.bias:
                    lost -= add_bias(grid, panel, columns, how.bias)
                error, along = _round(grid, codebook, is_absmax, panel, groups, is_given or has_residual)
                _pack(moves, panel, row_bytes * columns // width, out, top, row_bytes * left // width)

                done += 1
                squares += error
                energy += own_energy
                leverage += own_leverage
                lost = lost - along - gain * own_leverage
                added += gain * own_leverage
                if leverage > 0:
                    weights_energy = weight_size * ((top - first) * width + rows * (left + columns))
                    noise = squares / (done * LANES * SUPERBLOCK)
                    is_compensating |= is_significant(how, lost, energy, weights_energy, noise, done / panels)
                    gain = next_gain(lost, leverage, added, squares, done, panels) if is_compensating else 0.0
        sums[tile, 0] = squares
        sums[tile, 1] = energy - lost
        sums[tile, 2] = energy
