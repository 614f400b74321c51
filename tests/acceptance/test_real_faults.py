"""Faults with nothing patched: signals from outside, at random times, and drives that are really full or read-only."""

import json
import os
import random
import shutil
import signal
import subprocess
import sys
import time

import numpy as np
import pytest
from safetensors.numpy import save_file

from qconvert.engine.publish.stage import is_cut_short
from tests.support.command_line import INPUTS, copy_inputs, spawn
from tests.support.trees import snapshot

QCONVERT = [sys.executable, "-m", "qconvert"]
JOB = ["merge", *INPUTS, "--max-shard-size", "40MB", "-o", "out", "--force"]


@pytest.fixture
def home(tmp_path, monkeypatch):
    monkeypatch.chdir(copy_inputs(tmp_path))
    return tmp_path


@pytest.fixture
def large_home(tmp_path, monkeypatch):
    """200 MB of weights, so that writing lasts long enough to be struck."""
    monkeypatch.chdir(tmp_path)
    for name in ("base", "adapter"):
        (tmp_path / name).mkdir()
    numbers, layers = np.random.default_rng(0), [f"layers.{index}.proj" for index in range(12)]
    weights = numbers.standard_normal((2048, 2048), np.float32)
    save_file({f"{layer}.weight": weights for layer in layers}, "base/model.safetensors")
    factors = {"A": weights[:4].copy(), "B": weights[:, :4].copy()}
    updates = {f"base_model.model.{layer}.lora_{side}.weight": factors[side] for layer in layers for side in "AB"}
    save_file(updates, "adapter/adapter_model.safetensors")
    (tmp_path / "base/config.json").write_text(json.dumps({"model_type": "plain", "dtype": "float32"}))
    settings = {"peft_type": "LORA", "r": 4, "lora_alpha": 4, "target_modules": ["proj"]}
    (tmp_path / "adapter/adapter_config.json").write_text(json.dumps(settings))
    yield tmp_path
    shutil.rmtree(tmp_path)


def runs(home):
    """A new folder is written beside its place, and an existing one inside."""
    return [run for folder in (home, home / "out") for run in folder.glob(".qconvert-partial-*/run-*")]


def writing(home):
    """A run, from the moment that it has begun to write weights."""
    earlier = set(runs(home))
    options = {"stdout": subprocess.DEVNULL, "stderr": subprocess.PIPE, "text": True}
    process = subprocess.Popen(
        [*QCONVERT, *JOB], preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL), **options
    )
    while not any(any(run.glob("new/**/model-*")) for run in set(runs(home)) - earlier):
        assert process.poll() is None, process.stderr.read()
        time.sleep(0.002)
    return process


@pytest.mark.parametrize(("name", "count"), [("SIGKILL", 20), ("SIGINT", 3), ("SIGTERM", 3)])
def test_a_signal_at_random_times(large_home, name, count):
    with writing(large_home) as process:
        started = time.monotonic()
    seconds, new = time.monotonic() - started, snapshot(large_home)
    assert spawn(*JOB, "--weight", "0.5").status == 0
    old, times, struck = snapshot(large_home), random.Random(name), 0
    while struck < count:
        with writing(large_home) as process:
            time.sleep(times.uniform(0, seconds))
            process.send_signal(signal.Signals[name])
            said = process.stderr.read()
        state = snapshot(large_home)
        if name == "SIGKILL":
            state = {path: digest for path, digest in state.items() if ".qconvert-partial" not in path}
        assert "Traceback" not in said
        if state == new or is_cut_short(large_home / "out"):  # the signal came too late, or between the renames
            seconds *= 0.8
            assert spawn(*JOB, "--weight", "0.5").status == 0 and snapshot(large_home) == old
        else:
            assert state == old and (name == "SIGKILL" or "error[interrupted]" in said)
            struck += 1
    assert spawn(*JOB).status == 0 and snapshot(large_home) == new


def test_runs_that_start_together_leave_one_whole_output(large_home):
    wholes = []
    for weight in "123":
        assert spawn(*JOB, "--weight", weight).status == 0
        wholes.append(snapshot(large_home))
    processes = [
        subprocess.Popen([*QCONVERT, *JOB, "--weight", w, "-q"], stderr=subprocess.PIPE, text=True) for w in "123"
    ]
    said = [process.communicate()[1] for process in processes]
    assert [text for text in said if "error" in text and "output-busy" not in text] == []
    assert snapshot(large_home) in [
        whole for whole, process in zip(wholes, processes, strict=True) if not process.returncode
    ]


def on_a_drive(options, script):
    """Run a shell script that has a tmpfs of its own at `drive`, and `q` for qconvert with its inputs."""
    os.mkdir("drive")
    setup = f'q() {{ "$0" -m qconvert "$@" {" ".join(INPUTS)}; }}; mount -t tmpfs -o {options} tmpfs drive && '
    command = ["unshare", "--map-root-user", "--mount", "sh", "-c", setup + script, sys.executable]
    return subprocess.run(command, capture_output=True, text=True)


def test_a_drive_that_is_too_small_for_a_second_copy(home):
    done = on_a_drive(
        "size=4m", "q merge -o drive/out && cp -a drive before; q merge -o drive/out --force; cp -a drive after"
    )
    assert "error[disk-full]: not enough space" in done.stderr
    assert snapshot(home / "before") == snapshot(home / "after") != {}


def test_a_drive_that_fills_during_the_run(large_home):
    fill = "until ls drive/.qconvert-*/run-*/new >/dev/null 2>&1; do sleep 0.01; done; fallocate -l 60m drive/other"
    done = on_a_drive("size=230m", f"{{ ({fill}) & q merge -o drive/out; wait; ls -A drive; }}")
    assert "error[disk-full]: cannot write `drive/out`: No space left" in done.stderr and done.stdout == "other\n"


def test_a_read_only_drive(home):
    done = on_a_drive("ro", "q gguf -o drive/out.gguf")
    assert done.returncode == 2 and "error[output-not-writable]" in done.stderr


def test_a_mount_point_as_the_output(home):
    done = on_a_drive(
        "size=20m", "q merge -o drive --weight 2 && q merge -o drive --force && q verify drive && ls -A drive"
    )
    assert done.returncode == 0, done.stderr
    assert "model.safetensors" in done.stdout and "partial" not in done.stdout


def test_a_full_drive_under_the_kernel_cache(home):
    done = on_a_drive("size=4k", "export NUMBA_CACHE_DIR=drive/cache && q merge -o out")
    assert done.returncode == 0, done.stderr
