"""Which family a config belongs to, and the few facts that are needed about model types that have no family."""

import pkgutil
from collections.abc import Mapping
from fnmatch import fnmatchcase
from importlib import import_module
from typing import Any

from qconvert.core.checkpoint import text_config
from qconvert.models import families
from qconvert.models.family import Architecture, Family, Quirk, Trait

FAMILIES: list[Family[Any]] = [
    family
    for file in pkgutil.iter_modules(families.__path__)
    for family in import_module(f"{families.__name__}.{file.name}").FAMILIES
]
ARCHITECTURES: dict[str, Architecture] = {family.architecture.name: family.architecture for family in FAMILIES}

# The model types without a family that have each trait, as shell patterns.
_OTHERS_WITH_TRAIT = {
    Trait.SCALES_TIED_HEAD: "t5 longt5 switch_transformers",
    Trait.SCALES_EMBEDDING: "gemma3*",
    Trait.WRAPPER_SCALES_LOGITS: "llava_next granite*",
    Trait.WRAPPER_CAPS_LOGITS: "paligemma",
    Trait.NEEDS_BOS: "gemma*",
    Trait.OVERFLOWS_FLOAT16: "*gemma*",
    Trait.HAS_CONV1D: "openai-gpt imagegpt decision_transformer clvp clvp_decoder",
    Trait.IS_ENCODER: "*bert*",
    Trait.HAS_POOLER: "bert albert deberta deberta-v2",
    Trait.RELEASED_WITH_ADAPTERS: "phi4mm phi4_multimodal",
    Trait.HAS_OLDER_READERS: "gemma qwen2_moe",
    Trait.SAME_IN_MLX: "gemma smollm3",
    Trait.HAS_ODD_LINEAR_LAYERS: """
        afmoe apertus1p5 aria blip-2 ctrl deepseek_v4 electra falcon hrm_text inkling2 inkling2_loop inkling2_loop_text
        inkling2_text inkling_mm_model jetmoe kimi_k25 kosmos-2.5 lara_mini minimax_m3_vl mistral_large4
        modernbert-decoder molmo2 molmo3 nemo_speechlm nemotron_h_omni ovis2_5 param2moe pegasus_x phi4_multimodal
        pix2struct prophetnet qianfan_ocr qwen2_5_omni_thinker rwkv sarvam_moe t5gemma t5gemma2 unlimited_ocr
        voxtral_realtime xlm xlnet zamba zamba2
    """,
    Trait.HAD_LINEAR_EXPERTS: "qwen2_moe olmoe",
    Trait.EXPERTS_INPUT_FIRST: "gpt_oss* aria* ergo* openai_privacy_filter* llama4*",
    Trait.EXPERTS_FLAGGED_INPUT_FIRST: "gpt_oss aria ergo openai_privacy_filter",
    Trait.EXPERTS_INTERLEAVED: "gpt_oss",
    Trait.EXPERTS_TURNED_IF_OBLONG: "qwen3_vl_moe*",
}
# The architectures without a family that have each quirk.
_OTHERS_WITH_QUIRK = {
    Quirk.OLLAMA_OWN_ENGINE: """
        bert deepseek2 deepseekocr gemma3n glm4moelite glmocr gpt-oss gptoss laguna lfm2 lfm2moe llama4 mllama
        nemotron_h nemotron_h_moe nemotron_h_omni nomic-bert olmo3 qwen25vl qwen3next qwen3vl qwen3vlmoe
    """,
}
# The modules that transformers keeps in float32 as it loads the rest in 16 or 4 bits, by the end of their names.
KEPT_IN_FLOAT32 = {
    **dict.fromkeys(("t5", "mt5", "umt5", "udop"), ".wo"),
    **dict.fromkeys(("axk2", "deepseek_v32", "glm_moe_dsa"), ".indexer.weights_proj"),
}
# Containers that a task's class puts around the backbone, other than one named as its model type.
BACKBONES = frozenset(("transformer", "backbone", "thinker", "bert", "roberta", "deberta", "gpt_neox"))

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
    family = find_family(config)
    if family and trait in family.traits:
        return True
    model_type = str(config.get("model_type"))
    return any(fnmatchcase(model_type, pattern) for pattern in _OTHERS_WITH_TRAIT.get(trait, "").split())


def architecture(name: object) -> Architecture:
    """By a GGUF's `general.architecture`. One that no family writes is taken to be ordinary."""
    return ARCHITECTURES.get(str(name)) or Architecture(name=str(name))


def has_quirk(name: object, quirk: Quirk) -> bool:
    return quirk in architecture(name).quirks or name in _OTHERS_WITH_QUIRK.get(quirk, "").split()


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
