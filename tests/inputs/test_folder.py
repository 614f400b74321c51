import shutil

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from qconvert.base.errors import Refusal
from qconvert.formats.safetensors import read_header
from qconvert.inputs.folder import read_weights
from qconvert.models.loading import open_checkpoint
from tests.support.folders import DOWN, INDEX, SHARDS, UP, WEIGHTS, write_base, write_json
from tests.support.references import GOLDEN


def assert_whole(folder):
    tensors = open_checkpoint(folder, "base").tensors
    assert tensors.keys() == WEIGHTS.keys()
    assert all(np.array_equal(tensors[name].array(), WEIGHTS[name]) for name in WEIGHTS)


def checks(folder):
    return [problem.check for problem in read_weights(folder).problems]


@pytest.mark.parametrize("sharded", [False, True])
def test_healthy(tmp_path, sharded):
    folder = write_base(tmp_path / "mön model", sharded=sharded)
    assert checks(folder) == []
    assert_whole(folder)


def test_companions_in_another_shard(tmp_path):
    stored, _ = read_header(GOLDEN / "bnb-cuda" / "packed.safetensors")
    packed = {name: tensor.load() for name, tensor in stored.items() if name.startswith("nf4_double_f32")}
    tensors = open_checkpoint(write_base(tmp_path, packed, sharded=True), "base").tensors
    expected = load_file(GOLDEN / "bnb-cuda" / "expected.safetensors")["nf4_double_f32.weight"]
    assert list(tensors) == ["nf4_double_f32.weight"]
    assert np.array_equal(tensors["nf4_double_f32.weight"].array(), expected)


def test_links_as_in_the_hub_cache(tmp_path):
    blobs = write_base(tmp_path / "blobs", sharded=True)
    (snapshot := tmp_path / "snapshots" / "abc").mkdir(parents=True)
    for blob in blobs.iterdir():
        (snapshot / blob.name).symlink_to(f"../../blobs/{blob.name}")
    assert_whole(snapshot)


def index_of(folder, weight_map):
    write_json(folder / INDEX, {"weight_map": weight_map})


def single_beside_index(folder):
    for shard in SHARDS:
        (folder / shard).unlink()
    write_base(folder)


@pytest.mark.parametrize(
    ("damage", "check"),
    [
        (lambda folder: (folder / INDEX).unlink(), "index-missing"),
        (lambda folder: index_of(folder, {UP: SHARDS[1], DOWN: SHARDS[0]}), "index-outdated"),
        (single_beside_index, "index-outdated"),
        (lambda folder: shutil.copy(folder / SHARDS[0], folder / "model-00001-of-00003.safetensors"), "stale-shards"),
    ],
)
def test_faults_that_leave_no_doubt_are_reported_and_read_past(tmp_path, damage, check):
    damage(write_base(tmp_path, sharded=True))
    assert checks(tmp_path) == [check]
    assert_whole(tmp_path)


@pytest.mark.parametrize(
    ("damage", "check"),
    [
        (lambda folder: (folder / SHARDS[1]).unlink(), "shard-missing"),
        (lambda folder: [(folder / name).unlink() for name in (INDEX, SHARDS[1])], "shard-missing"),
        (lambda folder: index_of(folder, {UP: SHARDS[0], DOWN: SHARDS[1], "lost": SHARDS[1]}), "index-mismatch"),
        (lambda folder: index_of(folder, {UP: SHARDS[0]}), "index-mismatch"),
        (lambda folder: index_of(folder, {UP: 1}), "bad-index"),
        (lambda folder: save_file(WEIGHTS, folder / SHARDS[1]), "tensor-repeated"),
        (write_base, "stale-shards"),
        (lambda folder: [path.unlink() for path in folder.glob("model*")], "no-weights"),
    ],
)
def test_faults_that_stop_a_conversion(tmp_path, damage, check):
    damage(write_base(tmp_path, sharded=True))
    assert check in checks(tmp_path)
    with pytest.raises(Refusal, match=check):
        open_checkpoint(tmp_path, "base")


def test_the_faults_of_all_shards_come_together(tmp_path):
    write_base(tmp_path, sharded=True)
    (tmp_path / SHARDS[0]).write_bytes((tmp_path / SHARDS[0]).read_bytes()[:-1])
    (tmp_path / SHARDS[1]).write_text("version https://git-lfs.github.com/spec/v1\n")
    assert checks(tmp_path) == ["truncated", "lfs-pointer"]


@pytest.mark.parametrize("name", ["../other/model.safetensors", "{other}", "..\\other\\a", "C:a", "", "a\0", "a" * 300])
def test_an_index_cannot_leave_its_folder(tmp_path, name):
    other = write_base(tmp_path / "other") / "model.safetensors"
    index_of(tmp_path / "base", dict.fromkeys(WEIGHTS, name.format(other=other)))
    assert checks(tmp_path / "base") == ["bad-index"]
