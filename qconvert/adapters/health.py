"""Adapters that are visibly broken: by training that diverged, or by saving one process's shard of a tensor."""

import math
from collections.abc import Collection, Mapping

import numpy as np

from qconvert.adapters.edits import GATHER_SHARDS, Edits, ParameterLora, is_zero
from qconvert.adapters.lora_config import LoraConfig
from qconvert.adapters.working_copy import WorkingCopy
from qconvert.base.errors import fold_names, refusal, show_shape
from qconvert.base.warning import warn
from qconvert.core.lowrank import LowRank
from qconvert.core.tensor import Tensor

Shape = tuple[int, ...]

# Sizes are the RMS of a tensor's entries. A language model's weights are 0.02 to 0.2, and a fine-tune changes them by
# a few hundredths of that. SmolLM2 diverges at a learning rate of 0.05, with a median update of 0.17, or 0.9 of its
# weights. A toy model may learn with such updates, so the median only warns.
_LARGEST_SIZE, _LARGEST_MEDIAN_SIZE = 1.0, 0.1
_LARGEST_RATIO, _LARGEST_MEDIAN_RATIO = 10.0, 0.5  # to the base's weights
_ALWAYS_PLAUSIBLE = 0.05  # below this the base is not read or downloaded, and weights near zero cannot mislead
_EMBEDDING_ROOM = 10.0  # an embedding's LoRA has a factor that starts at an RMS of 1
_SAMPLES, _SAMPLE_ROWS = 8, 8

_EARLIER_CHECKPOINT = (
    "use a checkpoint from before the loss rose, or train again with a lower learning rate; "
    "if the loss was sound, check the scale in `adapter_config.json`"
)


def refuse_implausible(edits: Edits, config: LoraConfig) -> None:
    """For an adapter without its base, which `judge_update` would measure against."""
    sizes = {lora.module: _size(lora.factors, lora.embedding) for lora in edits.loras}
    sizes |= {lora.module: _estimated_size(lora, config) for lora in edits.parameter_loras}
    if large := [module for module, size in sizes.items() if size > _LARGEST_SIZE]:
        message = f"training diverged: the update to {fold_names(large)} is far larger than a model's weights"
        expected = f"an RMS well under {_LARGEST_SIZE:g}"
        found = f"{max(sizes.values()):.3g}"
        raise refusal("adapter-diverged", message, _EARLIER_CHECKPOINT, expected=expected, found=found)
    if _typical(sizes.values(), config) > _LARGEST_MEDIAN_SIZE:
        warn(f"training may have diverged: most updates are as large as a model's weights; {_EARLIER_CHECKPOINT}")


def judge_update(model: WorkingCopy, name: str, update: LowRank, embedding: bool) -> float:
    """The size of an update to the tensor `name`, as a multiple of that tensor's; 0 if it is plainly small."""
    size = _size(update, embedding)
    ratio = _ratio(size, model.tensors[name]) if size > _ALWAYS_PLAUSIBLE else 0
    if ratio > _LARGEST_RATIO:
        message = f"training diverged: the update to {{}} is over {_LARGEST_RATIO:g} times the base's weights"
        model.fault(name, "adapter-diverged", message, _EARLIER_CHECKPOINT)
    return ratio


def warn_if_large(label: str, config: LoraConfig, ratios: list[float]) -> None:
    median = _typical(ratios, config)
    if _LARGEST_MEDIAN_RATIO < median <= _LARGEST_RATIO:
        warn(
            f"training may have diverged: the median update in `{label}` is {median:.1f} times the base's weights, "
            f"where a few hundredths are usual; {_EARLIER_CHECKPOINT}"
        )


