"""Released weights in llama.cpp against transformers, and the figures of docs/families.md (`pytest -s`)."""

import json

import pytest
import torch
import transformers
from huggingface_hub import snapshot_download
from transformers.core_model_loading import revert_weight_conversion
from transformers.models.auto import modeling_auto

import qconvert
from qconvert.core import views
from qconvert.models.description import tensor_problems
from tests.acceptance.test_sources import empty_model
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


def test_no_architecture_in_transformers_is_said_to_lack_a_matrix():
    classes = (
        modeling_auto.MODEL_MAPPING_NAMES
        | modeling_auto.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING_NAMES
        | modeling_auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES
        | modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
        | modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES
    )
    found = {}
    for model_type, class_name in classes.items():
        try:
            model = empty_model(model_type, class_name)
        except Exception:  # some default configs make no model
            continue
        state = {name: t for name, t in model.state_dict().items() if name not in model.all_tied_weights_keys}
        tensors = {name: views.zeros(t.shape) for name, t in revert_weight_conversion(model, state).items()}
        config = json.loads(model.config.to_json_string()) | {"architectures": [class_name]}
        found[model_type] = [p.message for p in tensor_problems(config, tensors)[0] if p.check == "missing-tensor"]
    print(f"{len(found)} architectures")
    assert len(found) > 500
    assert {model_type: messages for model_type, messages in found.items() if messages} == {}
