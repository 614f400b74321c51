"""Reading a model's values on threads, with progress."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from typing import TypeAlias, TypeVar

from qconvert.base.reports import Progress
from qconvert.core.tensor import Tensor
from qconvert.engine.threads import in_order

Result = TypeVar("Result")
Span: TypeAlias = tuple[str, int, int]  # a tensor's name, and where some of its rows or bytes start and stop

_TILE_WEIGHTS = 1 << 18  # three tiles at once stay in a core's cache


@dataclass(frozen=True)
class Reading:
    threads: int | None = None
    progress: Progress | None = None
    quick: bool = False  # read only the middle tile of each tensor

    def map(
        self, function: Callable[[str, int, int], Result], spans: Sequence[Span], sizes: Sequence[int]
    ) -> Iterator[tuple[str, Result]]:
        """`function` of each span, with the tensor's name. `sizes` are the bytes that each counts for."""
        total = sum(sizes)
        done = 0
        # If `progress` raises, the threads must end before the command closes its inputs.
        with closing(in_order(lambda span: function(*span), spans, self.threads)) as results:
            for span, size, result in zip(spans, sizes, results, strict=True):
                done += size
                if self.progress:
                    self.progress(done, total)
                yield span[0], result

    def map_tiles(
        self, function: Callable[[str, int, int], Result], tensors: dict[str, Tensor]
    ) -> Iterator[tuple[str, Result]]:
        """`function` of each range of rows. Progress counts two bytes for a value."""
        spans: list[Span] = []
        for name, tensor in tensors.items():
            tiles = [(name, start, stop) for start, stop in tensor.tiles(_TILE_WEIGHTS)]
            spans += tiles[len(tiles) // 2 :][:1] if self.quick else tiles
        return self.map(function, spans, [2 * (stop - start) * tensors[name].width for name, start, stop in spans])
