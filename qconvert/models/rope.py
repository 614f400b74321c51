"""Rotary position embeddings, as transformers 4 and 5 spell and compute them."""

import math
from collections.abc import Mapping
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from qconvert.models.settings import Settings, number, optional_number, optional_size, size, unchecked

SLIDING = "sliding_attention"
FULL = "full_attention"

KEYS = ("rope_parameters", "rope_scaling", "rope_theta", "rope_local_base_freq", "partial_rotary_factor")

# By the kind of layer. A model with one setting for all layers has only `FULL`.
RopeByLayer: TypeAlias = dict[str, dict[str, Any]]

_OLDER_TYPES = {"mrope": "default", "su": "longrope"}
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
        level = self.section("rope_scaling" if self.values.get("rope_scaling") else "rope_parameters", Settings)
        parameters = self.section("rope_parameters", Settings).values
        if layer_type and parameters and not parameters.keys() & {FULL, SLIDING}:
            raise self.invalid("rope_parameters", f"`{FULL}` and `{SLIDING}` parameters")
        usual = {} if level.values else {"rope_parameters": self.rope_parameters}
        values = read_rope({**self.values, **usual}).get(layer_type or FULL, {"rope_type": "default"})
        values["max_position_embeddings"] = self.max_position_embeddings
        if "rope_theta" not in values:
            values["rope_theta"] = self.rope_local_base_freq if layer_type == SLIDING else self.rope_theta
        if "partial_rotary_factor" not in values:
            values["partial_rotary_factor"] = self.partial_rotary_factor or 1.0
        if self.original_max_position_embeddings:
            values[_ORIGINAL_LENGTH] = self.original_max_position_embeddings
        values.setdefault(_ORIGINAL_LENGTH, self.max_position_embeddings)
        return Rope(values, level)


def without_axes(config: Mapping[str, Any]) -> dict[str, Any]:
    """The keys that turn RoPE over an image's time, height and width into plain RoPE."""
    changes = {}
    for key in ("rope_scaling", "rope_parameters"):
        if isinstance(stated := config.get(key), dict):
            kept = {name: value for name, value in stated.items() if not name.startswith("mrope")}
            changes[key] = {name: "default" if value == "mrope" else value for name, value in kept.items()}
    return changes


def read_rope(config: Mapping[str, Any]) -> RopeByLayer:
    """Only what the config states, and `rope_type`."""
    parameters, scaling = (_section(config.get(key)) for key in ("rope_parameters", "rope_scaling"))
    if layered := _by_layer(scaling) or _by_layer(parameters):
        rope = layered if _by_layer(scaling) else layered | {FULL: layered.get(FULL, {}) | scaling}
    else:
        rope = {FULL: {key: value for key, value in parameters.items() if key in KEYS or not scaling} | scaling}
    if config.get("rope_local_base_freq"):
        rope.setdefault(SLIDING, {"rope_theta": config["rope_local_base_freq"]})
    for key in ("rope_theta", "partial_rotary_factor"):
        if config.get(key) is not None:
            rope.setdefault(FULL, {}).setdefault(key, config[key])
    for settings in rope.values():
        older = settings.pop("type", "default")
        kind = str(settings.get("rope_type", older))
        settings["rope_type"] = _OLDER_TYPES.get(kind, kind)
    return rope


def as_parameters(rope: RopeByLayer) -> dict[str, Any]:
    """As transformers 5 spells `rope_parameters`."""
    return rope[FULL] if rope.keys() == {FULL} else rope


def write_rope(config: dict[str, Any], rope: RopeByLayer) -> None:
    """In the spellings that `config` already has."""
    parameters = as_parameters(rope)
    is_newer = bool(config.get("rope_parameters"))
    if is_newer:
        config["rope_parameters"] = parameters
    if not is_newer or "rope_theta" in config or config.get("rope_scaling"):
        config |= {"rope_scaling": None} | older_rope_keys(parameters)


def older_rope_keys(rope: Mapping[str, Any]) -> dict[str, Any]:
    """transformers 5 saves only `rope_parameters`. Older readers ignore that, and silently take their defaults."""
    full, sliding = rope.get(FULL, rope), rope.get(SLIDING, {})
    if not (isinstance(full, dict) and isinstance(sliding, dict)):
        return {}
    scaling = dict(full)
    keys = {key: scaling.pop(key) for key in ("rope_theta", "partial_rotary_factor") if key in scaling}
    if "rope_theta" in sliding:
        keys["rope_local_base_freq"] = sliding["rope_theta"]
    kind = scaling.get("rope_type", "default")
    if kind != "default" or "mrope_section" in scaling:  # Ollama looks for `linear` under the oldest key only
        keys["rope_scaling"] = scaling | ({"type": kind} if kind == "linear" else {})
    return keys


def _section(value: object) -> dict[str, Any]:
    return {key: item for key, item in value.items() if item is not None} if isinstance(value, dict) else {}


def _by_layer(section: Mapping[str, Any]) -> RopeByLayer:
    return {kind: _section(settings) for kind, settings in section.items() if isinstance(settings, dict)}
