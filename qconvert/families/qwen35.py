"""Qwen3.5, dense and with experts: gated delta-rule layers, with a full-attention layer at intervals."""

from dataclasses import replace
from functools import partial

import numpy as np

from qconvert import views
from qconvert.families import decoder, qwen, qwen35_projector, rope
from qconvert.families.config import MAX_HEAD_SIZE, Config
from qconvert.families.decoder import plus_one
from qconvert.families.draft import Draft, Family
from qconvert.tensor import Tensor


def _build(config: Config, draft: Draft) -> None:
    config.require("hidden_act", *decoder.SILU)
    config.require("attention_bias", False)
    body, attention = decoder.begin(config, draft, plus_one)
    hidden = attention.hidden
    is_full = decoder.full_layers(config, "linear_attention", config.optional_size("full_attention_interval") or 4)
    draft.metadata["full_attention_interval"] = decoder.period_of(config, is_full, 4)
    draft.metadata["attention.recurrent_layers"] = [not layer for layer in is_full]
    _write_rope(config, draft, attention.head_size)
    linear = _LinearAttention(config, draft)
    for layer, full in zip(decoder.layers(body), is_full, strict=True):
        layer.module("input_layernorm", "attn_norm", (hidden,), plus_one)
        layer.module("post_attention_layernorm", "post_attention_norm", (hidden,), plus_one)
        if full:
            replace(attention, heads=2 * attention.heads).move(layer)  # each query head is followed by its gate
            attention.move_norms(layer, plus_one)
            attention.move_output(layer)
        else:
            linear.move(layer.under("linear_attn."), hidden)
        qwen.move_feed_forward(config, layer.under("mlp."), hidden)
        if "shared_expert_intermediate_size" in config.defaults:
            inner = config.size("shared_expert_intermediate_size")
            draft.metadata["expert_shared_feed_forward_length"] = inner
            decoder.move_mlp(layer.under("mlp.shared_expert."), hidden, inner, "_shexp")
            layer.module("mlp.shared_expert_gate", "ffn_gate_inp_shexp", (1, hidden))


def _write_rope(config: Config, draft: Draft, head_size: int) -> None:
    parameters = replace(rope.parameters(config), defaults={"mrope_section": [11, 11, 10]})
    size = draft.metadata["rope.dimension_count"] = rope.rotated_size(parameters, head_size)
    rope.write(parameters, draft, size, partial=True)
    # How many pairs follow an image's time, height and width. llama.cpp has a fourth axis.
    draft.metadata["rope.dimension_sections"] = [*map(int, parameters.numbers("mrope_section", 3, minimum=0)), 0]


class _LinearAttention:
    """transformers groups the value heads by key head; llama.cpp cycles through the key heads."""

    def __init__(self, config: Config, draft: Draft) -> None:
        key_heads, self._heads = config.count("linear_num_key_heads"), config.count("linear_num_value_heads")
        self._size = config.size("linear_key_head_dim", MAX_HEAD_SIZE)
        self._kernel = config.count("linear_conv_kernel_dim")
        if config.size("linear_value_head_dim") != self._size:
            raise config.unsupported("linear_value_head_dim", "needs key and value heads of one size")
        if self._heads % key_heads:
            raise config.invalid("linear_num_value_heads", f"a multiple of the {key_heads} key heads")
        self._head_order = np.arange(self._heads).reshape(key_heads, -1).T.ravel()
        self._value_order = (self._head_order[:, None] * self._size + np.arange(self._size)).ravel()
        queries_and_keys = 2 * key_heads * self._size
        self._qkv_order = np.concatenate([np.arange(queries_and_keys), queries_and_keys + self._value_order])
        draft.metadata.update(
            {
                "ssm.conv_kernel": self._kernel,
                "ssm.state_size": self._size,
                "ssm.group_count": key_heads,
                "ssm.time_step_rank": self._heads,
                "ssm.inner_size": self._heads * self._size,
            }
        )

    def move(self, block: Draft, hidden: int) -> None:
        orders = (self._head_order, self._value_order, self._qkv_order)
        by_head, by_value, by_qkv = (partial(views.take_rows, order=order) for order in orders)
        heads, values, qkv = map(len, orders)

        def decay(logarithm: Tensor) -> Tensor:
            return views.mapped(by_head(logarithm), lambda rates: -np.exp(rates))

        block.module("in_proj_qkv", "attn_qkv", (qkv, hidden), by_qkv)
        block.module("in_proj_z", "attn_gate", (values, hidden), by_value)
        block.module("in_proj_a", "ssm_alpha", (heads, hidden), by_head)
        block.module("in_proj_b", "ssm_beta", (heads, hidden), by_head)
        block.module("conv1d", "ssm_conv1d", (qkv, 1, self._kernel), lambda w: by_qkv(views.reshape(w, (qkv, -1))))
        block.move("A_log", "ssm_a", (heads,), decay)
        block.move("dt_bias", "ssm_dt.bias", (heads,), by_head)
        block.module("norm", "ssm_norm", (self._size,))  # the one norm without `1 +`
        block.module("out_proj", "ssm_out", (hidden, values), partial(views.take_columns, order=self._value_order))


_LINEAR = {
    "partial_rotary_factor": 0.25, "linear_conv_kernel_dim": 4, "linear_key_head_dim": 128,
    "linear_value_head_dim": 128, "linear_num_key_heads": 16, "linear_num_value_heads": 32,
}  # fmt: skip
_DENSE = decoder.class_defaults(248320, 4096, 12288, 32, 16, 4, 256, 32768, 1e-6, 1e4, **_LINEAR)
_MOE = decoder.class_defaults(
    248320, 2048, None, 40, 16, 2, 256, 32768, 1e-6, 1e4,
    num_experts=256, num_experts_per_tok=8, moe_intermediate_size=512, shared_expert_intermediate_size=512, **_LINEAR,
)  # fmt: skip

QWEN35 = Family("Qwen3.5", "qwen35", _DENSE, _build, qwen35_projector.build)
QWEN35_MOE = Family("Qwen3.5-MoE", "qwen35moe", _MOE, _build, qwen35_projector.build)
