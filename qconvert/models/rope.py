"""Rotary position embeddings, as transformers 4 and 5 spell and compute them."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from qconvert.models.settings import Settings, number, optional_number, optional_size, size, unchecked

SLIDING = "sliding_attention"
FULL = "full_attention"

_ORIGINAL_LENGTH = "original_max_position_embeddings"


class Rope(Settings):
    """One flat level with the type, the base and the scaling, wherever the config keeps them."""

    rope_type = unchecked()
    rope_theta = number()
    partial_rotary_factor = number()
    max_position_embeddings = size()
    original_max_position_embeddings = size()
    factor = number()
    attention_factor = optional_number()
    beta_fast = optional_number()
    beta_slow = optional_number()
    mscale = optional_number()
    mscale_all_dim = optional_number()
    low_freq_factor = number()
    high_freq_factor = number()
    long_factor = unchecked()
    short_factor = unchecked()

    @property
    def stretch(self) -> float:
        """How many times the original length the context is."""
        if self.values.get("factor"):
            return self.factor
        return self.max_position_embeddings / self.original_max_position_embeddings

    def rotated_size(self, head_size: int) -> int:
        rotated = int(head_size * self.partial_rotary_factor)
        if rotated % 2 or not 0 < rotated <= head_size:
            raise self.invalid("partial_rotary_factor", f"an even number of a head's {head_size} values")
        return rotated

    def magnitude(self) -> float:
        """What YaRN and LongRoPE multiply queries and keys by."""
        if self.attention_factor:
            return self.attention_factor
        if self.rope_type == "longrope":
            original = max(self.original_max_position_embeddings, 2)
            return math.sqrt(1 + math.log(max(self.stretch, 1)) / math.log(original))
        if self.mscale and self.mscale_all_dim:
            return self.yarn_magnitude(self.mscale) / self.yarn_magnitude(self.mscale_all_dim)
        return self.yarn_magnitude(1)

    def yarn_magnitude(self, weight: float) -> float:
        return 1 + 0.1 * weight * math.log(max(self.stretch, 1))

    def blended_divisors(self, rotated: int) -> NDArray[np.float64]:
        """For each pair: short waves stay, long ones slow down by `factor`, and those in between are blended."""
        low = self.low_freq_factor
        high = self.high_freq_factor
        frequencies = self.rope_theta ** -(np.arange(0, rotated, 2) / rotated)
        turns = self.original_max_position_embeddings * frequencies / (2 * math.pi)
        kept = np.clip((turns - low) / (high - low), 0, 1) if high > low else turns >= low
        return np.asarray(1 / ((1 - kept) / self.factor + kept), np.float64)


class RopeSettings(Settings):
    """The keys of a language model's config that describe its RoPE."""

    max_position_embeddings = size(2048)
    original_max_position_embeddings = optional_size()
    partial_rotary_factor = optional_number()
    rope_theta = number(1e4)
    rope_local_base_freq = number()
    rope_parameters = unchecked()

    def rope(self, layer_type: str | None = None) -> Rope:
        """`layer_type` is for families whose sliding and full layers differ."""
        level = self._stated_rope(layer_type)
        values: dict[str, Any] = dict(level.values)
        if layer_type == FULL:
            values |= self.section("rope_scaling", Settings).values
        if not values and (default := self.rope_parameters):
            values = dict(default.get(layer_type) or {}) if layer_type else dict(default)
        values.setdefault("rope_type", values.get("type", "default"))
        values["max_position_embeddings"] = self.max_position_embeddings
        if "rope_theta" not in values:
            values["rope_theta"] = self.rope_local_base_freq if layer_type == SLIDING else self.rope_theta
        if "partial_rotary_factor" not in values:
            values["partial_rotary_factor"] = self.partial_rotary_factor or 1.0
        if self.original_max_position_embeddings:
            values[_ORIGINAL_LENGTH] = self.original_max_position_embeddings
        values.setdefault(_ORIGINAL_LENGTH, self.max_position_embeddings)
        return Rope(values, level)

    def _stated_rope(self, layer_type: str | None) -> Settings:
        is_older = self.values.get("rope_scaling") and not layer_type
        level = self.section("rope_scaling" if is_older else "rope_parameters", Settings)
        if level.values.keys() & {FULL, SLIDING}:
            return level.section(layer_type or FULL, Settings)
        if layer_type and level.values:
            raise self.invalid("rope_parameters", f"`{FULL}` and `{SLIDING}` parameters")
        return self.section("rope_scaling", Settings) if layer_type == FULL else level


def without_axes(config: Mapping[str, Any]) -> dict[str, Any]:
    """The keys that turn RoPE over an image's time, height and width into plain RoPE."""
    changes = {}
    for key in ("rope_scaling", "rope_parameters"):
        if isinstance(stated := config.get(key), dict):
            kept = {name: value for name, value in stated.items() if not name.startswith("mrope")}
            changes[key] = {name: "default" if value == "mrope" else value for name, value in kept.items()}
    return changes
