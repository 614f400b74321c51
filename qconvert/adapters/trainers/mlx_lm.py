"""What MLX-LM's `adapter_config.json` has meant, from mlx_lm/lora.py and mlx_lm/tuner/lora.py of each release."""

from typing import Any

from qconvert.adapters import fields
from qconvert.base.warning import warn


def kind(config: dict[str, Any]) -> str:
    """Before `fine_tune_type`, there was a flag for DoRA."""
    return fields.text(config, "fine_tune_type").lower() or ("dora" if fields.flag(config, "use_dora") else "lora")


def scale(config: dict[str, Any]) -> float:
    """Up to 0.14.0, `scale` was multiplied by alpha / rank. From 0.14.3 on it is not, but `alpha` was still saved.

    Releases of both kinds wrote `lora_layers`, which later became `num_layers`. `use_dora` came before the change.
    """
    parameters = fields.required(config, "lora_parameters", fields.object_of(), "an object")
    stated: float = fields.required(parameters, "scale", fields.is_number, "a number")
    if "lora_layers" not in config or "num_layers" in config or "alpha" not in parameters:
        return stated
    alpha: float = fields.required(parameters, "alpha", fields.is_number, "a number")
    rank: int = fields.required(parameters, "rank", lambda value: fields.is_index(value) and value > 0, "a count")
    early = stated * alpha / rank
    if "use_dora" not in config:
        return early
    if early != stated:
        warn(
            f"the adapter's scale is taken as {stated:g}, as MLX-LM reads it; if 0.14.0 or an earlier release trained "
            f"it, set `scale` to {early:g} in `adapter_config.json`. Deleting `alpha` there ends this warning"
        )
    return stated
