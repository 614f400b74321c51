"""Computing a panel from a `Recipe`, with the same arithmetic as reading the tensor's rows."""

import numpy as np

from qconvert.dtypes import Floats
from qconvert.kernels.floats import widened
from qconvert.kernels.grids import SPAN
from qconvert.kernels.jit import step
from qconvert.kernels.lanes import LANES, load, prefetch, splat, store
from qconvert.kernels.nibbles import nibble_values
from qconvert.kernels.panel import Panel, turn_in
from qconvert.kernels.product import four_rows
from qconvert.recipe import HALVES, NIBBLES, PRODUCT, Recipe


@step
def cook(recipe: Recipe, width: int, top: int, left: int, columns: int, panel: Panel, out: Floats) -> None:
    """Fill `out` with the panel at (top, left). Rows past the last are zeros."""
    rows, flat, size = min(LANES, len(recipe.order) - top), panel.flat, recipe.size
    order = recipe.order[top : top + rows]
    if recipe.form == PRODUCT:
        for column in range(0, columns, LANES):
            for row in range(0, rows, 4):
                last = rows - 1
                wanted = order[row], order[min(row + 1, last)], order[min(row + 2, last)], order[min(row + 3, last)]
                s0, s1, s2, s3 = four_rows(recipe.numbers, wanted, size, recipe.table, (left + column) * size)
                store(flat, row * SPAN + column, s0)
                store(flat, (row + 1) * SPAN + column, s1)
                store(flat, (row + 2) * SPAN + column, s2)
                store(flat, (row + 3) * SPAN + column, s3)
    else:
        halves = recipe.data[: len(recipe.data) // 2 * 2].view(np.uint16)
        for row in range(rows):
            first = order[row] * width + left
            for column in range(0, columns, LANES):
                at = first + column
                if recipe.form == NIBBLES:
                    prefetch(recipe.data, (at + SPAN) >> 1)  # 32 rows at once are too many for the CPU to foresee
                    scale = recipe.numbers[np.uintp(at >> size)]
                    values = nibble_values(recipe.data, at, recipe.table, scale, recipe.kind)
                elif recipe.form == HALVES:
                    prefetch(halves, at + SPAN)
                    values = widened(recipe.kind, load(halves, at))
                else:
                    values = load(recipe.numbers, at)
                store(flat, row * SPAN + column, values)
    for at in range(rows * SPAN, LANES * SPAN, LANES):
        store(flat, at, splat(0))
    turn_in(flat, columns, out)
