"""bitsandbytes: NF4 and FP4, with single or double quantization, and LLM.int8.

A 4-bit weight K is its codes, two to a byte and labelled with any dtype, with companions:
  K.quant_state.bitsandbytes__nf4   JSON: the true shape and dtype, and the block size
  K.quant_map                       the 16 levels
  K.absmax                          a scale for each block; double quantization makes these 8-bit codes, with
  K.nested_quant_map                their 256 levels, and
  K.nested_absmax                   a scale for each block of them
Blocks run on across the ends of rows.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from qconvert.base import limits
from qconvert.base.dtypes import NUMPY_TYPES, Bytes, Floats, float_type
from qconvert.base.errors import refusal, show_shape
from qconvert.base.memory import recent, scratch
from qconvert.core.packing import FOUR_BIT, FP4, INT8
from qconvert.core.stored import Stored
from qconvert.core.tensor import Tensor
from qconvert.formats.json_file import parse_object
from qconvert.inputs.packings.claims import FLOAT_TYPES, claim, damaged
from qconvert.inputs.packings.config import model_dtype
from qconvert.inputs.packings.scaled import ceil_div
from qconvert.kernels.operand import KINDS, NIBBLES, Operand, in_sequence

_STATE = ".quant_state.bitsandbytes__"
_STATE_BYTES = 4096
_BLOCK_SIZES = [32 << power for power in range(8)]


def unpack(stored: dict[str, Stored], config: dict[str, Any]) -> dict[str, Tensor]:
    tensors: dict[str, Tensor] = {}
    for key in [key for key in stored if _STATE in key]:
        name, _, levels = key.rpartition(_STATE)
        tensors[name] = _FourBit(name, levels, stored)
    for key in [key for key in stored if key.endswith(".SCB")]:
        module = key.removesuffix("SCB")
        tensors[module + "weight"] = _Int8(module, stored, config)
    return tensors


@contextmanager
def whole_blocks(start: int, out: Floats, block: int) -> Iterator[tuple[int, Floats]]:
    """The blocks that hold `out`'s rows from `start` on: the number of the first, and an array to fill with them."""
    first, skip = divmod(start * out.shape[1], block)
    size = ceil_div(skip + out.size, block) * block
    if size == out.size:
        yield first, out.reshape(-1)
    else:
        values = np.empty(size, np.float32)
        yield first, values
        out.reshape(-1)[:] = values[skip : skip + out.size]


def _table(stored: dict[str, Stored], name: str, key: str, size: int, dtypes: Sequence[str] = FLOAT_TYPES) -> Stored:
    """Claim a companion of `size` values, in any shape."""
    tensor = claim(stored, name, key, NUMPY_TYPES)
    if tensor.size != size or tensor.dtype not in dtypes:
        found = f"{tensor.size} of {tensor.dtype}"
        raise damaged(name, f"does not fit `{key}`", f"{size} values of {dtypes[0]}", found)
    return tensor


