"""Computing a panel from an `Operand`, with the same arithmetic as reading the tensor's rows.

Stored rows are turned while they are still packed, which moves a half or an eighth of the bytes. A LoRA product
is computed turned.
"""

import numpy as np

from qconvert.base.dtypes import Floats
from qconvert.kernels.floats import widened
from qconvert.kernels.grids import SPAN
from qconvert.kernels.jit import inline, step
from qconvert.kernels.lanes import LANES, copy_bytes, float_bits, load, prefetch, splat, store
from qconvert.kernels.nibbles import nibble_values
from qconvert.kernels.operand import HALVES, NIBBLES, PRODUCT, Operand
from qconvert.kernels.panel import Panel, turn_in
from qconvert.kernels.product import four_sums

_VECTOR_BYTES = 4 * LANES


@step
def cook(operand: Operand, width: int, top: int, left: int, columns: int, panel: Panel, out: Floats) -> None:
    """Fill `out` with the panel at (top, left). Rows past the last are zeros. Panels must come from left to right."""
    if operand.form == PRODUCT:
        _product(operand, top, left, columns, out)
        return
    bits = 4 if operand.form == NIBBLES else 16 if operand.form == HALVES else 32
    _gather(operand, bits, width, top, left, columns, panel)
    turn_in(panel.flat, columns * bits // 32, out if bits == 32 else panel.packed)
    if operand.form == HALVES:
        for word in range(columns // 2):
            pair = float_bits(load(panel.packed, word * LANES))
            store(out, 2 * word * LANES, widened(operand.kind, pair & 0xFFFF))
            store(out, (2 * word + 1) * LANES, widened(operand.kind, pair >> 16))
    elif operand.form == NIBBLES:
        for word in range(columns // 8):
            eight, scales = float_bits(load(panel.packed, word * LANES)), load(panel.runs, word // 4 * LANES)
            for place in range(8):
                codes = (eight >> 4 * (place ^ 1)) & 15  # a byte's high nibble comes first
                store(out, (8 * word + place) * LANES, nibble_values(codes, operand.table, scales, operand.kind))


@inline
def _gather(operand: Operand, bits: int, width: int, top: int, left: int, columns: int, panel: Panel) -> None:
    """Copy the panel's stored bytes to the rows of `flat`, and for nibbles each 32 columns' scales to `runs`."""
    size, rows = columns * bits // 8, min(LANES, len(operand.order) - top)
    whole = size - size % _VECTOR_BYTES
    if rows < LANES:
        for at in range(0, LANES * SPAN, LANES):
            store(panel.flat, at, splat(0))
        for run in range(columns // 32):
            store(panel.runs, run * LANES, splat(0))
    for row in range(rows):
        first = operand.order[top + row] * width + left
        begin = first * bits >> 3
        for done in range(0, whole, _VECTOR_BYTES):  # a constant size is copied without a call
            prefetch(operand.data, begin + size + done)  # 32 rows at once are too many for the CPU to foresee
            prefetch(operand.data, begin + size + done + 64)
            copy_bytes(operand.data, begin + done, panel.flat, row * SPAN + (done >> 2), _VECTOR_BYTES)
        if whole < size:
            copy_bytes(operand.data, begin + whole, panel.flat, row * SPAN + (whole >> 2), size - whole)
        if operand.form == NIBBLES:
            for run in range(columns >> 5):
                panel.runs[run, row] = operand.numbers[np.uintp((first + 32 * run) >> operand.size)]


@inline
def _product(operand: Operand, top: int, left: int, columns: int, out: Floats) -> None:
    rank, turned = operand.size, operand.room
    if left == 0:
        for row in range(LANES):
            for k in range(rank):
                is_there = top + row < len(operand.order)
                turned[k * LANES + row] = operand.numbers[operand.order[top + row] * rank + k] if is_there else 0
    for column in range(0, columns, 4):
        at = (left + column - column % LANES) * rank + column % LANES
        s0, s1, s2, s3 = four_sums(turned, 0, operand.table, (at, at + 1, at + 2, at + 3), LANES, rank)
        store(out, column * LANES, s0)
        store(out, (column + 1) * LANES, s1)
        store(out, (column + 2) * LANES, s2)
        store(out, (column + 3) * LANES, s3)
