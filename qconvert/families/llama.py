"""Llama and the Mistral families, which llama.cpp runs as `llama` or `mistral3`."""

from dataclasses import replace
from functools import partial

import numpy as np

from qconvert import views
from qconvert.families import decoder, rope
from qconvert.families.config import Config
from qconvert.families.draft import Change, Draft, Family


def _build(config: Config, draft: Draft) -> None:
    config.require("hidden_act", *decoder.SILU)
    body, attention = decoder.begin(config, draft)
    hidden, inner = attention.hidden, config.size("intermediate_size")
    draft.metadata.update({"vocab_size": config.size("vocab_size"), "rope.dimension_count": attention.head_size})
    parameters = rope.parameters(config)
    rope.write(parameters, draft, attention.head_size, rope.PLAIN + rope.TABLES)
    if parameters.get("rope_type") == "longrope":  # or these architectures would not load its tables
        draft.metadata["rope.scaling.type"] = "longrope"
    # Llama's class has the biases, and Mistral's have the window.
    is_mistral = "sliding_window" in config.defaults
    if is_mistral:
        decoder.state_window(draft, config.optional_size("sliding_window"))
    bias, mlp_bias = (not is_mistral and config.flag(key) for key in ("attention_bias", "mlp_bias"))
    experts = "num_local_experts" in config.defaults and decoder.count_experts(config, draft, "num_local_experts")
    query, key = (_pair_halves(heads, attention.head_size) for heads in (attention.heads, attention.kv_heads))
    for layer in decoder.layers(body):
        decoder.move_norms(layer, hidden)
        attention.move(layer, bias, query, key)
        attention.move_output(layer, bias)
        if experts:
            block = layer.locate(("block_sparse_moe.", "mlp."), "gate.weight")
            block.module("gate", "ffn_gate_inp", (experts, hidden))
            decoder.move_experts(block, experts, hidden, inner)
        else:
            decoder.move_mlp(layer.under("mlp."), hidden, inner, bias=mlp_bias)


def _build_ministral3(config: Config, draft: Draft) -> None:
    """Its queries grow with the position, in steps of the original context length."""
    if not config.values.get("rope_parameters") and not config.values.get("rope_scaling"):
        config = replace(config, values={**config.values, "rope_parameters": config.defaults["rope_parameters"]})
        config.assumed[f"{config.path}rope_parameters"] = config.defaults["rope_parameters"]
    parameters = rope.parameters(config)
    draft.metadata["rope.scaling.original_context_length"] = parameters.size("original_max_position_embeddings")
    draft.metadata["rope.scaling.yarn_log_multiplier"] = parameters.optional_number("mscale_all_dim")
    draft.metadata["attention.temperature_scale"] = parameters.optional_number("llama_4_scaling_beta")
    _build(config, draft)


def _pair_halves(heads: int, size: int) -> Change:
    """transformers rotates value i of a head with value i + size/2; these architectures rotate neighbours."""
    order = np.arange(heads * size).reshape(heads, 2, size // 2).swapaxes(1, 2).ravel()
    return partial(views.take_rows, order=order)


_MINISTRAL3_ROPE = {
    "type": "yarn", "rope_theta": 1e6, "factor": 16.0, "original_max_position_embeddings": 16384, "beta_fast": 32.0,
    "beta_slow": 1.0, "mscale_all_dim": 1.0, "mscale": 1.0, "llama_4_scaling_beta": 0.1,
}  # fmt: skip
_LLAMA = decoder.class_defaults(32000, 4096, 11008, 32, 32, None, None, 2048, 1e-6, 1e4)
_MISTRAL = decoder.class_defaults(32000, 4096, 14336, 32, 32, 8, None, 131072, 1e-6, 1e4, sliding_window=4096)
_MIXTRAL = decoder.class_defaults(
    32000, 4096, 14336, 32, 32, 8, None, 131072, 1e-5, 1e6,
    sliding_window=None, num_local_experts=8, num_experts_per_tok=2,
)  # fmt: skip
_MINISTRAL3 = decoder.class_defaults(
    131072, 4096, 14336, 34, 32, 8, 128, 262144, 1e-5, 1e4, sliding_window=None, rope_parameters=_MINISTRAL3_ROPE
)

LLAMA = Family("Llama", "llama", _LLAMA, _build)
MISTRAL = Family("Mistral", "llama", _MISTRAL, _build)
MIXTRAL = Family("Mixtral", "llama", _MIXTRAL, _build)
MINISTRAL3 = Family("Mistral 3", "mistral3", _MINISTRAL3, _build_ministral3)
# The multimodal wrapper holds either language model, and ties the head unless it says otherwise.
MISTRAL3 = {
    text_type: Family("Mistral 3", "mistral3", {**inner.defaults, "tie_word_embeddings": True}, inner.build)
    for text_type, inner in (("mistral", MISTRAL), ("ministral3", MINISTRAL3))
}
