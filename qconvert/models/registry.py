"""Which family a config belongs to, and the few facts that are needed about model types that have no family."""

import pkgutil
from collections.abc import Mapping
from fnmatch import fnmatchcase
from importlib import import_module
from typing import Any

from qconvert.checkpoint import text_config
from qconvert.models import families
from qconvert.models.family import Architecture, Family, Trait

FAMILIES: list[Family[Any]] = [
    family
    for file in pkgutil.iter_modules(families.__path__)
    for family in import_module(f"{families.__name__}.{file.name}").FAMILIES
]
ARCHITECTURES: dict[str, Architecture] = {family.architecture.name: family.architecture for family in FAMILIES}

# Model types as shell patterns.
_OTHERS_WITH_TRAIT = {
    Trait.RELEASED_WITH_ADAPTERS: "phi4mm phi4_multimodal",
}

# Where a head is not called `lm_head`: its name, and the model types that use it.
_HEAD_USERS = {
    "proj_out": ("whisper", "moonshine", "moonshine_streaming", "canary", "cohere_asr"),
    "output_projection": ("biogpt", "trocr"),
    "embed_out": ("gpt_neox", "gpt_neox_japanese"),
    "lm_head.out_proj": ("t5gemma", "t5gemma2"),
    "head": ("rwkv",),
    "output": ("git",),
    "lm_loss": ("xlnet",),
    "pred_layer.proj": ("xlm", "flaubert"),
    "cls.predictions.decoder": ("bert", "big_bird", "ernie", "megatron-bert", "roformer"),
    "lm_head.decoder": ("roberta", "xlm-roberta", "camembert"),
    "predictions.decoder": ("albert",),
    "vocab_projector": ("distilbert",),
    "decoder": ("modernbert", "modernbert-decoder"),
}

# For `--text-only`: the classes of language models,
CAUSAL_LMS = {family.model_type: family.causal_lm for family in FAMILIES} | {"gemma": "GemmaForCausalLM"}
# the language model's type where a wrapper's `text_config` leaves it out,
_USUAL_LANGUAGE_MODELS = {"llava": "llama", "llava_next": "llama"}
# and wrappers whose language model has no class of its own. On text their three position axes are equal: plain RoPE.
PLAIN_ROPE_TWINS = {"qwen2_vl": "qwen2", "qwen2_5_vl": "qwen2", "qwen3_vl": "qwen3"}


def find_family(config: Mapping[str, Any]) -> Family[Any] | None:
    """Of the families that a wrapper may hold, the first is meant unless its `text_config` names another."""
    model_type = config.get("model_type")
    wrapped = [family for family in FAMILIES if model_type in family.wrappers]
    if not wrapped:
        return next((family for family in FAMILIES if family.model_type == model_type), None)
    inner = text_config(config).get("model_type") or model_type
    return next((family for family in wrapped if inner in (family.model_type, model_type)), None)


def has_trait(config: Mapping[str, Any], trait: Trait) -> bool:
    """Of the model that this level of a config describes."""
    if family := find_family(config):
        return trait in family.traits
    model_type = str(config.get("model_type"))
    return any(fnmatchcase(model_type, pattern) for pattern in _OTHERS_WITH_TRAIT.get(trait, "").split())


def head_module(config: Mapping[str, Any]) -> str | None:
    """None unless it is known to be another than `lm_head`."""
    return next((head for head, model_types in _HEAD_USERS.items() if config.get("model_type") in model_types), None)


def language_model_type(config: Mapping[str, Any]) -> str:
    """Of the language model inside a multimodal one."""
    wrapper = str(config.get("model_type"))
    if family := find_family(config):
        return family.model_type
    stated = text_config(config).get("model_type") or _USUAL_LANGUAGE_MODELS.get(wrapper)
    return PLAIN_ROPE_TWINS.get(wrapper, str(stated))
