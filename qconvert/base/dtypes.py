"""Storage types, under the names that safetensors and ggml share: `BF16`, `I64`, `Q4_K`."""

import math
from collections.abc import Iterator, Mapping, Sequence
from functools import cache
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

Floats: TypeAlias = NDArray[np.float32]
Bytes: TypeAlias = NDArray[np.uint8]

# Each plain type's bytes, and its name in numpy.
_ELEMENTS = {
    "F64": (8, "float64"), "F32": (4, "float32"), "F16": (2, "float16"), "BF16": (2, "bfloat16"),
    "F8_E4M3": (1, "float8_e4m3fn"), "F8_E5M2": (1, "float8_e5m2"), "F8_E8M0": (1, "float8_e8m0fnu"),
    "I64": (8, "int64"), "I32": (4, "int32"), "I16": (2, "int16"), "I8": (1, "int8"),
    "U64": (8, "uint64"), "U32": (4, "uint32"), "U16": (2, "uint16"), "U8": (1, "uint8"),
    "BOOL": (1, "bool"), "C64": (8, "complex64"),
}  # fmt: skip


class _NumpyTypes(Mapping[str, np.dtype[Any]]):
    """Importing ml_dtypes takes a third of a second, so it waits until one of its types is asked for."""

    def __getitem__(self, dtype: str) -> np.dtype[Any]:
        if dtype.startswith(("BF", "F8")):
            import ml_dtypes  # noqa: F401
        return np.dtype(_ELEMENTS[dtype][1])

    def __contains__(self, dtype: object) -> bool:
        return dtype in _ELEMENTS

    def __iter__(self) -> Iterator[str]:
        return iter(_ELEMENTS)

    def __len__(self) -> int:
        return len(_ELEMENTS)


NUMPY_TYPES = _NumpyTypes()

# The block types that qconvert writes, with a block's values and bytes. Asking `gguf` would cost its import.
BLOCK_TYPES = {
    "Q8_0": (32, 34), "Q4_0": (32, 18), "Q4_1": (32, 20), "Q5_0": (32, 22), "Q5_1": (32, 24), "IQ4_NL": (32, 18),
    "Q2_K": (256, 84), "Q3_K": (256, 110), "Q4_K": (256, 144), "Q5_K": (256, 176), "Q6_K": (256, 210),
    "IQ4_XS": (256, 136),
}  # fmt: skip

# The float types that qconvert writes, with their names in a config.
TORCH_NAMES = {"F32": "float32", "F16": "float16", "BF16": "bfloat16"}


def float_type(name: str) -> str | None:
    """`BF16` for `bf16`, `bfloat16` or `torch.bfloat16`, and so on; None if it is no type that we write."""
    spelling = name.lower().removeprefix("torch.")
    known = {torch_name: short for short, torch_name in TORCH_NAMES.items()}
    known |= {"f32": "F32", "fp32": "F32", "f16": "F16", "fp16": "F16", "half": "F16", "bf16": "BF16"}
    return known.get(spelling)


@cache
def block_layout(dtype: str) -> tuple[int, int]:
    """Values and bytes in one block of this type."""
    if dtype in NUMPY_TYPES:
        return 1, _ELEMENTS[dtype][0]
    if dtype in BLOCK_TYPES:
        return BLOCK_TYPES[dtype]
    from gguf.constants import GGML_QUANT_SIZES, GGMLQuantizationType

    return GGML_QUANT_SIZES[GGMLQuantizationType[dtype]]


def as_floats(data: Bytes, dtype: str) -> Floats:
    """The values in these bytes of a plain type."""
    if dtype == "BF16":
        return np.left_shift(data.view(np.uint16), 16, dtype=np.uint32).view(np.float32)
    return data.view(NUMPY_TYPES[dtype]).astype(np.float32)


def byte_size(dtype: str, shape: Sequence[int]) -> int:
    values, size = block_layout(dtype)
    return math.prod(shape) // values * size