class _FourBit(Tensor):
    operand_bits = 4

    def __init__(self, name: str, levels: str, stored: dict[str, Stored]) -> None:
        record = claim(stored, name, name + _STATE + levels, NUMPY_TYPES)
        limits.require_within(record.nbytes, _STATE_BYTES, f"the size of the quantization state of `{name}`")
        state = parse_object(record.load().tobytes(), f"the quantization state of `{name}`", "bad-packing")

        def field(key: str, is_valid: Callable[[Any], object]) -> Any:
            if not is_valid(state.get(key)):
                raise damaged(name, f"has an unusable `{key}`", found=repr(state.get(key)))
            return state[key]

        self.packing = FOUR_BIT[field("quant_type", lambda value: value == levels and value in FOUR_BIT)]
        shape = field("shape", _is_shape)
        torch_dtype = field("dtype", lambda value: float_type(str(value)))
        super().__init__(shape, str(float_type(torch_dtype)))
        limits.require_within(self.width, limits.ROW, f"the row length of `{name}`")
        self._block: int = field("blocksize", _is_block_size)
        blocks = ceil_div(self.size, self._block)

        self._codes = claim(stored, name, name, NUMPY_TYPES)
        code_bytes = ceil_div(self.size, 2)
        if not 0 <= self._codes.nbytes - code_bytes < 4:  # wider storage types are padded
            wanted = f"{code_bytes} bytes for {show_shape(shape)}"
            raise damaged(name, "does not have the size that its state gives", wanted, self._codes.nbytes)
        self._tables = [_table(stored, name, name + ".quant_map", 16)]
        self._nested_block = 0
        if "nested_offset" in state or name + ".nested_absmax" in stored:
            self._nested_block = field("nested_blocksize", _is_block_size)
            self._offset = np.float32(field("nested_offset", lambda v: type(v) in (int, float) and abs(v) < 1e38))
            self._scales = _table(stored, name, name + ".absmax", blocks, ["U8"])
            self._tables += [
                _table(stored, name, name + ".nested_quant_map", 256),
                _table(stored, name, name + ".nested_absmax", ceil_div(blocks, self._nested_block)),
            ]
        else:
            self._scales = _table(stored, name, name + ".absmax", blocks)
            # A forward pass on a CPU with AVX512-BF16 leaves the scales transposed, and saving does not undo it.
            if self._scales.shape not in ((blocks,), (self.width // self._block, self.rows)):
                raise damaged(name, "has scales in an unknown order", blocks, show_shape(self._scales.shape))

    def _read_tables(self) -> Floats:
        """The 16 levels; then, with double quantization, the scales' 256 levels and their own scales."""
        tables = np.concatenate([table.read().ravel() for table in self._tables])
        if self.packing == FP4 and tables[8] == 0:
            tables[8] = -0.0  # FP4's top bit is a sign, which bitsandbytes' kernels apply to zero too
        return tables

    def read_into(self, start: int, out: Floats) -> None:
        from qconvert.kernels.nibbles import decode

        with whole_blocks(start, out, self._block) as (first, values):
            packed, scales, levels = self._blocks(first, values.size, "4-bit")
            decode(packed, levels, scales, self._block, KINDS[self.dtype], values)

    def operand(self, start: int, stop: int, purpose: str) -> Operand:
        first, skip = divmod(start * self.width, self._block)
        if skip:
            return super().operand(start, stop, purpose)
        arrays = self._blocks(first, (stop - start) * self.width, purpose)
        return Operand(NIBBLES, in_sequence(stop - start), *arrays, KINDS[self.dtype], self._block.bit_length() - 1)

    def _blocks(self, first: int, values: int, purpose: str) -> tuple[Bytes, Floats, Floats]:
        """The codes, scales and levels of the whole blocks, from number `first` on, that hold so many values."""
        from qconvert.kernels.nibbles import decode_scales

        count = ceil_div(values, self._block)
        half = self._block // 2
        tables = recent(self, self._read_tables)
        if self._nested_block:
            codes = self._scales.byte_range(first, first + count, "scale codes")
            scales = scratch(f"{purpose} scales", (count,), np.float32)
            decode_scales(codes, first, tables[16:], tables[272:], self._nested_block, self._offset, scales)
        else:
            scales = recent(self._scales, lambda: self._scales.read().T.ravel())[first : first + count]
        packed = scratch(purpose, (count * half,))  # a short last block decodes whatever follows it here
        self._codes.file.read_into(self._codes.offset + first * half, packed[: self._codes.nbytes - first * half])
        return packed, scales, tables


def _is_block_size(value: Any) -> bool:
    return type(value) is int and value in _BLOCK_SIZES


def _is_shape(value: Any) -> bool:
    if not isinstance(value, list) or not 0 < len(value) <= limits.DIMENSIONS:
        return False
    return all(type(size) is int and size > 0 for size in value) and math.prod(value) <= limits.VALUES


class _Int8(Tensor):
    """`weight` holds codes, and `SCB` the largest magnitude in each row. Outliers are split off only at run time."""

    packing = INT8

    def __init__(self, module: str, stored: dict[str, Stored], config: dict[str, Any]) -> None:
        name = module + "weight"
        self._codes = claim(stored, name, name, NUMPY_TYPES)
        if self._codes.dtype != "I8" or len(self._codes.shape) != 2:
            raise damaged(name, "is not a matrix of 8-bit integers", "I8", self._codes.dtype)
        super().__init__(self._codes.shape, model_dtype(config) or "F16")
        self._scales = _table(stored, name, module + "SCB", self.rows)
        if name + "_format" in stored and _table(stored, name, name + "_format", 1, ["U8"]).load().item():
            message = f"`{name}` is in a tiled GPU layout, which bitsandbytes itself no longer reads"
            raise refusal("unknown-packing", message, "use the 16-bit release of this model")

    def read_into(self, start: int, out: Floats) -> None:
        scales = recent(self._scales, self._scales.array).reshape(-1, 1)
        codes = self._codes.row_range(start, start + len(out), "8-bit codes")
        np.multiply(codes.view(np.int8).reshape(out.shape), scales[start : start + len(out)], out=out)
        out *= np.float32(1 / 127)  # bitsandbytes multiplies; dividing differs in the last bit
