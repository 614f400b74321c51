"""The differences between two models' values."""

import math
from collections import defaultdict
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from qconvert.base.dtypes import NUMPY_TYPES
from qconvert.core.stored import Stored
from qconvert.core.tensor import Tensor
from qconvert.verification.pairing import Pairs
from qconvert.verification.reading import Reading
from qconvert.verification.reports import TensorDifference

# The sums of squares of the difference and of each side, and the largest difference.
_Sums: TypeAlias = tuple[float, float, float, float]

_WIDER_THAN_FLOAT32 = ("F64", "I64", "U64", "I32", "U32", "C64")


def compare(pairs: Pairs, reading: Reading) -> list[TensorDifference]:
    alike = {name: first for name, (first, second) in pairs.items() if first.shape == second.shape}
    tiles: dict[str, list[_Sums]] = defaultdict(list)
    for name, sums in reading.map_tiles(lambda name, start, stop: _compare_tile(pairs[name], start, stop), alike):
        tiles[name].append(sums)
    return [_difference(name, first, second, tiles[name]) for name, (first, second) in pairs.items()]


def _difference(name: str, first: Tensor, second: Tensor, tiles: list[_Sums]) -> TensorDifference:
    types = first.stored_as, second.stored_as
    shapes = first.shape, second.shape
    sums = np.array(tiles or [(0.0,) * 4])
    if first.shape != second.shape or not np.isfinite(sums).all():
        return TensorDifference(name, types, shapes, None, None)
    gap, *energies, _ = sums.sum(axis=0)
    relative = math.sqrt(gap / max(energies)) if gap else 0.0
    return TensorDifference(name, types, shapes, relative, float(sums[:, 3].max()))


@np.errstate(all="ignore")
def _compare_tile(pair: tuple[Tensor, Tensor], start: int, stop: int) -> _Sums:
    first = _values(pair[0], start, stop, "compared first")
    second = _values(pair[1], start, stop, "compared second")
    energies = _energy(first), _energy(second)
    if not 1e-20 < sum(energies) < 1e30:  # out of float32's reach, or not finite, which is equal to itself here
        shared = ~np.isfinite(first) & ((first == second) | (np.isnan(first) & np.isnan(second)))
        first, second = (np.where(shared, 0, side).astype(np.float64) for side in (first, second))
        energies = _energy(first), _energy(second)
    first = np.subtract(first, second, out=first if first.dtype == second.dtype else None)
    largest = float(np.maximum(first.max(), -first.min()))
    return max(_energy(first), largest * largest), *energies, largest


def _values(tensor: Tensor, start: int, stop: int, purpose: str) -> NDArray[Any]:
    if isinstance(tensor, Stored) and tensor.dtype in _WIDER_THAN_FLOAT32:
        data = tensor.byte_range(start * tensor.row_bytes, stop * tensor.row_bytes, purpose)
        values = data.view(NUMPY_TYPES[tensor.dtype]).reshape(stop - start, -1)
        return (np.abs(values) if tensor.dtype == "C64" else values).astype(np.float64)
    return tensor.read_scratch(start, stop, purpose)


def _energy(values: NDArray[Any]) -> float:
    return float(np.einsum("ij,ij->i", values, values).sum(dtype=np.float64))
