"""GGUF's metadata values, to and from their bytes. The `gguf` package spends seconds on a large vocabulary.

The reader and the writer import that package's constants only where they need them, since `merge` loads both.
"""

import struct
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from qconvert.base.errors import refusal

MAGIC = b"GGUF"
MAX_DIMENSIONS = 4
MAX_NAME_BYTES = 63  # ggml keeps a tensor's name in 64 bytes, the last of them zero

LENGTH = struct.Struct("<Q")  # comes before each string
_BATCH = 2048  # `join` takes 80 bytes for each part, which would be 80 MB for Gemma's merges at once


@dataclass(frozen=True)
class Encoded:
    """A metadata value as a file holds it."""

    type: str  # of the value or of each element, as both `GGUFValueType` and numpy name it: `uint32`, or `string`
    count: int | None  # None unless it is an array
    data: bytes

    @property
    def type_name(self) -> str:
        """Such as `uint32`, `string` or `array of float32`."""
        return self.type if self.count is None else f"array of {self.type}"

    @cached_property
    def value(self) -> Any:
        """The plain Python value. Bytes that are not UTF-8 become U+FFFD."""
        if self.type != "string":
            values = np.frombuffer(self.data, self.type).tolist()
        else:
            values = []
            data, unpack = self.data, LENGTH.unpack_from  # as locals, for a million rounds
            end = 0
            while end < len(data):
                begin = end + 8
                end = begin + unpack(data, end)[0]
                values.append(data[begin:end].decode("utf-8", "replace"))
        return values[0] if self.count is None else values


def encode(key: str, value: Any) -> Encoded:
    """An int is a uint32, a float a float32, and a list of ints an int32 array, as llama.cpp mostly expects.

    A numpy scalar or vector keeps its own type, and so does an `Encoded`.
    """
    if isinstance(value, Encoded):
        return value
    is_array = isinstance(value, list | tuple | np.ndarray)
    items: Any = value if is_array else [value]
    count = len(items) if is_array else None
    try:
        if isinstance(value, np.ndarray | np.number):
            numbers = np.asarray(value)
        elif not items or isinstance(items[0], str):
            return Encoded("string", count, pack_strings(items))
        else:
            numbers = _narrowed(np.array(items), np.int32 if is_array else np.uint32)
    except (UnicodeEncodeError, OverflowError, TypeError) as error:
        message = f"the value for `{key}` cannot be stored in a GGUF: {error}"
        raise refusal("gguf-value", message, "correct it in the model's config or tokenizer files") from error
    return Encoded(numbers.dtype.name, count, numbers.tobytes())


def pack_strings(strings: Sequence[str]) -> bytes:
    batches = []
    for start in range(0, len(strings), _BATCH):
        texts = list(map(str.encode, strings[start : start + _BATCH]))
        parts = texts * 2
        parts[::2] = map(LENGTH.pack, map(len, texts))
        parts[1::2] = texts
        batches.append(b"".join(parts))
    return b"".join(batches)


def _narrowed(numbers: np.ndarray[Any, Any], integer: type[np.integer[Any]]) -> np.ndarray[Any, Any]:
    if numbers.dtype == bool:
        return numbers
    if numbers.dtype.kind not in "iuf" or numbers.ndim != 1:
        raise TypeError("it is no text, number or list of either")
    is_float = numbers.dtype.kind == "f"
    with np.errstate(over="ignore"):
        narrow = numbers.astype(np.float32 if is_float else integer)
    lost = np.isinf(narrow) != np.isinf(numbers) if is_float else narrow != numbers
    if lost.any():
        raise OverflowError(f"{numbers[lost][0]} is outside the range of {narrow.dtype}")
    return narrow
