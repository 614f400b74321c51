"""Small steps on floats, and conversions between float32 and the 16-bit types, rounding to nearest even.

Those are written in integer arithmetic, because LLVM's own conversions need a runtime library on some CPUs.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from qconvert.base.dtypes import Bytes, Floats
from qconvert.kernels.jit import inline, kernel
from qconvert.kernels.lanes import LANES, Lanes, absolute, float_bits, from_bits, load, maximum, minimum, store, where
from qconvert.kernels.operand import BF16, F16, KINDS


@inline
def clamp(values: Lanes, low: Lanes, high: Lanes) -> Lanes:
    """A NaN becomes `low`."""
    return minimum(maximum(values, low), high)


@inline
def inverse(values: Lanes) -> Lanes:
    """1 / values, or 0 where that would overflow."""
    return where(absolute(values) > 3e-39, 1 / values, 0)


@inline
def bfloat_bits(values: Lanes) -> Lanes:
    bits = float_bits(values)
    return where(values == values, (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16, 0x7FC0)


@inline
def half_bits(values: Lanes) -> Lanes:
    """A NaN becomes an infinity."""
    size = absolute(values)
    bits = minimum(float_bits(size), 143 << 23)  # 65536 and above are infinite
    normal = (bits - (112 << 23) + 0xFFF + ((bits >> 13) & 1)) >> 13
    subnormal = float_bits(size + 0.5) - (126 << 23)  # adding 0.5 leaves steps of 2^-24
    return where(bits < (113 << 23), subnormal, normal) | ((float_bits(values) >> 16) & 0x8000)


@inline
def from_half(bits: Lanes) -> Lanes:
    size = (bits & 0x7FFF) << 13
    normal = size + where(size < (31 << 23), size * 0 + (112 << 23), 224 << 23)
    subnormal = float_bits(from_bits(size + (113 << 23)) - 2.0**-14)
    return from_bits(where(size < (1 << 23), subnormal, normal) | ((bits & 0x8000) << 16))


@inline
def widened(kind: int, bits: Lanes) -> Lanes:
    return from_bits(bits << 16) if kind == BF16 else from_half(bits)


@inline
def narrowed(kind: int, values: Lanes) -> Lanes:
    return bfloat_bits(values) if kind == BF16 else half_bits(values)


@inline
def rounded_to(kind: int, values: Lanes) -> Lanes:
    """The nearest values of a float type."""
    if kind == BF16:
        return from_bits(bfloat_bits(values) << 16)
    return from_half(half_bits(values)) if kind == F16 else values


@kernel
def _widen(bits: NDArray[np.uint16], out: Floats, kind: int) -> None:
    for at in range(0, out.size - LANES + 1, LANES):
        store(out, at, widened(kind, load(bits, at)))


@kernel
def _narrow(values: Floats, out: NDArray[np.uint16], kind: int) -> None:
    for at in range(0, out.size - LANES + 1, LANES):
        store(out, at, narrowed(kind, load(values, at)))


def widen(data: Bytes, dtype: str, out: Floats) -> None:
    """Fill `out` from the bytes of BF16 or F16 values."""
    in_whole_vectors(_widen, [data.view(np.uint16), out], KINDS[dtype])


def narrow(values: Floats, dtype: str, out: Bytes) -> None:
    """Fill `out` with the bytes of `values` as BF16 or F16."""
    in_whole_vectors(_narrow, [values, out.view(np.uint16)], KINDS[dtype])


def in_whole_vectors(
    function: Callable[..., Any], arrays: list[NDArray[Any]], *settings: float, has_output: bool = True
) -> tuple[float, ...]:
    """Run a kernel on arrays of one size, and again on their last few values, padded with zeros.

    The last array is its output. Any sums that it returns add up.
    """
    flat = [array.reshape(-1) for array in arrays]
    if len(sizes := {array.size for array in flat}) != 1:
        raise ValueError(f"arrays of {sizes} values")
    sums = function(*flat, *settings) or ()
    if not (tail := sizes.pop() % LANES):
        return sums
    padded = [np.pad(array[-tail:], (0, LANES - tail)) for array in flat]
    more = function(*padded, *settings) or ()
    if has_output:
        flat[-1][-tail:] = padded[-1][:tail]
    return tuple(first + second for first, second in zip(sums, more, strict=True))
