"""The sums that compare an output's tensor with its base and update."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from qconvert.base.dtypes import Floats
from qconvert.core.tally import Tally
from qconvert.core.tensor import Tensor
from qconvert.verification import rounding
from qconvert.verification.pairing import Pairs
from qconvert.verification.reading import Reading

ABSENT = 0.02  # an update kept within this of 0 is not there
DEVIATIONS = 5  # of noise that a bound allows for: a model has thousands of tensors, each with its chance to stray

_SAMPLE_RUNS = 4


@dataclass
class Measure:
    """Over one tensor. `change` is output - base."""

    name: str
    output: Tensor
    base: Tensor
    update: Tensor | None
    tally: Tally = field(default_factory=Tally)
    count: int = 0
    change_energy: float = 0.0
    energy: float = 0.0  # of the output
    peak_energy: float = 0.0
    independent: float = 0.0  # the variance of `tally.arrived`, if errors are independent within each row
    by_row: NDArray[np.float64] = field(default_factory=lambda: np.zeros((2, 2)))  # Gram matrix of the rows' tallies

    @property
    def stored_as(self) -> str:
        return self.output.stored_as

    @property
    def is_finite(self) -> bool:
        return math.isfinite(self.change_energy + self.energy + self.tally.energy)

    @property
    def kept(self) -> float:
        return self.tally.kept or 0.0

    @cached_property
    def variance(self) -> float:
        """Of `tally.arrived`. The scatter among rows also shows errors that a row's values share."""
        contrast = np.array([1, -self.kept])
        return max(self.independent, float(contrast @ self.by_row @ contrast))

    @property
    def rest_energy(self) -> float:
        """Of the change that no multiple of the update explains."""
        return max(0.0, self.change_energy - self.kept * self.tally.arrived)

    @property
    def rounding_energy(self) -> float:
        return rounding.squared_error(self.stored_as, self.count, self.energy, self.peak_energy)

    @property
    def rest(self) -> float:
        """About 1 or less where rounding explains it."""
        return math.sqrt(self.rest_energy / self.rounding_energy)

    def sample(self, weights: int) -> tuple[Floats, Floats, Floats]:
        """Output, base and update, in about `weights` values from evenly spaced runs of rows."""
        assert self.update is not None
        rows = self.output.rows
        length = max(1, weights // self.output.width // _SAMPLE_RUNS)
        starts = range(0, rows, max(length, math.ceil(rows / _SAMPLE_RUNS)))
        output, base, update = (
            np.concatenate([tensor.read(start, min(start + length, rows)) for start in starts])
            for tensor in (self.output, self.base, self.update)
        )
        return output, base, update


@dataclass(frozen=True)
class Pool:
    """Adapted tensors taken together."""

    members: Sequence[Measure]

    @cached_property
    def tally(self) -> Tally:
        return sum((member.tally for member in self.members), Tally())

    @property
    def kept(self) -> float:
        return self.tally.kept or 0.0

    @cached_property
    def noise(self) -> float:
        """The standard deviation that rounding gives `kept`."""
        return math.sqrt(sum(member.variance for member in self.members)) / self.tally.energy

    def is_within(self, low: float, high: float, slack: float) -> bool:
        margin = slack + DEVIATIONS * self.noise
        return low - margin <= self.kept <= high + margin

    @property
    def is_absent(self) -> bool:
        return self.is_within(0, 0, ABSENT)

    @property
    def names(self) -> list[str]:
        return [member.name for member in self.members]


def measure(pairs: Pairs, reading: Reading) -> list[Measure]:
    """Each pair is (output, expected)."""
    measures = {}
    for name, (output, expected) in pairs.items():
        parts = expected.parts
        measures[name] = Measure(name, output, parts.base if parts else expected, parts.update if parts else None)
    outputs = {name: whole.output for name, whole in measures.items()}
    for name, tile in reading.map_tiles(lambda name, start, stop: _tile(measures[name], start, stop), outputs):
        whole = measures[name]
        whole.tally += tile.tally
        whole.count += tile.count
        whole.change_energy += tile.change_energy
        whole.energy += tile.energy
        whole.peak_energy += tile.peak_energy
        whole.independent += tile.independent
        whole.by_row += tile.by_row
    return [whole for whole in measures.values() if whole.count]


def _row_products(first: Floats, second: Floats) -> NDArray[np.float64]:
    return np.asarray(np.einsum("ij,ij->i", first, second), np.float64)


@np.errstate(all="ignore")  # values that are not finite have a finding of their own
def _tile(whole: Measure, start: int, stop: int) -> Measure:
    tile = Measure(whole.name, whole.output, whole.base, whole.update)
    change = whole.output.read_scratch(start, stop, "compared first")
    energies = _row_products(change, change)
    tile.count = change.size
    tile.energy = float(energies.sum())
    if rounding.block_error(whole.stored_as) and (sampled := energies[::16].sum()):
        tile.peak_energy = float(rounding.peak_energy(change[::16]) * tile.energy / sampled)
    change -= whole.base.read_scratch(start, stop, "compared second")
    changes = _row_products(change, change)
    tile.change_energy = float(changes.sum())
    if whole.update:
        update = whole.update.read_scratch(start, stop, "compared second")
        arrived = _row_products(change, update)
        energy = _row_products(update, update)
        rows = np.stack([arrived, energy])
        tile.tally = Tally(float(arrived.sum()), float(energy.sum()))
        tile.independent = max(0.0, float((changes * energy - arrived**2).sum())) / max(1, whole.output.width - 1)
        tile.by_row = rows @ rows.T
    return tile
