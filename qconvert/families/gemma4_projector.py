"""Gemma 4's vision tower, and the audio tower of E2B and E4B."""

from functools import partial

import numpy as np

from qconvert import views
from qconvert.families import decoder, towers
from qconvert.families.config import Config
from qconvert.families.draft import Draft, Shape
from qconvert.tensor import Tensor

VISION_DEFAULTS = {
    "hidden_size": 768, "intermediate_size": 3072, "num_hidden_layers": 16, "num_attention_heads": 12,
    "num_key_value_heads": 12, "head_dim": 64, "rms_norm_eps": 1e-6, "pooling_kernel_size": 3, "patch_size": 16,
    "position_embedding_size": 10240,
}  # fmt: skip
AUDIO_DEFAULTS = {
    "hidden_size": 1024, "num_hidden_layers": 12, "num_attention_heads": 8, "subsampling_conv_channels": [128, 32],
    "use_clipped_linears": True, "output_proj_dims": 1536,
}  # fmt: skip
_FIXED_AUDIO = {
    "hidden_act": "silu", "residual_weight": 0.5, "attention_chunk_size": 12, "attention_context_left": 13,
    "attention_context_right": 0, "attention_logit_cap": 50.0, "conv_kernel_size": 5, "rms_norm_eps": 1e-6,
}  # fmt: skip
_VISION_NORMS = {
    "input_layernorm": "ln1", "post_attention_layernorm": "attn_post_norm", "pre_feedforward_layernorm": "ln2",
    "post_feedforward_layernorm": "ffn_post_norm",
}  # fmt: skip
# The two norms of the convolution really do trade names, and llama.cpp swaps them back.
_AUDIO_NORMS = {
    "norm_pre_attn": "attn_pre_norm", "norm_post_attn": "attn_post_norm", "norm_out": "ln2",
    "lconv1d.pre_layer_norm": "conv_norm", "lconv1d.conv_norm": "norm_conv",
}  # fmt: skip


def build(config: Config, draft: Draft, text_width: int) -> None:
    body = draft.locate(("model.", ""), "embed_vision.embedding_projection.weight")
    _build_vision(config.section("vision_config", VISION_DEFAULTS), body, text_width)
    if config.get("audio_config") is not None:
        _build_audio(config.section("audio_config", AUDIO_DEFAULTS), body, text_width)


def _build_vision(config: Config, body: Draft, text_width: int) -> None:
    config.require("hidden_activation", *decoder.TANH_GELU)
    config.section("rope_parameters", {}).require("rope_theta", 100.0)
    attention = decoder.Attention.read(config)
    hidden, inner, patch = attention.hidden, config.size("intermediate_size"), config.size("patch_size")
    if not attention.width == attention.kv_width == hidden:
        raise config.unsupported("head_dim", "needs query and key heads that each add up to the hidden size")
    layers = config.count("num_hidden_layers")
    towers.describe(body, "vision", text_width, layers, hidden, inner, attention.heads)
    body.metadata.update(
        {
            "vision.projector_type": "gemma4v",
            "vision.image_size": 224,  # required, though images keep their own size
            "vision.patch_size": patch,
            "vision.attention.layer_norm_epsilon": config.number("rms_norm_eps"),
        }
    )
    if (pooling := config.count("pooling_kernel_size")) != 3:
        body.metadata["vision.projector.scale_factor"] = pooling

    def as_kernel(matrix: Tensor) -> Tensor:  # a patch is flattened with the colours last
        shape = (hidden, 3, patch, patch)
        return views.whole(matrix, shape, lambda values: values.reshape(-1, patch, patch, 3).transpose(0, 3, 1, 2))

    body.module("embed_vision.embedding_projection", "mm.input_projection", (text_width, hidden))
    tower = body.under("vision_tower.", "v.")
    tower.module("patch_embedder.input_proj", "patch_embd", (hidden, 3 * patch * patch), as_kernel)
    positions = (2, config.size("position_embedding_size"), hidden)
    tower.move("patch_embedder.position_embedding_table", "position_embd.weight", positions)
    for name in ("std_bias", "std_scale") if config.flag("standardize") else ():
        tower.move(name, name, (hidden,))
    for index in range(layers):
        layer = tower.under(f"encoder.layers.{index}.", f"blk.{index}.")
        linear = partial(_move_linear, layer, config.flag("use_clipped_linears"))
        for source, target in _VISION_NORMS.items():
            layer.module(source, target, (hidden,))
        attention.move_norms(layer)
        for source, target in (("q", "q"), ("k", "k"), ("v", "v"), ("o", "out")):
            linear(f"self_attn.{source}_proj", f"attn_{target}", (hidden, hidden))
        linear("mlp.gate_proj", "ffn_gate", (inner, hidden))
        linear("mlp.up_proj", "ffn_up", (inner, hidden))
        linear("mlp.down_proj", "ffn_down", (hidden, inner))


