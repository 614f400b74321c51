"""The schema of a model that has no family: what its own layers, and the usual names, say that it must hold.

`tests/acceptance/test_families.py` holds these rules against every architecture in transformers.
"""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any, TypeAlias

from qconvert.core.tensor import Tensor
from qconvert.models import anatomy, registry
from qconvert.models.family import Trait
from qconvert.models.settings import MAX_COUNT

Children: TypeAlias = Mapping[str, set[str]]  # of each module, by its name

_NUMBER = re.compile(r"(?<=\.)\d{1,6}(?=\.|$)")
_LAYER_COUNT = re.compile(r"(num|n)_(hidden_|decoder_)?layers?|(en|de)coder_layers|depth")
_POSITION_TABLES = {"relative_attention_bias", "rel_attn_embed"}  # only a stack's first layer has one
_NORMS = {"q_norm", "k_norm", "v_norm"}
_USUAL_BLOCKS = ("mlp", "self_attn")
# The modules of such a block, and what it then lacks.
_INCOMPLETE_BLOCKS = {
    "gate_proj up_proj": "down_proj",
    "down_proj gate_proj": "up_proj",
    "gate_up_proj": "down_proj",
    "k_proj q_proj v_proj": "o_proj",
    "k_proj o_proj v_proj": "q_proj",
    "o_proj q_proj v_proj": "k_proj",
}
_CLASSIFIER = re.compile(r"score|classif|head|final_layer\.")
_LINEAR = re.compile(r".*(_proj|dense\w*|\.fc\d|\.conv\d|query|key|value|classifier)")


def missing_matrices(config: Mapping[str, Any], tensors: Mapping[str, Tensor]) -> list[str]:
    """Their names, or that of a whole layer."""
    children: dict[str, set[str]] = defaultdict(set)
    for name in tensors:
        parent, _, child = name.rpartition(".")
        while parent and child not in children[parent]:
            children[parent].add(child)
            parent, _, child = parent.rpartition(".")
    stacks = _stack_lengths(config, children)
    layers = [f"{stack}.{index}" for stack, length in stacks.items() for index in range(length)]
    missing = [layer for layer in layers if layer not in children and layer not in tensors]
    missing += _missing_from_blocks(children)
    missing += _missing_beside_other_layers(config, tensors, children, tuple(f"{stack}." for stack in stacks))
    return list(dict.fromkeys(missing))


def missing_ends(config: Mapping[str, Any], tensors: Mapping[str, Tensor]) -> list[str]:
    """The embedding and any untied head. Whatever their names, each has a row for every token."""
    tokens = anatomy.stated_count(config, "vocab_size")
    if not tokens or not (anatomy.generates_text(config) or registry.has_trait(config, Trait.IS_ENCODER)):
        return []
    is_untied = anatomy.class_name(config).endswith("CausalLM") and not anatomy.ties_head(config, is_head_stored=False)
    ends = [name for name, tensor in tensors.items() if len(tensor.shape) > 1 and max(tensor.shape) >= tokens]
    ends = [name for name in ends if "layers." not in name]
    if anatomy.embedding_name(config, tensors) is None and len(ends) <= is_untied:
        return ["embed_tokens.weight"]
    lacks_head = is_untied and len(ends) == 1 and anatomy.head_name(config, tensors) is None
    return [anatomy.usual_head_name(config)] if lacks_head else []


def missing_classifier(config: Mapping[str, Any], tensors: Mapping[str, Tensor]) -> list[str]:
    """Its modules go by many names, and mostly stand beside the backbone."""
    if not anatomy.class_name(config).endswith(("SequenceClassification", "TokenClassification")):
        return []
    is_beside = len({name.partition(".")[0] for name in tensors}) > 1
    return [] if is_beside or any(map(_CLASSIFIER.search, tensors)) else ["score.weight"]


def _stack_lengths(config: Mapping[str, Any], children: Children) -> dict[str, int]:
    """The layers that the config counts, and experts. Other stacks, such as a ResNet's stages, are uneven."""
    counts = set(_layer_counts(config))
    lengths = {}
    for stack, members in children.items():
        if not all(member.isdecimal() and len(member) < 7 for member in members):
            continue
        length = max(map(int, members)) + 1
        if stack == "model.layers":
            length = max(length, anatomy.stated_count(config, "num_hidden_layers"))
        is_counted = stack == "model.layers" or (length in counts and not _NUMBER.search(stack))
        if length <= MAX_COUNT and (is_counted or stack.endswith("experts")):
            lengths[stack] = length
    return lengths


def _layer_counts(config: Mapping[str, Any]) -> Iterator[int]:
    for key, value in config.items():
        if isinstance(value, dict):
            yield from _layer_counts(value)
        elif type(value) is int and _LAYER_COUNT.fullmatch(key):
            yield value


def _missing_from_blocks(children: Children) -> Iterator[str]:
    for parent, modules in children.items():
        if modules == {"bias"} and _LINEAR.fullmatch(parent):
            yield f"{parent}.weight"
        if parent.endswith(_USUAL_BLOCKS):
            block = " ".join(sorted(modules - _NORMS))
            if block in _INCOMPLETE_BLOCKS:
                yield f"{parent}.{_INCOMPLETE_BLOCKS[block]}.weight"


def _missing_beside_other_layers(
    config: Mapping[str, Any], tensors: Mapping[str, Tensor], children: Children, stacks: tuple[str, ...]
) -> Iterator[str]:
    """The matrices that a module lacks, where the same module of another layer or expert has all its others too."""
    alike: dict[str, dict[str, frozenset[str]]] = defaultdict(dict)
    for module, members in children.items():
        if module.startswith(stacks):
            count = 2 if ".experts." in module else 1
            alike[_NUMBER.sub("*", module, count)][module] = frozenset(members - _POSITION_TABLES)
    # A layer may reuse another's keys and values, or its keys as values.
    by_design = [{"k_proj", "v_proj"}, {"v_proj"} if "attention_k_eq_v" in str(config) else set()]
    for modules in alike.values():
        examples = {own: module for module, own in modules.items()}
        for module, own in modules.items():
            fuller = min((other for other in examples if other > own), key=len, default=own)
            absent = sorted(fuller - own)
            if len(absent) == 1 and absent[0] in _USUAL_BLOCKS:
                yield f"{module}.{absent[0]}"
            if set(absent) - _NORMS not in by_design:
                names = (child + suffix for child in absent for suffix in ("", ".weight"))
                found = {name: tensors.get(f"{examples[fuller]}.{name}") for name in names}
                yield from (f"{module}.{name}" for name, tensor in found.items() if tensor and len(tensor.shape) > 1)
