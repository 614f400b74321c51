"""Rounding merged weights to a 16-bit type, to the nearest value or to the neighbour on the other side.

Sums are taken in a fixed order, because the bytes depend on them.
"""

from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from qconvert.base.dtypes import Bytes, Floats
from qconvert.kernels.floats import bfloat_bits, half_bits, widened
from qconvert.kernels.jit import inline, kernel
from qconvert.kernels.lanes import LANES, Lanes, absolute, float_bits, fma, load, splat, splat_int, store, total, where
from qconvert.kernels.operand import BF16, KINDS
from qconvert.kernels.steering import varied

Halves: TypeAlias = NDArray[np.uint16]

_RUN = 128 * LANES  # values that are summed in float32, before their sum joins a float64


def narrow_sum(base: Floats | Halves, update: Floats, dtype: str, out: Bytes) -> tuple[float, float]:
    """Fill `out` with the nearest values to `base + update`. Returns <out - base, update> and <update, update>.

    `base` may be given as its bits in `dtype`, which saves a pass to widen it.
    """
    return _narrow_from(base, update, False, dtype, out)


def narrow_values(base: Floats, values: Floats, dtype: str, out: Bytes) -> tuple[float, float]:
    """The same, given the merged values in place of the update."""
    return _narrow_from(base, values, True, dtype, out)


def _narrow_from(base: Floats | Halves, given: Floats, is_merged: bool, dtype: str, out: Bytes) -> tuple[float, float]:
    run = _narrow_halves if base.dtype == np.uint16 else _narrow_floats
    arrived, energy = _in_whole_vectors(run, (base, given, out.view(np.uint16)), KINDS[dtype], is_merged)
    return arrived, energy


def narrow_pushed(values: Floats, direction: Floats, push: float, dtype: str, out: Bytes) -> float:
    """Fill `out` with whichever neighbour of each value is nearer to `value + push * direction`.

    Returns what that gains over rounding to nearest: <out - nearest, direction>.
    """
    return _in_whole_vectors(_narrow_pushed, (values, direction, out.view(np.uint16)), KINDS[dtype], push)[0]


def dot(first: Floats, second: Floats) -> float:
    return _in_whole_vectors(_dot, (first, second))[0]


def _in_whole_vectors(
    run: Callable[..., tuple[float, ...]], arrays: tuple[NDArray[Any], ...], *settings: float
) -> tuple[float, ...]:
    """Run a kernel on arrays of one size, and again on their last few values, padded with zeros. Its sums add up."""
    flat = [array.reshape(-1) for array in arrays]
    if len(sizes := {array.size for array in flat}) != 1:
        raise ValueError(f"arrays of {sizes} values")
    sums = run(*flat, *settings)
    if not (tail := sizes.pop() % LANES):
        return sums
    padded = [np.pad(array[-tail:], (0, LANES - tail)) for array in flat]
    more = run(*padded, *settings)
    if flat[-1].dtype == np.uint16:  # the output
        flat[-1][-tail:] = padded[-1][:tail]
    return tuple(first + second for first, second in zip(sums, more, strict=True))


@inline
def _nearest_bits(kind: int, values: Lanes) -> Lanes:
    return bfloat_bits(values) if kind == BF16 else half_bits(values)


@kernel
def _narrow_floats(base: Floats, given: Floats, out: Halves, kind: int, is_merged: bool) -> tuple[float, float]:
    return _narrow(base, out, False, given, out, kind, is_merged)


@kernel
def _narrow_halves(base: Halves, given: Floats, out: Halves, kind: int, is_merged: bool) -> tuple[float, float]:
    return _narrow(given, base, True, given, out, kind, is_merged)


@inline
def _narrow(
    floats: Floats, halves: Halves, in_halves: bool, given: Floats, out: Halves, kind: int, is_merged: bool
) -> tuple[float, float]:
    """The base is read from one of `floats` and `halves`."""
    all_arrived = all_energy = 0.0
    for first in range(0, out.size, _RUN):
        arrived = energy = splat(0)
        for at in range(first, min(first + _RUN, out.size - LANES + 1), LANES):
            before = widened(kind, load(halves, at)) if in_halves else load(floats, at)
            other = load(given, at)
            change = other - before if is_merged else other
            bits = _nearest_bits(kind, other if is_merged else before + other)
            store(out, at, bits)
            arrived = fma(widened(kind, bits) - before, change, arrived)
            energy = fma(change, change, energy)
        all_arrived += total(arrived)
        all_energy += total(energy)
    return all_arrived, all_energy


@kernel
def _narrow_pushed(values: Floats, direction: Floats, out: Halves, kind: int, push: float) -> tuple[float]:
    all_gained = 0.0
    for first in range(0, out.size, _RUN):
        gained = splat(0)
        for at in range(first, min(first + _RUN, out.size - LANES + 1), LANES):
            value, along = load(values, at), load(direction, at)
            bits = _pushed_bits(kind, value, along * varied(push, at // LANES))
            store(out, at, bits)
            nearest = widened(kind, _nearest_bits(kind, value))
            gained = fma(widened(kind, bits) - nearest, along, gained)
        all_gained += total(gained)
    return (all_gained,)


@inline
def _pushed_bits(kind: int, value: Lanes, shift: Lanes) -> Lanes:
    """Both types are a sign and a magnitude, so the next value away from zero has the bits plus 1."""
    bits = _nearest_bits(kind, value)
    is_outward = (float_bits(value) ^ float_bits(shift)) > -1
    other_bits = bits + where(is_outward, splat_int(1), -1)
    nearest, other = widened(kind, bits), widened(kind, other_bits & 0xFFFF)  # NaN if inward from zero
    step, distance = absolute(other - nearest), absolute(other - value)
    to_midpoint = distance - 0.5 * step
    pushed = where(absolute(shift) > to_midpoint, other_bits, bits)
    return where(distance > step, bits, pushed)  # the nearest value already lies on that side


@kernel
def _dot(first: Floats, second: Floats) -> tuple[float]:
    whole = 0.0
    for start in range(0, first.size, _RUN):
        sums = splat(0)
        for at in range(start, min(start + _RUN, first.size - LANES + 1), LANES):
            sums = fma(load(first, at), load(second, at), sums)
        whole += total(sums)
    return (whole,)
