"""The language model of a multimodal checkpoint, as the checkpoint that its causal-LM class would save."""

import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from qconvert.base.errors import fold_names, refusal
from qconvert.core.checkpoint import Checkpoint, text_config
from qconvert.core.tensor import Tensor
from qconvert.models import anatomy, registry, rope
from qconvert.models.family import Trait

_TOWER_CONFIGS = ("vision_config", "audio_config")
_INHERITED = ("bos_token_id", "eos_token_id", "pad_token_id", "transformers_version", "quantization_config")
_BODY = re.compile(r"(?:model\.)?(?:language_model\.(?:model\.)?|text_model\.)?(.*)", re.DOTALL)


def is_multimodal(config: Mapping[str, Any]) -> bool:
    return text_config(config) is not config or any(config.get(key) for key in _TOWER_CONFIGS)


def find_config(config: Mapping[str, Any]) -> dict[str, Any] | None:
    """The language model's own config, or None if the model has nothing else or is of a kind that is not known."""
    model_type = registry.language_model_type(config)
    causal_lm = registry.CAUSAL_LMS.get(model_type)
    if not is_multimodal(config) or causal_lm is None:
        return None
    inner = {key: value for key, value in text_config(config).items() if key not in _TOWER_CONFIGS}
    if str(config.get("model_type")) in registry.PLAIN_ROPE_TWINS:
        inner |= rope.without_axes(inner)
    if inner.get("logits_scaling") and not registry.has_trait(config, Trait.WRAPPER_SCALES_LOGITS):
        inner["logits_scaling"] = 1.0
    if inner.get("final_logit_softcapping") and not registry.has_trait(config, Trait.WRAPPER_CAPS_LOGITS):
        inner["final_logit_softcapping"] = None
    inherited = {key: config[key] for key in _INHERITED if config.get(key) is not None}
    return inner | inherited | {"architectures": [causal_lm], "model_type": model_type}


def check_config(config: Mapping[str, Any]) -> None:
    if is_multimodal(config) and find_config(config) is None:
        message = f"qconvert does not know the language model inside `{config.get('model_type')}`"
        known = ", ".join(registry.CAUSAL_LMS)
        found = registry.language_model_type(config)
        raise refusal("text-only-unknown", message, "leave out `--text-only`", expected=known, found=found)


def language_model(checkpoint: Checkpoint) -> Checkpoint:
    check_config(checkpoint.config)
    config = find_config(checkpoint.config)
    if config is None:
        return checkpoint
    towers = {name: tensor for name, tensor in checkpoint.tensors.items() if anatomy.is_in_tower(name)}
    tensors = _text_tensors(checkpoint.tensors)
    if "model.embed_tokens.weight" not in tensors or len(tensors) + len(towers) < len(checkpoint.tensors):
        message = f"cannot tell which tensors of `{checkpoint.label}` are its language model"
        raise refusal("text-only-unknown", message, "leave out `--text-only`", found=fold_names(checkpoint.tensors))
    is_head_stored = anatomy.head_name(config, tensors) is not None
    config["tie_word_embeddings"] = not is_head_stored and anatomy.ties_head(checkpoint.config, is_head_stored=False)
    notes = [f"text only: written as `{anatomy.class_name(config)}`, without {len(towers)} tensors of the towers"]
    if adapted := [name for name, tensor in towers.items() if tensor.parts]:
        notes.append(f"the adapter's updates to {fold_names(adapted)} are left out with the towers")
    unmerged = checkpoint.unmerged and _text_tensors(checkpoint.unmerged)
    return replace(checkpoint, config=config, tensors=tensors, unmerged=unmerged, notes=(*checkpoint.notes, *notes))


def _text_tensors(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {_text_name(name): tensor for name, tensor in tensors.items() if not anatomy.is_in_tower(name)}


def _text_name(name: str) -> str:
    body = _BODY.sub(r"\1", name, count=1)
    return body if body.startswith(("lm_head.", "mtp.")) else f"model.{body}"
