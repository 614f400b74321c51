"""Passes over stored floats that need not convert them: looking for NaN and infinity, and a checksum."""

import numpy as np
from numpy.typing import NDArray

from qconvert.base.dtypes import NUMPY_TYPES, Bytes, as_floats
from qconvert.kernels.jit import kernel

# A value is not finite when all its exponent bits are set. A 32-bit word holds two 16-bit values.
_EXPONENTS = {"F32": (0x7F800000, 0x7F800000), "BF16": (0x7F800000, 0x7F80), "F16": (0x7C000000, 0x7C00)}


@kernel
def _any_set(words: NDArray[np.uint32], first: np.uint32, second: np.uint32) -> bool:
    found = False
    for at in range(words.size):
        found |= (np.uint32(words[at] & first) == first) | (np.uint32(words[at] & second) == second)
    return found


def all_finite(data: Bytes, dtype: str) -> bool:
    """Whether these bytes of a plain type hold no NaN and no infinity."""
    whole = data.size // 4 * 4 if dtype in _EXPONENTS else 0
    if whole and _any_set(data[:whole].view(np.uint32), *map(np.uint32, _EXPONENTS[dtype])):
        return False
    rest = as_floats(data[whole:], dtype) if dtype in _EXPONENTS else data.view(NUMPY_TYPES[dtype])
    return bool(np.isfinite(rest).all())


@kernel
def _sum_halves(halves: NDArray[np.uint16]) -> int:
    total = np.uint32(0)
    for at in range(halves.size):
        total = np.uint32(total + halves[at])
    return int(total)


def checksum(data: Bytes) -> int:
    """The sum of the 16-bit words, modulo 2^32. Pieces' sums add up to the whole's, and it runs at memory speed."""
    return _sum_halves(data.view(np.uint16))
