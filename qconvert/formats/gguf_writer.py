"""GGUF headers, for one file or for a model in several parts.

Layout: magic, version, tensor count, key count; the keys and values; each tensor's name, dimensions (row length
first), type and offset; zeros up to the alignment; then the tensors, each padded to the alignment.
"""

import struct
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from qconvert.base.errors import refusal, show_shape
from qconvert.base.limits import SHARDS
from qconvert.core.plan import Entry, WeightFile
from qconvert.formats.gguf_values import MAGIC, MAX_DIMENSIONS, MAX_NAME_BYTES, Encoded, encode, pack_strings

RECORD_KEY = "qconvert.output"  # added last, by publish/record.py

_RECORD_BYTES = 96  # of that key and its value, in a model that is no bundle
SPLIT_KEYS = ("split.no", "split.count", "split.tensors.count")


@dataclass(frozen=True, eq=False)
class GgufFile(WeightFile):
    """With the metadata that its header was made from."""

    metadata: Mapping[str, Encoded] = field(default_factory=dict)


def weight_file(name: str, entries: Sequence[Entry], metadata: Mapping[str, Any], variant: str = "") -> WeightFile:
    """One whole GGUF. `gguf_values.encode` says how the metadata's values are typed."""
    return weight_files(name, entries, metadata, variant)[0]


def weight_files(
    name: str, entries: Sequence[Entry], metadata: Mapping[str, Any], variant: str = "", max_size: int | None = None
) -> list[WeightFile]:
    """A GGUF in parts of at most `max_size` bytes, named as llama.cpp looks for them; just `name` if one will do.

    A tensor is never cut, so one that is too large has a part to itself.
    """
    encoded = {key: encode(key, value) for key, value in metadata.items() if key not in SPLIT_KEYS}
    alignment = alignment_of(encoded)
    padded = [replace(entry, padding=-entry.nbytes % alignment) for entry in entries]
    whole = GgufFile(name, _header(encoded, padded), padded, variant, encoded)
    room = _RECORD_BYTES + alignment
    if max_size is None or whole.nbytes + room <= max_size:
        return [whole]

    # Each part is a GGUF of its own. The first holds the model's metadata.
    others = {key: value for key, value in encoded.items() if key == "general.alignment"}

    def part(index: int, count: int, group: list[Entry]) -> GgufFile:
        numbers = (np.uint16(index), np.uint16(count), np.int32(len(padded)))
        split = {key: encode(key, number) for key, number in zip(SPLIT_KEYS, numbers, strict=True)}
        keys = (others if index else encoded) | split
        own_name = part_name(name.removesuffix(".gguf"), index, count)
        return GgufFile(own_name, _header(keys, group), group, variant, keys)

    groups: list[list[Entry]] = [[]]
    size = len(part(0, 1, []).header) + room
    for entry in padded:
        cost = len(_tensor_record(entry, 0)) + entry.nbytes + entry.padding
        if groups[-1] and size + cost > max_size:
            groups.append([])
            size = len(part(1, 1, []).header) + room
        groups[-1].append(entry)
        size += cost
    if (count := len(groups)) == 1:
        return [whole]
    if count > SHARDS:
        message = f"the model would have {count} parts, and the limit is {SHARDS}"
        raise refusal("split-size", message, "raise `--split-max-size`")
    return [part(index, count, group) for index, group in enumerate(groups)]


def with_first_key(file: GgufFile, key: str, text: str) -> GgufFile:
    metadata = {key: encode(key, text)} | {other: value for other, value in file.metadata.items() if other != key}
    return replace(file, header=_header(metadata, file.entries), metadata=metadata)


def part_name(stem: str, index: int, count: int) -> str:
    return f"{stem}-{index + 1:05d}-of-{count:05d}.gguf"


def alignment_of(metadata: Mapping[str, Encoded]) -> int:
    """0 if the key has the wrong type."""
    from gguf.constants import GGUF_DEFAULT_ALIGNMENT, Keys

    if (stated := metadata.get(Keys.General.ALIGNMENT)) is None:
        return GGUF_DEFAULT_ALIGNMENT
    return int(stated.value) if stated.type_name == "uint32" else 0


def _header(metadata: Mapping[str, Encoded], entries: Sequence[Entry]) -> bytes:
    from gguf.constants import GGUF_VERSION, GGUFValueType

    parts = [MAGIC, struct.pack("<IQQ", GGUF_VERSION, len(entries), len(metadata))]
    for key, value in metadata.items():
        code = GGUFValueType[value.type.upper()]
        if value.count is None:
            parts += [pack_strings([key]), struct.pack("<I", code), value.data]
        else:
            parts += [pack_strings([key]), struct.pack("<IIQ", GGUFValueType.ARRAY, code, value.count), value.data]
    offset = 0
    for entry in entries:
        parts.append(_tensor_record(entry, offset))
        offset += entry.nbytes + entry.padding
    parts.append(bytes(-sum(map(len, parts)) % alignment_of(metadata)))
    return b"".join(parts)


def _tensor_record(entry: Entry, offset: int) -> bytes:
    from gguf.constants import GGMLQuantizationType

    name = entry.name.encode()
    shape = entry.tensor.shape
    if len(name) > MAX_NAME_BYTES or len(shape) > MAX_DIMENSIONS:
        raise refusal(
            "gguf-tensor",
            f"a GGUF cannot hold `{entry.name}`",
            "`qconvert merge` writes safetensors, which can",
            expected=f"a name of at most {MAX_NAME_BYTES} bytes and at most {MAX_DIMENSIONS} dimensions",
            found=f"{len(name)} bytes and {show_shape(shape)}",
        )
    layout = f"<Q{len(name)}sI{len(shape)}QIQ"
    return struct.pack(layout, len(name), name, len(shape), *reversed(shape), GGMLQuantizationType[entry.type], offset)
