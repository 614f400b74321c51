"""The 4-bit base that `load_in_4bit` makes from a 16-bit one, computed on the way through."""

from functools import cache

import numpy as np

from qconvert.base.dtypes import Bytes, Floats, byte_size
from qconvert.base.memory import recent, scratch
from qconvert.core.packing import FOUR_BIT, FP4
from qconvert.core.tensor import TILE_WEIGHTS, Tensor
from qconvert.core.views import Computed
from qconvert.inputs.packings.bitsandbytes import whole_blocks
from qconvert.inputs.packings.scaled import ceil_div
from qconvert.kernels.operand import KINDS

_BLOCK = 64
_SCALE_BLOCK = 256
_GRID = 65535


def cast(source: Tensor, dtype: str) -> Tensor:
    """A tensor as `from_pretrained(dtype=...)` loads it."""

    def fill(start: int, out: Floats) -> None:
        from qconvert.kernels.floats import narrow, widen

        source.read_into(start, out)
        if dtype in ("BF16", "F16"):
            stored = scratch("cast", (byte_size(dtype, out.shape),))
            narrow(out, dtype, stored)
            widen(stored, dtype, out)

    return Computed(source.shape, dtype, fill)


class RoundTrip(Tensor):
    """A matrix as bitsandbytes gives it back. Blocks run on across the ends of rows."""

    def __init__(self, source: Tensor, double_quant: bool, quant_type: str = "nf4") -> None:
        super().__init__(source.shape, source.dtype)
        self.packing = FOUR_BIT[quant_type]
        self._source = source
        self._double_quant = double_quant

    def read_into(self, start: int, out: Floats) -> None:
        from qconvert.kernels import unpack_round_trip

        with whole_blocks(start, out, _BLOCK) as (first, values):
            sizes = self._read_blocks(first, values)
            scales = recent(self, self._rounded_scales)[first : first + len(sizes)] if self._double_quant else sizes
            unpack_round_trip.snap(values, sizes, scales, self.packing == FP4, KINDS[self.dtype])

    def _read_blocks(self, first: int, values: Floats) -> Floats:
        """Fill `values` from block `first` on, with zeros past the end. Returns each block's largest magnitude."""
        from qconvert.kernels import unpack_round_trip

        row, skip = divmod(first * _BLOCK, self.width)
        length = min(values.size, self.size - first * _BLOCK)
        if skip == 0 and length % self.width == 0:
            self._source.read_into(row, values[:length].reshape(-1, self.width))
        else:
            rows = self._source.read(row, row + ceil_div(skip + length, self.width))
            values[:length] = rows.ravel()[skip : skip + length]
        values[length:] = 0
        sizes = np.empty(values.size // _BLOCK, np.float32)
        unpack_round_trip.largest(values.view(np.int32), sizes.view(np.int32))
        return sizes

    def _rounded_scales(self) -> Floats:
        """Double quantization centres the scales on their mean, so it takes a first pass over the matrix."""
        blocks = ceil_div(self.size, _BLOCK)
        step = TILE_WEIGHTS // _BLOCK
        centred = np.zeros(blocks + -blocks % _SCALE_BLOCK, np.float32)
        for first in range(0, blocks, step):
            count = min(step, blocks - first)
            values = scratch("round trip", (count * _BLOCK,), np.float32)
            centred[first : first + count] = self._read_blocks(first, values)
        mean = np.float32(centred.sum(dtype=np.float64)) / np.float32(blocks)
        if not np.isfinite(mean):
            return np.full(blocks, np.nan, np.float32)  # for the executor to refuse by name
        centred[:blocks] -= mean
        groups = centred.reshape(-1, _SCALE_BLOCK)
        sizes = np.abs(groups).max(axis=1, keepdims=True)
        scaled = np.clip(groups * (1 / np.maximum(sizes, np.float32(1e-38))), -1, 1)
        levels, codes = _scale_levels()
        rounded: Floats = levels[codes][((scaled + 1) * (_GRID / 2) + 0.5).astype(np.uint16)] * sizes + mean
        return rounded.reshape(-1)


@cache
def _scale_levels() -> tuple[Floats, Bytes]:
    """bitsandbytes' 256 "dynamic" levels, and the nearest one to each point of an even grid on -1..1.

    Decade k of the seven holds 2^k levels. The grid is how bitsandbytes finds a level on a CPU.
    """
    decades = []
    for power in range(7):
        step = np.float64((np.float32(1) - np.float32(0.1)) / 2**power)
        index = np.arange(2**power + 1)
        # torch.linspace counts from the nearer end.
        edges = np.where(index < len(index) // 2, np.float32(0.1) + step * index, 1 - step * index[::-1])
        edges = edges.astype(np.float32)
        decades.append(np.float32(10.0 ** (power - 6)) * ((edges[:-1] + edges[1:]) / 2))
    positive = np.concatenate(decades)
    levels = np.concatenate([-positive[::-1], [0], positive, [1]]).astype(np.float32)
    grid = 2 * np.arange(_GRID + 1, dtype=np.float32) / _GRID - 1
    return levels, np.searchsorted((levels[:-1] + levels[1:]) / 2, grid).astype(np.uint8)
