"""Lazy rearrangements of tensors. Each one rearranges a merged tensor's base and update alike."""

import itertools
from bisect import bisect_right
from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import ArrayLike, NDArray

from qconvert.base.dtypes import Bytes, Floats, byte_size
from qconvert.base.memory import recent
from qconvert.core.tensor import Parts, Tensor, pieces
from qconvert.kernels.operand import Operand

_NEARBY_ROWS = 256  # reading so many rows too many is cheaper than a read for each run


class Computed(Tensor):
    """A tensor whose rows come from a function with `read_into`'s signature."""

    def __init__(self, shape: Sequence[int], dtype: str, fill: Callable[[int, Floats], None]) -> None:
        super().__init__(shape, dtype)
        self._fill = fill

    def read_into(self, start: int, out: Floats) -> None:
        self._fill(start, out)


def constant(values: ArrayLike, dtype: str = "F32") -> Tensor:
    array = np.asarray(values, np.float32)
    matrix = array.reshape(-1, array.shape[-1] if array.ndim else 1)
    return Computed(array.shape, dtype, lambda start, out: np.copyto(out, matrix[start : start + len(out)]))


def zeros(shape: Sequence[int], dtype: str = "F32") -> Tensor:
    return Computed(shape, dtype, lambda start, out: out.fill(0))


def from_matrices(shape: Sequence[int], matrix: Callable[[int], Floats], dtype: str = "F32") -> Tensor:
    """A matrix or a stack, of which `matrix(i)` gives matrix i whole."""

    def fill(start: int, out: Floats) -> None:
        for index, first, part in pieces(start, len(out), shape[-2]):
            out[part] = matrix(index)[first : first + part.stop - part.start]

    return Computed(shape, dtype, fill)


def read_matrix(tensor: Tensor, index: int) -> Floats:
    """One matrix of a stack. A stack of one gives that for every index."""
    first = index * tensor.matrix_rows % tensor.rows
    return tensor.read(first, first + tensor.matrix_rows)


def mapped(tensor: Tensor, function: Callable[[Floats], ArrayLike]) -> Tensor:
    """`function` applied to the values, a [count, width] block at a time, in float32.

    Of a merged tensor, the new update is the change that the old one makes to the function's result.
    """

    def fill(start: int, out: Floats) -> None:
        tensor.read_into(start, out)
        out[:] = function(out)

    view = Computed(tensor.shape, "F32", fill)
    if parts := tensor.parts:
        base = mapped(parts.base, function)
        base.packing = parts.base.packing

        def change(update: Tensor) -> Tensor:
            return difference(mapped(combined(np.add, parts.base, update), function), base)

        view.parts = Parts(base, *_updates(change, [parts]), is_exact=False)
    return view


def difference(first: Tensor, second: Tensor) -> Tensor:
    """The values of `first` less those of `second`. It is an update, and so has no parts of its own."""
    return combined(np.subtract, first, second)


def combined(operation: np.ufunc, first: Tensor, second: Tensor) -> Tensor:
    """`operation` on the values alone. This makes parts and factors; it is no view, and carries no update."""

    def fill(start: int, out: Floats) -> None:
        first.read_into(start, out)
        operation(out, second.read(start, start + len(out)), out=out)

    return Computed(first.shape, "F32", fill)


def whole(tensor: Tensor, shape: Sequence[int], function: Callable[[Floats], ArrayLike]) -> Tensor:
    """Any rearrangement of a small tensor, which is read whole. `function` takes and gives full shapes."""

    def build(source: Tensor) -> Tensor:
        def compute() -> Floats:
            return np.asarray(function(source.array()), np.float32).reshape(-1, view.width)

        view = Computed(shape, source.dtype, lambda at, out: np.copyto(out, recent(view, compute)[at : at + len(out)]))
        return view

    return _with_parts(build, tensor)


def reshape(tensor: Tensor, shape: Sequence[int]) -> Tensor:
    """The same values in the same order. One dimension may be -1."""
    sizes = np.broadcast_to(0, tensor.shape).reshape(shape).shape
    return tensor if sizes == tensor.shape else _with_parts(lambda source: _Reshaped(source, sizes), tensor)


def take_rows(tensor: Tensor, order: ArrayLike) -> Tensor:
    """The rows that `order` names, from each matrix of a stack. A vector's entries count as its rows."""
    indices = np.asarray(order, np.intp)
    if len(tensor.shape) == 1:
        return take_columns(tensor, indices)
    return _with_parts(lambda source: _TakenRows(source, indices), tensor)


def slice_rows(tensor: Tensor, begin: int, end: int) -> Tensor:
    """Rows begin..end of each matrix of a stack. A vector's entries count as its rows."""
    if len(tensor.shape) == 1:
        return take_columns(tensor, np.arange(begin, end))

    def build(source: Tensor) -> Tensor:
        def fill(start: int, out: Floats) -> None:
            for matrix, first, part in pieces(start, len(out), end - begin):
                source.read_into(matrix * source.matrix_rows + begin + first, out[part])

        return Computed((*source.shape[:-2], end - begin, source.width), source.dtype, fill)

    return _with_parts(build, tensor)


