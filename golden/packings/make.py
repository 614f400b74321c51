"""Quantize one tiny Llama with each packing's own library, and record what that library decodes it to.

Usage, from the repository's root:  python -m golden.packings.make [CASE ...]
Besides the `dev` extra it needs compressed-tensors, auto-round, gptqmodel and mlx-lm; each case's `expected.json`
names the versions. `ct-act-order` needs compressed-tensors 0.12, since later releases dropped `weight_g_idx`.

`expected.json` holds a SHA-256 of each decoded tensor as float32, and the last token's logits from PEFT's unmerged
forward pass over the decoded model. The tokenizer is kept once, in `tokenizer/`.
"""

import hashlib
import json
import shutil
import sys
import tempfile
from functools import partial
from importlib.metadata import version
from pathlib import Path

import numpy as np
import peft
import torch
import transformers
from safetensors.torch import load_file, save_file

from tests.support import tiny, tiny_tokenizers

HERE = Path(__file__).parent
SIZES = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 1, "head_dim": 32}
SIZES |= {"num_attention_heads": 2, "num_key_value_heads": 1, "tie_word_embeddings": True}


def load(folder, **options):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, **options)


def linear_layers(model):
    return {name: module for name, module in model.named_modules() if name.endswith("_proj")}


def write_float(folder, config_class=transformers.LlamaConfig, **settings):
    folder.mkdir()
    tokenizer, ids = tiny_tokenizers.write("llama3", folder)
    shutil.copytree(folder, HERE / "tokenizer", dirs_exist_ok=True)
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(
        config_class(vocab_size=tokenizer.get_vocab_size(), **SIZES, **ids, **settings)
    )
    for name, values in model.named_parameters():
        values.data = torch.randn_like(values) * 0.1 + ("norm" in name)
        if name.endswith("_proj.weight"):  # rows of unlike sizes, and one whose zero point is the lowest code
            values.data *= torch.rand(len(values), 1) + 0.5
            values.data[3] = values.data[3].abs()
    model.bfloat16().save_pretrained(folder)
    return folder


def write_adapter(source):
    model = load(source, dtype=torch.float32)
    torch.manual_seed(1)
    model = peft.get_peft_model(
        model,
        peft.LoraConfig(r=2, lora_alpha=1, target_modules=["q_proj", "v_proj", "o_proj"], init_lora_weights=False),
    )
    model.peft_config["default"].base_model_name_or_path = None
    model.base_model.model.__dict__["name_or_path"] = None
    model.save_pretrained(HERE / "adapter")
    (HERE / "adapter" / "README.md").unlink()


def fp8(source, out, **options):
    """transformers quantizes only when it finds a GPU, so its conversion step is called here as loading calls it."""
    from transformers.integrations.finegrained_fp8 import Fp8Quantize
    from transformers.quantizers.quantizer_finegrained_fp8 import FineGrainedFP8HfQuantizer

    settings = transformers.FineGrainedFP8Config(**options)
    tensors = load_file(source / "model.safetensors")
    linear = {name: values for name, values in tensors.items() if name.endswith("_proj.weight")}
    save_as(source, out, tensors | Fp8Quantize(FineGrainedFP8HfQuantizer(settings)).convert(linear), settings.to_dict())
    return load(out).state_dict()


def save_as(source, out, tensors, settings):
    config = json.loads((source / "config.json").read_text()) | {"quantization_config": settings}
    out.mkdir()
    (out / "config.json").write_text(json.dumps(config, indent=2))
    save_file(tensors, out / "model.safetensors", {"format": "pt"})


