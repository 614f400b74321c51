import json
import shutil

import numpy as np
import pytest

import qconvert
from tests.support import tiny
from tests.support.references import relative_error
from tests.support.spoil import ADAPTER, BASE, copy, edit_gguf, edit_json, edit_weights, load_arrays

UP = "model.layers.1.mlp.up_proj.weight"


@pytest.fixture
def floats(tmp_path):
    qconvert.dequantize(BASE, output=tmp_path / "floats")
    return tmp_path / "floats"


def test_packed_float_and_gguf_forms_of_one_model_are_the_same(floats, tmp_path):
    qconvert.gguf(BASE, output=tmp_path / "model.gguf", outtype="f32")
    for first, second in ((BASE, floats), (floats, tmp_path / "model.gguf"), (tmp_path / "model.gguf", BASE)):
        report = qconvert.diff(first, second)
        assert (report.same, report.largest_relative_rms, report.compared >= 20) == (True, 0, True), report
    assert "`quantization_config`" in qconvert.diff(BASE, floats).notes[0]


@pytest.mark.parametrize("kind", ["mixtral", "mistral3", "gemma3", "gemma4-ple", "phi3", "gpt2"])
def test_dequantizing_changes_nothing_that_counts(kind, tmp_path):
    qconvert.dequantize(tiny.model(kind).nf4, output=tmp_path / "floats")
    report = qconvert.diff(tiny.model(kind).nf4, tmp_path / "floats")
    assert (report.settings, report.same) == ([], True)


@pytest.mark.parametrize("kind", ["gemma3", "qwen35-moe", "gpt2"])
def test_a_quantized_file_is_within_its_types_tolerance(kind, tmp_path):
    folder, path = tiny.model(kind).float, tmp_path / "model.gguf"
    qconvert.gguf(folder, output=path)
    assert qconvert.diff(folder, path, tolerance=0.01).same
    assert {tensor.types for tensor in qconvert.diff(folder, path, tolerance=0.001).tensors} == {("BF16", "Q8_0")}


def test_the_size_of_a_difference(floats, tmp_path):
    changed = edit_weights(copy(floats, tmp_path), lambda arrays: arrays[UP][500].fill(0))
    before, after = (load_arrays(folder / "model.safetensors")[UP].astype(np.float64) for folder in (floats, changed))
    (found,) = qconvert.diff(floats, changed).tensors
    assert (found.name, found.max_absolute) == (UP, np.abs(before[500]).max())
    assert found.relative_rms == pytest.approx(relative_error(after, before), rel=1e-4)
    assert qconvert.diff(floats, changed, tolerance=found.relative_rms * 1.01).same


def test_names_shapes_and_values_that_are_not_finite(floats, tmp_path):
    odd = {"bound": np.array([np.inf, np.nan, 1], np.float32), "step": np.array([2**40]), "tiny": np.float32([1e-30])}
    edit_weights(floats, lambda arrays: arrays.update(odd))
    assert qconvert.diff(floats, floats).same

    def change(arrays):
        arrays["renamed"] = arrays.pop("model.norm.weight")
        arrays.update({UP: arrays[UP][:256], "bound": np.float32([np.inf, 1, 1])})
        arrays.update(step=odd["step"] + 1, tiny=odd["tiny"] * 2)

    report = qconvert.diff(floats, edit_weights(copy(floats, tmp_path), change))
    assert (report.only_first, report.only_second) == (["model.norm.weight"], ["renamed"])
    sizes = {tensor.name: tensor.relative_rms for tensor in report.tensors}
    assert sizes == {UP: None, "bound": None, "tiny": pytest.approx(0.5), "step": pytest.approx(2.0**-40)}


def test_config_and_tokenizer(floats, tmp_path):
    other = copy(floats, tmp_path)
    edit_json(other / "config.json", rms_norm_eps=1e-5, transformers_version="4.51.3")
    edit_json(other / "generation_config.json", eos_token_id=501)
    for name, old, new in (("chat_template.jinja", " | trim", ""), ("tokenizer.json", "python_tag", "code")):
        (other / name).write_text((other / name).read_text("utf-8").replace(old, new), "utf-8")
    report = qconvert.diff(floats, other)
    found = {setting.key: (setting.first, setting.second) for setting in report.settings}
    assert (report.same, report.tensors) == (False, [])
    assert list(found) == ["rms_norm_eps", "special tokens", "stop tokens", "template default", "tokens"]
    assert found["tokens"] == ('512 items, with ["<|python_tag|>"] at 507', '512 items, with ["<|code|>"] at 507')
    assert "trim" in found["template default"][0] and "trim" not in found["template default"][1]


def test_a_ggufs_settings_against_its_folder(floats, tmp_path):
    qconvert.gguf(floats, output=tmp_path / "model.gguf", outtype="bf16")
    keys = {"llama.rope.freq_base": 1e4, "tokenizer.ggml.add_bos_token": False}
    edited = edit_gguf(tmp_path / "model.gguf", tmp_path / "edited.gguf", keys | {"general.name": "other"})
    for first in (floats, tmp_path / "model.gguf"):
        assert [setting.key for setting in qconvert.diff(first, edited).settings] == list(keys)


def test_adapters(tmp_path):
    other = copy(ADAPTER, tmp_path)
    edit_json(other / "adapter_config.json", lora_alpha=16)
    assert [setting.key for setting in qconvert.diff(ADAPTER, other).settings] == ["lora_alpha"]
    with pytest.raises(qconvert.Refusal, match="only with another adapter"):
        qconvert.diff(BASE, ADAPTER)


def test_the_two_spellings_of_rope_are_the_same_and_another_base_frequency_is_not(tmp_path):
    newer = {"rope_parameters": {"rope_type": "linear", "factor": 2.0, "rope_theta": 1e4}}
    older = {"rope_parameters": None, "rope_scaling": {"type": "linear", "factor": 2.0}, "rope_theta": 1e4}
    for name, keys in {"newer": newer, "older": older, "other": older | {"rope_theta": 5e5}}.items():
        shutil.copytree(BASE, tmp_path / name)
        config = json.loads((BASE / "config.json").read_text()) | {"rope_scaling": None} | keys
        (tmp_path / name / "config.json").write_text(json.dumps(config))
    assert qconvert.diff(tmp_path / "newer", tmp_path / "older").same
    [difference] = qconvert.diff(tmp_path / "newer", tmp_path / "other").settings
    assert (difference.key, difference.first, difference.second) == (
        "rope_parameters.rope_theta",
        "10000.0",
        "500000.0",
    )
