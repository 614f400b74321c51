"""Low-rank updates, and tensors with an update added."""

from collections.abc import Callable, Sequence

import numpy as np

from qconvert.base.dtypes import Floats
from qconvert.base.memory import forget, recent, scratch
from qconvert.core.tensor import PANEL_ROWS, Parts, Tensor, pieces
from qconvert.kernels.operand import PRODUCT, Operand, in_sequence


class LowRank(Tensor):
    """`left @ right` for a matrix, or for each matrix of a stack.

    `left(i)` is [rows, rank] and `right(i)` is [rank, width], for matrix i, with any scale folded in.
    They are called when rows are first read, and their results are held only for a while.
    """

    operand_bits = 0

    def __init__(
        self, shape: Sequence[int], rank: int, left: Callable[[int], Floats], right: Callable[[int], Floats]
    ) -> None:
        super().__init__(shape, "F32")
        self.rank = rank
        self._left, self._right = left, right

    def left(self, index: int = 0) -> Floats:
        shape = self.matrix_rows, self.rank  # kernels trust it
        return recent(
            (self, "left", index), lambda: np.require(self._left(index), np.float32, ["C", "W"]).reshape(shape)
        )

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
        left, strips = self.left(index)[first:].reshape(-1), self._strips(index).reshape(-1)
        if first + stop - start == self.matrix_rows:  # encoders go through a matrix once, from the top
            forget((self, "left", index))
            forget((self, "strips", index))
        room = scratch(purpose, (self.rank * PANEL_ROWS,), np.float32)
        return Operand(PRODUCT, in_sequence(stop - start), numbers=left, table=strips, size=self.rank, room=room)

    def _strips(self, index: int) -> Floats:
        from qconvert.kernels.product import in_strips

        return recent((self, "strips", index), lambda: in_strips(self._right(index).reshape(self.rank, self.width)))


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