def _build_audio(config: Config, body: Draft, text_width: int) -> None:
    for key, value in _FIXED_AUDIO.items():
        config.require(key, value)
    hidden, output = config.size("hidden_size"), config.size("output_proj_dims")
    layers, heads = config.count("num_hidden_layers"), config.count("num_attention_heads")
    first, second = map(int, config.numbers("subsampling_conv_channels", 2, minimum=1))
    towers.describe(body, "audio", text_width, layers, hidden, 4 * hidden, heads)
    body.metadata.update(
        {
            "audio.projector_type": "gemma4a",
            "audio.num_mel_bins": first,  # transformers sizes the input projection by the first channel count
            "audio.attention.layer_norm_epsilon": _FIXED_AUDIO["rms_norm_eps"],
        }
    )
    body.module("embed_audio.embedding_projection", "mm.a.input_projection", (text_width, output))
    tower = body.under("audio_tower.", "a.")
    tower.module("output_proj", "pre_encode.out", (output, hidden), bias=True)
    front = tower.under("subsample_conv_projection.")
    front.module("input_proj_linear", "input_projection", (hidden, first // 4 * second))
    for index, (inputs, outputs) in enumerate(((1, first), (first, second))):
        front.module(f"layer{index}.conv", f"conv1d.{index}", (outputs, inputs, 3, 3))
        front.module(f"layer{index}.norm", f"conv1d.{index}.norm", (outputs,))
    for index in range(layers):
        _move_audio_layer(config, tower.under(f"layers.{index}.", f"blk.{index}."), hidden, hidden // heads)


def _move_audio_layer(config: Config, layer: Draft, hidden: int, head_size: int) -> None:
    linear = partial(_move_linear, layer, config.flag("use_clipped_linears"))
    for source, target in _AUDIO_NORMS.items():
        layer.module(source, target, (hidden,))
    for block, suffix in (("feed_forward1", ""), ("feed_forward2", "_1")):
        layer.module(f"{block}.pre_layer_norm", f"ffn_norm{suffix}", (hidden,))
        layer.module(f"{block}.post_layer_norm", f"ffn_post_norm{suffix}", (hidden,))
        linear(f"{block}.ffw_layer_1", f"ffn_up{suffix}", (4 * hidden, hidden))
        linear(f"{block}.ffw_layer_2", f"ffn_down{suffix}", (hidden, 4 * hidden))
    for source, target in (("q_proj", "q"), ("k_proj", "k"), ("v_proj", "v"), ("post", "out")):
        linear(f"self_attn.{source}", f"attn_{target}", (hidden, hidden))
    layer.module("self_attn.relative_k_proj", "attn_k_rel", (hidden, hidden))
    softplus = partial(views.mapped, function=lambda values: np.logaddexp(values, 0))
    layer.move("self_attn.per_dim_scale", "per_dim_scale.weight", (head_size,), softplus)
    linear("lconv1d.linear_start", "conv_pw1", (2 * hidden, hidden))
    linear("lconv1d.linear_end", "conv_pw2", (hidden, hidden))
    layer.module("lconv1d.depthwise_conv1d", "conv_dw", (hidden, 1, 5), partial(views.reshape, shape=(hidden, -1)))


def _move_linear(layer: Draft, is_clipped: bool, source: str, target: str, shape: Shape) -> None:
    """A linear layer in a wrapper that may clamp its input and output. No limit is stored as infinity."""
    layer.module(f"{source}.linear", target, shape)
    for limit in ("input_min", "input_max", "output_min", "output_max") if is_clipped else ():
        layer.move(f"{source}.{limit}", f"{target}.{limit}", (), _finite_vector)


def _finite_vector(scalar: Tensor) -> Tensor:
    largest = np.finfo(np.float32).max  # what llama.cpp takes for no limit
    return views.mapped(views.reshape(scalar, (1,)), lambda values: np.clip(values, -largest, largest))
