"""Rotary position embeddings: the configs of transformers 4 and 5, as llama.cpp's metadata and frequency tables."""

import math
from dataclasses import replace
from typing import Any

import numpy as np

from qconvert import views
from qconvert.families.config import Config
from qconvert.families.decoder import FULL, SLIDING
from qconvert.families.draft import Draft

# What every architecture can do. Dynamic scaling changes nothing up to the context length that the file states.
PLAIN = ("default", "dynamic", "linear", "yarn")
# What needs a table of divisors, one for each rotated pair. Only some architectures load those.
TABLES = ("llama3", "longrope")

_BETAS = {"beta_fast": 32.0, "beta_slow": 1.0}


def parameters(config: Config, layer_type: str | None = None) -> Config:
    """One flat level with `rope_type`, `rope_theta` and the scaling, wherever the config keeps them."""
    key = "rope_scaling" if config.values.get("rope_scaling") and not layer_type else "rope_parameters"
    level = config.section(key, {})
    if level.values.keys() & {FULL, SLIDING}:
        level = level.section(layer_type or FULL, {})
    elif layer_type:
        level = config.section("rope_scaling", {}) if layer_type == FULL else replace(level, values={})
        if config.values.get("rope_parameters"):
            raise config.invalid("rope_parameters", f"`{FULL}` and `{SLIDING}` parameters")
    values: dict[str, Any] = dict(level.values)
    if layer_type == FULL:
        values |= config.section("rope_scaling", {}).values
    if not values and layer_type in config.defaults.get("rope_parameters", {}):
        values = dict(config.get("rope_parameters")[layer_type])
    values["rope_type"] = values.get("rope_type", values.get("type", "default"))
    if "rope_theta" not in values:
        values["rope_theta"] = config.number("rope_local_base_freq" if layer_type == SLIDING else "rope_theta")
    if "partial_rotary_factor" not in values:
        values["partial_rotary_factor"] = config.optional_number("partial_rotary_factor") or 1.0
    if values["rope_type"] not in ("default", "linear", "dynamic", "proportional"):
        original = "original_max_position_embeddings"
        if config.get(original):
            values[original] = config.size(original)
        values.setdefault(original, config.size("max_position_embeddings"))
    return replace(level, values=values)


def write(rope: Config, draft: Draft, size: int, types: tuple[str, ...] = PLAIN, partial: bool = False) -> None:
    """`size` is how many of a head's values are rotated; only with `partial` may that be fewer than all."""
    if (kind := rope.get("rope_type")) not in types:
        raise rope.unsupported("rope_type", f"has only these kinds of RoPE: {', '.join(types)}")
    if not partial:
        rope.require("partial_rotary_factor", 1.0)
    draft.metadata["rope.freq_base"] = rope.number("rope_theta")
    if kind == "linear" or (kind == "proportional" and rope.get("factor") not in (None, 1)):
        draft.metadata.update({"rope.scaling.type": "linear", "rope.scaling.factor": rope.number("factor")})
    if kind == "yarn":
        _write_yarn(rope, draft)
    if kind == "llama3":
        _write_llama3(rope, draft, size)
    if kind == "longrope":
        _write_longrope(rope, draft, size)


def write_sliding(config: Config, draft: Draft) -> None:
    """Sliding layers have a base of their own, and llama.cpp never scales them."""
    rope = parameters(config, SLIDING)
    rope.require("rope_type", "default")
    rope.require("partial_rotary_factor", 1.0)
    draft.metadata["rope.freq_base_swa"] = rope.number("rope_theta")


def rotated_size(rope: Config, head_size: int) -> int:
    size = int(head_size * rope.number("partial_rotary_factor"))
    if size % 2 or not 0 < size <= head_size:
        raise rope.invalid("partial_rotary_factor", f"an even number of a head's {head_size} values")
    return size


def _write_yarn(rope: Config, draft: Draft) -> None:
    original = rope.size("original_max_position_embeddings")
    factor = rope.optional_number("factor") or draft.metadata["context_length"] / original
    rope.require("truncate", True)
    scaling = {"type": "yarn", "factor": factor, "original_context_length": original}
    # Only `mistral3`, which has the multiplier by now, reads the betas.
    multiplier = draft.metadata.get("rope.scaling.yarn_log_multiplier")
    for key, usual in _BETAS.items():
        if multiplier is None:
            rope.require(key, usual, None)
        if rope.get(key):
            scaling[f"yarn_{key}"] = rope.number(key)

    def magnitude(weight: float = 1.0) -> float:
        return 1 + 0.1 * weight * math.log(max(factor, 1))

    # What transformers multiplies queries and keys by, and what llama.cpp does by itself.
    mscale, all_dims = rope.optional_number("mscale"), rope.optional_number("mscale_all_dim")
    derived = magnitude(mscale) / magnitude(all_dims) if mscale and all_dims else magnitude()
    wanted, applied = rope.optional_number("attention_factor") or derived, magnitude() / magnitude(multiplier or 0)
    if not math.isclose(wanted, applied):
        scaling["attn_factor"] = wanted / applied
    draft.metadata.update({f"rope.scaling.{key}": value for key, value in scaling.items()})


def _write_llama3(rope: Config, draft: Draft, size: int) -> None:
    """Short waves stay, long ones slow down by `factor`, and those in between are blended."""
    low, high = rope.number("low_freq_factor"), rope.number("high_freq_factor")
    frequencies = rope.number("rope_theta") ** -(np.arange(0, size, 2) / size)
    turns = rope.size("original_max_position_embeddings") * frequencies / (2 * math.pi)
    kept = np.clip((turns - low) / (high - low), 0, 1) if high > low else turns >= low
    draft.put("rope_freqs.weight", views.constant(1 / ((1 - kept) / rope.number("factor") + kept)))


def _write_longrope(rope: Config, draft: Draft, size: int) -> None:
    original = rope.size("original_max_position_embeddings")
    factor = rope.optional_number("factor") or draft.metadata["context_length"] / original
    derived = math.sqrt(1 + math.log(max(factor, 1)) / math.log(max(original, 2)))
    draft.metadata["rope.scaling.original_context_length"] = original
    draft.metadata["rope.scaling.attn_factor"] = rope.optional_number("attention_factor") or derived
    for length in ("long", "short"):
        draft.put(f"rope_factors_{length}.weight", views.constant(rope.numbers(f"{length}_factor", size // 2)))
