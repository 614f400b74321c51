"""Where llama.cpp or Ollama treats positions unlike transformers: RoPE scaling and sliding windows.

LongRoPE has two tables of factors. transformers picks one by the length of the text. llama.cpp picks by the size of
its context, and so Ollama by `num_ctx`, whose default grows with the GPU.
"""

from collections.abc import Container, Mapping, MutableMapping
from typing import Any

from qconvert.base.errors import refusal
from qconvert.base.warning import warn
from qconvert.core.tensor import Tensor
from qconvert.models import registry
from qconvert.models.family import Quirk
from qconvert.outputs.gguf.keys import ARCHITECTURE, has_quirk, own_key, stated

_SHORT = "rope_factors_short.weight"
_LONG = "rope_factors_long.weight"
_ONLY = "rope_freqs.weight"
_SCALING = "rope.scaling.type"
_ORIGINAL = "rope.scaling.original_context_length"


def short_context(metadata: Mapping[str, Any], tensors: Container[str]) -> int | None:
    """For a LongRoPE model, the longest context in which a short text runs as trained."""
    if _SHORT in tensors and _LONG in tensors:
        return _inside_context(metadata, _ORIGINAL)
    if _has_one_table(metadata, tensors) and not _inside_context(metadata, _ORIGINAL):
        return int(stated(metadata, _ORIGINAL))
    return None


def keep_one_table(metadata: MutableMapping[str, Any], tensors: dict[str, Tensor], num_ctx: int | None) -> list[str]:
    """Where Ollama cannot load both tables, keep the one for `num_ctx`. Returns the note that says so."""
    if _has_one_table(metadata, tensors):
        _check_kept_table(metadata, num_ctx)
    if not (has_quirk(metadata, Quirk.OLLAMA_LOADS_ONE_ROPE_TABLE) and _SHORT in tensors and _LONG in tensors):
        return []
    original = short_context(metadata, tensors)
    long_table = tensors.pop(_LONG)
    tensors[_ONLY] = tensors.pop(_SHORT)
    metadata[own_key(metadata, _SCALING)] = "none"
    if not original:  # no text is long enough for the other table, so nothing is lost
        metadata.pop(own_key(metadata, _ORIGINAL), None)
    elif num_ctx and num_ctx > original:
        tensors[_ONLY] = long_table
    else:  # the short table was never trained beyond this
        metadata[own_key(metadata, "context_length")] = original
    return ["the copy keeps one of LongRoPE's two tables, since Ollama 0.24 cannot load both"]


def _has_one_table(metadata: Mapping[str, Any], tensors: Container[str]) -> bool:
    """As `keep_one_table` leaves a model. It is the long table if the context exceeds the original one."""
    return _ONLY in tensors and stated(metadata, _SCALING) == "none" and isinstance(stated(metadata, _ORIGINAL), int)


def _check_kept_table(metadata: Mapping[str, Any], num_ctx: int | None) -> None:
    original = stated(metadata, _ORIGINAL)
    is_long = _inside_context(metadata, _ORIGINAL) is not None
    lengths = "more than" if is_long else "up to"
    message = f"this GGUF has only LongRoPE's table for texts of {lengths} {original} tokens"
    hint = "for the other table, bundle the model's Hugging Face folder, or its file from `qconvert gguf`"
    if num_ctx and (num_ctx > original) != is_long:
        raise refusal("ollama-parameter", f"{message}, and `num_ctx` is {num_ctx}", hint)
    if is_long and not num_ctx:
        warn(f"{message}; {hint}")


def warn_of_ignored_window(metadata: Mapping[str, Any], option: str, context: int | None = None) -> None:
    """Up to the window's length it makes no difference. `option`, followed by a length, sets `context`."""
    window = has_quirk(metadata, Quirk.IGNORES_WINDOW) and _inside_context(metadata, "attention.sliding_window")
    if window and not (context and context <= window):
        warn(
            "llama.cpp and Ollama do not apply this model's sliding window: they match the trained model for the first "
            f"{window:,} tokens of a text, and attend further back after that; `{option}{window}` keeps texts so short"
        )


def engine_warning(metadata: Mapping[str, Any]) -> str | None:
    """What Ollama's own engine (model/models in 0.24) applies in its own way."""
    scaling = stated(metadata, _SCALING)
    if has_quirk(metadata, Quirk.OLLAMA_OWN_ENGINE) and scaling == "longrope":
        return "Ollama 0.24 ignores LongRoPE for this family; llama.cpp and Ollama 0.30 apply it"
    has_own_period = isinstance(stated(metadata, "attention.sliding_window_pattern"), int)
    if has_quirk(metadata, Quirk.OLLAMA_IGNORES_SLIDING_PERIOD) and has_own_period:
        usual = registry.architecture(metadata[ARCHITECTURE]).sliding_period
        return f"Ollama 0.24 gives every {usual}th layer full attention, unlike this model; 0.30 follows the file"
    if has_quirk(metadata, Quirk.OLLAMA_IGNORES_YARN_FACTOR) and scaling == "yarn":
        return "Ollama 0.24 leaves out YaRN's attention factor for this family; llama.cpp and Ollama 0.30 apply it"
    return None


def _inside_context(metadata: Mapping[str, Any], key: str) -> int | None:
    """The length under `key`, if it is shorter than the context."""
    length = stated(metadata, key)
    longest = stated(metadata, "context_length")
    return length if isinstance(length, int) and isinstance(longest, int) and 0 < length < longest else None
