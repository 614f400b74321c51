"""Conversions between float32 and the 16-bit types, rounding to nearest even.

They are written in integer arithmetic, because LLVM's own conversions need a runtime library on some CPUs.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from qconvert.base.dtypes import Bytes, Floats
from qconvert.kernels.jit import inline, kernel
from qconvert.kernels.lanes import (
    LANES,
    Lanes,
    absolute,
    float_bits,
    from_bits,
    load,
    minimum,
    store,
    where,
)
from qconvert.kernels.operand import BF16, F16, KINDS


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
def rounded_to(kind: int, values: Lanes) -> Lanes:
    """The nearest values of a float type."""
    if kind == BF16:
        return from_bits(bfloat_bits(values) << 16)
    return from_half(half_bits(values)) if kind == F16 else values


@kernel
def _widen(bits: NDArray[np.uint16], kind: int, out: Floats) -> None:
    for at in range(0, out.size - LANES + 1, LANES):
        store(out, at, widened(kind, load(bits, at)))


@kernel
def _narrow(values: Floats, kind: int, out: NDArray[np.uint16]) -> None:
    for at in range(0, out.size - LANES + 1, LANES):
        store(out, at, bfloat_bits(load(values, at)) if kind == BF16 else half_bits(load(values, at)))


def widen(data: Bytes, dtype: str, out: Floats) -> None:
    """Fill `out` from the bytes of BF16 or F16 values."""
    _with_tail(_widen, data.view(np.uint16), KINDS[dtype], out.reshape(-1))


def narrow(values: Floats, dtype: str, out: Bytes) -> None:
    """Fill `out` with the bytes of `values` as BF16 or F16."""
    _with_tail(_narrow, values.reshape(-1), KINDS[dtype], out.view(np.uint16))


def _with_tail(convert: Any, source: NDArray[Any], kind: int, out: NDArray[Any]) -> None:
    if source.size != out.size:
        raise ValueError(f"{source.size} values for {out.size} places")
    convert(source, kind, out)
    if tail := out.size % LANES:
        last = np.empty(LANES, out.dtype)
        convert(np.resize(source[-tail:], LANES), kind, last)
        out[-tail:] = last[:tail]
