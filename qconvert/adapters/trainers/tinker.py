"""Tinker's names for a model's parts, from tinker_cookbook/weights/_merge*.py and _adapter.py in 0.8.1.

A download keeps these names. Experts are [experts, ...] stacks called `w1` (gate), `w3` (up) and `w2` (down), in which
a factor of length 1 is shared by all experts.
"""

import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace

from qconvert.adapters.edits import Lora
from qconvert.core.lowrank import total
from qconvert.core.tensor import Tensor

# The head is `unembed_tokens`. For a tied base, `build_lora_adapter` renames it `embed_tokens`, which it is not: it
# keeps a linear layer's `lora_A`, where PEFT gives an embedding `lora_embedding_A`.
_HEAD = re.compile(r"(?<![^.])(un)?embed_tokens(?=\.lora_[AB]\.weight$)")
_PLACEHOLDER = re.compile(r"\.experts\.w3\.lora_[AB]\.weight$")
# Layers that Tinker trains in pieces: the pieces, from the first row on, and whether they cover every row.
_SPLIT_LAYERS = {
    "in_proj_qkv": (("in_proj_q", "in_proj_k", "in_proj_v"), True),  # Qwen3.5's linear attention
    "in_proj": (("gate_proj", "x_proj"), False),  # Nemotron's Mamba mixer
}


def is_placeholder(key: str, tensor: Tensor) -> bool:
    """An empty `w3` stands in where experts have no gate."""
    return not tensor.size and bool(_PLACEHOLDER.search(key))


def with_standard_head(key: str) -> str:
    return _HEAD.sub("lm_head", key)


def fit_names(loras: Sequence[Lora], weight_of: Callable[[str], Tensor | None]) -> Iterator[Lora]:
    """Renames and joins the updates that the base has no module for. `weight_of` looks a module up in the base."""
    pieces: dict[str, dict[str, Lora]] = defaultdict(dict)
    for lora in loras:
        owner, _, leaf = lora.module.rpartition(".")
        whole = next((f"{owner}.{name}" for name, (parts, _) in _SPLIT_LAYERS.items() if leaf in parts), None)
        attention = lora.module.replace(".attn.", ".self_attn.")  # gpt-oss
        if weight_of(lora.module) or lora.magnitude or lora.bias:
            yield lora
        elif whole and weight_of(whole):
            pieces[whole][leaf] = lora
        else:
            yield replace(lora, module=attention) if weight_of(attention) else lora
    for module, by_leaf in pieces.items():
        weight = weight_of(module)
        assert weight
        yield from _joined(module, by_leaf, weight.rows)


def _joined(module: str, by_leaf: Mapping[str, Lora], rows: int) -> Sequence[Lora]:
    """One update to `module`. Only the pieces' sizes give their places, so an incomplete set is returned as it is."""
    leaves, covers_all = _SPLIT_LAYERS[module.rpartition(".")[2]]
    loras = [by_leaf[leaf] for leaf in leaves if leaf in by_leaf]
    covered = sum(lora.factors.shape[0] for lora in loras)
    fits = covered == rows if covers_all else covered <= rows
    if len(loras) < len(leaves) or not fits or len({lora.factors.shape[1:] for lora in loras}) > 1:
        return loras
    placed, first = [], 0
    for lora in loras:
        last = first + lora.factors.shape[0]
        placed.append(lora.factors.placed(slice(first, last), rows))
        first = last
    return [Lora(module, total(placed), all(lora.zero for lora in loras))]
