"""What an adapter does to a model, whichever program saved it. Names are those of the model in memory."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from qconvert.base.errors import Refusal, fold_names, refusal, show_shape
from qconvert.core.lowrank import LowRank
from qconvert.core.tensor import Tensor

MERGE_WITH_PEFT = "merge it with PEFT's `merge_and_unload()` on a 16-bit base, then give qconvert that folder"
USE_ITS_CONFIG = "use the `adapter_config.json` that was saved with these weights"
_SAVE_AGAIN = "save the adapter again, or use an earlier checkpoint"
GATHER_SHARDS = (
    "save again with the weights gathered from all ranks (FSDP's `FULL_STATE_DICT`), "
    "or join the checkpoint's shards with `accelerate merge-weights` or the trainer's own merger"
)


@dataclass(frozen=True)
class Lora:
    """A low-rank update to a module's weight."""

    module: str
    factors: LowRank  # [out, in] with the scale folded in; [tokens, width] for an embedding
    zero: bool
    kernel: tuple[int, ...] = ()  # a convolution's [in, k...], which the factors flatten
    embedding: bool = False
    magnitude: Tensor | None = None  # DoRA's
    by_column: bool = False  # whether the magnitudes belong to columns
    bias: Tensor | None = None  # added to the module's bias, with the scale folded in
    reaches_head: bool = False  # whether a tied head saw this embedding update too


@dataclass(frozen=True)
class ParameterLora:
    """PEFT's `target_parameters`. The keys name only the module, so it takes the base to find the parameter."""

    module: str
    depth: int  # of nesting among the module's wrappers; the deepest was applied first
    a: Tensor
    b: Tensor
    zero: bool


@dataclass(frozen=True)
class Saved:
    """A whole tensor that replaces the base's."""

    name: str
    tensor: Tensor
    trained: bool  # or else a frozen copy, such as PEFT saves of a resized embedding


@dataclass(frozen=True)
class Tokens:
    """Trained rows that replace those of an embedding or head."""

    module: str
    indices: list[int]
    rows: Tensor


@dataclass(frozen=True)
class Edits:
    loras: list[Lora] = field(default_factory=list)
    parameter_loras: list[ParameterLora] = field(default_factory=list)
    saved: list[Saved] = field(default_factory=list)
    tokens: list[Tokens] = field(default_factory=list)

    @property
    def sets_values(self) -> bool:
        """Whether anything that was trained replaces the base's values, and is not added to them."""
        return bool(self.tokens) or any(saved.trained for saved in self.saved)


def is_zero(*factors: Tensor) -> bool:
    """Whether one of them is all zeros. The first row settles it for a trained factor."""
    untrained = (factor for factor in factors if not factor.read(0, 1).any())
    return any(not any(factor.read(*tile).any() for tile in factor.tiles()) for factor in untrained)


def refuse_unused(modules: Mapping[str, Mapping[str, Tensor]], others: Sequence[str] = ()) -> None:
    """For the roles that `take` left behind."""
    if unused := [*others, *(f"{module}.{role}" for module, roles in modules.items() for role in roles)]:
        message = f"nothing in `adapter_config.json` accounts for {fold_names(unused)}"
        raise refusal("adapter-unused", message, USE_ITS_CONFIG)


def take(roles: dict[str, Tensor], module: str, role: str) -> Tensor:
    """Remove one of a module's tensors, which has to be there."""
    if role not in roles:
        raise incomplete(f"{module}.{role}")
    return roles.pop(role)


def incomplete(key: str) -> Refusal:
    return refusal("adapter-incomplete", f"the adapter lacks `{key}`", _SAVE_AGAIN)


def zero_scale(key: str, module: str = "") -> Refusal:
    updates = f"the update to `{module}`" if module else "every update"
    message = f"`{key}` in `adapter_config.json` is 0, which would multiply {updates} by zero"
    hint = "set it to the value used in training; verl's `model_merger` writes 0 when it lacks `lora_train_meta.json`"
    return refusal("adapter-scale", message, hint)


def show_pair(a: Tensor, b: Tensor) -> str:
    return f"{show_shape(a.shape)} and {show_shape(b.shape)}"


def misfit(module: str, found: str) -> Refusal:
    message = f"the adapter's tensors for `{module}` do not fit each other"
    return refusal("adapter-damaged", message, _SAVE_AGAIN, found=found)
