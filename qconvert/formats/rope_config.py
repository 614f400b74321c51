"""A config's RoPE settings, in the spellings of transformers 4 and 5 (`modeling_rope_utils.py` in its source)."""

from collections.abc import Mapping
from typing import Any, TypeAlias

FULL, SLIDING = "full_attention", "sliding_attention"
KEYS = ("rope_parameters", "rope_scaling", "rope_theta", "rope_local_base_freq", "partial_rotary_factor")

# By the kind of layer. A model with one setting for all layers has only `FULL`.
Rope: TypeAlias = dict[str, dict[str, Any]]

_OLDER_TYPES = {"mrope": "default", "su": "longrope"}


def read_rope(config: Mapping[str, Any]) -> Rope:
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


def write_rope(config: dict[str, Any], rope: Rope) -> None:
    """In the spellings that `config` already has."""
    parameters = rope[FULL] if rope.keys() == {FULL} else rope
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


def _by_layer(section: Mapping[str, Any]) -> Rope:
    return {kind: _section(settings) for kind, settings in section.items() if isinstance(settings, dict)}
