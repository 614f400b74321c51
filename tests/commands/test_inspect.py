import re
import subprocess

import pytest

import qconvert
from tests.support import full_size, tiny
from tests.support.references import GOLDEN, llama_program
from tests.support.spoil import ADAPTER, BASE, INPUTS, copy, edit_json, load_arrays


def test_a_packed_folder_counts_its_true_parameters():
    model = tiny.model("llama")
    arrays = load_arrays(model.float / "model.safetensors")
    linear = sum(array.size for name, array in arrays.items() if "_proj" in name)
    total = sum(array.size for array in arrays.values())
    report = qconvert.inspect(model.nf4)
    assert (report.kind, report.family, report.parameters) == ("model", "llama", total)
    assert report.parameters_by_type == {"nf4": linear, "BF16": total - linear}
    assert "<|eot_id|>" in report.stop_tokens and "<|eot_id|>" in report.chat_template


@pytest.mark.parametrize(
    ("name", "packing"),
    [
        ("awq", "awq int4"),
        ("gptq-v2", "gptq int4"),
        ("fp8-block", "fp8"),
        ("ct-int8", "compressed-tensors int8"),
        ("mlx-int4", "mlx int4"),
        ("mxfp4", "mxfp4"),
    ],
)
def test_each_packing_is_named(name, packing):
    assert packing in qconvert.inspect(GOLDEN / "packings" / name).parameters_by_type
    (finding,) = qconvert.verify(GOLDEN / "packings" / name).findings
    assert (finding.check, finding.found) == ("still-packed", packing)


def test_an_adapter():
    facts = qconvert.inspect(ADAPTER).adapter
    assert (facts.ranks, facts.alpha, facts.saved_whole) == ([4], 8, [])
    assert facts.targets == ["down_proj", "gate_proj", "k_proj", "o_proj", "q_proj", "up_proj", "v_proj"]
    assert "experts.gate_up_proj" in qconvert.inspect(tiny.model("qwen3-moe").adapter).adapter.targets


def test_an_adapter_has_the_outputs_of_a_base_that_is_here():
    model = tiny.model("llama")
    report = qconvert.inspect(model.adapter)
    assert (report.family, report.output_bytes) == ("llama", qconvert.inspect(model.nf4).output_bytes)


def test_sizes_are_those_of_the_real_outputs(tmp_path):
    sizes = qconvert.inspect(BASE).output_bytes
    for variant in qconvert.gguf(
        BASE, output=tmp_path, outtype=["f16", "q8_0", "q4_k_m", "q2_k"], dry_run=True
    ).variants:
        assert sizes[f"gguf {variant.name}"] == pytest.approx(variant.bytes, abs=20_000)
    qconvert.dequantize(BASE, output=tmp_path / "f32", dtype="f32")
    assert sizes["merge f32"] == pytest.approx((tmp_path / "f32" / "model.safetensors").stat().st_size, abs=1000)


def test_a_bundle_has_its_folders_parameters(tmp_path):
    qconvert.ollama(output=tmp_path / "bundle", **INPUTS)
    report = qconvert.inspect(tmp_path / "bundle")
    assert (report.kind, report.parameters) == ("bundle", qconvert.inspect(BASE).parameters)
    assert list(report.parameters_by_type) == ["Q8_0", "F32"]


@pytest.mark.parametrize("kind", ["llama", "gemma3", "gemma4", "gemma4-ple", "qwen35"])
def test_the_cache_is_the_size_that_llama_cpp_allocates(kind, tmp_path):
    folder, path = tiny.model(kind).float, tmp_path / "model.gguf"
    qconvert.gguf(folder, output=path)
    command = [llama_program("llama-bench"), "-m", path, "-p", "0", "-n", "1", "-d", "2047", "-r", "1", "-t", "1", "-v"]
    log = subprocess.run([*command, "-fa", "1"], capture_output=True, errors="replace", timeout=300).stderr
    allocated = sum(map(float, re.findall(r"KV buffer size = +([\d.]+) MiB", log))) * 2**20
    caches = {qconvert.inspect(source, context=2048).serving.kv_cache for source in (folder, path)}
    assert list(caches) == [pytest.approx(allocated, rel=0.01)]


def test_gemma_4_31b_has_its_published_size(tmp_path):
    report = qconvert.inspect(full_size.write_sparse_gemma4(tmp_path / "31b"))
    assert round(report.parameters / 1e9, 1) == 30.7
    assert report.output_bytes["gguf q4_k_m"] / 2**30 == pytest.approx(17.39, abs=0.02)


def test_another_family_gets_what_can_be_told(tmp_path):
    folder = copy(BASE, tmp_path)
    edit_json(folder / "config.json", model_type="other")
    report = qconvert.inspect(folder)
    assert list(report.output_bytes) == ["merge bf16", "merge f16", "merge f32"]
    assert (report.serving.kv_cache, "no GGUF sizes" in report.notes[0]) == (
        qconvert.inspect(BASE).serving.kv_cache,
        True,
    )


def test_a_damaged_model_is_refused(tmp_path):
    (copy(BASE, tmp_path) / "model.safetensors").write_bytes(b"")
    with pytest.raises(qconvert.Refusal, match="cut short"):
        qconvert.inspect(tmp_path / "copy")
