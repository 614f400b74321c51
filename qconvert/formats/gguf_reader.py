"""Reading a GGUF's header, with its values and tensors decoded only when asked for.

The `gguf` package's reader needs 20 s and 1.4 GB for Gemma's vocabulary, maps the whole file, and trusts its counts.
This one refuses what llama.cpp's loader refuses.
"""

import math
import re
import struct
from collections import UserDict
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from qconvert.base.dtypes import NUMPY_TYPES, Floats, block_layout
from qconvert.base.errors import Refusal, refusal, show_shape
from qconvert.base.limits import HEADER_BYTES, ROW, SHARDS, VALUES, require_within
from qconvert.base.storage_types import BLOCK_TYPES
from qconvert.core.stored import InputFile, Stored, spans_of
from qconvert.formats.gguf_values import LENGTH, MAGIC, MAX_DIMENSIONS, MAX_NAME_BYTES, Encoded, encode
from qconvert.formats.gguf_writer import SPLIT_KEYS, alignment_of, part_name

# Gemma 4's vocabulary, the largest in use, has 1.3 million elements. Stacked experts keep tensors to a few thousand.
MAX_KEYS = 1 << 14
MAX_KEY_BYTES = 0xFFFF
MAX_TENSORS = 1 << 17
MAX_ELEMENTS = 1 << 23  # of all arrays together
MAX_ALIGNMENT = 1 << 20

_PART_NAME = re.compile(r"(.*)-([0-9]{5})-of-([0-9]{5})\.gguf", re.DOTALL)
_GET_AGAIN = "download or convert it again"


class GgufTensor(Stored):
    """`dtype` is its ggml type, and `shape` is in numpy's order, row length last. Reading decodes the blocks."""

    def read_into(self, start: int, out: Floats) -> None:
        if self.dtype in NUMPY_TYPES:
            return super().read_into(start, out)
        data = self.byte_range(start * self.row_bytes, (start + len(out)) * self.row_bytes, "gguf")
        if self.dtype in BLOCK_TYPES:
            from qconvert.kernels.decode import decode

            return decode(self.dtype, data, out)
        import gguf

        try:
            with np.errstate(all="ignore"):  # a scale that is not finite is the caller's to report
                out.reshape(-1)[:] = gguf.dequantize(data, gguf.GGMLQuantizationType[self.dtype])
        except NotImplementedError as error:
            message = f"`{self.file.path}` has a tensor of type {self.dtype}, which cannot be decoded"
            raise refusal("gguf-type", message, "convert the model again, to another type") from error


class Metadata(UserDict[str, Any]):
    """Plain Python values, each decoded when first asked for."""

    @property
    def encoded(self) -> dict[str, Encoded]:
        """Gives a value's type and length without decoding it, and the writer copies it exactly."""
        return self.data

    def __getitem__(self, key: str) -> Any:
        return self.encoded[key].value

    def __setitem__(self, key: str, value: Any) -> None:
        self.encoded[key] = encode(key, value)


@dataclass(frozen=True)
class Gguf:
    metadata: Metadata
    tensors: dict[str, GgufTensor]  # in the order of the files
    files: tuple[InputFile, ...]  # several if the model is split


def is_gguf(path: Path) -> bool:
    """By its first bytes: Ollama's blobs have no suffix."""
    return path.is_file() and _has_magic(InputFile(path))


def _has_magic(file: InputFile) -> bool:
    return file.first_bytes(len(MAGIC)) == MAGIC


