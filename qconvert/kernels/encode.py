"""Encoding rows as any of ggml's block types."""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from qconvert.base.dtypes import BLOCK_TYPES, Bytes, Floats, byte_size
from qconvert.kernels.cook import cook
from qconvert.kernels.grids import SPAN, Grid, block_type
from qconvert.kernels.jit import kernel, step
from qconvert.kernels.lanes import (
    LANES,
    copy_bytes,
    fma,
    load,
    lookup,
    round_away,
    splat,
    splat_int,
    store,
    to_int,
    total,
)
from qconvert.kernels.lattice import NF4_BLOCK, UNSEEN, off_the_levels
from qconvert.kernels.operand import ABSENT, NOTHING, Operand
from qconvert.kernels.panel import WORDS, Panel, run_scale, stored_less, thread_panel, turn_out
from qconvert.kernels.search import clamp, inverse, nearest_iq4, plain_scales, search
from qconvert.kernels.steering import add_update, is_tiny, mean_square, needs_push, next_push, nudge_values
from qconvert.kernels.tries import tries


class Keeping(NamedTuple):
    """When to keep an update whole."""

    doubt: float = math.inf  # once its loss is so many standard deviations beyond chance: never, by default
    tile_rows: int = 1 << 40  # in each run of so many rows by itself, so that bytes do not depend on how jobs are cut
    seek_nf4: bool = False  # with no update given, take the distance from NF4's levels for one, where it is small
    nudge: float = 0.0  # round as if the update were larger by so many times itself


def encode(
    dtype: str,
    values: Operand,
    width: int,
    out: Bytes,
    importance: Floats | None = None,
    update: Operand = NOTHING,
    keeping: Keeping = Keeping(),  # noqa: B008
) -> tuple[float, float, float]:
    """Encode `values + update` into the rows of `out`.

    Returns the squared error, which is not finite if a value or a scale is not, and the two sums of a `Tally`.
    """
    squares, arrived, energy = encode_tiles(dtype, values, width, out, importance, update, keeping).sum(axis=0).tolist()
    return squares, arrived, energy


def encode_tiles(
    dtype: str, values: Operand, width: int, out: Bytes, importance: Floats | None, update: Operand, keeping: Keeping
) -> NDArray[np.float64]:
    """As `encode`, with the three sums for each tile."""
    shape = len(values.order), byte_size(dtype, (width,))
    if out.shape != shape or width % BLOCK_TYPES[dtype][0] or len(update.order) not in (0, len(out)):
        raise ValueError(f"cannot encode rows of {width} as {out.shape} bytes of {dtype}")
    if importance is not None and importance.shape != (width,):
        raise ValueError(f"{importance.shape} importances for rows of {width}")
    grid, codebook, moves = block_type(dtype)
    places = tries(dtype, grid.high, importance is not None)
    sums = np.empty((math.ceil(len(out) / keeping.tile_rows), 3))
    _encode(grid, codebook, moves, places, importance, values, update, width, keeping, thread_panel(), out, sums)
    return sums


@step
def _round(
    grid: Grid, codebook: Floats | None, is_plain: bool, panel: Panel, runs: int, has_update: bool
) -> tuple[float, float]:
    """Fill in the codes. Returns the sums of error times error, and of error times update."""
    values, fields = panel.values, panel.fields
    squares = along = splat(0)
    for run in range(runs):
        scale, offset = run_scale(grid, fields, run)
        stretch = inverse(load(panel.runs, run * LANES) if is_plain else scale)
        shift = (0 - offset) * stretch
        for field in range(run * grid.run >> 2, (run + 1) * grid.run >> 2):
            codes = splat_int(0)
            for byte in range(4):
                at = (4 * field + byte) * LANES
                x = load(values, at)
                if codebook is not None:
                    code = nearest_iq4(fma(x, stretch, shift))
                    level = lookup(codebook, code)
                else:
                    level = round_away(clamp(fma(x, stretch, shift), grid.low, grid.high))
                    code = (to_int(level) - stored_less(grid.low)) & 255
                codes |= code << (8 * byte)
                error = fma(level, scale, offset) - x
                squares = fma(error, error, squares)
                if has_update:
                    along = fma(error, load(panel.update, at), along)
            store(fields, field * LANES, codes)
    return total(squares), total(along)


