"""Adapters that do more than add to linear layers reach llama.cpp whole."""

import shutil

import pytest
import torch
from transformers import AutoTokenizer

from qconvert.commands.gguf import gguf
from qconvert.commands.ollama import ollama
from tests.adapters.lab import adapt, load, logits
from tests.support import tiny
from tests.support.references import llama_logits, relative_error

CASES = {
    "qwen3": {"target_modules": ["embed_tokens", "q_proj", "down_proj"], "use_dora": True},
    "llama": {"target_modules": ["q_proj", "k_proj"], "use_dora": True, "trainable_token_indices": list(range(300))},
    "gemma3": {"target_modules": r".*language_model.*v_proj", "modules_to_save": ["lm_head", "input_layernorm"]},
    "qwen2": {
        "target_modules": ["q_proj", "v_proj"],
        "lora_bias": True,
        "modules_to_save": ["embed_tokens", "lm_head"],
    },
}


@pytest.mark.parametrize("kind", CASES)
def test_logits_in_llama_cpp(kind, tmp_path):
    base, adapter = shutil.copytree(tiny.model(kind).float, tmp_path / "base"), tmp_path / "adapter"
    model = load(base)
    if kind == "qwen2":
        model.resize_token_embeddings(model.config.vocab_size + 32, mean_resizing=False)
        AutoTokenizer.from_pretrained(base).save_pretrained(adapter)  # which shows the new rows to be padding
    trained = adapt(model, adapter, **CASES[kind])
    gguf(base=base, adapters=[adapter], outtype="f32", output=tmp_path / "model.gguf", threads=1)
    ids, got = llama_logits(tmp_path / "model.gguf", tiny.PROMPT)
    assert relative_error(got, logits(trained, {"input_ids": torch.tensor([ids])})[0]) < 2e-3
    bundle = ollama(base=base, adapters=[adapter], outtype="q8_0", output=tmp_path / "bundle", threads=1)
    assert bundle.update_kept == pytest.approx(1, abs=0.02)
