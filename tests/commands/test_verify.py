"""The three reading commands from outside: exit codes, JSON, start-up, and input of any shape."""

import contextlib
import json
import subprocess
import sys
from dataclasses import asdict

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import qconvert
from qconvert.formats.gguf_reader import read_gguf
from tests.support.spoil import ADAPTER, BASE, INPUTS, copy, edit_gguf, edit_json


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    root = tmp_path_factory.mktemp("made")
    qconvert.merge(output=root / "folder", **INPUTS)
    qconvert.gguf(output=root / "model.gguf", **INPUTS)
    return root


def command(*arguments):
    done = subprocess.run([sys.executable, "-m", "qconvert", *arguments, "--json"], capture_output=True, timeout=120)
    return done.returncode, json.loads(done.stdout or "null")


def test_exit_codes_and_json(made, tmp_path):
    status, report = command("verify", made / "model.gguf", "--base", BASE, "--adapter", ADAPTER)
    assert (status, report["ok"], report["findings"], round(report["update_kept"], 2)) == (0, True, [], 1)
    status, report = command("verify", BASE, "--quick")
    assert (status, report["ok"], report["update_kept"]) == (1, False, None)
    assert report["findings"][0].keys() >= {"check", "severity", "message", "hint"}
    assert command("verify", tmp_path)[0] == 2


def test_headers_alone_load_no_kernels(made):
    script = (
        "import sys, qconvert\n"
        "for path in sys.argv[1:]: qconvert.inspect(path), qconvert.verify(path, quick=True)\n"
        "print([name for name in ('numba', 'torch', 'huggingface_hub') if name in sys.modules])"
    )
    paths = [BASE, ADAPTER, made / "folder", made / "model.gguf"]
    assert subprocess.check_output([sys.executable, "-c", script, *paths], text=True, timeout=120).strip() == "[]"


def test_a_file_stands_for_its_folder(made):
    assert qconvert.verify(made / "folder" / "model.safetensors") == qconvert.verify(made / "folder")


def test_progress_reaches_the_total(made):
    calls = []
    qconvert.verify(made / "model.gguf", progress=lambda *call: calls.append(call))
    assert calls[-1] == (total := sum(t.nbytes for t in read_gguf(made / "model.gguf").tensors.values()), total)


def test_settings_that_training_changed_must_arrive(made, tmp_path):
    adapter = copy(ADAPTER, tmp_path)
    config = json.loads((BASE / "config.json").read_text())
    config["rope_parameters"]["rope_theta"] *= 4
    (adapter / "config.json").write_text(json.dumps(config))
    inputs = {"base": BASE, "adapters": [adapter]}
    for stale in ("folder", "model.gguf"):
        assert qconvert.verify(made / stale, **inputs).findings[0].check == "trained-config-lost"
    qconvert.merge(output=tmp_path / "out", **inputs)
    assert qconvert.verify(tmp_path / "out", **inputs).findings == []


def test_what_cannot_be_verified_is_refused(made, tmp_path):
    (tmp_path / "a.gguf").touch()
    (tmp_path / "b.gguf").touch()
    with pytest.raises(qconvert.Refusal, match="several GGUF"):
        qconvert.verify(tmp_path)
    with pytest.raises(qconvert.Refusal, match="does not exist"):
        qconvert.verify(made / "folder", base=tmp_path / "gone", adapters=[ADAPTER])
    with pytest.raises(qconvert.Refusal, match="leave out `--run`"):
        qconvert.verify(made / "model.gguf", run=True)


def read_every_way(path, healthy):
    """Each command reports or refuses, and a report is valid JSON."""
    calls = (
        lambda: qconvert.verify(path, quick=True, **INPUTS),
        lambda: qconvert.inspect(path),
        lambda: qconvert.diff(path, healthy),
    )
    for call in calls:
        with contextlib.suppress(qconvert.Refusal):
            json.dumps(asdict(call()), allow_nan=False)


ODD = [
    None,
    0,
    3,
    2**32 - 1,
    True,
    1.5,
    float("nan"),
    "",
    "clip",
    "adapter",
    "gemma4",
    "qwen35",
    [],
    [1, 0],
    ["a"],
    [0.5],
]


@settings(max_examples=120)
@given(data=st.data())
def test_no_gguf_metadata_gives_a_traceback(made, data):
    source = made / "model.gguf"
    model = read_gguf(source)
    keys = data.draw(
        st.dictionaries(st.sampled_from(sorted(model.metadata)), st.sampled_from(ODD), min_size=1, max_size=3)
    )
    arrays = st.sampled_from(
        [None, *(np.zeros(shape, np.float32) for shape in ((), (0,), (0, 256), (256,), (2, 3, 256)))]
    )
    tensors = data.draw(st.dictionaries(st.sampled_from(sorted(model.tensors)), arrays, max_size=1))
    read_every_way(edit_gguf(source, made / "odd.gguf", keys, tensors), made / "folder")


@settings(max_examples=120)
@given(data=st.data())
def test_no_config_gives_a_traceback(made, data):
    folder = made / "odd" / "copy" if (made / "odd").exists() else copy(made / "folder", made / "odd")
    for name in ("config.json", "generation_config.json", "tokenizer_config.json"):
        (folder / name).write_bytes(text := (made / "folder" / name).read_bytes())
        keys = st.sampled_from([*json.loads(text), "text_config", "quantization_config", "mtp_num_hidden_layers"])
        edit_json(
            folder / name, **data.draw(st.dictionaries(keys, st.sampled_from([*ODD, -1, 10**30, {}]), max_size=2))
        )
    read_every_way(folder, made / "model.gguf")
