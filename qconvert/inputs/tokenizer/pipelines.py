"""The three ways that a vocabulary is stored: tokenizer.json, tokenizer.model, or vocab.json with merges.txt."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from qconvert.base.errors import Refusal, refusal
from qconvert.formats import sentencepiece_file
from qconvert.formats.json_file import open_input, parse_object, read_json
from qconvert.inputs.tokenizer import splitting
from qconvert.inputs.tokenizer.files import read_text
from qconvert.inputs.tokenizer.records import TOKEN_FLAGS, AddedToken, Frame, Pipeline, Vocabulary

TOKENS = 1 << 22  # the limit on ids; the largest vocabularies have half a million

_HEAD_BYTES = 4 << 20
_HEAD_KEYS = {"added_tokens", "normalizer", "pre_tokenizer", "post_processor"}
_MODEL_KEY = re.compile(rb'[,{]\s*"model"\s*:\s*\{')


def read_pipeline(files: Mapping[str, Path], config: Mapping[str, Any]) -> Pipeline | None:
    """From the file that transformers prefers. `config` is tokenizer_config.json."""
    if "tokenizer.json" in files:
        return _from_tokenizer_json(files["tokenizer.json"])
    if "tokenizer.model" in files:
        return _from_sentencepiece(files["tokenizer.model"], config)
    if "vocab.json" in files and "merges.txt" in files:
        return _from_vocab_and_merges(files["vocab.json"], files["merges.txt"], config)
    return None


def agreeing_sentencepiece(
    path: Path, vocabulary: Vocabulary, added: Mapping[int, AddedToken]
) -> sentencepiece_file.SentencePieceModel | None:
    """The tokenizer.model at `path`, unless tokens have been renamed or learned since it was made."""
    model = sentencepiece_file.read_sentencepiece(path)
    if model is None:
        return None
    texts = dict(zip(vocabulary.ids.values(), vocabulary.ids, strict=True))
    covers = all(index in added for index in texts if index >= len(model.pieces))
    texts |= {index: token.text for index, token in added.items()}
    return model if covers and list(map(texts.get, range(len(model.pieces)))) == model.pieces else None


def added_token(path: Path, token_id: object, record: object) -> tuple[int, AddedToken]:
    """One entry of tokenizer.json's `added_tokens`, or of tokenizer_config.json's `added_tokens_decoder`."""
    if not (isinstance(record, dict) and isinstance(text := record.get("content"), str)):
        raise malformed(path, "an added token has no text")
    if not re.fullmatch("[0-9]{1,9}", str(token_id)) or int(str(token_id)) >= TOKENS:
        raise malformed(path, f"the id of the added token `{text}` is not a number under {TOKENS:,}")
    return int(str(token_id)), AddedToken(text, **{flag: record.get(flag) is True for flag in TOKEN_FLAGS})


def malformed(path: Path, reason: str) -> Refusal:
    hint = "fetch the file again, or write it anew with `tokenizer.save_pretrained`"
    return refusal("bad-tokenizer", f"`{path}` is malformed: {reason}", hint)


def _from_tokenizer_json(path: Path) -> Pipeline:
    head = _read_head(path)
    records = head.get("added_tokens") or []
    if not isinstance(records, list) or not all(isinstance(record, dict) for record in records):
        raise malformed(path, "`added_tokens` is not a list of tokens")
    added = dict(added_token(path, record.get("id"), record) for record in records)
    steps = _flatten(path, head.get("normalizer"), "normalizers")
    steps += _flatten(path, head.get("pre_tokenizer"), "pretokenizers")
    processors = _flatten(path, head.get("post_processor"), "processors")
    return Pipeline(path, added, steps, _frame(path, processors), lambda: _read_model(path))


def _read_head(path: Path) -> dict[str, Any]:
    """All but the vocabulary, which `tokenizers` writes last and which takes 99% of the time to parse."""
    file = open_input(path)
    start = file.first_bytes(_HEAD_BYTES)
    model = _MODEL_KEY.search(start)
    is_whole = file.read(max(0, file.size - 16), min(file.size, 16)).rstrip().endswith(b"}")
    if model and is_whole and all(f'"{key}"'.encode() in start[: model.start()] for key in _HEAD_KEYS):
        return parse_object(start[: model.end()] + b"}}", f"`{path}`")
    return read_json(path)


def _flatten(path: Path, step: object, members_key: str) -> list[dict[str, Any]]:
    match step:
        case None:
            return []
        case {"type": "Sequence", **rest} if isinstance(members := rest.get(members_key), list):
            return [inner for member in members for inner in _flatten(path, member, members_key)]
        case {"type": str()} if isinstance(step, dict):
            return [step]
    raise malformed(path, f"one of its {members_key} has no type")


def _frame(path: Path, processors: list[dict[str, Any]]) -> Frame | None:
    """The ids that the post-processors put before and after a text."""
    for processor in processors:
        match processor:
            case {"type": "RobertaProcessing" | "BertProcessing", "cls": [_, int(first)], "sep": [_, int(last)]}:
                return [first], [last]
            case {"type": "TemplateProcessing", "single": list(parts), "special_tokens": dict(specials)}:
                before: list[int] = []
                after: list[int] = []
                side = before
                for part in parts:
                    match part:
                        case {"Sequence": _}:
                            side = after
                        case {"SpecialToken": {"id": str(name)}} if isinstance(specials.get(name), dict):
                            ids = specials[name].get("ids")
                            side += [i for i in ids if type(i) is int and i >= 0] if isinstance(ids, list) else []
                        case _:
                            raise malformed(path, "its post-processor uses a token that it does not define")
                return before, after
    return ([], []) if processors else None


def _read_model(path: Path) -> Vocabulary:
    model = read_json(path).get("model")
    if not isinstance(model, dict):
        raise malformed(path, "it has no `model`")
    ids = model.get("vocab")
    merges = model.get("merges") or []
    algorithm = str(model.get("type") or ("BPE" if "merges" in model else "unnamed"))
    if model.get("continuing_subword_prefix") or model.get("end_of_word_suffix"):
        algorithm += " with word markers"
    try:
        if isinstance(ids, list):  # Unigram: [piece, score] pairs
            ids = {piece: index for index, (piece, _) in enumerate(ids)}
        if isinstance(merges[0] if merges else "", list):  # pairs since tokenizers 0.20, `left right` before
            merges = list(map(" ".join, merges))
        "".join(merges).encode()
    except (TypeError, ValueError, KeyError) as error:
        raise malformed(path, "its tokens and merges are not all text") from error
    byte_fallback = model.get("byte_fallback") is True
    ignore_merges = model.get("ignore_merges") is True
    ids = _checked_ids(path, ids)
    return Vocabulary(algorithm, ids, merges, byte_fallback=byte_fallback, ignore_merges=ignore_merges)


def _checked_ids(path: Path, ids: object) -> dict[str, int]:
    if not isinstance(ids, dict) or set(map(type, ids.values())) != {int} or set(map(type, ids)) != {str}:
        raise malformed(path, "its vocabulary does not map tokens to ids")
    if min(ids.values()) < 0 or max(ids.values()) >= TOKENS:
        raise malformed(path, f"its ids are not all between 0 and {TOKENS:,}")
    return ids


def _from_sentencepiece(path: Path, config: Mapping[str, Any]) -> Pipeline | None:
    model = sentencepiece_file.read_sentencepiece(path)
    if model is None:
        return None
    added = {
        index: AddedToken(model.pieces[index], special=kind != sentencepiece_file.USER_DEFINED)
        for index, kind in enumerate(model.types)
        if kind in (sentencepiece_file.UNKNOWN, sentencepiece_file.CONTROL, sentencepiece_file.USER_DEFINED)
    }
    adds_space = model.adds_space if config.get("add_prefix_space") is None else config["add_prefix_space"]
    scheme = "first" if config.get("legacy") is False else "always"
    steps: list[dict[str, Any]] = [{"type": "Precompiled"}] if model.rewrites_text else []
    steps.append(
        {"type": "Metaspace", "replacement": splitting.SPACE, "prepend_scheme": scheme if adds_space else "never"}
    )

    def vocabulary() -> Vocabulary:
        ids = _checked_ids(path, {piece: index for index, piece in enumerate(model.pieces)})
        algorithm = "BPE" if model.is_bpe else "Unigram"
        return Vocabulary(algorithm, ids, scores=model.scores, byte_fallback=sentencepiece_file.BYTE in model.types)

    return Pipeline(path, added, steps, frame=None, vocabulary=vocabulary)


def _from_vocab_and_merges(path: Path, merges_path: Path, config: Mapping[str, Any]) -> Pipeline:
    def vocabulary() -> Vocabulary:
        merges = [line for line in read_text(merges_path).split("\n") if line and not line.startswith("#version")]
        return Vocabulary("BPE", _checked_ids(path, read_json(path)), merges)

    return Pipeline(path, {}, splitting.steps_of_class(config), frame=None, vocabulary=vocabulary)
