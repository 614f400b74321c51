"""The two factors of a low-rank update, rearranged before they are read or multiplied."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from qconvert.base.dtypes import Floats
from qconvert.core.lowrank import LowRank
from qconvert.core.tensor import Tensor

_SAMPLED = 64


@dataclass(frozen=True, eq=False)
class Factors:
    """`left(i) @ right(i)` is matrix i of `shape`, which is one matrix or a stack of experts."""

    shape: tuple[int, ...]
    rank: int
    left: Callable[[int], Floats]
    right: Callable[[int], Floats]

    def tensor(self) -> LowRank:
        return LowRank(self.shape, self.rank, self.left, self.right)

    def scaled(self, scale: float) -> "Factors":
        return self if scale == 1 else replace(self, left=lambda at: np.multiply(self.left(at), scale, order="C"))

    def transposed(self) -> "Factors":
        shape = (*self.shape[:-2], self.shape[-1], self.shape[-2])
        return Factors(shape, self.rank, lambda index: self.right(index).T, lambda index: self.left(index).T)

    def expert(self, index: int) -> "Factors":
        return Factors(self.shape[1:], self.rank, lambda _: self.left(index), lambda _: self.right(index))

    def half(self, which: int) -> "Factors":
        """The first (0) or last (1) half of the rows."""
        rows = self.shape[-2] // 2
        shape = (*self.shape[:-2], rows, self.shape[-1])
        return replace(self, shape=shape, left=lambda index: self.left(index)[which * rows : (which + 1) * rows])

    def with_rows(self, order: NDArray[np.intp]) -> "Factors":
        """The same rows in another order."""
        return replace(self, left=lambda index: self.left(index)[order])

    def placed(self, where: slice, rows: int) -> "Factors":
        """An update with `rows` rows, which has these at `where` and zeros elsewhere."""

        def left(index: int) -> Floats:
            out = np.zeros((rows, self.rank), np.float32)
            out[where] = self.left(index)
            return out

        return replace(self, shape=(*self.shape[:-2], rows, self.shape[-1]), left=left)

    @cached_property
    def rms(self) -> float:
        """The size of the first matrix's entries, from an even sample of its rows and columns."""
        rows, columns = (slice(None, None, 1 + size // _SAMPLED) for size in self.shape[-2:])
        with np.errstate(all="ignore"):
            sample = np.einsum("ir,rj->ij", self.left(0)[rows], self.right(0)[:, columns], dtype=np.float64)
            size = math.sqrt(np.square(sample).mean())
        return math.inf if math.isnan(size) else size

    def equals(self, other: "Factors") -> bool:
        """Whether two single matrices have the same factors."""
        return np.array_equal(self.left(0), other.left(0)) and np.array_equal(self.right(0), other.right(0))


def product(left: Tensor, right: Tensor) -> Factors:
    """`left @ right` for two matrices or two stacks. A stack of one matrix is shared by all of the other's."""

    def matrix(tensor: Tensor) -> Callable[[int], Floats]:
        def read(index: int) -> Floats:
            first = index * tensor.matrix_rows % tensor.rows
            return tensor.read(first, first + tensor.matrix_rows)

        return read

    count = max(left.shape[:-2], right.shape[:-2])
    return Factors((*count, left.matrix_rows, right.width), left.width, matrix(left), matrix(right))


def total(terms: Sequence[Factors]) -> Factors:
    """The sum of updates of one shape, whose rank is the sum of theirs."""
    if len(terms) == 1:
        return terms[0]
    return Factors(
        terms[0].shape,
        sum(term.rank for term in terms),
        lambda index: np.hstack([term.left(index) for term in terms]),
        lambda index: np.vstack([term.right(index) for term in terms]),
    )


def stack(experts: Mapping[int, Factors], count: int) -> Factors:
    """`count` matrices as one stack. Zeros stand for absent experts and fill up the lower ranks."""
    rows, width = next(iter(experts.values())).shape
    rank = max(expert.rank for expert in experts.values())

    def left(index: int) -> Floats:
        out = np.zeros((rows, rank), np.float32)
        if expert := experts.get(index):
            out[:, : expert.rank] = expert.left(0)
        return out

    def right(index: int) -> Floats:
        out = np.zeros((rank, width), np.float32)
        if expert := experts.get(index):
            out[: expert.rank] = expert.right(0)
        return out

    return Factors((count, rows, width), rank, left, right)
