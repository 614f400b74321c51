"""What `verify`, `inspect` and `diff` return. `dataclasses.asdict` of a report is its `--json` form."""

from dataclasses import dataclass, field
from typing import Literal, TypeAlias

from qconvert.base.errors import Problem

Kind: TypeAlias = Literal["model", "adapter", "gguf", "bundle"]


@dataclass(frozen=True)
class TensorKept:
    name: str
    update_kept: float
    noise: float  # the standard deviation that rounding alone gives `update_kept`
    rest: float  # what is neither base nor update, over what rounding to the tensor's type explains


@dataclass(frozen=True)
class MergeProof:
    verdict: str  # `merged`, or the name of the finding that says what went wrong
    update_kept: float
    noise: float
    rest_is_rounding: bool
    tensors: int  # how many adapted tensors were compared
    worst: list[TensorKept]  # the few furthest from 1, in units of their noise


@dataclass(frozen=True)
class Verification:
    path: str
    kind: Kind
    description: str  # what the thing really is, in one line
    ok: bool  # no finding is an error
    findings: list[Problem]
    not_checked: list[str]  # checks that could not be made, each with the reason
    update_kept: float | None = None  # with a base and an adapter
    merge: MergeProof | None = None
    logits_error: float | None = None  # with `run`: the relative RMS difference from bitsandbytes + PEFT


@dataclass(frozen=True)
class AdapterFacts:
    base: str | None  # the base that it names
    ranks: list[int]
    alpha: float | None
    targets: list[str]  # module names, without their layers
    saved_whole: list[str]  # tensors that replace the base's


@dataclass(frozen=True)
class Serving:
    """An estimate of the memory that llama.cpp needs, in bytes."""

    type: str  # of the weights
    context: int
    weights: int
    kv_cache: int
    total: int


@dataclass(frozen=True)
class Inspection:
    path: str
    kind: Kind
    description: str
    family: str | None  # the config's `model_type`, or the GGUF's architecture
    parameters: int  # the true count: packed values count one each, and their scales do not
    parameters_by_type: dict[str, int]  # by dtype, or by packing where packed
    bytes: int  # of the weight files
    adapter: AdapterFacts | None = None
    chat_template: str | None = None  # its source
    stop_tokens: list[str] = field(default_factory=list)
    output_bytes: dict[str, int] = field(default_factory=dict)  # such as `merge bf16` and `gguf q4_k_m`
    serving: Serving | None = None
    notes: list[str] = field(default_factory=list)  # what could not be told, and why


@dataclass(frozen=True)
class TensorDifference:
    name: str
    types: tuple[str, str]  # dtype or packing, on each side
    shapes: tuple[tuple[int, ...], tuple[int, ...]]
    relative_rms: float | None  # None if the shapes differ, or a value that is not finite is on one side only
    max_absolute: float | None


@dataclass(frozen=True)
class ConfigDifference:
    part: Literal["config", "tokenizer"]
    key: str
    first: str | None  # shortened for display; None where the key is absent
    second: str | None


@dataclass(frozen=True)
class Comparison:
    first: str
    second: str
    same: bool  # nothing below differs
    tolerance: float  # of relative RMS
    compared: int  # tensors on both sides
    largest_relative_rms: float  # over all of them, within the tolerance or not
    tensors: list[TensorDifference]  # those beyond the tolerance, worst first
    only_first: list[str]
    only_second: list[str]
    settings: list[ConfigDifference]
    notes: list[str] = field(default_factory=list)
