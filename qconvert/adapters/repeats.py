"""An update that would go in twice, because another adapter or the base already holds it."""

import math
import re
import warnings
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
from qconvert.base.warning import ConversionWarning, collecting_warnings, warn
from qconvert.core.checkpoint import Checkpoint
from qconvert.inputs.location import Location, run_folder
from qconvert.inputs.packings.simulated import cast
from qconvert.models.loading import open_checkpoint

_ONCE = 1.2  # weights that sum to no more are an average
_TENSORS = 8  # two bases are compared on so many tensors,
_WEIGHTS = 1 << 17  # and so many values of each
_ORIGINAL = "give the original base with `--base`, or convert the merged folder without `--adapter`"


@dataclass(frozen=True)
class _Repeat:
    weight: float  # with which the update is there already
    cause: str
    hint: str
    is_certain: bool = True


_ABSENT = _Repeat(weight=0.0, cause="", hint="", is_certain=False)


def refuse_repeats(
    base: Checkpoint, place: Location, adapters: Sequence[Adapter], weights: Sequence[float] | None
) -> None:
    """Weights that the user gave may be meant, and a likeness may be chance, so then it only warns."""
    given = list(zip(adapters, weights or [1.0] * len(adapters), strict=True))
    for number, (adapter, weight) in enumerate(given):
        repeats = [*_among_adapters(adapter, given[:number]), *_in_base(adapter, base, place)]
        # Taking one checkpoint from another leaves less than either, and adding a little is no repeat.
        shares = [weight, *(repeat.weight for repeat in repeats)]
        if abs(sum(shares)) <= max(_ONCE, *map(abs, shares)):
            continue
        repeat = max(repeats, key=lambda repeat: (repeat.is_certain, abs(repeat.weight)))
        if not repeat.is_certain:
            warn(f"{repeat.cause}; that is harmless in separate runs, but if one continues the other, {repeat.hint}")
        elif weights:
            warn(f"{repeat.cause}; with these weights, that update goes in {abs(sum(shares)):.2g} times")
        else:
            hint = f"{repeat.hint}; to add it all the same, give `--weight 1` for each adapter"
            raise refusal("already-merged", f"{repeat.cause}, so that update would go in twice", hint)


def _among_adapters(adapter: Adapter, earlier: Sequence[tuple[Adapter, float]]) -> Iterator[_Repeat]:
    hint = "give only the later one, or average them with weights that sum to 1"
    for other, weight in earlier:
        pair = f"`{other.label}` and `{adapter.label}`"
        likeness = sketch.overlap(sketch.sketch(adapter), sketch.sketch(other))
        signed = np.sign(likeness.cosine) * weight
        if _is_one_run(adapter.folder, other.folder):
            yield _Repeat(weight, f"{pair} are checkpoints of the same run", hint)
        elif likeness.is_alike and sketch.is_one_update(adapter, other):
            yield _Repeat(signed, f"{pair} share an update, as when one continues the other's training", hint)
        elif likeness.is_alike:
            yield _Repeat(signed, f"the updates of {pair} are alike", hint, is_certain=False)


def _is_one_run(first: Path, second: Path) -> bool:
    """Two numbered checkpoints of a run, or one and the run's final adapter."""
    folders = (first.resolve(), second.resolve())
    runs = [folder.parent if re.fullmatch(r"checkpoint-\d+", folder.name) else folder for folder in folders]
    return runs[0] == runs[1]


def _in_base(adapter: Adapter, base: Checkpoint, place: Location) -> Iterator[_Repeat]:
    originals = local_bases(adapter)
    is_named_repo = place.repo and str(adapter.base).lower() == place.label.partition("@")[0].lower()
    if is_named_repo or any(map(base.folder.samefile, originals)):
        return  # it was trained on this model, whatever that holds
    entries = record.merged_adapters(base.metadata)
    for entry in entries:
        yield from _in_entry(adapter, base, entry)
    if entries and all("sketch" in entry for entry in entries):
        return
    original = originals[0] if len(originals) == 1 else cached_base(adapter)
    # Comparing values would download a base from the hub, even for a dry run.
    repeat = _in_values(adapter, base, original) if original and not place.repo else None
    if repeat:
        yield repeat
    elif evidence := _sign_of_merge(adapter, place):
        yield _Repeat(1, f"`{base.label}` {evidence}, and seems to have `{adapter.label}` already merged in", _ORIGINAL)


