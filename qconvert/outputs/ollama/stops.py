"""The tokens that end generation in llama.cpp, and those that do in Ollama 0.24's own engine."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from qconvert.formats.sentencepiece_file import CONTROL
from qconvert.inputs.tokenizer.token_ids import token_ids
from qconvert.models.family import Quirk
from qconvert.outputs.gguf.keys import TOKENS, has_quirk
from qconvert.outputs.gguf.repairs import ids_of_type
from qconvert.outputs.gguf.tokenizer_keys import ALWAYS_STOP

STOP_IDS = "tokenizer.ggml.eos_token_ids"

# llama.cpp stops at these by their text (`special_eog_ids` in src/llama-vocab.cpp).
_ENDS = ALWAYS_STOP | {
    "<|return|>", "<|call|>", "<|flush|>", "<|calls|>", "<EOT>", "_<EOT>", "[EOT]", "[EOS]", "<end_of_utterance>",
    "<\uff5cend\u2581of\u2581sentence\uff5c>", "[e~[",
}  # fmt: skip
# And at what follows the middle in fill-in-the-middle training: padding, or the next repository or file.
AFTER_INFILL = {
    "<|fim_pad|>", "<fim-pad>", "<fim_pad>", "<PAD>", "[PAD]",
    "<|fim_repo|>", "<|repo_name|>", "<fim-repo>", "<REPO>", "<reponame>", "<|file_sep|>",
}  # fmt: skip
# Where either pair exists, `<|end|>` ends one of a reply's messages and not the reply.
_MULTI_MESSAGE = ({"<|return|>", "<|call|>"}, {"<|calls|>", "<|flush|>"})
_ROLES = ("eos", "eot", "eom", "fim_pad", "fim_rep", "fim_sep")


def unheard(metadata: Mapping[str, Any]) -> list[int]:
    """The ids at which llama.cpp stops, and Ollama's own engine would go on."""
    roles = ("eos", "eot") if has_quirk(metadata, Quirk.OLLAMA_READS_EOT) else ("eos",)
    heard = _ids_of(metadata, roles) + token_ids(metadata.get(STOP_IDS))
    return [index for index in _of_llama_cpp(metadata) if index not in heard]


def listed_stops(metadata: Mapping[str, Any]) -> dict[str, Any]:
    """The key to replace so that both stop alike; none if they do. Unlike `stop` strings, no request overrides it."""
    missing = unheard(metadata)
    listed = [index for index in token_ids(metadata.get(STOP_IDS)) if index < len(metadata[TOKENS])]
    return {STOP_IDS: np.array(listed + missing, np.int32)} if missing else {}


def _ids_of(metadata: Mapping[str, Any], roles: tuple[str, ...]) -> list[int]:
    return [index for role in roles for index in token_ids(metadata.get(f"tokenizer.ggml.{role}_token_id"))]


def _of_llama_cpp(metadata: Mapping[str, Any]) -> list[int]:
    tokens = metadata[TOKENS]
    texts = _ENDS | AFTER_INFILL
    found = {text: index for index, text in enumerate(tokens) if text in texts}
    # Unless it is a control token, this is HTML's tag, at which only llama.cpp would stop.
    if found.get("</s>") not in ids_of_type(metadata, CONTROL):
        found.pop("</s>", None)
    found |= {tokens[index]: index for index in _ids_of(metadata, _ROLES) if index < len(tokens)}
    if any(pair <= found.keys() for pair in _MULTI_MESSAGE):
        found.pop("<|end|>", None)
    return sorted(found.values())
