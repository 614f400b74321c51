"""A Llama of 400M random weights in one packing: packed_models.py FOLDER PACKING writes its base and adapter."""

import json
import shutil
import sys
from functools import cache
from pathlib import Path

import numpy as np
from ml_dtypes import bfloat16, float8_e4m3fn
from safetensors.numpy import save_file

from qconvert.formats.json_file import read_json
from tests.support.folders import write_base, write_json
from tests.support.references import GOLDEN

HIDDEN, INNER, LAYERS = 2048, 8192, 6
SHAPES = {f"self_attn.{name}_proj": (HIDDEN, HIDDEN) for name in "qkvo"}
SHAPES |= {"mlp.up_proj": (INNER, HIDDEN), "mlp.gate_proj": (INNER, HIDDEN), "mlp.down_proj": (HIDDEN, INNER)}
MODULES = {f"model.layers.{layer}.{name}": shape for layer in range(LAYERS) for name, shape in SHAPES.items()}
rng = np.random.default_rng(0)


def words(*shape):
    return rng.integers(0, 2**31, shape, np.int32)


def scales(dtype, *shape):
    return (rng.random(shape, np.float32) * 0.01 + 0.001).astype(dtype)


@cache
def packed(packing, rows, width):
    groups, order = width // 128, (rng.permutation(width) // 128).astype(np.int32)
    transposed = {"qzeros": words(groups, rows // 8), "scales": scales("f2", groups, rows)}
    state = json.dumps({"quant_type": "nf4", "blocksize": 64, "dtype": "bfloat16", "shape": [rows, width]})
    match packing:
        case "nf4":
            return {
                "weight": words(rows * width // 8, 1).view("u1").reshape(-1, 1),
                "weight.absmax": scales("f4", rows * width // 64),
                "weight.quant_map": np.linspace(-1, 1, 16, dtype="f4"),
                "weight.quant_state.bitsandbytes__nf4": np.frombuffer(state.encode(), "u1"),
            }
        case "fp8":
            codes = (words(rows, width // 4) & 0x37B737B7).view(float8_e4m3fn)
            return {"weight": codes, "weight_scale_inv": scales("f4", rows // 128, groups)}
        case "compressed-tensors":
            codes = {"weight_packed": words(rows, width // 8), "weight_shape": np.array([rows, width])}
            return codes | {"weight_scale": scales(bfloat16, rows, groups), "weight_g_idx": order}
        case "gptq":
            return transposed | {"qweight": words(width // 8, rows), "g_idx": order}
        case "awq":
            return transposed | {"qweight": words(width, rows // 8)}
        case "mlx":
            table = scales("f2", rows, width // 64)
            return {"weight": words(rows, width // 8).view("u4"), "scales": table, "biases": -8 * table}


def write_model(folder, packing):
    """MXFP4 holds only experts, so its layers are stacks of the same size beside one float matrix to adapt."""
    int4 = {"weights": {"type": "int", "num_bits": 4, "group_size": 128}}
    config = read_json(GOLDEN / "packings" / "ct-int4" / "config.json")
    config |= {"hidden_size": HIDDEN, "intermediate_size": INNER, "num_hidden_layers": LAYERS, "head_dim": 128}
    config |= {"num_attention_heads": 16, "num_key_value_heads": 16}
    config["quantization_config"] = {"quant_method": packing.replace("nf4", ""), "config_groups": {"all": int4}}
    if packing == "mlx":
        config["quantization"] = {"bits": 4, "group_size": 64}
    tensors = {
        "model.embed_tokens.weight": scales(bfloat16, 512, HIDDEN),
        "model.norm.weight": scales(bfloat16, HIDDEN),
    }
    for layer in (f"model.layers.{number}" for number in range(LAYERS)):
        tensors |= {
            f"{layer}.{norm}_layernorm.weight": scales(bfloat16, HIDDEN) for norm in ("input", "post_attention")
        }
    for module, shape in MODULES.items():
        if packing != "mxfp4":
            tensors |= {f"{module}.{part}": values for part, values in packed(packing, *shape).items()}
        elif "self_attn" in module:
            tensors[module + ".weight"] = scales(bfloat16, *shape)
        else:
            name, stack = module.replace("mlp", "mlp.experts"), (4, HIDDEN, HIDDEN // 32)
            tensors[name + "_blocks"] = words(*stack, 4).view("u1")
            tensors[name + "_scales"] = rng.integers(118, 125, stack, np.uint8)
    packed.cache_clear()
    write_base(folder, tensors, **config | ({"model_type": "gpt_oss"} if packing == "mxfp4" else {}))
    shutil.copytree(GOLDEN / "packings" / "tokenizer", folder, dirs_exist_ok=True)


def write_adapter(folder, modules):
    write_json(folder / "adapter_config.json", {"peft_type": "LORA", "r": 16, "lora_alpha": 16})
    factors = {}
    for module in modules:
        rows, width = MODULES[module]
        factors[f"base_model.model.{module}.lora_A.weight"] = rng.standard_normal((16, width), np.float32) * 0.01
        factors[f"base_model.model.{module}.lora_B.weight"] = rng.standard_normal((rows, 16), np.float32) * 0.01
    save_file(factors, folder / "adapter_model.safetensors")


if __name__ == "__main__":
    folder, packing = Path(sys.argv[1]), sys.argv[2]
    write_model(folder / "base", packing)
    write_adapter(folder / "adapter", [name for name in MODULES if packing != "mxfp4" or "self_attn" in name])
