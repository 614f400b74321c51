"""Reading a GGUF's keys and names. The keys of a model's own sizes and options begin with its architecture's name."""

import re
from collections.abc import Mapping
from typing import Any

from qconvert.models import registry
from qconvert.models.family import Quirk

# Spelled out, because `merge` loads the guards and must not wait for the `gguf` package.
ARCHITECTURE = "general.architecture"
TOKENS = "tokenizer.ggml.tokens"
TOKEN_TYPES = "tokenizer.ggml.token_type"
SCORES = "tokenizer.ggml.scores"
ADD_BOS = "tokenizer.ggml.add_bos_token"

_BLOCK = re.compile(r"blk\.([0-9]{1,9})\.")


def block_of(name: str) -> int:
    return int(match[1]) if (match := _BLOCK.match(name)) else -1


def own_key(metadata: Mapping[str, Any], key: str) -> str:
    """`llama.block_count` for `block_count`."""
    return f"{metadata.get(ARCHITECTURE)}.{key}"


def stated(metadata: Mapping[str, Any], key: str) -> Any:
    return metadata.get(own_key(metadata, key))


def has_quirk(metadata: Mapping[str, Any], quirk: Quirk) -> bool:
    return registry.has_quirk(metadata.get(ARCHITECTURE), quirk)


def is_pooled(metadata: Mapping[str, Any]) -> bool:
    """Whether the model gives vectors or scores, not text. llama.cpp and Ollama both go by this key."""
    return stated(metadata, "pooling_type") is not None
