"""Importance matrices that the real `llama-imatrix` wrote, and damaged ones."""

import contextlib
import struct

import gguf as package
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from qconvert.base.errors import Refusal
from qconvert.commands.gguf import gguf
from qconvert.core.views import zeros
from qconvert.formats.gguf_reader import read_gguf
from qconvert.formats.imatrix import read_imatrix
from tests.support import tiny
from tests.support.ggml import ggml_encode
from tests.support.ggufs import package_types, package_values, write_with_package
from tests.support.references import GOLDEN, run_llama
from tests.support.tiny_tokenizers import TEXT

BASE = GOLDEN / "tiny" / "base"


def calibrate(base, folder, *options):
    """The model's f32 file and its imatrix in both formats, in `folder`."""
    gguf(base, output=folder / "f32.gguf", outtype="f32")
    (folder / "text.txt").write_text(TEXT, "utf-8")
    for kind in ("gguf", "dat"):
        files = ["-m", folder / "f32.gguf", "-f", folder / "text.txt", "-o", folder / f"imatrix.{kind}"]
        run_llama("llama-imatrix", *files, "--output-format", kind, "-c", 64, "-b", 64, "-t", 1, "--no-ppl", *options)
    return folder


@pytest.fixture(scope="module")
def dense(tmp_path_factory):
    return calibrate(BASE, tmp_path_factory.mktemp("private"), "--process-output")


@pytest.fixture(scope="module")
def experts(tmp_path_factory):
    return calibrate(tiny.model("qwen3-moe").float, tmp_path_factory.mktemp("experts"), "--process-output")


@pytest.mark.parametrize("kind", ["gguf", "dat"])
@pytest.mark.parametrize("model", ["dense", "experts"])
def test_the_weights_are_those_that_llama_quantize_uses(request, tmp_path, model, kind):
    """ggml's encoder, given our reading of the file, writes `llama-quantize`'s bytes."""
    folder = request.getfixturevalue(model)
    run_llama(
        "llama-quantize", "--imatrix", folder / f"imatrix.{kind}", folder / "f32.gguf", tmp_path / "q.gguf", "q4_0", 1
    )
    theirs = {tensor.name: tensor for tensor in package.GGUFReader(tmp_path / "q.gguf").tensors}
    tensors = read_gguf(folder / "f32.gguf").tensors
    importance = read_imatrix(folder / f"imatrix.{kind}").importance(tensors)
    assert {len(weights) for weights in importance.values()} == ({1, 4} if model == "experts" else {1})
    for name, weights in importance.items():
        if (dtype := theirs[name].tensor_type.name) != "F32":
            matrices = tensors[name].array().reshape(len(weights), -1, weights.shape[1])
            data = [ggml_encode(matrix, dtype, row) for matrix, row in zip(matrices, weights, strict=True)]
            assert np.concatenate(data).tobytes() == theirs[name].data.tobytes(), name


@pytest.mark.parametrize("outtype", ["q4_k_m", "iq4_xs", "q4_0"])
def test_an_imatrix_lowers_the_weighted_error(dense, tmp_path, outtype):
    gguf(BASE, output=tmp_path / "plain.gguf", outtype=outtype)
    report = gguf(BASE, output=tmp_path / "weighted.gguf", outtype=outtype, imatrix=dense / "imatrix.gguf")
    assert not any("imatrix" in note for note in report.notes)
    want, weights = package_values(dense / "f32.gguf"), read_imatrix(dense / "imatrix.gguf").values

    def error(name):
        got = package_values(tmp_path / name)
        return sum(((got[key] - want[key]) ** 2 * row).sum() for key, row in weights.items())

    assert error("weighted.gguf") < 0.99 * error("plain.gguf")


@pytest.mark.parametrize("kind", ["gguf", "dat"])
def test_the_record_is_llama_quantizes_without_its_paths(dense, tmp_path, kind):
    imatrix = dense / f"imatrix.{kind}"
    gguf(BASE, output=tmp_path / "ours.gguf", outtype="q4_0", imatrix=imatrix)
    run_llama("llama-quantize", "--imatrix", imatrix, dense / "f32.gguf", tmp_path / "theirs.gguf", "q4_0", 1)
    ours, theirs = (read_gguf(tmp_path / f"{name}.gguf").metadata for name in ("ours", "theirs"))
    want = {key: theirs[key] for key in theirs if key.startswith("quantize.")}
    want |= {"quantize.imatrix.file": imatrix.name, "quantize.imatrix.dataset": "text.txt"}
    assert {key: ours[key] for key in ours if key.startswith("quantize.")} == want
    assert package_types(tmp_path / "ours.gguf") == package_types(tmp_path / "theirs.gguf")
    assert dense.name.encode() not in (tmp_path / "ours.gguf").read_bytes()


