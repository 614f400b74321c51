"""Codes with a scale, and perhaps an offset, for each group. Codes fill 32-bit words from the low bits up."""

import numpy as np
from numpy.typing import NDArray

from qconvert.base.dtypes import Bytes, Floats
from qconvert.kernels.floats import from_half, rounded_to
from qconvert.kernels.jit import inline, kernel
from qconvert.kernels.lanes import (
    LANES,
    Lanes,
    from_bits,
    load,
    load_pairs,
    lookup,
    prefetch,
    store,
    to_float,
    transpose_square,
    where,
)

Words = NDArray[np.int32]

# The formulas, by their names in `packings.scaled`.
ZERO_POINT, SIGNED, BIAS, E4M3 = range(4)
FORMULAS = {"zero point": ZERO_POINT, "signed": SIGNED, "bias": BIAS, "e4m3": E4M3}
SQUARE = 16


@inline
def _value(formula: int, kind: int, code: Lanes, scale: Lanes, offset: Lanes) -> Lanes:
    if formula == E4M3:  # a half's bits, but for an exponent bias that is 8 lower
        level = from_half(((code & 0x7F) << 7) | ((code & 0x80) << 8)) * 256.0
        return rounded_to(kind, where((code & 0x7F) == 0x7F, np.nan, level) * scale)
    if formula == BIAS:
        return rounded_to(kind, rounded_to(kind, to_float(code) * scale) + offset)
    if formula == SIGNED:
        code = (code ^ 0x80) - 0x80
    return rounded_to(kind, (to_float(code) - offset) * scale)


@kernel
def by_rows(
    codes: Bytes, bits: int, group: int, scales: Floats, offsets: Floats, formula: int, kind: int, out: Floats
) -> None:
    """Rows of 4 or 8-bit codes. `scales` and `offsets` are [rows, groups]; rows and groups are multiples of 32."""
    rows, width = out.shape
    for row in range(rows):
        for index in range(scales.shape[1]):
            scale, offset = scales[row, index], offsets[row, index]
            for at in range(row * width + index * group, row * width + min((index + 1) * group, width), LANES):
                code = load_pairs(codes, at >> 1, 0) if bits == 4 else load(codes, at)
                store(out, at, _value(formula, kind, code, scale, offset))


@kernel
def by_columns(
    table: Words, count: int, first: int, bits: int, groups: Words, formula: int, kind: int, square: Floats, out: Floats
) -> None:
    """Codes of any width, in any order of groups, with one row of the matrix in each lane.

    Column `first + r` of `table` is row r: `count` scales and `count` offsets as floats, then its words. The table
    has 32 columns to spare. `groups` gives each value's group. Both sides of `out` are multiples of 16.
    """
    rows, width = out.shape
    stride = table.shape[1]
    for row in range(0, rows, LANES):
        top = first + row
        for left in range(0, width, SQUARE):
            for step in range(SQUARE):
                column = min(left + step, groups.size - 1)
                at, shift = top + (2 * count + (column * bits >> 5)) * stride, column * bits & 31
                if shift < bits:  # the strides are too long for the hardware to see a pattern
                    prefetch(table, at + 16 * stride)
                    prefetch(table, at + 16 * stride + 16)
                code = load(table, at) >> shift
                if shift + bits > 32:
                    code |= load(table, at + stride) << (32 - shift)
                scale = from_bits(load(table, top + groups[column] * stride))
                offset = from_bits(load(table, top + (count + groups[column]) * stride))
                store(square, step * LANES, _value(formula, kind, code & ((1 << bits) - 1), scale, offset))
            for half in range(0, min(LANES, rows - row), SQUARE):
                transpose_square(square, half, LANES, out, (row + half) * width + left, width)


@kernel
def regroup_awq(source: Words, target: Words) -> None:
    """From [8n, w] words that each hold outputs 0, 2, 4, 6, 1, 3, 5, 7, to [n, 8w] words that each hold 8 inputs."""
    width = source.shape[1]
    for row in range(source.shape[0] // 8):
        for word in range(width):
            at = np.uintp(word)
            for output in range(8):
                shift = 4 * (output // 2 + output % 2 * 4)
                packed = np.int32(0)
                for step in range(8):
                    packed |= np.int32(((source[8 * row + step, at] >> shift) & 15) << 4 * step)
                target[row, np.uintp(8 * word + output)] = packed


@kernel
def mxfp4_columns(
    words: Words, exponents: Bytes, first: int, levels: Floats, powers: Floats, line: Words, scales: Floats, out: Floats
) -> None:
    """Row r of `out` is value `first + r` of each row of `words`, which has an exponent for every 32 values.

    `line`, `scales` and the rows of `out` are as long as `words` is high, rounded up to a multiple of 32.
    """
    rows, width = out.shape
    for row in range(rows):
        column = first + row
        if row == 0 or column % 8 == 0:
            for at in range(words.shape[0]):
                line[np.uintp(at)] = words[np.uintp(at), np.uintp(column // 8)]
        if row == 0 or column % 32 == 0:
            for at in range(words.shape[0]):
                scales[np.uintp(at)] = powers[exponents[np.uintp(at), np.uintp(column // 32)]]
        for at in range(0, width, LANES):
            store(out, row * width + at, lookup(levels, (load(line, at) >> column % 8 * 4) & 15) * load(scales, at))
