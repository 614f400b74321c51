"""`diff`: two models, tensor by tensor, whatever their formats."""

import math
from collections import defaultdict
from typing import Any

import numpy as np
from numpy.typing import NDArray

from qconvert.base.dtypes import NUMPY_TYPES
from qconvert.base.errors import refusal
from qconvert.base.reports import Progress
from qconvert.commands.arguments import command
from qconvert.core.stored import Stored
from qconvert.core.tensor import Tensor
from qconvert.inputs.location import Source
from qconvert.verification import settings
from qconvert.verification.pairing import Pair, line_up, over_tiles
from qconvert.verification.reports import Comparison, TensorDifference
from qconvert.verification.subject import open_subject

_WIDER_THAN_FLOAT32 = ("F64", "I64", "U64", "I32", "U32", "C64")


@command
def diff(
    first: Source,
    second: Source,
    *,
    tolerance: float = 0.0,
    threads: int | None = None,
    progress: Progress | None = None,
) -> Comparison:
    """Compare the values of two folders, adapters, GGUFs or bundles, and their configs and tokenizers.

    `tolerance` is the RMS difference to allow in each tensor, over the RMS of the larger side.
    """
    if not 0 <= tolerance < math.inf:
        raise refusal("bad-option", f"`--tolerance {tolerance}` is not a size", "give one such as 0.01")
    subjects = open_subject(first), open_subject(second)
    pairing = line_up(subjects[0].require_whole(), subjects[1].require_whole())
    if bool(subjects[0].adapter) != bool(subjects[1].adapter):
        hint = "to see whether it was merged, run `qconvert verify MODEL --adapter ADAPTER`"
        raise refusal("usage", "an adapter can be compared only with another adapter", hint)

    tiles: dict[str, list[tuple[float, float, float, float]]] = defaultdict(list)
    alike = [pair for pair in pairing.pairs if pair.first.shape == pair.second.shape]
    for pair, sums in over_tiles(alike, _compare_tile, threads, progress):
        tiles[pair.name].append(sums)
    found = [_difference(pair, tiles[pair.name]) for pair in pairing.pairs]
    beyond = [tensor for tensor in found if tensor.relative_rms is None or tensor.relative_rms > tolerance]
    beyond.sort(key=lambda tensor: -math.inf if tensor.relative_rms is None else -tensor.relative_rms)

    notes: list[str] = []
    differing = settings.compare(*subjects, notes)
    if bool(subjects[0].gguf) != bool(subjects[1].gguf):
        notes.append("the folder was compared in llama.cpp's names and layout, without what that file leaves out")
    return Comparison(
        first=subjects[0].label,
        second=subjects[1].label,
        same=not (beyond or pairing.only_first or pairing.only_second or differing),
        tolerance=tolerance,
        compared=len(found),
        largest_relative_rms=max((tensor.relative_rms or 0.0 for tensor in found), default=0.0),
        tensors=beyond,
        only_first=list(pairing.only_first),
        only_second=list(pairing.only_second),
        settings=differing,
        notes=notes,
    )


def _difference(pair: Pair, tiles: list[tuple[float, float, float, float]]) -> TensorDifference:
    first, second = pair.first, pair.second
    types, shapes = (first.stored_as, second.stored_as), (first.shape, second.shape)
    sums = np.array(tiles or [(0.0,) * 4])
    if first.shape != second.shape or not np.isfinite(sums).all():
        return TensorDifference(pair.name, types, shapes, None, None)
    gap, *energies, _ = sums.sum(axis=0)
    relative = math.sqrt(gap / max(energies)) if gap else 0.0
    return TensorDifference(pair.name, types, shapes, relative, float(sums[:, 3].max()))


@np.errstate(all="ignore")
def _compare_tile(pair: Pair, start: int, stop: int) -> tuple[float, float, float, float]:
    """The sums of squares of the difference and of each side, and the largest difference."""
    first = _values(pair.first, start, stop, "compared first")
    second = _values(pair.second, start, stop, "compared second")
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
