"""Writes small bases, adapters and PEFT's unmerged logits with whichever transformers and PEFT are installed.

    python make_goldens.py [BASE ...]

Each run fills one folder, named after the two versions. The committed folders came from:

    transformers==4.51.3 peft==0.15.2    python make_goldens.py llama gemma3 mixtral gpt2
    transformers==5.27.1 peft==0.18.1    python make_goldens.py mixtral
    transformers==5.27.1 peft==0.19.0    python make_goldens.py mixtral
    transformers==5.27.1 peft==0.22.0    python make_goldens.py llama gemma3 mixtral
"""

import os
import sys
from pathlib import Path

import peft
import torch
import transformers as tf
from safetensors.torch import save_file

TEXT = {
    "vocab_size": 64, "hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2, "num_attention_heads": 2,
    "num_key_value_heads": 1, "head_dim": 8, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2,
}  # fmt: skip
VISION = {
    "hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 1, "num_attention_heads": 2, "image_size": 8,
    "patch_size": 2, "vision_use_head": False,
}  # fmt: skip
IMAGE = {"mm_tokens_per_image": 4, "boi_token_index": 61, "eoi_token_index": 62, "image_token_index": 63}
GPT2 = {"vocab_size": 64, "n_embd": 16, "n_layer": 1, "n_head": 2, "n_positions": 16}
BASES = {
    "llama": lambda: tf.LlamaForCausalLM(tf.LlamaConfig(**TEXT, tie_word_embeddings=True)),
    "gemma3": lambda: tf.Gemma3ForConditionalGeneration(
        tf.Gemma3Config(text_config=TEXT, vision_config=VISION, **IMAGE)
    ),
    "mixtral": lambda: tf.MixtralForCausalLM(
        tf.MixtralConfig(**TEXT | {"intermediate_size": 16, "num_hidden_layers": 1}, num_local_experts=3)
    ),
    "gpt2": lambda: tf.GPT2LMHeadModel(tf.GPT2Config(**GPT2, bos_token_id=1, eos_token_id=2)),
}
FUSED_EXPERTS = not tf.__version__.startswith("4.")
ADAPTERS = {
    "llama": {
        "patterns": {"use_rslora": True, "rank_pattern": {"v_proj": 4}, "alpha_pattern": {r"1\..*q_proj": 9}},
        "dora": {"target_modules": ["v_proj", "down_proj", "embed_tokens"], "use_dora": True},
        "grown": {"modules_to_save": ["embed_tokens", "lm_head"]},
        "tokens": {"trainable_token_indices": [41, 5]},
    },
    "gemma3": {
        "towers": {"target_modules": ["v_proj", "down_proj", "fc1", "patch_embedding"]},
        "embedding": {"target_modules": ["embed_tokens", "v_proj"]},
    },
    "mixtral": {
        "experts": {"target_modules": ["v_proj"], "target_parameters": ["experts.gate_up_proj", "experts.down_proj"]}
        if FUSED_EXPERTS
        else {"target_modules": ["v_proj", "gate", "w1", "w2", "w3"]},
        **({"square": {"target_modules": [], "target_parameters": ["experts.down_proj"]}} if FUSED_EXPERTS else {}),
    },
    "gpt2": {"head": {"target_modules": ["c_proj", "lm_head"], "bias": "all"}},
}


def inputs_for(name):
    if name != "gemma3":
        return {"input_ids": torch.tensor([[5, 17, 3, 60, 41, 9, 23]])}
    ids = torch.tensor([[5, 61, 63, 63, 63, 63, 62, 17, 41]])
    return {"input_ids": ids, "token_type_ids": (ids == 63).long(), "pixel_values": torch.randn(1, 3, 8, 8)}


@torch.no_grad()
def write(name):
    torch.manual_seed(0)
    base = BASES[name]()
    for weight in base.parameters():
        weight.add_(torch.randn_like(weight) * 0.2)
    base.save_pretrained(name)
    for kind, options in ADAPTERS[name].items():
        model = type(base).from_pretrained(name, attn_implementation="eager")
        if kind == "grown":
            model.resize_token_embeddings(67, mean_resizing=False)
        model = peft.get_peft_model(model, peft.LoraConfig(r=2, lora_alpha=3, **options)).eval()
        for weight in model.parameters():
            if weight.requires_grad:
                weight.add_(torch.randn_like(weight) * 0.2)
        folder, inputs = Path(f"{name}-{kind}"), inputs_for(name)
        model.save_pretrained(folder)
        (folder / "README.md").unlink()
        save_file(inputs | {"logits": model(**inputs).logits.contiguous()}, folder / "expected.safetensors")


if __name__ == "__main__":
    stack = Path(__file__).resolve().parent / f"transformers-{tf.__version__}-peft-{peft.__version__}"
    stack.mkdir(exist_ok=True)
    os.chdir(stack)  # so that the adapters name their bases by relative paths
    for base_name in sys.argv[1:] or BASES:
        write(base_name)
