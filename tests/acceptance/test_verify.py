"""`verify` on real models, and on a 31B model's headers."""

import subprocess
import sys

import pytest

import qconvert
from qconvert.core.plan import Entry
from qconvert.formats import gguf_writer
from qconvert.formats.gguf_reader import read_gguf
from qconvert.models.loading import open_checkpoint
from qconvert.outputs.gguf import mapping, mix
from tests.support import converter, full_size
from tests.support.references import CACHE, ROOT, llama_source, run_llama
from tests.support.spoil import found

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
    model = mapping.language_model(open_checkpoint(folder, "31b"))
    metadata = {"general.architecture": model.architecture, **model.metadata}
    metadata |= {key: value for key, value in vocabulary.encoded.items() if key.startswith("tokenizer.")}
    types = mix.choose_types(model.tensors, metadata, "q4_k_m").types
    file = gguf_writer.weight_file("model.gguf", [Entry(n, model.tensors[n], t) for n, t in types.items()], metadata)
    with (root / file.name).open("wb") as sink:
        sink.write(file.header)
        sink.truncate(file.nbytes)
    return folder, root / file.name


def test_headers_of_a_31b_model(tmp_path):
    for path in write_full_size(tmp_path):
        assert qconvert.verify(path, quick=True).ok
        assert round(qconvert.inspect(path).parameters / 1e8) == 307
