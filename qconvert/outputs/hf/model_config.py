"""A merged folder's config.json: the base's, edited in place as plain JSON, so that keys unknown here survive."""

from typing import Any

from qconvert.base.dtypes import TORCH_NAMES
from qconvert.core.checkpoint import Checkpoint, text_config
from qconvert.inputs.tokenizer.token_ids import token_ids
from qconvert.models import anatomy, registry
from qconvert.models.family import Trait
from qconvert.models.rope import older_rope_keys

_PACKING_KEYS = {"quantization_config", "compression_config", "_pre_quantization_dtype"}


def describe_output(config: dict[str, Any], checkpoint: Checkpoint, dtype: str) -> None:
    """Make `config`, a copy of the checkpoint's, true of its float weights for every loader."""
    config.pop("quantization", None)  # MLX's spelling
    _describe_weights(config, TORCH_NAMES[dtype], is_model=True)
    text = text_config(config)
    for part in (config, text):  # transformers drops draft layers when it saves, and keeps their count
        counted = [key for key in anatomy.DRAFT_LAYER_COUNTS if part.get(key)]
        if counted and not anatomy.draft_layer_names(checkpoint.config, checkpoint.tensors):
            part |= dict.fromkeys(counted, 0)
    if registry.has_trait(text, Trait.HAS_OLDER_READERS) and isinstance(text.get("rope_parameters"), dict):
        text |= {key: value for key, value in older_rope_keys(text["rope_parameters"]).items() if key not in text}
    family = registry.find_family(config)
    if family and family.amend_config:
        family.amend_config(config)


def _describe_weights(value: object, dtype_name: str, *, is_model: bool) -> None:
    """At every depth, drop the packing and state the type. transformers 4.51 knows only `torch_dtype`."""
    if isinstance(value, dict):
        for key in _PACKING_KEYS:
            value.pop(key, None)
        if is_model or "model_type" in value or "torch_dtype" in value:
            value |= {"dtype": dtype_name, "torch_dtype": dtype_name}
        for key, item in value.items():
            _describe_weights(item, dtype_name, is_model=key in ("text_config", "vision_config", "audio_config"))
    elif isinstance(value, list):
        for item in value:
            _describe_weights(item, dtype_name, is_model=False)


def replace_pad(config: dict[str, Any], unused: int, pad: int | None) -> None:
    """torch refuses an embedding whose pad token has no row."""
    for part in (config, text_config(config)):
        if part.get("pad_token_id") == unused:
            part["pad_token_id"] = pad


def agree_on_stops(config: dict[str, Any], generation: dict[str, Any] | None, stops: list[int]) -> None:
    """Loaders take the stop ids from different places, so each place lists them all."""
    if not anatomy.generates_text(config) or config.get("is_encoder_decoder"):
        return  # other models use `eos_token_id` in their forward pass, as one number
    text = text_config(config)
    for part in (config, generation, text if "eos_token_id" in text else None):
        if stops and part is not None and set(token_ids(part.get("eos_token_id"))) != set(stops):
            part["eos_token_id"] = stops if len(stops) > 1 else stops[0]
