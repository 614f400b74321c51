"""The records in which a family states its facts."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any, Generic, TypeVar

from qconvert.models.gguf_map import GgufModel
from qconvert.models.schema import Schema
from qconvert.models.settings import Settings

OwnSettings = TypeVar("OwnSettings", bound=Settings)


class Trait(Enum):
    """What transformers, PEFT or another loader does differently for some model types."""

    TIES_HEAD = auto()  # where the config does not say
    LOADS_MULTIMODAL_NAMES = auto()  # its text-only class finds its weights under the multimodal model's names
    RELEASED_WITH_ADAPTERS = auto()  # its checkpoints hold LoRAs, one for each modality


@dataclass(frozen=True, kw_only=True)
class Architecture:
    """What llama.cpp's loader requires (src/models/*.cpp) and how it behaves, whichever tool wrote the GGUF."""

    name: str
    keys: tuple[str, ...] = ("attention.layer_norm_rms_epsilon",)  # beside those that every language model has
    norms: tuple[str, ...] = ("ffn_norm",)  # of each block, beside `attn_norm`
    head_norms: bool = False
    gated_query: bool = False
    fused_qkv: bool = False  # always; otherwise where the file has it
    optional_values: bool = False  # a full-attention layer may use its keys as values
    has_gate: bool = True  # a tensor of its own in the feed-forward layer
    fused_gate: bool = False  # the gate is the first half of `ffn_up`
    dense_beside_experts: bool = False
    sliding_period: int = 1  # the last of every so many layers has full attention, unless the file says otherwise
    recurrent_period: int = 0  # the same, where the other layers are recurrent
    always_ties: bool = False  # it has no place for a head
    has_rank_head: bool = False  # it loads `cls.output`
    may_attend_both_ways: bool = False  # it has no local or recurrent layers


@dataclass(frozen=True, kw_only=True)
class Tower(Generic[OwnSettings]):
    """A vision or audio encoder with its projection. Its settings' `parent` is the whole config."""

    sense: str  # `vision` or `audio`: its config is `{sense}_config`
    settings: type[OwnSettings]
    schema: Callable[[OwnSettings, Schema, int], None]  # also given the language model's hidden size
    gguf_names: Mapping[str, str]
    to_gguf: Callable[[OwnSettings, GgufModel], None]


@dataclass(frozen=True)
class Reranker:
    """A model that answers yes or no, released with a chat model's config. Only its name or its card tells it."""

    name: str  # a regular expression, in any letter case
    prompt: str  # the question that it was trained on, with `{query}` and `{document}`


@dataclass(frozen=True, kw_only=True)
class Family(Generic[OwnSettings]):
    name: str  # for people
    model_type: str  # of the language model
    wrappers: tuple[str, ...] = ()  # the types of the multimodal models that llama.cpp runs as this family
    causal_lm: str  # transformers' class for the language model alone
    traits: tuple[Trait, ...] = ()
    settings: type[OwnSettings]
    schema: Callable[[OwnSettings, Schema], None]  # knows nothing of llama.cpp
    architecture: Architecture
    gguf_names: Mapping[str, str] = field(default_factory=dict)  # beside the usual ones
    to_gguf: Callable[[OwnSettings, GgufModel], None]  # gets the renamed tensors; adds the keys and any views
    towers: tuple[Tower[Any], ...] = ()
    reranker: Reranker | None = None
