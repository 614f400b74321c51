"""Lining up the tensors of two models, and walking them side by side."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass
from typing import TypeAlias, TypeVar

from qconvert.adapters import Adapter
from qconvert.base.errors import Refusal
from qconvert.base.reports import Progress
from qconvert.core.checkpoint import Checkpoint
from qconvert.core.tensor import Tensor
from qconvert.engine.threads import in_order
from qconvert.formats.gguf_reader import Gguf
from qconvert.models.names import Names
from qconvert.outputs.gguf import guard as gguf_guard
from qconvert.outputs.gguf import mapping

Model: TypeAlias = Checkpoint | Adapter | Gguf
Result = TypeVar("Result")

_TILE_WEIGHTS = 1 << 18  # three tiles at once stay in a core's cache


@dataclass(frozen=True)
class Pair:
    name: str  # in the first model
    first: Tensor
    second: Tensor


@dataclass(frozen=True)
class Pairing:
    pairs: list[Pair]
    only_first: dict[str, Tensor]
    only_second: dict[str, Tensor]


def line_up(first: Model, second: Model) -> Pairing:
    """A checkpoint meets a GGUF in llama.cpp's layout. So do two checkpoints that store their experts differently."""
    sides = (first, second)
    if gguf := next((side for side in sides if isinstance(side, Gguf)), None):
        convert = mapping.projector if gguf_guard.role(gguf) == "projector" else mapping.language_model
        return _pair_up(*(convert(side).tensors if isinstance(side, Checkpoint) else side.tensors for side in sides))
    pairing = _pair_up(first.tensors, second.tensors)
    experts = (any(".experts." in name for name in names) for names in (pairing.only_first, pairing.only_second))
    if not (all(experts) and isinstance(first, Checkpoint) and isinstance(second, Checkpoint)):
        return pairing
    try:
        stacked = _pair_up(mapping.language_model(first).tensors, mapping.language_model(second).tensors)
    except Refusal:
        return pairing
    return Pairing(
        pairing.pairs + [pair for pair in stacked.pairs if pair.name.endswith("_exps.weight")],
        {name: tensor for name, tensor in pairing.only_first.items() if ".experts." not in name},
        {name: tensor for name, tensor in pairing.only_second.items() if ".experts." not in name},
    )


def _pair_up(first: Mapping[str, Tensor], second: Mapping[str, Tensor]) -> Pairing:
    """By name, or else by the one name that differs only in the wrappers that transformers renames."""
    partners = {name: name for name in first if name in second}
    left, right = (_by_bare_name([name for name in side if name not in partners]) for side in (first, second))
    partners |= {name: right[bare] for bare, name in left.items() if bare in right}
    taken = set(partners.values())
    return Pairing(
        [Pair(name, tensor, second[partners[name]]) for name, tensor in first.items() if name in partners],
        {name: tensor for name, tensor in first.items() if name not in partners},
        {name: tensor for name, tensor in second.items() if name not in taken},
    )


def over_tiles(
    pairs: Sequence[Pair],
    function: Callable[[Pair, int, int], Result],
    threads: int | None,
    progress: Progress | None,
    middle_only: bool = False,
) -> Iterator[tuple[Pair, Result]]:
    """`function` of each range of rows, computed on threads. Progress counts two bytes for a value."""
    tasks = []
    for pair in pairs:
        tiles = list(pair.first.tiles(_TILE_WEIGHTS))
        tasks += [(pair, *tile) for tile in (tiles[len(tiles) // 2 :][:1] if middle_only else tiles)]
    sizes = [2 * (stop - start) * pair.first.width for pair, start, stop in tasks]
    total, done = sum(sizes), 0
    # If `progress` raises, the threads must end before the command closes its inputs.
    with closing(in_order(lambda task: function(*task), tasks, threads)) as results:
        for (pair, _, _), size, result in zip(tasks, sizes, results, strict=True):
            if progress:
                progress(done := done + size, total)
            yield pair, result


def _by_bare_name(names: list[str]) -> dict[str, str]:
    bare = list(map(Names((), "").plain, names))
    counts = Counter(bare)
    return {key: name for key, name in zip(bare, names, strict=True) if counts[key] == 1}
