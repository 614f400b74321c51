"""Real weights and real QLoRA adapters: the encoders' error beside ggml's, and the update kept in every type."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from huggingface_hub import hf_hub_download

import qconvert
from qconvert.formats.safetensors import read_header
from qconvert.outputs.gguf import mix
from tests.kernels.test_encode import SEARCHED
from tests.support.ggml import ggml_encode, our_encode, reference_decode
from tests.support.kept import Yardstick
from tests.support.references import CACHE, ROOT, run_llama

QUANTIZED = [outtype for outtype in mix.OUTTYPES if "q" in outtype]


def real_matrices():
    """Every kind of matrix from two models' first, middle and last layers, in runs of 768."""
    for repo, layers in (("HuggingFaceTB/SmolLM2-135M-Instruct", (0, 15, 29)), ("openai-community/gpt2", (0, 6, 11))):
        for name, tensor in read_header(Path(hf_hub_download(repo, "model.safetensors")))[0].items():
            if len(tensor.shape) == 2 and ("embed" in name or "wte" in name or any(f".{n}." in name for n in layers)):
                matrix = tensor.array().T if ".c_" in name else tensor.array()
                yield name, np.ascontiguousarray(matrix.reshape(-1, 768)[:256])


@pytest.mark.parametrize("has_importance", [False, True])
@pytest.mark.parametrize("kind", SEARCHED)
def test_no_real_matrix_has_more_error_than_with_ggml(kind, has_importance):
    importance = np.exp(np.random.default_rng(5).normal(size=768)).astype(np.float32) if has_importance else None
    ratios = {}
    for name, values in real_matrices():
        results = our_encode(values, kind, importance), ggml_encode(values, kind, importance)
        ours, theirs = (
            ((reference_decode(data, kind) - values) ** 2 * (importance if has_importance else 1)).sum()
            for data in results
        )
        ratios[name] = ours / theirs
    print(f"{kind}: mean {np.mean(list(ratios.values())):.3f}, worst {max(ratios.values()):.3f}")
    assert max(ratios.values()) <= 1, max(ratios, key=ratios.get)


@pytest.mark.parametrize(("run", "base"), [("facts", "SmolLM2-135M-Instruct-nf4"), ("gpt2-records", "gpt2-nf4")])
def test_every_type_keeps_a_real_update(tmp_path, run, base):
    study = CACHE / "study"
    subprocess.run([sys.executable, ROOT / "scripts" / "studies" / "train.py", study, run], check=True)
    yardstick = Yardstick(tmp_path, study / base, adapters=[study / run])
    qconvert.merge(study / base, adapters=[study / run], output=tmp_path / "merged")
    qconvert.merge(study / base, adapters=[study / run], output=tmp_path / "foreign", keep_update=False)
    qconvert.gguf(tmp_path / "foreign", outtype="f32", output=tmp_path / "foreign.gguf")
    in_folder, out, rows = yardstick.kept(tmp_path / "foreign.gguf"), tmp_path / "out.gguf", {}

    def kept(outtype, *source, **inputs):
        qconvert.gguf(*source, **inputs, outtype=outtype, output=out, force=True)
        return yardstick.kept(out)

    for outtype in QUANTIZED:
        run_llama("llama-quantize", tmp_path / "foreign.gguf", out, outtype)
        rows[outtype] = (
            yardstick.kept(out),
            kept(outtype, study / base, adapters=[study / run]),
            kept(outtype, tmp_path / "merged"),
            kept(outtype, tmp_path / "foreign"),
        )
        print(outtype, "ggml {:.3f}, one step {:.3f}, two {:.3f}, with no side file {:.3f}".format(*rows[outtype]))
    for ggml, one_step, two_steps, foreign in rows.values():
        assert 0.95 <= one_step <= 1.05
        assert 0.95 <= two_steps <= 1.05
        assert min(ggml, in_folder) - 0.02 <= foreign < 1.1  # what ggml inflates is not asked for