def test_the_imatrix_is_never_the_output(dense):
    with pytest.raises(Refusal, match="input"):
        gguf(BASE, output=dense / "imatrix.gguf", outtype="q4_0", imatrix=dense / "imatrix.gguf", force=True)


def test_a_model_is_no_imatrix(dense):
    with pytest.raises(Refusal, match="not an importance matrix"):
        read_imatrix(dense / "f32.gguf")


def dat(entries, calls=2):
    records = (
        struct.pack(f"<i{len(name)}sii{len(values)}f", len(name), name.encode(), calls, len(values), *values)
        for name, values in entries.items()
    )
    return struct.pack("<i", len(entries)) + b"".join(records)


def test_gaps_and_strangers_are_reported(tmp_path):
    (tmp_path / "i.dat").write_bytes(dat({"blk.0.attn_q.weight": [1] * 256, "blk.7.attn_q.weight": [1] * 256}))
    notes = gguf(BASE, output=tmp_path, outtype="q8_0,q4_0", imatrix=tmp_path / "i.dat", dry_run=True).notes
    assert "q8_0: the imatrix has no effect on this type" in notes
    assert any(note.startswith("q4_0: the imatrix lacks `blk.{0..1}.attn_k.weight`") for note in notes)
    assert any(note.endswith("has no `blk.7.attn_q.weight`") for note in notes)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "ends early"),
        (b"some calibration text", "not an importance matrix"),
        (dat({}), "no entries"),
        (dat({"a": [1, 2]})[:-1], "ends early"),
        (dat({"a": [1, 2]}, calls=-1), "the count at byte 9"),
        (dat({"a": [1, float("nan")]}), "non-finite values for `a`"),
        (dat({"a": [1, -1]}), "negative"),
        (dat({"a": [1, 2, 3]}), "does not fit `a`"),
        (dat({"a": []}), "does not fit `a`"),
        (dat({"b": [1, 2]}), "covers none"),
    ],
)
def test_a_bad_file_is_refused(tmp_path, content, message):
    (tmp_path / "i.dat").write_bytes(content)
    with pytest.raises(Refusal, match=message):
        read_imatrix(tmp_path / "i.dat").importance({"a": zeros((5, 2))})


def with_experts(path):
    parts = {"a.in_sum2": [[4, 8], [0, 0]], "a.counts": [[4], [0]]}
    return write_with_package(path, tensors={name: (np.array(values, "f4"), "F32") for name, values in parts.items()})


def test_an_expert_that_saw_no_token_weighs_its_inputs_alike(tmp_path):
    importance = read_imatrix(with_experts(tmp_path / "i.gguf")).importance({"a": zeros((2, 5, 2))})
    assert importance["a"].tolist() == [[1, 2], [1, 1]]


@settings(max_examples=300)
@given(st.booleans(), st.dictionaries(st.integers(0, 255), st.integers(0, 255), min_size=1, max_size=4))
def test_a_corrupted_file_is_refused_or_gives_usable_weights(tmp_path_factory, is_old, changes):
    path = tmp_path_factory.getbasetemp() / "corrupted.imatrix"
    data = bytearray(
        dat({"a": [1, 2, 3, 4]}) + struct.pack("<ii3s", 7, 3, b"a/b") if is_old else with_experts(path).read_bytes()
    )
    for index, byte in changes.items():
        data[index % len(data)] = byte
    path.write_bytes(data)
    with contextlib.suppress(Refusal):
        imatrix = read_imatrix(path)
        assert "/" not in imatrix.metadata().get("quantize.imatrix.dataset", "")
        weights = imatrix.importance({"a": zeros((2, 5, 2))})["a"]
        assert (weights.shape, weights.dtype) == ((2, 2), np.float32)
        assert (np.isfinite(weights) & (weights >= 0)).all()
