"""The keys and tensors that llama.cpp's loader requires (src/models/*.cpp), for the architectures that we write."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, TypeAlias

from qconvert.models import registry
from qconvert.outputs.gguf.keys import ARCHITECTURE, stated

Shape: TypeAlias = tuple[int | None, ...]  # in numpy's order; None is any size


@dataclass(frozen=True)
class Attention:
    heads: int
    kv_heads: int
    key_size: int
    value_size: int
    window: int  # 0 if the layer sees the whole context
    has_cache: bool  # not if it shares an earlier layer's keys, or is recurrent


class Dimensions:
    """A language model's dimensions. A value that is absent, or is no count, reads as 0."""

    def __init__(self, metadata: Mapping[str, Any], names: Mapping[str, object]) -> None:
        self._metadata = metadata
        self._names = names
        self._facts = registry.architecture(str(metadata.get(ARCHITECTURE)))
        self.blocks = self.count("block_count")
        self.width = self.count("embedding_length")

    def count(self, key: str, block: int = 0) -> int:
        value = stated(self._metadata, key)
        if isinstance(value, list):
            value = value[block] if block < len(value) else 0
        return max(0, value) if isinstance(value, int) else 0

    def attention(self, block: int) -> Attention:
        heads = self.count("attention.head_count", block)
        slides = self._slides(block)
        suffix = "_swa" if slides and self.count("attention.key_length_swa") else ""
        usual_size = self.width // max(1, heads)
        is_shared = block >= self.blocks - self.count("attention.shared_kv_layers")
        return Attention(
            heads=heads,
            kv_heads=self.count("attention.head_count_kv", block) or heads,
            key_size=self.count(f"attention.key_length{suffix}") or usual_size,
            value_size=self.count(f"attention.value_length{suffix}") or usual_size,
            window=self.count("attention.sliding_window") if slides else 0,
            has_cache=not is_shared and not self._is_recurrent(block),
        )

    def tensors(self) -> Iterator[tuple[str, Shape]]:
        """Only for an architecture that a family writes."""
        yield "token_embd.weight", (None, self.width)
        yield "output_norm.weight", (self.width,)
        for block in range(self.blocks):
            parts = dict.fromkeys(("attn_norm", *self._facts.norms), (self.width,))
            shapes = {**parts, **self._mixer(block), **self._feed_forward(block)}
            yield from ((f"blk.{block}.{name}.weight", shape) for name, shape in shapes.items())

    def _slides(self, block: int) -> bool:
        pattern = self.count("attention.sliding_window_pattern", block)  # a flag for each block, or a period
        if isinstance(stated(self._metadata, "attention.sliding_window_pattern"), list):
            return bool(pattern)
        return (block + 1) % (pattern or self._facts.sliding_period) != 0

    def _is_recurrent(self, block: int) -> bool:
        if not self._facts.recurrent_period or block >= self.blocks - self.count("nextn_predict_layers"):
            return False
        if stated(self._metadata, "attention.recurrent_layers") is not None:
            return bool(self.count("attention.recurrent_layers", block))
        return (block + 1) % (self.count("full_attention_interval") or self._facts.recurrent_period) != 0

    def _mixer(self, block: int) -> dict[str, Shape]:
        if self._is_recurrent(block):
            inner = self.count("ssm.inner_size")
            return {"ssm_conv1d": (None, None), "ssm_norm": (None,), "ssm_out": (self.width, inner)}
        layer = self.attention(block)
        queries = layer.heads * layer.key_size * (2 if self._facts.gated_query else 1)
        keys = layer.kv_heads * layer.key_size
        values = layer.kv_heads * layer.value_size
        shapes: dict[str, Shape] = {"attn_output": (self.width, layer.heads * layer.value_size)}
        if f"blk.{block}.attn_qkv.weight" in self._names or self._facts.fused_qkv:
            shapes["attn_qkv"] = (queries + keys + values, self.width)
        else:
            shapes["attn_q"] = (queries, self.width)
            if layer.has_cache:
                shapes["attn_k"] = (keys, self.width)
            may_lack = self._facts.optional_values and not layer.window
            if layer.has_cache and (not may_lack or f"blk.{block}.attn_v.weight" in self._names):
                shapes["attn_v"] = (values, self.width)
        if self._facts.head_norms:
            norms = ["attn_q_norm", "attn_k_norm"] if layer.has_cache else ["attn_q_norm"]
            shapes |= dict.fromkeys(norms, (layer.key_size,))
        return shapes

    def _feed_forward(self, block: int) -> dict[str, Shape]:
        shapes: dict[str, Shape] = {}
        if experts := self.count("expert_count"):
            is_fused = f"blk.{block}.ffn_gate_up_exps.weight" in self._names
            names = ["ffn_gate_up_exps"] if is_fused else ["ffn_gate_exps", "ffn_up_exps"]
            shapes |= dict.fromkeys(names, (experts, None, self.width))
            shapes |= {"ffn_gate_inp": (experts, self.width), "ffn_down_exps": (experts, self.width, None)}
        if not experts or self._facts.dense_beside_experts:
            hidden = self.count("feed_forward_length", block)
            shapes["ffn_down"] = (self.width, hidden)
            shapes["ffn_up"] = (hidden * (2 if self._facts.fused_gate else 1), self.width)
            if self._facts.has_gate:
                shapes["ffn_gate"] = (hidden, self.width)
        return shapes
