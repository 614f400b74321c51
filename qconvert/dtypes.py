"""Storage types, under the names that safetensors and ggml share: `BF16`, `I64`, `Q4_K`."""

import math
from collections.abc import Sequence
from functools import cache
from typing import Any, TypeAlias

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

Floats: TypeAlias = NDArray[np.float32]
Bytes: TypeAlias = NDArray[np.uint8]

_ELEMENTS = {
    "F64": np.float64, "F32": np.float32, "F16": np.float16, "BF16": ml_dtypes.bfloat16,
    "F8_E4M3": ml_dtypes.float8_e4m3fn, "F8_E5M2": ml_dtypes.float8_e5m2, "F8_E8M0": ml_dtypes.float8_e8m0fnu,
    "I64": np.int64, "I32": np.int32, "I16": np.int16, "I8": np.int8,
    "U64": np.uint64, "U32": np.uint32, "U16": np.uint16, "U8": np.uint8,
    "BOOL": np.bool_, "C64": np.complex64,
}  # fmt: skip
NUMPY_TYPES: dict[str, np.dtype[Any]] = {name: np.dtype(element) for name, element in _ELEMENTS.items()}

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
        return 1, NUMPY_TYPES[dtype].itemsize
    if dtype in BLOCK_TYPES:
        return BLOCK_TYPES[dtype]
    from gguf.constants import GGML_QUANT_SIZES, GGMLQuantizationType

    return GGML_QUANT_SIZES[GGMLQuantizationType[dtype]]


def byte_size(dtype: str, shape: Sequence[int]) -> int:
    values, size = block_layout(dtype)
    return math.prod(shape) // values * size
