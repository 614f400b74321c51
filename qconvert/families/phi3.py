"""Phi-3, Phi-3.5 and Phi-4, whose fused projections stay fused."""

from dataclasses import replace

from qconvert.families import decoder, rope
from qconvert.families.config import Config
from qconvert.families.draft import Draft, Family


def _build(config: Config, draft: Draft) -> None:
    config.require("hidden_act", *decoder.SILU)
    body, attention = decoder.begin(config, draft)
    hidden, inner = attention.hidden, config.size("intermediate_size")
    if attention.width != hidden:
        raise config.unsupported("head_dim", "needs heads that add up to the hidden size")
    parameters = rope.parameters(config)
    if parameters.get("rope_type") in ("su", "yarn"):  # earlier names, in this family alone
        parameters = replace(parameters, values={**parameters.values, "rope_type": "longrope"})
    size = draft.metadata["rope.dimension_count"] = rope.rotated_size(parameters, attention.head_size)
    rope.write(parameters, draft, size, ("default", "longrope"), partial=True)
    draft.metadata["rope.scaling.original_context_length"] = config.size("original_max_position_embeddings")
    draft.metadata["attention.sliding_window"] = config.optional_size("sliding_window")
    for layer in decoder.layers(body):
        decoder.move_norms(layer, hidden)
        layer.module("self_attn.qkv_proj", "attn_qkv", (attention.width + 2 * attention.kv_width, hidden))
        attention.move_output(layer)
        layer.module("mlp.gate_up_proj", "ffn_up", (2 * inner, hidden))
        layer.module("mlp.down_proj", "ffn_down", (hidden, inner))


_DEFAULTS = decoder.class_defaults(
    32064, 3072, 8192, 32, 32, None, None, 4096, 1e-5, 1e4, original_max_position_embeddings=4096
)

PHI3 = Family("Phi-3", "phi3", _DEFAULTS, _build)
