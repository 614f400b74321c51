"""From the measured tensors to what happened in the merge."""

import math
import re
import statistics
from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Iterator, Sequence

import numpy as np

from qconvert.base.dtypes import NUMPY_TYPES
from qconvert.base.errors import Problem, errors_first, fold_names
from qconvert.core import views
from qconvert.core.tally import Tally
from qconvert.inputs.packings.simulated import RoundTrip
from qconvert.verification import rounding
from qconvert.verification.measure import ABSENT, DEVIATIONS, Measure, Pool
from qconvert.verification.reports import MergeProof, TensorKept

_WHOLE = 0.1  # an update within this of 1 has arrived
_ROUNDING_LIMIT = 1.35  # of the median tensor's `rest`; an imatrix adds a tenth
_OTHER_MODEL = 0.35  # a rest this large, over the weights' size, is no quantization of them
_GAP_OF_4_BITS = 0.05, 0.16  # NF4's is 9%
_GAP_OF_8_BITS = 0.004, 0.04  # int8's is 1%, and FP8's 2.6%
_SAMPLED_WEIGHTS = 1 << 21
_NUMBER = re.compile(r"(?<=\.)\d+(?=\.)")

AGAIN = "merge again from the base and the adapter: `qconvert merge`, `gguf` or `ollama`, with `--base` and `--adapter`"


def judge(measures: Sequence[Measure], replaced: Collection[str]) -> tuple[MergeProof | None, list[Problem]]:
    """The proof, unless nothing was adapted, and what is wrong. The first finding names the verdict.

    `replaced` tensors were saved whole. Their change can dwarf a LoRA's, so they count only if it is not there.
    """
    changed = [measure for measure in measures if measure.tally.energy]
    by_lora = [measure for measure in changed if measure.name not in replaced]
    rest = _judge_rest(measures, by_lora)
    lost = [measure for measure in changed if measure.name in replaced and _is_lost(measure)]
    adapted = Pool(by_lora + lost if by_lora else changed)
    if not adapted.members:
        return None, rest
    checks = {problem.check for problem in rest}
    update = [] if "wrong-base" in checks else list(_UpdateJudge(adapted, "sibling-base" in checks).findings())
    if any(problem.check == "wiped-by-repacking" for problem in update):
        rest = []  # it is the cause of that too
    findings = errors_first(update + rest)
    worst = sorted(adapted.members, key=lambda member: -abs(member.kept - 1) / (Pool([member]).noise + ABSENT))
    proof = MergeProof(
        verdict=findings[0].check if findings else "merged",
        update_kept=adapted.kept,
        noise=adapted.noise,
        rest_is_rounding=not checks,
        tensors=len(adapted.members),
        worst=[TensorKept(member.name, member.kept, Pool([member]).noise, member.rest) for member in worst[:5]],
    )
    return proof, findings


def can_tell_sibling(measures: Sequence[Measure]) -> bool:
    errors = [rounding.block_error(measure.stored_as) for measure in measures if measure.output.rows > 1] or [0.0]
    typical = statistics.median(errors)
    return math.hypot(typical, rounding.block_error("nf4")) > _ROUNDING_LIMIT * typical


def _is_lost(measure: Measure) -> bool:
    is_more_than_rounding = measure.tally.energy > rounding.squared_error("BF16", measure.count, measure.energy, 0)
    return is_more_than_rounding and not Pool([measure]).is_within(1, 1, 0.25)


def _judge_rest(measures: Sequence[Measure], adapted: Sequence[Measure]) -> list[Problem]:
    """Whether what is neither base nor update is rounding."""
    # A sibling differs only in the layers that were packed, and those are the ones that adapters target.
    layers = adapted or [each for each in measures if each.output.rows > 1]
    if layers := [each for each in layers if each.energy]:
        size = statistics.median(math.sqrt(_excess(each) / each.energy) for each in layers)
        found = f"a gap of {size:.1%} of their size"
        if statistics.median(each.rest for each in layers) > _ROUNDING_LIMIT:
            if size > _OTHER_MODEL:
                hint = "give the base that it was made from"
                return [Problem("wrong-base", "the weights are not those of this base", hint, found=found)]
            packing = next((each.base.packing for each in layers if each.base.packing), None)
            least, most = _GAP_OF_8_BITS if packing and packing.bits == 8 else _GAP_OF_4_BITS
            if least < size < most:
                return [_sibling(bool(packing), found)]
    if changed := [each for each in measures if _is_changed(each)]:
        message = f"neither the update nor rounding explains the values of {fold_names(each.name for each in changed)}"
        hint = "another adapter or further training changed them: give every adapter, and the base that was really used"
        found = f"up to {max(each.rest for each in changed):,.1f} times that"
        return [Problem("other-changes", message, hint, expected="only the error of rounding", found=found)]
    return []


