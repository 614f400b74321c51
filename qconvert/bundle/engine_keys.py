"""Position settings that Ollama (model/models in 0.24) reads under its own keys, or applies in its own way."""

from collections.abc import Mapping
from typing import Any

# Without these, Ministral 3 loads and runs with its attention scaled wrongly. Later releases take either spelling.
_MISTRAL3 = {
    "rope.scaling.yarn_log_multiplier": "rope.scaling.mscale_all_dim",
    "rope.scaling.yarn_beta_fast": "rope.scaling.beta_fast",
    "rope.scaling.yarn_beta_slow": "rope.scaling.beta_slow",
    "attention.temperature_scale": "rope.scaling_beta",
}
_GEMMA3_LOCAL_BASE = 10000.0  # what the engine assumes
_WITHOUT_YARN_FACTOR = ("gemma3", "qwen3", "qwen3moe", "qwen35", "qwen35moe")


def own_spellings(metadata: Mapping[str, Any]) -> dict[str, Any]:
    """The keys to add."""
    architecture = metadata["general.architecture"]

    def stated(key: str) -> float | None:
        value = metadata.get(f"{architecture}.{key}")
        return float(value) if isinstance(value, int | float) else None

    keys: dict[str, float | None] = {}
    if architecture == "mistral3" and stated("rope.scaling.original_context_length"):
        keys = {own: stated(key) for key, own in _MISTRAL3.items()}
        keys["rope.scaling.mscale"] = 1.0 if keys["rope.scaling.mscale_all_dim"] else None  # as llama.cpp assumes
    elif architecture == "gemma3" and stated("rope.freq_base_swa") != _GEMMA3_LOCAL_BASE:
        keys = {"rope.local.freq_base": stated("rope.freq_base_swa")}
    return {f"{architecture}.{key}": value for key, value in keys.items() if value is not None and stated(key) is None}


def engine_notes(metadata: Mapping[str, Any]) -> list[str]:
    architecture = metadata["general.architecture"]
    if architecture in _WITHOUT_YARN_FACTOR and metadata.get(f"{architecture}.rope.scaling.type") == "yarn":
        return ["Ollama 0.24 leaves out YaRN's attention factor for this family; llama.cpp and Ollama 0.30 apply it"]
    return []


def short_context(metadata: Mapping[str, Any]) -> int | None:
    """For a LongRoPE model, the longest context in which a short chat runs as trained.

    transformers picks the factors by the length of the text. Ollama picks them by `num_ctx`, whose default grows
    with the GPU.
    """
    original, longest = (
        metadata.get(f"phi3.{key}") for key in ("rope.scaling.original_context_length", "context_length")
    )
    return original if isinstance(original, int) and isinstance(longest, int) and 0 < original < longest else None
