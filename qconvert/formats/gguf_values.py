"""GGUF's type codes, and metadata values to and from their bytes.

The `gguf` package has these too, but importing it takes longer than planning a conversion, and it spends
seconds on a large vocabulary. The tests hold this module to that package.
"""

import struct
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from qconvert.base.errors import refusal

MAGIC = b"GGUF"
DEFAULT_ALIGNMENT = 32
MAX_DIMENSIONS = 4
MAX_NAME_BYTES = 63  # ggml keeps a tensor's name in 64 bytes, the last of them zero

TENSOR_TYPES = {
    "F32": 0, "F16": 1, "Q4_0": 2, "Q4_1": 3, "Q5_0": 6, "Q5_1": 7, "Q8_0": 8, "Q8_1": 9,
    "Q2_K": 10, "Q3_K": 11, "Q4_K": 12, "Q5_K": 13, "Q6_K": 14, "Q8_K": 15,
    "IQ2_XXS": 16, "IQ2_XS": 17, "IQ3_XXS": 18, "IQ1_S": 19, "IQ4_NL": 20, "IQ3_S": 21, "IQ2_S": 22, "IQ4_XS": 23,
    "I8": 24, "I16": 25, "I32": 26, "I64": 27, "F64": 28, "IQ1_M": 29, "BF16": 30,
    "TQ1_0": 34, "TQ2_0": 35, "MXFP4": 39, "NVFP4": 40, "Q1_0": 41,
}  # fmt: skip

UINT32, STRING, ARRAY = 4, 8, 9
_NUMBERS = {0: "u1", 1: "i1", 2: "<u2", 3: "<i2", 4: "<u4", 5: "<i4", 6: "<f4", 7: "?", 10: "<u8", 11: "<i8", 12: "<f8"}
NUMBER_TYPES: dict[int, np.dtype[Any]] = {code: np.dtype(name) for code, name in _NUMBERS.items()}
_NUMBER_CODES = {dtype: code for code, dtype in NUMBER_TYPES.items()}

LENGTH = struct.Struct("<Q")  # comes before each string
_BATCH = 2048  # `join` takes 80 bytes for each part, which would be 80 MB for Gemma's merges at once


@dataclass(frozen=True)
class Encoded:
    """A metadata value as a file holds it."""

    type: int  # of the value, or of each element of an array
    count: int | None  # None unless it is an array
    data: bytes

    @property
    def type_name(self) -> str:
        """Such as `uint32`, `string` or `array of float32`."""
        name = "string" if self.type == STRING else NUMBER_TYPES[self.type].name
        return name if self.count is None else f"array of {name}"

    def decode(self) -> Any:
        """The plain Python value. Bytes that are not UTF-8 become U+FFFD."""
        if self.type != STRING:
            values = np.frombuffer(self.data, NUMBER_TYPES[self.type]).tolist()
        else:
            values, data, end, unpack = [], self.data, 0, LENGTH.unpack_from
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
            return Encoded(STRING, count, pack_strings(items))
        else:
            numbers = _narrowed(np.array(items), np.int32 if is_array else np.uint32)
    except (UnicodeEncodeError, OverflowError, TypeError) as error:
        message = f"the value for `{key}` cannot be stored in a GGUF: {error}"
        raise refusal("gguf-value", message, "correct it in the model's config or tokenizer files") from error
    return Encoded(_NUMBER_CODES[numbers.dtype], count, numbers.tobytes())


def pack_strings(strings: Sequence[str]) -> bytes:
    batches = []
    for start in range(0, len(strings), _BATCH):
        texts = list(map(str.encode, strings[start : start + _BATCH]))
        parts = texts * 2
        parts[::2], parts[1::2] = map(LENGTH.pack, map(len, texts)), texts
        batches.append(b"".join(parts))
    return b"".join(batches)


def _narrowed(numbers: np.ndarray[Any, Any], integer: type[np.integer[Any]]) -> np.ndarray[Any, Any]:
    if numbers.dtype == bool:
        return numbers
    if numbers.dtype.kind not in "iuf" or numbers.ndim != 1:
        raise TypeError("it is no text, number or list of either")
    with np.errstate(over="ignore"):
        narrow = numbers.astype(np.float32 if numbers.dtype.kind == "f" else integer)
    lost = np.isinf(narrow) != np.isinf(numbers) if numbers.dtype.kind == "f" else narrow != numbers
    if lost.any():
        raise OverflowError(f"{numbers[lost][0]} is outside the range of {narrow.dtype}")
    return narrow
