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
from typing import Any

import numpy as np

from qconvert.base import limits
from qconvert.base.dtypes import TORCH_NAMES, Bytes, Floats, float_type
from qconvert.base.errors import refusal, show_shape
from qconvert.base.memory import recent, scratch
from qconvert.core.packing import FOUR_BIT, FP4, INT8
from qconvert.core.stored import Stored
from qconvert.core.tensor import Tensor
from qconvert.formats.json_file import parse_object
from qconvert.inputs.packings.claims import damaged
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


def _take(stored: dict[str, Stored], name: str, suffix: str = "", size: int | None = None, *dtypes: str) -> Stored:
    """Claim one of a weight's tensors, which must hold `size` values of one of `dtypes`."""
    if (tensor := stored.pop(name + suffix, None)) is None:
        raise damaged(name, f"lacks `{name}{suffix}`")
    if size is not None and (tensor.size != size or tensor.dtype not in dtypes):
        found = f"{tensor.size} of {tensor.dtype}"
        raise damaged(name, f"does not fit `{name}{suffix}`", f"{size} values of {dtypes[0]}", found)
    return tensor


class _FourBit(Tensor):
    operand_bits = 4

    def __init__(self, name: str, levels: str, stored: dict[str, Stored]) -> None:
        record = _take(stored, name, _STATE + levels)
        limits.require_within(record.nbytes, _STATE_BYTES, f"the size of the quantization state of `{name}`")
        state = parse_object(record.load().tobytes(), f"the quantization state of `{name}`", "bad-packing")

        def setting(key: str, is_valid: Any) -> Any:
            if not is_valid(state.get(key)):
                raise damaged(name, f"has an unusable `{key}`", found=repr(state.get(key)))
            return state[key]

        self.packing = FOUR_BIT[setting("quant_type", lambda value: value == levels and value in FOUR_BIT)]
        shape = setting("shape", _is_shape)
        super().__init__(shape, str(float_type(setting("dtype", lambda value: float_type(str(value))))))
        limits.require_within(self.width, limits.ROW, f"the row length of `{name}`")
        self._block: int = setting("blocksize", _is_block_size)
        blocks = -(-self.size // self._block)

        self._codes = _take(stored, name)
        if not 0 <= self._codes.nbytes - (self.size + 1) // 2 < 4:  # wider storage types are padded
            wanted = f"{(self.size + 1) // 2} bytes for {show_shape(shape)}"
            raise damaged(name, "does not have the size that its state gives", wanted, self._codes.nbytes)
        self._tables = [_take(stored, name, ".quant_map", 16, *TORCH_NAMES)]
        self._nested_block = 0
        if "nested_offset" in state or name + ".nested_absmax" in stored:
            self._nested_block = setting("nested_blocksize", _is_block_size)
            self._offset = np.float32(setting("nested_offset", lambda v: type(v) in (int, float) and abs(v) < 1e38))
            self._scales = _take(stored, name, ".absmax", blocks, "U8")
            self._tables += [
                _take(stored, name, ".nested_quant_map", 256, *TORCH_NAMES),
                _take(stored, name, ".nested_absmax", -(-blocks // self._nested_block), *TORCH_NAMES),
            ]
        else:
            self._scales = _take(stored, name, ".absmax", blocks, *TORCH_NAMES)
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

        first, skip = divmod(start * self.width, self._block)
        packed, scales, levels = self._blocks(first, skip + out.size, "4-bit")
        size = len(scales) * self._block
        blocks = out.reshape(-1) if size == out.size else np.empty(size, np.float32)
        decode(packed, levels, scales, self._block, KINDS[self.dtype], blocks)
        if size != out.size:
            out.reshape(-1)[:] = blocks[skip : skip + out.size]

    def operand(self, start: int, stop: int, purpose: str) -> Operand:
        first, skip = divmod(start * self.width, self._block)
        if skip:
            return super().operand(start, stop, purpose)
        arrays = self._blocks(first, (stop - start) * self.width, purpose)
        return Operand(NIBBLES, in_sequence(stop - start), *arrays, KINDS[self.dtype], self._block.bit_length() - 1)

    def _blocks(self, first: int, values: int, purpose: str) -> tuple[Bytes, Floats, Floats]:
        """The codes, scales and levels of the whole blocks, from number `first` on, that hold so many values."""
        from qconvert.kernels.nibbles import decode_scales

        count, half = -(-values // self._block), self._block // 2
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
        self._codes = _take(stored, name)
        if self._codes.dtype != "I8" or len(self._codes.shape) != 2:
            raise damaged(name, "is not a matrix of 8-bit integers", "I8", self._codes.dtype)
        super().__init__(self._codes.shape, float_type(str(config.get("dtype") or config.get("torch_dtype"))) or "F16")
        self._scales = _take(stored, module, "SCB", self.rows, *TORCH_NAMES)
        if name + "_format" in stored and _take(stored, name, "_format", 1, "U8").load().item():
            message = f"`{name}` is in a tiled GPU layout, which bitsandbytes itself no longer reads"
            raise refusal("unknown-packing", message, "use the 16-bit release of this model")

    def read_into(self, start: int, out: Floats) -> None:
        scales = recent(self._scales, self._scales.array).reshape(-1, 1)
        codes = self._codes.byte_range(start * self.width, start * self.width + out.size, "8-bit codes")
        np.multiply(codes.view(np.int8).reshape(out.shape), scales[start : start + len(out)], out=out)
        out *= np.float32(1 / 127)  # bitsandbytes multiplies; dividing differs in the last bit
