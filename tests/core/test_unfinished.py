"""Files as a stopped download leaves them, beside healthy files that hold as many zeros."""

import os

import numpy as np
import pytest
from safetensors.numpy import save_file

import qconvert
from qconvert.base.errors import Refusal
from qconvert.formats.gguf_reader import read_gguf
from qconvert.inputs.folder import read_tensors
from tests.support.command_line import copy_inputs
from tests.support.ggufs import write_with_package
from tests.support.references import GOLDEN

WEIGHT_FILES = ["base/model.safetensors", "adapter/adapter_model.safetensors"]


def normal(*shape):
    return np.random.default_rng(sum(shape)).standard_normal(shape, np.float32)


def zeroed(values, where=...):
    values[where] = 0
    return values


def wipe(path, begin, end=None):
    with path.open("r+b") as file:
        file.seek(begin)
        file.write(bytes((end or path.stat().st_size) - begin))


def read_through(path):
    tensors = read_gguf(path).tensors if path.suffix == ".gguf" else read_tensors(path)[0]
    for tensor in tensors.values():
        tensor.byte_range(0, tensor.nbytes, "test")
    tensor.file.check_unchanged()


def errors_of(report):
    return [problem.check for problem in report.findings if problem.severity == "error"]


@pytest.mark.parametrize("is_sparse", [False, True], ids=["reserved", "sparse"])
@pytest.mark.parametrize("share", [0.2, 0.6, 0.99])
@pytest.mark.parametrize("name", WEIGHT_FILES)
def test_a_file_that_ends_in_zeros_is_found_at_once(tmp_path, name, share, is_sparse):
    path = copy_inputs(tmp_path) / name
    size = path.stat().st_size
    if is_sparse:
        os.truncate(path, int(size * share))
        os.truncate(path, size)
    else:
        wipe(path, int(size * share))
    assert errors_of(qconvert.verify(path.parent, quick=True)) == ["unfinished-file"]
    with pytest.raises(Refusal, match=f"unfinished-file.*{path.name}"):
        qconvert.merge(base=tmp_path / "base", adapters=[tmp_path / "adapter"], output=tmp_path / "out", dry_run=True)


