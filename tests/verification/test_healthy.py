"""No false alarms: on what transformers, llama.cpp and qconvert write, for every family."""

import pytest

import qconvert
from tests.support import converter, tiny
from tests.support.references import llama_source, run_llama
from tests.support.spoil import copy, edit_json, edit_weights, found


def alarms(report):
    return [str(finding) for finding in report.findings]


@pytest.mark.parametrize("kind", tiny.KINDS)
def test_float_folders_and_adapters_pass(kind):
    model = tiny.model(kind)
    report = qconvert.verify(model.float)
    assert (alarms(report), report.not_checked, report.kind) == ([], [], "model")
    assert alarms(qconvert.verify(model.adapter, base=model.nf4)) == []


@pytest.mark.parametrize("kind", tiny.KINDS)
def test_our_outputs_prove_merged(kind, tmp_path):
    model = tiny.model(kind)
    inputs = {"base": model.nf4, "adapters": [model.adapter]}
    qconvert.merge(output=tmp_path / "folder", **inputs)
    qconvert.gguf(output=tmp_path / "model.gguf", outtype="q4_k_m", **inputs)
    qconvert.ollama(output=tmp_path / "bundle", **inputs)
    for name in ("folder", "model.gguf", "bundle"):
        report = qconvert.verify(tmp_path / name, **inputs)
        assert (alarms(report), report.merge.verdict) == ([], "merged"), name
        assert report.update_kept == pytest.approx(1, abs=0.02)


@pytest.mark.parametrize("kind", ["gemma3", "gemma4-ple", "qwen35"])
def test_our_projectors_prove_merged(kind, tmp_path):
    model = tiny.model(kind)
    inputs = {"base": model.nf4, "adapters": [model.tower_adapter]}
    qconvert.gguf(output=tmp_path / "model.gguf", **inputs)
    (projector,) = tmp_path.glob("*mmproj*")
    report = qconvert.verify(projector, **inputs)
    assert (alarms(report), report.merge.verdict) == ([], "merged")
    assert "projector" in report.description


@pytest.fixture(scope="module")
def converted(tmp_path_factory):
    """Folders, and the bf16 files that llama.cpp's converter makes of them, in one run."""
    root = tmp_path_factory.mktemp("converted")
    rules = {"llama": "llama-bpe", "gemma3": None, "gemma4-ple": None, "qwen35": "qwen35", "mixtral": None}
    folders = {kind: copy(tiny.model(kind).float, root / kind) for kind in (*rules, "gpt2")}
    edit_json(folders["gemma4-ple"] / "tokenizer_config.json", sot_token="<|turn>", eot_token="<turn|>")  # as released
    # The converter's own mistakes.
    folders["no-mtp"] = edit_weights(
        copy(tiny.model("qwen35").float, root / "no-mtp"),
        lambda arrays: {name: array for name, array in arrays.items() if not name.startswith("mtp.")},
    )
    folders["unlisted-markers"] = copy(tiny.model("gemma3").float, root / "unlisted-markers")
    edit_json(folders["unlisted-markers"] / "tokenizer_config.json", added_tokens_decoder=None)  # transformers 5
    rules |= {"gpt2": "gpt-2", "no-mtp": "qwen35", "unlisted-markers": None}
    jobs = [(folders[kind], root / f"{kind}.gguf", ["--outtype", "bf16"], pre) for kind, pre in rules.items()]
    return {kind: (folders[kind], path) for kind, path in zip(rules, converter.convert_all(jobs), strict=True)}


@pytest.mark.parametrize("kind", ["llama", "gemma3", "gemma4-ple", "qwen35", "mixtral", "gpt2"])
def test_llama_cpps_own_files_pass(converted, kind, tmp_path):
    folder, path = converted[kind]
    run_llama("llama-quantize", path, tmp_path / "quantized.gguf", "q4_0", 1)
    for file in (path, tmp_path / "quantized.gguf"):
        assert alarms(qconvert.verify(file, base=folder)) == []


@pytest.mark.parametrize(
    ("kind", "check"), [("no-mtp", "mtp-without-tensors"), ("unlisted-markers", "marker-not-control")]
)
def test_the_converters_own_mistakes_do_not(converted, kind, check):
    assert found(converted[kind][1]) == [check]


def test_llama_cpps_vocabularies_pass():
    paths = sorted((llama_source() / "models").glob("ggml-vocab-*.gguf"))
    assert len(paths) > 10
    for path in paths:
        report = qconvert.verify(path, quick=True)
        assert (alarms(report), "only the vocabulary" in report.description) == ([], True), path.name
