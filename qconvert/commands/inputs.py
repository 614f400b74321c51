"""From MODEL, `--base` and `--adapter` to one checkpoint: found, downloaded and merged."""

import os
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from qconvert.adapters import Adapter, is_adapter, merge_adapters, open_adapter_at
from qconvert.checkpoint import Checkpoint
from qconvert.errors import Refusal, fold_names, refusal
from qconvert.formats.folder import is_model, open_checkpoint, read_config
from qconvert.formats.location import Location, Source, locate
from qconvert.packings import load_in_4bit

__all__ = ["Inputs", "Source", "default_output", "open_model"]

_SNAPSHOT = re.compile(r"models--([\w.-]+?)--([\w.-]+)[/\\]snapshots[/\\]([0-9a-f]{40})")


@dataclass(frozen=True)
class Inputs:
    """The keyword arguments that name a model."""

    base: Source | None = None  # None: the base that the adapters name
    adapters: Sequence[Source] | None = None
    weights: Sequence[float] | None = None  # one for each adapter
    simulate_nf4: bool = False  # pass a 16-bit base through NF4 first, as `load_in_4bit` does
    double_quant: bool = False  # with `simulate_nf4`: training's `bnb_4bit_use_double_quant`
    skip_modules: Sequence[str] | None = None  # with `simulate_nf4`: training's `llm_int8_skip_modules`


def open_model(
    model: Source | None, inputs: Inputs, precheck: Callable[[dict[str, Any]], object] | None = None
) -> Checkpoint:
    """The base with its adapters merged in. `precheck` may refuse the base's config before weights are downloaded."""
    simulate = inputs.simulate_nf4
    if not simulate and (inputs.double_quant or inputs.skip_modules):
        raise refusal("usage", "`--double-quant` and `--skip-module` describe a simulated base", "add `--simulate-nf4`")
    base, places = _roles(model, inputs)
    if inputs.weights and not places:
        raise refusal("usage", "`--weight` scales an adapter, and none was given", "add `--adapter`")
    adapters = [open_adapter_at(place) for place in places]
    base = base or _named_base(adapters)
    if is_adapter(base.folder) and not is_model(base.names()):
        hint = "give it with `--adapter`, after any that it was trained on top of, and the whole model with `--base`"
        raise refusal("base-is-adapter", f"the base `{base.label}` is an adapter", hint)
    config = read_config(base.folder, base.label)
    if simulate:
        load_in_4bit.check_model(config)
    if precheck:
        precheck(config)
    checkpoint = open_checkpoint(base.folder, base.label, base.repo)
    if simulate:
        checkpoint = load_in_4bit.simulate_nf4(checkpoint, inputs.double_quant, inputs.skip_modules)
    notes = [note for place in (base, *places) for note in place.notes]
    checkpoint = replace(checkpoint, notes=(*notes, *_base_notes(checkpoint, bool(adapters), simulate)))
    return merge_adapters(checkpoint, adapters, inputs.weights or None) if adapters else checkpoint


def default_output(checkpoint: Checkpoint, suffix: str) -> Path:
    """The input's name followed by `suffix`, such as `-merged` or `-q8_0.gguf`.

    It is in the working directory, unless that lies below an input folder; then it is beside that folder.
    """
    label = (checkpoint.label, *checkpoint.adapter_labels)[-1]
    named = Path(os.path.abspath(label if os.path.exists(label) else label.partition("@")[0]))
    is_step = re.fullmatch(r"checkpoint-\d+", named.name) and named.parent.name
    name = f"{named.parent.name}-{named.name}" if is_step else named.name or "model"
    folders = {folder.resolve() for folder in (checkpoint.folder, *checkpoint.adapter_folders)}
    above = [parent for parent in Path.cwd().parents if parent in folders]
    return (above[-1].parent if above else Path()) / (name + suffix)


def _roles(model: Source | None, inputs: Inputs) -> tuple[Location | None, list[Location]]:
    """The base if one is given, and the adapters. MODEL joins whichever it is."""
    given, names = inputs.base, inputs.adapters or ()
    adapters = [locate(name) for name in names]
    base = None if given is None else locate(given)
    if model is None and (base or adapters):
        return base, adapters
    place = locate("." if model is None else model)
    # A folder that holds both is often a merge saved over its adapter, which must not be merged a second time.
    if is_adapter(place.folder) and is_model(place.names()) and not base:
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


def _named_base(adapters: Sequence[Adapter]) -> Location:
    named = {(adapter.base, adapter.revision) for adapter in adapters if adapter.base}
    if len(named) != 1:
        listed = fold_names(sorted(name + (f"@{revision}" if revision else "") for name, revision in named))
        message = f"the adapters name different bases: {listed}" if named else "the adapter does not name its base"
        raise refusal("base-unknown", message, "give the base that training used with `--base`")
    ((name, revision),) = named
    try:
        return locate(name, revision)
    except Refusal as refused:
        problem = refused.problems[0]
        remedy = "give the base that training used with `--base FOLDER_OR_HUB_ID`"
        if cached := _SNAPSHOT.search(name):
            remedy = f"that was a download from the hub: pass `--base {cached[1]}/{cached[2]}@{cached[3]}`"
        hint = f"{problem.hint}; or {remedy}" if problem.check.startswith("hub-") else remedy
        message = f"the base that `{adapters[0].label}` names cannot be opened: {problem.message}"
        raise Refusal(replace(problem, message=message, hint=hint)) from refused


def _base_notes(checkpoint: Checkpoint, has_adapters: bool, simulated: bool) -> list[str]:
    """Which kind of base this is. The packed one reproduces training; the 16-bit one is better on general text."""
    packed = [tensor.packing for tensor in checkpoint.tensors.values() if tensor.packing]
    kinds = " and ".join(sorted(set(packed)))
    if simulated:
        return [f"base: {len(packed)} layers passed through nf4; leave out `--simulate-nf4` to keep the 16-bit weights"]
    if has_adapters and packed:
        return [f"base: packed as {kinds}; for the original 16-bit weights, give that release with `--base`"]
    if has_adapters:
        return [
            "base: not quantized; if training used `load_in_4bit`, `--simulate-nf4` reproduces the base that it saw"
        ]
    if set(packed) & {"nf4", "fp4", "int8"}:
        return [
            f"`{checkpoint.label}` is packed as {kinds}; if it came from `merge_and_unload`, its fine-tune is probably "
            "lost: merge from the adapter instead, with `--base` and `--adapter`"
        ]
    return []
