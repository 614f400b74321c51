"""The keys that Ollama needs changed to run a model as trained. llama.cpp computes the same with them."""

import re
from collections.abc import Callable, Collection, Iterable, Mapping, MutableMapping
from functools import partial
from typing import Any, TypeAlias

import numpy as np

from qconvert.formats.sentencepiece_file import CONTROL, NORMAL, USER_DEFINED
from qconvert.inputs.tokenizer.splitting import SPACE
from qconvert.models import registry
from qconvert.models.family import Quirk
from qconvert.outputs.gguf.keys import ARCHITECTURE, SCORES, TOKEN_TYPES, TOKENS, has_quirk, own_key, stated

# A function from the metadata to the keys to replace, if any; and the note for a GGUF that needed it.
Repair: TypeAlias = tuple[Callable[[Mapping[str, Any]], dict[str, Any]], str]

USUAL_THINKING_TAGS = (("<think>", "</think>"), ("[THINK]", "[/THINK]"))
_RUN = re.compile(rf"\n+|\t+| +|{SPACE}+")
_MARKER = re.compile(r"<[^<>\s]{3,60}>")


def usual_repairs(thinking_tags: Collection[str] = ()) -> list[Repair]:
    """For every GGUF that qconvert writes. `thinking_tags` are the chat template's own."""
    hidden = "the thinking tags are not control tokens in the copy, or Ollama from 0.30 would not see them"
    return [
        (whole_runs, "runs of white space are ordinary tokens in the copy, or Ollama 0.24 would cut them up"),
        (partial(_visible_tags, own_tags=thinking_tags), hidden),
        (own_spellings, "the copy also has its position scaling under the keys that Ollama 0.24 reads"),
    ]


def apply_repairs(metadata: MutableMapping[str, Any], repairs: Iterable[Repair]) -> list[str]:
    """Returns the notes of those that were needed."""
    notes = []
    for replacements, note in repairs:
        if keys := replacements(metadata):
            metadata.update(keys)
            notes.append(note)
    return notes


def repaired(metadata: Mapping[str, Any]) -> dict[str, Any]:
    result = dict(metadata)
    apply_repairs(result, usual_repairs())
    return result


def own_spellings(metadata: Mapping[str, Any]) -> dict[str, Any]:
    """The keys under which Ollama's own engine (model/models in 0.24) reads the position scaling."""

    def number(key: str) -> float | None:
        value = stated(metadata, key)
        return float(value) if isinstance(value, int | float) else None

    ollama_keys = registry.architecture(metadata[ARCHITECTURE]).ollama_keys
    keys = ollama_keys(number) if ollama_keys else {}
    return {own_key(metadata, key): value for key, value in keys.items() if value is not None and number(key) is None}


def whole_runs(metadata: Mapping[str, Any]) -> dict[str, Any]:
    """So that runs of line breaks, tabs or spaces stay whole.

    Ollama 0.24 cuts user-defined tokens out of a prompt in the order of their ids, not longest first (tokenizer/
    sentencepiece.go). So the token for one line break takes every line break, and a blank line becomes two tokens.
    As ordinary pieces that outrank all others, runs are built whole by both Ollama and llama.cpp.
    """
    if not _is_cut_up(metadata):
        return {}
    tokens = list(metadata[TOKENS])
    known = set(tokens)
    runs = [index for index in ids_of_type(metadata, USER_DEFINED) if _RUN.fullmatch(tokens[index])]
    # An ordinary piece spells a space as SentencePiece does, which another token may do already.
    runs = [index for index in runs if " " not in tokens[index] or tokens[index].replace(" ", SPACE) not in known]
    if not runs:
        return {}
    scores = np.array(metadata[SCORES], np.float32)
    top = max(float(scores.max()), 0)
    for index in runs:
        tokens[index] = tokens[index].replace(" ", SPACE)
        scores[index] = top + len(tokens[index])
    return {TOKENS: tokens, SCORES: scores} | _retyped(metadata, runs, NORMAL)


def whole_markers(metadata: Mapping[str, Any], templates: Iterable[str]) -> dict[str, Any]:
    """The same for the templates' markers, such as `<start_of_turn>`.

    llama.cpp's converter leaves them ordinary if `tokenizer_config.json` does not list them, and no merge builds them.
    """
    if not _is_cut_up(metadata):
        return {}
    markers = {marker for template in templates for marker in _MARKER.findall(template)}
    return _as_user_defined(metadata, NORMAL, markers)


def _visible_tags(metadata: Mapping[str, Any], own_tags: Collection[str]) -> dict[str, Any]:
    """So that the usual thinking tags, and the template's own, show in generated text.

    From 0.30 Ollama reads its text from llama-server, which leaves out control tokens, and it asks for no exception
    for a Go template's tags (`PreservedTokens` in server/routes.go). User-defined tokens are matched alike, and shown.
    """
    return _as_user_defined(metadata, CONTROL, {tag for pair in (*USUAL_THINKING_TAGS, own_tags) for tag in pair})


def ids_of_type(metadata: Mapping[str, Any], *types: int) -> list[int]:
    found = np.asarray(metadata.get(TOKEN_TYPES, ())).ravel()[: len(metadata[TOKENS])]
    return list(np.flatnonzero(np.isin(found, types)).tolist())


def _is_cut_up(metadata: Mapping[str, Any]) -> bool:
    lengths = {len(metadata.get(key, ())) for key in (TOKENS, TOKEN_TYPES, SCORES)}
    return has_quirk(metadata, Quirk.OLLAMA_CUTS_UP_RUNS) and len(lengths) == 1


def _as_user_defined(metadata: Mapping[str, Any], old_type: int, texts: set[str]) -> dict[str, Any]:
    tokens = metadata[TOKENS]
    ids = [index for index in ids_of_type(metadata, old_type) if tokens[index] in texts]
    return _retyped(metadata, ids, USER_DEFINED) if ids else {}


def _retyped(metadata: Mapping[str, Any], ids: list[int], new_type: int) -> dict[str, Any]:
    types = np.array(metadata[TOKEN_TYPES]).astype(np.int32)
    types[ids] = new_type
    return {TOKEN_TYPES: types}
