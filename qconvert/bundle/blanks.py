"""Gemma's tokens for runs of line breaks, tabs and spaces, as Ollama's own engine needs them.

Ollama 0.24 cuts user-defined tokens out of a prompt in the order of their ids, not longest first (tokenizer/
sentencepiece.go). So the token for one line break takes every line break, and a blank line becomes two tokens that
training never saw together. As ordinary pieces that outrank all others, runs are built whole by both Ollama and
llama.cpp. Ollama's own converter makes them ordinary too.
"""

import re
from collections.abc import Mapping
from typing import Any

import numpy as np

from qconvert.tokenizer.sentencepiece_file import NORMAL, USER_DEFINED
from qconvert.tokenizer.splitting import SPACE

_TOKENS, _TYPES, _SCORES = (f"tokenizer.ggml.{key}" for key in ("tokens", "token_type", "scores"))
_RUN = re.compile(rf"\n+|\t+| +|{SPACE}+")


def whole_runs(metadata: Mapping[str, Any]) -> dict[str, Any]:
    """The keys to replace; none if the file needs no change."""
    is_affected = metadata["general.architecture"] in ("gemma3", "gemma4") and _SCORES in metadata
    if not is_affected or not len(metadata[_TOKENS]) == len(metadata.get(_TYPES, ())) == len(metadata[_SCORES]):
        return {}
    tokens, types = list(metadata[_TOKENS]), np.array(metadata[_TYPES]).astype(np.int32)
    known = set(tokens)
    runs = [index for index in np.flatnonzero(types == USER_DEFINED).tolist() if _RUN.fullmatch(tokens[index])]
    # An ordinary piece spells a space as SentencePiece does, which another token may do already.
    runs = [index for index in runs if " " not in tokens[index] or tokens[index].replace(" ", SPACE) not in known]
    if not runs:
        return {}
    scores = np.array(metadata[_SCORES], np.float32)
    top = max(float(scores.max()), 0)
    for index in runs:
        tokens[index], types[index], scores[index] = tokens[index].replace(" ", SPACE), NORMAL, top + len(tokens[index])
    return {_TOKENS: tokens, _TYPES: types, _SCORES: scores}
