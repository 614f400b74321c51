"""Gemma 2 and Gemma 3."""

import math

from qconvert import views
from qconvert.families import decoder, gemma3_projector, rope
from qconvert.families.config import Config
from qconvert.families.decoder import Attention, plus_one
from qconvert.families.draft import Change, Draft, Family

NORMS = {
    "input_layernorm": "attn_norm", "post_attention_layernorm": "post_attention_norm",
    "pre_feedforward_layernorm": "ffn_norm", "post_feedforward_layernorm": "post_ffw_norm",
}  # fmt: skip


def _build_gemma2(config: Config, draft: Draft) -> None:
    body, attention = _begin(config, draft, period=2, usual_period=2)
    rope.write(rope.parameters(config), draft, attention.head_size, ("default", "dynamic", "linear"))
    for cap in ("attn_logit_softcapping", "final_logit_softcapping"):
        if not config.get(cap):
            raise config.unsupported(cap, "always caps the logits")
        draft.metadata[cap] = config.number(cap)
    if draft.tensors.pop("output.weight", None):  # llama.cpp has no place for it
        draft.copies["lm_head.weight"] = draft.tensors["token_embd.weight"]
    # Scaling the input scales the scores by the square. It scales the output too, which the next norm undoes.
    input_norm = _scaled_norm(math.sqrt(_missing_scale(config, attention, layers_of_27b=46)))
    for layer in decoder.layers(body):
        _move_layer(layer, attention, input_norm)


def _build_gemma3(config: Config, draft: Draft) -> None:
    period = config.optional_size("sliding_window_pattern") or 6
    body, attention = _begin(config, draft, period, usual_period=6)
    rope.write(rope.parameters(config, decoder.FULL), draft, attention.head_size, ("default", "dynamic", "linear"))
    rope.write_sliding(config, draft)
    if not config.parent and config.get("final_logit_softcapping"):  # the multimodal class never caps
        draft.metadata["final_logit_softcapping"] = config.number("final_logit_softcapping")
    query_norm = _scaled_norm(_missing_scale(config, attention, layers_of_27b=62))
    for layer in decoder.layers(body):
        _move_layer(layer, attention, plus_one)
        layer.module("self_attn.q_norm", "attn_q_norm", (attention.head_size,), query_norm)
        layer.module("self_attn.k_norm", "attn_k_norm", (attention.head_size,), plus_one)


def _begin(config: Config, draft: Draft, period: int, usual_period: int) -> tuple[Draft, Attention]:
    config.require("hidden_activation", *decoder.TANH_GELU, None)
    config.require("attention_bias", False)
    config.require("use_bidirectional_attention", False, None)
    body, attention = decoder.begin(config, draft, plus_one)
    draft.metadata["feed_forward_length"] = config.size("intermediate_size")
    period = decoder.period_of(config, decoder.full_layers(config, decoder.SLIDING, period), usual_period)
    if period > 1:
        draft.metadata["attention.sliding_window"] = config.size("sliding_window")
    if period != usual_period:
        draft.metadata["attention.sliding_window_pattern"] = period
    return body, attention


def _move_layer(layer: Draft, attention: Attention, input_norm: Change) -> None:
    for source, target in NORMS.items():
        layer.module(source, target, (attention.hidden,), input_norm if target == "attn_norm" else plus_one)
    attention.move(layer)
    attention.move_output(layer)
    decoder.move_mlp(layer.under("mlp."), attention.hidden, layer.metadata["feed_forward_length"])


def _missing_scale(config: Config, attention: Attention, layers_of_27b: int) -> float:
    """llama.cpp infers the attention scale from the layer count. This is the factor that its scores then lack."""
    is_27b = config.count("num_hidden_layers") == layers_of_27b
    inferred = attention.hidden // attention.heads if is_27b else attention.head_size
    return math.sqrt(inferred / config.number("query_pre_attn_scalar"))


def _scaled_norm(factor: float) -> Change:
    return lambda norm: views.mapped(norm, lambda values: (values + 1) * factor)


_SHARED = {"tie_word_embeddings": True, "query_pre_attn_scalar": 256, "sliding_window": 4096}
_GEMMA2 = decoder.class_defaults(
    256000, 2304, 9216, 26, 8, 4, 256, 8192, 1e-6, 1e4,
    attn_logit_softcapping=50.0, final_logit_softcapping=30.0, **_SHARED,
)  # fmt: skip
_GEMMA3 = decoder.class_defaults(
    262208, 2304, 9216, 26, 8, 4, 256, 131072, 1e-6, 1e6, rope_local_base_freq=1e4, **_SHARED
)

GEMMA2 = Family("Gemma 2", "gemma2", _GEMMA2, _build_gemma2)
GEMMA3 = Family("Gemma 3", "gemma3", _GEMMA3, _build_gemma3, gemma3_projector.build)
