"""Real commands, writing into folders that hold other people's files and other runs' outputs."""

import json
import os
import shutil
import subprocess
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

import qconvert
from qconvert.base.errors import Refusal
from qconvert.base.warning import ConversionWarning
from qconvert.engine.publish.record import read_record
from tests.support import tiny
from tests.support.ggufs import write_with_package
from tests.support.references import GOLDEN, run_llama
from tests.support.spoil import INPUTS
from tests.support.trees import snapshot


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def strangers_gguf(path):
    Path(path).parent.mkdir(exist_ok=True)
    write_with_package(path, tensors={"w": (np.ones((2, 32), np.float32), "F32")})


def refused(command, output, name):
    before = snapshot(Path())
    for options in ({}, {"force": True}, {"force": True, "dry_run": True}):
        with pytest.raises(Refusal, match="output-not-replaceable") as caught:
            command(**INPUTS, output=output, **options)
        assert f"{name}`" in str(caught.value) and "--force" not in str(caught.value)
    assert snapshot(Path()) == before


@pytest.fixture
def unrecorded(monkeypatch):
    """Run a command as 0.1.0 did."""

    def run(command, **options):
        with monkeypatch.context() as patch:
            patch.setattr("qconvert.commands.deliver.with_record", lambda file, digests: file)
            command(**INPUTS, **options)

    return run


@pytest.mark.parametrize("command", [qconvert.merge, qconvert.ollama])
def test_other_ggufs_stay_whoever_wrote_them(command):
    strangers_gguf("models/downloaded.gguf")
    qconvert.gguf(**INPUTS, output="models/mmproj.gguf")
    others = snapshot(Path("models"))
    assert command(**INPUTS, output="models").replaces == []
    whole = snapshot(Path("models"))
    report = command(**INPUTS, output="models", force=True)
    assert snapshot(Path("models")) == whole and others.items() < whole.items()
    assert {Path(path).name for path in report.replaces} == whole.keys() - others.keys()


def test_exporting_again_into_a_clone_with_windows_line_ends():
    def git(*arguments):
        subprocess.run(["git", "-c", "user.name=a", "-c", "user.email=a@example.org", *arguments], check=True)

    git("init", "-q", "repo")
    Path("repo/README.md").write_text("a model card")
    qconvert.merge(**INPUTS, output="repo", max_shard_size="1MB")
    git("-C", "repo", "add", ".")
    git("-C", "repo", "commit", "-qm", "export")
    git("clone", "-q", "-c", "core.autocrlf=true", "repo", "clone")
    assert b"\r\n" in Path("clone/config.json").read_bytes()
    before, options = snapshot(Path("clone")), {"dtype": "f16", "keep_update": False, "force": True}
    theirs = {name: state for name, state in before.items() if name.startswith((".git", "README"))}

    planned = qconvert.merge(**INPUTS, output="clone", dry_run=True, **options)
    assert {Path(path).name for path in planned.replaces} == before.keys() - theirs.keys()
    assert {"qconvert.update", "model.safetensors.index.json"} < before.keys()
    assert snapshot(Path("clone")) == before
    qconvert.merge(**INPUTS, output="clone", **options)
    qconvert.merge(**INPUTS, output="fresh", **options)
    assert snapshot(Path("clone")) == snapshot(Path("fresh")) | theirs


@pytest.mark.parametrize(("command", "name"), [(qconvert.merge, "config.json"), (qconvert.ollama, "Modelfile")])
def test_an_edited_file_stays(command, name):
    command(**INPUTS, output="out")
    with open(f"out/{name}", "a") as file:
        file.write("\n")
    refused(command, "out", name)


def test_a_dry_run_tells_of_a_full_drive(monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(total=1000, free=99))
    with pytest.warns(ConversionWarning, match="not enough space.*99 B"):
        qconvert.gguf(**INPUTS, output="m.gguf", dry_run=True)


def test_a_gguf_from_another_run_is_no_earlier_bundle():
    qconvert.gguf(**INPUTS, output="out/model.gguf")
    refused(qconvert.ollama, "out", "model.gguf")


def test_a_copy_that_was_put_aside_stays():
    qconvert.ollama(**INPUTS, output="out")
    kept = Path(shutil.copy("out/model.gguf", "out/model-v1.gguf"))
    before = kept.read_bytes()
    qconvert.ollama(**INPUTS, output="out", outtype="f16", force=True)
    assert kept.read_bytes() == before != Path("out/model.gguf").read_bytes()


@pytest.mark.parametrize("is_recorded", [True, False])
def test_what_llama_quantize_made_of_our_gguf_stays(unrecorded, is_recorded):
    options = {"output": "f16.gguf", "outtype": "f16"}
    qconvert.gguf(**INPUTS, **options) if is_recorded else unrecorded(qconvert.gguf, **options)
    run_llama("llama-quantize", "f16.gguf", "m.gguf", "Q8_0", "1")
    assert b"qconvert.merged" in Path("m.gguf").read_bytes()
    refused(qconvert.gguf, "m.gguf", "m.gguf")


