"""The parts that most language models share, under transformers' usual names."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from qconvert import views
from qconvert.families.config import MAX_HEAD_SIZE, Config
from qconvert.families.draft import Change, Draft
from qconvert.tensor import Tensor

SILU = ("silu", "swish")
TANH_GELU = ("gelu_pytorch_tanh", "gelu_new", "gelu_fast", "gelu_python_tanh")
SLIDING, FULL = "sliding_attention", "full_attention"

_PREFIXES = ("model.", "model.language_model.", "language_model.model.", "language_model.", "")
_SIZE_KEYS = (
    "vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads",
    "num_key_value_heads", "head_dim", "max_position_embeddings", "rms_norm_eps", "rope_theta",
)  # fmt: skip


def class_defaults(*sizes: float | None, **others: Any) -> dict[str, Any]:
    """A config class's defaults, with `sizes` in the order of `_SIZE_KEYS`. None is derived or has no meaning."""
    return dict(zip(_SIZE_KEYS, sizes, strict=True)) | others


@dataclass(frozen=True)
class Attention:
    hidden: int
    heads: int
    kv_heads: int
    head_size: int

    @classmethod
    def read(cls, config: Config) -> "Attention":
        hidden, heads = config.size("hidden_size"), config.count("num_attention_heads")
        kv_heads = config.count("num_key_value_heads") if config.get("num_key_value_heads") else heads
        if heads % kv_heads:
            raise config.invalid("num_key_value_heads", f"a divisor of the {heads} heads")
        head_size = config.optional_size("head_dim", MAX_HEAD_SIZE) or hidden // heads
        if head_size % 2 or not 0 < head_size <= MAX_HEAD_SIZE:
            raise config.invalid("head_dim", f"an even number up to {MAX_HEAD_SIZE}")
        return cls(hidden, heads, kv_heads, head_size)

    @property
    def width(self) -> int:
        return self.heads * self.head_size

    @property
    def kv_width(self) -> int:
        return self.kv_heads * self.head_size

    def move(self, layer: Draft, bias: bool = False, query: Change | None = None, key: Change | None = None) -> None:
        """The query, key and value projections."""
        layer.module("self_attn.q_proj", "attn_q", (self.width, self.hidden), query, bias)
        layer.module("self_attn.k_proj", "attn_k", (self.kv_width, self.hidden), key, bias)
        layer.module("self_attn.v_proj", "attn_v", (self.kv_width, self.hidden), None, bias)

    def move_output(self, layer: Draft, bias: bool = False) -> None:
        layer.module("self_attn.o_proj", "attn_output", (self.hidden, self.width), None, bias)

    def move_norms(self, layer: Draft, change: Change | None = None) -> None:
        layer.module("self_attn.q_norm", "attn_q_norm", (self.head_size,), change)
        layer.module("self_attn.k_norm", "attn_k_norm", (self.head_size,), change)


def begin(config: Config, draft: Draft, norm: Change | None = None) -> tuple[Draft, Attention]:
    """The common metadata, the embedding, the last norm and the head. Gives the draft under the model's prefix."""
    config.require("is_causal", True, None)
    attention = Attention.read(config)
    draft.metadata.update(
        {
            "block_count": config.count("num_hidden_layers"),
            "context_length": config.size("max_position_embeddings"),
            "embedding_length": attention.hidden,
            "attention.head_count": attention.heads,
            "attention.head_count_kv": attention.kv_heads,
            "attention.key_length": attention.head_size,
            "attention.value_length": attention.head_size,
            "attention.layer_norm_rms_epsilon": config.number("rms_norm_eps"),
        }
    )
    if config.get("intermediate_size"):
        draft.metadata["feed_forward_length"] = config.size("intermediate_size")
    prefixes = ("model.language_model.", *_PREFIXES) if config.parent else _PREFIXES
    body = draft.locate(prefixes, "embed_tokens.weight", "layers.0.input_layernorm.weight")
    move_embedding(config, draft, body.source_prefix + "embed_tokens.weight", attention.hidden)
    body.module("norm", "output_norm", (attention.hidden,), norm)
    return body, attention


