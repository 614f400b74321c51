"""`verify` on real models, and the cost of the reading commands at full size.

`python -m tests.acceptance.test_verify FOLDER` writes the full-size inputs there and prints the times.
"""

import subprocess
import sys
from pathlib import Path

import pytest

import qconvert
from qconvert import families, mix
from qconvert.formats import gguf_writer
from qconvert.formats.folder import open_checkpoint
from qconvert.formats.gguf_reader import read_gguf
from qconvert.plan import Entry
from tests.support import converter, full_size
from tests.support.references import CACHE, ROOT, llama_source, run_llama
from tests.support.spoil import ADAPTER, found

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
RELEASED = [
    SMOL,
    "openai-community/gpt2",
    "google/flan-t5-small",
    "google-bert/bert-base-uncased",
    "openai/whisper-tiny",
]
STUDY = CACHE / "study"
TRAINED = {"base": STUDY / "SmolLM2-135M-Instruct-nf4", "adapters": [STUDY / "facts"]}


@pytest.mark.parametrize("name", RELEASED)
def test_released_models_pass(name):
    assert found(name) == []
    assert qconvert.inspect(name).parameters > 30e6


def test_llama_cpps_files_of_a_released_model_pass(tmp_path):
    from huggingface_hub import snapshot_download

    folder = snapshot_download(SMOL, allow_patterns=["*.json", "*.txt", "model.safetensors"])
    floats = converter.convert(folder, tmp_path / "f16.gguf", "--outtype", "f16")
    run_llama("llama-quantize", floats, tmp_path / "q4_k_m.gguf", "q4_k_m")
    assert found(floats, base=SMOL) == found(tmp_path / "q4_k_m.gguf", base=SMOL) == []
    assert qconvert.diff(folder, floats, tolerance=1e-4).tensors == []


def test_verdicts_on_a_real_fine_tune(tmp_path):
    STUDY.mkdir(parents=True, exist_ok=True)
    subprocess.run([sys.executable, ROOT / "scripts" / "studies" / "train.py", STUDY, "facts"], check=True)
    folder, floats, ours, theirs = (tmp_path / name for name in ("folder", "bf16.gguf", "ours.gguf", "theirs.gguf"))
    mistakes = {
        "merged-twice": {"weights": [2]},
        "wrong-scale": {"weights": [0.3]},
        "not-merged": {"adapters": []},
        "sibling-base": {"base": SMOL},
    }
    for verdict, change in {**mistakes, "merged": {}}.items():
        options = TRAINED | change | {"force": True}
        qconvert.merge(output=folder, **options)
        qconvert.gguf(output=floats, outtype="bf16", **options)
        qconvert.gguf(output=ours, outtype="q4_k_m", **options)
        run_llama("llama-quantize", floats, theirs, "q4_k_m")
        verdicts = [qconvert.verify(path, **TRAINED).merge.verdict for path in (folder, ours, theirs)]
        assert verdicts == [verdict, verdict, "lost-in-rounding" if verdict == "merged" else verdict]
    report = qconvert.verify(folder, run=True, **TRAINED)
    print(f"logits error {report.logits_error:.4f}")
    assert (report.findings, report.logits_error < 0.05) == ([], True)


def write_full_size(root):
    """Gemma 4 31B as sparse files: a bf16 folder, and a Q4_K_M GGUF. Both have the real chat template."""
    vocabulary = read_gguf(llama_source() / "models" / "ggml-vocab-gemma-4.gguf").metadata
    folder = full_size.write_sparse_gemma4(root / "folder")
    (folder / "chat_template.jinja").write_text(vocabulary["tokenizer.chat_template"], "utf-8")
    model = families.convert(open_checkpoint(folder, "31b"))
    metadata = {"general.architecture": model.architecture, **model.metadata}
    metadata |= {key: value for key, value in vocabulary.encoded.items() if key.startswith("tokenizer.")}
    types = mix.choose_types(model.tensors, metadata, "q4_k_m").types
    file = gguf_writer.weight_file("model.gguf", [Entry(n, model.tensors[n], t) for n, t in types.items()], metadata)
    with (root / file.name).open("wb") as sink:
        sink.write(file.header)
        sink.truncate(file.nbytes)
    return folder, root / file.name


# A child's peak memory starts at its parent's, so a small process starts each command.
MEASURE = """
import resource, subprocess, sys, time
started = time.perf_counter()
subprocess.run([sys.executable, *sys.argv[1:]], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL, check=True)
usage = resource.getrusage(resource.RUSAGE_CHILDREN)
print(time.perf_counter() - started, usage.ru_utime + usage.ru_stime, usage.ru_maxrss * 1024)
"""


def cost(*command):
    """Wall seconds, processor seconds and peak bytes of a command that must succeed, on Linux."""
    return tuple(map(float, subprocess.check_output([sys.executable, "-c", MEASURE, *command]).split()))


def header_costs(paths):
    commands = (["inspect"], ["verify", "--quick"])
    return {
        (" ".join(c), path): min(cost("-m", "qconvert", *c, path) for _ in range(3)) for path in paths for c in commands
    }


def scan_costs(path):
    """Of a plain read of the weights, of start-up, and of a full `verify`."""
    read = "import sys\nfile, room = open(sys.argv[1], 'rb', 0), bytearray(1 << 20)\nwhile file.readinto(room): pass"
    start = ["-m", "qconvert", "verify", ADAPTER]
    cost(*start)  # compiles the kernel
    weights = path / "model.safetensors" if path.is_dir() else path
    cost("-c", read, weights)  # so that both find the page cache alike
    return cost("-c", read, weights), cost(*start), cost("-m", "qconvert", "verify", path)


@pytest.fixture(scope="module")
def full(tmp_path_factory):
    return write_full_size(tmp_path_factory.mktemp("31b"))


def test_headers_of_a_31b_model(full):
    """Processor time, which a busy machine does not inflate."""
    for (command, path), (_, seconds, _) in header_costs(full).items():
        assert seconds < (1 if path.is_dir() else 2), (command, path.name)


def test_a_full_verify_of_a_31b_model(full):
    for path in full:
        read, start, whole = scan_costs(path)
        print(path.name, read, start, whole)
        assert whole[1] < 1.5 * (read[1] + start[1]) and whole[2] < 1 << 30, (path.name, read, start, whole)


if __name__ == "__main__":
    inputs = write_full_size(Path(sys.argv[1]))
    rows = {f"{command} {path.name}": figures for (command, path), figures in header_costs(inputs).items()}
    for source in inputs:
        rows |= zip((f"plain read {source.name}", "start-up", f"verify {source.name}"), scan_costs(source), strict=True)
    for label, (wall, processor, peak) in rows.items():
        print(f"{label:28} {wall:6.2f} s wall {processor:6.2f} s processor {peak / 2**20:5.0f} MiB")
