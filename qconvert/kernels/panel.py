"""A panel is 32 rows by up to 256 columns, turned so that each column is one vector, with a row in each lane.

Every sum along a row is then a plain vector sum, and 32 blocks are searched, rounded and packed at once.
"""

import threading
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from qconvert.base.dtypes import Floats
from qconvert.base.memory import aligned_bytes
from qconvert.kernels.floats import from_half
from qconvert.kernels.grids import FIELDS, OFFSET_STEP, OFFSETS, SCALE_STEP, SCALES, SPAN, Grid
from qconvert.kernels.jit import inline, step
from qconvert.kernels.lanes import LANES, Lanes, load, splat, to_float, transpose_square

WORDS = 80  # room for a span of any type, in whole squares: Q8_0 takes 68

_per_thread = threading.local()


class Panel(NamedTuple):
    """Working memory. Every array but `flat` and `rows` is [count, lanes]."""

    flat: Floats  # values before they are turned: [lanes, SPAN]
    packed: Floats  # the same once turned, where a word's bits hold two or eight values
    values: Floats  # what is being encoded
    update: Floats
    runs: Floats  # two numbers for each run, passed from one step to the next
    fields: NDArray[np.int32]  # see grids.py
    words: NDArray[np.int32]  # the packed span
    rows: NDArray[np.int32]  # the same, turned back: [lanes, WORDS]


def thread_panel() -> Panel:
    if not hasattr(_per_thread, "panel"):
        counts = SPAN, SPAN // 2, SPAN, SPAN, 32
        flat, packed, values, update, runs = (_vectors(count).view(np.float32) for count in counts)
        packing = _vectors(FIELDS), _vectors(WORDS), _vectors(WORDS).reshape(LANES, WORDS)
        _per_thread.panel = Panel(flat.reshape(LANES, SPAN), packed, values, update, runs, *packing)
    panel: Panel = _per_thread.panel
    return panel


def _vectors(count: int) -> NDArray[np.int32]:
    return aligned_bytes(4 * count * LANES).view(np.int32).reshape(count, LANES)


@step
def turn_in(rows: NDArray[Any], columns: int, out: NDArray[Any]) -> None:
    """Turn the first `columns` of 32 rows into vectors, a whole square at a time."""
    for row in range(0, LANES, 16):
        for column in range(0, columns, 16):
            transpose_square(rows, row * rows.shape[1] + column, rows.shape[1], out, column * LANES + row, LANES)


@step
def turn_out(turned: NDArray[Any], columns: int, rows: NDArray[Any]) -> None:
    for row in range(0, LANES, 16):
        for column in range(0, columns, 16):
            transpose_square(turned, column * LANES + row, LANES, rows, row * rows.shape[1] + column, rows.shape[1])


@inline
def stored_less(low: int) -> int:
    """What is subtracted from a number to store it: its lowest value, unless it has 8 bits in two's complement."""
    return 0 if low < -100 else low


@inline
def from_byte(byte: Lanes, low: int) -> Lanes:
    return to_float((byte ^ 128) - 128 if low < -100 else byte + low)


@inline
def run_scale(grid: Grid, fields: NDArray[np.int32], run: int) -> tuple[Lanes, Lanes]:
    """The scale and offset that a run's fields stand for."""
    scale, offset = load(fields, (SCALES + run) * LANES), load(fields, (OFFSETS + run) * LANES)
    if grid.scale_high == 0:
        return from_half(scale), from_half(offset) if grid.has_offset else splat(0)
    scales = from_half(load(fields, SCALE_STEP * LANES)) * from_byte(scale, grid.scale_low)
    if not grid.has_offset:
        return scales, splat(0)
    return scales, 0 - from_half(load(fields, OFFSET_STEP * LANES)) * to_float(offset)
