import json

import ml_dtypes  # noqa: F401  (teaches numpy bfloat16, for safetensors)
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from safetensors.numpy import load_file, save_file

from qconvert.base.errors import Refusal
from qconvert.formats.safetensors import read_header
from qconvert.inputs.packings.bitsandbytes import unpack
from tests.support.references import GOLDEN

PACKED = GOLDEN / "bnb-cuda" / "packed.safetensors"
EXPECTED = load_file(GOLDEN / "bnb-cuda" / "expected.safetensors")


def unpacked(path=PACKED):
    stored = read_header(path)[0]
    tensors = unpack(stored, {})
    assert not stored, "every companion is claimed"
    return tensors


def test_all_fourteen_cases_are_found():
    assert len(EXPECTED) == 14
    assert unpacked().keys() == EXPECTED.keys()


@pytest.mark.parametrize("name", EXPECTED)
def test_decodes_as_the_cuda_kernels_do_bit_for_bit(name):
    assert unpacked()[name].array().tobytes() == EXPECTED[name].astype(np.float32).tobytes()


@given(st.sampled_from(sorted(EXPECTED)), st.data())
def test_any_rows_equal_those_of_the_whole(name, data):
    want = EXPECTED[name].astype(np.float32)
    start = data.draw(st.integers(0, len(want) - 1))
    stop = data.draw(st.integers(start + 1, len(want)))
    assert np.array_equal(unpacked()[name].read(start, stop), want[start:stop])


def rewritten(tmp_path, change):
    tensors = load_file(PACKED)
    change(tensors)
    save_file(tensors, tmp_path / "model.safetensors")
    return tmp_path / "model.safetensors"


@pytest.mark.parametrize(
    "lie",
    [
        {"shape": [96, 385]},
        {"shape": [96, -384]},
        {"shape": "96"},
        {"blocksize": 32},
        {"blocksize": 48},
        {"nested_blocksize": 32},
        {"nested_offset": None},
        {"dtype": "int8"},
        {"quant_type": "fp4"},
    ],
    ids=str,
)
def test_a_state_that_lies_is_refused_by_name(tmp_path, lie):
    key = "nf4_double_bf16.weight.quant_state.bitsandbytes__nf4"

    def change(tensors):
        tensors[key] = np.frombuffer(json.dumps(json.loads(tensors[key].tobytes()) | lie).encode(), np.uint8)

    with pytest.raises(Refusal, match=r"nf4_double_bf16\.weight"):
        unpacked(rewritten(tmp_path, change))


@pytest.mark.parametrize("suffix", ["", ".absmax", ".quant_map", ".nested_absmax", ".nested_quant_map"])
def test_a_missing_companion_is_named(tmp_path, suffix):
    with pytest.raises(Refusal, match=f"lacks `nf4_double_f16.weight{suffix}`"):
        unpacked(rewritten(tmp_path, lambda tensors: tensors.pop("nf4_double_f16.weight" + suffix)))


def test_scales_that_a_cpu_forward_pass_transposed_are_put_back(tmp_path):
    key = "nf4_plain_bf16.weight.absmax"
    path = rewritten(tmp_path, lambda tensors: tensors.update({key: tensors[key].reshape(32, 2).T.copy()}))
    assert np.array_equal(unpacked(path)["nf4_plain_bf16.weight"].array(), EXPECTED["nf4_plain_bf16.weight"])
