"""Findings about tensors that are missing or misshapen, in any format."""

from collections import defaultdict
from collections.abc import Iterable, Mapping

from qconvert.errors import Problem, fold_names, show_shape
from qconvert.tensor import Tensor

_MOST_SHAPES = 8


def misshapen(
    expected: Iterable[tuple[str, tuple[int | None, ...]]], tensors: Mapping[str, Tensor], hint: str, symptom: str
) -> list[Problem]:
    """One finding for each pair of expected and found shapes. None in a shape is any size."""
    groups: dict[tuple[str, str], list[str]] = defaultdict(list)
    for name, shape in expected:
        if name in tensors and not _fits(tensors[name].shape, shape):
            wanted = " x ".join("any" if size is None else str(size) for size in shape)
            groups[wanted, show_shape(tensors[name].shape)].append(name)
    return [
        Problem("tensor-shape", f"the shape of {fold_names(names)} is wrong", hint, "error", *shapes, symptom)
        for shapes, names in list(groups.items())[:_MOST_SHAPES]
    ]


def _fits(found: tuple[int, ...], expected: tuple[int | None, ...]) -> bool:
    return len(found) == len(expected) and all(want in (None, size) for size, want in zip(found, expected, strict=True))
