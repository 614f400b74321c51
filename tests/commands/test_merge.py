"""Merged folders in real transformers, against PEFT's unmerged forward pass."""

import json
import shutil

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import qconvert
from tests.support import tiny
from tests.support.references import relative_error
from tests.support.tiny_builder import logits
from tests.support.vocabularies import edit_json

MULTIMODAL = ["gemma3", "gemma4", "gemma4-ple", "gemma4-moe", "gemma4-unified", "qwen35", "qwen35-moe", "mistral3"]


def load(folder, auto_class=None, **options):
    name = json.loads((folder / "config.json").read_bytes())["architectures"][0]
    loader = auto_class or getattr(transformers, name)
    model, found = loader.from_pretrained(folder, attn_implementation="eager", output_loading_info=True, **options)
    assert type(model).__name__ == name
    assert not any(found.values()), found
    return model


@pytest.mark.parametrize("kind", ["llama", "gemma3", "qwen3-moe", "gpt2"])
def test_a_sharded_merge_is_the_trained_model(kind, tmp_path):
    model, out = tiny.model(kind), tmp_path / "out"
    qconvert.merge(model.adapter, output=out, dtype="f32", max_shard_size="2MB")
    assert len(list(out.glob("*.safetensors"))) > 1
    assert transformers.AutoTokenizer.from_pretrained(out)(tiny.PROMPT).input_ids == model.ids
    assert relative_error(logits(load(out), model.ids), model.logits) < 1e-4


@pytest.mark.parametrize("kind", ["llama", "gemma2", "gemma3", "gemma3-text", "mixtral", "phi4", "qwen2"])
def test_either_spelling_of_rope_gives_the_bases(kind, tmp_path):
    def rope(folder):
        parameters = transformers.AutoConfig.from_pretrained(folder).get_text_config().rope_parameters
        parameters.get("full_attention", parameters).pop("type", None)
        return parameters

    base, out = tiny.model(kind).nf4, tmp_path / "out"
    qconvert.dequantize(base, output=out)
    assert rope(out) == rope(base)
    config = json.loads((out / "config.json").read_bytes())
    del config.get("text_config", config)["rope_parameters"]
    (out / "config.json").write_text(json.dumps(config))
    assert rope(out) == rope(base)


def test_dequantize_gives_the_base_in_its_compute_type(tmp_path, monkeypatch):
    model = tiny.model("llama")
    monkeypatch.chdir(tmp_path)
    report = qconvert.dequantize(model.nf4)
    loaded = load(tmp_path / "nf4-dequantized")
    assert loaded.dtype == torch.bfloat16
    assert "merge from the adapter" in "".join(report.warnings)
    assert (
        relative_error(logits(load(tmp_path / "nf4-dequantized", dtype=torch.float32), model.ids), model.base_logits)
        < 1e-5
    )


def test_merge_without_an_adapter_says_so(tmp_path):
    report = qconvert.merge(tiny.model("llama").float, output=tmp_path / "out", dry_run=True)
    assert "nothing was merged" in "".join(report.notes)


def test_a_base_left_in_float32_by_k_bit_preparation_becomes_bf16(tmp_path):
    base = shutil.copytree(tiny.model("llama").nf4, tmp_path / "base")
    weights = load_file(base / "model.safetensors")
    save_file({k: w.float() if w.dtype == torch.bfloat16 else w.clone() for k, w in weights.items()}, base / "new")
    (base / "new").replace(base / "model.safetensors")
    edit_json(base / "config.json", dtype="float32")
    assert {tensor.type for tensor in qconvert.dequantize(base, output=tmp_path / "out").tensors} == {"BF16"}


def test_transformers_stops_at_the_end_of_the_trained_turn(tmp_path):
    model, adapter = tiny.model("llama"), shutil.copytree(tiny.model("llama").adapter, tmp_path / "adapter")
    tokenizer = transformers.AutoTokenizer.from_pretrained(model.nf4)
    tokenizer.chat_template = "{% for m in messages %}{{ m.content }}<|python_tag|>{% endfor %}"
    tokenizer.save_pretrained(adapter)
    qconvert.merge(adapter, output=tmp_path / "out", dtype="f32")
    assert transformers.AutoTokenizer.from_pretrained(tmp_path / "out").chat_template == tokenizer.chat_template
    end = tokenizer.convert_tokens_to_ids("<|python_tag|>")
    generated = load(tmp_path / "out").generate(torch.tensor([[5]]), max_new_tokens=4, sequence_bias=[[[end], 1e3]])
    assert generated.tolist() == [[5, end]]


@pytest.mark.parametrize("kind", MULTIMODAL)
def test_text_only_is_the_same_language_model(kind, tmp_path):
    model, out = tiny.model(kind), tmp_path / "out"
    qconvert.merge(model.adapter, output=out, dtype="f32", text_only=True)
    assert not list(out.glob("*processor*"))
    assert relative_error(logits(load(out, transformers.AutoModelForCausalLM), model.ids), model.logits) < 1e-4


@pytest.mark.parametrize("family", ["Qwen2_5_VL", "Qwen3VL"])
def test_text_only_turns_qwen_vl_into_plain_qwen(family, tmp_path):
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 2, "num_key_value_heads": 1}
    rope = {"rope_type": "default", "rope_theta": 1e3, "mrope_section": [4, 2, 2]}
    text = sizes | {"num_hidden_layers": 2, "vocab_size": 50, "head_dim": 16, "rope_parameters": rope}
    vision = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 32}
    config = getattr(transformers, f"{family}Config")(
        text_config=text | {"initializer_range": 0.3}, vision_config=vision
    )
    torch.manual_seed(0)
    whole = getattr(transformers, f"{family}ForConditionalGeneration")(config)
    whole.save_pretrained(tmp_path / "base")
    qconvert.merge(tmp_path / "base", output=tmp_path / "out", text_only=True)
    ids = list(range(20))
    alone = load(tmp_path / "out", transformers.AutoModelForCausalLM)
    assert relative_error(logits(alone, ids), logits(whole, ids)) < 1e-5


def test_text_only_reports_the_tower_updates_that_it_drops(tmp_path):
    report = qconvert.merge(tiny.model("gemma3").tower_adapter, output=tmp_path / "out", text_only=True, dry_run=True)
    assert "left out with the towers" in "".join(report.notes)


def test_text_only_leaves_a_text_model_alone(tmp_path):
    options = {"output": tmp_path / "out", "dry_run": True}
    base = tiny.model("llama").float
    assert qconvert.merge(base, text_only=True, **options).tensors == qconvert.merge(base, **options).tensors


def test_text_only_refuses_an_unknown_language_model(tmp_path):
    base = shutil.copytree(tiny.model("llama").nf4, tmp_path / "base")
    edit_json(base / "config.json", model_type="mllama", text_config={"model_type": "mllama_text_model"})
    with pytest.raises(qconvert.Refusal, match=r"(?s)text-only-unknown.*leave out `--text-only`"):
        qconvert.merge(base, output=tmp_path / "out", text_only=True)
