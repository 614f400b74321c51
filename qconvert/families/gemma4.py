"""Gemma 4: dense, with per-layer embeddings and shared keys and values (E2B, E4B), and with experts."""

from dataclasses import replace

from qconvert import views
from qconvert.families import decoder, gemma4_projector, gemma4_unified_projector, rope
from qconvert.families.config import MAX_HEAD_SIZE, Config
from qconvert.families.decoder import FULL, SLIDING, Attention
from qconvert.families.draft import Draft, Family
from qconvert.families.gemma import NORMS

_EXPERT_NORMS = {
    "pre_feedforward_layernorm_2": "pre_ffw_norm_2", "post_feedforward_layernorm_1": "post_ffw_norm_1",
    "post_feedforward_layernorm_2": "post_ffw_norm_2",
}  # fmt: skip


def _build(config: Config, draft: Draft) -> None:
    config.require("hidden_activation", *decoder.TANH_GELU)
    config.require("attention_bias", False)
    config.require("use_bidirectional_attention", None, "vision")
    body, local = decoder.begin(config, draft)
    is_full = [*decoder.full_layers(config, SLIDING, 6)[:-1], True]  # transformers forces the last layer
    full = _full_attention(config, local, is_full)
    first_shared = _first_shared(config, is_full)
    hidden, inner = local.hidden, config.size("intermediate_size")
    widening = 2 if config.flag("use_double_wide_mlp") else 1
    inners = [inner * (widening if index >= first_shared else 1) for index in range(len(is_full))]
    kv_heads = [(full if layer else local).kv_heads for layer in is_full]
    per_layer = config.optional_size("hidden_size_per_layer_input")
    draft.metadata.update(
        {
            "feed_forward_length": inners if widening > 1 else inner,
            "embedding_length_per_layer_input": per_layer,
            "final_logit_softcapping": config.optional_number("final_logit_softcapping"),  # absent would mean 30
            "attention.head_count_kv": kv_heads if full.kv_heads != local.kv_heads else local.kv_heads,
            "attention.sliding_window": config.size("sliding_window"),
            "attention.sliding_window_pattern": [not layer for layer in is_full],
            "attention.shared_kv_layers": len(is_full) - first_shared,
        }
    )
    for key in ("attention.key_length", "attention.value_length", "rope.dimension_count"):
        draft.metadata.update({key: full.head_size, f"{key}_swa": local.head_size})
    _write_rope(config, draft, full.head_size)
    if per_layer:
        _move_per_layer_inputs(config, body, hidden, per_layer)
    for index, layer in enumerate(decoder.layers(body)):
        for source, target in NORMS.items():
            layer.module(source, target, (hidden,))
        layer.move("layer_scalar", "layer_output_scale.weight", (1,))
        has_keys = index < first_shared
        has_values = has_keys and not (is_full[index] and config.flag("attention_k_eq_v"))
        _move_attention(layer, full if is_full[index] else local, has_keys, has_values)
        decoder.move_mlp(layer.under("mlp."), hidden, inners[index])
        if config.flag("enable_moe_block"):
            _move_experts(config, layer, hidden)


def _full_attention(config: Config, local: Attention, is_full: list[bool]) -> Attention:
    """Full layers have larger heads. Newer transformers records them in `per_layer_config`, by layer number."""
    if config.values.get("per_layer_config") is None:
        fewer = config.flag("attention_k_eq_v") and config.get("num_global_key_value_heads")
        changes = {"head_dim": config.size("global_head_dim", MAX_HEAD_SIZE)}
        changes |= {"num_key_value_heads": config.count("num_global_key_value_heads")} if fewer else {}
    else:
        level = config.section("per_layer_config", {})
        by_layer = {key.lstrip("0") or "0": dict(level.section(key, {}).values) for key in level.values}
        changes = by_layer.get(str(len(is_full) - 1), {})
        is_uniform = all(by_layer.get(str(at), {}) == (changes if full else {}) for at, full in enumerate(is_full))
        if not is_uniform or changes.keys() - {"head_dim", "num_key_value_heads"}:
            raise config.unsupported("per_layer_config", "lets only the heads differ, between sliding and full layers")
    return Attention.read(replace(config, values={**config.values, **changes}))


