"""A tokenizer as the `tokenizer.*` keys of a GGUF file, as llama.cpp (src/llama-vocab.cpp) and Ollama read them."""

import json
import re
from collections import Counter
from collections.abc import Mapping
from itertools import repeat
from typing import Any

import numpy as np
from numpy.typing import NDArray

from qconvert.base.errors import fold_names, refusal
from qconvert.formats.sentencepiece_file import BYTE, CONTROL, NORMAL, UNUSED, USER_DEFINED
from qconvert.inputs.tokenizer import splitting
from qconvert.inputs.tokenizer.pipelines import agreeing_sentencepiece, malformed
from qconvert.inputs.tokenizer.records import AddedToken, Pipeline, Tokenizer, Vocabulary
from qconvert.inputs.tokenizer.registry import (
    BYTE_LEVEL,
    KINDS_WITH_BOS,
    MERGED_PIECES,
    RULES_WITH_BOS,
    SENTENCEPIECE,
    STRIPPING_NAMES,
)
from qconvert.inputs.tokenizer.token_ids import token_ids
from qconvert.models import registry
from qconvert.models.family import Architecture

# Markers that tokenizers often forget to flag as special. llama.cpp's converter takes the same ones.
_LOOKS_SPECIAL = re.compile(r"<\|.*\|>|<\uff5c.*\uff5c>|<unused.*>|<pad>|<mask>|<2mass>|\[@BOS@\]")
# llama.cpp stops at these by their text, whatever the file says.
ALWAYS_STOP = {
    "<|eot_id|>", "<|eom_id|>", "<|end_of_text|>", "<|im_end|>", "<|end|>", "<|endoftext|>", "<end_of_turn>",
    "<eos>", "<turn|>", "<|tool_response>", "</s>",
}  # fmt: skip
_ROLE_KEYS = {"unk_token": "unknown", "pad_token": "padding", "sep_token": "seperator", "mask_token": "mask"}
_STRIPPING_NAME = re.compile("|".join(STRIPPING_NAMES), re.IGNORECASE)


def gguf_metadata(tokenizer: Tokenizer, rows: int, pre: str | None = None, *, chat: bool = False) -> dict[str, Any]:
    """The keys for a model whose embedding has `rows` rows. `pre` overrides the name of the splitting rules.

    llama.cpp has one BOS flag and one space flag for plain text and chats alike. Where transformers treats the two
    differently, the flags reproduce plain text, or with `chat` the ids of `apply_chat_template`.
    """
    pipeline = _require_pipeline(tokenizer)
    vocabulary = pipeline.vocabulary()
    chat = chat and tokenizer.chat_template is not None
    model = _model_name(tokenizer, pipeline, vocabulary)
    hint = "`--pre-tokenizer` is for byte-level BPE, and takes a `tokenizer.ggml.pre` name"
    if pre is not None and model != BYTE_LEVEL:
        raise refusal("bad-option", "the tokenizer is SentencePiece", hint)
    if pre is not None and not re.fullmatch(r"[a-z0-9._-]+", pre):
        raise refusal("bad-option", f"`{pre}` is not the name of a pre-tokenizer", hint)
    tokens, types = _token_table(tokenizer, pipeline, vocabulary, rows, model)
    fields: dict[str, Any] = {"model": model, "tokens": tokens, "token_type": types}
    if model == BYTE_LEVEL:
        fields["pre"] = pre or splitting.byte_level_name(pipeline.steps, vocabulary.ignore_merges)
        fields["merges"] = vocabulary.merges
    elif model == MERGED_PIECES:  # its scores are read but not used
        fields |= {"merges": vocabulary.merges, "scores": np.full(rows, -1000, np.float32), "add_space_prefix": False}
    else:
        prefix = splitting.space_prefix(pipeline.steps)
        add_space = prefix == "always" or (prefix == "first" and not (chat and tokenizer.chat_start_id is not None))
        fields |= {"pre": "default", "scores": _scores(tokenizer, vocabulary, rows), "add_space_prefix": add_space}
    fields |= _marker_ids(tokenizer, rows)
    if suppressed := [index for index in token_ids(tokenizer.generation.get("suppress_tokens")) if index < rows]:
        fields["suppress_tokens"] = suppressed
    # Ollama takes a missing flag for true. A tokenizer saved from training may add an EOS, which would end each prompt.
    fields |= {"add_bos_token": _add_bos(tokenizer, chat), "add_eos_token": False}
    return {f"tokenizer.ggml.{key}": value for key, value in fields.items()} | _template_fields(tokenizer)


