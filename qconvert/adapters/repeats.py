"""An update that would go in twice, because another adapter or the base already holds it."""

import math
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from qconvert.adapters import record, sketch
from qconvert.adapters.adapter import Adapter, is_adapter, open_adapter_at
from qconvert.adapters.merge import merge_adapters
from qconvert.adapters.named_base import cached_base, local_bases
from qconvert.base.errors import Refusal, refusal
from qconvert.base.warning import warn
from qconvert.core.checkpoint import Checkpoint
from qconvert.inputs.location import Location, run_folder
from qconvert.models.loading import open_checkpoint

_ONCE = 1.2  # weights that sum to no more are an average
_TENSORS, _WEIGHTS = 8, 1 << 17  # the sample that compares two bases
_ORIGINAL = "give the original base with `--base`, or convert the merged folder without `--adapter`"


@dataclass(frozen=True)
class _Repeat:
    weight: float  # with which the update is there already
    cause: str
    hint: str


def refuse_repeats(
    base: Checkpoint, place: Location, adapters: Sequence[Adapter], weights: Sequence[float] | None
) -> None:
    """Weights that the user gave may be meant, so with those it only warns."""
    given = list(zip(adapters, weights or [1.0] * len(adapters), strict=True))
    for number, (adapter, weight) in enumerate(given):
        repeats = [*_among_adapters(adapter, given[:number]), *_in_base(adapter, base, place)]
        # Taking one checkpoint from another leaves less than either, and adding a little is no repeat.
        shares = [weight, *(repeat.weight for repeat in repeats)]
        if abs(sum(shares)) <= max(_ONCE, *map(abs, shares)):
            continue
        if weights:
            warn(f"{repeats[0].cause}; with these weights, that update goes in {abs(sum(shares)):.2g} times")
        else:
            hint = f"{repeats[0].hint}; to add it all the same, give `--weight 1` for each adapter"
            raise refusal("already-merged", f"{repeats[0].cause}, so that update would go in twice", hint)


def _among_adapters(adapter: Adapter, earlier: Sequence[tuple[Adapter, float]]) -> Iterator[_Repeat]:
    hint = "give only the later one, or average them with weights that sum to 1"
    for other, weight in earlier:
        pair = f"`{other.label}` and `{adapter.label}`"
        if _is_one_run(adapter.folder, other.folder):
            yield _Repeat(weight, f"{pair} are checkpoints of the same run", hint)
        elif sign := _overlap(adapter, other):
            yield _Repeat(sign * weight, f"{pair} share an update, as when one continues the other's training", hint)


def _overlap(first: Adapter, second: Adapter) -> float:
    return sketch.overlap(sketch.sketch(first), sketch.sketch(second))


def _is_one_run(first: Path, second: Path) -> bool:
    """Two numbered checkpoints of a run, or one and the run's final adapter."""
    first, second = first.resolve(), second.resolve()
    runs = [run_folder(path) if re.fullmatch(r"checkpoint-\d+", path.name) else None for path in (first, second)]
    return (runs[0] or first) == (runs[1] or second)


def _in_base(adapter: Adapter, base: Checkpoint, place: Location) -> Iterator[_Repeat]:
    entries = record.merged_adapters(base.metadata)
    for entry in entries:
        sign = sketch.overlap(sketch.sketch(adapter), sketch.from_json(entry.get("sketch")))
        if sign and isinstance(weight := entry.get("weight"), int | float) and abs(weight) < 1e30:
            cause = f"`{base.label}` has `{entry.get('name')}` merged in, whose update `{adapter.label}` continues"
            yield _Repeat(sign * weight, cause, "merge only the later adapter, into the original base")
    originals = local_bases(adapter)
    if (entries and all("sketch" in entry for entry in entries)) or any(map(base.folder.samefile, originals)):
        return
    if place.repo and str(adapter.base).lower() == place.label.partition("@")[0].lower():
        return
    original = originals[0] if len(originals) == 1 else cached_base(adapter)
    # Comparing values would download a base from the hub, even for a dry run.
    share = _share_in(base, original, adapter) if original and not place.repo else None
    if share:
        cause = f"`{base.label}` differs from `{adapter.base}` by the update of `{adapter.label}`: it is already merged"
        yield _Repeat(share, cause, _ORIGINAL)
    elif share is None and (evidence := _sign_of_merge(adapter, place)):
        yield _Repeat(1, f"`{base.label}` {evidence}, and seems to have `{adapter.label}` already merged in", _ORIGINAL)


def _sign_of_merge(adapter: Adapter, place: Location) -> str | None:
    """Where trainers put the merged model."""
    own, folder = adapter.folder.resolve(), place.folder.resolve()
    if folder == own / "merged":  # axolotl/cli/merge_lora.py
        return "lies where Axolotl merges to"
    if folder == own.with_name(own.name + "-merged"):  # `swift export --merge_lora`, and qconvert
        return "is named as the adapter's merge"
    if is_adapter(folder):  # torchtune/training/checkpointing: an `epoch_N` folder has both
        with suppress(Refusal):
            if folder == own or _overlap(adapter, open_adapter_at(place)) > 0:
                return "holds both a whole model and an adapter"
    return None


def _share_in(base: Checkpoint, original: Path, adapter: Adapter) -> float | None:
    """How much of the adapter's update `base` has more than `original`, on a sample. None if that cannot be told."""
    if base.folder.samefile(original):
        return 0.0
    try:
        merged = merge_adapters(open_checkpoint(original, str(adapter.base)), [adapter])
    except Refusal:
        return None
    parts = {name: tensor.parts for name, tensor in merged.tensors.items() if tensor.parts and name in base.tensors}
    gaps, updates = [], []
    for name in sketch.spread(sorted(parts), _TENSORS):
        tensor = base.tensors[name]
        if tensor.shape != parts[name].base.shape or not tensor.size:
            return None
        rows = next(tensor.tiles(_WEIGHTS))
        gaps.append((tensor.read(*rows) - parts[name].base.read(*rows)).ravel())
        updates.append(parts[name].update.read(*rows).ravel())
    if not gaps:
        return None
    gap, update = (np.concatenate(values, dtype=np.float64) for values in (gaps, updates))
    energy = float(np.sum(update * update))
    if not 0 < energy < math.inf or not np.isfinite(gap).all():
        return None
    share = float(np.sum(gap * update)) / energy
    noise = math.sqrt(float(np.mean(gap * gap)) / energy)
    if sketch.overlap(gap, update):
        return share
    if noise > 0.1:
        return None
    # In the 16-bit sibling of a packed base, the update lies under the far larger error of packing.
    is_sibling = any(part.base.packing for part in parts.values())
    if is_sibling and abs(share - 1) < 0.1 + 3 * noise:
        return share
    return 0.0 if abs(share) < 0.05 + 3 * noise else None
