"""DoRA: a low-rank update, after which each output's weights are brought to a trained length."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from qconvert.base.dtypes import Floats
from qconvert.base.memory import recent
from qconvert.core.lowrank import LowRank, Merged, total
from qconvert.core.tensor import Parts, Tensor


@dataclass(frozen=True)
class Term:
    """One adapter's update to one tensor, laid out as that tensor is, or flattened for a convolution."""

    factors: LowRank
    weight: float
    magnitude: Tensor | None = None  # DoRA's
    by_column: bool = False


class DoraUpdate(Tensor):
    """The whole change that several terms, one or more of them DoRA, make to a matrix.

    Term k has the update Δ and the gain g = magnitude / ‖base + Δ‖, or 1. As in PEFT's forward pass, it turns the
    running W into g·(W + Δ); its weight scales that step. The result is the base times a gain, plus `low_rank`.
    """

    def __init__(self, base: Tensor, terms: Sequence[Term]) -> None:
        super().__init__(base.shape, "F32")
        self._base = base
        self._terms = terms
        self.low_rank = total([self._with_gains(index) for index in range(len(terms))])

    def row_gain(self) -> Floats:
        """What each row of the base ends up multiplied by."""
        return self._carried(0, by_column=False)

    def read_into(self, start: int, out: Floats) -> None:
        self.compute(start, out, with_base=False)

    def compute(self, start: int, out: Floats, with_base: bool) -> Floats:
        """Fill `out` with the update or the merged rows. Returns the base's rows, in a scratch buffer."""
        from qconvert.kernels.lengths import set_lengths

        rows = slice(start, start + len(out))
        first = self._terms[0]
        base = self._base.read_scratch(start, start + len(out), "dora")
        if len(self._terms) == 1 and first.weight == 1 and first.magnitude and not first.by_column:
            # The usual case needs no other pass: a tile holds all that its rows' lengths depend on.
            first.factors.read_into(start, out)
            lengths = recent(first.magnitude, first.magnitude.array).reshape(self.rows)  # the kernel trusts its size
            set_lengths(base, lengths[rows], not with_base, out)
            return base
        np.multiply(base, self._carried(0, by_column=True), out=out)
        out *= self.row_gain()[rows, None]
        self.low_rank.read_into(start, out, add=True)
        if not with_base:
            out -= base
        return base

    def _gain(self, index: int) -> Floats:
        """One term's g, at the cost of a pass over the matrix."""
        term = self._terms[index]

        def compute() -> Floats:
            assert term.magnitude
            source = Merged(self._base, term.factors)
            squares = np.zeros(term.magnitude.size)
            for start, stop in source.tiles(1 << 18):
                tile = source.read_scratch(start, stop, "dora-lengths")
                if term.by_column:
                    squares += np.einsum("ij,ij->j", tile, tile)
                else:
                    squares[start:stop] = np.einsum("ij,ij->i", tile, tile)
            lengths = np.sqrt(squares.astype(np.float32))
            gain = np.zeros_like(lengths)  # weights that are all zero have no direction, and stay zero
            np.divide(term.magnitude.array(), lengths, out=gain, where=lengths != 0)
            return gain

        return recent((self, "gain", index), compute)

    def _carried(self, first: int, by_column: bool) -> Floats:
        """What the terms from `first` on multiply the rows, or the columns, of all before them by."""
        gain = np.ones(self.width if by_column else self.rows, np.float32)
        for index, term in enumerate(self._terms[first:], first):
            if term.magnitude and term.by_column == by_column:
                gain *= 1 + term.weight * (self._gain(index) - 1)
        return gain

    def _with_gains(self, index: int) -> LowRank:
        term = self._terms[index]

        def gain(by_column: bool) -> Floats:
            later = self._carried(index + 1, by_column)
            return later * self._gain(index) if term.magnitude and term.by_column == by_column else later

        factors = term.factors.scaled(term.weight)
        return factors.with_row_gain(lambda: gain(by_column=False)).with_column_gain(lambda: gain(by_column=True))


class DoraMerged(Merged):
    """`base + update` without reading the base for each of them."""

    def __init__(self, base: Tensor, update: DoraUpdate) -> None:
        super().__init__(base, update)
        self.parts = Parts(base, update, is_exact=False)  # taking the base off and adding it again costs a last bit
        self._update = update

    def read_into(self, start: int, out: Floats) -> None:
        self.read_with_base(start, out)

    def read_with_base(self, start: int, out: Floats) -> Floats:
        """Also returns the base's rows, in a scratch buffer."""
        return self._update.compute(start, out, with_base=True)
