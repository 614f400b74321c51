"""A small sample of an adapter's update, which further training changes only as much as it changes the update.

Runs that share a seed share their first `lora_A`, so the factors themselves would make strangers look alike.
"""

import base64
import math
import zlib
from collections.abc import Sequence
from typing import Any, TypeAlias, TypeVar

import numpy as np
from numpy.typing import NDArray

from qconvert.adapters.adapter import Adapter
from qconvert.core.factors import Factors, product

Sample: TypeAlias = NDArray[np.float64]
Item = TypeVar("Item")

# These three fix where the values come from, so a change makes the sketches in merged folders useless.
_VALUES = 1024
_MATRICES = 16
_ROW_STEP, _COLUMN_STEP = math.sqrt(2) - 1, math.sqrt(3) - 1  # irrational, to spread the places evenly

# Unrelated sketches have a cosine of 0, give or take 0.03.
_ALIKE, _RELATED = 0.7, 0.25
_MOST = 0.7  # of an update


def sketch(adapter: Adapter) -> Sample:
    """Entries of the update, from matrices spread over the adapter's."""
    updates = {lora.module: lora.factors for lora in adapter.edits.loras}
    for lora in adapter.edits.parameter_loras:
        if len(lora.a.shape) == len(lora.b.shape) == 2 and lora.b.width == lora.a.rows:
            updates[f"{lora.module}.{lora.depth}"] = product(lora.b, lora.a)  # the sum over the experts
    chosen = spread(sorted(updates), _MATRICES)
    values = np.zeros(_VALUES)
    for number, module in enumerate(chosen):
        places = np.arange(number, _VALUES, len(chosen))
        values[places] = _entries(updates[module], places + _offset(module))
    return values if np.isfinite(values).all() else np.zeros(_VALUES)


def spread(items: Sequence[Item], count: int) -> list[Item]:
    """At most `count` of them, evenly spaced."""
    count = min(count, len(items))
    return [items[index * len(items) // count] for index in range(count)]


def _offset(module: str) -> int:
    """Equal factors on different modules are different updates. The start of a name varies with the library."""
    end = ".".join(module.split(".")[-3:])
    return zlib.crc32(end.encode(errors="replace")) % (1 << 20)


def _entries(factors: Factors, places: NDArray[np.intp]) -> Sample:
    left, right = factors.left(0), factors.right(0)
    rows = (places * _ROW_STEP % 1 * left.shape[0]).astype(np.intp)
    columns = (places * _COLUMN_STEP % 1 * right.shape[1]).astype(np.intp)
    with np.errstate(invalid="ignore"):
        # A running sum has one order, so the record is the same on every CPU.
        return np.cumsum(left[rows].astype(np.float64) * right.T[columns], axis=1)[:, -1]


def overlap(first: Sample, second: Sample) -> float:
    """1 if the two are much the same update, or one holds most of the other; -1 for the opposite; else 0."""
    first, second = first - np.median(first), second - np.median(second)
    smaller, larger = sorted((float(np.sum(first * first)), float(np.sum(second * second))))
    if not smaller:
        return 0.0
    shared = float(np.sum(first * second))
    cosine = abs(shared) / math.sqrt(smaller * larger)
    is_held = cosine > _RELATED and abs(shared) / smaller > _MOST
    return math.copysign(1, shared) if cosine > _ALIKE or is_held else 0.0


def to_json(sample: Sample) -> dict[str, Any]:
    """Signed bytes in base32, and their scale. Base64 could spell an access token, which outputs are cleared of."""
    scale = float(np.abs(sample).max()) / 127
    codes = np.rint(sample / (scale or 1)).astype(np.int8)
    return {"scale": float(f"{scale:.4g}"), "codes": base64.b32encode(codes.tobytes()).decode()}


def from_json(value: object) -> Sample:
    """Zeros, which overlap with nothing, if there is no usable sketch."""
    match value:
        case {"scale": float(scale), "codes": str(text)} if 0 < scale < 1e30:
            try:
                codes = np.frombuffer(base64.b32decode(text), np.int8)
            except ValueError:
                return np.zeros(_VALUES)
            return codes * np.float64(scale) if codes.size == _VALUES else np.zeros(_VALUES)
    return np.zeros(_VALUES)
