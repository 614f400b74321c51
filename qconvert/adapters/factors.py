"""The two factors of a low-rank update, rearranged before they are read or multiplied."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from qconvert.dtypes import Floats
from qconvert.lowrank import LowRank
from qconvert.tensor import Tensor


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

    def as_half(self, which: int) -> "Factors":
        """The first (0) or last (1) half of an update with twice the rows, and zeros in the other half."""
        rows = self.shape[-2]
        shape, margins = (*self.shape[:-2], 2 * rows, self.shape[-1]), (which * rows, (1 - which) * rows)
        return replace(self, shape=shape, left=lambda index: np.pad(self.left(index), (margins, (0, 0))))

    def equals(self, other: "Factors") -> bool:
        """Whether two single matrices have the same factors."""
        return np.array_equal(self.left(0), other.left(0)) and np.array_equal(self.right(0), other.right(0))


def product(left: Tensor, right: Tensor) -> Factors:
    """`left @ right` for two matrices or two stacks."""

    def matrix(tensor: Tensor) -> Callable[[int], Floats]:
        return lambda index: tensor.read(index * tensor.matrix_rows, (index + 1) * tensor.matrix_rows)

    return Factors((*left.shape[:-1], right.width), left.width, matrix(left), matrix(right))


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