def read_gguf(path: Path) -> Gguf:
    """The whole model, given its one file or any of its parts."""
    given = _read_file(path)
    index, count, _ = _split_keys(given)
    if count <= 1:
        return given
    match = _PART_NAME.fullmatch(path.name)
    if not match or (int(match[2]), int(match[3])) != (index + 1, count) or index >= count:
        message = f"`{path}` is part {index + 1} of {count}, and its name does not say so"
        raise refusal("gguf-split", message, f"llama.cpp finds parts by name: `{part_name('NAME', index, count)}`")
    require_within(count, SHARDS, f"the number of parts of `{path}`")
    first = given
    files: list[InputFile] = []
    tensors: dict[str, GgufTensor] = {}
    for number in range(count):
        other = path.with_name(part_name(match[1], number, count))
        if not other.is_file():
            message = f"`{other}`, part {number + 1} of {count}, is missing"
            raise refusal("gguf-split", message, "put all the parts in one folder")
        part = given if number == index else _read_file(other)
        if _split_keys(part)[:2] != (number, count) or not tensors.keys().isdisjoint(part.tensors):
            raise refusal("gguf-split", f"`{other}` does not belong with the other parts", _GET_AGAIN)
        if number == 0:
            first = part
        files += part.files
        tensors |= part.tensors
        require_within(len(tensors), MAX_TENSORS, f"the number of tensors in `{path}`")
    if (total := _split_keys(first)[2]) != len(tensors):
        message = f"the parts of `{path}` do not add up to one model"
        raise refusal("gguf-split", message, _GET_AGAIN, expected=f"{total} tensors", found=str(len(tensors)))
    return Gguf(first.metadata, tensors, tuple(files))


def _split_keys(part: Gguf) -> tuple[int, ...]:
    numbers = tuple(part.metadata.get(key, 0) for key in SPLIT_KEYS)
    if not all(type(number) is int and number >= 0 for number in numbers):
        raise _damaged(part.files[0].path, "its `split` keys are not counts")
    return numbers


def _read_file(path: Path) -> Gguf:
    file = InputFile(path)
    header = _Header(file)
    if not _has_magic(file):
        hint = "if it came from a download or a git clone, check that it is the file itself and not a link to it"
        raise refusal("not-gguf", f"`{path}` is not a GGUF file", hint)
    version, tensor_count, key_count = header.unpack("<4xIQQ")
    if version not in (2, 3):
        found = "a big-endian file" if version in (2 << 24, 3 << 24) else str(version)
        message = f"`{path}` is in a GGUF version that cannot be read"
        raise refusal("gguf-version", message, _GET_AGAIN, expected="2 or 3", found=found)
    require_within(tensor_count, MAX_TENSORS, f"the number of tensors in `{path}`")
    require_within(key_count, MAX_KEYS, f"the number of keys in `{path}`")

    metadata = Metadata()
    for _ in range(key_count):
        key = header.name("a key", MAX_KEY_BYTES)
        if not key or key in metadata:
            raise _damaged(path, f"the key `{key}` comes twice" if key else "a key is empty")
        metadata[key] = header.value(key)
    alignment = alignment_of(metadata.encoded)
    if alignment.bit_count() != 1:
        raise _damaged(path, "`general.alignment` is not a power of two in a uint32")
    require_within(alignment, MAX_ALIGNMENT, f"the alignment of `{path}`")

    records = [header.tensor_record() for _ in range(tensor_count)]
    start = expected = header.position + -header.position % alignment
    tensors: dict[str, GgufTensor] = {}
    for name, shape, dtype, offset in records:
        if name in tensors:
            raise _damaged(path, f"the tensor `{name}` comes twice")
        if start + offset != expected:
            raise _damaged(path, f"`{name}` starts at {offset}, but the tensors before it end at {expected - start}")
        tensors[name] = tensor = GgufTensor(file, expected, shape, dtype)
        expected += tensor.nbytes + -tensor.nbytes % alignment
    if (end := max((tensor.offset + tensor.nbytes for tensor in tensors.values()), default=0)) > file.size:
        raise _truncated(file, f"{end:,} bytes")
    file.watch(spans_of(tensors))
    return Gguf(metadata, tensors, (file,))


