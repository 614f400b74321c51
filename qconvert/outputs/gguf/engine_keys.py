"""Position settings that Ollama (model/models in 0.24) reads under its own keys, or applies in its own way."""

from collections.abc import Mapping
from typing import Any

from qconvert.models import registry
from qconvert.models.family import Quirk


def own_spellings(metadata: Mapping[str, Any]) -> dict[str, Any]:
    """The keys to add."""
    architecture = metadata["general.architecture"]

    def stated(key: str) -> float | None:
        value = metadata.get(f"{architecture}.{key}")
        return float(value) if isinstance(value, int | float) else None

    own_keys = registry.architecture(architecture).ollama_keys
    keys = own_keys(stated) if own_keys else {}
    return {f"{architecture}.{key}": value for key, value in keys.items() if value is not None and stated(key) is None}


def engine_warnings(metadata: Mapping[str, Any]) -> list[str]:
    architecture = metadata["general.architecture"]
    scaling = metadata.get(f"{architecture}.rope.scaling.type")
    if registry.has_quirk(architecture, Quirk.OLLAMA_OWN_ENGINE) and scaling == "longrope":
        return ["Ollama 0.24 ignores LongRoPE for this family; llama.cpp and Ollama 0.30 apply it"]
    has_own_period = isinstance(metadata.get(f"{architecture}.attention.sliding_window_pattern"), int)
    if registry.has_quirk(architecture, Quirk.OLLAMA_IGNORES_SLIDING_PERIOD) and has_own_period:
        usual = registry.architecture(architecture).sliding_period
        return [f"Ollama 0.24 gives every {usual}th layer full attention, unlike this model; 0.30 follows the file"]
    if registry.has_quirk(architecture, Quirk.OLLAMA_IGNORES_YARN_FACTOR) and scaling == "yarn":
        return ["Ollama 0.24 leaves out YaRN's attention factor for this family; llama.cpp and Ollama 0.30 apply it"]
    return []


def ignored_window(metadata: Mapping[str, Any]) -> int | None:
    """A sliding window that neither llama.cpp nor Ollama applies. Up to its length that makes no difference."""
    architecture = metadata["general.architecture"]
    if not registry.has_quirk(architecture, Quirk.IGNORES_WINDOW):
        return None
    return length_inside_context(architecture, metadata, "attention.sliding_window")


def window_warning(window: int, option: str) -> str:
    return (
        f"llama.cpp and Ollama do not apply this model's sliding window: they match the trained model for the first "
        f"{window:,} tokens of a text, and attend further back after that; `{option}` keeps texts that short"
    )


def length_inside_context(architecture: str, metadata: Mapping[str, Any], key: str) -> int | None:
    """The length under `key`, if it is shorter than the context."""
    length, longest = (metadata.get(f"{architecture}.{name}") for name in (key, "context_length"))
    return length if isinstance(length, int) and isinstance(longest, int) and 0 < length < longest else None
