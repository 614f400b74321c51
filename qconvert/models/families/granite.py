"""Granite 3: Llama with four multipliers."""

from qconvert.models.families import llama
from qconvert.models.family import Architecture, Family, Trait
from qconvert.models.gguf_map import GgufModel
from qconvert.models.settings import number


class GraniteSettings(llama.LlamaSettings):
    embedding_multiplier = number(1.0)
    attention_multiplier = number(1.0)
    residual_multiplier = number(1.0)
    logits_scaling = number(1.0)


def _to_gguf(settings: GraniteSettings, model: GgufModel) -> None:
    llama.to_gguf(settings, model)
    model.set("embedding_scale", settings.embedding_multiplier)
    model.set("attention.scale", settings.attention_multiplier)
    model.set("residual_scale", settings.residual_multiplier)
    model.set("logit_scale", settings.logits_scaling)


FAMILIES = [
    Family(
        name="Granite",
        model_type="granite",
        causal_lm="GraniteForCausalLM",
        traits=(Trait.SAME_IN_MLX,),
        settings=GraniteSettings,
        schema=llama.schema,
        architecture=Architecture(name="granite", keys=("attention.layer_norm_rms_epsilon", "logit_scale")),
        to_gguf=_to_gguf,
    )
]
