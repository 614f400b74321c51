"""The product of a LoRA pair. BLAS would sum in an order that depends on the CPU, and so change output bytes."""

import numpy as np

from qconvert.base.dtypes import Floats
from qconvert.base.memory import aligned_bytes
from qconvert.kernels.jit import inline, kernel
from qconvert.kernels.lanes import LANES, Lanes, copy_bytes, fma, has_avx512, load, splat, store

_CACHED_VALUES = 32768  # of the right factor at a time, to stay in the second-level cache


def in_strips(right: Floats) -> Floats:
    """A [rank, width] factor as [strips, rank, 32], padded with zeros, which the kernel reads straight through."""
    rank, width = right.shape
    count, tail = divmod(width, LANES)
    strips = aligned_bytes((count + bool(tail)) * rank * LANES * 4).view(np.float32).reshape(-1, rank, LANES)
    strips[:count] = right[:, : count * LANES].reshape(rank, count, LANES).transpose(1, 0, 2)
    if tail:
        strips[count] = np.pad(right[:, -tail:], ((0, 0), (0, LANES - tail)))
    return strips


@inline
def four_sums(
    vectors: Floats, at: int, scalars: Floats, firsts: tuple[int, int, int, int], stride: int, rank: int
) -> tuple[Lanes, Lanes, Lanes, Lanes]:
    """Four weighted sums of the `rank` vectors from `at` on. Each one's weights lie `stride` apart in `scalars`."""
    w0, w1, w2, w3 = scalars[firsts[0] :], scalars[firsts[1] :], scalars[firsts[2] :], scalars[firsts[3] :]
    s0 = s1 = s2 = s3 = splat(0)
    for k in range(rank):
        values, place = load(vectors, at + k * LANES), np.uintp(k * stride)
        s0, s1 = fma(values, w0[place], s0), fma(values, w1[place], s1)
        if has_avx512():
            s2, s3 = fma(values, w2[place], s2), fma(values, w3[place], s3)
    if not has_avx512():  # four sums would take every register
        for k in range(rank):
            values, place = load(vectors, at + k * LANES), np.uintp(k * stride)
            s2, s3 = fma(values, w2[place], s2), fma(values, w3[place], s3)
    return s0, s1, s2, s3


@inline
def _put(out: Floats, row: int, column: int, values: Lanes, add: bool, spare: Floats) -> None:
    at, count = row * out.shape[1] + column, out.shape[1] - column
    if count >= LANES:
        store(out, at, load(out, at) + values if add else values)
    else:
        copy_bytes(out, at, spare, 0, 4 * count)
        store(spare, 0, load(spare, 0) + values if add else values)
        copy_bytes(spare, 0, out, at, 4 * count)


@kernel
def multiply(left: Floats, strips: Floats, add: bool, out: Floats, spare: Floats) -> None:
    """Put `left @ right` in `out`, or add it. `left` is flat, and `spare` is room for 32 values."""
    rows, rank = out.shape[0], strips.shape[1]
    group = max(1, _CACHED_VALUES // (rank * LANES))
    for first in range(0, len(strips), group):
        for row in range(0, rows, 4):
            at, last = row * rank, (rows - 1) * rank
            firsts = at, min(at + rank, last), min(at + 2 * rank, last), min(at + 3 * rank, last)
            for strip in range(first, min(first + group, len(strips))):
                s0, s1, s2, s3 = four_sums(strips, strip * rank * LANES, left, firsts, 1, rank)
                _put(out, row, strip * LANES, s0, add, spare)
                if row + 1 < rows:
                    _put(out, row + 1, strip * LANES, s1, add, spare)
                if row + 2 < rows:
                    _put(out, row + 2, strip * LANES, s2, add, spare)
                if row + 3 < rows:
                    _put(out, row + 3, strip * LANES, s3, add, spare)
