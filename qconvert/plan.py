"""Everything that a run will write, settled before any weight is read."""

from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from qconvert.dtypes import Floats, byte_size
from qconvert.tensor import Tensor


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
class Plan:
    """Entries of different variants that hold the same `Tensor` object are computed from one read of it."""

    files: list[WeightFile]
    side_files: dict[str, bytes | Path] = field(default_factory=dict)  # relative name: content, or a file to copy

    @property
    def names(self) -> list[str]:
        return [file.name for file in self.files] + list(self.side_files)

    @property
    def nbytes(self) -> int:
        sides = (len(side) if isinstance(side, bytes) else side.stat().st_size for side in self.side_files.values())
        return sum(file.nbytes for file in self.files) + sum(sides)
