"""A merged folder's tensors, taken apart again into base and update, with any further adapter on top."""

from dataclasses import dataclass

import numpy as np

from qconvert.base.dtypes import Bytes, Floats
from qconvert.base.memory import recent
from qconvert.core.dora import DoraUpdate
from qconvert.core.lowrank import LowRank, Merged, total
from qconvert.core.packing import UNRECORDED
from qconvert.core.tally import Tally
from qconvert.core.tensor import Parts, Tensor
from qconvert.core.views import Computed, combined


@dataclass(frozen=True)
class Change:
    """An update in the form that the update file holds: merged = gain * base + factors."""

    factors: LowRank
    gain: Tensor | None = None  # DoRA's, one for each row

    def then(self, later: "Change") -> "Change":
        """g2 * (g1 * base + P1) + P2 = (g2 * g1) * base + (g2 * P1 + P2)"""
        if later.gain is None:
            return Change(total([self.factors, later.factors]), self.gain)
        earlier = self.factors.with_row_gain(later.gain.array)
        gain = combined(np.multiply, self.gain, later.gain) if self.gain else later.gain
        return Change(total([earlier, later.factors]), gain)

    def update(self, merged: Tensor, scale: float) -> Tensor:
        """`scale` times the update that `merged` holds."""
        product = self.factors.scaled(scale)
        gain = self.gain
        if gain is None:
            return product

        def fill(start: int, out: Floats) -> None:
            """merged - base = ((gain - 1) * merged + product) / gain."""
            gains = recent(gain, gain.array)[start : start + len(out), None]
            merged.read_into(start, out)
            out *= scale * (gains - 1)
            product.read_into(start, out, add=True)
            out /= np.where(gains == 0, np.inf, gains)

        return Computed(merged.shape, "F32", fill)


def change_of(tensor: Tensor) -> Change | None:
    """None if the tensor has no update, or one of another form, as a convolution's is."""
    if isinstance(tensor, Recalled):
        return tensor.change
    update = tensor.parts.update if tensor.parts and tensor.size else None
    if isinstance(update, DoraUpdate):
        gain = Computed((update.rows,), "F32", lambda _, out: np.copyto(out, update.row_gain()))
        return Change(update.low_rank, gain)
    return Change(update) if isinstance(update, LowRank) else None


@dataclass(frozen=True)
class Record:
    """What the update file says of one tensor."""

    stored: Tensor
    change: Change
    kept: float  # the share of the update that the stored values hold
    was_packed: bool


class Recalled(Tensor):
    """`current` is the record's tensor, or that with more merged into it. Here its parts hold both merges."""

    def __init__(self, current: Tensor, record: Record) -> None:
        super().__init__(current.shape, current.dtype)
        stored = record.stored
        self.change = record.change
        base = _sum(stored, record.change.update(stored, -record.kept))
        base.packing = UNRECORDED if record.was_packed else None
        update = earlier = record.change.update(stored, 1)
        if current.parts:
            update = _sum(current.parts.update, earlier)
            if later := change_of(current):
                self.change = self.change.then(later)
        # A folder that was rounded to nearest may hold only part of its update. It gets the rest back.
        is_short = Tally(record.kept, 1).is_distorted
        self._values = Merged(base, update) if is_short else current
        self.parts = Parts(base, update, earlier, is_exact=is_short)

    def read_into(self, start: int, out: Floats) -> None:
        self._values.read_into(start, out)

    def copy_into(self, start: int, out: Bytes) -> bool:
        return self._values.copy_into(start, out)


def _sum(first: Tensor, second: Tensor) -> Tensor:
    """With no parts, since it is itself one."""
    return Computed(first.shape, first.dtype, Merged(first, second).read_into)
