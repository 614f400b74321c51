"""Adapters that are visibly broken: by training that diverged, or by saving one process's shard of the factors."""

import math
from collections.abc import Collection, Mapping

import numpy as np

from qconvert.adapters.edits import Edits, ParameterLora
from qconvert.adapters.lora_config import LoraConfig
from qconvert.base.dtypes import Floats
from qconvert.base.errors import fold_names, refusal
from qconvert.core.lowrank import LowRank
from qconvert.core.tensor import Tensor

# Sizes are the RMS of an update's entries. A language model's weights are about 0.02, and a fine-tune changes them by
# a few hundredths of that. An embedding's LoRA has a factor that starts at an RMS of 1, so it gets more room.
LARGEST_UPDATE = 1.0
LARGEST_RATIO = 10.0  # to the weights that it is added to
_EMBEDDING_ROOM = 10.0
_ALWAYS_PLAUSIBLE = 0.05  # below this the base is not read, and weights that start near zero cannot mislead
_SAMPLES, _SAMPLE_ROWS = 8, 8

EARLIER_CHECKPOINT = (
    "use a checkpoint from before the loss rose, or train again with a lower learning rate; "
    "if the loss was sound, check the scale in `adapter_config.json`"
)


def refuse_not_finite(tensors: Mapping[str, Tensor], edits: Edits) -> None:
    """Whole saved tensors are large, and are checked as they are written."""
    saved = {saved.tensor for saved in edits.saved}
    if broken := [key for key, tensor in tensors.items() if tensor not in saved and not _is_finite(tensor)]:
        message = f"training diverged: {fold_names(broken)} hold NaN or infinity"
        hint = "use a checkpoint from before the loss became NaN, or train again in bfloat16 or at a lower rate"
        raise refusal("not-finite", message, hint)


def refuse_implausible(edits: Edits, settings: LoraConfig) -> None:
    """For an adapter without its base, which `dwarfs` would measure against."""
    sizes = {lora.module: lora.factors.rms for lora in edits.loras if lora.factors.rms > _limit(lora.embedding)}
    for lora in edits.parameter_loras:
        if (size := _estimated_size(lora, settings)) > LARGEST_UPDATE:
            sizes[lora.module] = size
    if sizes:
        message = f"training diverged: the update to {fold_names(sizes)} is far larger than a model's weights"
        expected, found = f"an RMS well under {LARGEST_UPDATE:g}", f"{max(sizes.values()):.3g}"
        raise refusal("adapter-diverged", message, EARLIER_CHECKPOINT, expected=expected, found=found)


def dwarfs(update: LowRank, weight: Tensor, embedding: bool) -> bool:
    """Whether the update is far beyond what training does to `weight`, judged from a sample of its rows."""
    size = update.rms / _limit(embedding)
    if size < _ALWAYS_PLAUSIBLE:
        return False
    starts = np.linspace(0, max(0, weight.rows - _SAMPLE_ROWS), _SAMPLES, dtype=int).tolist()
    sample = np.concatenate([weight.read(start, min(start + _SAMPLE_ROWS, weight.rows)) for start in starts])
    return 0 < LARGEST_RATIO * _rms(sample) < size


def shard_count(misfits: Collection[tuple[tuple[int, ...], tuple[int, ...]]], updates: int) -> int:
    """Among how many processes an adapter was split, or 0. Each misfit is an update's shape and its weight's.

    Tensor parallelism cuts one side of nearly every matrix by the same number. Another model differs in both sides,
    by uneven ratios, or in only a few matrices.
    """
    counts = {_cut(*shapes) for shapes in misfits}
    return counts.pop() if len(counts) == 1 and 2 * len(misfits) > updates else 0


def _cut(part: tuple[int, ...], whole: tuple[int, ...]) -> int:
    differing = [(have, need) for have, need in zip(part, whole, strict=False) if have != need]
    if len(part) != len(whole) or len(differing) != 1:
        return 0
    count, rest = divmod(differing[0][1], differing[0][0])
    return 0 if rest else count


def _limit(embedding: bool) -> float:
    return LARGEST_UPDATE * (_EMBEDDING_ROOM if embedding else 1)


def _estimated_size(lora: ParameterLora, settings: LoraConfig) -> float:
    """Without the base, neither the layout nor a pattern's scale is known. Unrelated factors give this size."""
    if settings.ranks or settings.alphas or settings.r <= 0:
        return 0
    scale = settings.lora_alpha / (math.sqrt(settings.r) if settings.use_rslora else settings.r)
    first_rows = (_rms(factor.read(0, min(factor.rows, _SAMPLE_ROWS))) for factor in (lora.a, lora.b))
    return abs(scale) * math.sqrt(settings.r) * math.prod(first_rows)


def _is_finite(tensor: Tensor) -> bool:
    return all(np.isfinite(tensor.read(*tile)).all() for tile in tensor.tiles())


def _rms(values: Floats) -> float:
    return math.sqrt(np.square(values, dtype=np.float64).mean())
