"""ggml's block types as data: the values that each can hold, and where its bits go.

Every type stands for `scale * level + offset`, with one scale and offset for each run of 16 or 32 weights.
The K-quants store those as small integers, times one f16 step for 256 weights; the others store them as f16.
The layouts follow ggml-common.h and the `dequantize_row_*` functions of ggml-quants.c.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import cache
from typing import NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from qconvert.base.dtypes import Floats, block_layout

SPAN = 256  # columns that the kernels take at once: one K-quant block, or eight small ones

# A span's numbers wait to be packed in 32-bit fields: codes four to a field, then scales, offsets and their steps.
SCALES, OFFSETS, SCALE_STEP, OFFSET_STEP, FIELDS = 64, 80, 96, 97, 98

IQ4_LEVELS = np.array([-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113], np.float32)


class Grid(NamedTuple):
    """What a block type can represent."""

    run: int  # weights that share a scale
    low: int  # the levels are low..high, unless a codebook lists them
    high: int
    steps: int  # about how many steps a run's furthest value lies from its start
    has_offset: bool = False
    # Scales are integers in this range, and offsets integers in -scale_high..0. With no range, both are f16.
    scale_low: int = 0
    scale_high: int = 0


# Some bits of a number and their place in the block: (field, first bit in the field, count, bit in the block).
Placement: TypeAlias = tuple[int, int, int, int]
Layout: TypeAlias = Callable[[int], Iterator[Placement]]  # called with the block's number within the span


def _code(column: int, bit: int, count: int, byte: int, shift: int = 0) -> Placement:
    return column // 4, column % 4 * 8 + bit, count, 8 * byte + shift


def _plane(byte: int, bit: int, count: int, stride: int, first: int = 0, columns: int = SPAN) -> Iterator[Placement]:
    """`count` bits of each code. Columns fill the low bits of `stride` bytes, then the next bits up, and so on."""
    for column in range(columns):
        turn, place = divmod(column, stride)
        group, shift = divmod(turn * count, 8)
        yield _code(first + column, bit, count, byte + group * stride + place, shift)


def _small(has_offset: bool, bits: int) -> Layout:
    """f16 scale, f16 offset, 32 fifth bits, 16 bytes of nibbles, of which each type has what it needs."""

    def layout(block: int) -> Iterator[Placement]:
        yield SCALES + block, 0, 16, 0
        byte = 4 if has_offset else 2
        if has_offset:
            yield OFFSETS + block, 0, 16, 16
        if bits == 5:
            yield from _plane(byte, 4, 1, 1, 32 * block, 32)
            byte += 4
        yield from _plane(byte, 0, 8 if bits == 8 else 4, 16, 32 * block, 32)

    return layout


def _q2_k(_: int) -> Iterator[Placement]:
    for run in range(16):
        yield from ((SCALES + run, 0, 4, 8 * run), (OFFSETS + run, 0, 4, 8 * run + 4))
    yield from _plane(16, 0, 2, 32)
    yield from ((SCALE_STEP, 0, 16, 8 * 80), (OFFSET_STEP, 0, 16, 8 * 82))


def _q3_k(_: int) -> Iterator[Placement]:
    yield from _plane(0, 2, 1, 32)
    yield from _plane(32, 0, 2, 32)
    for run in range(16):
        yield SCALES + run, 0, 4, 8 * (96 + run % 8) + run // 8 * 4
        yield SCALES + run, 4, 2, 8 * (104 + run % 4) + run // 4 * 2
    yield SCALE_STEP, 0, 16, 8 * 108


def _six_bit_header() -> Iterator[Placement]:
    yield from ((SCALE_STEP, 0, 16, 0), (OFFSET_STEP, 0, 16, 16))
    for run in range(4):
        for field, byte, nibble in ((SCALES, 4 + run, 0), (OFFSETS, 8 + run, 4)):
            yield field + run, 0, 6, 8 * byte
            yield field + 4 + run, 4, 2, 8 * byte + 6
            yield field + 4 + run, 0, 4, 8 * (12 + run) + nibble


def _q4_k(_: int) -> Iterator[Placement]:
    yield from _six_bit_header()
    yield from _plane(16, 0, 4, 32)


def _q5_k(_: int) -> Iterator[Placement]:
    yield from _six_bit_header()
    yield from _plane(16, 4, 1, 32)
    yield from _plane(48, 0, 4, 32)


def _q6_k(_: int) -> Iterator[Placement]:
    yield from _plane(0, 0, 4, 64)
    yield from _plane(128, 4, 2, 32)
    yield from ((SCALES + run, 0, 8, 8 * (192 + run)) for run in range(16))
    yield SCALE_STEP, 0, 16, 8 * 208


def _iq4_xs(_: int) -> Iterator[Placement]:
    yield SCALE_STEP, 0, 16, 0
    for run in range(8):
        yield from ((SCALES + run, 4, 2, 16 + 2 * run), (SCALES + run, 0, 4, 32 + 4 * run))
    yield from _plane(8, 0, 4, 16)


_TYPES: dict[str, tuple[Grid, Layout]] = {
    "Q8_0": (Grid(32, -127, 127, 127), _small(False, 8)),
    "Q4_0": (Grid(32, -8, 7, 8), _small(False, 4)),
    "Q4_1": (Grid(32, 0, 15, 15, True), _small(True, 4)),
    "Q5_0": (Grid(32, -16, 15, 16), _small(False, 5)),
    "Q5_1": (Grid(32, 0, 31, 31, True), _small(True, 5)),
    "Q2_K": (Grid(16, 0, 3, 3, True, 0, 15), _q2_k),
    "Q3_K": (Grid(16, -4, 3, 4, False, -32, 31), _q3_k),
    "Q4_K": (Grid(32, 0, 15, 15, True, 0, 63), _q4_k),
    "Q5_K": (Grid(32, 0, 31, 31, True, 0, 63), _q5_k),
    "Q6_K": (Grid(16, -32, 31, 32, False, -128, 127), _q6_k),
    "IQ4_NL": (Grid(32, -127, 113, 9), _small(False, 4)),
    "IQ4_XS": (Grid(32, -127, 113, 9, False, -32, 31), _iq4_xs),
}


class BlockType(NamedTuple):
    grid: Grid
    codebook: Floats | None
    # Rows of (word of the span, field, right shift, left shift, mask in the word), in the order of the words.
    moves: NDArray[np.int32]


@cache
def block_type(name: str) -> BlockType:
    grid, layout = _TYPES[name]
    values, size = block_layout(name)
    masks: dict[tuple[int, int, int], int] = defaultdict(int)  # bits that move by the same shift move together
    for block in range(SPAN // values):
        for field, bit, count, place in layout(block):
            word, position = divmod(8 * size * block + place, 32)
            masks[word, field, position - bit] |= ((1 << count) - 1) << position
    moves = [(word, field, max(-by, 0), max(by, 0), mask) for (word, field, by), mask in sorted(masks.items())]
    return BlockType(grid, IQ4_LEVELS if name.startswith("IQ4") else None, np.array(moves, np.uint32).view(np.int32))
