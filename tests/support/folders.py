"""Bare model and adapter folders, for tests of finding and reading files."""

import json

import numpy as np
from safetensors.numpy import save_file

INDEX = "model.safetensors.index.json"
SHARDS = ["model-00001-of-00002.safetensors", "model-00002-of-00002.safetensors"]
UP, DOWN = "model.layers.0.mlp.up_proj.weight", "model.layers.0.mlp.down_proj.weight"
WEIGHTS = {
    UP: np.random.default_rng(0).standard_normal((512, 128), np.float32),
    DOWN: np.random.default_rng(1).standard_normal((128, 512), np.float32),
}


def write_json(path, value):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(value), "utf-8")


def write_base(folder, tensors=WEIGHTS, *, sharded=False, **config):
    write_json(folder / "config.json", {"model_type": "llama"} | config)
    if not sharded:
        save_file(tensors, folder / "model.safetensors", {"format": "pt"})
        return folder
    homes = {name: SHARDS[number % 2] for number, name in enumerate(tensors)}
    for shard in SHARDS:
        save_file({name: tensors[name] for name in tensors if homes[name] == shard}, folder / shard, {"format": "pt"})
    write_json(folder / INDEX, {"metadata": {}, "weight_map": homes})
    return folder


def write_adapter(folder, base, update=1.0, *, width=128, **config):
    """An adapter that adds `update` to every value of UP."""
    settings = {"peft_type": "LORA", "r": 1, "lora_alpha": 1, "target_modules": ["up_proj"]}
    write_json(folder / "adapter_config.json", settings | {"base_model_name_or_path": base and str(base)} | config)
    module = "base_model.model." + UP.removesuffix("weight")
    a, b = np.ones((1, width), np.float32), np.full((512, 1), update, np.float32)
    save_file({module + "lora_A.weight": a, module + "lora_B.weight": b}, folder / "adapter_model.safetensors")
    return folder


def update_of(checkpoint):
    """What was added to UP."""
    difference = checkpoint.tensors[UP].array() - WEIGHTS[UP]
    assert np.ptp(difference) < 1e-4
    return round(float(difference.mean()), 3)
