"""Our files against those of llama.cpp's converter and quantizer, from the same float checkpoints."""

import numpy as np
import pytest

import qconvert
from qconvert.formats.gguf_reader import read_gguf
from tests.support import converter, tiny

PRE_TOKENIZERS = {"llama3": "llama-bpe", "qwen3": "qwen2", "phi4": "gpt-4o", "gpt2": "gpt-2"}
_FOR_OLLAMA = {
    "rope.scaling.beta_fast": 32, "rope.scaling.beta_slow": 1, "rope.scaling.mscale": 1,
    "rope.scaling.mscale_all_dim": 1, "rope.scaling_beta": float(np.float32(0.1)),
}  # fmt: skip
ONLY_OURS = {"mistral3": _FOR_OLLAMA, "gemma2": {"rope.freq_base": 10000.0}}  # docs/families.md lists the differences
WITH_PROJECTOR = ["gemma3", "gemma4", "gemma4-ple", "gemma4-unified", "qwen35", "qwen35-moe"]


@pytest.fixture(scope="module")
def theirs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("converter")
    jobs = []
    for name, kind in tiny.KINDS.items():
        options = ["--no-mtp"] if name.startswith("qwen35") else []
        pre = PRE_TOKENIZERS.get(kind.tokenizer, kind.tokenizer)
        jobs.append((tiny.model(name).float, folder / f"{name}.gguf", options, pre))
    jobs += [(tiny.model(name).float, folder / f"{name}-mmproj.gguf", ["--mmproj"], None) for name in WITH_PROJECTOR]
    converter.convert_all(jobs)
    return folder


def settings(file):
    """The architecture's metadata, with what llama.cpp assumes for some absent keys."""
    prefix = file.metadata["general.architecture"] + "."
    own = {key.removeprefix(prefix): file.metadata[key] for key in file.metadata if key.startswith(prefix)}
    own = {key: np.asarray(value).tolist() for key, value in own.items()}
    if "block_count" in own:
        head_size = own["embedding_length"] // own["attention.head_count"]
        own = {"attention.key_length": head_size, "attention.value_length": head_size} | own
    return own


def assert_same_tensors(ours, theirs):
    assert {name: t.shape for name, t in ours.tensors.items()} == {name: t.shape for name, t in theirs.tensors.items()}
    for name, tensor in ours.tensors.items():
        reference = theirs.tensors[name]
        if name == "mm.input_projection.weight" and reference.dtype == "F16":  # Gemma 3's, even in an f32 file
            np.testing.assert_array_equal(tensor.array().astype(np.float16), reference.array())
            continue
        assert tensor.dtype == reference.dtype, name
        is_computed = name.endswith(("rope_freqs.weight", "ssm_a", "per_dim_scale.weight"))
        np.testing.assert_allclose(tensor.array(), reference.array(), rtol=2e-6 * is_computed, err_msg=name)


@pytest.mark.parametrize("kind", tiny.KINDS)
def test_language_model_matches(kind, theirs, tmp_path):
    qconvert.gguf(tiny.model(kind).float, outtype="f32", output=tmp_path / "model.gguf", threads=1)
    ours, reference = read_gguf(tmp_path / "model.gguf"), read_gguf(theirs / f"{kind}.gguf")
    assert ours.metadata["general.architecture"] == reference.metadata["general.architecture"]
    assert settings(ours) == settings(reference) | ONLY_OURS.get(kind, {})
    assert_same_tensors(ours, reference)


@pytest.mark.parametrize("kind", tiny.KINDS)
def test_q4_k_m_types_match(kind, theirs, tmp_path):
    qconvert.gguf(tiny.model(kind).float, outtype="q4_k_m", output=tmp_path / "model.gguf", threads=1)
    ours = {name: tensor.packing or tensor.dtype for name, tensor in read_gguf(tmp_path / "model.gguf").tensors.items()}
    reference = converter.quantizer_types(theirs / f"{kind}.gguf", "q4_k_m")
    if kind == "gemma4-ple":  # left as it comes: the quantizer was given f32, and qconvert bf16
        assert (reference.pop("per_layer_model_proj.weight"), ours.pop("per_layer_model_proj.weight")) == (
            "F32",
            "BF16",
        )
    assert ours == reference


@pytest.mark.parametrize("kind", WITH_PROJECTOR)
def test_projector_matches(kind, theirs, tmp_path):
    qconvert.gguf(tiny.model(kind).float, outtype="f32", mmproj=True, output=tmp_path / "model.gguf", threads=1)
    [path] = tmp_path.glob("*mmproj*.gguf")
    ours, reference = read_gguf(path), read_gguf(theirs / f"{kind}-mmproj.gguf")
    assert settings(ours) == settings(reference)
    assert_same_tensors(ours, reference)
