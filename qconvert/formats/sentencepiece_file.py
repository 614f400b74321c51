"""`tokenizer.model`, a SentencePiece ModelProto.

The sentencepiece library shows neither which pieces are user-defined nor the normalizer's options, and its
protobuf classes need the protobuf package, which clashes with training stacks. The wire format is small: a
message is a run of fields, each a varint `number << 3 | kind` and then its value.
"""

import struct
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from qconvert.base.errors import refusal
from qconvert.formats.json_file import read_bytes

# Piece types. GGUF's token types have the same numbers.
NORMAL, UNKNOWN, CONTROL, USER_DEFINED, UNUSED, BYTE = range(1, 7)

_VARINT = 0
_SIZED = 2
_FIXED_SIZES = {1: 8, 5: 4}
_FLOAT = struct.Struct("<f")


@dataclass(frozen=True)
class SentencePieceModel:
    pieces: list[str]
    scores: list[float]
    types: list[int]
    is_bpe: bool
    adds_space: bool  # before the text
    rewrites_text: bool  # by a Unicode normalization, or by collapsing spaces


def read_sentencepiece(path: Path) -> SentencePieceModel | None:
    """None for a file that is no ModelProto: tiktoken's text files go by the same name."""
    data = read_bytes(path)
    return parse_sentencepiece(data, f"`{path}`") if data.startswith(b"\n") else None


def require_whole(path: Path) -> None:
    """Much faster than reading it: the pieces, which come first, are stepped over."""
    data = read_bytes(path)
    at = 0
    while at + 1 < len(data) and data[at] == 0x0A and data[at + 1] < 128:  # a piece, and its size in one byte
        at += 2 + data[at + 1]
    if data.startswith(b"\n"):
        parse_sentencepiece(data[at:], f"`{path}`")


def parse_sentencepiece(data: bytes, what: str) -> SentencePieceModel:
    pieces, scores, types = [], [], []
    specs: dict[int, dict[int, int | bytes]] = {}
    try:
        for number, message in _fields(data):
            if not isinstance(message, bytes):
                continue
            if number != 1:
                specs[number] = dict(_fields(message)) if number in (2, 3) else {}
                continue
            text, score, kind = _piece(message)
            pieces.append(text.decode())
            scores.append(_FLOAT.unpack(score)[0])
            types.append(kind)
        trainer, normalizer = specs[2], specs[3]
    except (LookupError, ValueError, struct.error) as error:
        message_text = f"{what} is not a whole SentencePiece model"
        raise refusal("bad-tokenizer", message_text, "fetch or copy the file again") from error
    # trainer_spec (2) has model_type (3).
    # normalizer_spec (3) has precompiled_charsmap (2), add_dummy_prefix (3) and remove_extra_whitespaces (4).
    rewrites = bool(normalizer.get(2) or normalizer.get(4, 1))
    adds_space = bool(normalizer.get(3, 1))
    is_bpe = trainer.get(3) == 2
    return SentencePieceModel(pieces, scores, types, is_bpe, adds_space, rewrites)


def _piece(message: bytes) -> tuple[bytes, bytes, int]:
    """Its text (field 1), score (2) and type (3)."""
    if len(message) - 7 == message[1] < 128 and message[0] == 0x0A and message[-5] == 0x15:
        return message[2:-5], message[-4:], NORMAL  # as nearly all are: a short text and a score
    fields = dict(_fields(message))
    text, score, kind = fields[1], fields.get(2, bytes(4)), fields.get(3, NORMAL)
    if not (isinstance(text, bytes) and isinstance(score, bytes) and isinstance(kind, int)):
        raise ValueError("a piece has fields of the wrong types")
    return text, score, kind


def _fields(data: bytes) -> Iterator[tuple[int, int | bytes]]:
    at = 0
    while at < len(data):
        key, at = _varint(data, at)
        if key & 7 == _VARINT:
            value, at = _varint(data, at)
            yield key >> 3, value
            continue
        size, at = _varint(data, at) if key & 7 == _SIZED else (_FIXED_SIZES[key & 7], at)
        if at + size > len(data):
            raise ValueError("a field runs past its message")
        yield key >> 3, data[at : at + size]
        at += size


def _varint(data: bytes, at: int) -> tuple[int, int]:
    if (value := data[at]) < 128:
        return value, at + 1
    value = 0
    for count in range(10):
        value |= (data[at + count] & 127) << 7 * count
        if data[at + count] < 128:
            return value, at + count + 1
    raise ValueError("a number is too long")