def gguf_name(tokenizer: Tokenizer, name: str) -> str:
    """`general.name` for a model called `name`.

    llama.cpp drops the white space after control tokens, as Phi-3's tokenizer does, if and only if the name
    holds `phi-3` or `phi3`. It then fails to load a file that lacks any of Phi-3's four basic tokens.
    """
    texts = {token.text for token in tokenizer.added.values()}
    turn_end = tokenizer.turn_end_id
    markers = tokenizer.added.values() if turn_end is None else [tokenizer.added[turn_end]]
    strips = any(token.rstrip for token in markers) and texts >= {"<unk>", "<s>", "</s>", "<|endoftext|>"}
    if not strips:
        return _STRIPPING_NAME.sub(lambda match: match[0][:3] + " 3", name)
    return name if _STRIPPING_NAME.search(name) else f"{name} ({STRIPPING_NAMES[0]})"


def gguf_notes(tokenizer: Tokenizer, rows: int, *, chat: bool = False) -> list[str]:
    """Lines for the summary: where llama.cpp will not do as transformers does."""
    notes = list(tokenizer.notes)
    if dropped := [token.text for index, token in tokenizer.added.items() if index >= rows]:
        notes.append(f"tokens that have no row in the embedding are left out: {fold_names(dropped)}")
    if tokenizer.add_eos:
        notes.append("the tokenizer appends an end token to every text; prompts in the GGUF file get none")
    if unheard := _stops_without_a_key(tokenizer, rows)[1:]:
        notes.append(f"llama.cpp has no room for the stop tokens {fold_names(tokenizer.stops[i] for i in unheard)}")
    if tokenizer.chat_template is None or tokenizer.pipeline is None:
        return notes
    if tokenizer.turn_end_id is None:
        notes.append("the chat template ends the assistant's turn with no token, so chats may need a stop string")
    if not chat and tokenizer.add_bos and not tokenizer.template_writes_bos:
        notes.append("llama.cpp starts chats with a BOS, as the tokenizer does for plain text; the template has none")
    steps = tokenizer.pipeline.steps
    if not splitting.is_byte_level(steps) and splitting.space_prefix(steps) == "first":
        if chat and tokenizer.chat_start_id is not None:
            notes.append("chats are tokenized as in training; to do the same for a raw prompt, start it with a space")
        else:
            notes.append("llama.cpp adds a space after each control token, which this tokenizer does not")
    return notes


def forces_bos(tokenizer: Tokenizer) -> bool:
    """Whether llama.cpp adds a BOS whatever `add_bos_token` says."""
    return _architecture(tokenizer).merges_pieces


def adds_bos_unasked(metadata: Mapping[str, Any]) -> bool:
    """What llama.cpp takes `add_bos_token` for in a file that lacks it."""
    kind = metadata.get("tokenizer.ggml.model")
    return kind in KINDS_WITH_BOS or metadata.get("tokenizer.ggml.pre") in RULES_WITH_BOS


def _architecture(tokenizer: Tokenizer) -> Architecture:
    family = registry.find_family({"model_type": tokenizer.model_type})
    return family.architecture if family else registry.architecture(None)


def _require_pipeline(tokenizer: Tokenizer) -> Pipeline:
    if tokenizer.pipeline is None:
        raise refusal(
            "tokenizer-missing",
            "neither the base nor an adapter has a tokenizer that qconvert can read",
            "write `tokenizer.json` into the model's folder with `tokenizer.save_pretrained`",
            expected="`tokenizer.json`, a SentencePiece `tokenizer.model`, or `vocab.json` with `merges.txt`",
        )
    return tokenizer.pipeline


