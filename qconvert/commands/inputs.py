"""From MODEL, `--base` and `--adapter` to one checkpoint: found, downloaded and merged."""

import os
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeAlias, TypedDict

from qconvert.adapters import is_adapter, merge_adapters, open_adapter
from qconvert.checkpoint import Checkpoint
from qconvert.errors import refusal
from qconvert.formats.folder import open_checkpoint

Source: TypeAlias = str | os.PathLike[str]  # a folder, or a hub id with an optional `@revision`


class Inputs(TypedDict, total=False):
    """The keyword arguments that name a model."""

    base: Source | None  # None: the base that the adapters name
    adapters: Sequence[Source] | None
    weights: Sequence[float] | None  # one for each adapter
    simulate_nf4: bool  # pass a 16-bit base through NF4 first, as `load_in_4bit` does
    double_quant: bool  # with `simulate_nf4`: training's `bnb_4bit_use_double_quant`
    skip_modules: Sequence[str] | None  # with `simulate_nf4`: training's `llm_int8_skip_modules`


def open_model(
    model: Source | None, inputs: Inputs, precheck: Callable[[dict[str, Any]], object] | None = None
) -> Checkpoint:
    """The base with its adapters merged in. `precheck` may refuse the base's config before weights are downloaded."""
    base, names = inputs.get("base"), list(inputs.get("adapters") or ())
    if model is None and base is None and not names:
        model = "."
    if model is not None and is_adapter(Path(model)):
        names.insert(0, model)
    elif model is not None:
        base = model
    adapters = [open_adapter(Path(name), str(name)) for name in names]
    base = base or adapters[0].base
    if base is None:
        raise refusal("base-unknown", "the adapter names no base", "give one with `--base`")
    checkpoint = open_checkpoint(Path(base), str(base))
    if precheck:
        precheck(checkpoint.config)
    return merge_adapters(checkpoint, adapters, inputs.get("weights")) if adapters else replace(checkpoint)


def default_output(checkpoint: Checkpoint, suffix: str) -> Path:
    """The input's name followed by `suffix`, such as `-merged` or `-q8_0.gguf`, in the working directory."""
    return Path((checkpoint.adapter_folders or (checkpoint.folder,))[-1].resolve().name + suffix)
