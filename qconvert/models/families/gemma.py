"""Gemma 2, and Gemma 3 with its SigLIP tower."""

import math
from collections.abc import Callable
from typing import Any

from qconvert.core import views
from qconvert.core.checkpoint import text_config
from qconvert.models import decoder, gguf_map, gguf_rope
from qconvert.models.decoder import DecoderSettings
from qconvert.models.family import Architecture, Family, Quirk, Tower, Trait
from qconvert.models.gguf_map import GgufModel
from qconvert.models.rope import FULL, SLIDING
from qconvert.models.schema import Schema
from qconvert.models.settings import Settings, count, number, optional_number, optional_size, size


class GemmaSettings(DecoderSettings):
    vocab_size = size(256000)
    hidden_size = size(2304)
    intermediate_size = size(9216)
    num_hidden_layers = count(26)
    num_attention_heads = count(8)
    num_key_value_heads = optional_size(4)
    head_dim = optional_size(256)
    max_position_embeddings = size(8192)
    sliding_window = size(4096)
    query_pre_attn_scalar = number(256)


class Gemma2Settings(GemmaSettings):
    attn_logit_softcapping = optional_number(50.0)
    final_logit_softcapping = optional_number(30.0)


class Gemma3Settings(GemmaSettings):
    vocab_size = size(262208)
    max_position_embeddings = size(131072)
    rope_theta = number(1e6)
    rope_local_base_freq = number(1e4)
    sliding_window_pattern = optional_size()
    final_logit_softcapping = optional_number()


def _schema(settings: GemmaSettings, schema: Schema) -> None:
    for layer in decoder.layers(settings, schema, decoder.SANDWICH_NORMS):
        decoder.attention(layer, settings.attention, bias=settings.attention_bias)
        if isinstance(settings, Gemma3Settings):
            decoder.head_norms(layer, settings.attention)
        decoder.mlp(layer.under("mlp"), settings.hidden_size, settings.intermediate_size)


def _gemma2_to_gguf(settings: Gemma2Settings, model: GgufModel) -> None:
    _to_gguf(settings, model, period=2, usual_period=_GEMMA2.sliding_period)
    gguf_rope.write_rope(settings.rope(), model, settings.attention.head_size, gguf_rope.LINEAR)
    for cap in ("attn_logit_softcapping", "final_logit_softcapping"):
        if not getattr(settings, cap):
            raise gguf_map.unsupported(settings, cap, "always caps the logits")
        model.set(cap, getattr(settings, cap))
    # Scaling the input scales the scores by the square. It scales the output too, which the next norm undoes.
    factor = math.sqrt(_missing_scale(settings, layers_of_27b=46))
    model.change("attn_norm", lambda norm: views.mapped(norm, lambda values: values * factor))


def _gemma3_to_gguf(settings: Gemma3Settings, model: GgufModel) -> None:
    usual_period = _GEMMA3.sliding_period
    _to_gguf(settings, model, settings.sliding_window_pattern or usual_period, usual_period)
    gguf_rope.write_rope(settings.rope(FULL), model, settings.attention.head_size, gguf_rope.LINEAR)
    gguf_rope.write_sliding_rope(settings, model)
    if not settings.path and settings.final_logit_softcapping:  # the multimodal class never caps
        model.set("final_logit_softcapping", settings.final_logit_softcapping)
    factor = _missing_scale(settings, layers_of_27b=62)
    model.change("attn_q_norm", lambda norm: views.mapped(norm, lambda values: values * factor))


def _to_gguf(settings: GemmaSettings, model: GgufModel, period: int, usual_period: int) -> None:
    gguf_map.require(settings, "hidden_activation", *gguf_map.TANH_GELU, None)
    gguf_map.require(settings, "attention_bias", False)
    gguf_map.require(settings, "use_bidirectional_attention", False, None)
    gguf_map.write_decoder(settings, model)
    period = gguf_map.period_of(settings, settings.full_layers(SLIDING, period), usual_period)
    if period > 1:
        model.set("attention.sliding_window", settings.sliding_window)
    if period != usual_period:
        model.set("attention.sliding_window_pattern", period)
    model.change(r"\w+_norm", gguf_map.plus_one)


def _missing_scale(settings: GemmaSettings, layers_of_27b: int) -> float:
    """llama.cpp infers the attention scale from the layer count. This is the factor that its scores then lack."""
    attention = settings.attention
    is_27b = settings.num_hidden_layers == layers_of_27b
    inferred = attention.hidden // attention.heads if is_27b else attention.head_size
    return math.sqrt(inferred / settings.query_pre_attn_scalar)


class SiglipSettings(Settings):
    hidden_size = size(768)
    intermediate_size = size(3072)
    num_hidden_layers = count(12)
    num_attention_heads = count(12)
    num_channels = count(3)
    image_size = size(224)
    patch_size = size(16)
    layer_norm_eps = number(1e-6)


class _WrapperSettings(Settings):
    mm_tokens_per_image = size(256)


