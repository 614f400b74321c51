"""An adapter on a folder that holds another. Each update is worked out here, from the adapters' own files."""

import json
import shutil

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import qconvert
from qconvert.adapters import merge_adapters, open_adapter_at
from qconvert.adapters.update_file import recall_update
from qconvert.core.plan import Entry, WeightFile
from qconvert.core.tally import Tally
from qconvert.engine.executor import run
from qconvert.inputs.location import locate
from qconvert.models.loading import open_checkpoint
from tests.support import tiny
from tests.support.kept import Yardstick, decoded
from tests.support.references import GOLDEN

MODEL = tiny.model("llama")
# The first adapter alone changes `gate_proj`, and the second alone `down_proj`.
IN_GGUF = {"gate_proj": "ffn_gate", "up_proj": "ffn_up", "down_proj": "ffn_down"}


def weights_of(path):
    """The MLPs' weights, by their names in transformers."""
    names = {
        f"model.layers.{n}.mlp.{ours}.weight": f"blk.{n}.{theirs}.weight"
        for n in range(4)
        for ours, theirs in IN_GGUF.items()
    }
    if path.is_dir():
        tensors = open_checkpoint(path, "folder").tensors
        return {name: tensors[name].array().astype(np.float64) for name in names}
    values = decoded(path)
    return {name: values[theirs].reshape(256 if "down" in name else 512, -1) for name, theirs in names.items()}


def make_adapter(folder, base, modules, size, use_dora=False):
    """Save an adapter whose update is `size` of the weights, and return that update."""
    rng, factors, update = np.random.default_rng(list(folder.name.encode())), {}, {}
    for name, weight in weights_of(base).items():
        if name.split(".")[-2] in modules:
            key = f"base_model.model.{name.removesuffix('.weight')}"
            left, right = rng.normal(size=(len(weight), 8)), rng.normal(size=(8, weight.shape[1]))
            left *= size * np.linalg.norm(weight) / np.linalg.norm(left @ right)
            factors |= {f"{key}.lora_B.weight": left, f"{key}.lora_A.weight": right}
            merged = weight + left @ right
            if use_dora:
                lengths = np.linalg.norm(weight, axis=1) * rng.normal(1, size, len(weight))
                factors[f"{key}.lora_magnitude_vector"] = lengths
                merged *= (lengths / np.linalg.norm(merged, axis=1))[:, None]
            update[name] = merged - weight
    folder.mkdir()
    save_file({key: value.astype(np.float32) for key, value in factors.items()}, folder / "adapter_model.safetensors")
    config = {"peft_type": "LORA", "r": 8, "lora_alpha": 8, "target_modules": modules, "use_dora": use_dora}
    (folder / "adapter_config.json").write_text(json.dumps(config))
    return update


def shares_kept(path, updates):
    errors = {
        name: values - base
        for (name, values), base in zip(weights_of(path).items(), weights_of(MODEL.nf4).values(), strict=True)
    }
    for update in updates:
        errors |= {name: errors[name] - change for name, change in update.items()}
    return [
        1 + sum(np.sum(errors[n] * u) for n, u in update.items()) / sum(np.sum(u * u) for u in update.values())
        for update in updates
    ]


def check(path, report, updates, within):
    shares = shares_kept(path, updates)
    assert shares == pytest.approx([1] * len(updates), abs=within), path.name
    assert abs(report.update_kept - 1) == pytest.approx(max(abs(share - 1) for share in shares), abs=0.015), path.name


def merged_lazily(base, adapters):
    return merge_adapters(open_checkpoint(base, "base"), [open_adapter_at(locate(folder)) for folder in adapters])


def recalled_updates(folder):
    tensors = recall_update(open_checkpoint(folder, "folder")).tensors
    return {name: tensor.parts.update.array() for name, tensor in tensors.items() if tensor.parts}


def two_merges(tmp_path, sizes, dora=(False, False)):
    first = make_adapter(tmp_path / "first", MODEL.nf4, ["gate_proj", "up_proj"], sizes[0], dora[0])
    qconvert.merge(MODEL.nf4, adapters=[tmp_path / "first"], output=tmp_path / "once")
    second = make_adapter(tmp_path / "second", tmp_path / "once", ["up_proj", "down_proj"], sizes[1], dora[1])
    return {"base": tmp_path / "once", "adapters": [tmp_path / "second"]}, [first, second]


@pytest.mark.parametrize(
    ("sizes", "dora"),
    [((0.004, 0.004), (False, False)), ((0.02, 0.001), (False, False)), ((0.001, 0.02), (False, False)),
     ((0.002, 0.002), (True, True)), ((0.0005, 0.0005), (True, False))],
)  # fmt: skip
def test_both_arrive_in_every_output(tmp_path, sizes, dora):
    inputs, updates = two_merges(tmp_path, sizes, dora)
    report = qconvert.merge(**inputs, output=tmp_path / "twice")
    check(tmp_path / "twice", report, updates, within=0.05)
    for outtype in ("bf16", "q8_0", "q4_k_m"):
        report = qconvert.gguf(**inputs, outtype=outtype, output=tmp_path / f"{outtype}.gguf")
        check(tmp_path / f"{outtype}.gguf", report, updates, within=0.05)
    assert qconvert.verify(tmp_path / "twice", **inputs).merge.verdict == "merged"


