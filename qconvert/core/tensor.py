"""The lazy tensor: a shape, a dtype, and rows on request."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from qconvert.base.dtypes import Bytes, Floats
from qconvert.base.memory import scratch
from qconvert.core.packing import Packing
from qconvert.kernels.operand import Operand, floats

TILE_WEIGHTS = 1 << 20
PANEL_ROWS = 32  # the encoders take this many rows at once, one in each vector lane


class Tensor(ABC):
    """Values that are computed only when read. Reading is safe from any number of threads.

    The values form `rows` rows of `width`: the last axis is the row, and all the others count rows.
    """

    shape: tuple[int, ...]
    dtype: str  # the type of the values; for a packed tensor, the type that they unpack to
    packing: Packing | None = None  # how they are stored, if not plainly
    parts: "Parts | None" = None  # set where an adapter changed them
    operand_bits = 32  # about what a value takes in an `operand`

    def __init__(self, shape: Sequence[int], dtype: str) -> None:
        self.shape = tuple(shape)
        self.dtype = dtype
        self.size = math.prod(self.shape)
        self.width = self.shape[-1] if self.shape else 1
        self.rows = math.prod(self.shape[:-1])
        # The rows of one matrix: all of them, or one expert's in a stack.
        self.matrix_rows = self.shape[-2] if len(self.shape) > 1 else 1

    @property
    def stored_as(self) -> str:
        """The name of the packing, or else of the dtype."""
        return str(self.packing or self.dtype)

    @abstractmethod
    def read_into(self, start: int, out: Floats) -> None:
        """Fill `out`, a contiguous [count, width] array, with the rows from `start` on."""

    def copy_into(self, start: int, out: Bytes) -> bool:
        """Fill `out` with the bytes that store the rows from `start` on as `dtype`, if there are such bytes."""
        return False

    def read(self, start: int = 0, stop: int | None = None) -> Floats:
        stop = self.rows if stop is None else stop
        out = np.empty((stop - start, self.width), np.float32)
        self.read_into(start, out)
        return out

    def read_scratch(self, start: int, stop: int, purpose: str) -> Floats:
        """Rows in this thread's scratch buffer for `purpose`."""
        values = scratch(purpose, (stop - start, self.width), np.float32)
        self.read_into(start, values)
        return values

    def array(self) -> Floats:
        """Every value, in the tensor's shape. For small tensors."""
        return self.read().reshape(self.shape)

    def operand(self, start: int, stop: int, purpose: str) -> Operand:
        """Rows for an encoder, in this thread's scratch buffer for `purpose`. Overriding this only gains speed."""
        return floats(self.read_scratch(start, stop, purpose))

    def tile_rows(self, weights: int = TILE_WEIGHTS) -> int:
        """The rows of a tile of at most about `weights` values: whole panels, and an even share of the tensor."""
        count = math.ceil(self._span() * self.width / weights)
        return math.ceil(self._span() / count / PANEL_ROWS) * PANEL_ROWS

    def tiles(self, weights: int = TILE_WEIGHTS, joined: int = 1) -> Iterator[tuple[int, int]]:
        """The row ranges of the tiles, `joined` at a time. They stay inside one expert of a stack."""
        if not self.size:
            return
        span = self._span()
        step = self.tile_rows(weights) * joined
        for first in range(0, self.rows, span):
            for start in range(first, first + span, step):
                yield start, min(start + step, first + span)

    def _span(self) -> int:
        is_stack = len(self.shape) == 3 and self.width % 32 == 0  # and not a convolution's many tiny kernels
        return self.matrix_rows if is_stack else self.rows

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.stored_as} {list(self.shape)}>"


@dataclass(frozen=True)
class Parts:
    """A merged tensor taken apart: its values are `base + update`. Views carry both through reorders."""

    base: Tensor
    update: Tensor
    # What of `update` was merged into the base's folder before this run. It is `update` itself where that is all.
    earlier: Tensor | None = None
    is_exact: bool = True  # False if the sum is only close to the values, as where the base is an estimate


def base_of(tensor: Tensor) -> Tensor:
    return tensor.parts.base if tensor.parts else tensor


def show_packings(tensors: Iterable[Tensor]) -> str:
    """Such as `int8 and nf4`. Empty if none is packed."""
    return " and ".join(sorted({tensor.stored_as for tensor in tensors if tensor.packing}))


def same_values(a: Tensor, b: Tensor) -> bool:
    if a is b:
        return True
    return same_end(a, b) and all(np.array_equal(a.read(*tile), b.read(*tile), equal_nan=True) for tile in a.tiles())


def same_end(a: Tensor, b: Tensor) -> bool:
    """A quick test: new tokens are last, so embeddings that differ at all mostly do so there."""
    start = max(0, a.rows - 16)
    return a.shape == b.shape and np.array_equal(a.read(start), b.read(start), equal_nan=True)


def may_be_infinite(name: str, tensor: Tensor) -> bool:
    """Gemma 4's towers store clip bounds, which are infinite where nothing is clipped."""
    return tensor.size == 1 and name.endswith((".input_min", ".input_max", ".output_min", ".output_max"))


def pieces(start: int, count: int, span: int) -> Iterator[tuple[int, int, slice]]:
    """Cut `count` rows from `start` at the multiples of `span`: (which span, first row in it, slice of the output)."""
    done = 0
    while done < count:
        index, first = divmod(start + done, span)
        length = min(span - first, count - done)
        yield index, first, slice(done, done + length)
        done += length
