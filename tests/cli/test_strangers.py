"""Models come from strangers, and outputs go to them: what must not get in or out, for each output."""

import json
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from tests.support.command_line import INPUTS, OUTPUTS, invoke
from tests.support.trees import snapshot

SECRET = "hf_" + "s3cret" * 6

pytestmark = pytest.mark.parametrize("command", OUTPUTS)


def edit(name, **changes):
    Path(name).write_text(json.dumps(json.loads(Path(name).read_bytes()) | changes))


def refused(command, home):
    before = snapshot(home)
    run = invoke(command, *INPUTS, "-o", OUTPUTS[command])
    assert run.status == 2 and snapshot(home) == before
    return run.err


def test_no_stray_file_token_or_local_path_gets_out(home, command):
    strays = ["token", ".env", ".git/config", "optimizer.pt", "training_args.bin", "trainer_state.json", "train.py"]
    for path in (home / folder / name for folder in ("base", "adapter") for name in strays):
        path.parent.mkdir(exist_ok=True)
        path.write_text(json.dumps({"key": SECRET}))
    edit("base/config.json", _name_or_path=str(home / "base"), use_auth_token=SECRET)
    edit("base/tokenizer_config.json", name_or_path=str(home / "base"), token=SECRET, vocab_file=str(home / "vocab"))
    edit("adapter/adapter_config.json", base_model_name_or_path=str(home / "base"))
    assert invoke(command, home / "adapter", "-o", home / "published" / OUTPUTS[command]).status == 0
    written = [path for path in (home / "published").rglob("*") if path.is_file()]
    assert written
    for path in written:
        assert SECRET.encode() not in path.read_bytes() and home.name.encode() not in path.read_bytes(), path


def test_a_model_s_own_code_is_not_run(home, command):
    (home / "base/modeling.py").write_text(f"open({str(home / 'ran')!r}, 'w')")
    edit("base/config.json", auto_map={"AutoConfig": "modeling.Config", "AutoModelForCausalLM": "modeling.Model"})
    assert invoke(command, *INPUTS, "-o", OUTPUTS[command]).status == 0
    assert not (home / "ran").exists()


def test_an_index_cannot_leave_its_folder(home, command):
    (home / "base/model.safetensors").rename(home / "private.safetensors")
    index = {"weight_map": {"model.norm.weight": "../private.safetensors"}}
    (home / "base/model.safetensors.index.json").write_text(json.dumps(index))
    assert "../private.safetensors" in refused(command, home)


@pytest.mark.parametrize("value", [np.nan, 1e38])
def test_a_value_that_cannot_be_stored_is_refused_by_name(home, command, value):
    path = home / "adapter/adapter_model.safetensors"
    tensors = load_file(path)
    for name in tensors:
        if "layers.1.mlp.up_proj" in name:
            tensors[name] = np.full_like(tensors[name], value)
    save_file(tensors, path)
    message = refused(command, home)
    assert "1.mlp.up_proj" in message or "blk.1.ffn_up" in message
