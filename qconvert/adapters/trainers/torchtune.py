"""torchtune's export to PEFT's format, from models/convert_weights.py and training/checkpointing/ in 0.6.1.

RoPE turns pairs of a head's rows. transformers pairs each row of the first half with one of the second. torchtune pairs
neighbours, so it reorders `q_proj` and `k_proj` as it loads them, and the export reorders their B back. It has two
slips, which are undone here: DoRA's magnitudes stay in torchtune's order, and B is reordered for every family.
"""

import re
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from qconvert.adapters.edits import Lora
from qconvert.base.warning import warn
from qconvert.core import views
from qconvert.core.tensor import Tensor
from qconvert.inputs.location import Location

_OWN_FORMAT = re.compile(r"adapter_(model|[0-9]+)\.pt")  # the same adapter under torchtune's names, for resuming
_EPOCH = re.compile(r"epoch_[0-9]+")

# All that the recipes write. They never write `use_dora`, but people add it so that PEFT can load the adapter.
_KEYS = {"r", "lora_alpha", "target_modules", "peft_type"}
_OPTIONAL_KEYS = {"base_model_name_or_path", "use_dora"}
# Trained in transformers' order: models/{qwen2,qwen3}/_convert_weights.py load them unchanged.
_NEVER_REORDERED = ("qwen2", "qwen3", "qwen3_moe")
_HEAD_COUNTS = {"q_proj": "num_attention_heads", "k_proj": "num_key_value_heads"}
_SAMPLED_HEADS = 4


def has_own_format(file_names: Iterable[str]) -> bool:
    return any(map(_OWN_FORMAT.fullmatch, file_names))


def is_export(config: dict[str, Any]) -> bool:
    return config.keys() - _OPTIONAL_KEYS == _KEYS


def as_trained(lora: Lora, weight: Tensor, text_config: dict[str, Any], place: Location | None) -> Lora:
    """An exported update to `weight`, with its rows in that weight's order."""
    heads = text_config.get(_HEAD_COUNTS.get(lora.module.rpartition(".")[2], ""))
    if not isinstance(heads, int) or heads < 1 or weight.rows % (2 * heads) or weight.shape != lora.factors.shape:
        return lora
    # For each of transformers' rows, its place in torchtune.
    places = np.arange(weight.rows).reshape(heads, -1, 2).transpose(0, 2, 1).ravel()
    if text_config.get("model_type") in _NEVER_REORDERED:
        if place and (_EPOCH.fullmatch(place.folder.name) or has_own_format(place.files())):
            return replace(lora, factors=lora.factors.take_rows(np.argsort(places)))
        warn(  # people who write a config by hand give it the same few keys
            "if torchtune wrote this adapter, it reordered `q_proj` and `k_proj` wrongly for this model: "
            "put its `adapter_model.pt` beside the adapter, and that is undone"
        )
        return lora
    sampled = places[: _SAMPLED_HEADS * weight.rows // heads]
    if lora.magnitude and _needs_reordering(lora.magnitude, weight, sampled):
        return replace(lora, magnitude=views.take_rows(lora.magnitude, places))
    return lora


def _needs_reordering(magnitude: Tensor, weight: Tensor, places: NDArray[np.intp]) -> bool:
    """Magnitudes start as the lengths of the base's rows and stay near them, which shows a file that was repaired."""
    lengths = np.linalg.norm(weight.read(0, len(places)), axis=1)
    magnitudes = magnitude.array()
    return bool(np.linalg.norm(magnitudes[places] - lengths) <= np.linalg.norm(magnitudes[: len(places)] - lengths))
