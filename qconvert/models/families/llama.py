"""Llama 1 to 3, and the many models that are saved as one."""

from qconvert.models import decoder, gguf_map, gguf_rope
from qconvert.models.decoder import DecoderSettings
from qconvert.models.family import Architecture, Family, Quirk, Trait
from qconvert.models.gguf_map import GgufModel
from qconvert.models.schema import Schema
from qconvert.models.settings import flag


class LlamaSettings(DecoderSettings):
    mlp_bias = flag()


def schema(settings: LlamaSettings, schema: Schema) -> None:
    for layer in decoder.layers(settings, schema):
        decoder.attention(layer, settings.attention, bias=settings.attention_bias)
        decoder.mlp(layer.under("mlp"), settings.hidden_size, settings.intermediate_size, bias=settings.mlp_bias)


def to_gguf(settings: DecoderSettings, model: GgufModel) -> None:
    gguf_map.require(settings, "hidden_act", *gguf_map.SILU)
    gguf_map.write_decoder(settings, model)
    attention = settings.attention
    model.set("vocab_size", settings.vocab_size)
    model.set("rope.dimension_count", attention.head_size)
    rope = settings.rope()
    gguf_rope.write_rope(rope, model, attention.head_size, gguf_rope.PLAIN + gguf_rope.TABLES)
    if rope.rope_type == "longrope":  # or these architectures would not load its tables
        model.set("rope.scaling.type", "longrope")
    model.change("attn_q", gguf_map.pair_halves(attention.heads, attention.head_size))
    model.change("attn_k", gguf_map.pair_halves(attention.kv_heads, attention.head_size))


LLAMA = Family(
    name="Llama",
    model_type="llama",
    causal_lm="LlamaForCausalLM",
    traits=(Trait.HAS_OLDER_READERS, Trait.SAME_IN_MLX),
    settings=LlamaSettings,
    schema=schema,
    architecture=Architecture(
        name="llama",
        may_attend_both_ways=True,
        is_70b=lambda layers, heads, kv_heads: layers == 80 and heads != kv_heads,
        quirks=(Quirk.IGNORES_WINDOW, Quirk.OLLAMA_LOADS_ONE_ROPE_TABLE, Quirk.OLLAMA_CONVERTS_ADAPTERS),
    ),
    to_gguf=to_gguf,
)
FAMILIES = [LLAMA]
