"""Mistral, Ministral, Mixtral and Mistral 3: Llama with a sliding window and no biases."""

from collections.abc import Callable
from dataclasses import replace

from qconvert.models import decoder, gguf_map
from qconvert.models.decoder import DecoderSettings, ExpertSettings
from qconvert.models.families import llama
from qconvert.models.family import Architecture, Family, Quirk, Trait
from qconvert.models.gguf_map import GgufModel
from qconvert.models.rope import Rope
from qconvert.models.schema import Schema
from qconvert.models.settings import count, number, optional_number, optional_size, size, unchecked


class MistralSettings(DecoderSettings):
    intermediate_size = size(14336)
    num_key_value_heads = optional_size(8)
    max_position_embeddings = size(131072)
    sliding_window = optional_size(4096)


class MixtralSettings(MistralSettings, ExpertSettings):
    rms_norm_eps = number(1e-5)
    rope_theta = number(1e6)
    sliding_window = optional_size()
    num_experts = count(8, alias="num_local_experts")
    num_experts_per_tok = count(2)


class Ministral3Settings(MistralSettings):
    vocab_size = size(131072)
    num_hidden_layers = count(34)
    head_dim = optional_size(128)
    max_position_embeddings = size(262144)
    rms_norm_eps = number(1e-5)
    sliding_window = optional_size()
    rope_parameters = unchecked({
        "type": "yarn", "rope_theta": 1e6, "factor": 16.0, "original_max_position_embeddings": 16384,
        "beta_fast": 32.0, "beta_slow": 1.0, "mscale_all_dim": 1.0, "mscale": 1.0, "llama_4_scaling_beta": 0.1,
    })  # fmt: skip


class _Ministral3Rope(Rope):
    llama_4_scaling_beta = optional_number()  # queries grow with the position, in steps of the original length


def _schema(settings: MistralSettings, schema: Schema) -> None:
    for layer in decoder.layers(settings, schema):
        decoder.attention(layer, settings.attention)
        decoder.mlp(layer.under("mlp"), settings.hidden_size, settings.intermediate_size)


def _mixtral_schema(settings: MixtralSettings, schema: Schema) -> None:
    for layer in decoder.layers(settings, schema):
        decoder.attention(layer, settings.attention)
        decoder.routed_experts(layer, settings.num_experts, settings.hidden_size, settings.intermediate_size)


def _to_gguf(settings: MistralSettings, model: GgufModel) -> None:
    llama.to_gguf(settings, model)
    gguf_map.write_ignored_window(model, settings.sliding_window)


def _mixtral_to_gguf(settings: MixtralSettings, model: GgufModel) -> None:
    _to_gguf(settings, model)
    gguf_map.write_experts(settings, model)
    gguf_map.split_fused_experts(model)


def _ministral3_to_gguf(settings: Ministral3Settings, model: GgufModel) -> None:
    rope = settings.rope().view(_Ministral3Rope)
    model.set("rope.scaling.original_context_length", rope.original_max_position_embeddings)
    model.set("rope.scaling.yarn_log_multiplier", rope.mscale_all_dim)
    model.set("attention.temperature_scale", rope.llama_4_scaling_beta)
    _to_gguf(settings, model)


def _ollama_keys(stated: Callable[[str], float | None]) -> dict[str, float | None]:
    """Without these, Ollama 0.24 runs Ministral 3 with its attention scaled wrongly. Later releases take either."""
    if not stated("rope.scaling.original_context_length"):
        return {}
    multiplier = stated("rope.scaling.yarn_log_multiplier")
    return {
        "rope.scaling.mscale_all_dim": multiplier,
        "rope.scaling.beta_fast": stated("rope.scaling.yarn_beta_fast"),
        "rope.scaling.beta_slow": stated("rope.scaling.yarn_beta_slow"),
        "rope.scaling_beta": stated("attention.temperature_scale"),
        "rope.scaling.mscale": 1.0 if multiplier else None,  # as llama.cpp assumes
    }


_MISTRAL3 = Architecture(
    name="mistral3",
    may_attend_both_ways=True,
    quirks=(Quirk.IGNORES_WINDOW, Quirk.OLLAMA_OWN_ENGINE),
    ollama_keys=_ollama_keys,
)

MISTRAL = Family(
    name="Mistral",
    model_type="mistral",
    causal_lm="MistralForCausalLM",
    traits=(Trait.HAS_OLDER_READERS, Trait.SAME_IN_MLX),
    settings=MistralSettings,
    schema=_schema,
    architecture=llama.LLAMA.architecture,
    to_gguf=_to_gguf,
)
MIXTRAL = Family(
    name="Mixtral",
    model_type="mixtral",
    causal_lm="MixtralForCausalLM",
    traits=(Trait.HAS_OLDER_READERS, Trait.HAD_LINEAR_EXPERTS),
    settings=MixtralSettings,
    schema=_mixtral_schema,
    architecture=llama.LLAMA.architecture,
    to_gguf=_mixtral_to_gguf,
)
MINISTRAL3 = Family(
    name="Mistral 3",
    model_type="ministral3",
    causal_lm="Ministral3ForCausalLM",
    settings=Ministral3Settings,
    schema=_schema,
    architecture=_MISTRAL3,
    to_gguf=_ministral3_to_gguf,
)
FAMILIES = [
    MISTRAL,
    replace(MISTRAL, model_type="ministral", causal_lm="MinistralForCausalLM", traits=()),
    MIXTRAL,
    MINISTRAL3,
    # The multimodal wrapper holds either language model.
    replace(MISTRAL, name="Mistral 3", wrappers=("mistral3",), traits=(Trait.TIES_HEAD,), architecture=_MISTRAL3),
    replace(MINISTRAL3, wrappers=("mistral3",), traits=(Trait.TIES_HEAD,)),
]
