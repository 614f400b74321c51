"""The settings and blocks that most language models share, under transformers' usual names."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

from qconvert.core import views
from qconvert.models.rope import FULL, RopeSettings
from qconvert.models.schema import Schema
from qconvert.models.settings import MAX_COUNT, Settings, count, flag, number, optional_size, size, unchecked

MAX_HEAD_SIZE = 4096

PRE_NORMS = ("input_layernorm", "post_attention_layernorm")
SANDWICH_NORMS = (*PRE_NORMS, "pre_feedforward_layernorm", "post_feedforward_layernorm")

_BODY_PREFIXES = ("model.", "model.language_model.", "language_model.model.", "language_model.", "")


@dataclass(frozen=True)
class Attention:
    hidden: int
    heads: int
    kv_heads: int
    head_size: int

    @property
    def width(self) -> int:
        return self.heads * self.head_size

    @property
    def kv_width(self) -> int:
        return self.kv_heads * self.head_size


class DecoderSettings(RopeSettings):
    """A family states the defaults in which its class differs from these."""

    vocab_size = size(32000)
    hidden_size = size(4096)
    intermediate_size = size(11008)
    num_hidden_layers = count(32)
    num_attention_heads = count(32)
    num_key_value_heads = optional_size(limit=MAX_COUNT)
    head_dim = optional_size(limit=MAX_HEAD_SIZE)
    rms_norm_eps = number(1e-6)
    attention_bias = flag()
    layer_types = unchecked()

    @cached_property
    def attention(self) -> Attention:
        heads = self.num_attention_heads
        kv_heads = self.num_key_value_heads or heads
        if heads % kv_heads:
            raise self.invalid("num_key_value_heads", f"a divisor of the {heads} heads")
        head_size = self.head_dim or self.hidden_size // heads
        if head_size % 2 or not 0 < head_size <= MAX_HEAD_SIZE:
            raise self.invalid("head_dim", f"an even number up to {MAX_HEAD_SIZE}")
        return Attention(self.hidden_size, heads, kv_heads, head_size)

    def full_layers(self, other_type: str, period: int) -> list[bool]:
        """Which layers have full attention. Without `layer_types`, the last of every `period` has."""
        layers = self.num_hidden_layers
        types = self.layer_types
        if types is None:
            return every(period, layers)
        if not isinstance(types, list) or len(types) != layers or any(kind not in (other_type, FULL) for kind in types):
            raise self.invalid("layer_types", f"`{other_type}` or `{FULL}` for each of {layers} layers")
        return [kind == FULL for kind in types]


class ExpertSettings(Settings):
    num_experts = count(alias="num_local_experts")
    num_experts_per_tok = count()
    moe_intermediate_size = size()


def every(period: int, layers: int) -> list[bool]:
    return [(index + 1) % period == 0 for index in range(layers)]


def body(settings: DecoderSettings, schema: Schema) -> Schema:
    """The embedding, the last norm and the head. Gives the schema under the model's prefix."""
    prefixes = ("model.language_model.", *_BODY_PREFIXES) if settings.path else _BODY_PREFIXES
    model = schema.locate(prefixes, "embed_tokens.weight", "layers.0.input_layernorm.weight")
    embedding_and_head(schema, model.name_prefix + "embed_tokens.weight", settings.vocab_size, settings.hidden_size)
    model.module("norm", settings.hidden_size)
    return model


def layers(settings: DecoderSettings, schema: Schema, norms: tuple[str, ...] = PRE_NORMS) -> Iterator[Schema]:
    """The body, and then each layer with its norms already in it."""
    for layer in body(settings, schema).layers(settings.num_hidden_layers):
        for norm in norms:
            layer.module(norm, settings.hidden_size)
        yield layer


def embedding_and_head(schema: Schema, embedding: str, tokens: int, hidden: int) -> None:
    """As in transformers 5, a tied pair may be stored under either name, and a stored head is always used."""
    head = schema.pick("lm_head.weight", "language_model.lm_head.weight")
    if schema.needs_head or (schema.has(embedding) and schema.has(head)):
        schema.put("lm_head.weight", schema.expect(head, (tokens, hidden)))
    else:
        embedding = schema.pick(embedding, head)
    schema.put("embed_tokens.weight", schema.expect(embedding, (tokens, hidden)))


def attention(layer: Schema, sizes: Attention, *, bias: bool = False, output_bias: bool | None = None) -> None:
    """The output has a bias if the others do, unless `output_bias` says otherwise."""
    layer.module("self_attn.q_proj", sizes.width, sizes.hidden, bias=bias)
    layer.module("self_attn.k_proj", sizes.kv_width, sizes.hidden, bias=bias)
    layer.module("self_attn.v_proj", sizes.kv_width, sizes.hidden, bias=bias)
    layer.module("self_attn.o_proj", sizes.hidden, sizes.width, bias=bias if output_bias is None else output_bias)


def head_norms(layer: Schema, sizes: Attention) -> None:
    layer.module("self_attn.q_norm", sizes.head_size)
    layer.module("self_attn.k_norm", sizes.head_size)


def mlp(block: Schema, hidden: int, inner: int, *, bias: bool = False) -> None:
    block.module("gate_proj", inner, hidden, bias=bias)
    block.module("up_proj", inner, hidden, bias=bias)
    block.module("down_proj", hidden, inner, bias=bias)


def routed_experts(layer: Schema, count: int, hidden: int, inner: int) -> None:
    block = layer.locate(("mlp.", "block_sparse_moe."), "gate.weight", key="mlp.")
    block.module("gate", count, hidden)
    experts(block.under("experts"), count, hidden, inner)


def experts(block: Schema, count: int, hidden: int, inner: int) -> None:
    """Experts are stored one by one, or stacked with each one's gate rows above its up rows. Their keys hold stacks."""
    shapes = {"gate_proj": (inner, hidden), "up_proj": (inner, hidden), "down_proj": (hidden, inner)}
    names = ("w1", "w3", "w2") if block.has("1.w1.weight") or block.has("0.w2.weight") else tuple(shapes)
    if any(block.has(f"0.{name}.weight") for name in names):
        for name, (key, shape) in zip(names, shapes.items(), strict=True):
            matrices = [block.expect(f"{index}.{name}.weight", shape) for index in range(count)]
            block.put(f"{key}.weight", views.stack(matrices))
        return
    for key, stack in (("down_proj", (count, hidden, inner)), ("gate_up_proj", (count, 2 * inner, hidden))):
        block.put(f"{key}.weight", block.expect(block.pick(key, f"{key}.weight"), stack))
