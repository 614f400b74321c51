"""What every GGUF that qconvert writes has for Ollama's sake. llama.cpp computes the same with these keys."""

from collections.abc import Mapping
from typing import Any

from qconvert.outputs.gguf.engine_keys import own_spellings
from qconvert.outputs.gguf.token_types import visible_tags, whole_runs


def repaired(metadata: Mapping[str, Any]) -> dict[str, Any]:
    result = dict(metadata)
    for repair in (whole_runs, visible_tags, own_spellings):
        result.update(repair(result))
    return result
