"""The block encoder's inputs: rows that are still packed, or still a LoRA's two factors.

The encoder unpacks and merges a panel at a time, inside a core's cache. One call then covers millions of weights
in a few megabytes, which leaves the Python between calls, and so the GIL, next to nothing to do.
"""

from functools import lru_cache
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from qconvert.base.dtypes import Bytes, Floats

# The forms, and what `data`, `numbers` and `table` hold in each. A stored form's number is its bits for a value.
ABSENT = 0
FLOATS = 32  # the 32-bit values, -, -
HALVES = 16  # the 16-bit values, -, -
NIBBLES = 4  # two codes to a byte, a scale for each 2^`size` of them, the 16 levels
PRODUCT = -1  # -, the left factor's rows of `size`, the right factor in strips

# How kernels are told a float type.
F32, BF16, F16 = 0, 1, 2
KINDS = {"F32": F32, "BF16": BF16, "F16": F16}

_NO_NUMBERS = np.empty(0, np.float32)


class Operand(NamedTuple):
    """One type for every form, with flat arrays, so that one compiled kernel serves them all."""

    form: int
    order: NDArray[np.intp]  # for each row, which of the stored rows it is
    data: Bytes = np.empty(0, np.uint8)
    numbers: Floats = _NO_NUMBERS
    table: Floats = _NO_NUMBERS
    kind: int = F32  # the float type of the values
    size: int = 0
    room: Floats = _NO_NUMBERS  # for the kernel to hold 32 rows of a product's left factor


@lru_cache(64)
def in_sequence(count: int) -> NDArray[np.intp]:
    return np.arange(count)


def floats(values: Floats) -> Operand:
    return Operand(FLOATS, in_sequence(len(values)), values.reshape(-1).view(np.uint8))


NOTHING = Operand(ABSENT, in_sequence(0))
