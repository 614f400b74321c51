"""Qwen2 (and 2.5), Qwen3 and Qwen3-MoE."""

from qconvert.families import decoder, rope
from qconvert.families.config import Config
from qconvert.families.decoder import Attention
from qconvert.families.draft import Draft, Family


def _build_qwen2(config: Config, draft: Draft) -> None:
    body, attention = _begin(config, draft)
    if attention.width != attention.hidden:
        raise config.unsupported("head_dim", "needs heads that add up to the hidden size")
    for layer in decoder.layers(body):
        decoder.move_norms(layer, attention.hidden)
        attention.move(layer, bias=True)
        attention.move_output(layer)
        decoder.move_mlp(layer.under("mlp."), attention.hidden, config.size("intermediate_size"))


def _build_qwen3(config: Config, draft: Draft) -> None:
    config.require("attention_bias", False)
    body, attention = _begin(config, draft)
    for layer in decoder.layers(body):
        decoder.move_norms(layer, attention.hidden)
        attention.move(layer)
        attention.move_norms(layer)
        attention.move_output(layer)
        move_feed_forward(config, layer.under("mlp."), attention.hidden)


def _build_qwen3_moe(config: Config, draft: Draft) -> None:
    if not config.flag("norm_topk_prob"):
        raise config.unsupported("norm_topk_prob", "always normalizes the chosen experts' weights")
    config.require("decoder_sparse_step", 1)
    config.require("mlp_only_layers", [], None)
    _build_qwen3(config, draft)


def move_feed_forward(config: Config, mlp: Draft, hidden: int) -> None:
    if "num_experts" not in config.defaults:
        decoder.move_mlp(mlp, hidden, config.size("intermediate_size"))
        return
    count = decoder.count_experts(config, mlp, "num_experts")
    inner = mlp.metadata["expert_feed_forward_length"] = config.size("moe_intermediate_size")
    mlp.module("gate", "ffn_gate_inp", (count, hidden))
    decoder.move_experts(mlp, count, hidden, inner)


def _begin(config: Config, draft: Draft) -> tuple[Draft, Attention]:
    config.require("hidden_act", *decoder.SILU)
    body, attention = decoder.begin(config, draft)
    rope.write(rope.parameters(config), draft, attention.head_size)
    if config.flag("use_sliding_window") and _has_sliding_layers(config):
        decoder.state_window(draft, config.optional_size("sliding_window"))
    return body, attention


def _has_sliding_layers(config: Config) -> bool:
    if "max_window_layers" not in config.defaults:
        return True
    if config.get("layer_types") is None:
        return config.optional_size("max_window_layers") < config.count("num_hidden_layers")
    return not all(decoder.full_layers(config, decoder.SLIDING, 1))


_WINDOW = {"sliding_window": 4096, "max_window_layers": 28}
_QWEN2 = decoder.class_defaults(151936, 4096, 22016, 32, 32, 32, None, 32768, 1e-6, 1e4, **_WINDOW)
_QWEN3_MOE = decoder.class_defaults(
    151936, 2048, 6144, 24, 32, 4, None, 32768, 1e-6, 1e4,
    sliding_window=4096, num_experts=128, num_experts_per_tok=8, moe_intermediate_size=768,
)  # fmt: skip

QWEN2 = Family("Qwen2", "qwen2", _QWEN2, _build_qwen2)
QWEN3 = Family("Qwen3", "qwen3", _QWEN2 | {"head_dim": 128}, _build_qwen3)
QWEN3_MOE = Family("Qwen3-MoE", "qwen3moe", _QWEN3_MOE, _build_qwen3_moe)
