"""Everything that a run will write, settled before any weight is read."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from qconvert.base.dtypes import Floats, byte_size
from qconvert.base.storage_types import BLOCK_TYPES
from qconvert.core.tally import Tally
from qconvert.core.tensor import Tensor


@dataclass(frozen=True, eq=False)
class Entry:
    """One tensor of an output file."""

    name: str
    tensor: Tensor
    type: str  # what it is stored as: `BF16`, `Q4_K`
    padding: int = 0  # zero bytes that follow it
    importance: Floats | None = None  # an imatrix: [matrices, width] weights for the squared error

    @cached_property
    def nbytes(self) -> int:
        return byte_size(self.type, self.tensor.shape)

    @property
    def is_encoded(self) -> bool:
        """Whether it passes through the block encoder. Blocks of its own type are copied."""
        return self.type in BLOCK_TYPES and self.type != self.tensor.dtype

    def importance_at(self, row: int) -> Floats | None:
        return (
            None if self.importance is None else self.importance[row // self.tensor.matrix_rows % len(self.importance)]
        )


@dataclass(frozen=True, eq=False)
class WeightFile:
    """A header, then its entries back to back."""

    name: str
    header: bytes
    entries: list[Entry]
    variant: str = ""  # files that form one model share a variant, such as `q4_k_m`

    @property
    def nbytes(self) -> int:
        return len(self.header) + sum(entry.nbytes + entry.padding for entry in self.entries)


@dataclass(frozen=True)
class Outcome:
    """What was learned of an entry in writing it."""

    tally: Tally = field(default_factory=Tally)
    checksum: int = 0  # of a merged tensor in a float type

    def __add__(self, other: "Outcome") -> "Outcome":
        return Outcome(self.tally + other.tally, (self.checksum + other.checksum) % 2**32)


@dataclass(frozen=True)
class DeferredFile:
    """A last file, whose content depends on how the weights came out."""

    name: str
    nbytes: int
    write: Callable[[Path, Mapping[Entry, Outcome], int | None], None]  # given the weights' folder, and the threads


@dataclass(frozen=True)
class Plan:
    """Entries of different variants that hold the same `Tensor` object are computed from one read of it."""

    files: list[WeightFile]
    side_files: dict[str, bytes | Path] = field(default_factory=dict)  # relative name: content, or a file to copy
    deferred: DeferredFile | None = None

    @property
    def names(self) -> list[str]:
        return [*(file.name for file in self.files), *self.side_files, *([self.deferred.name] if self.deferred else [])]

    @property
    def nbytes(self) -> int:
        sides = (len(side) if isinstance(side, bytes) else side.stat().st_size for side in self.side_files.values())
        return sum(file.nbytes for file in self.files) + sum(sides) + (self.deferred.nbytes if self.deferred else 0)
