"""Choosing the scale and offset of every group in a panel: one search for all block types.

Each candidate maps a group's extremes to slightly different places on the grid, rounds the group, and fits a scale
and offset to those codes by least squares. The fit is snapped to what the type can store and scored from the same
sums, so the best candidate is the best as stored, and no second pass is needed.
"""

import numpy as np
from numpy.typing import NDArray

from qconvert.base.dtypes import Floats
from qconvert.kernels.codebooks import nearest_iq4_code
from qconvert.kernels.floats import clamp, from_half, half_bits, inverse
from qconvert.kernels.grids import OFFSETS, SCALES, SUPER_OFFSET_FIELD, SUPER_SCALE_FIELD, Grid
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
    where,
)
from qconvert.kernels.panel import Panel, to_byte


@inline
def _nearest(grid: Grid, codebook: Floats | None, places: Lanes, may_clip: bool) -> Lanes:
    if codebook is not None:
        return lookup(codebook, nearest_iq4_code(places))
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
    """The weighted sums of q, q * q and q * x over a group, where q is the level nearest to `line`'s place for x."""
    sum_q = sum_qq = sum_qx = splat(0)
    for column in range(first, first + grid.group_size):
        x = load(values, column * LANES)
        weighted = q = _nearest(grid, codebook, fma(x, *line), may_clip)
        if importance is not None:
            weighted = q * importance[np.uintp(left + column)]
        sum_q += weighted
        sum_qq = fma(weighted, q, sum_qq)
        sum_qx = fma(weighted, x, sum_qx)
    return sum_q, sum_qq, sum_qx


@inline
def extremes(grid: Grid, values: Floats, group: int) -> tuple[Lanes, Lanes]:
    """Where the grid starts, and the signed distance from there to the group's furthest value."""
    first = group * grid.group_size * LANES
    low = high = load(values, first)
    for at in range(first, first + grid.group_size * LANES, 2 * LANES):
        a, b = load(values, at), load(values, at + LANES)
        low, high = minimum(low, minimum(a, b)), maximum(high, maximum(a, b))
    if not grid.has_offset:
        return splat(0), where(high > 0 - low, high, low)
    if grid.scale_high:
        low = minimum(low, 0)  # a K-quant's offset is never positive
    return low, high - low


@step
def absmax_scales(grid: Grid, panel: Panel, groups: int) -> None:
    """Q8_0 as ggml makes it: no search. The unrounded scale waits in `groups`, since ggml divides by that."""
    for group in range(groups):
        scale = absolute(extremes(grid, panel.values, group)[1]) / grid.high
        store(panel.fields, (SCALES + group) * LANES, half_bits(scale))
        store(panel.groups, group * LANES, scale)


@inline
def _store_f16(fields: NDArray[np.int32], field: int, value: Lanes) -> Lanes:
    bits = half_bits(value)
    store(fields, field * LANES, bits)
    return from_half(bits)


@step
def search(
    grid: Grid,
    codebook: Floats | None,
    candidates: Floats,
    importance: Floats | None,
    left: int,
    panel: Panel,
    groups: int,
) -> None:
    """Fill the panel's scale fields. A candidate is the places on the grid for a group's start and furthest value."""
    values, fields = panel.values, panel.fields
    has_integer_offset = grid.has_offset and grid.scale_high > 0
    widest = lowest = splat(0)
    for group in range(groups):
        start, reach = extremes(grid, values, group)
        store(panel.groups, 2 * group * LANES, start)
        store(panel.groups, (2 * group + 1) * LANES, reach)
        widest = where(absolute(reach) > absolute(widest), reach, widest)
        lowest = minimum(lowest, start)

    super_scale = super_offset = splat(0)
    if grid.scale_high:
        steps = splat(candidates[0, 1] - candidates[0, 0])
        if has_integer_offset:  # where no group has an offset, the largest value must fall on the top level
            steps = where(lowest < 0, steps, grid.high)
        super_scale = _store_f16(fields, SUPER_SCALE_FIELD, widest / (steps * (grid.scale_low or grid.scale_high)))
        super_offset = _store_f16(fields, SUPER_OFFSET_FIELD, (0 - lowest) / grid.scale_high)
    per_super_scale, per_super_offset = inverse(super_scale), inverse(super_offset)

    for group in range(groups):
        first = group * grid.group_size
        start = load(panel.groups, 2 * group * LANES)
        reach = load(panel.groups, (2 * group + 1) * LANES)
        per_reach = inverse(reach)
        count = np.float32(grid.group_size)
        sum_x = splat(0)
        if importance is not None:
            count = np.float32(0)
            for column in range(first, first + grid.group_size):
                count += importance[left + column]
                sum_x = fma(load(values, column * LANES), importance[left + column], sum_x)
        elif grid.has_offset:
            for column in range(first, first + grid.group_size, 2):
                sum_x += load(values, column * LANES) + load(values, (column + 1) * LANES)
        # Taking the means as zero fits a line through the origin. A group with no negative value needs that too if
        # its offset is an integer, since that cannot be positive.
        mean_x = sum_x / count
        per_count = splat(np.float32(1) / count if grid.has_offset else np.float32(0))
        if has_integer_offset:
            mean_x = where(start < 0, mean_x, 0)
            per_count = where(start < 0, per_count, 0)

        least = splat(np.inf)
        best_scale = best_offset = splat(0)
        for number in range(len(candidates)):
            near, far = candidates[number, 0], candidates[number, 1]
            stretch = per_reach * (far - near)
            line = stretch, near - start * stretch
            # Most candidates stay on the grid, and their loop is a third shorter without the clamp.
            if (near if grid.has_offset else -abs(far)) > grid.low - 0.45 and abs(far) < grid.high + 0.45:
                sum_q, sum_qq, sum_qx = _sums(grid, codebook, importance, left, values, first, line, may_clip=False)
            else:
                sum_q, sum_qq, sum_qx = _sums(grid, codebook, importance, left, values, first, line, may_clip=True)

            mean_q = sum_q * per_count
            variance = sum_qq - sum_q * mean_q
            covariance = sum_qx - sum_x * mean_q
            stored_scale = scale = where(variance > 1e-3 * count, covariance / variance, reach * (1 / (far - near)))
            if grid.scale_high:
                stored_scale = round_even(clamp(scale * per_super_scale, grid.scale_low, grid.scale_high))
                scale = stored_scale * super_scale
            error = scale * fma(scale, variance, covariance * -2)  # the squared error, less what none can change
            stored_offset = offset = mean_x - scale * mean_q
            if has_integer_offset:
                stored_offset = round_even(clamp((0 - offset) * per_super_offset, 0, grid.scale_high))
                miss = fma(stored_offset, super_offset, offset)
                error = fma(miss * count, miss, error)
            is_better = error < least
            least = where(is_better, error, least)
            best_scale = where(is_better, stored_scale, best_scale)
            best_offset = where(is_better, stored_offset, best_offset)

        if grid.scale_high:
            store(fields, (SCALES + group) * LANES, to_byte(best_scale, grid.scale_low))
            store(fields, (OFFSETS + group) * LANES, to_byte(clamp(best_offset, 0, 255), 0))
        else:
            store(fields, (SCALES + group) * LANES, half_bits(best_scale))
            store(fields, (OFFSETS + group) * LANES, half_bits(best_offset))
