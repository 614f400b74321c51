"""What honest rounding to a type does: how large its error is, and how much of a small update it keeps."""

import math

import numpy as np

from qconvert.base.dtypes import NUMPY_TYPES, TORCH_NAMES, Floats, block_layout
from qconvert.base.storage_types import BLOCK_TYPES, BlockType

_GROUP = 32  # values that share a scale, in most types

_NF4_ERROR = 0.0373  # as `BlockType.rms_error`, measured on SmolLM2
_OTHER_PACKING = 0.055  # FP4's and plain 4-bit integers'; the 8-bit ones lie under it

# Any file may have passed through bf16, once as the base was unpacked and once as the merge was saved.
_BF16_ERROR = 0.00166 * math.sqrt(2)
_F16_FLOOR = 2.0**-25


def block_error(stored_as: str) -> float:
    """The RMS error of a dtype or packing, over the RMS of each group's largest value. 0 for a float type."""
    if stored_as in NUMPY_TYPES:
        return 0.0
    if stored_as in BLOCK_TYPES:
        return BLOCK_TYPES[stored_as].rms_error
    if not stored_as.isupper():
        return _NF4_ERROR if stored_as == "nf4" else _OTHER_PACKING
    values, size = block_layout(stored_as)
    return float(0.65 * 2 ** (0.25 - 8 * size / values))  # each bit halves it


def squared_error(stored_as: str, count: int, energy: float, peak_energy: float) -> float:
    """The squared error to expect in `count` values, given the sums of their squares and their groups' peaks'."""
    return block_error(stored_as) ** 2 * peak_energy + _BF16_ERROR**2 * energy + _F16_FLOOR**2 * count


def peak_energy(values: Floats) -> float:
    """The sum of squares if every value were the largest of its group."""
    groups = _groups(values)
    return float(np.square(np.abs(groups).max(axis=1), dtype=np.float64).mean()) * values.size


def has_few_levels(values: Floats) -> bool:
    """Whether these were 4-bit values once, packed now or not."""
    groups = np.sort(_groups(values), axis=1)
    return groups.shape[1] == _GROUP and bool(np.mean(np.count_nonzero(np.diff(groups), axis=1) < 16) > 0.9)


def round_trips(values: Floats, stored_as: str) -> list[Floats]:
    """The values rounded to the nearest of a type: directly, and by way of each 16-bit type.

    For a type whose encoder searches, only the first step is taken; `fitted_range` stands for the second.
    """
    with np.errstate(over="ignore"):
        routes = [values.astype(NUMPY_TYPES[first]).astype(np.float32) for first in TORCH_NAMES]
        if stored_as in TORCH_NAMES:
            return [route.astype(NUMPY_TYPES[stored_as]).astype(np.float32) for route in routes]
    block = BLOCK_TYPES.get(stored_as)
    if block and block.block_size == _GROUP and not block.has_iq4_levels:  # the `gguf` package encodes as ggml does
        import gguf

        kind = gguf.GGMLQuantizationType[stored_as]
        routes += [gguf.dequantize(gguf.quantize(route, kind), kind) for route in routes]
    return routes


def fitted_range(stored_as: str, update_over_error: float) -> tuple[float, float]:
    """The least and most of an update to a 4-bit base that a searching encoder keeps. A large update dithers."""
    if stored_as in NUMPY_TYPES or update_over_error > 1.5:
        return 1.0, 1.0
    return BLOCK_TYPES.get(stored_as, BlockType).kept_by_ggml  # the default is for the coarsest types


def _groups(values: Floats) -> Floats:
    length = min(_GROUP, values.size)
    return values.reshape(-1)[: values.size // length * length].reshape(-1, length)
