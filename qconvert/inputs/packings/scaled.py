"""What FP8, GPTQ, AWQ, compressed-tensors and MLX share: small codes, with a scale for each group of them.

The kernels check no bounds. Every size that they rely on is checked here, when a tensor is made.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal, TypeAlias

import numpy as np
from numpy.typing import NDArray

from qconvert.base.dtypes import NUMPY_TYPES, Floats
from qconvert.base.errors import show_shape
from qconvert.base.memory import recent, scratch
from qconvert.core import views
from qconvert.core.packing import Packing
from qconvert.core.stored import Stored
from qconvert.core.tensor import Tensor, pieces
from qconvert.formats.safetensors import check_shape
from qconvert.inputs.packings.claims import damaged, expect
from qconvert.inputs.packings.config import model_dtype
from qconvert.kernels.operand import KINDS

Words: TypeAlias = NDArray[np.int32]
Fill: TypeAlias = Callable[[int, int, Floats, Words], None]

# zero point: (code - offset) * scale     signed: the same, for two's-complement bytes
# bias:       code * scale + offset       e4m3:   the byte as a float, times scale
Formula: TypeAlias = Literal["zero point", "signed", "bias", "e4m3"]

_BAND_BYTES = 24 << 20  # two bands fit in the cache of recent arrays
_SLAB_BYTES = 1 << 19
_GAP_BYTES = 1 << 14  # one read for each row pays only where it skips more than a system call costs
_SPARE_COLUMNS = 32


@dataclass(frozen=True)
class Scheme:
    packing: Packing
    dtype: str  # what the format's own library rounds the values to
    formula: Formula
    group: int  # how many neighbours in a row share a scale
    order: Stored | None = None  # act-order: each column's group, in place of runs of `group`


class _Scaled(Tensor):
    def __init__(self, name: str, shape: Sequence[int], scheme: Scheme) -> None:
        if len(shape) < 2 or min(*shape, scheme.group) < 1:
            raise damaged(name, "is not a matrix in groups", found=f"{show_shape(shape)} in groups of {scheme.group}")
        check_shape(name, list(shape))
        if scheme.order is not None:
            expect(name, scheme.order, shape[-1:])
        super().__init__(shape, scheme.dtype)
        self.packing = scheme.packing
        self._name = name
        self._scheme = scheme
        self._bits = scheme.packing.bits
        self._group = min(scheme.group, self.width)
        self._groups = ceil_div(self.width, scheme.group)  # in a row

    def _decode_columns(self, table: Words, first: int, out: Floats) -> None:
        """`table` has a column for each row: its scales, then its offsets, then its words."""
        from qconvert.kernels import unpack_scaled

        order = self._scheme.order
        groups = np.arange(self.width, dtype=np.int32) // self._group if order is None else order.load()
        if not 0 <= groups.min() <= groups.max() < self._groups:
            raise damaged(self._name, "puts columns in groups that it has no scales for")
        formula = unpack_scaled.FORMULAS[self._scheme.formula]
        kind = KINDS[self.dtype]
        square = scratch("scaled square", (16, 32), np.float32)
        with padded(out, rows=16, columns=16) as target:
            unpack_scaled.by_columns(table, self._groups, first, self._bits, groups, formula, kind, square, target)


class PackedRows(_Scaled):
    """Each row's codes lie together. `scales` and `offsets` have a row for every `height` rows of a matrix."""

    def __init__(
        self,
        name: str,
        shape: Sequence[int],
        scheme: Scheme,
        codes: Stored,
        scales: Tensor,
        offsets: Tensor | float = 0,
        height: int = 1,
    ) -> None:
        super().__init__(name, shape, scheme)
        code_bits = 8 * codes.row_bytes // codes.width if codes.size else 8
        expect(name, codes, (*self.shape[:-1], ceil_div(self.width * self._bits, code_bits)))
        for table in (scales, offsets):
            if isinstance(table, Tensor):
                expect(name, table, (*self.shape[:-2], ceil_div(self.matrix_rows, height), self._groups))
        self._codes = codes
        self._scales, self._offsets = scales, offsets
        self._height = height

    def read_into(self, start: int, out: Floats) -> None:
        from qconvert.kernels import unpack_scaled

        count = len(out)
        scales = self._rows_of(self._scales, start, count)
        offsets = self._rows_of(self._offsets, start, count)
        codes = self._codes.row_range(start, start + count, "scaled codes")
        if self._bits in (4, 8) and self._scheme.order is None and self._group % 32 == self.width % 32 == 0:
            formula = unpack_scaled.FORMULAS[self._scheme.formula]
            unpack_scaled.by_rows(codes, self._bits, self._group, scales, offsets, formula, KINDS[self.dtype], out)
            return
        words = np.pad(codes.reshape(count, -1), ((0, 0), (0, -self._codes.row_bytes % 4))).view(np.int32)
        table = scratch("scaled table", (2 * self._groups + words.shape[1], count + _SPARE_COLUMNS), np.int32)
        np.concatenate([scales.view(np.int32).T, offsets.view(np.int32).T, words.T], out=table[:, :count])
        self._decode_columns(table, 0, out)

    def _rows_of(self, table: Tensor | float, start: int, count: int) -> Floats:
        if not isinstance(table, Tensor):
            return np.full((count, self._groups), table, np.float32)
        if self._height == 1:
            return table.read(start, start + count)
        matrix, row = np.divmod(np.arange(start, start + count), self.matrix_rows)
        rows: Floats = recent(table, table.read)[matrix * table.matrix_rows + row // self._height]
        return rows


class PackedColumns(_Scaled):
    """GPTQ's and AWQ's matrices, stored transposed. A band of rows is gathered at a time, and kept while it is read.

    `scales` is [groups, rows]. `fill(begin, end, zeros, words)` sets the first columns of its two arrays to the zero
    points and to the words of rows begin..end, which are multiples of 32 or the matrix's end.
    """

    def __init__(self, name: str, shape: Sequence[int], scheme: Scheme, scales: Stored, fill: Fill) -> None:
        super().__init__(name, shape, scheme)
        expect(name, scales, (self._groups, self.rows))
        self._scales = scales
        self._fill = fill
        self._height = 2 * self._groups + ceil_div(self.width * self._bits, 32)
        bands = ceil_div(4 * self._height * self.rows, _BAND_BYTES)
        self._band = 32 * ceil_div(self.rows, 32 * bands)

    def read_into(self, start: int, out: Floats) -> None:
        for index, first, part in pieces(start, len(out), self._band):
            table = recent((self, index), partial(self._gather, index * self._band))
            self._decode_columns(table, first, out[part])

    def _gather(self, begin: int) -> Words:
        end = min(begin + self._band, self.rows)
        table = np.empty((self._height, end - begin + _SPARE_COLUMNS), np.int32)
        table[:, end - begin :] = 0
        scales, zero_points, words = np.split(table, [self._groups, 2 * self._groups])
        for row, values in slabs(self._scales, begin, end):
            scales.view(np.float32)[row : row + len(values), : end - begin] = values
        self._fill(begin, end, zero_points.view(np.float32), words)
        return table


@contextmanager
def padded(out: Floats, rows: int, columns: int) -> Iterator[Floats]:
    """An array to fill in place of `out`, whose sides are multiples of `rows` and `columns`."""
    shape = (out.shape[0] + -out.shape[0] % rows, out.shape[1] + -out.shape[1] % columns)
    if shape == out.shape:
        yield out
    else:
        target = scratch("scaled padding", shape, np.float32)
        yield target
        out[:] = target[: out.shape[0], : out.shape[1]]


def slabs(matrix: Stored, begin: int, end: int) -> Iterator[tuple[int, NDArray[Any]]]:
    """Columns begin..end, some multiple of 8 rows at a time: (first row, values that last until the next)."""
    element = NUMPY_TYPES[matrix.dtype]
    wanted_bytes = (end - begin) * element.itemsize
    is_sparse = matrix.row_bytes - wanted_bytes > _GAP_BYTES
    step = 8 * ceil_div(_SLAB_BYTES, 8 * (wanted_bytes if is_sparse else matrix.row_bytes))
    for row in range(0, matrix.rows, step):
        count = min(step, matrix.rows - row)
        if is_sparse:
            values = scratch("slab", (count, end - begin), element)
            for line, data in enumerate(values.view(np.uint8), start=row):
                matrix.file.read_into(matrix.offset + line * matrix.row_bytes + begin * element.itemsize, data)
            yield row, values
        else:
            yield row, matrix.row_range(row, row + count, "slab").view(element).reshape(count, -1)[:, begin:end]


def split_words(words: Words, bits: int) -> NDArray[np.uint8]:
    """The 4 or 8-bit codes in each row of words, lowest first."""
    data = np.ascontiguousarray(words).view(np.uint8)
    return data if bits == 8 else np.stack([data & 15, data >> 4], axis=-1).reshape(len(words), -1)


def scale_grid(name: str, shape: Sequence[int], scales: Tensor, blocks: Sequence[Any]) -> tuple[Tensor, int, int]:
    """Scales as [..., rows / height, width / group], with that height and group.

    There is one for the tensor, one for each row, or one for each block of a [height, group] among `blocks`.
    """
    if len(shape) < 2 or not all(shape):
        raise damaged(name, "is not a matrix", found=show_shape(shape))
    *stack, rows, width = shape
    for block in [(rows, width), (1, width), *blocks]:
        match block:
            case [int(height), int(group)] if height > 0 and group > 0:
                grid = (*stack, ceil_div(rows, height), ceil_div(width, group))
                # The last one or two axes may be left out where they are 1.
                if scales.size == math.prod(grid) and scales.shape in (grid, grid[:-1], grid[:-2]):
                    return views.reshape(scales, grid), min(height, rows), min(group, width)
    fault = f"has scales that fit no block size in the config for {show_shape(shape)}"
    raise damaged(name, fault, found=show_shape(scales.shape))


def scale_dtype(scales: Tensor, config: dict[str, Any]) -> str:
    """Libraries unpack to the type of 16-bit scales, and otherwise to the model's type."""
    return scales.dtype if scales.dtype in ("F16", "BF16") else model_dtype(config) or "BF16"


def ceil_div(count: int, step: int) -> int:
    return -(-count // step)
