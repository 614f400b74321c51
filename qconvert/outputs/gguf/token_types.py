"""Token types, as Ollama needs them to split a prompt as training did and to find the thoughts in a reply."""

import re
from collections.abc import Collection, Iterable, Mapping
from typing import Any

import numpy as np

from qconvert.formats.sentencepiece_file import CONTROL, NORMAL, USER_DEFINED
from qconvert.inputs.tokenizer.splitting import SPACE
from qconvert.models import registry
from qconvert.models.family import Quirk

TOKENS, TYPES, SCORES = (f"tokenizer.ggml.{key}" for key in ("tokens", "token_type", "scores"))
USUAL_THINKING_TAGS = (("<think>", "</think>"), ("[THINK]", "[/THINK]"))
_RUN = re.compile(rf"\n+|\t+| +|{SPACE}+")
_MARKER = re.compile(r"<[^<>\s]{3,60}>")


def _is_cut_up(metadata: Mapping[str, Any]) -> bool:
    if not registry.has_quirk(metadata["general.architecture"], Quirk.OLLAMA_CUTS_UP_RUNS):
        return False
    return len(metadata[TOKENS]) == len(metadata.get(TYPES, ())) == len(metadata.get(SCORES, ()))


def whole_runs(metadata: Mapping[str, Any]) -> dict[str, Any]:
    """The keys to replace so that runs of line breaks, tabs or spaces stay whole; none if they do.

    Ollama 0.24 cuts user-defined tokens out of a prompt in the order of their ids, not longest first (tokenizer/
    sentencepiece.go). So the token for one line break takes every line break, and a blank line becomes two tokens.
    As ordinary pieces that outrank all others, runs are built whole by both Ollama and llama.cpp.
    """
    if not _is_cut_up(metadata):
        return {}
    tokens, types = list(metadata[TOKENS]), np.array(metadata[TYPES]).astype(np.int32)
    known = set(tokens)
    runs = [index for index in np.flatnonzero(types == USER_DEFINED).tolist() if _RUN.fullmatch(tokens[index])]
    # An ordinary piece spells a space as SentencePiece does, which another token may do already.
    runs = [index for index in runs if " " not in tokens[index] or tokens[index].replace(" ", SPACE) not in known]
    if not runs:
        return {}
    scores = np.array(metadata[SCORES], np.float32)
    top = max(float(scores.max()), 0)
    for index in runs:
        tokens[index], types[index], scores[index] = tokens[index].replace(" ", SPACE), NORMAL, top + len(tokens[index])
    return {TOKENS: tokens, TYPES: types, SCORES: scores}


def whole_markers(metadata: Mapping[str, Any], templates: Iterable[str]) -> dict[str, Any]:
    """The same for the templates' markers, such as `<start_of_turn>`.

    llama.cpp's converter leaves them ordinary if `tokenizer_config.json` does not list them, and no merge builds them.
    """
    if not _is_cut_up(metadata):
        return {}
    markers = {marker for template in templates for marker in _MARKER.findall(template)}
    types = np.array(metadata[TYPES]).astype(np.int32)
    ordinary = [index for index, token in enumerate(metadata[TOKENS]) if token in markers and types[index] == NORMAL]
    types[ordinary] = USER_DEFINED
    return {TYPES: types} if ordinary else {}


def control_ids(metadata: Mapping[str, Any]) -> list[int]:
    types = np.asarray(metadata.get(TYPES, ())).ravel()[: len(metadata[TOKENS])]
    return list(map(int, np.flatnonzero(types == CONTROL)))


def visible_tags(metadata: Mapping[str, Any], own_tags: Collection[str] = ()) -> dict[str, Any]:
    """The key to replace so that the usual thinking tags, and the template's own, show in generated text.

    From 0.30 Ollama reads its text from llama-server, which leaves out control tokens, and it asks for no exception
    for a Go template's tags (`PreservedTokens` in server/routes.go). User-defined tokens are matched alike, and shown.
    """
    tags = {tag for pair in (*USUAL_THINKING_TAGS, own_tags) for tag in pair}
    tokens = metadata[TOKENS]
    if not (hidden := [index for index in control_ids(metadata) if tokens[index] in tags]):
        return {}
    types = np.array(metadata[TYPES]).astype(np.int32)
    types[hidden] = USER_DEFINED
    return {TYPES: types}
