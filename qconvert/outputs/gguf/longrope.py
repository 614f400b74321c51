"""LongRoPE has two tables of factors. transformers picks one by the length of the text.

llama.cpp picks by the size of its context, and so Ollama by `num_ctx`, whose default grows with the GPU.
"""

from collections.abc import Mapping
from typing import Any, TypeVar

from qconvert.models import registry
from qconvert.models.family import Quirk
from qconvert.outputs.gguf.engine_keys import length_inside_context

AnyTensor = TypeVar("AnyTensor")

_SHORT, _LONG = "rope_factors_short.weight", "rope_factors_long.weight"


def loads_one_table(architecture: str) -> bool:
    return registry.has_quirk(architecture, Quirk.OLLAMA_LOADS_ONE_ROPE_TABLE)


def short_context(architecture: str, metadata: Mapping[str, Any], tensors: Mapping[str, object]) -> int | None:
    """For a LongRoPE model, the longest context in which a short text runs as trained."""
    if _SHORT in tensors and _LONG in tensors:
        return length_inside_context(architecture, metadata, "rope.scaling.original_context_length")
    return None


def with_one_table(
    architecture: str, metadata: Mapping[str, Any], tensors: Mapping[str, AnyTensor], num_ctx: int | None
) -> tuple[dict[str, Any], dict[str, AnyTensor]]:
    """The keys to replace and all the tensors, with only the table for `num_ctx` where Ollama cannot load both."""
    kept = dict(tensors)
    if not loads_one_table(architecture) or _SHORT not in kept or _LONG not in kept:
        return {}, kept
    original = short_context(architecture, metadata, tensors)
    is_long = original is not None and num_ctx is not None and num_ctx > original
    short, long = kept.pop(_SHORT), kept.pop(_LONG)
    kept["rope_freqs.weight"] = long if is_long else short
    keys: dict[str, Any] = {f"{architecture}.rope.scaling.type": "none"}
    if original and not is_long:  # the short table was never trained beyond this
        keys[f"{architecture}.context_length"] = original
    return keys, kept
