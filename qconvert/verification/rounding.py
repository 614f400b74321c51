"""What honest rounding to a type does: how large its error is, and how much of a small update it keeps."""

import math

import numpy as np

from qconvert.base.dtypes import NUMPY_TYPES, TORCH_NAMES, Floats, block_layout

RUN = 32  # values that share a scale, in most types

# The RMS error of ggml's encoders and bitsandbytes', over the RMS of each run's largest value. Measured on SmolLM2.
_ERRORS = {
    "Q8_0": 0.0022, "Q6_K": 0.0074, "Q5_K": 0.0149, "Q5_1": 0.0156, "Q5_0": 0.0185, "Q4_K": 0.0294, "Q4_1": 0.0322,
    "Q4_0": 0.037, "IQ4_NL": 0.0313, "IQ4_XS": 0.0316, "Q3_K": 0.0622, "Q2_K": 0.122, "nf4": 0.0373,
}  # fmt: skip
_OTHER_PACKING = 0.055  # FP4's and plain 4-bit integers'; the 8-bit ones lie under it

# Any file may have passed through bf16, once as the base was unpacked and once as the merge was saved.
_BF16_ERROR = 0.00166 * math.sqrt(2)
_F16_FLOOR = 2.0**-25

# An encoder that fits its scales to a 4-bit base's 16 levels keeps this much of an update that is far under its step.
_FITTED = {
    "Q6_K": (0.65, 1.0), "Q5_K": (0.65, 1.0), "Q5_1": (0.5, 1.0), "Q5_0": (0.6, 1.0), "Q4_K": (0.45, 1.0),
    "Q4_1": (0.4, 1.0), "Q4_0": (0.5, 1.0), "IQ4_NL": (0.35, 1.0), "IQ4_XS": (0.4, 1.0), "Q8_0": (1.0, 1.0),
}  # fmt: skip
_COARSE = (0.7, 2.5)  # with fewer levels than the base has
_UNSEARCHED = ("Q8_0", "Q5_1", "Q5_0", "Q4_1", "Q4_0")  # the `gguf` package encodes these exactly as ggml does


def block_error(stored_as: str) -> float:
    """The RMS error of a dtype or packing, over the RMS of each run's largest value. 0 for a float type."""
    if stored_as in NUMPY_TYPES:
        return 0.0
    if stored_as in _ERRORS or not stored_as.isupper():
        return _ERRORS.get(stored_as, _OTHER_PACKING)
    values, size = block_layout(stored_as)
    return float(0.65 * 2 ** (0.25 - 8 * size / values))  # each bit halves it


def squared_error(stored_as: str, count: int, energy: float, peak_energy: float) -> float:
    """The summed squared error to expect in `count` values, given the sums of their squares and their runs' peaks'."""
    return block_error(stored_as) ** 2 * peak_energy + _BF16_ERROR**2 * energy + _F16_FLOOR**2 * count


def peak_energy(values: Floats) -> float:
    """The sum of squares if every value were the largest of its run."""
    runs = _runs(values)
    return float(np.square(np.abs(runs).max(axis=1), dtype=np.float64).mean()) * values.size


def has_few_levels(values: Floats) -> bool:
    """Whether these were 4-bit values once, packed now or not."""
    runs = np.sort(_runs(values), axis=1)
    return runs.shape[1] == RUN and bool(np.mean(np.count_nonzero(np.diff(runs), axis=1) < 16) > 0.9)


def round_trips(values: Floats, stored_as: str) -> list[Floats]:
    """The values rounded to the nearest of a type: directly, and by way of each 16-bit type.

    For a type whose encoder searches, only the first step is taken; `fitted_range` stands for the second.
    """
    with np.errstate(over="ignore"):
        routes = [values.astype(NUMPY_TYPES[first]).astype(np.float32) for first in TORCH_NAMES]
        if stored_as in TORCH_NAMES:
            return [route.astype(NUMPY_TYPES[stored_as]).astype(np.float32) for route in routes]
    if stored_as in _UNSEARCHED:
        import gguf

        kind = gguf.GGMLQuantizationType[stored_as]
        routes += [gguf.dequantize(gguf.quantize(route, kind), kind) for route in routes]
    return routes


def fitted_range(stored_as: str, update_over_error: float) -> tuple[float, float]:
    """The least and most of an update to a 4-bit base that a searching encoder keeps. A large update dithers."""
    if stored_as in NUMPY_TYPES or update_over_error > 1.5:
        return 1.0, 1.0
    return _FITTED.get(stored_as, _COARSE)


def _runs(values: Floats) -> Floats:
    length = min(RUN, values.size)
    return values.reshape(-1)[: values.size // length * length].reshape(-1, length)
