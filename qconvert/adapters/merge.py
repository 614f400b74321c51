"""Merging adapters into a checkpoint."""

import math
import re
from collections.abc import Sequence
from dataclasses import replace

from qconvert.adapters.adapter import Adapter
from qconvert.checkpoint import Checkpoint
from qconvert.errors import fold_names, refusal
from qconvert.lowrank import LowRank, Merged
from qconvert.tensor import Tensor


def merge_adapters(
    checkpoint: Checkpoint, adapters: Sequence[Adapter], weights: Sequence[float] | None = None
) -> Checkpoint:
    tensors = dict(checkpoint.tensors)
    names = {_plain(name): name for name in tensors}
    for adapter, weight in zip(adapters, weights or [1.0] * len(adapters), strict=True):
        unused = dict(adapter.tensors)
        for key in adapter.tensors:
            module = key.removeprefix("base_model.model.").removesuffix(".lora_A.weight")
            if name := names.get(_plain(module + ".weight")):
                a, b = unused.pop(key), unused.pop(key.replace("lora_A", "lora_B"))
                if (b.rows, a.width) != tensors[name].shape:
                    raise refusal("adapter-shape", f"adapter does not fit `{name}`")
                patterns = adapter.config.get("alpha_pattern") or {}
                matching = (alpha for text, alpha in patterns.items() if re.match(rf"(.*\.)?({text})$", module))
                alpha = next(matching, adapter.config["lora_alpha"])
                scale = weight * alpha / (math.sqrt(a.rows) if adapter.config.get("use_rslora") else a.rows)
                tensors[name] = Merged(tensors[name], _update(a, b, scale))
        if unused:
            raise refusal("adapter-unmatched", f"the base has no place for {fold_names(unused)}")
    return replace(
        checkpoint,
        tensors=tensors,
        files=(*checkpoint.files, *(file for adapter in adapters for file in adapter.files)),
        adapter_folders=tuple(adapter.folder for adapter in adapters),
        adapter_labels=tuple(adapter.label for adapter in adapters),
    )


def _plain(name: str) -> str:
    return ".".join(part for part in name.split(".") if part not in ("model", "language_model", "vision_model"))


def _update(a: Tensor, b: Tensor, scale: float) -> LowRank:
    return LowRank((b.rows, a.width), a.rows, lambda _: b.array() * scale, lambda _: a.array())
