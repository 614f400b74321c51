"""The language model of a multimodal checkpoint, as the checkpoint that its causal-LM class would save."""

import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from qconvert.checkpoint import TOWER, Checkpoint
from qconvert.errors import fold_names, refusal

_CLASSES = {
    "gemma": "GemmaForCausalLM", "gemma2": "Gemma2ForCausalLM", "gemma3_text": "Gemma3ForCausalLM",
    "gemma4_text": "Gemma4ForCausalLM", "gemma4_unified_text": "Gemma4UnifiedForCausalLM",
    "llama": "LlamaForCausalLM", "mistral": "MistralForCausalLM",
    "ministral3": "Ministral3ForCausalLM", "qwen2": "Qwen2ForCausalLM", "qwen3": "Qwen3ForCausalLM",
    "qwen3_5_text": "Qwen3_5ForCausalLM", "qwen3_5_moe_text": "Qwen3_5MoeForCausalLM",
}  # fmt: skip
# The language model's type where `text_config` leaves it out.
_INNER_TYPES = {
    "gemma3": "gemma3_text", "gemma4": "gemma4_text", "qwen3_5": "qwen3_5_text", "qwen3_5_moe": "qwen3_5_moe_text",
    "gemma4_unified": "gemma4_unified_text", "mistral3": "mistral", "llava": "llama", "llava_next": "llama",
}  # fmt: skip
# These have no causal-LM class of their own. Their three position axes are equal on text, which is plain RoPE.
_PLAIN_TWINS = {"qwen2_vl": "qwen2", "qwen2_5_vl": "qwen2", "qwen3_vl": "qwen3"}
_TOWER_CONFIGS = ("vision_config", "audio_config")
_INHERITED = ("bos_token_id", "eos_token_id", "pad_token_id", "transformers_version", "quantization_config")

_BODY = re.compile(r"(?:model\.)?(?:language_model\.(?:model\.)?|text_model\.)?(.*)", re.DOTALL)


def text_config(config: Mapping[str, Any]) -> dict[str, Any] | None:
    """The language model's own config, or None if the model has nothing else. Refuses a kind that is not known."""
    nested = config.get("text_config")
    if not isinstance(nested, dict) and not any(config.get(key) for key in _TOWER_CONFIGS):
        return None
    outer = str(config.get("model_type"))
    inner = dict(nested) if isinstance(nested, dict) else {k: v for k, v in config.items() if k not in _TOWER_CONFIGS}
    kind = _PLAIN_TWINS.get(outer) or str(inner.get("model_type") or _INNER_TYPES.get(outer))
    if kind not in _CLASSES:
        message = f"qconvert does not know the language model inside `{outer}`"
        hint = "leave out `--text-only`"
        raise refusal("text-only-unknown", message, hint, expected=", ".join(_CLASSES), found=kind)
    if outer in _PLAIN_TWINS:
        inner |= {key: _plain_rope(inner[key]) for key in ("rope_scaling", "rope_parameters") if inner.get(key)}
    inherited = {key: config[key] for key in _INHERITED if config.get(key) is not None}
    return inner | inherited | {"architectures": [_CLASSES[kind]], "model_type": kind}


def language_model(checkpoint: Checkpoint) -> Checkpoint:
    config = text_config(checkpoint.config)
    if config is None:
        return checkpoint
    towers = {name: tensor for name, tensor in checkpoint.tensors.items() if TOWER.match(name)}
    tensors = {_text_name(name): tensor for name, tensor in checkpoint.tensors.items() if name not in towers}
    if "model.embed_tokens.weight" not in tensors or len(tensors) + len(towers) < len(checkpoint.tensors):
        message = f"cannot tell which tensors of `{checkpoint.label}` are its language model"
        raise refusal("text-only-unknown", message, "leave out `--text-only`", found=fold_names(checkpoint.tensors))
    # The two levels of a config can disagree about tying, and their defaults differ. The weights cannot.
    config["tie_word_embeddings"] = "lm_head.weight" not in tensors
    notes = [f"text only: written as `{config['architectures'][0]}`, without {len(towers)} tensors of the towers"]
    if adapted := [name for name, tensor in towers.items() if tensor.parts]:
        notes.append(f"the adapter's updates to {fold_names(adapted)} are left out with the towers")
    return replace(checkpoint, config=config, tensors=tensors, notes=(*checkpoint.notes, *notes))


def _text_name(name: str) -> str:
    body = _BODY.sub(r"\1", name, count=1)
    return body if body.startswith(("lm_head.", "mtp.")) else f"model.{body}"


def _plain_rope(rope: Any) -> Any:
    if not isinstance(rope, dict):
        return rope
    return {key: "default" if value == "mrope" else value for key, value in rope.items() if not key.startswith("mrope")}
