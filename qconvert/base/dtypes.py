"""The storage types' sizes and names, and their values in numpy."""

import math
from collections.abc import Iterator, Mapping, Sequence
from functools import cache
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from qconvert.base.storage_types import BLOCK_TYPES, PLAIN_TYPES

Floats: TypeAlias = NDArray[np.float32]
Bytes: TypeAlias = NDArray[np.uint8]


class _NumpyTypes(Mapping[str, np.dtype[Any]]):
    """Importing ml_dtypes takes a third of a second, so it waits until one of its types is asked for."""

    def __getitem__(self, dtype: str) -> np.dtype[Any]:
        if dtype.startswith(("BF", "F8")):
            import ml_dtypes  # noqa: F401
        return np.dtype(PLAIN_TYPES[dtype].numpy_name)

    def __contains__(self, dtype: object) -> bool:
        return dtype in PLAIN_TYPES

    def __iter__(self) -> Iterator[str]:
        return iter(PLAIN_TYPES)

    def __len__(self) -> int:
        return len(PLAIN_TYPES)


NUMPY_TYPES = _NumpyTypes()

# The float types that qconvert writes, with their names in a config.
TORCH_NAMES = {name: record.numpy_name for name, record in PLAIN_TYPES.items() if record.outtypes}


def float_type(name: str) -> str | None:
    """`BF16` for `bf16`, `bfloat16` or `torch.bfloat16`, and so on; None if it is no type that we write."""
    spelling = name.lower().removeprefix("torch.")
    known = {torch_name: short for short, torch_name in TORCH_NAMES.items()}
    known |= {"f32": "F32", "fp32": "F32", "f16": "F16", "fp16": "F16", "half": "F16", "bf16": "BF16"}
    return known.get(spelling)


@cache
def block_layout(dtype: str) -> tuple[int, int]:
    """Values and bytes in one block of this type."""
    if dtype in PLAIN_TYPES:
        return 1, PLAIN_TYPES[dtype].block_bytes
    if dtype in BLOCK_TYPES:
        return BLOCK_TYPES[dtype].block_size, BLOCK_TYPES[dtype].block_bytes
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