def _in_entry(adapter: Adapter, base: Checkpoint, entry: record.Entry) -> Iterator[_Repeat]:
    likeness = sketch.overlap(sketch.sketch(adapter), sketch.from_json(entry.get("sketch")))
    weight = entry.get("weight")
    if likeness.is_alike and isinstance(weight, int | float) and abs(weight) < 1e30:
        relation = "continues" if likeness.is_continuation else "is like"
        cause = f"`{base.label}` has `{entry.get('name')}` merged in, whose update `{adapter.label}` {relation}"
        hint = "merge only the later adapter, into the original base"
        yield _Repeat(np.sign(likeness.cosine) * weight, cause, hint, likeness.is_continuation)


def _sign_of_merge(adapter: Adapter, place: Location) -> str | None:
    """Where trainers put the merged model."""
    own = adapter.folder.resolve()
    folder = place.folder.resolve()
    # axolotl/cli/merge_lora.py writes `merged`, and TRL's examples `final_merged_checkpoint`.
    is_in_run = folder.parent in (own, run_folder(own))
    if is_in_run and "merge" in folder.name.lower() and folder.name.lower() != record.bare_name(adapter.base):
        return "lies where trainers put a run's merged model"
    if folder == own.with_name(own.name + "-merged"):  # `swift export --merge_lora`, and qconvert
        return "is named as the adapter's merge"
    if is_adapter(folder):  # torchtune/training/checkpointing: an `epoch_N` folder has both
        with suppress(Refusal):
            if folder == own or sketch.is_one_update(adapter, open_adapter_at(place)):
                return "holds both a whole model and an adapter"
    return None


def _in_values(adapter: Adapter, base: Checkpoint, original: Path) -> _Repeat | None:
    """How much of the adapter's update `base` has more than `original`, on a sample. None if that cannot be told."""
    if base.folder.samefile(original):
        return _ABSENT
    try:
        # What this trial warns of is not true of the user's merge.
        with collecting_warnings(), warnings.catch_warnings():
            warnings.simplefilter("ignore", ConversionWarning)
            merged = merge_adapters(open_checkpoint(original, str(adapter.base)), [adapter]).tensors
    except Refusal:
        return None
    parts = {name: tensor.parts for name, tensor in merged.items() if tensor.parts and name in base.tensors}
    samples = []
    for name in sketch.spread(sorted(parts), _TENSORS):
        tensor = base.tensors[name]
        if tensor.shape != parts[name].base.shape or not tensor.size:
            return None
        rows = next(tensor.tiles(_WEIGHTS))
        sources = (tensor, parts[name].base, parts[name].update, cast(merged[name], tensor.dtype))
        samples.append([source.read(*rows).ravel() for source in sources])
    if not samples:
        return None
    stored, before, update, rounded = np.concatenate(samples, axis=1, dtype=np.float64)
    gap = stored - before
    energy = float(np.sum(update * update))
    if not 0 < energy < math.inf or not np.isfinite(gap).all():
        return None
    share = float(np.sum(gap * update)) / energy
    noise = math.sqrt(float(np.mean(gap * gap)) / energy)
    is_whole = abs(share - 1) < 0.1 + 3 * noise
    likeness = sketch.overlap(gap, update)
    cause = f"`{base.label}` differs from `{adapter.base}` by the update of `{adapter.label}`: it is already merged"
    if likeness.is_alike:
        # A merge in 16 bits holds only part of a small update, but then just the part that rounding leaves.
        if is_whole or likeness.is_continuation or np.mean((stored == rounded)[gap != 0]) > 0.8:
            return _Repeat(share, cause, _ORIGINAL)
        cause = f"what `{base.label}` adds to `{adapter.base}` and the update of `{adapter.label}` are alike"
        return _Repeat(share, cause, _ORIGINAL, is_certain=False)
    if noise > 0.1:
        return None
    # In the 16-bit sibling of a packed base, the update lies under the far larger error of packing.
    if is_whole and any(part.base.packing for part in parts.values()):
        return _Repeat(share, cause, _ORIGINAL)
    return _ABSENT if abs(share) < 0.05 + 3 * noise else None
