"""The records in which a family states its facts."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any, Generic, TypeVar

from qconvert.models.conversation import Conversation, Jinja
from qconvert.models.gguf_map import GgufModel
from qconvert.models.schema import Schema
from qconvert.models.settings import Settings

OwnSettings = TypeVar("OwnSettings", bound=Settings)


class Trait(Enum):
    """What transformers, PEFT or another loader does differently for some model types."""

    TIES_HEAD = auto()  # where the config does not say
    SCALES_TIED_HEAD = auto()  # it divides a tied head's input by the root of its width
    SCALES_EMBEDDING = auto()  # inside the embedding's module, where PEFT's LoRA sits
    WRAPPER_SCALES_LOGITS = auto()  # as its language model's own class would; most wrappers have a plain head
    WRAPPER_CAPS_LOGITS = auto()  # likewise
    NEEDS_BOS = auto()  # it writes nonsense without one
    OVERFLOWS_FLOAT16 = auto()
    HAS_CONV1D = auto()  # it stores matrices as [in, out]
    IS_ENCODER = auto()
    HAS_POOLER = auto()  # which its sequence classifier reads
    LOADS_MULTIMODAL_NAMES = auto()  # its text-only class finds its weights under the multimodal model's names
    RELEASED_WITH_ADAPTERS = auto()  # its checkpoints hold LoRAs, one for each modality
    HAS_OLDER_READERS = auto()  # transformers 4 and Ollama's importer know it, and read only the older RoPE keys
    SAME_IN_MLX = auto()  # for other models MLX-LM renames, stacks, transposes or shifts weights as it converts them
    HAS_ODD_LINEAR_LAYERS = auto()  # names do not tell which of its weights `load_in_4bit` packs
    HAD_LINEAR_EXPERTS = auto()  # in transformers 4, its router was an `nn.Linear` like its experts
    EXPERTS_INPUT_FIRST = auto()  # its stacks are [experts, in, out]
    EXPERTS_FLAGGED_INPUT_FIRST = auto()  # and PEFT is told so
    EXPERTS_INTERLEAVED = auto()  # the rows of the gate and of the up projection alternate
    EXPERTS_TURNED_IF_OBLONG = auto()  # transformers transposes its oblong stacks on loading, and not its square ones


class Quirk(Enum):
    """What llama.cpp, or Ollama 0.24 (its model/models), does differently for some architectures."""

    IGNORES_WINDOW = auto()  # in both: no layer's attention slides
    OLLAMA_OWN_ENGINE = auto()  # it runs without llama.cpp unless there is a projector (`OllamaEngineRequired`)
    OLLAMA_IGNORES_YARN_FACTOR = auto()
    OLLAMA_IGNORES_SLIDING_PERIOD = auto()
    OLLAMA_LOADS_ONE_ROPE_TABLE = auto()  # its llama.cpp lacks the names of LongRoPE's two (src/llama-arch.cpp)
    OLLAMA_LOADS_NO_PROJECTOR = auto()  # one sends the model to an old llama.cpp, which does not know it
    OLLAMA_LOADS_NO_DRAFT_LAYER = auto()
    OLLAMA_FORCES_RENDERER = auto()  # whatever the Modelfile says, and then it ignores TEMPLATE (server/create.go)
    OLLAMA_READS_EOT = auto()
    OLLAMA_CUTS_UP_RUNS = auto()  # of white space, where those are user-defined tokens
    OLLAMA_CONVERTS_ADAPTERS = auto()  # `ConvertAdapter` in convert/convert.go
    OLLAMA_POOLS = auto()  # by `pooling_type`, scaling no RoPE; for other models it gives the last token's state
    OLLAMA_CANNOT_EMBED = auto()


@dataclass(frozen=True)
class Renderer:
    """One of Ollama's built-in renderers (model/renderers), as far as is needed to say what it makes of our probes."""

    name: str
    parsers: Mapping[bool, str]  # by whether the bundle thinks
    prompt: Callable[[Jinja, Conversation], str | None]
    limit: str  # what it does differently with tools that the probes do not show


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
    is_70b: Callable[[int, int, int], bool] | None = None  # given the layers, the heads and the key-value heads
    merges_pieces: bool = False  # its SentencePiece vocabulary is run by its merges, and always gets a BOS
    visible_tokens: tuple[str, ...] = ()  # special tokens that its parsers must see in generated text
    quirks: tuple[Quirk, ...] = ()
    renderers: tuple[Renderer, ...] = ()  # the first serves a model without a chat template
    # Keys that Ollama reads under other names, given a function that gives a key's number if the file has one.
    ollama_keys: Callable[[Callable[[str], float | None]], Mapping[str, float | None]] | None = None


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
    amend_config: Callable[[dict[str, Any]], None] | None = None  # edits the config.json of a merged folder
    reranker: Reranker | None = None
