"""Rounding merged weights to a 16-bit type: to the nearest value, or with a bias towards the one on the other side.

Sums are taken in a fixed order, because the bytes depend on them.
"""

from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from qconvert.base.dtypes import Bytes, Floats
from qconvert.kernels.compensation import dithered
from qconvert.kernels.floats import in_whole_vectors, narrowed, widened
from qconvert.kernels.jit import inline, kernel
from qconvert.kernels.lanes import LANES, Lanes, absolute, float_bits, fma, from_bits, load, splat, store, total, where
from qconvert.kernels.operand import KINDS

Halves: TypeAlias = NDArray[np.uint16]

_CHUNK = 128 * LANES  # values that are summed in float32, before their sum joins a float64


def round_nearest(base: Floats | Halves, given: Floats, dtype: str, out: Bytes, is_merged: bool) -> tuple[float, ...]:
    """Round `base + update`, given the update or else the merged values. Returns a `Tally`'s two sums.

    `base` may be given as its bits in `dtype`, which saves a pass to widen it.
    """
    return in_whole_vectors(_round_nearest, [base, given, out.view(np.uint16)], KINDS[dtype], is_merged)


def round_biased(values: Floats, direction: Floats, bias: float, dtype: str, out: Bytes) -> float:
    """Round each value up or down, whichever is nearer to `value + bias * direction`.

    Returns what that gains over rounding to nearest: <out - nearest, direction>.
    """
    return in_whole_vectors(_round_biased, [values, direction, out.view(np.uint16)], KINDS[dtype], bias)[0]


def dot(first: Floats, second: Floats) -> float:
    return in_whole_vectors(_dot, [first, second], has_output=False)[0]


@kernel
def _round_nearest(base: Floats | Halves, given: Floats, out: Halves, kind: int, is_merged: bool) -> tuple[float, ...]:
    all_arrived = all_energy = 0.0
    for first in range(0, out.size, _CHUNK):
        arrived = energy = splat(0)
        for at in range(first, min(first + _CHUNK, out.size - LANES + 1), LANES):
            stored = float_bits(load(base, at))
            before = widened(kind, stored) if base.itemsize == 2 else from_bits(stored)
            other = load(given, at)
            change = other - before if is_merged else other
            bits = narrowed(kind, other if is_merged else before + other)
            store(out, at, bits)
            arrived = fma(widened(kind, bits) - before, change, arrived)
            energy = fma(change, change, energy)
        all_arrived += total(arrived)
        all_energy += total(energy)
    return all_arrived, all_energy


@kernel
def _round_biased(values: Floats, direction: Floats, out: Halves, kind: int, bias: float) -> tuple[float]:
    all_gained = 0.0
    for first in range(0, out.size, _CHUNK):
        gained = splat(0)
        for at in range(first, min(first + _CHUNK, out.size - LANES + 1), LANES):
            value, along = load(values, at), load(direction, at)
            bits = _biased_bits(kind, value, along * dithered(bias, at // LANES))
            store(out, at, bits)
            nearest = widened(kind, narrowed(kind, value))
            gained = fma(widened(kind, bits) - nearest, along, gained)
        all_gained += total(gained)
    return (all_gained,)


@inline
def _biased_bits(kind: int, value: Lanes, shift: Lanes) -> Lanes:
    """Both types are a sign and a magnitude, so the next value away from zero has the bits plus 1."""
    bits = narrowed(kind, value)
    is_outward = (float_bits(value) ^ float_bits(shift)) > -1
    other_bits = where(is_outward, bits + 1, bits - 1)
    other = widened(kind, other_bits & 0xFFFF)  # NaN if inward from zero
    step = absolute(other - widened(kind, bits))
    distance = absolute(other - value)
    biased = where(absolute(shift) > distance - 0.5 * step, other_bits, bits)
    return where(distance > step, bits, biased)  # the nearest value already lies on that side


@kernel
def _dot(first: Floats, second: Floats) -> tuple[float]:
    whole = 0.0
    for start in range(0, first.size, _CHUNK):
        sums = splat(0)
        for at in range(start, min(start + _CHUNK, first.size - LANES + 1), LANES):
            sums = fma(load(first, at), load(second, at), sums)
        whole += total(sums)
    return (whole,)
