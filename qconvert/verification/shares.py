"""How much of each of several adapters arrived. In their sum, a large update hides the loss of a small one."""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np
from numpy.typing import NDArray

from qconvert.base.errors import Problem
from qconvert.core.tensor import Tensor
from qconvert.verification.measure import DEVIATIONS, Measure
from qconvert.verification.reading import Reading
from qconvert.verification.verdict import AGAIN

_SLACK = 0.25


def judge_each(
    measures: Sequence[Measure], adapters: Sequence[tuple[str, Mapping[str, Tensor]]], reading: Reading
) -> Iterator[Problem]:
    """`adapters` are their labels, each with its own update to the measured tensors."""
    shares, shares_of_sum, noises = _fit(measures, [updates for _, updates in adapters], reading)
    margins = _SLACK + DEVIATIONS * noises
    # Rounding treats the sum as one update, so it gives each adapter the sum's share. That has been judged already.
    stands_out = np.abs(shares - shares_of_sum) > margins
    for (label, _), share, noise, margin, is_odd in zip(adapters, shares, noises, margins, stands_out, strict=True):
        figures = {"expected": "update kept of 1", "found": f"{share:.3f} +/- {noise:.3f}"}
        if margin >= 1:
            message = f"the update of `{label}` is too small, beside the noise, to tell whether it was merged"
            yield Problem("merge-unproven", message, "verify a file of a finer type", "warning", **figures)
        elif abs(share - 1) <= margin or not stands_out.any():
            continue
        elif abs(share) < margin / 2:
            yield Problem("not-merged", f"the update of `{label}` is not in these weights", AGAIN, "error", **figures)
        elif abs(share - 2) < margin:
            yield Problem("merged-twice", f"the update of `{label}` was added twice", AGAIN, "error", **figures)
        elif is_odd:
            hint = f"give `--weight` if it was meant, or {AGAIN}"
            yield Problem("wrong-scale", f"the update of `{label}` is scaled by {share:.2f}", hint, "error", **figures)


def _fit(measures: Sequence[Measure], updates: Sequence[Mapping[str, Tensor]], reading: Reading) -> NDArray[np.float64]:
    """For each adapter: its share by least squares, the share of the sum in its tensors, and the former's noise."""
    by_name = {measure.name: measure for measure in measures}

    def products(name: str, start: int, stop: int) -> NDArray[np.float64]:
        """The Gram matrix of the adapters' updates and, last, of what no multiple of their sum explains."""
        measure = by_name[name]
        assert measure.update is not None
        rest = measure.output.read(start, stop) - measure.base.read(start, stop)
        rest -= np.float32(measure.kept) * measure.update.read(start, stop)
        own = [update[name].read(start, stop) if name in update else np.zeros_like(rest) for update in updates]
        vectors = np.stack([*own, rest])
        return np.asarray(np.einsum("irk,jrk->ijr", vectors, vectors).sum(axis=2, dtype=np.float64))

    count = len(updates)
    gram = np.zeros((count, count))
    covariance = np.zeros((count, count))  # of `with_rest`
    with_rest = np.zeros(count)
    arrived = np.zeros(count)
    for name, tile in reading.map_tiles(products, {measure.name: measure.output for measure in measures}):
        measure = by_name[name]
        gram += tile[:-1, :-1]
        covariance += tile[:-1, :-1] * max(measure.rest_energy, measure.rounding_energy) / measure.count
        with_rest += tile[:-1, -1]
        arrived += tile.diagonal()[:-1] * measure.kept
    inverse = np.linalg.pinv(gram, hermitian=True)
    # An adapter that changes none of these tensors has nothing to lose.
    shares_of_sum = np.divide(arrived, gram.diagonal(), out=np.ones(count), where=gram.diagonal() > 0)
    noises = np.sqrt(np.abs((inverse @ covariance @ inverse).diagonal()))
    return np.stack([shares_of_sum + inverse @ with_rest, shares_of_sum, noises])
