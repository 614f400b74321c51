"""From MODEL, `--base` and `--adapter` to one checkpoint: found, downloaded and merged."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

from qconvert.adapters import is_adapter, load_in_4bit, merge_adapters, open_adapter_at, record
from qconvert.adapters.as_trained import SimulationFlags, base_as_trained
from qconvert.adapters.contents import refuse_adapters_within
from qconvert.adapters.load_in_4bit import FourBit
from qconvert.adapters.named_base import SNAPSHOT, named_base
from qconvert.adapters.repeats import refuse_repeats
from qconvert.adapters.trainers.records import read_start
from qconvert.adapters.trainers.retrieval import with_retrieval_recorded
from qconvert.base.errors import refusal
from qconvert.base.warning import warn
from qconvert.core.checkpoint import Checkpoint
from qconvert.core.tensor import show_packings
from qconvert.inputs.folder import is_model, read_config
from qconvert.inputs.location import Location, Source, locate
from qconvert.models.loading import open_checkpoint

__all__ = ["Inputs", "Source", "open_inputs", "open_model"]

Precheck: TypeAlias = Callable[[dict[str, Any]], object]


@dataclass(frozen=True)
class Inputs(SimulationFlags):
    """The keyword arguments that name a model."""

    base: Source | None = None  # None: the base that the adapters name
    adapters: Sequence[Source] | None = None
    weights: Sequence[float] | None = None  # one for each adapter


def open_model(model: Source | None, inputs: Inputs, precheck: Precheck | None = None) -> Checkpoint:
    """The base with its adapters merged in. `precheck` may refuse the base's config before weights are downloaded."""
    checkpoint, simulated = open_inputs(model, inputs, precheck)
    if not checkpoint.adapter_folders and not simulated:
        _warn_of_repacking(checkpoint)
    return checkpoint


def open_inputs(
    model: Source | None, inputs: Inputs, precheck: Precheck | None = None, merged: Sequence[record.Entry] = ()
) -> tuple[Checkpoint, FourBit | None]:
    """That model, and how its base is simulated, if it is. `merged` is the record of an output to match."""
    if inputs.simulate_nf4 and inputs.simulate_fp4:
        raise refusal("usage", "`--simulate-nf4` and `--simulate-fp4` are two different bases", "give one of them")
    base, places = _roles(model, inputs)
    if inputs.weights and not places:
        raise refusal("usage", "`--weight` scales an adapter, and none was given", "add `--adapter`")
    adapters = [open_adapter_at(place) for place in places]
    base = base or named_base(adapters)
    if is_adapter(base.folder) and not is_model(base.files()):
        hint = "give it with `--adapter`, after any that it was trained on top of, and the whole model with `--base`"
        raise refusal("base-is-adapter", f"the base `{base.label}` is an adapter", hint)
    config = read_config(base.folder, base.label)
    if inputs.quant_type:
        load_in_4bit.check_model(config)
    if precheck:
        precheck(config)
    stored = open_checkpoint(base.folder, base.label, base.repo)
    if not adapters and inputs.base is None:  # `--base` alone converts a model as it is
        refuse_adapters_within(base, stored.metadata)
    stored = replace(stored, notes=tuple(note for place in (base, *places) for note in place.notes))
    checkpoint, simulated = base_as_trained(stored, adapters, inputs, merged)
    if not adapters:
        return with_retrieval_recorded(checkpoint), simulated
    checkpoint = merge_adapters(checkpoint, adapters, inputs.weights or None)
    refuse_repeats(stored, base, adapters, inputs.weights or None)
    checkpoint = with_retrieval_recorded(checkpoint)
    return record.with_simulation(checkpoint, len(adapters), simulated), simulated


def _roles(model: Source | None, inputs: Inputs) -> tuple[Location | None, list[Location]]:
    """The base if one is given, and the adapters. MODEL joins whichever it is."""
    adapters = [locate(name) for name in inputs.adapters or ()]
    base = None if inputs.base is None else locate(inputs.base)
    if model is None and (base or adapters):
        return base, adapters
    place = locate("." if model is None else model)
    # A folder that holds both is often a merge saved over its adapter, which must not be merged a second time.
    if is_adapter(place.folder) and is_model(place.files()) and not base:
        if adapters:
            return place, adapters
        message = f"`{place.label}` holds both a whole model and an adapter"
        hint = "give it as `--base` to convert the model as it is, or as `--adapter` to merge the adapter into its base"
        raise refusal("ambiguous-input", message, hint)
    if is_adapter(place.folder):
        return base, [place, *adapters]
    if base:
        message = f"two bases were given: `{place.label}` has no `adapter_config.json`, and `--base` is `{base.label}`"
        raise refusal("usage", message, "give one base, and adapters with `--adapter`")
    return place, adapters


def _warn_of_repacking(checkpoint: Checkpoint) -> None:
    """`merge_and_unload` on a bitsandbytes model saves files of the same form as a plain quantized release's."""
    packings = show_packings(t for t in checkpoint.tensors.values() if t.packing and t.packing.is_bitsandbytes)
    if packings and not _is_quantized_release(checkpoint):
        warn(
            f"`{checkpoint.label}` is packed as {packings}; if it came from "
            "`merge_and_unload`, it was packed again and its fine-tune is probably lost: merge from the adapter "
            "instead, with `--base` and `--adapter`"
        )


def _is_quantized_release(checkpoint: Checkpoint) -> bool:
    """By its name, or by a model card, which `save_pretrained` never writes."""
    snapshot = SNAPSHOT.search(str(checkpoint.folder))
    name = snapshot[2] if snapshot else checkpoint.folder.resolve().name
    if "merge" in name.lower():
        return False
    if re.search(r"bnb-[48]bit$", name, re.IGNORECASE):
        return True
    card = checkpoint.folder / "README.md"
    return bool(re.search(r"(?m)^base_model_relation: *quantized", read_start(card)))