def _model_name(tokenizer: Tokenizer, pipeline: Pipeline, vocabulary: Vocabulary) -> str:
    byte_level = splitting.is_byte_level(pipeline.steps)
    if vocabulary.algorithm != "BPE" or not (byte_level or vocabulary.byte_fallback):
        found = vocabulary.algorithm + (" that cannot spell every byte" if vocabulary.algorithm == "BPE" else "")
        raise refusal(
            "unsupported-tokenizer",
            "qconvert cannot write this kind of tokenizer to GGUF",
            "run `qconvert merge`, then llama.cpp's `convert_hf_to_gguf.py` on its folder",
            expected="byte-level BPE, or SentencePiece BPE with byte fallback",
            found=found,
        )
    if byte_level and not vocabulary.merges:
        raise malformed(pipeline.source, "it has no merges")
    if byte_level:
        return BYTE_LEVEL
    if not _architecture(tokenizer).merges_pieces:
        return SENTENCEPIECE
    if not vocabulary.merges or splitting.space_prefix(pipeline.steps) != "never":
        message = "this model needs its own `tokenizer.json`, which has merges and adds no space"
        raise refusal("unsupported-tokenizer", message, "copy the base model's tokenizer files into the folder")
    return MERGED_PIECES


def _token_table(
    tokenizer: Tokenizer, pipeline: Pipeline, vocabulary: Vocabulary, rows: int, model: str
) -> tuple[list[str], NDArray[np.int32]]:
    """The text and type of each row."""
    _require_rows(tokenizer, vocabulary, rows)
    ids = vocabulary.ids
    texts = dict(zip(ids.values(), ids, strict=True))
    types = np.full(rows, NORMAL, np.int32)
    if model != BYTE_LEVEL:
        types[[index for byte in range(256) if (index := ids.get(f"<0x{byte:02X}>", rows)) < rows]] = BYTE
    for index, token in tokenizer.added.items():
        if index < rows:
            texts[index], types[index] = _added_entry(tokenizer, token, model, stops=index in tokenizer.stops)
    spare = [index for index in range(rows) if index not in texts]
    texts |= {index: f"[PAD{index}]" for index in spare}
    types[spare] = UNUSED
    tokens = list(map(texts.__getitem__, range(rows)))
    if len(set(tokens)) < rows:  # llama.cpp aborts on these
        repeated = [text for text, count in Counter(tokens).items() if count > 1]
        raise malformed(pipeline.source, f"more than one id has the text {fold_names(repeated)}")
    try:
        "".join(tokens).encode()
    except UnicodeEncodeError as error:
        raise malformed(pipeline.source, "a token is not Unicode") from error
    return tokens, types


def _require_rows(tokenizer: Tokenizer, vocabulary: Vocabulary, rows: int) -> None:
    """An added token without a row is left out if nothing uses it: text-only Gemma 3 lists an image token."""
    template = tokenizer.chat_template or ""
    used = {tokenizer.bos_id, tokenizer.eos_id, tokenizer.turn_end_id}
    lost = [t.text for i, t in tokenizer.added.items() if i >= rows and (i in used or t.text in template)]
    if max(vocabulary.ids.values()) >= rows:
        lost += [text for text, index in vocabulary.ids.items() if index >= rows and index not in tokenizer.added]
    if lost:
        raise refusal(
            "tokens-without-rows",
            f"the embedding has no rows for {fold_names(lost[:1000])}",
            "use the tokenizer that the model was trained with; new tokens need their embedding rows saved too",
            expected=f"at most {rows:,} tokens",
            found=f"{max([*vocabulary.ids.values(), *tokenizer.added]) + 1:,}",
        )


def _added_entry(tokenizer: Tokenizer, token: AddedToken, model: str, stops: bool) -> tuple[str, int]:
    if token.text in _architecture(tokenizer).visible_tokens:
        return token.text, USER_DEFINED
    if token.special or stops or _LOOKS_SPECIAL.fullmatch(token.text):
        return token.text, CONTROL
    if model == MERGED_PIECES and not token.text.strip(splitting.SPACE):  # merges build the runs of spaces
        return token.text, NORMAL
    # llama.cpp matches and prints a user-defined token as raw text.
    return token.text.replace(splitting.SPACE, " ") if model == SENTENCEPIECE else token.text, USER_DEFINED


