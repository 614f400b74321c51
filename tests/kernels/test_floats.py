import numpy as np
import pytest

from qconvert.base.dtypes import NUMPY_TYPES, as_floats
from qconvert.kernels.finite import all_finite, checksum
from qconvert.kernels.floats import narrow, widen

EVERY_PATTERN = np.arange(1 << 16, dtype=np.uint16)


@pytest.mark.parametrize("dtype", ["BF16", "F16"])
def test_every_16_bit_pattern_widens_as_in_numpy(dtype):
    patterns = EVERY_PATTERN[:-3]  # not whole vectors
    out = np.empty(len(patterns), np.float32)
    widen(patterns.view(np.uint8), dtype, out)
    want = patterns.view(NUMPY_TYPES[dtype]).astype(np.float32)
    for got in (out, as_floats(patterns.view(np.uint8), dtype)):
        assert np.array_equal(got, want, equal_nan=True)
        assert np.array_equal(np.signbit(got), np.signbit(want))


@pytest.mark.filterwarnings("ignore:overflow")
@pytest.mark.parametrize("dtype", ["BF16", "F16"])
def test_narrowing_rounds_to_nearest_even_at_every_boundary(dtype):
    low_halves = [0, 1, 0x0FFF, 0x1000, 0x1001, 0x2000, 0x3000, 0x4000, 0x7FFF, 0x8000, 0x8001, 0xEFFF, 0xF000, 0xFFFF]
    values = (EVERY_PATTERN.astype(np.uint32)[:, None] << 16 | np.uint32(low_halves)).ravel().view(np.float32)
    values = values[~np.isnan(values)]
    out = np.empty(2 * len(values), np.uint8)
    narrow(values, dtype, out)
    assert out.tobytes() == values.astype(NUMPY_TYPES[dtype]).tobytes()


@pytest.mark.parametrize("dtype", ["BF16", "F16"])
def test_no_nan_narrows_to_a_number(dtype):
    for bits in (0x7FC00000, 0x7F800001, 0x7FFFFFFF, 0xFFFFFFFF):
        out = np.empty(2, np.uint8)
        narrow(np.uint32([bits]).view(np.float32), dtype, out)
        assert not all_finite(out, dtype)


@pytest.mark.parametrize("dtype", ["F64", "F32", "BF16", "F16"])
@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
def test_one_bad_value_is_found_wherever_it_is(dtype, value):
    sound = np.linspace(-6e4, 6e4, 131).astype(NUMPY_TYPES[dtype])
    assert all_finite(sound.view(np.uint8), dtype)
    for at in range(len(sound)):
        spoiled = sound.copy()
        spoiled[at] = value
        assert not all_finite(spoiled.view(np.uint8), dtype)


def test_checksum_is_the_sum_of_the_words():
    words = np.tile(EVERY_PATTERN, 3)
    assert checksum(words.view(np.uint8)) == int(words.sum(dtype=np.uint64)) % 2**32
