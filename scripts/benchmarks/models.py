"""Synthetic models for the benchmark: models.py FOLDER MODEL PART ... writes FOLDER/PART.

transformers names the tensors and their shapes, and bitsandbytes packs one pool of random weights, which is cut up
to fill them. So a 31B model takes seconds and little memory, and the peer loads it as it would a real one.
"""

import argparse
import json
from pathlib import Path

import ml_dtypes
import numpy as np
import torch
import transformers
from bitsandbytes.functional import quantize_4bit
from shapes import MODELS

from qconvert.base.dtypes import NUMPY_TYPES, byte_size
from qconvert.core.plan import Entry
from qconvert.core.views import zeros
from qconvert.formats.safetensors import weight_file
from tests.acceptance.test_tokenizers import gemma4, original
from tests.support import full_size

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
POOL = 1 << 24
NF4 = {
    "quant_method": "bitsandbytes", "load_in_4bit": True, "bnb_4bit_quant_type": "nf4",
    "bnb_4bit_use_double_quant": True, "bnb_4bit_compute_dtype": "bfloat16",
}  # fmt: skip


def write_tensors(path, tensors):
    """`tensors` maps names to (dtype, shape, pool): the pool's values are repeated to fill the shape."""
    entries = [Entry(name, zeros(shape), dtype) for name, (dtype, shape, _) in tensors.items()]
    file = weight_file(path.name, entries, {"format": "pt"})
    with path.open("wb") as out:
        out.write(file.header)
        for entry in file.entries:
            dtype, shape, pool = tensors[entry.name]
            data = np.asarray(pool, NUMPY_TYPES[dtype]).reshape(-1).view(np.uint8)
            for done in range(0, size := byte_size(dtype, shape), data.size):
                out.write(data[: size - done].data)


def layout(config):
    """Every tensor's shape on disk, and the weights that `load_in_4bit` would pack."""
    if config["model_type"] == "gemma4":
        shapes = full_size.gemma4_shapes(config)
        return shapes, [name for name in shapes if name.endswith("_proj.weight")]
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(**config))
    shapes = {}
    for name, parameter in model.named_parameters():
        stack, _, kind = name.rpartition(".")
        if kind in ("gate_up_proj", "down_proj"):  # released mixtures store each expert apart
            parts = ("gate_proj", "up_proj") if kind == "gate_up_proj" else (kind,)
            shape = (parameter.shape[1] // len(parts), parameter.shape[2])
            shapes |= {f"{stack}.{e}.{part}.weight": shape for e in range(len(parameter)) for part in parts}
        else:
            shapes[name] = tuple(parameter.shape)
    linear = [f"{name}.weight" for name, module in model.named_modules() if isinstance(module, torch.nn.Linear)]
    return shapes, [name for name in linear if name != "lm_head.weight"]


def write_base(folder, config, shapes, packed):
    folder.mkdir(parents=True)
    weights = (torch.randn(POOL, generator=torch.Generator().manual_seed(0)) * 0.02).bfloat16()
    floats = weights.float().numpy().astype(ml_dtypes.bfloat16)
    tensors = {name: ("BF16", shape, floats if len(shape) > 1 else [1] * 4096) for name, shape in shapes.items()}
    codes, state = quantize_4bit(weights, compress_statistics=True, quant_type="nf4")
    for name in packed:
        size, state.shape = int(np.prod(shapes[name])), torch.Size(shapes[name])
        tensors[name] = "U8", (size // 2, 1), codes.numpy()
        lengths = {"absmax": size // 64, "nested_absmax": -(-size // 16384)}
        for key, value in state.as_dict(packed=True).items():
            dtype = "U8" if value.dtype == torch.uint8 else "F32"
            tensors[f"{name}.{key}"] = dtype, (lengths.get(key, len(value)),), value.numpy()
    write_tensors(folder / "model.safetensors", tensors)
    if config["model_type"] == "gemma4":
        gemma4(original("gemma-4"), folder)
    else:
        transformers.AutoTokenizer.from_pretrained(SMOL).save_pretrained(folder)
    (folder / "config.json").write_text(json.dumps(config | ({"quantization_config": NF4} if packed else {})))


def write_adapter(folder, shapes, targets, rank, is_dora):
    """An update of about 0.4% of the weights' size, as real runs give."""
    folder.mkdir(parents=True)
    noise = np.random.default_rng(0).normal(size=1 << 22).astype(np.float32)
    tensors = {}
    for name in targets:
        module, (rows, width) = "base_model.model." + name.removesuffix(".weight"), shapes[name]
        tensors[f"{module}.lora_A.weight"] = "F32", (rank, width), noise[: rank * width] * 0.01
        tensors[f"{module}.lora_B.weight"] = "F32", (rows, rank), noise[-rows * rank :] * (0.004 / rank**0.5)
        if is_dora:
            tensors[f"{module}.lora_magnitude_vector"] = "F32", (rows,), np.full(rows, 0.02 * width**0.5)
    write_tensors(folder / "adapter_model.safetensors", tensors)
    modules = sorted({name.split(".")[-2] for name in targets})
    config = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "r": rank,
        "lora_alpha": 2 * rank,
        "target_modules": modules,
        "use_dora": is_dora,
    }
    (folder / "adapter_config.json").write_text(json.dumps(config))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("model", choices=MODELS)
    parser.add_argument("parts", nargs="+", help="nf4, bf16, lora-RANK or dora-RANK")
    arguments = parser.parse_args()
    config = MODELS[arguments.model]
    shapes, linear = layout(config)
    for part in arguments.parts:
        if part in ("nf4", "bf16"):
            write_base(arguments.folder / part, config, shapes, linear if part == "nf4" else [])
        else:
            kind, rank = part.split("-")
            write_adapter(arguments.folder / part, shapes, linear, int(rank), kind == "dora")
