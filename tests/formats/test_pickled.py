import sys
import zipfile

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from qconvert.base.errors import Refusal
from qconvert.commands.inputs import Inputs, open_model
from qconvert.formats.pickled import read_pickle
from tests.support.folders import SHARDS, WEIGHTS, update_of, write_adapter, write_base, write_json


@pytest.fixture
def state():
    torch.manual_seed(0)
    shared = torch.randn(6, 8).bfloat16()
    return {
        "tied": shared, "twin": shared, "part": shared[2:4], "transposed": torch.randn(3, 5).half().T,
        "parameter": torch.nn.Parameter(torch.randn(7)), "count": torch.tensor(3), "empty": torch.zeros(0, 2),
        "mask": torch.tensor([True, False]),
    }  # fmt: skip


def rezip(path, compression):
    with zipfile.ZipFile(path) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    with zipfile.ZipFile(path, "w", compression) as archive:
        for name, content in members.items():
            archive.writestr(name, content)


@pytest.mark.parametrize("form", ["zip", "old", "rezipped", "deflated"])
def test_values_equal_torchs(tmp_path, state, form):
    torch.save(state, path := tmp_path / "a.bin", _use_new_zipfile_serialization=form != "old")
    if form in ("rezipped", "deflated"):
        rezip(path, zipfile.ZIP_DEFLATED if form == "deflated" else zipfile.ZIP_STORED)
    tensors = read_pickle(path)
    assert tensors.keys() == state.keys()
    for name, tensor in state.items():
        assert np.array_equal(tensors[name].load().astype(np.float32), tensor.detach().float().numpy()), name
    is_read_in_place = tensors["part"].offset < path.stat().st_size
    assert is_read_in_place == (form in ("zip", "rezipped"))


def test_sharded_base_and_adapter(tmp_path):
    base, adapter = write_base(tmp_path / "base", sharded=True), write_adapter(tmp_path / "lora", tmp_path / "base", 2)
    names = [f"pytorch_model-0000{number}-of-00002.bin" for number in (1, 2)]
    targets = [*(base / name for name in names), adapter / "adapter_model.bin"]
    for source, target in zip(
        [*(base / s for s in SHARDS), adapter / "adapter_model.safetensors"], targets, strict=True
    ):
        torch.save(load_file(source), target)
        source.unlink()
    (base / "model.safetensors.index.json").unlink()
    write_json(base / "pytorch_model.bin.index.json", {"weight_map": dict(zip(WEIGHTS, names, strict=True))})
    assert update_of(open_model(adapter, Inputs())) == 2


class Touches:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return self.path.touch, ()


def test_code_in_a_pickle_does_not_run(tmp_path):
    torch.save({"weight": Touches(tmp_path / "ran")}, tmp_path / "a.bin")
    with pytest.raises(Refusal, match="could run code"):
        read_pickle(tmp_path / "a.bin")
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("content", [[1], {"step": 1}, {"wide": torch.zeros(1).expand(1 << 20, 1 << 20)}], ids=range(3))
def test_only_dicts_of_dense_tensors(tmp_path, content):
    torch.save(content, tmp_path / "a.bin")
    with pytest.raises(Refusal, match="not a plain dict"):
        read_pickle(tmp_path / "a.bin")


@pytest.mark.parametrize("is_zip", [True, False])
def test_cut_short_anywhere(tmp_path, state, is_zip):
    torch.save(state, path := tmp_path / "a.bin", _use_new_zipfile_serialization=is_zip)
    content = path.read_bytes()
    for size in range(0, len(content), 37):
        path.write_bytes(content[:size])
        with pytest.raises(Refusal, match="bad-pickle"):
            read_pickle(path)


def test_without_torch(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", None)
    with pytest.raises(Refusal, match=r"\[torch\]"):
        read_pickle(tmp_path / "a.bin")
