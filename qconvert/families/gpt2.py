"""GPT-2, whose `Conv1D` layers store their matrices as [in, out]."""

from qconvert import views
from qconvert.families import decoder
from qconvert.families.config import Config
from qconvert.families.draft import Draft, Family

# transformers reads either key, and prefers the usual one.
_USUAL_KEYS = {
    "n_embd": "hidden_size", "n_positions": "max_position_embeddings", "n_head": "num_attention_heads",
    "n_layer": "num_hidden_layers",
}  # fmt: skip


def _build(config: Config, draft: Draft) -> None:
    config.require("activation_function", *decoder.TANH_GELU)
    config.require("scale_attn_weights", True)
    config.require("scale_attn_by_inverse_layer_idx", False)
    config.require("add_cross_attention", False)
    keys = {key: usual if usual in config.values else key for key, usual in _USUAL_KEYS.items()}
    hidden, positions = config.size(keys["n_embd"]), config.size(keys["n_positions"])
    heads, layers = config.count(keys["n_head"]), config.count(keys["n_layer"])
    if hidden % heads:
        raise config.invalid(keys["n_head"], f"a divisor of the hidden size, {hidden}")
    inner = config.optional_size("n_inner") or 4 * hidden
    draft.metadata.update(
        {
            "block_count": layers,
            "context_length": positions,
            "embedding_length": hidden,
            "feed_forward_length": inner,
            "attention.head_count": heads,
            "attention.layer_norm_epsilon": config.number("layer_norm_epsilon"),
        }
    )
    body = draft.locate(("transformer.", ""), "wpe.weight", "wte.weight")
    decoder.move_embedding(config, draft, body.source_prefix + "wte.weight", hidden)
    body.module("wpe", "position_embd", (positions, hidden))
    body.module("ln_f", "output_norm", (hidden,), bias=True)
    for index in range(layers):
        layer = body.under(f"h.{index}.", f"blk.{index}.")
        layer.module("ln_1", "attn_norm", (hidden,), bias=True)
        layer.module("ln_2", "ffn_norm", (hidden,), bias=True)
        for source, target, shape in (
            ("attn.c_attn", "attn_qkv", (hidden, 3 * hidden)),
            ("attn.c_proj", "attn_output", (hidden, hidden)),
            ("mlp.c_fc", "ffn_up", (hidden, inner)),
            ("mlp.c_proj", "ffn_down", (inner, hidden)),
        ):
            layer.module(source, target, shape, views.transpose)
            layer.move(f"{source}.bias", f"{target}.bias", shape[1:])
        layer.skip("attn.bias", "attn.masked_bias")  # causal masks, which older versions saved


_DEFAULTS = {
    "vocab_size": 50257, "n_positions": 1024, "n_embd": 768, "n_layer": 12, "n_head": 12, "layer_norm_epsilon": 1e-5,
    "tie_word_embeddings": True,
}  # fmt: skip

GPT2 = Family("GPT-2", "gpt2", _DEFAULTS, _build)
