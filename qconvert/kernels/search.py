"""Choosing the scale and offset of every run in a panel: one search for all block types.

Each try maps a run's extremes to slightly different places on the grid, rounds the run, and fits a scale and
offset to those codes by least squares. The fit is snapped to what the type can store and scored from the same
sums, so the best try is the best as stored, and no second pass is needed.
"""

import numpy as np
from numpy.typing import NDArray

from qconvert.base.dtypes import Floats
from qconvert.kernels.floats import from_half, half_bits
from qconvert.kernels.grids import IQ4_LEVELS, OFFSET_STEP, OFFSETS, SCALE_STEP, SCALES, Grid
from qconvert.kernels.jit import inline, step
from qconvert.kernels.lanes import (
    LANES,
    Lanes,
    absolute,
    fma,
    load,
    lookup,
    maximum,
    minimum,
    round_even,
    splat,
    store,
    to_int,
    where,
)
from qconvert.kernels.panel import Panel, stored_less


def midpoints(levels: Floats) -> Floats:
    return np.append((levels[1:] + levels[:-1]) / 2, np.float32(np.inf))


_IQ4_MIDPOINTS = midpoints(IQ4_LEVELS)


@inline
def clamp(values: Lanes, low: Lanes, high: Lanes) -> Lanes:
    """A NaN becomes `low`."""
    return minimum(maximum(values, low), high)


@inline
def inverse(values: Lanes) -> Lanes:
    """1 / values, or 0 where that would overflow."""
    return where(absolute(values) > 3e-39, 1 / values, 0)


@inline
def nearest_level(between: Floats, first_edge: float, cell_width: float, places: Lanes) -> Lanes:
    """The index of the nearest of 16 levels. Even cells must part their midpoints, with only the ith in cell i."""
    cell = to_int(clamp(fma(places, 1 / cell_width, -first_edge / cell_width), 0, 14))
    return where(places > lookup(between, cell), cell + 1, cell)


@inline
def nearest_iq4(places: Lanes) -> Lanes:
    return nearest_level(_IQ4_MIDPOINTS, -110, 14, places)


@inline
def _nearest(grid: Grid, codebook: Floats | None, places: Lanes, may_clip: bool) -> Lanes:
    if codebook is not None:
        return lookup(codebook, nearest_iq4(places))
    return round_even(clamp(places, grid.low, grid.high) if may_clip else places)


@inline
def _sums(
    grid: Grid,
    codebook: Floats | None,
    importance: Floats | None,
    left: int,
    values: Floats,
    first: int,
    line: tuple[Lanes, Lanes],
    may_clip: bool,
) -> tuple[Lanes, Lanes, Lanes]:
    """The weighted sums of q, q * q and q * x over a run, where q is the level nearest to `line`'s place for x."""
    sum_q = sum_qq = sum_qx = splat(0)
    for column in range(first, first + grid.run):
        x = load(values, column * LANES)
        weighted = q = _nearest(grid, codebook, fma(x, *line), may_clip)
        if importance is not None:
            weighted = q * importance[np.uintp(left + column)]
        sum_q, sum_qq, sum_qx = sum_q + weighted, fma(weighted, q, sum_qq), fma(weighted, x, sum_qx)
    return sum_q, sum_qq, sum_qx


@inline
def extremes(grid: Grid, values: Floats, run: int) -> tuple[Lanes, Lanes]:
    """Where the grid starts, and the signed distance from there to the run's furthest value."""
    first = run * grid.run * LANES
    low = high = load(values, first)
    for at in range(first, first + grid.run * LANES, 2 * LANES):
        a, b = load(values, at), load(values, at + LANES)
        low, high = minimum(low, minimum(a, b)), maximum(high, maximum(a, b))
    if not grid.has_offset:
        return splat(0), where(high > 0 - low, high, low)
    if grid.scale_high:
        low = minimum(low, 0)  # a K-quant's offset is never positive
    return low, high - low


@step
def plain_scales(grid: Grid, panel: Panel, runs: int) -> None:
    """Q8_0 as ggml makes it: no search. The unrounded scale waits in `runs`, since ggml divides by that."""
    for run in range(runs):
        scale = absolute(extremes(grid, panel.values, run)[1]) / grid.high
        store(panel.fields, (SCALES + run) * LANES, half_bits(scale))
        store(panel.runs, run * LANES, scale)