@pytest.mark.parametrize("dora", [(False, False), (True, True)])
def test_the_second_folder_and_its_copy_remember_both(tmp_path, dora):
    inputs, updates = two_merges(tmp_path, (0.004, 0.004), dora)
    qconvert.merge(**inputs, output=tmp_path / "twice")
    qconvert.dequantize(tmp_path / "twice", output=tmp_path / "copy", dtype="f16")
    for name, update in recalled_updates(tmp_path / "copy").items():
        expected = sum(own.get(name, 0) for own in updates)
        assert np.linalg.norm(update - expected) < 0.02 * np.linalg.norm(expected)
    qconvert.ollama(tmp_path / "copy", outtype="q4_k_m", output=tmp_path / "bundle")
    assert shares_kept(next((tmp_path / "bundle").glob("*.gguf")), updates) == pytest.approx([1, 1], abs=0.05)


def test_the_figure_shows_the_loss_of_the_smaller_update(tmp_path):
    inputs, updates = two_merges(tmp_path, (0.02, 0.0005))
    entries = [Entry(name, tensor, "BF16") for name, tensor in recall_update(merged_lazily(**inputs)).tensors.items()]
    outcomes = run([WeightFile("out", b"", entries)], tmp_path, 1, None, keep_update=False)
    qconvert.merge(**inputs, output=tmp_path / "plain", keep_update=False)
    first, second = shares_kept(tmp_path / "plain", updates)
    assert (first > 0.99, second < 0.4) == (True, True)
    assert sum((outcome.tally for outcome in outcomes.values()), Tally()).kept == pytest.approx(second, abs=0.01)


def test_text_only_carries_it_under_the_new_names(tmp_path):
    model = tiny.model("gemma3")
    qconvert.merge(model.nf4, adapters=[model.adapter], weights=[0.035], output=tmp_path / "whole")
    qconvert.merge(model.nf4, adapters=[model.adapter], weights=[0.035], output=tmp_path / "direct", text_only=True)
    qconvert.dequantize(tmp_path / "whole", output=tmp_path / "text", text_only=True)
    carried, direct = recalled_updates(tmp_path / "text"), recalled_updates(tmp_path / "direct")
    assert carried.keys() == direct.keys() != set()
    assert all(np.array_equal(carried[name], direct[name]) for name in direct)


def test_a_folder_that_was_rounded_to_nearest_gets_the_rest_back(tmp_path, monkeypatch):
    """As the first release wrote it: with a side file, and a third of a small update."""
    update = make_adapter(tmp_path / "first", MODEL.nf4, ["up_proj"], 0.0005)
    with monkeypatch.context() as patch:
        patch.setattr(Tally, "is_distorted", False)
        qconvert.merge(MODEL.nf4, adapters=[tmp_path / "first"], output=tmp_path / "old")
    assert shares_kept(tmp_path / "old", [update])[0] < 0.4
    check(tmp_path / "new", qconvert.dequantize(tmp_path / "old", output=tmp_path / "new"), [update], within=0.02)
    for outtype in ("f32", "f16"):
        path = tmp_path / f"{outtype}.gguf"
        check(path, qconvert.gguf(tmp_path / "old", outtype=outtype, output=path), [update], within=0.05)


def test_the_first_releases_side_file_is_carried_whole(tmp_path):
    qconvert.dequantize(GOLDEN / "released-4384088", output=tmp_path / "copy")
    trained = merged_lazily(GOLDEN / "tiny" / "base", [GOLDEN / "tiny" / "adapter"]).tensors
    expected = {name: tensor.parts.update.array() for name, tensor in trained.items() if tensor.parts}
    carried = recalled_updates(tmp_path / "copy")
    assert carried.keys() == expected.keys() != set()
    for name, update in expected.items():
        assert np.linalg.norm(carried[name] - update) < 0.01 * np.linalg.norm(update)


@pytest.mark.parametrize("kind", ["mixtral", "gpt2"])
def test_both_arrive_through_stacks_and_transposes(tmp_path, kind):
    model = tiny.model(kind)
    second = shutil.copytree(model.adapter, tmp_path / "second")
    file = second / "adapter_model.safetensors"
    rng = np.random.default_rng(0)
    save_file({key: rng.permuted(factor, axis=None) for key, factor in load_file(file).items()}, file)
    yardsticks = [
        Yardstick(tmp_path / adapter.name, model.nf4, adapters=[adapter], weights=[0.01])
        for adapter in (model.adapter, second)
    ]
    qconvert.merge(model.nf4, adapters=[model.adapter], weights=[0.01], output=tmp_path / "once")
    qconvert.merge(tmp_path / "once", adapters=[second], weights=[0.01], output=tmp_path / "twice")
    qconvert.gguf(tmp_path / "twice", outtype="q6_k", output=tmp_path / "later.gguf")
    qconvert.gguf(tmp_path / "once", adapters=[second], weights=[0.01], outtype="q6_k", output=tmp_path / "direct.gguf")
    for name in ("later.gguf", "direct.gguf"):
        assert [yardstick.kept(tmp_path / name) for yardstick in yardsticks] == pytest.approx([1, 1], abs=0.05)