def compressed_tensors(source, out, activations=None, **weights):
    from compressed_tensors import ModelCompressor
    from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config
    from compressed_tensors.quantization.utils import calculate_qparams

    model = load(source)
    group = {"targets": ["Linear"], "weights": weights, "input_activations": activations}
    apply_quantization_config(model, QuantizationConfig(config_groups={"group_0": group}, ignore=["lm_head"]))
    for layer in linear_layers(model).values():  # what llm-compressor's min-max observer does
        arguments, values = layer.quantization_scheme.weights, layer.weight.data
        if hasattr(layer, "weight_g_idx"):
            layer.weight_g_idx.data = (torch.randperm(values.shape[1]) // arguments.group_size).int()
            values = values[:, layer.weight_g_idx.argsort()]
        grid = layer.weight_scale.shape if layer.weight_scale.ndim == 2 else (1, 1)
        height, width = arguments.block_structure or (len(values) // grid[0], values.shape[1] // grid[1])
        blocks = [block for band in values.split(height) for block in band.split(width, 1)]
        low, high = (
            torch.stack([end(block) for block in blocks]).view_as(layer.weight_scale) for end in (torch.min, torch.max)
        )
        scale, zero = calculate_qparams(low, high, arguments)
        layer.weight_scale.data, layer.weight_zero_point.data = scale.to(values.dtype), zero
        if hasattr(layer, "input_scale"):
            layer.input_scale.data.fill_(0.02)
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(out)
    compressor.update_config(out)
    compressor.decompress_model(model)
    return {name + ".weight": layer.weight.data for name, layer in linear_layers(model).items()}


def gptqmodel(source, out, **options):
    from gptqmodel import BACKEND, GPTQModel, QuantizeConfig

    settings = QuantizeConfig(group_size=32, sym=False, device="cpu", offload_to_disk=False, **options)
    model = GPTQModel.load(str(source), settings)
    model.quantize(tiny_tokenizers.TEXT.splitlines(), backend=BACKEND.TORCH)
    model.save(str(out))
    loaded = GPTQModel.load(str(out), backend=BACKEND.TORCH, device="cpu", dtype=torch.float16).model
    return {name + ".weight": layer.dequantize_weight().T for name, layer in linear_layers(loaded).items()}


def auto_round(source, out, packing, **options):
    from auto_round import AutoRound
    from auto_round.export.export_to_awq.utils import dequantize_gemm

    rounder = AutoRound(
        str(source), scheme="W4A16", group_size=32, iters=0, disable_opt_rtn=True, device_map="cpu", **options
    )
    model, _ = rounder.quantize_and_save(str(out.with_name("rounded")), format=packing)
    shutil.copytree(next(out.with_name("rounded").rglob("config.json")).parent, out)
    if packing == "auto_awq":
        stored = load_file(out / "model.safetensors")
        parts = {
            name: [stored[f"{name}.{part}"] for part in ("qweight", "qzeros", "scales")]
            for name in linear_layers(model)
        }
        return {name + ".weight": dequantize_gemm(*tensors, 4, 32).T for name, tensors in parts.items()}
    from gptqmodel import BACKEND, GPTQModel

    loaded = GPTQModel.load(str(out), backend=BACKEND.TORCH, device="cpu", dtype=torch.float16).model
    return {name + ".weight": layer.dequantize_weight().T for name, layer in linear_layers(loaded).items()}


def mlx(source, out, bits, dtype=None):
    """`bits` is for every layer, or by the end of a layer's name."""
    import mlx.core as mx
    import mlx_lm
    from mlx.utils import tree_flatten
    from mlx_lm.utils import dequantize_model

    def choose(path, layer):
        own = bits.get(path.rpartition(".")[2])
        return {"bits": own, "group_size": 32} if own else True

    mlx_lm.convert(str(source), str(out), quantize=True, q_group_size=32, q_bits=4, dtype=dtype, quant_predicate=choose)
    model = dequantize_model(mlx_lm.load(str(out))[0])
    return {
        name: torch.tensor(np.array(values.astype(mx.float32))) for name, values in tree_flatten(model.parameters())
    }


def write_mlx_adapter(base, ids):
    """One that MLX-LM trains on its own 4-bit base, with its float32 logits for the last token."""
    import mlx.core as mx
    import mlx_lm
    from mlx_lm import lora
    from mlx_lm.utils import dequantize_model

    (data := base.with_name("data")).mkdir()
    for split in ("train", "valid"):
        (data / f"{split}.jsonl").write_text(
            "\n".join(json.dumps({"text": line}) for line in tiny_tokenizers.TEXT.splitlines())
        )
    out = HERE / "mlx-adapter"
    sys.argv = [
        "lora",
        "--model",
        str(base),
        "--data",
        str(data),
        "--adapter-path",
        str(out),
        "--train",
        "--iters",
        "8",
    ]
    sys.argv += ["--num-layers", "1", "--learning-rate", "1e-3"]
    lora.main()
    model = mlx_lm.load(str(base))[0]
    model = mlx_lm.tuner.utils.load_adapters(dequantize_model(model), str(out))
    model.set_dtype(mx.float32)
    logits = model(mx.array([ids]))[0, -1].tolist()
    settings = json.loads((out / "adapter_config.json").read_text())
    settings |= {"model": "mlx-int4", "data": "data", "adapter_path": "mlx-adapter"}  # in place of temporary paths
    (out / "adapter_config.json").write_text(json.dumps(settings, indent=2))
    (out / "expected.json").write_text(json.dumps({"ids": ids, "logits": [round(value, 6) for value in logits]}))


def mxfp4(source, out):
    """MLX makes the codes, since transformers' quantizer needs a GPU. transformers must decode them to the same."""
    import mlx.core as mx

    tensors, by_mlx = load_file(source / "model.safetensors"), {}
    for name in [name for name in tensors if name.endswith("_proj")]:
        words, scales = mx.quantize(mx.array(tensors.pop(name).mT.float().contiguous().numpy()), mode="mxfp4")
        tensors[name + "_blocks"] = torch.tensor(np.array(words).view(np.uint8)).unflatten(-1, (-1, 16))
        tensors[name + "_scales"] = torch.tensor(np.array(scales))
        by_mlx[name] = torch.tensor(np.array(mx.dequantize(words, scales, mode="mxfp4").astype(mx.float32))).mT
    save_as(source, out, tensors, {"quant_method": "mxfp4"})
    decoded = load(out, quantization_config=transformers.Mxfp4Config(dequantize=True)).state_dict()
    assert by_mlx and all(torch.equal(decoded[name].float(), values) for name, values in by_mlx.items())
    return decoded


INT4 = {"type": "int", "num_bits": 4, "strategy": "group", "group_size": 32}
INT8, FP8 = {"type": "int", "num_bits": 8}, {"type": "float", "num_bits": 8}
CT, TF = "compressed-tensors", "transformers"
CASES = {
    "fp8-block": (TF, partial(fp8, weight_block_size=(16, 32))),
    "fp8-tensor": (TF, partial(fp8, weight_block_size=None)),
    "fp8-powers": (TF, partial(fp8, weight_block_size=(32, 32), scale_fmt="ue8m0")),
    "ct-int4": (CT, partial(compressed_tensors, **INT4)),
    "ct-int4-asymmetric": (CT, partial(compressed_tensors, **INT4 | {"group_size": 16}, symmetric=False)),
    "ct-act-order": (CT, partial(compressed_tensors, **INT4, actorder="group")),
    "ct-int8-packed": (CT, partial(compressed_tensors, **INT8, strategy="channel", symmetric=False)),
    "ct-int8": (CT, partial(compressed_tensors, activations=INT8, **INT8, strategy="channel", symmetric=False)),
    "ct-fp8-tensor": (CT, partial(compressed_tensors, activations=FP8, **FP8, strategy="tensor")),
    "ct-fp8-channel": (CT, partial(compressed_tensors, activations=FP8, **FP8, strategy="channel")),
    "ct-fp8-ragged": (
        CT,
        partial(compressed_tensors, activations=FP8, **FP8, strategy="block", block_structure=[64, 64]),
    ),
    "gptq-act-order": ("gptqmodel", partial(gptqmodel, bits=4, desc_act=True, act_group_aware=False, format="gptq")),
    "gptq-int8": ("gptqmodel", partial(gptqmodel, bits=8, desc_act=False, format="gptq")),
    "gptq-v2": ("gptqmodel", partial(gptqmodel, bits=4, desc_act=False, format="gptq_v2")),
    "gptq-auto-round": ("auto-round", partial(auto_round, packing="auto_gptq")),
    "awq": ("auto-round", partial(auto_round, packing="auto_awq", sym=False)),
    "mlx-int4": ("mlx-lm", partial(mlx, bits={})),
    "mlx-mixed": (
        "mlx-lm",
        partial(mlx, dtype="float16", bits={"q_proj": 2, "k_proj": 3, "v_proj": 5, "o_proj": 6, "up_proj": 8}),
    ),
    "mxfp4": ("mlx", mxfp4),
}


def make(case, work):
    library, quantize = CASES[case]
    experts = {"num_local_experts": 2, "num_experts_per_tok": 1, "layer_types": ["full_attention"]}
    source = (
        write_float(work / "float", transformers.GptOssConfig, **experts)
        if case == "mxfp4"
        else write_float(work / "float")
    )
    if not (HERE / "adapter").exists():
        write_adapter(source)
    decoded = quantize(source, work / "packed")
    (HERE / case).mkdir(exist_ok=True)
    for name in ("config.json", "model.safetensors"):
        shutil.copyfile(work / "packed" / name, HERE / case / name)

    names = load_file(source / "model.safetensors").keys()
    stored = load_file(work / "packed" / "model.safetensors")
    values = {name: (decoded if name in decoded else stored)[name].detach().float().contiguous() for name in names}
    model = load(source, dtype=torch.float32)
    model.load_state_dict(values | {"lm_head.weight": values["model.embed_tokens.weight"]})
    ids = transformers.AutoTokenizer.from_pretrained(source)(tiny.PROMPT).input_ids
    logits = peft.PeftModel.from_pretrained(model, HERE / "adapter")(torch.tensor([ids])).logits[0, -1]
    expected = {
        "made_with": f"{library} {version(library)}",
        # Adding zero makes the two zeros one.
        "sha256": {name: hashlib.sha256((tensor + 0).numpy().tobytes()).hexdigest() for name, tensor in values.items()},
        "ids": ids,
        "logits": [round(value, 6) for value in logits.tolist()],
    }
    (HERE / case / "expected.json").write_text(json.dumps(expected))
    if case == "mlx-int4":
        write_mlx_adapter(work / "packed", ids)


if __name__ == "__main__":
    for wanted in sys.argv[1:] or CASES:
        with tempfile.TemporaryDirectory() as temporary:
            make(wanted, Path(temporary))
