"""MLX's affine quantization: code * scale + bias.

weight           U32 [out, in * bits / 32]; codes run on across the ends of words
scales, biases   [out, groups]
"""

from typing import Any

from qconvert.core.packing import Packing
from qconvert.core.stored import Stored
from qconvert.core.tensor import Tensor
from qconvert.inputs.packings.claims import claim, damaged, modules_with, unsupported
from qconvert.inputs.packings.scaled import PackedRows, Scheme


def unpack(stored: dict[str, Stored], config: dict[str, Any]) -> dict[str, Tensor]:
    quantization = config.get("quantization")
    if not isinstance(quantization, dict):
        raise unsupported("an `mlx` model whose config lacks MLX's `quantization`")
    tensors: dict[str, Tensor] = {}
    for module in modules_with(stored, ".scales"):
        name = module + ".weight"
        options = quantization[module] if isinstance(quantization.get(module), dict) else quantization
        bits = options.get("bits", 4)
        group = options.get("group_size", 64)
        mode = options.get("mode", "affine")
        if mode != "affine" or type(bits) is not int or bits not in (2, 3, 4, 5, 6, 8):
            raise unsupported(f"MLX's {bits}-bit `{mode}` quantization")
        if type(group) is not int:
            raise damaged(name, "has no group size in the config")
        codes = claim(stored, name, name, ["U32"])
        scales, biases = (claim(stored, name, module + suffix) for suffix in (".scales", ".biases"))
        scheme = Scheme(Packing("mlx", f"int{bits}", bits), scales.dtype, "bias", group)
        tensors[name] = PackedRows(name, (*codes.shape[:-1], scales.width * group), scheme, codes, scales, biases)
    return tensors