@inline
def _set_step(fields: NDArray[np.int32], field: int, size: Lanes) -> Lanes:
    bits = half_bits(size)
    store(fields, field * LANES, bits)
    return from_half(bits)


@step
def search(
    grid: Grid, codebook: Floats | None, tries: Floats, importance: Floats | None, left: int, panel: Panel, runs: int
) -> None:
    """Fill the panel's scale fields. A try is the two places on the grid for a run's start and its furthest value."""
    values, fields = panel.values, panel.fields
    widest = lowest = splat(0)
    for run in range(runs):
        start, reach = extremes(grid, values, run)
        store(panel.runs, 2 * run * LANES, start)
        store(panel.runs, (2 * run + 1) * LANES, reach)
        widest, lowest = where(absolute(reach) > absolute(widest), reach, widest), minimum(lowest, start)

    scale_step = offset_step = per_scale_step = per_offset_step = splat(0)
    if grid.scale_high:
        largest = grid.scale_low or grid.scale_high
        scale_step = _set_step(fields, SCALE_STEP, widest / ((tries[0, 1] - tries[0, 0]) * largest))
        offset_step = _set_step(fields, OFFSET_STEP, (0 - lowest) / grid.scale_high)
        per_scale_step, per_offset_step = inverse(scale_step), inverse(offset_step)

    for run in range(runs):
        first = run * grid.run
        start, reach = load(panel.runs, 2 * run * LANES), load(panel.runs, (2 * run + 1) * LANES)
        per_reach, count, sum_x = inverse(reach), np.float32(grid.run), splat(0)
        if importance is not None:
            count = np.float32(0)
            for column in range(first, first + grid.run):
                count += importance[left + column]
                sum_x = fma(load(values, column * LANES), importance[left + column], sum_x)
        elif grid.has_offset:
            for column in range(first, first + grid.run, 2):
                sum_x += load(values, column * LANES) + load(values, (column + 1) * LANES)
        mean_x, per_count = sum_x / count, np.float32(1) / count

        least, best_scale, best_offset = splat(np.inf), splat(0), splat(0)
        for number in range(len(tries)):
            near, far = tries[number, 0], tries[number, 1]
            stretch = per_reach * (far - near)
            line = stretch, near - start * stretch
            # Most tries stay on the grid, and their loop is a third shorter without the clamp.
            if (near if grid.has_offset else -abs(far)) > grid.low - 0.45 and abs(far) < grid.high + 0.45:
                sum_q, sum_qq, sum_qx = _sums(grid, codebook, importance, left, values, first, line, False)
            else:
                sum_q, sum_qq, sum_qx = _sums(grid, codebook, importance, left, values, first, line, True)

            mean_q = sum_q * per_count if grid.has_offset else splat(0)
            spread, together = sum_qq - sum_q * mean_q, sum_qx - sum_x * mean_q
            scale = where(spread > 1e-3 * count, together / spread, reach * (1 / (far - near)))
            if grid.scale_high:
                stored_scale = round_even(clamp(scale * per_scale_step, grid.scale_low, grid.scale_high))
                scale = stored_scale * scale_step
            else:
                stored_scale = scale
            error = scale * fma(scale, spread, together * -2)  # the squared error, less what no try can change
            stored_offset = mean_x - scale * mean_q
            if grid.has_offset and grid.scale_high:
                ideal = stored_offset
                stored_offset = round_even(clamp((0 - ideal) * per_offset_step, 0, grid.scale_high))
                miss = fma(stored_offset, offset_step, ideal)
                error = fma(miss * count, miss, error)
            better = error < least
            least, best_scale = where(better, error, least), where(better, stored_scale, best_scale)
            best_offset = where(better, stored_offset, best_offset)

        if grid.scale_high:
            store(fields, (SCALES + run) * LANES, (to_int(best_scale) - stored_less(grid.scale_low)) & 255)
            store(fields, (OFFSETS + run) * LANES, to_int(clamp(best_offset, 0, 255)))
        else:
            store(fields, (SCALES + run) * LANES, half_bits(best_scale))
            store(fields, (OFFSETS + run) * LANES, half_bits(best_offset))
