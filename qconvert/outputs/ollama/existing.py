"""A GGUF that another run or another tool made, as the model of a bundle."""

from pathlib import Path
from typing import Any

from gguf.constants import GGUFType, Keys, TokenType

from qconvert.base.errors import refusal
from qconvert.base.storage_types import OUTTYPES
from qconvert.core.tensor import Tensor
from qconvert.formats.gguf_reader import Gguf, Metadata
from qconvert.models.family import Quirk
from qconvert.outputs.gguf.keys import ADD_BOS, ARCHITECTURE, SCORES, TOKEN_TYPES, TOKENS, block_of, has_quirk, own_key
from qconvert.outputs.gguf.planner import SAMPLING_KEYS
from qconvert.outputs.gguf.repairs import ids_of_type, whole_markers
from qconvert.outputs.gguf.tokenizer_keys import adds_bos_unasked
from qconvert.outputs.ollama.chat import PromptTokens
from qconvert.outputs.ollama.stops import STOP_IDS

_TEMPLATE = Keys.Tokenizer.CHAT_TEMPLATE
_TEMPLATE_KEYS = {"default": _TEMPLATE, "tool_use": f"{_TEMPLATE}.tool_use"}
_ROLES = {"bos_token": "bos", "eos_token": "eos", "unk_token": "unknown", "pad_token": "padding"}
_PER_LAYER = (".head_count", ".head_count_kv", ".feed_forward_length", ".recurrent_layers")


def check(gguf: Gguf, path: Path) -> None:
    metadata = gguf.metadata
    tokens = _typed(metadata, TOKENS, [])
    is_text = _typed(metadata, ARCHITECTURE, "") and tokens and isinstance(tokens[0], str)
    if not (is_text and gguf.tensors and _typed(metadata, Keys.General.TYPE, GGUFType.MODEL) == GGUFType.MODEL):
        hint = "give the language model's GGUF; a projector, an adapter or a vocabulary cannot run alone"
        raise refusal("gguf-not-model", f"`{path}` is not a whole language model", hint)
    for key in (TOKEN_TYPES, SCORES):
        _typed(metadata, key, [], of=(int, float))


def outtype(metadata: Metadata) -> str:
    """Empty if it is none that qconvert writes."""
    number = _typed(metadata, Keys.General.FILE_TYPE, -1)
    return next((name for name, (_, file_type) in OUTTYPES.items() if file_type == number), "")


def templates(metadata: Metadata) -> dict[str, str]:
    return {name: text for name, key in _TEMPLATE_KEYS.items() if (text := _typed(metadata, key, ""))}


def stops(metadata: Metadata) -> list[str]:
    by_role = [_special(metadata, role) for role in ("eot", "eos", "eom")]
    listed = [_token(metadata, index) for index in _typed(metadata, STOP_IDS, [])]
    return list(filter(None, by_role + listed))


def prompt_tokens(metadata: Metadata) -> PromptTokens:
    special = {name: text for name, role in _ROLES.items() if (text := _special(metadata, role))}
    markers = [metadata[TOKENS][index] for index in ids_of_type(metadata, TokenType.CONTROL, TokenType.USER_DEFINED)]
    return PromptTokens(special, _typed(metadata, ADD_BOS, adds_bos_unasked(metadata)), markers)


def generation(metadata: Metadata) -> dict[str, Any]:
    return {name: metadata[key] for name, key in SAMPLING_KEYS.items() if key in metadata}


def set_templates(metadata: Metadata, wanted: dict[str, str]) -> list[str]:
    """Returns a note if their markers needed repair."""
    if wanted != templates(metadata):
        for key in [key for key in metadata if key.startswith(_TEMPLATE)]:
            del metadata[key]
        metadata.update({_TEMPLATE_KEYS[name]: text for name, text in wanted.items()})
    keys = whole_markers(metadata, wanted.values())
    metadata.update(keys)
    return ["the chat template's markers were ordinary tokens, and are matched whole in the copy"] if keys else []


def drop_draft_layer(metadata: Metadata, tensors: dict[str, Tensor]) -> list[str]:
    """Returns a note if there was one that Ollama cannot load."""
    drafts_key = own_key(metadata, "nextn_predict_layers")
    if not (has_quirk(metadata, Quirk.OLLAMA_LOADS_NO_DRAFT_LAYER) and _typed(metadata, drafts_key, 0)):
        return []
    blocks_key = own_key(metadata, "block_count")
    blocks = _typed(metadata, blocks_key, 0)
    kept = blocks - metadata.pop(drafts_key)
    metadata[blocks_key] = kept
    for key, value in list(metadata.encoded.items()):
        if value.count == blocks and key.endswith(_PER_LAYER):
            metadata[key] = metadata[key][:kept]
    for name in [name for name in tensors if block_of(name) >= kept]:
        del tensors[name]
    return ["the MTP layer is left out of the copy, since Ollama 0.24 cannot load it"]


def _typed(metadata: Metadata, key: str, absent: Any, of: tuple[type, ...] = (object,)) -> Any:
    """A value of the same type as `absent`; if that is a list, with items `of` these types."""
    value = metadata.get(key, absent)
    if not isinstance(value, type(absent)) or (isinstance(value, list) and value and not isinstance(value[0], of)):
        raise refusal("gguf-metadata", f"`{key}` has the wrong type", "`qconvert verify` lists the file's faults")
    return value


def _token(metadata: Metadata, index: object) -> str:
    tokens = metadata[TOKENS]
    return str(tokens[index]) if isinstance(index, int) and 0 <= index < len(tokens) else ""


def _special(metadata: Metadata, role: str) -> str:
    return _token(metadata, _typed(metadata, f"tokenizer.ggml.{role}_token_id", -1))
