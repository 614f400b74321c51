"""Builds one tiny model with transformers, bitsandbytes and PEFT. Tests get theirs from `tiny.model`."""

import copy
import json
import re

import bitsandbytes as bnb
import numpy as np
import peft
import torch
import transformers
from safetensors.torch import load_file, save_file
from transformers.pytorch_utils import Conv1D

from tests.support import tiny_tokenizers

_TOWER = re.compile(r"vision|visual|audio|projector")


def build(kind, text_changes, prompt, folder):
    with torch.random.fork_rng(), torch.no_grad():
        torch.manual_seed(0)
        model_class = getattr(transformers, kind.model_class)
        tokenizer = _save_float(kind, text_changes, folder / "float")
        ids = tokenizer.encode(prompt).ids
        model = model_class.from_pretrained(folder / "float", dtype=torch.float32, attn_implementation="eager")
        reference = {"ids": ids, "float_logits": logits(model, ids)}
        _save_nf4(kind, model, folder)
        reference["base_logits"] = logits(model, ids)
        if hasattr(model.config, "vision_config"):
            _adapt(copy.deepcopy(model), kind.rank, folder, "tower-adapter")
        reference["logits"] = logits(_adapt(model, kind.rank, folder, "adapter"), ids)
    np.savez(folder / "reference.npz", **reference)


def logits(model, ids):
    with torch.no_grad():
        return model.eval()(input_ids=torch.tensor([ids]), use_cache=False).logits[0].float().numpy()


def _save_side_files(kind, folder):
    folder.mkdir(parents=True, exist_ok=True)
    tokenizer, ids = tiny_tokenizers.write(kind.tokenizer, folder)
    (folder / "generation_config.json").write_text(json.dumps(ids))
    if "vision_config" in kind.config:
        images = {"image_mean": [0.5, 0.4, 0.3], "image_std": [0.5, 0.25, 0.2], "image_seq_length": 16}
        (folder / "preprocessor_config.json").write_text(json.dumps(images))
    return tokenizer, ids


def _save_float(kind, text_changes, folder):
    tokenizer, ids = _save_side_files(kind, folder)
    config = copy.deepcopy(kind.config)
    config |= {key: tokenizer.token_to_id(value) for key, value in config.items() if key.endswith(("_id", "_index"))}
    size = tokenizer.get_vocab_size()
    text = config.get("text_config", config)
    text |= {"vocab_size": (size // 64 + 1) * 64 if kind.padded else size, "bos_token_id": None, "pad_token_id": None}
    text |= ids | {"eos_token_id": ids["eos_token_id"][0]} | copy.deepcopy(text_changes)
    if "hidden_size_per_layer_input" in text:
        text["vocab_size_per_layer_input"] = text["vocab_size"]
    model_class = getattr(transformers, kind.model_class)
    model = model_class(model_class.config_class(**config))
    _randomise(model)
    model.generation_config = transformers.GenerationConfig(**ids)
    model.to(torch.bfloat16).save_pretrained(folder)
    _lay_out_as_released(model.config.model_type, folder)
    return tokenizer


def _randomise(model):
    """Move norms, scales and biases off their neutral values, so that a wrong mapping shows."""
    for name, weight in model.state_dict().items():
        if name.endswith(("A_log", "dt_bias")):
            weight.uniform_(-3, 0)  # slow decay: the recurrent state has to matter
        elif name.endswith(("put_min", "put_max")):
            weight.uniform_(5, 9).mul_(-1 if name.endswith("min") else 1)
        elif weight.ndim > 1:
            weight.normal_(0, weight.shape[-1] ** -0.5)
        else:
            weight.add_(torch.empty_like(weight).uniform_(-0.3, 0.3))
        if model.config.model_type.startswith("gemma4") and name.endswith("q_norm.weight"):
            weight.mul_(weight.numel() ** -0.5)  # Gemma 4 has no 1/sqrt(head size) in its attention


def _lay_out_as_released(model_type, folder):
    """Restore what transformers 5 leaves out: Gemma 3's `vision_model` level, and Qwen3.5's draft layer."""
    weights = {name: weight.clone() for name, weight in load_file(folder / "model.safetensors").items()}
    if model_type == "gemma3":
        weights = {re.sub(r"^vision_tower\.(?!vision_model)", r"\g<0>vision_model.", k): w for k, w in weights.items()}
    if model_type == "qwen3_5" and folder.name == "float":
        last = "model.language_model.layers.3."
        weights |= {k.replace(last, "mtp.layers.0."): w.clone() for k, w in weights.items() if k.startswith(last)}
        weights["mtp.fc.weight"] = (torch.randn(256, 512) / 16).bfloat16()
        for name in ("norm", "pre_fc_norm_embedding", "pre_fc_norm_hidden"):
            weights[f"mtp.{name}.weight"] = (torch.randn(256) / 8).bfloat16()
    save_file(weights, folder / "model.safetensors", {"format": "pt"})


def _save_nf4(kind, model, folder):
    """Save the 4-bit model, and give `model` its dequantized weights."""
    packing = transformers.BitsAndBytesConfig(
        load_in_4bit=True,
        bnb_4bit_quant_type="nf4",
        bnb_4bit_use_double_quant=True,
        bnb_4bit_compute_dtype=torch.bfloat16,
    )
    packed = type(model).from_pretrained(
        folder / "float", dtype=torch.bfloat16, quantization_config=packing, device_map="cpu"
    )
    packed.save_pretrained(folder / "nf4")
    _lay_out_as_released(model.config.model_type, folder / "nf4")
    _save_side_files(kind, folder / "nf4")
    for name, module in packed.named_modules():
        if isinstance(module, bnb.nn.Linear4bit):
            values = bnb.functional.dequantize_4bit(module.weight.data, module.weight.quant_state)
            target = model.get_submodule(name)
            target.weight.copy_(values.T if isinstance(target, Conv1D) else values)


def _adapt(model, rank, folder, name):
    """Add and save a LoRA that changes each weight by about a tenth."""
    in_tower = name == "tower-adapter"
    linear = [path for path, module in model.named_modules() if isinstance(module, torch.nn.Linear | Conv1D)]
    modules = [path for path in linear if path != "lm_head" and bool(_TOWER.search(path)) == in_tower]
    experts = [path for path, _ in model.named_parameters() if path.endswith(("experts.gate_up_proj", "s.down_proj"))]
    config = peft.LoraConfig(
        r=rank,
        lora_alpha=2 * rank,
        target_modules="|".join(sorted({re.sub(r"\\\.\d+", r"\\.\\d+", re.escape(path)) for path in modules})),
        target_parameters=["experts.gate_up_proj", "experts.down_proj"] if experts and not in_tower else None,
        fan_in_fan_out=model.config.model_type == "gpt2",
        task_type="CAUSAL_LM",
    )
    adapted = peft.get_peft_model(model, config)
    for path, weight in adapted.named_parameters():
        if "lora_B" in path:
            weight.normal_(0, 0.1 * rank**-0.5)
    adapted.peft_config["default"].base_model_name_or_path = str(folder / "nf4")
    adapted.save_pretrained(folder / name, save_embedding_layers=False)
    (folder / name / "README.md").unlink()
    return adapted