def judge_replacement(model: WorkingCopy, name: str, values: Tensor, entries_per_value: int = 1) -> None:
    """For what sets the tensor `name` outright: saved weights, token rows, or DoRA's lengths of so many entries."""
    base = model.tensors[name]
    size = _sampled_size(values) / math.sqrt(entries_per_value)
    if _LARGEST_SIZE < size < math.inf and _ratio(size, base) > _LARGEST_RATIO:
        message = f"training diverged: the adapter makes {{}} over {_LARGEST_RATIO:g} times the base's weights"
        model.fault(name, "adapter-diverged", message, _EARLIER_CHECKPOINT)
    elif len(base.shape) > 1 and size == 0 and is_zero(values) and _sampled_size(base):
        hint = f"use an earlier checkpoint, or {GATHER_SHARDS}"
        model.fault(name, "adapter-zero", "all the values that the adapter sets in {} are zero", hint)


def refuse_shard(model: WorkingCopy, misfits: Mapping[str, Shape], updated: Collection[str]) -> None:
    """`misfits` has the shape of each update that is unlike its weight's.

    Tensor parallelism cuts one side of nearly every matrix by the same number. Another model differs in both sides,
    by uneven ratios, or in only a few matrices.
    """
    counts = {_shard_count(shape, model.tensors[name].shape) for name, shape in misfits.items()}
    if len(counts) != 1 or 0 in counts or 2 * len(misfits) <= len(updated):
        return
    (count,) = counts
    name, shape = next(iter(misfits.items()))
    message = (
        f"the adapter looks like one rank's shard of {count}: "
        f"it covers 1/{count} of the rows or columns of {fold_names(misfits)}"
    )
    hint = f"{GATHER_SHARDS}; if it was trained on one GPU, check that `{model.label}` is its base"
    expected = show_shape(model.tensors[name].shape)
    raise refusal("adapter-partitioned", message, hint, expected=expected, found=show_shape(shape))


def refuse_shard_of_rows(rows: int, tokens: int) -> None:
    """A shard has half of the rows or fewer, padding included. A vocabulary that was trimmed has fewer tokens too."""
    if rows < 0.6 * tokens:
        message = "the saved embedding or head looks like one rank's shard: it has rows for only part of the tokens"
        hint = f"{GATHER_SHARDS}; if the vocabulary was trimmed, save its tokenizer beside the adapter"
        raise refusal("adapter-partitioned", message, hint, expected=f"{tokens:,} rows", found=f"{rows:,}")


def _typical(sizes: Collection[float], config: LoraConfig) -> float:
    """The median. With `init_lora_weights=False` both factors start random, so their size says nothing of training."""
    return float(np.median(list(sizes))) if sizes and config.init_lora_weights is not False else 0


def _shard_count(part: Shape, whole: Shape) -> int:
    differing = [(have, need) for have, need in zip(part, whole, strict=False) if have != need]
    if len(part) != len(whole) or len(differing) != 1:
        return 0
    [(have, need)] = differing
    return 0 if need % have else need // have


def _size(update: LowRank, embedding: bool) -> float:
    return update.rms / _EMBEDDING_ROOM if embedding else update.rms


def _estimated_size(lora: ParameterLora, config: LoraConfig) -> float:
    """Without the base, neither the layout nor a pattern's scale is known. Unrelated factors give this size."""
    if config.rank_pattern or config.alpha_pattern or config.r <= 0:
        return 0
    scale = config.scale(lora.module, config.r, zero=True)
    return abs(scale) * math.sqrt(config.r) * _sampled_size(lora.a) * _sampled_size(lora.b)


def _ratio(size: float, weight: Tensor) -> float:
    return size / base_size if (base_size := _sampled_size(weight)) else 0


def _sampled_size(tensor: Tensor) -> float:
    starts = np.linspace(0, max(0, tensor.rows - _SAMPLE_ROWS), _SAMPLES, dtype=int).tolist()
    sample = np.concatenate([tensor.read(start, min(start + _SAMPLE_ROWS, tensor.rows)) for start in set(starts)])
    return math.sqrt(np.square(sample, dtype=np.float64).mean())
