"""FP8: `weight` in E4M3, times a scale for the tensor, for each row, or for each block.

The scales are `weight_scale_inv` (DeepSeek and transformers; they multiply, despite the name) or `weight_scale`.
"""

from typing import Any

from qconvert.core.packing import Packing
from qconvert.core.stored import Stored
from qconvert.core.tensor import Tensor
from qconvert.inputs.packings.claims import FLOAT_TYPES, claim, unsupported
from qconvert.inputs.packings.config import quantization_config
from qconvert.inputs.packings.scaled import PackedRows, Scheme, scale_dtype, scale_grid

_POWERS_OF_TWO = ("U8", "F8_E8M0")


def unpack(stored: dict[str, Stored], config: dict[str, Any]) -> dict[str, Tensor]:
    quantization = quantization_config(config)
    tensors: dict[str, Tensor] = {}
    for name in [name for name, tensor in stored.items() if tensor.dtype.startswith("F8")]:
        key = name + ("_scale_inv" if name + "_scale_inv" in stored else "_scale")
        if key not in stored:
            continue
        if "weight_scale_semantics" in quantization:
            raise unsupported("GPTQModel's FP8, whose scales divide")
        codes = claim(stored, name, name, ["F8_E4M3"])
        table = claim(stored, name, key, (*FLOAT_TYPES, *_POWERS_OF_TWO))
        if table.dtype in _POWERS_OF_TWO:
            table = Stored(table.file, table.offset, table.shape, "F8_E8M0")
        block = quantization.get("weight_block_size", (128, 128))
        scales, height, group = scale_grid(name, codes.shape, table, [block])
        scheme = Scheme(Packing("fp8", "fp8", bits=8), scale_dtype(scales, config), "e4m3", group)
        tensors[name] = PackedRows(name, codes.shape, scheme, codes, scales, height=height)
    return tensors
