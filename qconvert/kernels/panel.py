"""A panel is 32 rows by up to 256 columns, transposed so that each column is one vector, with a row in each lane.

Every sum along a row is then a plain vector sum, and 32 blocks are searched, rounded and packed at once.
"""

import threading
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from qconvert.base.dtypes import Floats
from qconvert.base.memory import scratch
from qconvert.kernels.floats import from_half, widened
from qconvert.kernels.grids import FIELDS, OFFSETS, SCALES, SUPER_OFFSET_FIELD, SUPER_SCALE_FIELD, SUPERBLOCK, Grid
from qconvert.kernels.jit import inline, step
from qconvert.kernels.lanes import (
    LANES,
    Lanes,
    copy_bytes,
    float_bits,
    load,
    prefetch,
    splat,
    store,
    to_float,
    to_int,
    transpose_square,
)
from qconvert.kernels.nibbles import nibble_values
from qconvert.kernels.operand import FLOATS, HALVES, NIBBLES, PRODUCT, Operand
from qconvert.kernels.product import four_sums

WORDS = 80  # room for a superblock of any type, in whole squares: Q8_0 takes 68
_VECTOR_BYTES = 4 * LANES

_per_thread = threading.local()


class Panel(NamedTuple):
    """Working memory. Every array but `flat` and `rows` is [count, lanes]."""

    flat: Floats  # values before they are transposed
    packed: Floats  # the same once transposed, where a word's bits hold two or eight values
    values: Floats  # what is being encoded
    update: Floats
    groups: Floats  # two numbers for each group, passed from one step to the next
    fields: NDArray[np.int32]  # see grids.py
    words: NDArray[np.int32]  # the packed superblock
    rows: NDArray[np.int32]  # the same, transposed back


def thread_panel() -> Panel:
    if not hasattr(_per_thread, "panel"):
        _per_thread.panel = Panel(
            flat=scratch("panel flat", (LANES, SUPERBLOCK), np.float32),
            packed=scratch("panel packed", (SUPERBLOCK // 2, LANES), np.float32),
            values=scratch("panel values", (SUPERBLOCK, LANES), np.float32),
            update=scratch("panel update", (SUPERBLOCK, LANES), np.float32),
            groups=scratch("panel groups", (32, LANES), np.float32),
            fields=scratch("panel fields", (FIELDS, LANES), np.int32),
            words=scratch("panel words", (WORDS, LANES), np.int32),
            rows=scratch("panel rows", (LANES, WORDS), np.int32),
        )
    panel: Panel = _per_thread.panel
    return panel


@step
def transpose(source: NDArray[Any], rows: int, columns: int, out: NDArray[Any]) -> None:
    """Transpose the top left corner of `source` into `out`, a whole square at a time."""
    stride, out_stride = source.shape[1], out.shape[1]
    for row in range(0, rows, 16):
        for column in range(0, columns, 16):
            transpose_square(source, row * stride + column, stride, out, column * out_stride + row, out_stride)


@inline
def to_byte(number: Lanes, low: int) -> Lanes:
    """A code or an integer scale is stored as its distance from the lowest, unless it is an int8."""
    return (to_int(number) - (0 if low < -100 else low)) & 255


@inline
def from_byte(byte: Lanes, low: int) -> Lanes:
    return to_float((byte ^ 128) - 128 if low < -100 else byte + low)


@inline
def group_scale(grid: Grid, fields: NDArray[np.int32], group: int) -> tuple[Lanes, Lanes]:
    """The scale and offset that a group's fields stand for."""
    scale = load(fields, (SCALES + group) * LANES)
    offset = load(fields, (OFFSETS + group) * LANES)
    if grid.scale_high == 0:
        return from_half(scale), from_half(offset) if grid.has_offset else splat(0)
    scales = from_half(load(fields, SUPER_SCALE_FIELD * LANES)) * from_byte(scale, grid.scale_low)
    if not grid.has_offset:
        return scales, splat(0)
    return scales, 0 - from_half(load(fields, SUPER_OFFSET_FIELD * LANES)) * to_float(offset)


@step
def load_panel(operand: Operand, width: int, top: int, left: int, columns: int, panel: Panel, out: Floats) -> None:
    """Fill `out` with the panel at (top, left), by the same arithmetic as reading the tensor's rows.

    Rows past the last are zeros. Panels must come from left to right. Stored rows are transposed while they are
    still packed, which moves a half or an eighth of the bytes.
    """
    if operand.form == PRODUCT:
        _multiply_transposed(operand, top, left, columns, out)
        return
    _gather(operand, width, top, left, columns, panel)
    transpose(panel.flat, LANES, columns * operand.form // 32, out if operand.form == FLOATS else panel.packed)
    if operand.form == HALVES:
        for word in range(columns // 2):
            pair = float_bits(load(panel.packed, word * LANES))
            store(out, 2 * word * LANES, widened(operand.kind, pair & 0xFFFF))
            store(out, (2 * word + 1) * LANES, widened(operand.kind, pair >> 16))
    elif operand.form == NIBBLES:
        for word in range(columns // 8):
            eight = float_bits(load(panel.packed, word * LANES))
            scales = load(panel.groups, word // 4 * LANES)
            for place in range(8):
                codes = (eight >> 4 * (place ^ 1)) & 15  # a byte's high nibble comes first
                store(out, (8 * word + place) * LANES, nibble_values(codes, operand.table, scales, operand.kind))


@inline
def _gather(operand: Operand, width: int, top: int, left: int, columns: int, panel: Panel) -> None:
    """Copy the panel's stored bytes to the rows of `flat`, and for nibbles each 32 columns' scales to `groups`."""
    rows = min(LANES, len(operand.order) - top)
    size = columns * operand.form // 8
    whole = size - size % _VECTOR_BYTES
    if rows < LANES:
        for at in range(0, LANES * SUPERBLOCK, LANES):
            store(panel.flat, at, splat(0))
        for group in range(columns // 32):
            store(panel.groups, group * LANES, splat(0))
    for row in range(rows):
        first = operand.order[top + row] * width + left
        begin = first * operand.form >> 3
        for done in range(0, whole, _VECTOR_BYTES):  # a constant size is copied without a call
            prefetch(operand.data, begin + size + done)  # 32 rows at once are too many for the CPU to foresee
            prefetch(operand.data, begin + size + done + 64)
            copy_bytes(operand.data, begin + done, panel.flat, row * SUPERBLOCK + (done >> 2), _VECTOR_BYTES)
        if whole < size:
            copy_bytes(operand.data, begin + whole, panel.flat, row * SUPERBLOCK + (whole >> 2), size - whole)
        if operand.form == NIBBLES:
            for group in range(columns >> 5):
                panel.groups[group, row] = operand.numbers[np.uintp((first + 32 * group) >> operand.size)]


@inline
def _multiply_transposed(operand: Operand, top: int, left: int, columns: int, out: Floats) -> None:
    rank = operand.size
    if left == 0:
        for row in range(LANES):
            for k in range(rank):
                is_there = top + row < len(operand.order)
                operand.room[k * LANES + row] = operand.numbers[operand.order[top + row] * rank + k] if is_there else 0
    for column in range(0, columns, 4):
        at = (left + column - column % LANES) * rank + column % LANES
        s0, s1, s2, s3 = four_sums(operand.room, 0, operand.table, (at, at + 1, at + 2, at + 3), LANES, rank)
        store(out, column * LANES, s0)
        store(out, (column + 1) * LANES, s1)
        store(out, (column + 2) * LANES, s2)
        store(out, (column + 3) * LANES, s3)
