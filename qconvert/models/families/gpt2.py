"""GPT-2, whose `Conv1D` layers store their matrices as [in, out]."""

from qconvert.core import views
from qconvert.models import decoder, gguf_map
from qconvert.models.family import Architecture, Family, Trait
from qconvert.models.gguf_map import GgufModel
from qconvert.models.schema import Schema
from qconvert.models.settings import Settings, count, flag, number, optional_size, size


class Gpt2Settings(Settings):
    vocab_size = size(50257)
    hidden_size = size(768, alias="n_embd")
    max_position_embeddings = size(1024, alias="n_positions")
    num_hidden_layers = count(12, alias="n_layer")
    num_attention_heads = count(12, alias="n_head")
    n_inner = optional_size()
    layer_norm_epsilon = number(1e-5)
    add_cross_attention = flag()

    @property
    def intermediate_size(self) -> int:
        return self.n_inner or 4 * self.hidden_size


def _schema(settings: Gpt2Settings, schema: Schema) -> None:
    hidden = settings.hidden_size
    body = schema.locate(("transformer.", ""), "wpe.weight", "wte.weight")
    decoder.embedding_and_head(schema, body.name_prefix + "wte.weight", settings.vocab_size, hidden)
    body.module("wpe", settings.max_position_embeddings, hidden)
    body.module("ln_f", hidden, bias=True)
    for layer in body.layers(settings.num_hidden_layers, "h"):
        layer.module("ln_1", hidden, bias=True)
        layer.module("ln_2", hidden, bias=True)
        _conv1d(layer, "attn.c_attn", hidden, 3 * hidden)
        _conv1d(layer, "attn.c_proj", hidden, hidden)
        _conv1d(layer, "mlp.c_fc", hidden, settings.intermediate_size)
        _conv1d(layer, "mlp.c_proj", settings.intermediate_size, hidden)
        if settings.add_cross_attention:
            layer.module("ln_cross_attn", hidden, bias=True)
            _conv1d(layer, "crossattention.q_attn", hidden, hidden)
            _conv1d(layer, "crossattention.c_attn", hidden, 2 * hidden)
            _conv1d(layer, "crossattention.c_proj", hidden, hidden)
        layer.ignore("attn.bias", "attn.masked_bias")  # causal masks, which older versions saved


def _conv1d(layer: Schema, name: str, inputs: int, outputs: int) -> None:
    layer.put(f"{name}.weight", views.transpose(layer.expect(f"{name}.weight", (inputs, outputs))))
    layer.parameter(f"{name}.bias", outputs)


_GGUF_NAMES = {
    "wpe": "position_embd",
    "ln_f": "output_norm",
    "h": "blk",
    "ln_1": "attn_norm",
    "ln_2": "ffn_norm",
    "attn.c_attn": "attn_qkv",
    "attn.c_proj": "attn_output",
    "mlp.c_fc": "ffn_up",
    "mlp.c_proj": "ffn_down",
}


def _to_gguf(settings: Gpt2Settings, model: GgufModel) -> None:
    gguf_map.require(settings, "activation_function", *gguf_map.TANH_GELU)
    gguf_map.require(settings, "scale_attn_weights", True)
    gguf_map.require(settings, "scale_attn_by_inverse_layer_idx", False)
    gguf_map.require(settings, "add_cross_attention", False)
    if settings.hidden_size % settings.num_attention_heads:
        raise settings.invalid("n_head", f"a divisor of the hidden size, {settings.hidden_size}")
    model.set("block_count", settings.num_hidden_layers)
    model.set("context_length", settings.max_position_embeddings)
    model.set("embedding_length", settings.hidden_size)
    model.set("feed_forward_length", settings.intermediate_size)
    model.set("attention.head_count", settings.num_attention_heads)
    model.set("attention.layer_norm_epsilon", settings.layer_norm_epsilon)


FAMILIES = [
    Family(
        name="GPT-2",
        model_type="gpt2",
        causal_lm="GPT2LMHeadModel",
        traits=(Trait.TIES_HEAD, Trait.HAS_CONV1D),
        settings=Gpt2Settings,
        schema=_schema,
        architecture=Architecture(name="gpt2", keys=("attention.layer_norm_epsilon",), has_gate=False, fused_qkv=True),
        gguf_names=_GGUF_NAMES,
        to_gguf=_to_gguf,
    )
]
