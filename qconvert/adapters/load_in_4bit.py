"""Which weights transformers packs under `load_in_4bit`: those of its plain linear layers, but for the head.

A file does not say what class a layer is, so this goes by names. `tests/acceptance/test_sources.py` holds the rules
against every text-generating architecture in transformers.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, TypeAlias

from qconvert.base.dtypes import TORCH_NAMES
from qconvert.base.errors import Refusal, refusal
from qconvert.core import views
from qconvert.core.checkpoint import Checkpoint
from qconvert.core.tensor import Tensor
from qconvert.inputs.packings.simulated import RoundTrip, cast
from qconvert.models import anatomy, registry
from qconvert.models.family import Trait
from qconvert.models.loading import is_conv1d
from qconvert.models.names import EMBEDDING_MODULES

# A mixture's routers and experts: transformers 5 leaves them `float`, and in transformers 4 they were `linear` layers.
Experts: TypeAlias = Literal["float", "linear", "unknown"]

# Each pattern matches the end of a module's name.
# Beside the one that `anatomy` names: a classifier's, and those of models that the registry does not list.
_HEAD = r"(^|\.)(lm_head|score|output_projection|(lm_head|predictions)\.decoder)|^output"
_EMBEDDING = (
    rf"(^|\.)({'|'.join(EMBEDDING_MODULES)}|embed(_tokens_per_layer|_positions)?|(\w+_)?(?<!patch_)embeddings?(_table)?"
    r"|\w+_embed|\w+_emb|shared|wpe|relative_attention_bias)"
)
# torch's attention has a subclass of its own.
_NOT_LINEAR = re.compile(rf"({_EMBEDDING}|\.head\.attention\.out_proj)$")
_MIXTURE = re.compile(r"\.(gate|router|router\.layer|experts\.\d+\.\w+)$")


@dataclass(frozen=True)
class FourBit:
    """How a base was loaded: the arguments of `BitsAndBytesConfig` that decide its values."""

    quant_type: str = "nf4"
    double_quant: bool = False
    skip_modules: tuple[str, ...] | None = None  # None: transformers' default, which is the head
    dtype: str | None = None  # that it was loaded in; None: as stored
    experts: Experts = "float"

    def __str__(self) -> str:
        return self.quant_type + (" with double quantization" if self.double_quant else "")


def simulate(checkpoint: Checkpoint, four_bit: FourBit) -> Checkpoint:
    """The float checkpoint, as transformers and bitsandbytes give it back."""
    config = checkpoint.config
    check_model(config)
    floats = _floats(checkpoint)
    packed = packed_names(checkpoint, four_bit)
    tensors = dict(checkpoint.tensors)
    # A float32 release loses bits in its other weights too. From one 16-bit type to the other, next to none do.
    if four_bit.dtype in ("BF16", "F16") and all(floats[name].dtype == "F32" for name in packed):
        kept = registry.KEPT_IN_FLOAT32.get(str(config.get("model_type")))
        for name, tensor in floats.items():
            module, _, role = name.rpartition(".")
            if role in ("weight", "bias") and not (kept and module.endswith(kept)):
                tensors[name] = cast(tensor, four_bit.dtype)
    for name in packed:
        tensors[name] = _round_trip(floats[name], four_bit, is_conv1d(config, name))
    return replace(checkpoint, tensors=tensors)


def packed_names(checkpoint: Checkpoint, four_bit: FourBit) -> list[str]:
    matrices = [name for name, tensor in _floats(checkpoint).items() if len(tensor.shape) == 2]
    with_experts = four_bit.experts != "float" and any(".experts." in name for name in checkpoint.tensors)
    are_experts_known = four_bit.experts == "linear" and registry.has_trait(checkpoint.config, Trait.HAD_LINEAR_EXPERTS)
    if with_experts and not are_experts_known:
        raise _unknown_layers(checkpoint.config)
    return packed_weights(matrices, checkpoint.config, four_bit.skip_modules, with_experts)


def _floats(checkpoint: Checkpoint) -> dict[str, Tensor]:
    return {name: tensor for name, tensor in checkpoint.tensors.items() if tensor.size and tensor.dtype in TORCH_NAMES}


def _round_trip(weight: Tensor, four_bit: FourBit, is_transposed: bool) -> Tensor:
    if is_transposed:
        return views.transpose(_round_trip(views.transpose(weight), four_bit, is_transposed=False))
    if four_bit.dtype and four_bit.dtype != weight.dtype:
        weight = cast(weight, four_bit.dtype)
    return RoundTrip(weight, four_bit.double_quant, four_bit.quant_type)


def can_simulate(config: dict[str, Any]) -> bool:
    return not registry.has_trait(config, Trait.HAS_ODD_LINEAR_LAYERS)


def check_model(config: dict[str, Any]) -> None:
    if not can_simulate(config):
        raise _unknown_layers(config)


def _unknown_layers(config: dict[str, Any]) -> Refusal:
    message = f"qconvert cannot tell which layers of a `{config.get('model_type')}` model 4-bit training quantized"
    hint = (
        "load it with `load_in_4bit` as in training, call `save_pretrained`, and give that folder as `--base`; "
        "or merge into the 16-bit weights with `--no-simulate-nf4`"
    )
    return refusal("simulate-nf4", message, hint)


def packed_weights(
    matrices: Sequence[str], config: dict[str, Any], skip_modules: Sequence[str] | None, with_experts: bool = False
) -> list[str]:
    """As in transformers, a list of modules to skip replaces the default one, which holds the head."""
    skipped = [] if skip_modules is None else [_module_pattern(pattern) for pattern in skip_modules]
    if skip_modules is None or anatomy.ties_head(config, is_head_stored=True):
        head = re.escape(anatomy.usual_head_name(config).removesuffix(".weight"))
        skipped.append(re.compile(rf"({_HEAD}|^{head})$"))
    if suffix := registry.KEPT_IN_FLOAT32.get(str(config.get("model_type"))):
        skipped.append(re.compile(re.escape(suffix) + "$"))

    def is_packed(module: str) -> bool:
        if _NOT_LINEAR.search(module) or (_MIXTURE.search(module) and not with_experts):
            return False
        return not any(skip.search(name) for skip in skipped for name in (module, _unwrapped(module)))

    return [name for name in matrices if name.endswith(".weight") and is_packed(name.removesuffix(".weight"))]


def _unwrapped(name: str) -> str:
    """Wrappers differ between the names in memory, which a skip list uses, and those on disk."""
    return ".".join(part for part in name.split(".") if part not in ("model", "vision_model")) or name


def _module_pattern(pattern: str) -> re.Pattern[str]:
    """A regular expression for a module or any of its parents, or the plain end of a module's name."""
    plain = _unwrapped(pattern).rstrip(".")
    try:
        return re.compile(rf"(^|\.)({plain})(\.|$)|{re.escape(plain)}$")
    except re.error as error:
        raise refusal("simulate-nf4", f"`{pattern}` is not a module name or pattern: {error}", "correct it") from error