def _excess(measure: Measure) -> float:
    return max(0.0, measure.rest_energy - measure.rounding_energy)


def _is_changed(measure: Measure) -> bool:
    limit = 2.0 if rounding.block_error(measure.stored_as) else _ROUNDING_LIMIT
    if measure.output.rows == 1:  # a vector may be rounded before converters add 1 to it or take its exponential
        limit = 6.0
    return measure.rest > limit * (1 + 8 / math.sqrt(measure.count))


def _sibling(base_is_packed: bool, found: str) -> Problem:
    if base_is_packed:
        message = "it seems to be made from the 16-bit sibling of this packed base"
        hint = (
            "that is better on general text, and further from what was trained; "
            "to accept it, give that `--base` with `--no-simulate-nf4`"
        )
    else:
        message = "it seems to be made from a 4-bit sibling of this base"
        hint = "that reproduces QLoRA training; to accept it, give that `--base`, `--simulate-nf4` or `--simulate-fp4`"
    return Problem("sibling-base", message, hint, expected="weights equal to the base's", found=found)


class _UpdateJudge:
    """Judges update kept against the range that a right merge can show in each tensor's type."""

    def __init__(self, adapted: Pool, is_sibling: bool) -> None:
        self._all = adapted
        self._is_sibling = is_sibling
        self._sample_size = max(1 << 13, _SAMPLED_WEIGHTS // len(adapted.members))
        self._ranges: dict[tuple[str, float], tuple[float, float]] = {}
        # Single tensors first. Together, tensors show what the noise of each one hides.
        keys: list[Callable[[Measure], Hashable]] = [
            lambda member: member.name,
            lambda member: (_NUMBER.sub("", member.name), member.stored_as),
            lambda member: tuple(_NUMBER.findall(member.name)[:1]),
            lambda member: member.stored_as,
        ]
        self._levels = [_group(adapted.members, key) for key in keys]

    def findings(self) -> Iterator[Problem]:
        everything = self._all
        if self._is_repacked():
            message = "the merged weights were packed to 4 bits again, as `merge_and_unload` on a 4-bit model does"
            yield self._problem("wiped-by-repacking", message, f"dequantizing does not undo that; {AGAIN}")
        elif everything.is_absent and everything.is_within(1, 1, ABSENT):
            message = "the update is too small, beside the noise in these tensors, to tell whether it was merged"
            hint = "verify a file of a finer type, on its own base"
            yield self._problem("merge-unproven", message, hint, is_warning=True)
        elif everything.is_absent and max(everything.kept, ABSENT) < self._range(everything, 1)[0] / 2:
            yield self._problem("not-merged", "the adapter's update is not in these weights", AGAIN)
        elif skipped := self._skipped():
            yield self._problem("layers-skipped", f"the update is absent from {fold_names(skipped)}", AGAIN)
        elif astray := self._astray():
            yield self._scale(astray)
        elif not everything.is_within(1, 1, _WHOLE):
            yield self._rounded(everything)
        elif lossy := [group for group in self._levels[-1] if not group.is_within(1, 1, 0.2)]:
            yield self._rounded(_joined(lossy))  # one type's loss can hide behind another's excess

    def _problem(self, check: str, message: str, hint: str, is_warning: bool = False) -> Problem:
        found = f"{self._all.kept:.3f} +/- {self._all.noise:.3f}"
        return Problem(check, message, hint, "warning" if is_warning else "error", "update kept of 1", found)

    def _rounded(self, pool: Pool) -> Problem:
        types = sorted({member.stored_as for member in pool.members})
        change = "lost part of" if pool.kept < 1 else "inflated"
        is_float = all(dtype in NUMPY_TYPES for dtype in types)
        is_absent = self._all.is_absent
        message = f"rounding to {'16 bits' if is_float else ' and '.join(types)} {change} the update"
        message += ", if it was merged at all" if is_absent else ""
        message += "" if pool is self._all else f": those tensors keep {pool.kept:.2f}"
        hint = "`qconvert gguf --base BASE --adapter ADAPTER` keeps it whole in the same types"
        if is_float:
            hint = "`qconvert merge --base BASE --adapter ADAPTER` keeps it whole in the same type"
        # The nearest 16-bit values are a right merge.
        return self._problem("lost-in-rounding", message, hint, is_warning=is_float and not is_absent)

    def _scale(self, astray: Pool) -> Problem:
        names = set(astray.names)
        others = Pool([member for member in self._all.members if member.name not in names])
        if others.members and abs(others.kept - 1) < abs(others.kept - astray.kept) and self._fits(others, 1):
            where = f" in {fold_names(astray.names)}"
        else:
            astray, where = self._all, ""
        if self._fits(astray, 2, 0.1):
            hint = f"the base that was used already held it, or its scale was doubled; {AGAIN}"
            return self._problem("merged-twice", f"the update was added twice{where}", hint)
        hint = f"a tool may have ignored `use_rslora` or `alpha_pattern`; give `--weight` if it was meant, or {AGAIN}"
        return self._problem("wrong-scale", f"the update is scaled by {astray.kept:.2f}{where}", hint)

    def _astray(self) -> Pool | None:
        for groups, slack in zip(self._levels, (0.25, 0.15, 0.15, 0.0), strict=True):
            if astray := [group for group in groups if not self._fits(group, 1, slack)]:
                return _joined(astray)
        return None

    def _skipped(self) -> list[str]:
        absent: set[str] = set()
        for group in (group for groups in self._levels for group in groups):
            could_be = group.is_absent and not group.is_within(1, 1, 0.5)
            # A group that only averages to nothing holds tensors that are there.
            if could_be and not self._fits(group, 1, 0.2) and all(Pool([member]).is_absent for member in group.members):
                absent.update(group.names)
        members = self._all.members
        present = Pool([member for member in members if member.name not in absent])
        if not absent or not present.members or present.is_within(0, 0.25, 0):
            return []
        return sorted(absent) if Pool([member for member in members if member.name in absent]).is_absent else []

    def _fits(self, pool: Pool, scale: float, slack: float = 0.0) -> bool:
        """Whether merging `scale` times the update, and then rounding, can give this."""
        slack += 0.06 if any(rounding.block_error(member.stored_as) for member in pool.members) else 0.02
        if pool.is_within(scale, scale, slack):
            return True
        low, high = self._range(pool, scale)
        if low < 0.95 * scale and all(member.stored_as == "BF16" for member in pool.members):
            # Rounding to nearest keeps `low`, and ours at least 0.95. No rounding gives what lies between.
            is_nearest = pool.is_within(low, low, slack + 0.1 * (high - low))
            return is_nearest or pool.is_within(0.95 * scale, high, slack)
        return pool.is_within(low, high, slack + 0.1 * (high - low))  # the range is from a sample

    def _range(self, pool: Pool, scale: float) -> tuple[float, float]:
        for member in pool.members:
            if (member.name, scale) not in self._ranges:
                self._ranges[member.name, scale] = self._tensor_range(member, scale)
        ranges = [self._ranges[member.name, scale] for member in pool.members]
        low, high = np.average(ranges, axis=0, weights=[member.tally.energy for member in pool.members])
        return float(low), float(high)

    def _tensor_range(self, member: Measure, scale: float) -> tuple[float, float]:
        """Round a sample with and without the update, by each route that a converter may take."""
        _, base, update = member.sample(self._sample_size)
        trips = (rounding.round_trips(values, member.stored_as) for values in (base + np.float32(scale) * update, base))
        shares = [Tally.of(after, before, update).kept for after, before in zip(*trips, strict=True)]
        kept = [scale, *(share for share in shares if share is not None and math.isfinite(share))]
        if self._is_sibling or rounding.has_few_levels(base):
            size = scale * math.sqrt(member.tally.energy / member.rounding_energy)
            least, most = rounding.fitted_range(member.stored_as, size)
            return min(least * min(kept[:4]), *kept), max(most * scale, *kept)
        return min(kept), max(kept)

    def _is_repacked(self) -> bool:
        """Packing again moves each block with its largest value. Does that explain the change, or does the update?"""
        members = self._all.members
        if any(member.output.packing for member in members):
            has_moved = any(each.change_energy > 1e-5 * each.energy for each in members)
            return has_moved or not all(Pool([each]).is_within(0, 0, 0.002) for each in members)
        if not self._is_sibling and self._fits(self._all, 1):
            return False
        sums = np.zeros((3, 3))
        count = 0
        for member in members:
            output, base, update = member.sample(self._sample_size)
            after, before = (RoundTrip(views.constant(values), False).read() for values in (base + update, base))
            vectors = np.stack([after - before, update, output - base]).reshape(3, -1).astype(np.float64)
            sums += np.einsum("ik,jk->ij", vectors, vectors)
            count += update.size
        inverse = np.linalg.pinv(sums[:2, :2])
        repacking, update_share = inverse @ sums[:2, 2]
        noise = math.sqrt(inverse[0, 0] * sums[2, 2] / count)
        return bool(repacking > 0.25 + DEVIATIONS * noise and update_share < 0.25)


def _joined(pools: Sequence[Pool]) -> Pool:
    return Pool([member for pool in pools for member in pool.members])


def _group(members: Sequence[Measure], key: Callable[[Measure], Hashable]) -> list[Pool]:
    groups: dict[Hashable, list[Measure]] = defaultdict(list)
    for member in members:
        groups[key(member)].append(member)
    return [Pool(group) for group in groups.values()]
