"""Measuring written rows against each merge that they hold: the latest, and those that the base folder had before."""

import numpy as np

from qconvert.base.dtypes import Floats
from qconvert.base.memory import scratch
from qconvert.core.tally import Tally
from qconvert.core.tensor import Tensor
from qconvert.kernels.rounding import dot


class Merges:
    """Rows start..stop of a merged tensor's parts. They last until this thread makes another."""

    def __init__(self, tensor: Tensor, start: int, stop: int) -> None:
        assert tensor.parts
        parts = tensor.parts
        self.base = parts.base.read_scratch(start, stop, "merge base")
        self.update = parts.update.read_scratch(start, stop, "merge update")
        self._latest: Floats | None = self.update
        self._earlier: Floats | None = None
        if parts.earlier is parts.update:
            self._latest, self._earlier = None, self.update
        elif parts.earlier:
            self._earlier = parts.earlier.read_scratch(start, stop, "merge earlier")
            self._latest = self.update - self._earlier

    def tally(self, written: Floats) -> Tally:
        error = self._error(written)
        return Tally(*_sums(error, self._latest), *_sums(error, self._earlier))

    def missing(self, written: Floats) -> Floats:
        """The least change to `written` that would make every update whole: its error projected on them, negated."""
        updates = [update for update in (self._latest, self._earlier) if update is not None]
        if len(updates) == 2:
            updates[1] = updates[1] - _projection(updates[1], updates[0])
        error = self._error(written)
        missing = np.zeros_like(error)
        for update in updates:
            missing -= _projection(error, update)
        return missing

    @np.errstate(all="ignore")  # values that are not finite are refused later, by name
    def _error(self, written: Floats) -> Floats:
        error: Floats = np.subtract(written, self.base, out=scratch("merge error", written.shape, np.float32))
        error -= self.update  # last, since `base + update` would round a tiny update
        return error


def _sums(error: Floats, update: Floats | None) -> tuple[float, float]:
    if update is None:
        return 0.0, 0.0
    energy = dot(update, update)
    return energy + dot(error, update), energy


def _projection(vector: Floats, onto: Floats) -> Floats:
    energy = dot(onto, onto)
    return onto * np.float32(dot(vector, onto) / energy if energy else 0)
