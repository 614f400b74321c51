"""MLX's affine quantization: code * scale + bias.

weight           U32 [out, in * bits / 32]; codes run on across the ends of words
scales, biases   [out, groups]
"""

from typing import Any

from qconvert.formats.stored import Stored
from qconvert.packings.claims import claim, damaged, modules_with, unsupported
from qconvert.packings.scaled import PackedRows, Scheme
from qconvert.packings.settings import quantization_method
from qconvert.tensor import Tensor

# For other architectures MLX-LM renames, stacks, transposes or shifts weights as it converts them.
_UNCHANGED_MODELS = (
    "llama",
    "mistral",
    "qwen2",
    "qwen3",
    "gemma",
    "gemma2",
    "gemma3_text",
    "phi3",
    "granite",
    "smollm3",
)


def check_model(config: dict[str, Any]) -> None:
    """Refuse an MLX model, packed or not, whose weights may not be transformers' own."""
    if config.get("model_type") not in _UNCHANGED_MODELS:
        raise unsupported(f"MLX's layout of a `{config.get('model_type')}` model")


def unpack(stored: dict[str, Stored], config: dict[str, Any]) -> dict[str, Tensor]:
    if quantization_method(config) != "mlx":
        return {}
    if not isinstance(config.get("quantization"), dict):
        raise unsupported("an `mlx` model whose config lacks MLX's `quantization` settings")
    check_model(config)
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
        scheme = Scheme(f"mlx int{bits}", scales.dtype, bits, "bias", group)
        tensors[name] = PackedRows(name, (*codes.shape[:-1], scales.width * group), scheme, codes, scales, biases)
    return tensors
