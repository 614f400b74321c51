"""What the families' GGUF maps share: llama.cpp's usual names, its usual keys, and its limits."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import numpy as np

from qconvert.base.errors import Refusal, refusal
from qconvert.core import views
from qconvert.core.tensor import Tensor
from qconvert.models.decoder import DecoderSettings, ExpertSettings, every
from qconvert.models.settings import Settings

Change: TypeAlias = Callable[[Tensor], Tensor]

SILU = ("silu", "swish")
TANH_GELU = ("gelu_pytorch_tanh", "gelu_new", "gelu_fast", "gelu_python_tanh")

NAMES = {
    "embed_tokens": "token_embd",
    "lm_head": "output",
    "norm": "output_norm",
    "layers": "blk",
    "input_layernorm": "attn_norm",
    "post_attention_layernorm": "ffn_norm",
    "self_attn.q_proj": "attn_q",
    "self_attn.k_proj": "attn_k",
    "self_attn.v_proj": "attn_v",
    "self_attn.o_proj": "attn_output",
    "self_attn.q_norm": "attn_q_norm",
    "self_attn.k_norm": "attn_k_norm",
    "mlp.gate_proj": "ffn_gate",
    "mlp.up_proj": "ffn_up",
    "mlp.down_proj": "ffn_down",
    "mlp.gate": "ffn_gate_inp",
    "mlp.experts.gate_proj": "ffn_gate_exps",
    "mlp.experts.up_proj": "ffn_up_exps",
    "mlp.experts.down_proj": "ffn_down_exps",
    "mlp.experts.gate_up_proj": "ffn_gate_up_exps",
    "weight": "weight",
    "bias": "bias",
}
SANDWICH_NAMES = {
    "post_attention_layernorm": "post_attention_norm",
    "pre_feedforward_layernorm": "ffn_norm",
    "post_feedforward_layernorm": "post_ffw_norm",
}


@dataclass(frozen=True)
class GgufModel:
    """A language model or a projector, under llama.cpp's names. Nothing here knows a storage type but `float_types`."""

    architecture: str
    tensors: dict[str, Tensor] = field(default_factory=dict)
    metadata: dict[str, Any] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    # For tensors that ggml computes with only in some types. The last serves where the file's type is none of them.
    float_types: dict[str, tuple[str, ...]] = field(default_factory=dict)

    def set(self, key: str, value: Any) -> None:
        self.metadata[f"{self.architecture}.{key}"] = value

    def get(self, key: str) -> Any:
        return self.metadata.get(f"{self.architecture}.{key}")

    def change(self, module: str, function: Change) -> None:
        """Apply `function` to the weight and bias of each layer's `module`, which is a regular expression."""
        pattern = re.compile(rf"(.*\.)?({module})(\.weight|\.bias)?")
        for name in filter(pattern.fullmatch, self.tensors):
            self.tensors[name] = function(self.tensors[name])


def gguf_name(key: str, names: Mapping[str, str]) -> str | None:
    """Translate a schema's key from the left, the longest run of parts first. None if a part has no translation."""
    parts = key.split(".")
    translated = []
    while parts:
        runs = (".".join(parts[:length]) for length in range(len(parts), 0, -1))
        run = next((run for run in runs if run in names), parts[0])
        if not (run in names or run.isdigit()):
            return None
        translated.append(names.get(run, run))
        del parts[: run.count(".") + 1]
    return ".".join(translated)


def unsupported(settings: Settings, key: str, limitation: str) -> Refusal:
    """`limitation` completes "for this family, llama.cpp ..."."""
    message = f"`{settings.path}{key}` cannot be converted: for this family, llama.cpp {limitation}"
    hint = "`qconvert merge` writes this model for transformers and vLLM"
    return refusal("unsupported-config", message, hint, found=settings.shown(key))


def require(settings: Settings, key: str, *supported: Any) -> None:
    """A setting that a GGUF cannot record. The first supported value is also transformers' default."""
    if settings.values.get(key, supported[0]) not in supported:
        raise unsupported(settings, key, f"always uses {supported[0]!r}")


def require_square_attention(settings: DecoderSettings) -> None:
    if settings.attention.width != settings.hidden_size:
        raise unsupported(settings, "head_dim", "needs heads that add up to the hidden size")


def write_decoder(settings: DecoderSettings, model: GgufModel) -> None:
    require(settings, "is_causal", True, None)
    model.set("block_count", settings.num_hidden_layers)
    model.set("context_length", settings.max_position_embeddings)
    model.set("embedding_length", settings.hidden_size)
    model.set("attention.head_count", settings.attention.heads)
    model.set("attention.head_count_kv", settings.attention.kv_heads)
    model.set("attention.key_length", settings.attention.head_size)
    model.set("attention.value_length", settings.attention.head_size)
    model.set("attention.layer_norm_rms_epsilon", settings.rms_norm_eps)
    if settings.intermediate_size:
        model.set("feed_forward_length", settings.intermediate_size)


def write_experts(settings: ExpertSettings, model: GgufModel) -> None:
    if settings.num_experts_per_tok > settings.num_experts:
        raise settings.invalid("num_experts_per_tok", f"at most the {settings.num_experts} experts")
    model.set("expert_count", settings.num_experts)
    model.set("expert_used_count", settings.num_experts_per_tok)


def split_fused_experts(model: GgufModel) -> None:
    for name in [name for name in model.tensors if "ffn_gate_up_exps" in name]:
        fused = model.tensors.pop(name)
        inner = fused.matrix_rows // 2
        model.tensors[name.replace("gate_up", "gate")] = views.slice_rows(fused, 0, inner)
        model.tensors[name.replace("gate_up", "up")] = views.slice_rows(fused, inner, 2 * inner)


def write_tower(model: GgufModel, sense: str, *, layers: int, hidden: int, inner: int, heads: int, eps: float) -> None:
    """`sense` is `vision` or `audio`."""
    model.set(f"{sense}.block_count", layers)
    model.set(f"{sense}.embedding_length", hidden)
    model.set(f"{sense}.feed_forward_length", inner)
    model.set(f"{sense}.attention.head_count", heads)
    model.set(f"{sense}.attention.layer_norm_epsilon", eps)


def period_of(settings: Settings, is_full: list[bool], usual: int) -> int:
    period = is_full.index(True) + 1 if True in is_full else max(usual, len(is_full) + 1)
    if is_full != every(period, len(is_full)):
        raise unsupported(settings, "layer_types", "needs the full-attention layers at equal intervals")
    return period


def plus_one(norm: Tensor) -> Tensor:
    """For norms that multiply by `1 + weight`: llama.cpp's multiply by the weight."""
    return views.mapped(norm, lambda values: values + 1)


def pair_halves(heads: int, head_size: int) -> Change:
    """transformers rotates value i of a head with value i + size/2; some architectures rotate neighbours."""
    order = np.arange(heads * head_size).reshape(heads, 2, head_size // 2).swapaxes(1, 2).ravel()
    return lambda tensor: views.take_rows(tensor, order)


def write_ignored_window(model: GgufModel, window: int) -> None:
    """For architectures that llama.cpp runs without their sliding window. The commands warn of it from this key.

    The context length stays the model's: llama-server and Ollama allow no longer context than the file states.
    """
    if 0 < window < model.get("context_length"):
        model.set("attention.sliding_window", window)
