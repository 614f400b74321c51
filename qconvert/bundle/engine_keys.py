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
_WITHOUT_WINDOW = ("llama", "mistral3", "phi3", "qwen2", "qwen3", "qwen3moe")  # also in llama.cpp's src/models
# What Ollama 0.24 runs without llama.cpp, unless there is a projector (`OllamaEngineRequired` in fs/ggml/ggml.go).
OWN_ENGINE = (
    "bert", "deepseek2", "deepseekocr", "gemma3", "gemma3n", "gemma4", "glm4moelite", "glmocr", "gpt-oss", "gptoss",
    "laguna", "lfm2", "lfm2moe", "llama4", "mistral3", "mllama", "nemotron_h", "nemotron_h_moe", "nemotron_h_omni",
    "nomic-bert", "olmo3", "qwen25vl", "qwen3", "qwen35", "qwen35moe", "qwen3moe", "qwen3next", "qwen3vl", "qwen3vlmoe",
)  # fmt: skip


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


def engine_warnings(metadata: Mapping[str, Any]) -> list[str]:
    architecture = metadata["general.architecture"]
    scaling = metadata.get(f"{architecture}.rope.scaling.type")
    if architecture in OWN_ENGINE and scaling == "longrope":
        return ["Ollama 0.24 ignores LongRoPE for this family; llama.cpp and Ollama 0.30 apply it"]
    if architecture == "gemma3" and isinstance(metadata.get("gemma3.attention.sliding_window_pattern"), int):
        return ["Ollama 0.24 gives every sixth Gemma 3 layer full attention, unlike this model; 0.30 follows the file"]
    if architecture in _WITHOUT_YARN_FACTOR and scaling == "yarn":
        return ["Ollama 0.24 leaves out YaRN's attention factor for this family; llama.cpp and Ollama 0.30 apply it"]
    return []


def ignored_window(metadata: Mapping[str, Any]) -> int | None:
    """A sliding window that neither llama.cpp nor Ollama applies. Up to its length that makes no difference."""
    if (architecture := metadata["general.architecture"]) not in _WITHOUT_WINDOW:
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
