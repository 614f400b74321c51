"""A repository on the hub converts as the same folder does on a disk, whatever training left in it."""

import json
import shutil

import numpy as np
import pytest
from huggingface_hub import constants
from safetensors.numpy import load_file, save_file

import qconvert
from qconvert.base.errors import Refusal
from tests.support.folders import write_json
from tests.support.hub import serving_hub
from tests.support.references import GOLDEN

BASE, ADAPTER = GOLDEN / "tiny" / "base", GOLDEN / "tiny" / "adapter"
TEMPLATE = "{% for message in messages %}{{ message.content }} as trained{% endfor %}"
SCALING = {"rope_type": "linear", "factor": 4.0}


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with serving_hub(tmp_path, monkeypatch) as server:
        server.run = server.root / "me/run/main"
        yield server


def adapter_at(folder):
    return shutil.copytree(ADAPTER, folder, dirs_exist_ok=True)


def tokenizer_at(folder):
    (folder / "additional_chat_templates").mkdir(parents=True)
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copy(BASE / name, folder)
    for name in ("chat_template.jinja", "additional_chat_templates/tool_use.jinja"):
        (folder / name).write_text(TEMPLATE)


def merged(source, output):
    """The output's files, without the record of where its inputs were."""
    qconvert.merge(source, base=BASE, output=output)
    contents = {path.relative_to(output).as_posix(): path.read_bytes() for path in output.rglob("*") if path.is_file()}
    weights = contents["model.safetensors"]
    contents["model.safetensors"] = weights[8 + int.from_bytes(weights[:8], "little") :]
    return {name: content for name, content in contents.items() if "qconvert" not in name}


def merged_alike(hub, folder=""):
    from_hub = merged(f"me/run/{folder}".rstrip("/"), hub.root.parent / "from hub")
    assert from_hub == merged(hub.run / folder, hub.root.parent / "from disk")
    return from_hub


@pytest.mark.parametrize("named", ["checkpoint-20", ""])
def test_a_checkpoint_has_its_runs_tokenizer_and_settings(hub, monkeypatch, named):
    for step in (10, 20):
        adapter_at(hub.run / f"checkpoint-{step}")
    tokenizer_at(hub.run)
    write_json(hub.run / "args.json", {"rope_scaling": SCALING})
    unneeded = ["checkpoint-20/optimizer.pt", "checkpoint-20/trainer_state.json", "all_results.json", "train.json"]
    for name in unneeded:
        write_json(hub.run / name, {})
    output = merged_alike(hub, named)
    assert output["chat_template.jinja"] == TEMPLATE.encode()
    assert b'"linear"' in output["config.json"]
    assert not set(hub.sent) & {*unneeded, "checkpoint-10/adapter_model.safetensors"}
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert merged(f"me/run/{named}".rstrip("/"), hub.root.parent / "offline") == output


@pytest.mark.parametrize(
    ("adapter", "tokenizer", "named"),
    [("", "tokenizer", ""), ("lora_adapter", "huggingface", "lora_adapter"), ("sql", "", "")],
    ids=["in a subfolder", "verl", "above a named adapter"],
)
def test_a_tokenizer_in_another_folder(hub, adapter, tokenizer, named):
    adapter_at(hub.run / adapter)
    tokenizer_at(hub.run / tokenizer)
    assert merged_alike(hub, named)["additional_chat_templates/tool_use.jinja"] == TEMPLATE.encode()


def test_weights_and_modules_beside_the_adapter(hub, tmp_path):
    adapter_at(hub.run)
    width = json.loads((BASE / "config.json").read_text())["hidden_size"]
    save_file({"model.norm.weight": np.full(width, 3, np.float32)}, hub.run / "non_lora_trainables.safetensors")
    kinds = {"": "Transformer", "pool": "Pooling", "2_Dense": "Dense"}
    modules = [{"path": path, "type": f"sentence_transformers.models.{kind}"} for path, kind in kinds.items()]
    write_json(hub.run / "modules.json", modules)
    write_json(hub.run / "pool/config.json", {"pooling_mode_lasttoken": True})
    write_json(hub.run / "2_Dense/config.json", {"in_features": width, "out_features": 4})
    save_file({"linear.weight": np.ones((4, width), np.float32)}, hub.run / "2_Dense/model.safetensors")
    assert {"modules.json", "pool/config.json", "2_Dense/model.safetensors"} <= merged_alike(hub).keys()
    qconvert.merge("me/run", base=BASE, output="floats", dtype="f32")
    assert set(load_file(tmp_path / "floats/model.safetensors")["model.norm.weight"]) == {3}


@pytest.mark.parametrize(
    ("name", "check"), [("adapter_model (1).safetensors", "two-versions"), ("bridge.safetensors", "unused-file")]
)
def test_a_file_that_stops_the_run_does_so_from_the_hub(hub, name, check):
    save_file({"proj.weight": np.ones((4, 4), np.float32)}, adapter_at(hub.run) / name)
    for source in ("me/run", hub.run):
        with pytest.raises(Refusal, match=check):
            qconvert.merge(source, base=BASE, output="out", dry_run=True)


def test_a_merged_folder_brings_its_update(hub):
    qconvert.merge(ADAPTER, base=BASE, output=hub.run)
    from_hub, from_disk = (qconvert.gguf(source, output="a.gguf", force=True) for source in ("me/run", hub.run))
    assert from_hub.update_kept == from_disk.update_kept == pytest.approx(1, abs=0.1)


def test_an_unfinished_upload_is_refused_once_it_is_here(hub):
    weights = shutil.copytree(BASE, hub.run) / "model.safetensors"
    content = weights.read_bytes()
    weights.write_bytes(content[: len(content) * 9 // 10].ljust(len(content), b"\0"))
    with pytest.raises(Refusal, match="unfinished-file"):
        qconvert.dequantize("me/run", output="out")
