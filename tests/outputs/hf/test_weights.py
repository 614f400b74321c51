import json

import ml_dtypes
import numpy as np
import pytest
from safetensors import safe_open
from safetensors.numpy import load_file

import qconvert
from qconvert.base.units import parse_size
from qconvert.formats.safetensors import read_header
from tests.support import folders
from tests.support.references import GOLDEN
from tests.support.vocabularies import edit_json

BF16 = ml_dtypes.bfloat16


def types(folder):
    return {name: tensor.dtype for name, tensor in read_header(folder / "model.safetensors")[0].items()}


def base_of(folder, tensors):
    return folders.write_base(folder, tensors, model_type="invented")


@pytest.mark.parametrize(
    ("text", "size"), [("5GB", 5 * 10**9), ("1.5 gb", 15 * 10**8), ("40G", 4 * 10**10), ("2MiB", 2 << 20), (77, 77)]
)
def test_sizes(text, size):
    assert parse_size(text, "--size") == size


@pytest.mark.parametrize("text", ["", "0", "-1GB", "1,5GB", "big", "1e9"])
def test_bad_sizes(text):
    with pytest.raises(qconvert.Refusal, match=r"`--size .*` is not a size"):
        parse_size(text, "--size")


def test_shards_stay_under_the_size_and_the_index_finds_every_tensor(tmp_path):
    tensors = {f"t{n}.weight": np.full((rows, 25), n, np.float32) for n, rows in enumerate([4, 4, 4, 30, 4])}
    qconvert.dequantize(base_of(tmp_path / "base", tensors), output=tmp_path / "out", max_shard_size="1KB")
    index = json.loads((tmp_path / "out" / folders.INDEX).read_bytes())
    assert index["metadata"]["total_size"] == 4600
    assert list(index["weight_map"].values()) == [f"model-0000{n}-of-00004.safetensors" for n in (1, 1, 2, 3, 4)]
    for name, shard in index["weight_map"].items():
        with safe_open(tmp_path / "out" / shard, "np") as file:
            assert file.metadata()["format"] == "pt"
            np.testing.assert_array_equal(file.get_tensor(name), tensors[name])


def test_what_is_no_weight_is_carried_bit_for_bit(tmp_path):
    carried = {
        "position_ids": np.array([[0, 2**53 + 1]]),
        "mask": np.tril(np.ones((3, 3), bool)),
        "table": np.array([1 + 2.0**-40]),
        "count": np.array(7, np.int32),
        "layers.0.A_log": np.array([1.0001], np.float32),
        "layers.0.gate.weight": np.full((2, 2), 1.0001, np.float32),
        "layers.0.gate.e_score_correction_bias": np.array([7.0001, 7.0002], np.float32),
    }
    base = base_of(tmp_path / "base", carried | {"up.weight": np.ones((8, 8), np.float32)})
    qconvert.dequantize(base, output=tmp_path / "out", dtype="torch.float16")
    written = load_file(tmp_path / "out" / "model.safetensors")
    assert written.pop("up.weight").dtype == np.float16
    assert {k: (v.dtype, v.tolist()) for k, v in written.items()} == {
        k: (v.dtype, v.tolist()) for k, v in carried.items()
    }


def test_a_16_bit_base_keeps_its_type_and_its_float32_tensors(tmp_path):
    base = base_of(tmp_path / "base", {"up.weight": np.ones((8, 8), BF16), "norm.weight": np.ones(8, np.float32)})
    edit_json(base / "config.json", torch_dtype="float32")
    qconvert.dequantize(base, output=tmp_path / "out")
    assert types(tmp_path / "out") == {"up.weight": "BF16", "norm.weight": "F32"}


@pytest.mark.parametrize(
    ("model_type", "compute", "expected"),
    [("llama", "float16", "F16"), ("llama", "float32", "BF16"), ("gemma", "float16", "BF16")],
)
def test_a_packed_base_takes_its_compute_type(model_type, compute, expected, tmp_path):
    base = tmp_path / "base"
    base.mkdir()
    for name in ("config.json", "model.safetensors"):
        (base / name).write_bytes((GOLDEN / "tiny" / "base" / name).read_bytes())
    packing = json.loads((base / "config.json").read_bytes())["quantization_config"]
    edit_json(
        base / "config.json", model_type=model_type, quantization_config=packing | {"bnb_4bit_compute_dtype": compute}
    )
    report = qconvert.dequantize(base, output=tmp_path / "out", dry_run=True)
    assert {tensor.type for tensor in report.tensors} == {expected}
    assert not (tmp_path / "out").exists()


def test_a_quantized_dtype_is_refused(tmp_path):
    with pytest.raises(qconvert.Refusal, match=r"(?s)`--dtype q4_k_m` is not a float type.*qconvert gguf"):
        qconvert.merge(GOLDEN / "tiny" / "base", output=tmp_path / "out", dtype="q4_k_m")
