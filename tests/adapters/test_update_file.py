"""Whole commands: the update arrives in one step, and in two through `qconvert.update`."""

import os
import shutil
import warnings

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import qconvert
from qconvert.adapters.update_file import NAME
from qconvert.formats.safetensors import read_header
from qconvert.models.loading import open_checkpoint
from tests.adapters.lab import adapt, load
from tests.support import tiny
from tests.support.kept import Yardstick
from tests.support.vocabularies import edit_json

SMALL = 0.035  # brings a tiny model's update down to about 0.4% of its weights, as in real runs


def convert(folder, output, **options):
    return qconvert.gguf(folder, outtype="q4_k_m", output=output, force=True, text_only=True, **options)


@pytest.mark.parametrize(
    ("kind", "copies"), [("llama", 2), ("qwen35", 1), ("gemma4-moe", 1), ("mixtral", 1), ("gpt2", 1)]
)
def test_one_step_and_two_keep_the_update_through_reorders_stacks_and_experts(tmp_path, kind, copies):
    model = tiny.model(kind)
    adapters = [shutil.copytree(model.adapter, tmp_path / f"adapter{number}") for number in range(copies)]
    for file in (adapter / "adapter_model.safetensors" for adapter in adapters[1:]):
        save_file({key: np.roll(factor, 1) for key, factor in load_file(file).items()}, file)
    inputs = {"adapters": adapters, "weights": [SMALL / copies] * copies}
    yardstick = Yardstick(tmp_path, model.nf4, **inputs)
    qconvert.merge(model.nf4, **inputs, output=tmp_path / "merged")
    for source, given in ((model.nf4, inputs), (tmp_path / "merged", {})):
        report = convert(source, tmp_path / "out.gguf", **given)
        assert yardstick.kept(tmp_path / "out.gguf") == pytest.approx(1, abs=0.05)
        assert report.update_kept == pytest.approx(yardstick.kept(tmp_path / "out.gguf"), abs=0.03)


@pytest.fixture
def merged(tmp_path):
    model = tiny.model("llama")
    qconvert.merge(model.nf4, adapters=[model.adapter], weights=[SMALL], output=tmp_path / "merged")
    return tmp_path / "merged"


def as_if_absent(folder, tmp_path):
    """Whether the update file is ignored: no figure, a warning, and the bytes of a folder that has none."""
    with warnings.catch_warnings(record=True) as given:
        warnings.simplefilter("always")
        report = convert(folder, tmp_path / "with.gguf")
    (folder / NAME).unlink()
    convert(folder, tmp_path / "without.gguf")
    is_same = (tmp_path / "with.gguf").read_bytes() == (tmp_path / "without.gguf").read_bytes()
    return is_same and report.update_kept is None and any("is ignored" in str(warning.message) for warning in given)


def flip_one_bit(folder, at):
    (shard,) = folder.glob("*.safetensors")
    tensor = read_header(shard)[0]["model.layers.1.mlp.up_proj.weight"]
    content = bytearray(shard.read_bytes())
    content[tensor.offset + at] ^= 1
    shard.write_bytes(content)
    return shard


def test_a_copied_folder_still_uses_it(merged, tmp_path):
    os.utime(merged / NAME, (0, 0))  # a download leaves any order of times
    assert not as_if_absent(merged, tmp_path)


def test_one_changed_bit_makes_it_stale(merged, tmp_path):
    os.utime(flip_one_bit(merged, 100_000), ns=(0, (merged / NAME).stat().st_mtime_ns + 10**9))
    assert as_if_absent(merged, tmp_path)


def test_other_weights_with_an_older_time_make_it_stale(merged, tmp_path):
    os.utime(flip_one_bit(merged, 0), (0, 0))
    assert as_if_absent(merged, tmp_path)


@pytest.mark.parametrize(
    "change", [(b'update":"1"', b'update":"9"'), (b"+0.", b"+9."), (b".left", b".lost"), (b"{", b"[")]
)
def test_a_newer_or_damaged_file_is_ignored(merged, tmp_path, change):
    (merged / NAME).write_bytes((merged / NAME).read_bytes().replace(*change, 1))
    assert as_if_absent(merged, tmp_path)


def test_a_second_adapter_that_was_trained_on_the_folder_in_4_bits_gets_no_warning(merged, tmp_path):
    second = tmp_path / "second"
    adapt(load(merged), second, target_modules=["v_proj"], lora_alpha=0.1)
    report = qconvert.merge(base=merged, adapters=[second], simulate_nf4=True, output=tmp_path / "twice")
    assert not [warning for warning in report.warnings if NAME in warning]
    assert report.update_kept == pytest.approx(1, abs=0.05)


def test_float_outputs_hold_the_folders_own_values(merged, tmp_path):
    qconvert.gguf(merged, outtype=["f32", "q4_k_m"], output=tmp_path / "both")
    qconvert.gguf(merged, outtype="f32", output=tmp_path / "plain.gguf", keep_update=False)
    assert next((tmp_path / "both").glob("*f32*")).read_bytes() == (tmp_path / "plain.gguf").read_bytes()


def test_dora_is_kept_in_one_step_and_two(tmp_path):
    model = tiny.model("llama")
    adapter = shutil.copytree(model.adapter, tmp_path / "dora")
    factors, base = load_file(adapter / "adapter_model.safetensors"), open_checkpoint(model.nf4, "base").tensors
    for key in [key for key in factors if key.endswith("lora_B.weight")]:
        norms = np.linalg.norm(base[key.removeprefix("base_model.model.").replace("lora_B.", "")].array(), axis=1)
        factors |= {key: factors[key] * SMALL, key.replace("B.weight", "magnitude_vector"): norms * 1.001}
    save_file(factors, adapter / "adapter_model.safetensors")
    edit_json(adapter / "adapter_config.json", use_dora=True)
    yardstick = Yardstick(tmp_path, model.nf4, adapters=[adapter])
    qconvert.merge(model.nf4, adapters=[adapter], output=tmp_path / "merged")
    for source, given in ((model.nf4, {"adapters": [adapter]}), (tmp_path / "merged", {})):
        convert(source, tmp_path / "out.gguf", **given)
        assert yardstick.kept(tmp_path / "out.gguf") == pytest.approx(1, abs=0.05)


def test_the_flag_and_a_plain_dequantize_leave_none(tmp_path):
    model = tiny.model("llama")
    qconvert.dequantize(model.nf4, output=tmp_path / "plain")
    qconvert.merge(model.nf4, adapters=[model.adapter], output=tmp_path / "off", keep_update=False)
    assert not list(tmp_path.glob(f"*/{NAME}"))