def move_embedding(config: Config, draft: Draft, name: str, hidden: int) -> None:
    """As in transformers 5, a tied pair may be stored under either name, and a stored head is always used."""
    shape = (config.size("vocab_size"), hidden)
    head = draft.pick("lm_head.weight", "language_model.lm_head.weight")
    levels = [level for level in (config, config.parent) if level and "tie_word_embeddings" in level.values]
    if (draft.has(name) and draft.has(head)) or not any(
        level.flag("tie_word_embeddings") for level in levels or [config]
    ):
        draft.move(head, "output.weight", shape)
        draft.move(name, "token_embd.weight", shape)
    else:
        draft.move(draft.pick(name, head), "token_embd.weight", shape)


def layers(body: Draft) -> Iterator[Draft]:
    return (body.under(f"layers.{index}.", f"blk.{index}.") for index in range(body.metadata["block_count"]))


def move_norms(layer: Draft, hidden: int) -> None:
    layer.module("input_layernorm", "attn_norm", (hidden,))
    layer.module("post_attention_layernorm", "ffn_norm", (hidden,))


def move_mlp(mlp: Draft, hidden: int, inner: int, suffix: str = "", bias: bool = False) -> None:
    mlp.module("gate_proj", f"ffn_gate{suffix}", (inner, hidden), bias=bias)
    mlp.module("up_proj", f"ffn_up{suffix}", (inner, hidden), bias=bias)
    mlp.module("down_proj", f"ffn_down{suffix}", (hidden, inner), bias=bias)


def count_experts(config: Config, draft: Draft, key: str, used_key: str = "num_experts_per_tok") -> int:
    """transformers reads the count under either of two keys. `key` is the one that has a default."""
    count = config.count(next((k for k in (key, "num_experts", "num_local_experts") if k in config.values), key))
    draft.metadata.update({"expert_count": count, "expert_used_count": config.size(used_key, count)})
    return count


def move_experts(block: Draft, count: int, hidden: int, inner: int, keep_fused: bool = False) -> None:
    """Experts are stored one by one, or stacked with each one's gate rows above its up rows."""
    experts = block.under("experts.")
    names = ("w1", "w3", "w2") if experts.has("0.w1.weight") else ("gate_proj", "up_proj", "down_proj")
    if experts.has(f"0.{names[0]}.weight"):
        shapes = ((inner, hidden), (inner, hidden), (hidden, inner))
        for name, target, shape in zip(names, ("gate", "up", "down"), shapes, strict=True):
            matrices = [experts.take(f"{index}.{name}.weight", shape) for index in range(count)]
            experts.put(f"ffn_{target}_exps.weight", views.stack(matrices))
        return
    experts.move(experts.pick("down_proj", "down_proj.weight"), "ffn_down_exps.weight", (count, hidden, inner))
    fused = experts.take(experts.pick("gate_up_proj", "gate_up_proj.weight"), (count, 2 * inner, hidden))
    if keep_fused:
        experts.put("ffn_gate_up_exps.weight", fused)
    else:
        experts.put("ffn_gate_exps.weight", views.slice_rows(fused, 0, inner))
        experts.put("ffn_up_exps.weight", views.slice_rows(fused, inner, 2 * inner))


def plus_one(norm: Tensor) -> Tensor:
    """For norms that multiply by `1 + weight`: llama.cpp's multiply by the weight."""
    return views.mapped(norm, lambda values: values + 1)


def full_layers(config: Config, other_type: str, period: int) -> list[bool]:
    """Which layers have full attention. Without `layer_types`, the last of every `period` has."""
    count, types = config.count("num_hidden_layers"), config.get("layer_types")
    if types is None:
        return _periodic(count, period)
    if not isinstance(types, list) or len(types) != count or any(kind not in (other_type, FULL) for kind in types):
        raise config.invalid("layer_types", f"`{other_type}` or `{FULL}` for each of {count} layers")
    return [kind == FULL for kind in types]


def period_of(config: Config, is_full: list[bool], usual: int) -> int:
    period = is_full.index(True) + 1 if True in is_full else max(usual, len(is_full) + 1)
    if is_full != _periodic(len(is_full), period):
        raise config.unsupported("layer_types", "needs the full-attention layers at equal intervals")
    return period


def state_window(draft: Draft, window: int) -> None:
    """For architectures that llama.cpp runs without their sliding window. The commands warn of it from this key.

    The context length stays the model's: llama-server and Ollama allow no longer context than the file states.
    """
    if 0 < window < draft.metadata["context_length"]:
        draft.metadata["attention.sliding_window"] = window


def _periodic(count: int, period: int) -> list[bool]:
    return [(index + 1) % period == 0 for index in range(count)]
