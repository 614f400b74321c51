"""Qwen2 (and 2.5), Qwen3 and Qwen3-MoE."""

from qconvert.models import decoder, gguf_map, gguf_rope
from qconvert.models.decoder import DecoderSettings, ExpertSettings
from qconvert.models.family import Architecture, Family, Quirk, Reranker, Trait
from qconvert.models.gguf_map import GgufModel
from qconvert.models.rope import SLIDING
from qconvert.models.schema import Schema
from qconvert.models.settings import count, flag, optional_size, size, unchecked


class Qwen2Settings(DecoderSettings):
    vocab_size = size(151936)
    intermediate_size = size(22016)
    num_key_value_heads = optional_size(32)
    max_position_embeddings = size(32768)
    use_sliding_window = flag()
    sliding_window = optional_size(4096)
    max_window_layers = optional_size(28)

    def has_sliding_layers(self) -> bool:
        if self.layer_types is None:
            return self.max_window_layers < self.num_hidden_layers
        return not all(self.full_layers(SLIDING, 1))


class Qwen3Settings(Qwen2Settings):
    head_dim = optional_size(128)


class Qwen3MoeSettings(Qwen2Settings, ExpertSettings):
    hidden_size = size(2048)
    intermediate_size = size(6144)
    num_hidden_layers = count(24)
    num_key_value_heads = optional_size(4)
    max_window_layers = optional_size()
    num_experts = count(128, alias="num_local_experts")
    num_experts_per_tok = count(8)
    moe_intermediate_size = size(768)
    norm_topk_prob = flag()
    decoder_sparse_step = count(1)
    mlp_only_layers = unchecked()

    def has_sliding_layers(self) -> bool:
        return True

    def has_experts(self, layer: int) -> bool:
        is_listed = isinstance(self.mlp_only_layers, list) and layer in self.mlp_only_layers
        return not is_listed and (layer + 1) % self.decoder_sparse_step == 0


def _qwen2_schema(settings: Qwen2Settings, schema: Schema) -> None:
    for layer in decoder.layers(settings, schema):
        decoder.attention(layer, settings.attention, bias=True, output_bias=False)
        decoder.mlp(layer.under("mlp"), settings.hidden_size, settings.intermediate_size)


def _qwen3_schema(settings: Qwen2Settings, schema: Schema) -> None:
    for index, layer in enumerate(decoder.layers(settings, schema)):
        decoder.attention(layer, settings.attention, bias=settings.attention_bias)
        decoder.head_norms(layer, settings.attention)
        if isinstance(settings, Qwen3MoeSettings) and settings.has_experts(index):
            decoder.routed_experts(layer, settings.num_experts, settings.hidden_size, settings.moe_intermediate_size)
        else:
            decoder.mlp(layer.under("mlp"), settings.hidden_size, settings.intermediate_size)


def _to_gguf(settings: Qwen2Settings, model: GgufModel) -> None:
    gguf_map.require(settings, "hidden_act", *gguf_map.SILU)
    gguf_map.write_decoder(settings, model)
    gguf_rope.write_rope(settings.rope(), model, settings.attention.head_size)
    if settings.use_sliding_window and settings.has_sliding_layers():
        gguf_map.write_ignored_window(model, settings.sliding_window)


def _qwen2_to_gguf(settings: Qwen2Settings, model: GgufModel) -> None:
    gguf_map.require_square_attention(settings)
    _to_gguf(settings, model)


def _qwen3_to_gguf(settings: Qwen2Settings, model: GgufModel) -> None:
    gguf_map.require(settings, "attention_bias", False)
    _to_gguf(settings, model)


def _qwen3_moe_to_gguf(settings: Qwen3MoeSettings, model: GgufModel) -> None:
    if not settings.norm_topk_prob:
        raise gguf_map.unsupported(settings, "norm_topk_prob", "always normalizes the chosen experts' weights")
    gguf_map.require(settings, "decoder_sparse_step", 1)
    gguf_map.require(settings, "mlp_only_layers", [], None)
    _qwen3_to_gguf(settings, model)
    gguf_map.write_experts(settings, model)
    model.set("expert_feed_forward_length", settings.moe_intermediate_size)
    gguf_map.split_fused_experts(model)


# With the default instruction of its model card.
_RERANKER_PROMPT = (
    "<|im_start|>system\nJudge whether the Document meets the requirements based on the Query and the Instruct "
    'provided. Note that the answer can only be "yes" or "no".<|im_end|>\n'
    "<|im_start|>user\n<Instruct>: Given a web search query, retrieve relevant passages that answer the query\n"
    "<Query>: {query}\n<Document>: {document}<|im_end|>\n"
    "<|im_start|>assistant\n<think>\n\n</think>\n\n"
)
_QWEN3_QUIRKS = (Quirk.IGNORES_WINDOW, Quirk.OLLAMA_OWN_ENGINE, Quirk.OLLAMA_IGNORES_YARN_FACTOR)

FAMILIES = [
    Family(
        name="Qwen2",
        model_type="qwen2",
        causal_lm="Qwen2ForCausalLM",
        traits=(Trait.HAS_OLDER_READERS, Trait.SAME_IN_MLX),
        settings=Qwen2Settings,
        schema=_qwen2_schema,
        architecture=Architecture(
            name="qwen2",
            may_attend_both_ways=True,
            is_70b=lambda layers, heads, kv_heads: layers == 80,
            quirks=(Quirk.IGNORES_WINDOW, Quirk.OLLAMA_CANNOT_EMBED),
        ),
        to_gguf=_qwen2_to_gguf,
    ),
    Family(
        name="Qwen3",
        model_type="qwen3",
        causal_lm="Qwen3ForCausalLM",
        traits=(Trait.HAS_OLDER_READERS, Trait.SAME_IN_MLX),
        settings=Qwen3Settings,
        schema=_qwen3_schema,
        architecture=Architecture(
            name="qwen3",
            head_norms=True,
            has_rank_head=True,
            may_attend_both_ways=True,
            quirks=(*_QWEN3_QUIRKS, Quirk.OLLAMA_POOLS),
        ),
        to_gguf=_qwen3_to_gguf,
        reranker=Reranker(r"qwen3[-_ ]reranker", _RERANKER_PROMPT),
    ),
    Family(
        name="Qwen3-MoE",
        model_type="qwen3_moe",
        causal_lm="Qwen3MoeForCausalLM",
        traits=(Trait.HAS_OLDER_READERS, Trait.HAD_LINEAR_EXPERTS),
        settings=Qwen3MoeSettings,
        schema=_qwen3_schema,
        architecture=Architecture(name="qwen3moe", head_norms=True, may_attend_both_ways=True, quirks=_QWEN3_QUIRKS),
        to_gguf=_qwen3_moe_to_gguf,
    ),
]
