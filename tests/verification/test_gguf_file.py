"""GGUF faults. Where a finding quotes llama.cpp's error, llama.cpp is made to give it."""

import subprocess

import gguf
import numpy as np
import pytest

import qconvert
from qconvert.core.stored import InputFile, Stored
from qconvert.formats.gguf_reader import read_gguf
from qconvert.outputs.gguf import mix
from qconvert.verification.reading import Reading
from qconvert.verification.scan import scan
from tests.support.references import llama_program, run_llama
from tests.support.spoil import INPUTS, edit_gguf, found, only_finding
from tests.verification.guarding import guard_errors

ONES = np.ones(256, np.float32)
FAULTS = {
    "missing-key": ({"llama.attention.layer_norm_rms_epsilon": None}, {}),
    "key-type": ({"llama.context_length": 4096.0}, {}),
    "missing-tensor": ({}, {"blk.1.ffn_gate.weight": None}),
    "tensor-shape": ({}, {"blk.1.attn_k.weight": np.ones((256, 256), np.float32)}),
    "extra-tensor": ({}, {"blk.2.attn_norm.weight": ONES}),
    "norm-not-f32": ({}, {"blk.0.attn_norm.weight": ONES.astype(np.float16)}),
    "tokens-exceed-rows": ({}, {"token_embd.weight": np.ones((500, 256), np.float32)}),
    "missing-pre": ({"tokenizer.ggml.pre": None}, {}),
    "token-id": ({"tokenizer.ggml.padding_token_id": 9999}, {}),
}


def llama_log(program, *arguments):
    command = [llama_program(program), *arguments]
    return subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, errors="replace", timeout=120).stderr


@pytest.mark.parametrize("check", FAULTS)
def test_each_fault_gives_its_finding_and_llama_cpps_error(healthy, tmp_path, check):
    path = edit_gguf(healthy / "model.gguf", tmp_path / "faulty.gguf", *FAULTS[check])
    finding = only_finding(path, quick=True)
    assert finding.check == check
    assert guard_errors(path) == ([check] if finding.severity == "error" else [])
    assert finding.symptom in llama_log("llama-simple", "-m", path, "-n", "1", "boats")


def test_faults_of_structure(healthy, tmp_path):
    data, path = (healthy / "model.gguf").read_bytes(), tmp_path / "model.gguf"
    pointer = b"version https://git-lfs.github.com/spec/v1\n"
    faults = {
        "truncated": data[:-99],
        "lfs-pointer": pointer,
        "not-gguf": b"<html>",
        "gguf-version": b"GGUF\1" + data[5:],
    }
    for check, content in faults.items():
        path.write_bytes(content)
        assert found(path) == found(tmp_path) == [check]
        assert only_finding(path).symptom in llama_log("llama-simple", "-m", path)


def test_a_split_model_and_its_lost_part(healthy, tmp_path):
    run_llama("llama-gguf-split", "--split-max-tensors", 8, healthy / "model.gguf", tmp_path / "part")
    parts = sorted(tmp_path.glob("part-*"))
    for path in (tmp_path, parts[1]):
        report = qconvert.verify(path, **INPUTS)
        assert (report.findings, report.merge.verdict, "in 3 parts" in report.description) == ([], "merged", True)
    parts[2].unlink()
    assert found(parts[0]) == ["gguf-split"]


@pytest.mark.parametrize("dtype", [name for name in mix.TENSOR_TYPES if "Q" in name])
def test_every_scale_that_makes_the_decoder_give_nan_is_found(tmp_path, dtype):
    """Each pair of bytes of a block in turn becomes a float16 NaN. The `gguf` package says which were scales."""
    kind = gguf.GGMLQuantizationType[dtype]
    values, size = gguf.GGML_QUANT_SIZES[kind]
    blocks = np.zeros((size // 2, size // 2), np.float16)
    np.fill_diagonal(blocks, np.nan)
    (tmp_path / "blocks").write_bytes(blocks.tobytes())
    file = InputFile(tmp_path / "blocks")
    with np.errstate(all="ignore"):
        decoded = gguf.dequantize(blocks.view(np.uint8), kind)
    is_found = [
        any(scan({"a": Stored(file, at * size, (values,), dtype)}, Reading(threads=1))) for at in range(len(blocks))
    ]
    assert is_found == np.isnan(decoded).any(axis=1).tolist()
    assert any(is_found)


def test_a_scale_that_is_not_finite(healthy, tmp_path):
    tensor = read_gguf(healthy / "model.gguf").tensors["blk.1.ffn_up.weight"]
    data = bytearray((healthy / "model.gguf").read_bytes())
    last = tensor.offset + tensor.nbytes - 34
    data[last : last + 2] = np.float16(np.nan).tobytes()
    (path := tmp_path / "model.gguf").write_bytes(data)
    finding = only_finding(path, **INPUTS)
    assert (finding.check, "`blk.1.ffn_up.weight`" in finding.message) == ("scale-not-finite", True)
    assert finding.symptom in llama_log(
        "llama-quantize", "--allow-requantize", path, tmp_path / "out.gguf", "q4_0", "1"
    )


def test_a_lora_file(tmp_path):
    qconvert.gguf(output=tmp_path / "lora.gguf", adapter_only=True, **INPUTS)
    assert (found(tmp_path / "lora.gguf"), "LoRA" in qconvert.verify(tmp_path).description) == ([], True)
    with pytest.raises(qconvert.Refusal, match="no merged weights"):
        qconvert.verify(tmp_path / "lora.gguf", **INPUTS)
    half = edit_gguf(tmp_path / "lora.gguf", tmp_path / "half.gguf", {}, {"blk.0.attn_q.weight.lora_b": None})
    assert found(half) == ["missing-tensor"]
