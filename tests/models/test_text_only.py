"""`gguf --text-only` takes the multimodal models that `merge --text-only` takes."""

import shutil
from functools import partial

import pytest
import torch
import transformers

import qconvert
from tests.adapters.lab import adapt, logits
from tests.support import tiny
from tests.support.references import llama_logits, relative_error

TOWER = {"depth": 1, "hidden_size": 32, "intermediate_size": 64, "num_heads": 2, "out_hidden_size": 256}


def qwen_vl(text):
    text["rope_parameters"] |= {"mrope_section": [8, 12, 12]}
    config = transformers.Qwen2_5_VLConfig(text_config=text | {"model_type": "qwen2_5_vl_text"}, vision_config=TOWER)
    return transformers.Qwen2_5_VLForConditionalGeneration(config)


def llava(kind, text):
    vision = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
    return kind(kind.config_class(vision_config=vision, text_config=text))


@pytest.mark.parametrize(
    ("kind", "wrap"),
    [
        ("qwen2", qwen_vl),
        ("granite", partial(llava, transformers.LlavaForConditionalGeneration)),
        ("granite", partial(llava, transformers.LlavaNextForConditionalGeneration)),
    ],
)
def test_the_language_model_of_a_wrapper_without_a_family(kind, wrap, tmp_path):
    base = shutil.copytree(tiny.model(kind).float, tmp_path / "base")
    torch.manual_seed(0)
    model = wrap(transformers.AutoConfig.from_pretrained(base).to_diff_dict() | {"dtype": "float32"})
    model.save_pretrained(base)
    trained = adapt(model.eval(), tmp_path / "adapter", target_modules=r".*language_model.*(q_proj|down_proj)")
    inputs = {"base": base, "adapters": [tmp_path / "adapter"]}
    with pytest.raises(qconvert.Refusal, match="add `--text-only`"):
        qconvert.gguf(**inputs, dry_run=True)
    qconvert.gguf(**inputs, outtype="f32", text_only=True, output=tmp_path / "text.gguf")
    ids, got = llama_logits(tmp_path / "text.gguf", tiny.PROMPT)
    assert relative_error(got, logits(trained, {"input_ids": torch.tensor([ids])})[0]) < 2e-3
    assert qconvert.verify(tmp_path / "text.gguf", **inputs).ok
    assert qconvert.merge(**inputs, text_only=True, dry_run=True).tensors
