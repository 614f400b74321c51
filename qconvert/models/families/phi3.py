"""Phi-3, Phi-3.5 and Phi-4, whose fused projections stay fused."""

from qconvert.models import decoder, gguf_map, gguf_rope
from qconvert.models.decoder import DecoderSettings
from qconvert.models.family import Architecture, Family, Quirk, Trait
from qconvert.models.gguf_map import GgufModel
from qconvert.models.rope import Rope
from qconvert.models.schema import Schema
from qconvert.models.settings import number, optional_size, size


class Phi3Settings(DecoderSettings):
    vocab_size = size(32064)
    hidden_size = size(3072)
    intermediate_size = size(8192)
    max_position_embeddings = size(4096)
    original_max_position_embeddings = size(4096)
    rms_norm_eps = number(1e-5)
    sliding_window = optional_size()

    def rope(self, layer_type: str | None = None) -> Rope:
        rope = super().rope(layer_type)
        has_earlier_name = rope.rope_type == "yarn"
        return rope.view(Rope, {"rope_type": "longrope"}) if has_earlier_name else rope


def _schema(settings: Phi3Settings, schema: Schema) -> None:
    attention = settings.attention
    for layer in decoder.layers(settings, schema):
        layer.module("self_attn.qkv_proj", attention.width + 2 * attention.kv_width, attention.hidden)
        layer.module("self_attn.o_proj", attention.hidden, attention.width)
        layer.module("mlp.gate_up_proj", 2 * settings.intermediate_size, attention.hidden)
        layer.module("mlp.down_proj", attention.hidden, settings.intermediate_size)


def _to_gguf(settings: Phi3Settings, model: GgufModel) -> None:
    gguf_map.require(settings, "hidden_act", *gguf_map.SILU)
    gguf_map.require_square_attention(settings)
    gguf_map.write_decoder(settings, model)
    rope = settings.rope()
    rotated = rope.rotated_size(settings.attention.head_size)
    model.set("rope.dimension_count", rotated)
    gguf_rope.write_rope(rope, model, rotated, ("default", "longrope"), partial=True)
    model.set("rope.scaling.original_context_length", settings.original_max_position_embeddings)
    model.set("attention.sliding_window", settings.sliding_window)


FAMILIES = [
    Family(
        name="Phi-3",
        model_type="phi3",
        causal_lm="Phi3ForCausalLM",
        traits=(Trait.HAS_OLDER_READERS, Trait.SAME_IN_MLX),
        settings=Phi3Settings,
        schema=_schema,
        architecture=Architecture(name="phi3", has_gate=False, fused_gate=True, quirks=(Quirk.IGNORES_WINDOW,)),
        gguf_names={"self_attn.qkv_proj": "attn_qkv", "mlp.gate_up_proj": "ffn_up"},
        to_gguf=_to_gguf,
    )
]
