"""Released weights in llama.cpp against transformers, and the figures of docs/families.md (`pytest -s`)."""

import pytest
import torch
import transformers
from huggingface_hub import snapshot_download

import qconvert
from tests.support import tiny
from tests.support.references import llama_logits, relative_error
from tests.support.tiny_builder import logits

# 24 of GPT-2's tokens. With 25, `llama-results` of b9222 allocates 16 bytes too few for its own output.
PROMPT = tiny.PROMPT.removesuffix(".")


@pytest.mark.parametrize("repository", ["HuggingFaceTB/SmolLM2-135M-Instruct", "openai-community/gpt2"])
def test_released_model_agrees_with_transformers(repository, tmp_path):
    folder = snapshot_download(repository, allow_patterns=["model.safetensors", "*config.json", "tokenizer.json"])
    qconvert.gguf(folder, outtype="f32", output=tmp_path / "model.gguf")
    ids, got = llama_logits(tmp_path / "model.gguf", PROMPT)
    (tmp_path / "model.gguf").unlink()
    assert ids == transformers.AutoTokenizer.from_pretrained(folder)(PROMPT).input_ids
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    print(f"\n{repository}: {(error := relative_error(got, logits(model, ids))):.0e}")
    assert error < 2e-3


@pytest.mark.parametrize("kind", tiny.KINDS)
def test_a_merged_folder_converts_as_well_as_its_inputs(kind, tmp_path):
    model = tiny.model(kind)
    qconvert.merge(model.adapter, dtype="f32", output=tmp_path / "merged")
    errors = []
    for source in (model.adapter, tmp_path / "merged"):
        qconvert.gguf(source, outtype="f32", output=tmp_path / "model.gguf", force=True)
        ids, got = llama_logits(tmp_path / "model.gguf", tiny.PROMPT)
        assert ids == model.ids
        errors.append(relative_error(got, model.logits))
    print(f"\n{kind}: {errors[0]:.0e}")
    assert max(errors) < 2e-3
