"""Several adapters on the same tensors, one of them far smaller than the other."""

import shutil

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import qconvert
from tests.support import tiny
from tests.support.references import run_llama

MODEL = tiny.model("llama")
LARGE, SMALL = 0.1, 0.01  # weights that give updates of about 1% and 0.1%


@pytest.fixture(scope="module", params=[0.0, 0.9], ids=["unrelated", "alike"])
def adapters(request, tmp_path_factory):
    second = shutil.copytree(MODEL.adapter, tmp_path_factory.mktemp("adapters") / "dpo")
    random = np.random.default_rng(0)
    factors = load_file(second / "adapter_model.safetensors")
    for name, values in factors.items():
        if "lora_B" in name:
            other = random.normal(0, values.std(), values.shape)
            factors[name] = (request.param * values + (1 - request.param**2) ** 0.5 * other).astype(values.dtype)
    save_file(factors, second / "adapter_model.safetensors")
    return [MODEL.adapter, second]


def verified(path, adapters, **options):
    return qconvert.verify(path, base=MODEL.float, adapters=adapters, weights=[LARGE, SMALL], **options)


@pytest.mark.parametrize(
    ("weights", "verdict", "culprit"),
    [
        ([LARGE, 0], "not-merged", 1),
        ([0, SMALL], "not-merged", 0),
        ([LARGE, 2 * SMALL], "merged-twice", 1),
        ([LARGE, 0.5 * SMALL], "wrong-scale", 1),
    ],
)
def test_the_adapter_that_is_amiss_is_named(tmp_path, adapters, weights, verdict, culprit):
    inputs = {"base": MODEL.float, "adapters": adapters, "weights": weights}
    qconvert.merge(output=tmp_path / "folder", **inputs)
    qconvert.gguf(output=tmp_path / "model.gguf", outtype="q8_0", **inputs)
    for path in tmp_path.iterdir():
        report = verified(path, adapters)
        [finding] = report.findings
        assert (report.ok, report.merge.verdict, finding.check) == (False, verdict, verdict)
        assert f"`{adapters[culprit]}`" in finding.message
        assert float(finding.found.split()[0]) == pytest.approx(weights[culprit] / [LARGE, SMALL][culprit], abs=0.1)


def test_a_right_merge_passes_whoever_rounded_it(tmp_path, adapters):
    inputs = {"base": MODEL.float, "adapters": adapters, "weights": [LARGE, SMALL]}
    qconvert.merge(output=tmp_path / "kept", **inputs)
    qconvert.merge(output=tmp_path / "nearest", keep_update=False, **inputs)
    for outtype in ("f32", "q8_0", "q4_k_m"):
        qconvert.gguf(output=tmp_path / f"{outtype}.gguf", outtype=outtype, **inputs)
    run_llama("llama-quantize", tmp_path / "f32.gguf", tmp_path / "ggml.gguf", "Q6_K", 1)
    for path in tmp_path.iterdir():
        assert verified(path, adapters).ok and verified(path, adapters, quick=True).ok, path.name
    assert verified(tmp_path / "kept", adapters).merge.verdict == "merged"


def test_an_adapter_under_the_noise_is_unproven(tmp_path, adapters):
    inputs = {"base": MODEL.float, "adapters": adapters, "weights": [LARGE, 1e-5]}
    qconvert.gguf(output=tmp_path / "model.gguf", outtype="q4_0", **inputs)
    [finding] = qconvert.verify(tmp_path / "model.gguf", **inputs).findings
    assert (finding.check, finding.severity, "dpo" in finding.message) == ("merge-unproven", "warning", True)
