"""Embedding models and rerankers, which llama.cpp and Ollama both know by their pooling type."""

from collections.abc import Mapping
from typing import Any

_RANK = 4  # LLAMA_POOLING_TYPE_RANK in llama.h


def is_pooled(architecture: object, metadata: Mapping[str, Any]) -> bool:
    """Whether the model gives vectors or scores, not text."""
    return f"{architecture}.pooling_type" in metadata


def is_reranker(architecture: object, metadata: Mapping[str, Any]) -> bool:
    return bool(metadata.get(f"{architecture}.pooling_type") == _RANK)


def server_command(architecture: str, metadata: Mapping[str, Any], path: str) -> list[str]:
    return ["llama-server", "-m", path, "--reranking" if is_reranker(architecture, metadata) else "--embeddings"]
