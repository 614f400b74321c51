"""Update kept, measured from the written bytes with the gguf package's decoder."""

import numpy as np
import pytest

from qconvert.base.dtypes import NUMPY_TYPES
from qconvert.base.storage_types import BLOCK_TYPES
from qconvert.core import views
from qconvert.core.lowrank import Merged
from qconvert.core.packing import FOUR_BIT
from qconvert.core.plan import Entry, WeightFile
from qconvert.engine.executor import run
from qconvert.kernels.codebooks import NF4_LEVELS
from tests.support.ggml import ggml_encode, reference_decode

RNG = np.random.default_rng(0)
FLOATS = (RNG.standard_t(8, (1024, 1024)) * 0.02).astype(np.float32)
UNIT_UPDATE = (RNG.normal(size=(1024, 8)) @ RNG.normal(size=(8, 1024)) * 0.02 / 8**0.5).astype(np.float32)


def in_bf16(values):
    return values.astype(NUMPY_TYPES["BF16"]).astype(np.float32)


def on_nf4_levels(values):
    blocks = values.reshape(-1, 64)
    peaks = np.abs(blocks).max(axis=1, keepdims=True)
    codes = np.searchsorted((NF4_LEVELS[1:] + NF4_LEVELS[:-1]) / 2, blocks / peaks)
    return in_bf16(NF4_LEVELS[codes] * peaks).reshape(values.shape)


NF4 = on_nf4_levels(FLOATS)


def quantized(folder, tensor, kind, keep_update=True):
    """The decoded weights, and the update kept that qconvert reports."""
    entry = Entry("weight", tensor, kind)
    outcome = run([WeightFile("out", b"", [entry])], folder, 1, None, keep_update).get(entry)
    data = np.fromfile(folder / "out", np.uint8).reshape(tensor.rows, -1)
    return reference_decode(data, kind), outcome and outcome.tally.kept


def merged(base, update, packing):
    source = views.constant(base)
    source.packing = FOUR_BIT.get(packing)
    return Merged(source, views.constant(update))


def kept(result, base, update):
    return np.sum((result - base) * update, dtype=np.float64) / np.sum(update * update, dtype=np.float64)


@pytest.mark.parametrize("size", [0.001, 0.004, 0.03, 2])
@pytest.mark.parametrize("kind", BLOCK_TYPES)
def test_the_update_arrives_whole_at_little_cost_and_is_reported_truly(tmp_path, kind, size):
    update = UNIT_UPDATE * np.float32(size)
    result, reported = quantized(tmp_path, merged(NF4, update, "nf4"), kind)
    assert kept(result, NF4, update) == pytest.approx(1, abs=0.05)
    assert reported == pytest.approx(kept(result, NF4, update), abs=0.002)
    unaided = quantized(tmp_path, merged(NF4, update, "nf4"), kind, keep_update=False)[0]
    assert np.linalg.norm(result - NF4 - update) < 1.04 * np.linalg.norm(unaided - NF4 - update)


@pytest.mark.parametrize("kind", BLOCK_TYPES)
def test_a_model_of_small_tensors_keeps_its_update_too(tmp_path, kind):
    update = (UNIT_UPDATE * np.float32(0.004)).reshape(16, 256, 256)
    result = quantized(tmp_path, merged(NF4.reshape(update.shape), update, "nf4"), kind)[0]
    assert kept(result.ravel(), NF4.ravel(), update.ravel()) == pytest.approx(1, abs=0.05)


def test_turned_off_the_update_is_lost_and_the_report_says_so(tmp_path):
    update = UNIT_UPDATE * np.float32(0.004)
    result, reported = quantized(tmp_path, merged(NF4, update, "nf4"), "Q4_K", keep_update=False)
    assert reported == pytest.approx(kept(result, NF4, update), abs=0.002)
    assert reported < 0.7


@pytest.mark.parametrize("size", [0, 1e-30, 1e-9])
def test_a_vanishing_update_does_no_harm(tmp_path, size):
    result, reported = quantized(tmp_path, merged(NF4, UNIT_UPDATE * np.float32(size), "nf4"), "Q4_K")
    plain = quantized(tmp_path, views.constant(NF4), "Q4_K", keep_update=False)[0]
    assert np.linalg.norm(result - NF4) < 1.01 * np.linalg.norm(plain - NF4)
    assert (reported is None) == (size < 1e-20)


@pytest.mark.parametrize("kind", ["Q8_0", "Q6_K", "Q4_K", "Q2_K"])
def test_a_16_bit_base_is_left_alone(tmp_path, kind):
    tensor = merged(in_bf16(FLOATS), UNIT_UPDATE * np.float32(0.004), None)
    assert np.array_equal(quantized(tmp_path, tensor, kind)[0], quantized(tmp_path, tensor, kind, False)[0])
    plain = views.constant(tensor.array())
    assert np.array_equal(quantized(tmp_path, plain, kind)[0], quantized(tmp_path, plain, kind, False)[0])


def test_a_base_that_was_dequantized_beforehand_is_noticed(tmp_path):
    update = UNIT_UPDATE * np.float32(0.004)
    assert kept(quantized(tmp_path, merged(NF4, update, None), "Q4_K")[0], NF4, update) == pytest.approx(1, abs=0.05)


@pytest.mark.parametrize("size", [0.003, 0.005, 0.02, 0.05])
@pytest.mark.parametrize("kind", BLOCK_TYPES)
def test_another_tools_merge_keeps_as_much_as_with_ggml(tmp_path, kind, size):
    """Where ggml inflates the update, as Q4_0 does, the bar is the share that the 16-bit weights hold."""
    update = UNIT_UPDATE * np.float32(size)
    folder = in_bf16(NF4 + update)
    result, reported = quantized(tmp_path, views.constant(folder), kind)
    theirs = kept(reference_decode(ggml_encode(folder, kind), kind), NF4, update)
    assert min(theirs, kept(folder, NF4, update)) - 0.02 <= kept(result, NF4, update) < 1.1
    assert reported is None


@pytest.mark.parametrize("size", [0.004, 0.0005])
@pytest.mark.parametrize(("grid", "kind"), [("Q8_0", "Q8_0"), ("Q4_0", "Q4_0"), ("Q4_0", "Q5_0")])
def test_a_base_on_the_types_own_grid_keeps_its_update(tmp_path, grid, kind, size):
    """As a model from quantization-aware training is: rounding has no error, and takes every weight back."""
    base, update = reference_decode(ggml_encode(FLOATS[:256], grid), grid), UNIT_UPDATE[:256] * np.float32(size)
    result, reported = quantized(tmp_path, merged(base, update, None), kind)
    assert kept(result, base, update) == pytest.approx(1, abs=0.05)
    assert reported == pytest.approx(kept(result, base, update), abs=0.002)
    assert np.linalg.norm(result - base) < 0.03 * np.linalg.norm(base)


@pytest.mark.parametrize(("kind", "size"), [("Q8_0", 1e-4), ("Q6_K", 1e-4), ("Q4_K", 5e-4)])
def test_a_tiny_update_on_a_16_bit_base_is_not_inflated(tmp_path, kind, size):
    base, update = in_bf16(FLOATS), UNIT_UPDATE * np.float32(size)
    assert kept(quantized(tmp_path, merged(base, update, None), kind)[0], base, update) == pytest.approx(1, abs=0.05)