def _vision_schema(settings: SiglipSettings, schema: Schema, text_width: int) -> None:
    hidden = settings.hidden_size
    patch = settings.patch_size
    prefixes = (
        "vision_tower.vision_model.",
        "vision_tower.",
        "model.vision_tower.vision_model.",
        "model.vision_tower.",
    )
    tower = schema.locate(prefixes, "embeddings.patch_embedding.weight")
    tower.module("embeddings.patch_embedding", hidden, settings.num_channels, patch, patch, bias=True)
    tower.module("embeddings.position_embedding", (settings.image_size // patch) ** 2, hidden)
    tower.module("post_layernorm", hidden, bias=True)
    for layer in tower.layers(settings.num_hidden_layers, "encoder.layers"):
        layer.module("layer_norm1", hidden, bias=True)
        layer.module("layer_norm2", hidden, bias=True)
        for role in ("q", "k", "v", "out"):
            layer.module(f"self_attn.{role}_proj", hidden, hidden, bias=True)
        layer.module("mlp.fc1", settings.intermediate_size, hidden, bias=True)
        layer.module("mlp.fc2", hidden, settings.intermediate_size, bias=True)
    projection = schema.locate(("multi_modal_projector.", "model.multi_modal_projector."), "mm_soft_emb_norm.weight")
    projection.parameter("mm_input_projection_weight", hidden, text_width)
    projection.module("mm_soft_emb_norm", hidden)


_VISION_NAMES = {
    "embeddings.patch_embedding": "v.patch_embd",
    "embeddings.position_embedding": "v.position_embd",
    "post_layernorm": "v.post_ln",
    "encoder.layers": "v.blk",
    "layer_norm1": "ln1",
    "layer_norm2": "ln2",
    "self_attn.out_proj": "attn_out",
    "mlp.fc1": "ffn_up",
    "mlp.fc2": "ffn_down",
    "mm_input_projection_weight": "mm.input_projection.weight",
    "mm_soft_emb_norm": "mm.soft_emb_norm",
}


def _vision_to_gguf(settings: SiglipSettings, model: GgufModel) -> None:
    gguf_map.require(settings, "hidden_act", *gguf_map.TANH_GELU)
    gguf_map.require(settings, "num_channels", 3)
    gguf_map.write_tower(
        model,
        "vision",
        layers=settings.num_hidden_layers,
        hidden=settings.hidden_size,
        inner=settings.intermediate_size,
        heads=settings.num_attention_heads,
        eps=settings.layer_norm_eps,
    )
    model.set("projector_type", "gemma3")
    model.set("use_gelu", True)
    model.set("vision.image_size", settings.image_size)
    model.set("vision.patch_size", settings.patch_size)
    wrapper = (settings.parent or settings).view(_WrapperSettings)
    pooling = settings.image_size // settings.patch_size // math.isqrt(wrapper.mm_tokens_per_image)
    if not pooling:
        raise wrapper.invalid("mm_tokens_per_image", "at most one token for each patch")
    if pooling != 4:
        model.set("vision.projector.scale_factor", pooling)
    model.change("soft_emb_norm", gguf_map.plus_one)
    model.float_types["v.patch_embd.weight"] = ("F32",)
    model.float_types["mm.input_projection.weight"] = ("F32", "F16")  # ggml copies it to transpose it


def _ollama_keys(stated: Callable[[str], float | None]) -> dict[str, float | None]:
    base = stated("rope.freq_base_swa")
    return {} if base == 1e4 else {"rope.local.freq_base": base}  # which it assumes


def _amend_config(config: dict[str, Any]) -> None:
    """Ollama's importer knows the released depths, and looks at the top level for any other's heads."""
    text = text_config(config)
    if text.get("num_hidden_layers") not in (34, 48, 62):
        config |= {key: text[key] for key in ("num_attention_heads", "num_key_value_heads") if key in text}


_VISION = Tower(
    sense="vision", settings=SiglipSettings, schema=_vision_schema, gguf_names=_VISION_NAMES, to_gguf=_vision_to_gguf
)
_NORMS = tuple(gguf_map.SANDWICH_NAMES.values())
_GEMMA2 = Architecture(
    name="gemma2",
    norms=_NORMS,
    sliding_period=2,
    always_ties=True,
    quirks=(Quirk.OLLAMA_CUTS_UP_RUNS, Quirk.OLLAMA_CONVERTS_ADAPTERS),
)
_GEMMA3 = Architecture(
    name="gemma3",
    norms=_NORMS,
    sliding_period=6,
    head_norms=True,
    quirks=(
        Quirk.OLLAMA_OWN_ENGINE,
        Quirk.OLLAMA_IGNORES_YARN_FACTOR,
        Quirk.OLLAMA_IGNORES_SLIDING_PERIOD,
        Quirk.OLLAMA_READS_EOT,
        Quirk.OLLAMA_CUTS_UP_RUNS,
        Quirk.OLLAMA_CANNOT_EMBED,
    ),
    ollama_keys=_ollama_keys,
)
_TRAITS = (Trait.TIES_HEAD, Trait.NEEDS_BOS, Trait.OVERFLOWS_FLOAT16, Trait.HAS_OLDER_READERS, Trait.SAME_IN_MLX)

FAMILIES = [
    Family(
        name="Gemma 2",
        model_type="gemma2",
        causal_lm="Gemma2ForCausalLM",
        traits=_TRAITS,
        settings=Gemma2Settings,
        schema=_schema,
        architecture=_GEMMA2,
        gguf_names=gguf_map.SANDWICH_NAMES,
        to_gguf=_gemma2_to_gguf,
    ),
    Family(
        name="Gemma 3",
        model_type="gemma3_text",
        wrappers=("gemma3",),
        causal_lm="Gemma3ForCausalLM",
        traits=(*_TRAITS, Trait.SCALES_EMBEDDING),
        settings=Gemma3Settings,
        schema=_schema,
        architecture=_GEMMA3,
        gguf_names=gguf_map.SANDWICH_NAMES,
        to_gguf=_gemma3_to_gguf,
        towers=(_VISION,),
        amend_config=_amend_config,
    ),
]