def _scores(tokenizer: Tokenizer, vocabulary: Vocabulary, rows: int) -> NDArray[np.float32]:
    """SentencePiece joins the pair whose piece scores highest. Without its file, a piece's first merge ranks it."""
    known = vocabulary.scores
    path = tokenizer.files.get("tokenizer.model")
    if known is None and path and (model := agreeing_sentencepiece(path, vocabulary, tokenizer.added)):
        known = model.scores
    if known is not None:
        scores = np.array((known + [-10000.0] * rows)[:rows], np.float32)
        scores[[index for index in tokenizer.added if index < rows]] = -1000
        return scores
    count = len(vocabulary.merges)
    pieces = (merge.replace(" ", "", 1) for merge in vocabulary.merges)
    made = np.fromiter(map(vocabulary.ids.get, pieces, repeat(rows)), np.intp, count)
    ranks = np.full(rows + 1, count, np.intp)
    np.minimum.at(ranks, np.minimum(made, rows), np.arange(count))
    return (-ranks[:rows]).astype(np.float32)


def _marker_ids(tokenizer: Tokenizer, rows: int) -> dict[str, Any]:
    """Each id is stated, since the defaults are ordinary tokens: 11 in llama.cpp, 0 and 106 in Ollama."""
    stops = [index for index in tokenizer.stops if index < rows]
    if not stops:
        hint = "set `eos_token` in `tokenizer_config.json`"
        raise refusal("eos-missing", "the model's files name no token that ends a text", hint)
    eos = stops[0] if tokenizer.eos_id is None else tokenizer.eos_id
    ids = {key: tokenizer.special_ids.get(role, rows) for role, key in _ROLE_KEYS.items()}
    ids |= {"bos": tokenizer.special_ids.get("bos_token", eos), "eos": eos, "eot": stops[0]}
    ids["eom"] = next(iter(_stops_without_a_key(tokenizer, rows)), rows)
    return {f"{key}_token_id": index for key, index in ids.items() if index < rows} | {"eos_token_ids": stops}


def _stops_without_a_key(tokenizer: Tokenizer, rows: int) -> list[int]:
    """Ollama reads a list of stop ids. llama.cpp reads only `eos`, `eot` and `eom`."""
    others = [index for index in tokenizer.stops if index < rows][1:]
    return [index for index in others if index != tokenizer.eos_id and tokenizer.stops[index] not in ALWAYS_STOP]


def _add_bos(tokenizer: Tokenizer, chat: bool) -> bool:
    """With the flag on, llama.cpp takes the template's BOS off and adds its own."""
    if forces_bos(tokenizer):  # Ollama 0.24 obeys the flag, and its renderer writes a BOS too
        return not tokenizer.template_writes_bos
    return tokenizer.add_bos and (tokenizer.template_writes_bos or not chat)


def _template_fields(tokenizer: Tokenizer) -> dict[str, Any]:
    templates = {re.sub("[^A-Za-z0-9]", "_", name): text for name, text in tokenizer.chat_templates.items()}
    fields: dict[str, Any] = {
        "tokenizer.chat_template" + ("" if name == "default" else f".{name}"): _self_contained(text, tokenizer)
        for name, text in templates.items()
    }
    named = [name for name in templates if name != "default"]
    return fields | ({"tokenizer.chat_templates": named} if named else {})


def _self_contained(template: str, tokenizer: Tokenizer) -> str:
    """transformers gives a template every special token as a variable. llama.cpp gives only its BOS and EOS."""
    lacking = {role: text for role, text in tokenizer.special_tokens.items() if role not in ("bos_token", "eos_token")}
    lacking |= {role: "" for role in ("bos_token", "eos_token") if role not in tokenizer.special_tokens}
    words = set(re.findall(r"\w+", template))
    assignments = [
        f"{{% set {role} = {json.dumps(text, ensure_ascii=False)} %}}\n"
        for role, text in lacking.items()
        if role in words
    ]
    return "".join(assignments) + template