@step
def _pack(moves: NDArray[np.int32], panel: Panel, size: int, out: Bytes, top: int, at: int) -> None:
    """Move the fields' bits to their places, and `size` bytes of each row to byte `at` of its row in `out`."""
    word, current = splat_int(0), 0
    for move in range(len(moves)):
        if moves[move, 0] != current:
            store(panel.words, current * LANES, word)
            word, current = splat_int(0), moves[move, 0]
        word |= ((load(panel.fields, moves[move, 1] * LANES) >> moves[move, 2]) << moves[move, 3]) & moves[move, 4]
    store(panel.words, current * LANES, word)
    turn_out(panel.words, (size + 3) // 4, panel.rows)
    for row in range(min(LANES, len(out) - top)):
        copy_bytes(panel.rows, row * WORDS, out, (top + row) * out.shape[1] + at, size)


@kernel
def _encode(
    grid: Grid,
    codebook: Floats | None,
    moves: NDArray[np.int32],
    places: Floats,
    importance: Floats | None,
    values: Operand,
    update: Operand,
    width: int,
    keeping: Keeping,
    panel: Panel,
    out: Bytes,
    sums: NDArray[np.float64],
) -> None:
    row_bytes, is_given, is_plain = out.shape[1], update.form != ABSENT, len(places) == 0
    share = 1.0 if is_given else UNSEEN
    for first in range(0, len(out), keeping.tile_rows):
        last = min(first + keeping.tile_rows, len(out))
        done, steps = 0, (last - first + LANES - 1) // LANES * ((width + SPAN - 1) // SPAN)
        squares = lost = energy = leverage = pushed = push = weight_size = 0.0
        is_pushing, is_found = False, keeping.seek_nf4 and not is_given and width % NF4_BLOCK == 0
        for top in range(first, last, LANES):
            for left in range(0, width, SPAN):
                columns, own, own_leverage = min(SPAN, width - left), 0.0, 0.0
                cook(values, width, top, left, columns, panel, panel.values)
                if is_given and done == 0:
                    weight_size = mean_square(panel.values, min(LANES, last - top), columns)
                if is_given:
                    cook(update, width, top, left, columns, panel, panel.update)
                elif is_found:  # a tile's first panel decides for it
                    is_found = off_the_levels(panel, min(LANES, last - top), columns) or done > 0
                if is_given or is_found:
                    own, own_leverage = add_update(grid, panel, columns, share, push, keeping.doubt < math.inf)
                if is_plain:
                    plain_scales(grid, panel, columns // grid.run)
                else:
                    search(grid, codebook, places, importance, left, panel, columns // grid.run)
                if keeping.nudge:
                    lost -= nudge_values(grid, panel, columns, keeping.nudge)
                error, along = _round(grid, codebook, is_plain, panel, columns // grid.run, is_given or is_found)
                _pack(moves, panel, row_bytes * columns // width, out, top, row_bytes * left // width)

                squares, energy, leverage, done = squares + error, energy + own, leverage + own_leverage, done + 1
                lost, pushed = lost - along - push * own_leverage, pushed + push * own_leverage
                if leverage > 0:
                    seen = (top - first) * width + min(LANES, last - top) * (left + columns)
                    doubt = 0.0 if is_tiny(energy, weight_size * seen) else keeping.doubt
                    is_pushing |= needs_push(lost, energy, squares / (done * LANES * SPAN), done / steps, doubt)
                    push = next_push(lost, leverage, pushed, squares, done, steps) if is_pushing else 0.0
        tile = first // keeping.tile_rows
        sums[tile, 0], sums[tile, 1], sums[tile, 2] = squares, energy - lost, energy