def test_a_strangers_gguf_stays_and_an_empty_file_goes():
    strangers_gguf("m.gguf")
    refused(qconvert.gguf, "m.gguf", "m.gguf")
    Path("m.gguf").write_bytes(b"")
    qconvert.gguf(**INPUTS, output="m.gguf", force=True)
    assert read_record(Path("m.gguf")) == {}


def test_a_folder_from_the_first_release_is_replaced_unless_it_was_edited():
    shutil.copytree(GOLDEN / "released-4384088", "out")
    config = Path("out/config.json").read_text()
    Path("out/config.json").write_text(json.dumps(json.loads(config) | {"use_cache": False}, indent=2) + "\n")
    refused(qconvert.merge, "out", "config.json")
    Path("out/config.json").write_text(config)
    options = {"dtype": "f32", "max_shard_size": "2MB", "keep_update": False}
    qconvert.merge(**INPUTS, output="out", force=True, **options)
    qconvert.merge(**INPUTS, output="fresh", **options)
    assert sorted(os.listdir("out")) == sorted(["README.md", *os.listdir("fresh")])


@pytest.mark.parametrize(
    ("command", "output", "options"),
    [
        (qconvert.merge, "out", {"max_shard_size": "1MB"}),
        (qconvert.gguf, "out/m.gguf", {"split_max_size": "0.5MB"}),
        (qconvert.ollama, "out", {"outtype": "f16"}),
    ],
)
def test_other_outputs_without_a_record_are_replaced(unrecorded, command, output, options):
    unrecorded(command, output=output, **options)
    command(**INPUTS, output=output, force=True)
    command(**INPUTS, output=output.replace("out", "fresh"))
    assert snapshot(Path("out")) == snapshot(Path("fresh"))


def test_the_parts_that_llama_gguf_split_made_of_an_unrecorded_gguf_stay(unrecorded):
    unrecorded(qconvert.gguf, output="m.gguf")
    run_llama("llama-gguf-split", "--split-max-tensors", "12", "m.gguf", "m")
    parts = {path: path.read_bytes() for path in Path().glob("m-0*")}
    assert qconvert.gguf(**INPUTS, output="m.gguf", force=True).replaces == ["m.gguf"]
    assert len(parts) == 2 and {path: path.read_bytes() for path in Path().glob("m-0*")} == parts


def test_unrecorded_weights_with_their_metadata_in_another_order_stay():
    """The safetensors library writes it in a random one."""
    path = Path(shutil.copytree(GOLDEN / "released-4384088", "out"), "model.safetensors")
    content = path.read_bytes().replace(b',"qconvert":"0.1.0"', b"", 1)
    path.write_bytes(content.replace(b'"format"', b'"qconvert":"0.1.0","format"', 1))
    refused(qconvert.merge, "out", "model.safetensors")


def test_unrecorded_weights_with_other_values_under_the_same_header_stay():
    path = Path(shutil.copytree(GOLDEN / "released-4384088", "out"), "model.safetensors")
    content = np.fromfile(path, np.uint16)
    content[(8 + int(content[:4].view(np.uint64)[0])) // 2 :] ^= 0x8000  # every weight changes its sign
    content.tofile(path)
    refused(qconvert.merge, "out", "model.safetensors")


def test_a_folder_whose_weights_were_deleted_is_exported_into_again():
    qconvert.merge(**INPUTS, output="out")
    whole = snapshot(Path("out"))
    os.remove("out/model.safetensors")
    assert qconvert.merge(**INPUTS, output="out", force=True).replaces == [str(Path("out/qconvert.update"))]
    assert snapshot(Path("out")) == whole

    os.remove("out/model.safetensors")
    Path("out/qconvert.update").write_text("somebody's notes")
    refused(qconvert.merge, "out", "qconvert.update")


def test_the_users_own_licence_stays_and_the_bases_earlier_one_is_replaced():
    base = Path(shutil.copytree(INPUTS["base"], "base"))
    Path("out").mkdir()
    Path("out/LICENSE").write_text("mine")
    for terms in ("first terms", "second terms"):
        (base / "LICENSE").write_text(terms)
        (base / "NOTICE").write_text(terms)
        with pytest.warns(ConversionWarning, match="LICENSE` is kept"):
            qconvert.merge(**INPUTS | {"base": base}, output="out", force=True)
        assert (Path("out/LICENSE").read_text(), Path("out/NOTICE").read_text()) == ("mine", terms)


def test_a_projector_that_outlives_its_model_is_a_warning():
    model = tiny.model("gemma3")
    for _ in range(2):
        report = qconvert.gguf(base=model.float, adapters=model.tower_adapter, output="m.gguf", force=True)
        assert not [warning for warning in report.warnings if "mmproj" in warning]
    with pytest.warns(ConversionWarning, match="`mmproj-m.gguf` is left from an earlier run"):
        qconvert.gguf(base=model.float, adapters=model.adapter, output="m.gguf", force=True)


def test_a_dry_run_refuses_a_path_through_a_file():
    Path("file").touch()
    with pytest.raises(Refusal, match=r"write-failed.*`[^`]*file` is not a folder"):
        qconvert.merge(**INPUTS, output="file/deeper/out", dry_run=True)