@pytest.mark.parametrize("outtype", ["f16", "q8_0"])
def test_a_gguf_that_ends_in_zeros(tmp_path, outtype):
    qconvert.gguf(GOLDEN / "tiny" / "base", output=(path := tmp_path / "model.gguf"), outtype=outtype)
    read_through(path)
    wipe(path, path.stat().st_size * 9 // 10 // 4096 * 4096)
    assert errors_of(qconvert.verify(path, quick=True)) == ["unfinished-file"]
    with pytest.raises(Refusal, match="unfinished-file"):
        qconvert.ollama(path, output=tmp_path / "bundle")


def test_a_gap_between_the_probes_is_found_by_reading(tmp_path):
    qconvert.dequantize(GOLDEN / "tiny" / "base", output=(base := tmp_path / "base"))
    path = base / "model.safetensors"
    matrix = read_tensors(path)[0]["model.layers.0.mlp.up_proj.weight"]
    begin = (matrix.offset // 4096 + 1) * 4096
    wipe(path, begin, begin + 4096)
    assert errors_of(qconvert.verify(base, quick=True)) == []
    assert errors_of(qconvert.verify(base)) == ["unfinished-file"]
    with pytest.raises(Refusal, match=r"unfinished-file.*layers\.0\.mlp\.up_proj"):
        qconvert.dequantize(base, output=tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_a_chat_template_that_ends_in_zeros(tmp_path):
    wipe(copy_inputs(tmp_path) / "base" / "chat_template.jinja", 40)
    with pytest.raises(Refusal, match=r"unfinished-file.*chat_template\.jinja"):
        qconvert.dequantize(tmp_path / "base", output=tmp_path / "out")


@pytest.mark.parametrize("where", ["end", "middle"])
def test_pickles(tmp_path, where):
    import torch

    torch.save({name: torch.from_numpy(normal(256, 100)) for name in "ab"}, path := tmp_path / "pytorch_model.bin")
    read_through(path)
    wipe(path, 20480, 40960 if where == "middle" else None)
    with pytest.raises(Refusal, match="unfinished"):
        read_through(path)


@pytest.mark.parametrize(
    ("tensors", "lost"),
    [
        ({"lm_head.weight": normal(64, 256)}, 1500),
        ({"a.weight": normal(64, 256), "norm.weight": normal(256)}, 500),
        ({"a.lora_A.weight": normal(8, 256), "a.lora_B.weight": normal(256, 8)}, 1010),
        ({f"{name}.weight": normal(32, 32) for name in "abc"}, 2 * 4096),
        ({f"{name}.weight": normal(16, 16) for name in "abcd"}, 4 * 1024),
        ({"a.weight": np.abs(normal(9000, 1) * 50).astype(np.uint8) + 1}, 4096),
    ],
    ids=["head alone", "last norm", "last factor", "at a tensor's end", "at the header's end", "4-bit codes"],
)
def test_wherever_the_download_stopped(tmp_path, tensors, lost):
    save_file(tensors, path := tmp_path / "model.safetensors")
    read_through(path)
    wipe(path, path.stat().st_size - lost)
    with pytest.raises(Refusal, match="unfinished-file"):
        read_through(path)


ANGLES = np.outer(np.arange(16), 1e4 ** -np.linspace(0, 1, 128))
HEALTHY = {
    "zero biases": {"a.weight": normal(64, 256), "b.bias": zeroed(normal(4096)), "c.bias": zeroed(normal(4096))},
    "a key bias of zeros": {"qkv.bias": zeroed(normal(6000), np.s_[2000:4000])},
    "Gemma's norms": {"a.weight": normal(64, 256), "b.weight": zeroed(normal(2048)), "c.weight": zeroed(normal(2048))},
    "padded rows": {"lm_head.weight": zeroed(normal(300, 256), np.s_[250:])},
    "padded rows and columns": {"up.weight": zeroed(zeroed(normal(300, 256), np.s_[250:]), np.s_[:, 200:])},
    "padded scales": {"a.absmax": zeroed(normal(5000), np.s_[3001:]), "b.scale": zeroed(normal(5000, 1), np.s_[3001:])},
    "an untrained factor": {"v.lora_A.weight": normal(8, 1024), "v.lora_B.weight": zeroed(normal(1024, 8))},
    "part of a fused factor": {"qkv_proj.lora_B.weight": zeroed(normal(192, 8), np.s_[128:])},
    "an idle expert": {"experts.down_proj": zeroed(normal(4, 64, 256), np.s_[3])},
    "an added layer's output": {"a.weight": normal(64, 256), "o_proj.weight": zeroed(normal(64, 256))},
    "made by hand": {f"{name}.weight": np.full((64, 256), name == "a", np.float32) for name in "abcd"},
    "Marian's positions": {
        "final_logits_bias": zeroed(normal(1, 4096)),
        "model.embed_positions.weight": np.hstack([np.sin(ANGLES), np.cos(ANGLES)]).astype(np.float32),
    },
    "a causal mask": {"attn.bias": np.tril(np.ones((1, 1, 1200, 1200), np.float32))},
    "block-diagonal": {"a.weight": np.kron(np.eye(3, dtype=np.float32)[::-1], normal(4, 1500))},
    "pruned": {"a.weight": zeroed(normal(64, 256), normal(64, 256) < 1.5), "b.bias": zeroed(normal(4096))},
    "rows that underflowed": {
        "embed.weight": np.vstack([normal(8, 256), np.eye(1, 256, 9), np.zeros((30, 256))]).astype(np.float16)
    },
}


@pytest.mark.parametrize("followed", [False, True], ids=["at the end", "in the middle"])
@pytest.mark.parametrize("kind", HEALTHY)
def test_a_models_own_zeros_are_read_as_they_are(tmp_path, kind, followed):
    tensors = HEALTHY[kind] | ({"z.weight": normal(8, 8).astype(np.float16)} if followed else {})
    save_file(tensors, path := tmp_path / "model.safetensors")
    stored = read_tensors(path)[0]
    for name, tensor in stored.items():
        np.testing.assert_array_equal(tensor.load(), tensors[name])
    tensor.file.check_unchanged()


def test_blocks_whose_scales_underflowed_may_follow_rows_of_zeros(tmp_path):
    """ggml's Q4_K keeps the codes of a block whose two f16 scales round to zero, as in a row of untrained tokens."""
    blocks = np.random.default_rng(0).integers(1, 256, (64, 4 * 144), np.uint8)
    blocks[8:40], blocks[40, :4] = 0, 0
    read_through(write_with_package(tmp_path / "model.gguf", tensors={"token_embd.weight": (blocks, "Q4_K")}))
