import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from qconvert.base.dtypes import block_layout
from qconvert.base.storage_types import BLOCK_TYPES
from qconvert.kernels.decode import decode
from tests.support.ggml import ggml_encode, our_encode, our_encode_with_error, reference_decode

SEARCHED = [kind for kind in BLOCK_TYPES if kind != "Q8_0"]


def weights(rows, width, seed=0):
    return (np.random.default_rng(seed).standard_t(5, (rows, width)) * 0.02).astype(np.float32)


def test_block_sizes_are_ggmls():
    from gguf import GGML_QUANT_SIZES, GGMLQuantizationType

    for kind in BLOCK_TYPES:
        assert block_layout(kind) == GGML_QUANT_SIZES[GGMLQuantizationType[kind]]


@given(st.integers(1, 70), st.integers(1, 19), st.sampled_from([1e-30, 1e-6, 1, 1e4]), st.booleans())
def test_q8_0_bytes_equal_ggmls(rows, blocks, size, has_ties):
    values = weights(rows, 32 * blocks) * np.float32(size)
    if has_ties:
        values = np.random.default_rng(rows).integers(-254, 255, values.shape).astype(np.float32) / 2
        values[:, ::32] = 127
    values[0] = 0
    assert np.array_equal(our_encode(values, "Q8_0"), ggml_encode(values, "Q8_0"))


@pytest.mark.parametrize("kind", BLOCK_TYPES)
def test_the_gguf_package_reads_back_what_the_encoder_meant(kind):
    values = weights(37, 768 if BLOCK_TYPES[kind].block_size == 256 else 352)
    data, error = our_encode_with_error(values, kind)
    assert ((reference_decode(data, kind) - values) ** 2).sum() == pytest.approx(error, rel=1e-3)


@pytest.mark.parametrize("kind", BLOCK_TYPES)
def test_ggmls_bytes_decode_as_in_the_gguf_package(kind):
    data = ggml_encode(weights(37, 3 * block_layout(kind)[0]), kind)
    want = reference_decode(data, kind)
    got = np.empty_like(want)
    decode(kind, data, got)
    assert np.array_equal(got, want)


@pytest.mark.parametrize("has_importance", [False, True])
@pytest.mark.parametrize("kind", SEARCHED)
def test_error_is_no_higher_than_ggmls(kind, has_importance):
    values = weights(96, 1024)
    importance = np.exp(np.random.default_rng(1).normal(size=1024)).astype(np.float32) if has_importance else None

    def error(data):
        return ((reference_decode(data, kind) - values) ** 2 * (importance if has_importance else 1)).sum()

    assert error(our_encode(values, kind, importance)) <= error(ggml_encode(values, kind, importance))


@pytest.mark.parametrize("has_importance", [False, True])
@pytest.mark.parametrize("rest", ["positive", "signed", "one negative in each group"])
@pytest.mark.parametrize(("spread", "floor"), [(0.02, 1), (0.02, 0.2), (0.3, 1), (1, 0)])
@pytest.mark.parametrize("kind", ["Q2_K", "Q4_K", "Q5_K"])
def test_positive_groups_far_from_zero_come_out_as_well_as_in_ggml(kind, spread, floor, rest, has_importance):
    """These types' offsets cannot be positive, so the free least-squares fit cannot be stored."""
    rng = np.random.default_rng(0)
    values = (np.abs(rng.normal(0, spread, (64, 512))) + floor).astype(np.float32)
    if rest == "signed":
        values[:, 128:384] = rng.normal(0, spread, (64, 256))
    elif rest != "positive":
        values[:, ::16] = -0.001
    importance = np.exp(rng.normal(size=512)).astype(np.float32) if has_importance else None

    def error(data):
        return np.sqrt(((reference_decode(data, kind) - values) ** 2 * (importance if has_importance else 1)).sum())

    allowance = np.linalg.norm(values) / 30 if kind == "Q2_K" else 0  # half a step of its 4-bit scales
    assert error(our_encode(values, kind, importance)) <= 1.2 * error(ggml_encode(values, kind, importance)) + allowance


AWKWARD = {
    "zeros": np.zeros(256),
    "constant": np.full(256, 0.37),
    "negative constant": np.full(256, -0.37),
    "all positive": np.linspace(1, 1.1, 256),
    "all negative": np.linspace(-1.1, -1, 256),
    "one spike": np.eye(256)[5] * 3,
    "two levels": np.tile([-1.0, 1.0], 128),
    "large": np.linspace(-3e4, 3e4, 256),
}


@pytest.mark.parametrize("shape", AWKWARD)
@pytest.mark.parametrize("kind", SEARCHED)
def test_awkward_blocks_come_out_about_as_well_as_in_ggml(kind, shape):
    values = AWKWARD[shape].astype(np.float32)[None]
    ours, theirs = (reference_decode(data, kind) for data in (our_encode(values, kind), ggml_encode(values, kind)))
    assert np.linalg.norm(ours - values) <= 1.5 * np.linalg.norm(theirs - values) + 0.02 * np.linalg.norm(values)


@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf, 1e12, -1e30])
@pytest.mark.parametrize("kind", BLOCK_TYPES)
def test_a_value_that_no_scale_can_hold_shows_in_the_error(kind, value):
    values = weights(3, 256)
    values[2, 77] = value
    assert not np.isfinite(our_encode_with_error(values, kind)[1])
