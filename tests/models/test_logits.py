"""Real llama.cpp, on our files, against PEFT's unmerged forward pass on the dequantized base."""

import json
import shutil

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import qconvert
from tests.support import tiny
from tests.support.references import GOLDEN, llama_logits, relative_error

LIMIT = 2e-3
ORIGINAL = {"original_max_position_embeddings": 32}  # shorter than the prompt
YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 128.0} | ORIGINAL
LINEAR = {"rope_type": "linear", "rope_theta": 2e4, "factor": 4.0}
LONGROPE = {"rope_type": "longrope", "rope_theta": 1e4, "short_factor": [1.0] * 32, "long_factor": [3.0] * 32}
SLIDING, FULL = "sliding_attention", "full_attention"


def rope_of(kind, **changes):
    config = tiny.KINDS[kind].config
    return {"rope_parameters": config.get("text_config", config)["rope_parameters"] | changes}


VARIANTS = {
    "llama-linear": ("llama", {"rope_parameters": LINEAR}),
    "llama-dynamic": ("llama", {"rope_parameters": LINEAR | {"rope_type": "dynamic"}}),
    "llama-yarn": ("llama", {"rope_parameters": YARN | {"attention_factor": 0.8}}),
    "llama-longrope": ("llama", {"rope_parameters": LONGROPE | ORIGINAL}),
    "llama-biases": ("llama", {"attention_bias": True, "mlp_bias": True, "num_key_value_heads": 4}),
    "mistral3-small": ("mistral3", {"model_type": "mistral", "rope_parameters": {"rope_theta": 1e9}}),
    "mistral3-mscale": ("mistral3", rope_of("mistral3", mscale=0.5, mscale_all_dim=1.5, beta_fast=2.0)),
    "qwen2-yarn": ("qwen2", {"rope_parameters": YARN}),
    "qwen3-yarn-mscale": ("qwen3", {"rope_parameters": YARN | {"mscale": 0.7, "mscale_all_dim": 1.0}}),
    "qwen35-yarn": ("qwen35", rope_of("qwen35", **YARN)),
    "qwen35-equal-heads": ("qwen35", {"linear_num_value_heads": 2, "full_attention_interval": 2}),
    "phi3-long": ("phi3", ORIGINAL),
    "phi3-plain": ("phi3", {"rope_parameters": {"rope_type": "default", "rope_theta": 2.5e5}}),
    "gemma2-scale": ("gemma2", {"query_pre_attn_scalar": 56, "rope_parameters": LINEAR}),
    "gemma3-scale": ("gemma3-text", {"query_pre_attn_scalar": 40, "final_logit_softcapping": 2.0}),
    "gemma3-unused-caps": ("gemma3", {"final_logit_softcapping": 2.0, "attn_logit_softcapping": 1.0}),
    "gemma3-pattern": ("gemma3-text", {"layer_types": [SLIDING, FULL] * 3}),
    "gemma3-no-window": ("gemma3-text", {"num_hidden_layers": 2, "layer_types": [FULL] * 2}),
    "gemma3-untied": ("gemma3-text", {"tie_word_embeddings": False}),
    "gemma4-uncapped": ("gemma4", {"final_logit_softcapping": None}),
    "gemma4-scaled": ("gemma4", {"rope_parameters": {
        FULL: {"rope_type": "proportional", "rope_theta": 1e3, "partial_rotary_factor": 0.5, "factor": 4.0},
        SLIDING: {"rope_type": "default", "rope_theta": 500.0},
    }}),
    "gpt2-inner": ("gpt2", {"n_inner": 256}),
}  # fmt: skip


def logits_of(base, adapter, output, outtype="f32"):
    qconvert.gguf(base=base, adapters=[adapter], outtype=outtype, output=output, threads=1)
    return llama_logits(output, tiny.PROMPT)


def assert_agrees(model, output):
    ids, logits = logits_of(model.nf4, model.adapter, output)
    assert ids == model.ids
    assert relative_error(model.base_logits, model.logits) > 50 * LIMIT  # a lost adapter would show
    assert relative_error(logits, model.logits) < LIMIT


@pytest.mark.parametrize("kind", tiny.KINDS)
def test_f32_agrees_with_peft(kind, tmp_path):
    assert_agrees(tiny.model(kind), tmp_path / "model.gguf")


@pytest.mark.parametrize("variant", VARIANTS)
def test_other_settings_agree_with_peft(variant, tmp_path):
    kind, changes = VARIANTS[variant]
    assert_agrees(tiny.model(kind, **changes), tmp_path / "model.gguf")


@pytest.mark.parametrize("kind", tiny.KINDS)
def test_q4_k_m_runs(kind, tmp_path):
    model = tiny.model(kind)
    _, logits = logits_of(model.nf4, model.adapter, tmp_path / "model.gguf", "q4_k_m")
    assert np.corrcoef(logits.ravel(), model.logits.ravel())[0, 1] > 0.6  # random weights magnify rounding


def test_golden_model_agrees_with_its_reference(tmp_path):
    folder = GOLDEN / "tiny"
    ids, logits = logits_of(folder / "base", folder / "adapter", tmp_path / "model.gguf")
    with np.load(folder / "reference.npz") as reference:
        assert ids == reference["ids"].tolist()
        assert relative_error(logits, reference["logits"]) < LIMIT


def test_gemma3_adapter_from_before_transformers_4_52(tmp_path):
    model = tiny.model("gemma3")
    adapter = shutil.copytree(model.adapter, tmp_path / "adapter")
    weights = load_file(adapter / "adapter_model.safetensors")
    renamed = {
        name.replace("model.model.language_model.", "model.language_model.model."): weights[name] for name in weights
    }
    assert renamed.keys().isdisjoint(weights)
    save_file(renamed, adapter / "adapter_model.safetensors")
    settings = json.loads((adapter / "adapter_config.json").read_text())
    settings["target_modules"] = sorted({name.split(".")[-3] for name in weights})
    (adapter / "adapter_config.json").write_text(json.dumps(settings))
    ids, logits = logits_of(model.nf4, adapter, tmp_path / "model.gguf")
    assert ids == model.ids
    assert relative_error(logits, model.logits) < LIMIT
