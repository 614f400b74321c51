"""What a config says about its packing."""

from typing import Any

from qconvert.base.dtypes import float_type


def quantization_config(config: dict[str, Any]) -> dict[str, Any]:
    """The `quantization_config`, wherever transformers would find it; empty if there is none."""
    for holder in (config, config.get("text_config")):
        for key in ("quantization_config", "compression_config"):
            if isinstance(holder, dict) and isinstance(quantization := holder.get(key), dict):
                return quantization
    return {}


def quantization_method(config: dict[str, Any]) -> str:
    """The config's `quant_method`, or empty. MLX has a key of its own, and names no method."""
    if isinstance(config.get("quantization"), dict):
        return "mlx"
    return str(quantization_config(config).get("quant_method") or "").lower()


def model_dtype(config: dict[str, Any]) -> str | None:
    """The float type that the model is loaded in."""
    for holder in (config, config.get("text_config")):
        for key in ("dtype", "torch_dtype"):
            if isinstance(holder, dict) and (dtype := float_type(str(holder.get(key)))):
                return dtype
    return None
