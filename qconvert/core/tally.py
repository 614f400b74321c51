"""The measure of how much of an update arrived."""

import math
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from qconvert.base.dtypes import Floats

# An update of which this much arrives is whole, and rounding is left alone.
LEAST_WHOLE, MOST_WHOLE = 0.95, 1.05


def furthest_from_whole(shares: Iterable[float]) -> float | None:
    return max(shares, key=lambda share: abs(share - 1), default=None)


@dataclass(frozen=True)
class Tally:
    """The two sums behind update kept = <output - base, update> / <update, update>. Tallies add up.

    What a merged folder held already is summed apart, or the larger update would hide the loss of the smaller.
    """

    arrived: float = 0.0
    energy: float = 0.0
    earlier_arrived: float = 0.0
    earlier_energy: float = 0.0

    @classmethod
    def of(cls, output: Floats, base: Floats, update: Floats) -> "Tally":
        # Summed row by row in float32, then in float64; einsum keeps BLAS and its threads out of it.
        sums = (np.einsum("ij,ij->i", other, update).sum(dtype=np.float64) for other in (output - base, update))
        return cls(*map(float, sums))

    def __add__(self, other: "Tally") -> "Tally":
        return Tally(
            self.arrived + other.arrived,
            self.energy + other.energy,
            self.earlier_arrived + other.earlier_arrived,
            self.earlier_energy + other.earlier_energy,
        )

    def __mul__(self, weight: float) -> "Tally":
        return Tally(
            self.arrived * weight, self.energy * weight, self.earlier_arrived * weight, self.earlier_energy * weight
        )

    @property
    def lost(self) -> float:
        return self.energy - self.arrived

    @property
    def kept(self) -> float | None:
        """1 is whole, 0 is absent, 2 is merged twice. Of two merges, the worse. None if there was no update."""
        sums = (self.arrived, self.energy), (self.earlier_arrived, self.earlier_energy)
        shares = [arrived / energy for arrived, energy in sums if energy]
        return furthest_from_whole(shares)

    @property
    def kept_of_all(self) -> float | None:
        """With the merges taken as one update."""
        return Tally(self.arrived + self.earlier_arrived, self.energy + self.earlier_energy).kept

    @property
    def is_distorted(self) -> bool:
        kept = self.kept
        return kept is not None and math.isfinite(kept) and not LEAST_WHOLE <= kept <= MOST_WHOLE
