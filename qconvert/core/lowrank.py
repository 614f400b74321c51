"""Low-rank updates, and tensors with an update added."""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property, partial

import numpy as np
from numpy.typing import NDArray

from qconvert.base.dtypes import Floats
from qconvert.base.memory import forget, recent, scratch
from qconvert.core import views
from qconvert.core.tensor import PANEL_ROWS, Parts, Tensor, pieces
from qconvert.kernels.operand import PRODUCT, Operand, in_sequence

Factor = Callable[[int], Floats]  # from the number of a matrix in its stack

_SAMPLED = 64


class LowRank(Tensor):
    """`left @ right` for a matrix, or for each matrix of a stack.

    `left(i)` is [rows, rank] and `right(i)` is [rank, width], for matrix i, with any scale folded in.
    They are called when rows are first read, and their results are held only for a while.
    Rearranging an update rearranges its factors, so the result is low-rank too.
    """

    operand_bits = 0

    def __init__(self, shape: Sequence[int], rank: int, left: Factor, right: Factor) -> None:
        super().__init__(shape, "F32")
        self.rank = rank
        self._left = left
        self._right = right

    def left(self, index: int = 0) -> Floats:
        def compute() -> Floats:  # the kernels trust this layout
            return np.require(self._left(index), np.float32, ["C", "W"]).reshape(self.matrix_rows, self.rank)

        return recent((self, "left", index), compute)

    def right(self, index: int = 0) -> Floats:
        return recent((self, "right", index), lambda: np.ascontiguousarray(self._right(index), np.float32))

    def read_into(self, start: int, out: Floats, add: bool = False) -> None:
        from qconvert.kernels.lanes import LANES
        from qconvert.kernels.product import multiply

        for index, first, part in pieces(start, len(out), self.matrix_rows):
            left = self.left(index)[first : first + part.stop - part.start]
            multiply(left.reshape(-1), self._strips(index), add, out[part], np.empty(LANES, np.float32))

    def operand(self, start: int, stop: int, purpose: str) -> Operand:
        index, first = divmod(start, self.matrix_rows)
        if first + stop - start > self.matrix_rows:
            return super().operand(start, stop, purpose)
        left = self.left(index)[first:].reshape(-1)
        strips = self._strips(index).reshape(-1)
        if first + stop - start == self.matrix_rows:  # encoders go through a matrix once, from the top
            forget((self, "left", index))
            forget((self, "strips", index))
        room = scratch(purpose, (self.rank * PANEL_ROWS,), np.float32)
        return Operand(PRODUCT, in_sequence(stop - start), numbers=left, table=strips, size=self.rank, room=room)

    def _strips(self, index: int) -> Floats:
        from qconvert.kernels.product import in_strips

        return recent((self, "strips", index), lambda: in_strips(self._right(index).reshape(self.rank, self.width)))

    def factors(self) -> tuple[Tensor, Tensor]:
        """The left and the right factor, stacked as the update is."""
        left = views.from_matrices((*self.shape[:-1], self.rank), self.left)
        right = views.from_matrices((*self.shape[:-2], self.rank, self.width), self.right)
        return left, right

    @cached_property
    def rms(self) -> float:
        """The size of the first matrix's entries, from an even sample of its rows and columns."""
        rows, columns = (slice(None, None, 1 + size // _SAMPLED) for size in self.shape[-2:])
        with np.errstate(all="ignore"):
            sample = np.einsum("ir,rj->ij", self._left(0)[rows], self._right(0)[:, columns], dtype=np.float64)
            size = math.sqrt(np.square(sample).mean())
        return math.inf if math.isnan(size) else size

    def scaled(self, scale: float) -> "LowRank":
        return self if scale == 1 else self._with_left(lambda left: np.multiply(left, scale, order="C"))

    def with_row_gain(self, gain: Callable[[], Floats]) -> "LowRank":
        return self._with_left(lambda left: left * gain()[:, None])

    def with_column_gain(self, gain: Callable[[], Floats]) -> "LowRank":
        return LowRank(self.shape, self.rank, self._left, lambda index: self._right(index) * gain())

    def transposed(self) -> "LowRank":
        shape = (*self.shape[:-2], self.width, self.matrix_rows)
        return LowRank(shape, self.rank, lambda index: self._right(index).T, lambda index: self._left(index).T)

    def expert(self, index: int) -> "LowRank":
        return LowRank(self.shape[1:], self.rank, lambda _: self._left(index), lambda _: self._right(index))

    def take_rows(self, order: NDArray[np.intp]) -> "LowRank":
        return self._with_left(lambda left: left[order], rows=len(order))

    def placed(self, where: slice, rows: int) -> "LowRank":
        """An update with `rows` rows, which has these at `where` and zeros elsewhere."""

        def place(left: Floats) -> Floats:
            out = np.zeros((rows, self.rank), np.float32)
            out[where] = left
            return out

        return self._with_left(place, rows)

    def _with_left(self, change: Callable[[Floats], Floats], rows: int = 0) -> "LowRank":
        shape = (*self.shape[:-2], rows or self.matrix_rows, self.width)
        return LowRank(shape, self.rank, lambda index: change(self._left(index)), self._right)


def product(left: Tensor, right: Tensor) -> LowRank:
    """`left @ right` for two matrices or two stacks. A stack of one matrix is shared by all of the other's."""
    count = max(left.shape[:-2], right.shape[:-2])
    shape = (*count, left.matrix_rows, right.width)
    return LowRank(shape, left.width, partial(views.read_matrix, left), partial(views.read_matrix, right))


def total(terms: Sequence[LowRank]) -> LowRank:
    """The sum of updates of one shape, whose rank is the sum of theirs."""
    if len(terms) == 1:
        return terms[0]
    return LowRank(
        terms[0].shape,
        sum(term.rank for term in terms),
        lambda index: np.hstack([term._left(index) for term in terms]),
        lambda index: np.vstack([term._right(index) for term in terms]),
    )


def stack(experts: Mapping[int, LowRank], count: int) -> LowRank:
    """`count` matrices as one stack. Zeros stand for absent experts and fill up the lower ranks."""
    rows, width = next(iter(experts.values())).shape
    rank = max(expert.rank for expert in experts.values())

    def left(index: int) -> Floats:
        out = np.zeros((rows, rank), np.float32)
        if expert := experts.get(index):
            out[:, : expert.rank] = expert._left(0)
        return out

    def right(index: int) -> Floats:
        out = np.zeros((rank, width), np.float32)
        if expert := experts.get(index):
            out[: expert.rank] = expert._right(0)
        return out

    return LowRank((count, rows, width), rank, left, right)


class Merged(Tensor):
    """`base + update`, summed in float32. `update` is any tensor of the same shape, and a `LowRank` is fastest."""

    def __init__(self, base: Tensor, update: Tensor) -> None:
        super().__init__(base.shape, base.dtype)
        self.parts: Parts = Parts(base, update)

    def read_into(self, start: int, out: Floats) -> None:
        self.parts.base.read_into(start, out)
        if isinstance(update := self.parts.update, LowRank):
            update.read_into(start, out, add=True)
        else:
            out += update.read(start, start + len(out))
