"""MLX's affine quantization: code * scale + bias.

weight           U32 [out, in * bits / 32]; codes run on across the ends of words
scales, biases   [out, groups]
"""

from typing import Any

from qconvert.core.packing import Packing
from qconvert.core.stored import Stored
from qconvert.core.tensor import Tensor
from qconvert.inputs.packings.claims import claim, damaged, modules_with, unsupported
from qconvert.inputs.packings.config import quantization_method
from qconvert.inputs.packings.scaled import PackedRows, Scheme


def unpack(stored: dict[str, Stored], config: dict[str, Any]) -> dict[str, Tensor]:
    if quantization_method(config) != "mlx":
        return {}
    if not isinstance(config.get("quantization"), dict):
        raise unsupported("an `mlx` model whose config lacks MLX's `quantization` settings")
    tensors: dict[str, Tensor] = {}
    for module in modules_with(stored, ".scales"):
        name, own = module + ".weight", config["quantization"].get(module)
        settings = own if isinstance(own, dict) else config["quantization"]
        bits, group, mode = settings.get("bits", 4), settings.get("group_size", 64), settings.get("mode", "affine")
        if mode != "affine" or type(bits) is not int or bits not in (2, 3, 4, 5, 6, 8):
            raise unsupported(f"MLX's {bits}-bit `{mode}` quantization")
        if type(group) is not int:
            raise damaged(name, "has no group size in the config")
        codes = claim(stored, name, name, ["U32"])
        scales, biases = claim(stored, name, module + ".scales"), claim(stored, name, module + ".biases")
        scheme = Scheme(Packing("mlx", f"int{bits}", bits), scales.dtype, "bias", group)
        tensors[name] = PackedRows(name, (*codes.shape[:-1], scales.width * group), scheme, codes, scales, biases)
    return tensors
