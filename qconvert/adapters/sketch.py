"""A small sample of an adapter's update, which further training changes only as much as it changes the update.

Runs that share a seed share their first `lora_A`, so the factors themselves would make strangers look alike.
"""

import base64
import math
import zlib
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, NamedTuple, TypeAlias, TypeVar

import numpy as np
from numpy.typing import NDArray

from qconvert.adapters.adapter import Adapter
from qconvert.core.lowrank import LowRank, product

Sample: TypeAlias = NDArray[np.float64]
Item = TypeVar("Item")

# These three fix where the values come from, so a change makes the sketches in merged folders useless.
_VALUES = 1024
_MATRICES = 16
_ROW_STEP, _COLUMN_STEP = math.sqrt(2) - 1, math.sqrt(3) - 1  # irrational, to spread the places evenly


class Overlap(NamedTuple):
    """How two samples of updates compare."""

    cosine: float  # of unrelated ones: 0, give or take 0.03
    held: float  # the share of the smaller that lies in the larger

    @property
    def is_alike(self) -> bool:
        """As continuations are, but also separate runs from one seed, which all learn the same chat format."""
        return abs(self.cosine) > 0.7 or (abs(self.cosine) > 0.25 and self.held > 0.7)

    @property
    def is_continuation(self) -> bool:
        """Further training adds to an update. Of two separate runs of one length, neither holds the other whole."""
        return abs(self.cosine) > 0.8 and self.held > 0.99


def sketch(adapter: Adapter) -> Sample:
    """Entries of the update."""
    updates = _updates(adapter)
    values = np.zeros(_VALUES)
    for number, (module, factors) in enumerate(updates.items()):
        places = np.arange(number, _VALUES, len(updates))
        values[places] = _entries(factors, places + _offset(module))
    return values if np.isfinite(values).all() else np.zeros(_VALUES)


def _updates(adapter: Adapter) -> dict[str, LowRank]:
    """Of a few modules, spread over the adapter's."""
    updates = {lora.module: lora.factors for lora in adapter.edits.loras}
    for lora in adapter.edits.parameter_loras:
        if len(lora.a.shape) == len(lora.b.shape) == 2 and lora.b.width == lora.a.rows:
            updates[f"{lora.module}.{lora.depth}"] = product(lora.b, lora.a)  # the sum over the experts
    return {module: updates[module] for module in spread(sorted(updates), _MATRICES)}


def spread(items: Sequence[Item], count: int) -> list[Item]:
    """At most `count` of them, evenly spaced."""
    count = min(count, len(items))
    return [items[index * len(items) // count] for index in range(count)]


def _offset(module: str) -> int:
    """Equal factors on different modules are different updates. The start of a name varies with the library."""
    end = ".".join(module.split(".")[-3:])
    return zlib.crc32(end.encode(errors="replace")) % (1 << 20)


def _entries(factors: LowRank, places: NDArray[np.intp]) -> Sample:
    left, right = factors.left(0), factors.right(0)
    rows = (places * _ROW_STEP % 1 * left.shape[0]).astype(np.intp)
    columns = (places * _COLUMN_STEP % 1 * right.shape[1]).astype(np.intp)
    with np.errstate(invalid="ignore"):
        # A running sum has one order, so the record is the same on every CPU.
        return np.cumsum(left[rows].astype(np.float64) * right.T[columns], axis=1)[:, -1]


def overlap(first: Sample, second: Sample) -> Overlap:
    first = first - np.median(first)
    second = second - np.median(second)
    smaller, larger = sorted(float(np.sum(sample * sample)) for sample in (first, second))
    if not smaller:
        return Overlap(cosine=0.0, held=0.0)
    shared = float(np.sum(first * second))
    return Overlap(cosine=shared / math.sqrt(smaller * larger), held=abs(shared) / smaller)


def is_one_update(first: Adapter, second: Adapter) -> bool:
    """Whether either continues the other's training."""
    is_alike = overlap(sketch(first), sketch(second)).is_alike
    return is_alike and (_continues(first, second) or _continues(second, first))


def _continues(later: Adapter, earlier: Adapter) -> bool:
    """Whether `later` holds even the weakest direction of `earlier`'s update, in which separate runs differ most."""
    shares = []
    for new, old in zip(_updates(later).values(), _updates(earlier).values(), strict=False):
        if new.shape == old.shape and 0 < old.rms < math.inf:
            directions, sizes, _ = np.linalg.svd(old.left(0), full_matrices=False)
            weakest = directions[:, sizes > 1e-3 * sizes[0]][:, -1]
            new_row, old_row = (weakest @ factors.left(0) @ factors.right(0) for factors in (new, old))
            shares.append(new_row @ old_row / (old_row @ old_row))
    return bool(shares) and bool(abs(np.median(shares)) > 0.95)


def to_json(sample: Sample) -> dict[str, Any]:
    """Signed bytes in base32, and their scale. Base64 could spell an access token, which outputs are cleared of."""
    scale = float(np.abs(sample).max()) / 127
    codes = np.rint(sample / (scale or 1)).astype(np.int8)
    return {"scale": float(f"{scale:.4g}"), "codes": base64.b32encode(codes.tobytes()).decode()}


def from_json(value: object) -> Sample:
    """Zeros, which overlap with nothing, if there is no usable sketch."""
    match value:
        case {"scale": float(scale), "codes": str(text)} if 0 < scale < 1e30:
            with suppress(ValueError):
                return np.frombuffer(base64.b32decode(text), np.int8).reshape(_VALUES) * np.float64(scale)
    return np.zeros(_VALUES)
