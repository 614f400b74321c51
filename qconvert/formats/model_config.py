"""A merged folder's config.json: the base's, edited in place as plain JSON, so that keys unknown here survive."""

import re
from collections.abc import Mapping
from typing import Any

from qconvert.checkpoint import Checkpoint
from qconvert.dtypes import TORCH_NAMES
from qconvert.formats.rope_config import older_rope_keys
from qconvert.tokenizer.token_ids import token_ids

_PACKING_KEYS = {"quantization_config", "compression_config", "_pre_quantization_dtype"}
_DRAFT_LAYER_COUNTS = ("mtp_num_hidden_layers", "num_nextn_predict_layers")
# Types that transformers 4 and Ollama's importer know, and that transformers 5 reads in both spellings.
_OLDER_TYPES = (
    "gemma", "gemma2", "gemma3_text", "llama", "mistral", "mixtral", "phi3", "qwen2", "qwen2_moe", "qwen3", "qwen3_moe",
)  # fmt: skip
_GEMMA3_RELEASED_DEPTHS = (34, 48, 62)


def describe_output(config: dict[str, Any], checkpoint: Checkpoint, dtype: str) -> None:
    """Make `config`, a copy of the checkpoint's, true of its float weights for every loader."""
    config.pop("quantization", None)  # MLX's spelling
    _describe_weights(config, TORCH_NAMES[dtype], is_model=True)
    text = nested if isinstance(nested := config.get("text_config"), dict) else config
    for part in (config, text):
        part |= {key: 0 for key in _DRAFT_LAYER_COUNTS if part.get(key) and not _has_draft_layers(checkpoint)}
    if text.get("model_type") in _OLDER_TYPES and isinstance(text.get("rope_parameters"), dict):
        text |= {key: value for key, value in older_rope_keys(text["rope_parameters"]).items() if key not in text}
    if config.get("model_type") == "gemma3" and text.get("num_hidden_layers") not in _GEMMA3_RELEASED_DEPTHS:
        # Ollama's importer knows the released sizes, and looks at the top level for any other's heads.
        config |= {key: text[key] for key in ("num_attention_heads", "num_key_value_heads") if key in text}


def _describe_weights(value: object, dtype_name: str, is_model: bool) -> None:
    """At every depth, drop the packing and state the type. transformers 4.51 knows only `torch_dtype`."""
    if isinstance(value, dict):
        for key in _PACKING_KEYS:
            value.pop(key, None)
        if is_model or "model_type" in value or "torch_dtype" in value:
            value |= {"dtype": dtype_name, "torch_dtype": dtype_name}
        for key, item in value.items():
            _describe_weights(item, dtype_name, key in ("text_config", "vision_config", "audio_config"))
    elif isinstance(value, list):
        for item in value:
            _describe_weights(item, dtype_name, is_model=False)


def _has_draft_layers(checkpoint: Checkpoint) -> bool:
    """transformers drops them when it saves, and keeps their count. They are `mtp.*`, or follow the last layer."""
    draft = re.compile(
        rf"(^|\.)(mtp|nextn)|\.layers\.{re.escape(str(checkpoint.text_config.get('num_hidden_layers')))}\."
    )
    return any(map(draft.search, checkpoint.tensors))


def _generates_text(config: Mapping[str, Any]) -> bool:
    """Other models use `eos_token_id` in their forward pass, as one number."""
    decoders = ("ForCausalLM", "LMHeadModel", "ForConditionalGeneration")
    return any(ending in str(config.get("architectures")) for ending in decoders) and not config.get(
        "is_encoder_decoder"
    )


def replace_pad(config: dict[str, Any], unused: int, pad: int | None) -> None:
    """torch refuses an embedding whose pad token has no row."""
    for part in (config, config.get("text_config")):
        if isinstance(part, dict) and part.get("pad_token_id") == unused:
            part["pad_token_id"] = pad


def agree_on_stops(config: dict[str, Any], generation: dict[str, Any] | None, stops: list[int]) -> None:
    """Loaders take the stop ids from different places, so each place lists them all."""
    if not _generates_text(config):
        return
    nested = config.get("text_config")
    for part in (config, generation, nested if isinstance(nested, dict) and "eos_token_id" in nested else None):
        if stops and part is not None and set(token_ids(part.get("eos_token_id"))) != set(stops):
            part["eos_token_id"] = stops if len(stops) > 1 else stops[0]
