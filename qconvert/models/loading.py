"""A folder's weights as transformers would hold them, which for some packings depends on the model."""

import re
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from qconvert.base.errors import Problem, Refusal, refuse_errors
from qconvert.core.checkpoint import Checkpoint
from qconvert.core.tensor import Tensor
from qconvert.inputs import packings
from qconvert.inputs.folder import Weights, read_config, read_weights
from qconvert.inputs.packings.claims import unsupported
from qconvert.inputs.packings.config import quantization_method
from qconvert.models import registry
from qconvert.models.family import Trait
from qconvert.models.text_only import is_multimodal

if TYPE_CHECKING:
    from qconvert.inputs.hub import Repo

_CONV1D_WEIGHT = re.compile(r"\.(c_attn|q_attn|c_proj|c_fc)\.weight$")


def open_checkpoint(folder: Path, label: str, repo: "Repo | None" = None) -> Checkpoint:
    """The model in `folder`, with packed tensors ready to unpack. `repo` supplies files that are not there yet."""
    config = read_config(folder, label)
    packings.check_method(config)
    weights = read_weights(folder, repo)
    refuse_errors(weights.errors)
    if weights.metadata.get("format") == "mlx":
        check_mlx_layout(config)
    tensors, problems = unpack(weights, config)
    refuse_errors(problems)
    return Checkpoint(label, folder, config, tensors, weights.metadata, weights.files)


def unpack(weights: Weights, config: dict[str, Any]) -> tuple[dict[str, Tensor], list[Problem]]:
    try:
        if quantization_method(config) == "mlx":
            check_mlx_layout(config)
    except Refusal as refused:
        return {}, list(refused.problems)
    return packings.unpack(weights.stored, config, partial(is_conv1d, config))


def check_mlx_layout(config: dict[str, Any]) -> None:
    """Refuse an MLX model, packed or not, whose weights may not be transformers' own."""
    if is_multimodal(config) or not registry.has_trait(config, Trait.SAME_IN_MLX):
        raise unsupported(f"MLX's layout of a `{config.get('model_type')}` model")


def is_conv1d(config: dict[str, Any], name: str) -> bool:
    """Whether this weight is stored as [in, out] when it is a float."""
    levels = (level for level in (config, *config.values()) if isinstance(level, dict))
    return bool(_CONV1D_WEIGHT.search(name)) and any(registry.has_trait(level, Trait.HAS_CONV1D) for level in levels)
