"""The measure of how much of an update arrived."""

from dataclasses import dataclass

import numpy as np

from qconvert.dtypes import Floats


@dataclass(frozen=True)
class Tally:
    """The two sums behind update kept = <output - base, update> / <update, update>. Tallies add up."""

    arrived: float = 0.0
    energy: float = 0.0

    @classmethod
    def of(cls, output: Floats, base: Floats, update: Floats) -> "Tally":
        # Summed row by row in float32, then in float64; einsum keeps BLAS and its threads out of it.
        sums = (np.einsum("ij,ij->i", other, update).sum(dtype=np.float64) for other in (output - base, update))
        return cls(*map(float, sums))

    def __add__(self, other: "Tally") -> "Tally":
        return Tally(self.arrived + other.arrived, self.energy + other.energy)

    def __mul__(self, weight: float) -> "Tally":
        return Tally(self.arrived * weight, self.energy * weight)

    @property
    def kept(self) -> float | None:
        """1 is whole, 0 is absent, 2 is merged twice. None if there was no update."""
        return self.arrived / self.energy if self.energy else None
