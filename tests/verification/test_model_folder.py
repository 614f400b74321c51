import json

import numpy as np
import pytest

import qconvert
from tests.support.spoil import ADAPTER, BASE, INPUTS, copy, edit_json, edit_weights, found, only_finding, save_arrays
from tests.verification.guarding import guard_errors

UP = "model.layers.1.mlp.up_proj.weight"
INDEX = "model.safetensors.index.json"


@pytest.fixture
def sharded(tmp_path):
    qconvert.merge(output=tmp_path / "sharded", max_shard_size="1MB", **INPUTS)
    return tmp_path / "sharded"


def test_missing_tensors_fold_into_one_line(folder):
    edit_weights(folder, lambda arrays: {name: array for name, array in arrays.items() if "up_proj" not in name})
    finding = only_finding(folder)
    assert (finding.check, "`model.layers.{0..1}.mlp.up_proj.weight`" in finding.message) == ("missing-tensor", True)
    assert finding.symptom


def test_an_extra_tensor_fails_verify_but_not_the_guard(folder):
    edit_weights(folder, lambda arrays: arrays.update({"v_head.summary.weight": arrays[UP][:1]}))
    assert (found(folder), qconvert.verify(folder).ok) == (["extra-tensor"], False)
    assert guard_errors(folder) == []


def test_a_misshapen_tensor(folder):
    finding = only_finding(edit_weights(folder, lambda arrays: arrays.update({UP: arrays[UP].T.copy()})))
    assert (finding.check, finding.expected, finding.found) == ("tensor-shape", "512 x 256", "256 x 512")


@pytest.mark.parametrize("shape", [(-1, 1), (-1,)])
def test_flattened_floats(folder, shape):
    assert found(edit_weights(folder, lambda arrays: arrays.update({UP: arrays[UP].reshape(shape)}))) == ["flattened"]


@pytest.mark.parametrize("prefix", ["base_model.model.", "module.", "model."])
def test_a_wrong_prefix(folder, prefix):
    edit_weights(folder, lambda arrays: {prefix + name: array for name, array in arrays.items()})
    assert found(folder) == ["wrong-prefix"]


@pytest.mark.parametrize("position", [0, -1])
@pytest.mark.parametrize("value", [np.nan, -np.inf])
def test_one_value_that_is_not_finite(folder, position, value):
    edit_weights(folder, lambda arrays: arrays[UP].reshape(-1).__setitem__(position, value))
    assert found(folder) == found(folder, **INPUTS) == ["not-finite"]


def test_what_only_looks_wrong(tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "other", "dtype": "float32"}')
    arrays = {
        "position_ids": np.arange(16).reshape(1, 16),
        "mask": np.ones((4, 4), np.uint8),
        "value_proj.weight": np.ones((768, 1), np.float32),
        "tower.q_proj.input_max": np.array(np.inf, np.float32),
    }
    save_arrays(tmp_path / "model.safetensors", arrays)
    report = qconvert.verify(tmp_path)
    assert report.findings == []
    assert any("does not know this model's layout" in line for line in report.not_checked)
    save_arrays(tmp_path / "model.safetensors", arrays | {"tower.q_proj.input_max": np.array(np.nan, np.float32)})
    assert found(tmp_path) == ["not-finite"]


def test_an_unknown_family_still_has_its_layers_counted(folder):
    edit_json(folder / "config.json", model_type="other", num_hidden_layers=3)
    finding = only_finding(folder)
    assert (finding.check, finding.severity) == ("missing-tensor", "error")
    assert "`model.layers.2`" in finding.message


def test_codes_labelled_as_floats_are_not_scanned_as_floats(tmp_path):
    def relabel(arrays):
        arrays[UP][:4] = 255  # NaN in any float type
        arrays[UP] = arrays[UP].reshape(-1).view(np.float16).reshape(-1, 1)

    assert found(edit_weights(copy(BASE, tmp_path), relabel)) == ["still-packed"]


def test_faults_in_the_files(sharded):
    first, second, third, *_ = sorted(sharded.glob("*.safetensors"))
    first.write_bytes(first.read_bytes()[:-1000])
    assert found(sharded) == ["truncated"]
    second.write_text(f"version https://git-lfs.github.com/spec/v1\noid sha256:{'0' * 64}\nsize 918816\n")
    third.unlink()
    report = qconvert.verify(sharded)
    assert sorted(finding.check for finding in report.findings) == ["lfs-pointer", "shard-missing", "truncated"]
    assert "come first" in report.not_checked[0]


def test_an_index_that_disagrees_with_the_files(sharded):
    names = json.loads((sharded / INDEX).read_text())["weight_map"]
    edit_json(sharded / INDEX, weight_map=names | {UP + ".absmax": names[UP]})
    assert found(sharded) == ["index-mismatch"]


def test_all_faults_come_together(folder):
    edit_json(folder / "config.json", dtype="float16", quantization_config={"quant_method": "bitsandbytes"})
    edit_json(folder / "generation_config.json", eos_token_id=501)
    edit_weights(folder, lambda arrays: arrays.pop(UP) is None or arrays["model.norm.weight"].fill(np.nan))
    expected = ["missing-tensor", "not-finite", "stale-quantization-config", "turn-end-not-stop", "wrong-dtype"]
    assert sorted(found(folder)) == expected


def test_the_guard_keeps_a_faulty_output_from_its_name(folder, tmp_path):
    edit_json(folder / "config.json", intermediate_size=1024)
    with pytest.raises(qconvert.Refusal, match="tensor-shape"):
        qconvert.dequantize(folder, output=tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_an_adapter_is_checked_alone_and_against_a_base(folder, tmp_path):
    report = qconvert.verify(ADAPTER)
    assert (report.kind, report.ok, "not a whole model" in report.description) == ("adapter", True, True)
    edit_weights(folder, lambda arrays: arrays.update({UP: arrays[UP][:256]}))
    assert found(ADAPTER, base=folder) == ["adapter-shape"]

    adapter = copy(ADAPTER, tmp_path / "adapter")
    weights = adapter / "adapter_model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-4] + np.float32(np.nan).tobytes())
    assert found(adapter) == ["not-finite"]
    weights.write_bytes(weights.read_bytes()[:-4])
    assert found(adapter) == ["truncated"]


@pytest.mark.parametrize("name", ["2_Dense/model.safetensors", "value_head.safetensors"])
@pytest.mark.parametrize("check", ["truncated", "unfinished-file"])
def test_a_broken_file_beside_the_weights(folder, name, check):
    if name.startswith("2_Dense"):
        modules = [{"type": "sentence_transformers.models.Dense", "path": "2_Dense"}]
        (folder / "modules.json").write_text(json.dumps(modules))
        (folder / "2_Dense").mkdir()
        (folder / "2_Dense/config.json").write_text("{}")
    save_arrays(folder / name, {"linear.weight": np.random.default_rng(0).standard_normal((256, 256), np.float32)})
    assert found(folder) == []
    whole = (folder / name).read_bytes()
    half = whole[: len(whole) // 2]
    (folder / name).write_bytes(half if check == "truncated" else half.ljust(len(whole), b"\0"))
    assert found(folder) == [check]
