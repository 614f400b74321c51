"""An adapter folder, read and checked as far as is possible without its base."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from qconvert.adapters import mlx, peft
from qconvert.adapters.config_file import ConfigFile
from qconvert.adapters.edits import Edits
from qconvert.adapters.lora_config import LoraConfig, read_lora_config
from qconvert.adapters.trainers import tinker, torchtune, unsloth
from qconvert.adapters.trainers.files import ADAPTER_WEIGHTS, MLX_WEIGHTS
from qconvert.adapters.trainers.mlx_lm import MlxConfig
from qconvert.base import limits
from qconvert.base.errors import fold_names, refusal
from qconvert.core.stored import InputFile
from qconvert.core.tensor import Tensor
from qconvert.formats.json_file import read_json
from qconvert.inputs.folder import read_tensors
from qconvert.inputs.location import Location

_FACTOR = re.compile(r"\.lora_(embedding_)?[ABab](?!(\.[^.]+)?\.bias$)(\.|$)")
_FLOATS = ("F64", "F32", "F16", "BF16")


@dataclass(frozen=True)
class Adapter:
    label: str  # the folder or hub id, as the user gave it
    folder: Path
    config: dict[str, Any]  # adapter_config.json, as plain JSON
    base: str | None  # the base that it names
    revision: str | None  # of that base
    tensors: dict[str, Tensor]  # by their keys in the file
    files: tuple[InputFile, ...]
    lora_config: LoraConfig
    edits: Edits
    place: Location | None = None  # where it was found; set by `open_adapter_at`


def is_adapter(folder: Path) -> bool:
    """Also true of weights that have lost their config, which `open_adapter` then explains."""
    if (folder / "adapter_config.json").is_file():
        return True
    return not (folder / "config.json").exists() and any((folder / name).is_file() for name in ADAPTER_WEIGHTS)


def open_adapter_at(place: Location) -> Adapter:
    if place.repo and (name := next((name for name in ADAPTER_WEIGHTS if name in place.repo.names), None)):
        place.repo.fetch(name)
    return replace(open_adapter(place.folder, place.label), place=place)


def open_adapter(folder: Path, label: str) -> Adapter:
    if not (folder / "adapter_config.json").exists():
        message = f"`{label}` has no `adapter_config.json`, which holds an adapter's scale"
        hint = "give the folder that training saved, or copy the file from there"
        if torchtune.has_own_format(path.name for path in folder.glob("*")):
            hint = "this is torchtune's own format: give the merged model that its `FullModelHFCheckpointer` saves"
        raise refusal("adapter-config", message, hint)
    config = read_json(folder / "adapter_config.json")
    from_mlx = _is_mlx(config, folder)
    mlx_config = MlxConfig(config)
    if from_mlx:  # where a tied head is the embedding itself
        lora_config = LoraConfig({"ensure_weight_tying": True}, mlx_layers=mlx_config.last_layers())
        base = mlx_config.model or mlx_config.base_model_name_or_path
    else:
        lora_config = read_lora_config(config)
        base = lora_config.base_model_name_or_path
    revision = unsloth.base_revision(ConfigFile(config))

    names = [MLX_WEIGHTS] if from_mlx else ADAPTER_WEIGHTS
    path = next((folder / name for name in names if (folder / name).exists()), None)
    if path is None:
        message = f"`{label}` has an `adapter_config.json` but no `{names[0]}`"
        raise refusal("adapter-empty", message, "copy or download the adapter's weights into that folder")
    stored, _ = read_tensors(path)
    tensors: dict[str, Tensor] = {key: t for key, t in stored.items() if not tinker.is_placeholder(key, t)}
    _refuse_hollow(tensors, path)
    if "use_dora" not in config and any(".lora_magnitude_vector" in key for key in tensors):  # torchtune never says
        lora_config.use_dora = True
    edits = mlx.read_edits(tensors, mlx_config) if from_mlx else peft.read_edits(tensors, lora_config)
    for lora in edits.loras:
        limits.require_within(lora.factors.rank, limits.RANK, f"the rank of `{lora.module}`")
    _refuse_untrained(edits, label)
    _refuse_not_finite(tensors, edits)
    files = tuple({tensor.file for tensor in stored.values()})
    return Adapter(label, folder, config, base or None, revision or None, tensors, files, lora_config, edits)


def _is_mlx(config: dict[str, Any], folder: Path) -> bool:
    """On a Mac, Unsloth writes `peft_type` too, but no `lora_alpha`."""
    if "peft_type" in config and "lora_alpha" in config:
        return False
    return "lora_parameters" in config or (folder / MLX_WEIGHTS).exists()


def _refuse_hollow(tensors: Mapping[str, Tensor], path: Path) -> None:
    if not tensors:
        hint = (
            "use a `checkpoint-N` folder, or save again: this happens when a script saves after merging or "
            "`torch.compile`, or overrides `state_dict`"
        )
        raise refusal("adapter-empty", f"`{path}` holds no tensors", hint)
    factors = {key: tensor for key, tensor in tensors.items() if _FACTOR.search(key)}
    flat = [key for key, tensor in tensors.items() if not tensor.size or (key in factors and len(tensor.shape) < 2)]
    if flat:
        message = f"the adapter was saved while partitioned by DeepSpeed ZeRO-3 or FSDP: {fold_names(flat)} are flat"
        hint = (
            "recover it with the checkpoint's `zero_to_fp32.py`, or save again with the weights gathered "
            "(`stage3_gather_16bit_weights_on_model_save`, or FSDP's `FULL_STATE_DICT`)"
        )
        raise refusal("adapter-partitioned", message, hint)
    # Of the tensors in a saved module, only counters and index buffers are rightly integers.
    if packed := [key for key, t in tensors.items() if t.dtype not in _FLOATS and (key in factors or t.dtype != "I64")]:
        message = f"the adapter holds packed or integer weights: {fold_names(packed)}"
        hint = "save only the adapter, with `save_pretrained`, and keep `modules_to_save` out of quantization"
        raise refusal("adapter-packed", message, hint)


def _refuse_not_finite(tensors: Mapping[str, Tensor], edits: Edits) -> None:
    """Whole saved tensors are large, and are checked as they are written."""
    saved = {saved.tensor for saved in edits.saved}
    if broken := [key for key, tensor in tensors.items() if tensor not in saved and not _is_finite(tensor)]:
        message = f"training diverged: {fold_names(broken)} hold NaN or infinity"
        hint = "use a checkpoint from before the loss became NaN, or train again in bfloat16 or at a lower rate"
        raise refusal("not-finite", message, hint)


def _is_finite(tensor: Tensor) -> bool:
    return all(np.isfinite(tensor.read(*tile)).all() for tile in tensor.tiles())


def _refuse_untrained(edits: Edits, label: str) -> None:
    if edits.sets_values:
        return
    zeros = [lora.zero for lora in edits.loras] + [lora.zero for lora in edits.parameter_loras]
    if not zeros:
        message = f"`{label}` holds no LoRA tensors, only {fold_names(saved.name for saved in edits.saved)}"
        raise refusal("adapter-empty", message, "use a `checkpoint-N` folder, or save the PEFT model again")
    if all(zeros):
        message = f"every update in `{label}` is zero, so the result would be the base"
        hint = "it was saved before training, or no gradient reached it: use a later checkpoint"
        raise refusal("adapter-zero", message, hint)
