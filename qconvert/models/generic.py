"""The schema of a model that has no family: what its own layers, and the usual names, say that it must hold.

`tests/acceptance/test_families.py` holds these rules against every architecture in transformers.
"""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any

from qconvert.core.tensor import Tensor
from qconvert.models import anatomy
from qconvert.models.settings import MAX_COUNT

_NUMBER = re.compile(r"\.(\d{1,6})(?=\.)")
_LAYER_COUNT = re.compile(r"(num|n)_(hidden_|decoder_)?layers?|(en|de)coder_layers|depth")
# Only a stack's first layer has a table of relative positions.
_ONLY_IN_SOME_LAYERS = re.compile(r"relative_attention_bias|rel_attn_embed")
_USUAL_BLOCKS = (".mlp", ".self_attn")
# The modules of a block, norms aside, and what such a block lacks.
_INCOMPLETE_BLOCKS = {
    "gate_proj up_proj": "down_proj",
    "down_proj gate_proj": "up_proj",
    "gate_up_proj": "down_proj",
    "k_proj q_proj v_proj": "o_proj",
    "k_proj o_proj v_proj": "q_proj",
    "o_proj q_proj v_proj": "k_proj",
}


def missing_matrices(config: Mapping[str, Any], tensors: Mapping[str, Tensor]) -> list[str]:
    """Their names, or that of a whole layer."""
    children: dict[str, set[str]] = defaultdict(set)
    for name in tensors:
        parent, _, child = name.rpartition(".")
        while parent and child not in children[parent]:
            children[parent].add(child)
            parent, _, child = parent.rpartition(".")
    missing = [*_missing_from_stacks(config, tensors, children), *_missing_from_blocks(children)]
    return list(dict.fromkeys(missing))


def missing_ends(config: Mapping[str, Any], tensors: Mapping[str, Tensor]) -> list[str]:
    """The embedding and any untied head of a text generator. Whatever their names, each has a row for every token."""
    tokens = anatomy.stated_count(config, "vocab_size")
    has_usual_names = any(name.startswith(("model.layers.0.", "transformer.h.0.")) for name in tensors)
    if not (tokens and has_usual_names and anatomy.class_name(config).endswith(("CausalLM", "LMHeadModel"))):
        return []
    needed = 1 if anatomy.ties_head(config, is_head_stored=False) else 2
    ends = [name for name, tensor in tensors.items() if len(tensor.shape) > 1 and not _NUMBER.search(name)]
    if sum(max(tensors[name].shape) >= tokens for name in ends) >= needed:
        return []
    if anatomy.embedding_name(config, tensors) is None:
        return ["embed_tokens.weight"]
    return [] if needed == 1 or anatomy.head_name(config, tensors) else [anatomy.usual_head_name(config)]


def _missing_from_blocks(children: Mapping[str, set[str]]) -> Iterator[str]:
    for parent, modules in children.items():
        if not _NUMBER.search(f"{parent}."):
            continue
        if modules == {"bias"} and parent.endswith(("_proj", "dense", "fc1", "fc2", "query", "key", "value")):
            yield f"{parent}.weight"
        block = " ".join(sorted(modules - {"q_norm", "k_norm"}))
        if block in _INCOMPLETE_BLOCKS and parent.endswith(_USUAL_BLOCKS):
            yield f"{parent}.{_INCOMPLETE_BLOCKS[block]}.weight"


def _missing_from_stacks(
    config: Mapping[str, Any], tensors: Mapping[str, Tensor], children: Mapping[str, set[str]]
) -> Iterator[str]:
    """In the layers that the config counts, and among experts. Other stacks, such as a ResNet's stages, are uneven."""
    stacks: dict[str, dict[int, set[str]]] = defaultdict(lambda: defaultdict(set))
    for name in tensors:
        for place, number in enumerate(_NUMBER.finditer(name)):
            if place == 0 or name.endswith("experts", 0, number.start()):
                stacks[name[: number.start()]][int(number[1])].add(name[number.end() + 1 :])
    counts = set(_layer_counts(config))
    stated = config.get("num_hidden_layers")
    for stack, members in stacks.items():
        length = max(members) + 1
        if stack == "model.layers" and type(stated) is int and length < stated <= MAX_COUNT:
            length = stated
        if length > MAX_COUNT or not (length in counts or stack.endswith("experts") or stack == "model.layers"):
            continue
        yield from (f"{stack}.{index}" for index in range(length) if index not in members)
        kinds = {frozenset(names): index for index, names in members.items()}
        for index, names in members.items():
            if fuller := min((kind for kind in kinds if kind > names), key=len, default=None):
                example = {name: tensors[f"{stack}.{kinds[fuller]}.{name}"] for name in sorted(fuller - names)}
                yield from _lost(config, f"{stack}.{index}", example, children)


def _lost(
    config: Mapping[str, Any], layer: str, absent: Mapping[str, Tensor], children: Mapping[str, set[str]]
) -> Iterator[str]:
    """Of what a fuller layer has, the matrices that this one should have too."""
    matrices = [name for name, tensor in absent.items() if _is_matrix(name, tensor)]
    modules = {name.removesuffix(".weight").rpartition(".")[2] for name in matrices}
    if modules == {"k_proj", "v_proj"} or (modules == {"v_proj"} and "attention_k_eq_v" in str(config)):
        return  # it reuses another layer's keys and values, or its keys as values
    for name in matrices:
        block = f"{layer}.{name}".rsplit(".", 2)[0]
        # Only some layers have such blocks as cross-attention. A skipped layer has no norms either.
        is_by_design = block not in children and (not block.endswith(_USUAL_BLOCKS) or len(matrices) < len(absent))
        if not is_by_design and not _ONLY_IN_SOME_LAYERS.search(name):
            yield f"{layer}.{name}"


def _is_matrix(name: str, tensor: Tensor) -> bool:
    if "experts." in name:
        return len(tensor.shape) > 1
    return len(tensor.shape) == 2 and name.endswith(".weight")


def _layer_counts(config: Mapping[str, Any]) -> Iterator[int]:
    for key, value in config.items():
        if isinstance(value, dict):
            yield from _layer_counts(value)
        elif type(value) is int and _LAYER_COUNT.fullmatch(key):
            yield value
