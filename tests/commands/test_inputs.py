import gc
import shutil
from contextlib import nullcontext
from pathlib import Path

import pytest

import qconvert
from qconvert.base.errors import Refusal
from qconvert.commands.inputs import Inputs, open_model
from qconvert.core.stored import InputFile
from qconvert.formats.safetensors import read_header
from qconvert.outputs.naming import default_output
from tests.support.folders import UP, WEIGHTS, update_of, write_adapter, write_base
from tests.support.references import GOLDEN

UNIT = 0.02  # of the updates, so that none looks diverged


@pytest.fixture(autouse=True)
def folders(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    base = write_base(tmp_path / "base")
    write_base(tmp_path / "other", {UP: WEIGHTS[UP] + 100 * UNIT})
    write_adapter(tmp_path / "one", base, UNIT)
    write_adapter(tmp_path / "two", base, 2 * UNIT)
    whole = {UP: WEIGHTS[UP] + 50 * UNIT, "model.embed_tokens.weight": WEIGHTS[UP]}
    write_adapter(write_base(tmp_path / "both", whole), base, 3 * UNIT)
    write_adapter(tmp_path / "foreign", tmp_path / "other", 4 * UNIT)
    write_adapter(tmp_path / "by name" / "legal", base, 5 * UNIT)
    for step in (90, 100):
        write_adapter(tmp_path / "run" / f"checkpoint-{step}", base, step / 10 * UNIT)


@pytest.mark.parametrize(
    ("model", "inputs", "update"),
    [
        ("base", {}, 0),
        ("one", {}, 1),
        ("one", {"base": "other"}, 101),
        ("other", {"adapters": ["one"]}, 101),
        (None, {"base": "other"}, 100),
        (None, {"adapters": ["two"]}, 2),
        ("one", {"adapters": [Path("two")], "weights": [0.5, 3]}, 6.5),
        (None, {"adapters": ["one", "foreign"], "base": "base"}, 5),
        ("one/adapter_model.safetensors", {"base": "other/config.json"}, 101),
        ("run/checkpoint-90", {}, 9),
        ("run", {}, 10),
        ("by name", {}, 5),
        (None, {"base": "both"}, 50),
        (None, {"adapters": ["both"]}, 3),
        ("both", {"adapters": ["one"]}, 51),
        ("both", {"base": "other"}, 103),
    ],
)
def test_roles(model, inputs, update):
    assert update_of(open_model(model, Inputs(**inputs))) == pytest.approx(update * UNIT)


@pytest.mark.parametrize(
    ("model", "inputs", "words"),
    [
        ("base", {"base": "other"}, "two bases"),
        (None, {"base": "one", "adapters": ["two"]}, "the base `one` is an adapter"),
        (None, {"adapters": ["one", "foreign"]}, "different bases"),
        ("both", {}, "both a whole model and an adapter"),
        (None, {}, "not a model's folder, but holds `base`"),
        ("./absent", {}, "does not exist"),
        ("base/absent/too", {}, "does not exist"),
        ("", {}, "empty"),
        ("base", {"weights": [2]}, "none was given"),
        ("one", {"double_quant": True}, "add `--simulate-nf4`"),
    ],
)
def test_refusals(model, inputs, words):
    with pytest.raises(Refusal, match=words):
        open_model(model, Inputs(**inputs))


@pytest.mark.parametrize("name", ["model.gguf", "model-old.safetensors"])
def test_other_weight_files_do_not_stand_for_their_folder(name):
    Path("base", name).touch()
    with pytest.raises(Refusal, match="not-a-folder"):
        open_model(f"base/{name}", Inputs())


@pytest.mark.parametrize(
    ("base", "words"),
    [
        (None, "does not name its base"),
        ("/content/drive/gone", "(?s)`/content/drive/gone` does not exist.*--base"),
        ("~a\0b", "does not exist"),
        ("/" + "a" * 5000, "does not exist"),
        ("C:\\models\\gone", "(?s)does not exist.*--base"),
        ("/gone/hub/models--org--a-b/snapshots/" + "c" * 40, "--base org/a-b@" + "c" * 40),
    ],
    ids=range(6),
)
def test_a_named_base_that_is_gone(tmp_path, base, words):
    with pytest.raises(Refusal, match=words):
        open_model(write_adapter(tmp_path / "lost", base, UNIT), Inputs())


def test_a_model_with_an_adapter_in_a_subfolder(tmp_path):
    write_adapter(tmp_path / "other" / "lora_adapter", tmp_path / "other", UNIT)
    with pytest.raises(Refusal, match="adapter-in-subfolder"):
        open_model("other", Inputs())
    assert update_of(open_model(None, Inputs(base="other"))) == pytest.approx(100 * UNIT)


def test_default_output(tmp_path, monkeypatch):
    assert default_output(open_model("base/", Inputs()), "-f16.gguf") == Path("base-f16.gguf")
    assert default_output(open_model("run", Inputs()), "-merged") == Path("run-checkpoint-100-merged")
    monkeypatch.chdir("one")
    assert default_output(open_model(None, Inputs()), "-merged") == Path("one-merged")
    Path("logs").mkdir()
    monkeypatch.chdir("logs")
    assert default_output(open_model("..", Inputs()), "-merged") == tmp_path / "one-merged"


def test_notes(tmp_path):
    stored, _ = read_header(GOLDEN / "bnb-cuda" / "packed.safetensors")
    packed = {name: tensor.load() for name, tensor in stored.items() if name.startswith("nf4_plain")}
    write_base(tmp_path / "packed", WEIGHTS | packed)
    assert open_model("base", Inputs()).notes == ()
    assert open_model("one", Inputs(base="packed")).notes[0].startswith("base: packed as nf4")
    assert "nothing records how training loaded it" in open_model("one", Inputs()).notes[0]
    assert "2 layers passed through nf4" in open_model("one", Inputs(simulate_nf4=True)).notes[0]
    assert "last checkpoint" in open_model("run", Inputs()).notes[0]
    with pytest.raises(Refusal, match="already packed"):
        open_model("packed", Inputs(simulate_nf4=True))


@pytest.mark.parametrize("is_stopped", [False, True])
@pytest.mark.parametrize("command", ["merge", "dequantize", "gguf", "ollama", "verify", "diff"])
def test_a_command_leaves_no_input_open(tmp_path, command, is_stopped):
    base = shutil.copytree(GOLDEN / "tiny" / "base", tmp_path / "packed")
    arguments, keywords = ([base, base], {}) if command == "diff" else ([base], {"output": tmp_path / "out"})
    if command == "verify":
        keywords = {"base": base, "adapters": [GOLDEN / "tiny" / "adapter"]}

    def progress(done, total):
        if is_stopped and done > total / 2:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt) if is_stopped else nullcontext():
        getattr(qconvert, command)(*arguments, progress=progress, **keywords)
    gc.collect()
    assert not [file.path for file in gc.get_objects() if type(file) is InputFile and file.path.parent == base]
