"""A block type's record, in the form that the kernels take."""

from collections import defaultdict
from functools import cache
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from qconvert.base.dtypes import Floats
from qconvert.base.storage_types import BLOCK_TYPES, CODE, OFFSET, SCALE, SUPER_OFFSET, SUPER_SCALE, BlockType
from qconvert.kernels.codebooks import IQ4_LEVELS

SUPERBLOCK = 256  # columns that the kernels take at once: one K-quant block, or eight small ones

# A superblock's numbers wait to be packed in 32-bit fields. The codes come first, four to a field.
SCALES, OFFSETS, SUPER_SCALE_FIELD, SUPER_OFFSET_FIELD, FIELDS = 64, 80, 96, 97, 98
_FIRST_FIELDS = {SCALE: SCALES, OFFSET: OFFSETS, SUPER_SCALE: SUPER_SCALE_FIELD, SUPER_OFFSET: SUPER_OFFSET_FIELD}

# With an importance matrix, these follow the first inset of every type that has an offset.
_IMATRIX_INSETS = [
    (-0.45, 0), (0, -0.45), (0, 0.9), (-0.9, 0), (-0.45, -0.45), (0, -0.9), (-0.45, 0.9), (0.9, 0.9), (-0.9, -0.45),
    (0.9, 0), (0.45, -0.45), (-0.9, -0.9),
]  # fmt: skip


class Grid(NamedTuple):
    """What a block type can represent."""

    group_size: int
    low: int  # the levels are low..high, unless a codebook lists them
    high: int
    steps: int  # about how many steps a group's furthest value lies from its start
    has_offset: bool
    # Scales are integers in this range, and offsets integers in -scale_high..0. With no range, both are f16.
    scale_low: int
    scale_high: int


class Codec(NamedTuple):
    grid: Grid
    codebook: Floats | None
    # Rows of (word of the superblock, field, right shift, left shift, mask in the word), in the order of the words.
    moves: NDArray[np.int32]


@cache
def codec(dtype: str) -> Codec:
    record = BLOCK_TYPES[dtype]
    return Codec(_grid(record), IQ4_LEVELS if record.has_iq4_levels else None, _moves(record))


@cache
def scale_candidates(dtype: str, has_imatrix: bool) -> Floats:
    """Rows of two levels: for where a group starts (zero, if it has no offset), and for its furthest value."""
    record = BLOCK_TYPES[dtype]
    if not record.insets:
        peaks = record.imatrix_peaks if has_imatrix else record.peaks
        return np.array([(0, peak) for peak in peaks], np.float32).reshape(-1, 2)
    insets = [record.insets[0], *_IMATRIX_INSETS] if has_imatrix else record.insets
    return np.array([(low, codec(dtype).grid.high - high) for low, high in insets], np.float32)


def _grid(record: BlockType) -> Grid:
    has_offset = record.count(OFFSET) > 0

    def integer_range(number: int) -> tuple[int, int]:
        size = 1 << sum(bits.width for bits in record.layout if (bits.number, bits.position) == (number, 0))
        return (0, size - 1) if has_offset else (-size // 2, size // 2 - 1)

    low, high = integer_range(CODE)
    low = max(low, -127)  # ggml never writes -128
    steps = max(-low, high)
    if record.has_iq4_levels:
        low, high, steps = -127, 113, 9
    scale_range = integer_range(SCALE) if record.count(SUPER_SCALE) else (0, 0)
    return Grid(record.block_size // record.count(SCALE), low, high, steps, has_offset, *scale_range)


def _moves(record: BlockType) -> NDArray[np.int32]:
    counts = {number: record.count(number) for number in (CODE, *_FIRST_FIELDS)}
    masks: dict[tuple[int, int, int], int] = defaultdict(int)  # bits that move by the same shift move together
    placed = 0
    for block in range(SUPERBLOCK // record.block_size):
        for bits in record.layout:
            position = block * counts[bits.number] + bits.position
            field, byte = divmod(position, 4) if bits.number == CODE else (_FIRST_FIELDS[bits.number] + position, 0)
            word, place = divmod(placed, 32)
            masks[word, field, place - 8 * byte - bits.first] |= ((1 << bits.width) - 1) << place
            placed += bits.width
    moves = [(word, field, max(-by, 0), max(by, 0), mask) for (word, field, by), mask in sorted(masks.items())]
    return np.array(moves, np.uint32).view(np.int32)