def _first_shared(config: Config, is_full: list[bool]) -> int:
    """Layers from this one on reuse the keys and values of the last earlier layer of their type."""
    first = len(is_full) - config.optional_size("num_kv_shared_layers", len(is_full))
    if first < len(is_full) and is_full[:first][-2:] != [False, True]:
        raise config.unsupported("num_kv_shared_layers", "needs a sliding and a full layer just before the shared ones")
    return first


def _write_rope(config: Config, draft: Draft, head_size: int) -> None:
    """Proportional RoPE rotates only the first pairs of a full head. A huge divisor stills the others."""
    parameters = rope.parameters(config, FULL)
    is_partial = parameters.get("rope_type") == "proportional"
    rope.write(parameters, draft, head_size, ("default", "linear", "proportional"), is_partial)
    rope.write_sliding(config, draft)
    rotated = rope.rotated_size(parameters, head_size) // 2
    draft.put("rope_freqs.weight", views.constant([1.0] * rotated + [1e30] * (head_size // 2 - rotated)))


def _move_attention(layer: Draft, attention: Attention, has_keys: bool, has_values: bool) -> None:
    layer.module("self_attn.q_proj", "attn_q", (attention.width, attention.hidden))
    layer.module("self_attn.q_norm", "attn_q_norm", (attention.head_size,))
    attention.move_output(layer)
    for source, target, shape, is_used in (
        ("self_attn.k_proj", "attn_k", (attention.kv_width, attention.hidden), has_keys),
        ("self_attn.k_norm", "attn_k_norm", (attention.head_size,), has_keys),
        ("self_attn.v_proj", "attn_v", (attention.kv_width, attention.hidden), has_values),
    ):
        if is_used:
            layer.module(source, target, shape)
        else:
            layer.skip(f"{source}.weight")


def _move_per_layer_inputs(config: Config, body: Draft, hidden: int, size: int) -> None:
    tokens, width = config.size("vocab_size_per_layer_input"), size * body.metadata["block_count"]
    if tokens != config.size("vocab_size"):
        raise config.unsupported("vocab_size_per_layer_input", "needs a per-layer embedding for every token")
    body.module("embed_tokens_per_layer", "per_layer_token_embd", (tokens, width))
    body.module("per_layer_model_projection", "per_layer_model_proj", (width, hidden))
    body.module("per_layer_projection_norm", "per_layer_proj_norm", (size,))
    for layer in decoder.layers(body):
        layer.module("per_layer_input_gate", "inp_gate", (size, hidden))
        layer.module("per_layer_projection", "proj", (hidden, size))
        layer.module("post_per_layer_input_norm", "post_norm", (hidden,))


def _move_experts(config: Config, layer: Draft, hidden: int) -> None:
    count = decoder.count_experts(config, layer, "num_experts", "top_k_experts")
    inner = layer.metadata["expert_feed_forward_length"] = config.size("moe_intermediate_size")
    for source, target in _EXPERT_NORMS.items():
        layer.module(source, target, (hidden,))
    layer.module("router.proj", "ffn_gate_inp", (count, hidden))
    layer.move("router.scale", "ffn_gate_inp.scale", (hidden,))
    layer.move("router.per_expert_scale", "ffn_down_exps.scale", (count,))
    decoder.move_experts(layer, count, hidden, inner, keep_fused=True)


_ROPE = {
    SLIDING: {"rope_type": "default", "rope_theta": 1e4},
    FULL: {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6},
}
_DEFAULTS = decoder.class_defaults(
    262144, 2304, 9216, 30, 8, 4, 256, 131072, 1e-6, None,
    tie_word_embeddings=True, sliding_window=512, global_head_dim=512, vocab_size_per_layer_input=262144,
    hidden_size_per_layer_input=256, rope_parameters=_ROPE,
)  # fmt: skip
_UNIFIED = _DEFAULTS | {"max_position_embeddings": 262144, "sliding_window": 1024, "hidden_size_per_layer_input": None}

GEMMA4 = Family("Gemma 4", "gemma4", _DEFAULTS, _build, gemma4_projector.build)
GEMMA4_UNIFIED = Family("Gemma 4", "gemma4", _UNIFIED, _build, gemma4_unified_projector.build)
