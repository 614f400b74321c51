"""Lining up the tensors of two models."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TypeAlias

from qconvert.adapters import Adapter
from qconvert.base.errors import Refusal
from qconvert.core.checkpoint import Checkpoint
from qconvert.core.tensor import Tensor
from qconvert.formats.gguf_reader import Gguf
from qconvert.models.names import Names
from qconvert.outputs.gguf import guard as gguf_guard
from qconvert.outputs.gguf import mapping

Model: TypeAlias = Checkpoint | Adapter | Gguf
Pairs: TypeAlias = dict[str, tuple[Tensor, Tensor]]


@dataclass(frozen=True)
class Pairing:
    pairs: Pairs  # by their names in the first model
    only_first: dict[str, Tensor]
    only_second: dict[str, Tensor]


def line_up(first: Model, second: Model) -> Pairing:
    """A checkpoint meets a GGUF in llama.cpp's layout. So do two checkpoints that store their experts differently."""
    sides = (first, second)
    if gguf := next((side for side in sides if isinstance(side, Gguf)), None):
        convert = mapping.projector if gguf_guard.role(gguf) == "projector" else mapping.language_model
        return _pair_up(*(convert(side).tensors if isinstance(side, Checkpoint) else side.tensors for side in sides))
    pairing = _pair_up(first.tensors, second.tensors)
    experts = (any(".experts." in name for name in names) for names in (pairing.only_first, pairing.only_second))
    if not (all(experts) and isinstance(first, Checkpoint) and isinstance(second, Checkpoint)):
        return pairing
    try:
        stacked = _pair_up(mapping.language_model(first).tensors, mapping.language_model(second).tensors)
    except Refusal:
        return pairing
    return Pairing(
        pairing.pairs | {name: pair for name, pair in stacked.pairs.items() if name.endswith("_exps.weight")},
        {name: tensor for name, tensor in pairing.only_first.items() if ".experts." not in name},
        {name: tensor for name, tensor in pairing.only_second.items() if ".experts." not in name},
    )


def _pair_up(first: Mapping[str, Tensor], second: Mapping[str, Tensor]) -> Pairing:
    """By name, or else by the one name that differs only in the wrappers that transformers renames."""
    partners = {name: name for name in first if name in second}
    left = _by_bare_name([name for name in first if name not in partners])
    right = _by_bare_name([name for name in second if name not in partners])
    partners |= {name: right[bare] for bare, name in left.items() if bare in right}
    taken = set(partners.values())
    return Pairing(
        {name: (tensor, second[partners[name]]) for name, tensor in first.items() if name in partners},
        {name: tensor for name, tensor in first.items() if name not in partners},
        {name: tensor for name, tensor in second.items() if name not in taken},
    )


def _by_bare_name(names: list[str]) -> dict[str, str]:
    bare = list(map(Names((), "").plain, names))
    counts = Counter(bare)
    return {key: name for key, name in zip(bare, names, strict=True) if counts[key] == 1}
