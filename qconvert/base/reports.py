"""What the writing commands return. `dataclasses.asdict` of a report is its `--json` form."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TypeAlias

# Called with the bytes written so far and the total, from the calling thread.
Progress: TypeAlias = Callable[[int, int], None]


@dataclass(frozen=True)
class PlannedTensor:
    name: str
    type: str
    shape: tuple[int, ...]
    bytes: int
    file: str


@dataclass(frozen=True)
class Variant:
    """One model among the outputs: there are several when several types are asked for."""

    name: str
    files: list[str]
    bytes: int
    bits_per_weight: float
    update_kept: float | None  # None if nothing was merged, or on a dry run


@dataclass(frozen=True)
class Conversion:
    output: str
    base: str
    adapters: list[str]
    dry_run: bool
    tensors: list[PlannedTensor]
    bytes: int  # of every file
    seconds: float
    variants: list[Variant]
    update_kept: float | None  # of the variant furthest from 1
    notes: list[str] = field(default_factory=list)
    next_steps: list[str] = field(default_factory=list)  # commands to run
    warnings: list[str] = field(default_factory=list)
    replaces: list[str] = field(default_factory=list)  # the files of an earlier output that went, or would go
    tokenizer_from: str | None = None  # the input whose tokenizer was used
    template_from: str | None = None  # the input whose chat template was used