def take_columns(tensor: Tensor, order: ArrayLike) -> Tensor:
    indices = np.asarray(order, np.intp)

    def build(source: Tensor) -> Tensor:
        def fill(start: int, out: Floats) -> None:
            source.read(start, start + len(out)).take(indices, axis=1, out=out, mode="clip")

        return Computed((*source.shape[:-1], len(indices)), source.dtype, fill)

    return _with_parts(build, tensor)


def concat(tensors: Sequence[Tensor]) -> Tensor:
    """Joined along the first axis."""
    if len(tensors[0].shape) == 1:
        return reshape(concat([reshape(tensor, (-1, 1)) for tensor in tensors]), (-1,))

    def build(*sources: Tensor) -> Tensor:
        firsts = [0, *itertools.accumulate(source.rows for source in sources)]

        def fill(start: int, out: Floats) -> None:
            for index in range(bisect_right(firsts, start) - 1, bisect_right(firsts, start + len(out) - 1)):
                begin, end = max(start, firsts[index]), min(start + len(out), firsts[index + 1])
                sources[index].read_into(begin - firsts[index], out[begin - start : end - start])

        return Computed((sum(source.shape[0] for source in sources), *sources[0].shape[1:]), sources[0].dtype, fill)

    return _with_parts(build, *tensors)


def stack(tensors: Sequence[Tensor]) -> Tensor:
    """Joined along a new first axis."""
    return reshape(concat(tensors), (len(tensors), *tensors[0].shape))


def transpose(tensor: Tensor) -> Tensor:
    """The last two axes swapped. One matrix of the source is held in memory while it is read."""

    def build(source: Tensor) -> Tensor:
        def flipped(index: int) -> Floats:
            return recent((view, index), lambda: read_matrix(source, index)).T

        view = from_matrices((*source.shape[:-2], source.width, source.matrix_rows), flipped, source.dtype)
        return view

    return _with_parts(build, tensor)


class _Reshaped(Tensor):
    def __init__(self, source: Tensor, shape: Sequence[int]) -> None:
        super().__init__(shape, source.dtype)
        self._source = source

    def read_into(self, start: int, out: Floats) -> None:
        width = self._source.width
        first, skip = divmod(start * self.width, width)
        if skip == 0 and out.size % width == 0:
            self._source.read_into(first, out.reshape(-1, width))
        else:
            covering = self._source.read(first, first + (skip + out.size + width - 1) // width)
            out.reshape(-1)[:] = covering.reshape(-1)[skip : skip + out.size]

    def copy_into(self, start: int, out: Bytes) -> bool:
        first, skip = divmod(start * self.width, self._source.width)
        whole_rows = skip == 0 and out.size % byte_size(self.dtype, (self._source.width,)) == 0
        return whole_rows and self._source.copy_into(first, out)


class _TakenRows(Tensor):
    def __init__(self, source: Tensor, indices: NDArray[np.intp]) -> None:
        super().__init__((*source.shape[:-2], len(indices), source.width), source.dtype)
        self._source, self._indices = source, indices
        if len(self.shape) == 2 and np.abs(indices - np.arange(len(indices))).max(initial=0) <= _NEARBY_ROWS:
            self.operand_bits = source.operand_bits

    def read_into(self, start: int, out: Floats) -> None:
        for matrix, first, part in pieces(start, len(out), len(self._indices)):
            wanted = self._indices[first : first + part.stop - part.start] + matrix * self._source.matrix_rows
            _gather(self._source, wanted, out[part])

    def operand(self, start: int, stop: int, purpose: str) -> Operand:
        if self.operand_bits == Tensor.operand_bits:
            return super().operand(start, stop, purpose)
        wanted = self._indices[start:stop]
        low = int(wanted.min())
        covering = self._source.operand(low, int(wanted.max()) + 1, purpose)
        return covering._replace(order=covering.order[wanted - low])


def _gather(source: Tensor, wanted: NDArray[np.intp], out: Floats) -> None:
    """Read scattered rows: one covering range if they lie close, or else run by run."""
    low, high = int(wanted.min()), int(wanted.max()) + 1
    if high - low <= 1.25 * len(wanted) + _NEARBY_ROWS:
        source.read(low, high).take(wanted - low, axis=0, out=out, mode="clip")
        return
    breaks = [0, *(np.flatnonzero(np.diff(wanted) != 1) + 1).tolist(), len(wanted)]
    for begin, end in itertools.pairwise(breaks):
        source.read_into(int(wanted[begin]), out[begin:end])


def _with_parts(build: Callable[..., Tensor], *sources: Tensor) -> Tensor:
    view = build(*sources)
    view.packing = next((source.packing for source in sources if source.packing), None)
    if any(source.parts for source in sources):
        parts = [source.parts or Parts(source, zeros(source.shape)) for source in sources]
        base = _with_parts(build, *(part.base for part in parts))
        is_exact = all(part.is_exact for part in parts)
        view.parts = Parts(base, *_updates(build, parts), is_exact=is_exact)
    return view


def _updates(build: Callable[..., Tensor], parts: Sequence[Parts]) -> tuple[Tensor, Tensor | None]:
    """A view's `update` and `earlier`."""
    update = build(*(part.update for part in parts))
    if not any(part.earlier for part in parts):
        return update, None
    if all(part.earlier is part.update for part in parts):
        return update, update
    return update, build(*(part.earlier or zeros(part.update.shape) for part in parts))