class _Header:
    """A cursor over the start of a file. Nothing says how long a header is, so more is read as it is needed."""

    def __init__(self, file: InputFile) -> None:
        self._file = file
        self._path = file.path
        self._data = bytearray()
        self._elements = 0
        self.position = 0

    def take(self, size: int) -> bytes:
        begin = self.position
        self.position += size
        return self._since(begin)

    def unpack(self, layout: str) -> tuple[int, ...]:
        return struct.unpack(layout, self.take(struct.calcsize(layout)))

    def name(self, what: str, limit: int) -> str:
        (length,) = self.unpack("<Q")
        require_within(length, limit, f"the length of {what} in `{self._path}`")
        try:
            return self.take(length).decode()
        except UnicodeDecodeError as error:
            raise _damaged(self._path, f"the name at byte {self.position - length} is not UTF-8") from error

    def value(self, key: str) -> Encoded:
        from gguf.constants import GGUFValueType

        (code,) = self.unpack("<I")
        count = None
        if code == GGUFValueType.ARRAY:
            code, count = self.unpack("<IQ")
            self._elements += count
            require_within(self._elements, MAX_ELEMENTS, f"the length of the arrays up to `{key}` in `{self._path}`")
        if code == GGUFValueType.ARRAY or code > max(GGUFValueType):
            what = "nests arrays" if code == GGUFValueType.ARRAY else f"has the unknown type {code}"
            raise _damaged(self._path, f"`{key}` {what}")
        kind = GGUFValueType(code).name.lower()
        items = 1 if count is None else count
        data = self._strings(items) if kind == "string" else self.take(items * np.dtype(kind).itemsize)
        return Encoded(kind, count, data)

    def tensor_record(self) -> tuple[str, tuple[int, ...], str, int]:
        from gguf.constants import GGML_QUANT_SIZES, GGMLQuantizationType

        name = self.name("a tensor's name", MAX_NAME_BYTES)
        (rank,) = self.unpack("<I")
        require_within(rank, MAX_DIMENSIONS, f"the number of axes of `{name}` in `{self._path}`")
        *sizes, code, offset = self.unpack(f"<{rank}QIQ")
        shape = tuple(reversed(sizes))
        require_within(math.prod(shape[-1:]), ROW, f"the row length of `{name}` in `{self._path}`")
        require_within(math.prod(filter(None, shape)), VALUES, f"the size of `{name}` in `{self._path}`")
        if code not in GGML_QUANT_SIZES:
            message = f"`{name}` in `{self._path}` has the unknown tensor type {code}"
            raise refusal("gguf-type", message, "the file is damaged, or its type is newer than this qconvert")
        dtype = GGMLQuantizationType(code).name
        if math.prod(shape[-1:]) % block_layout(dtype)[0]:
            raise _damaged(self._path, f"the rows of `{name}` ({show_shape(shape)}) are not whole {dtype} blocks")
        return name, shape, dtype, offset

    def _strings(self, count: int) -> bytes:
        """Step over `count` strings without decoding them."""
        begin = position = self.position
        data, unpack = self._data, LENGTH.unpack_from  # as locals, for a million rounds
        last = len(data) - 8
        for _ in range(count):
            if position > last:
                self._load(position + 8)
                last = len(data) - 8
            position += 8 + unpack(data, position)[0]
        self.position = position
        return self._since(begin)

    def _since(self, begin: int) -> bytes:
        if self.position > len(self._data):
            self._load(self.position)
        return bytes(memoryview(self._data)[begin : self.position])

    def _load(self, end: int) -> None:
        if end > self._file.size:
            raise _truncated(self._file, f"at least {end:,} bytes of header")
        require_within(end, HEADER_BYTES, f"the size of the header of `{self._path}`")
        have = len(self._data)
        ahead = min(2 * have + (64 << 10), self._file.size, HEADER_BYTES)
        self._data += self._file.read(have, max(end, ahead) - have)


def _damaged(path: Path, fault: str) -> Refusal:
    return refusal("gguf-structure", f"`{path}` is damaged: {fault}", _GET_AGAIN)


def _truncated(file: InputFile, expected: str) -> Refusal:
    return refusal("truncated", f"`{file.path}` is cut short", _GET_AGAIN, expected=expected, found=f"{file.size:,}")
