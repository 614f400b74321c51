"""The outside programs that tests take their truth from. A missing one skips a test, or fails it in CI."""

import os
import subprocess
import tempfile
from pathlib import Path

import gguf
import numpy as np
import pytest

ROOT = Path(__file__).parents[2]
GOLDEN = ROOT / "golden"
# Holds `llama.cpp` and `ollama` (conda prefixes), `llama.cpp-source`, and third-party files that tests download.
CACHE = Path(os.environ.get("QCONVERT_TEST_CACHE", Path.home() / ".cache" / "qconvert-dev"))


def missing(reason):
    (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)


def _required(path, what):
    if not path.exists():
        missing(f"{what} is not installed at {path}: `scripts/install-references` installs it")
    return path


def llama_program(name):
    return _required(CACHE / "llama.cpp" / "bin" / name, "llama.cpp")


def ggml_library():
    return _required(CACHE / "llama.cpp" / "lib" / "libggml-base.so", "llama.cpp")


def llama_source():
    return _required(CACHE / "llama.cpp-source", "llama.cpp's source")


def ollama_program():
    return _required(CACHE / "ollama" / "bin" / "ollama", "Ollama")


def run_llama(name, *arguments):
    """The standard output of a llama.cpp program that must succeed."""
    command = [llama_program(name), *map(str, arguments)]
    done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, errors="replace", timeout=600)
    assert done.returncode == 0, f"{name} failed:\n{done.stderr[-3000:]}"
    return done.stdout


def llama_logits(model, prompt, *arguments):
    """llama.cpp's token ids for `prompt`, and its float32 logits at each. Control tokens are read as plain text."""
    with tempfile.TemporaryDirectory() as folder:
        out = Path(folder) / "logits.gguf"
        exact = ["-fa", "off", "-ctk", "f32", "-ctv", "f32"]  # no half precision inside attention
        small = ["-c", "512", "-t", "1", "-ngl", "0", "-fit", "off"]
        run_llama("llama-results", "-m", model, "-o", out, "-p", prompt, "--no-escape", *small, *exact, *arguments)
        data = {tensor.name: np.array(tensor.data) for tensor in gguf.GGUFReader(out).tensors}
    return data["tokens"].tolist(), data["logits"].reshape(len(data["tokens"]), -1)


def relative_error(got, want):
    """The RMS difference over the reference's RMS."""
    got, want = np.asarray(got, np.float64), np.asarray(want, np.float64)
    assert got.shape == want.shape
    return float(np.linalg.norm(got - want) / np.linalg.norm(want))
