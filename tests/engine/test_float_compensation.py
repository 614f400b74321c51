"""A small update in bf16 and f16, measured from the written bytes with numpy and ml_dtypes."""

import os
import subprocess
import sys

import numpy as np
import pytest
from llvmlite.binding import get_host_cpu_features

import qconvert
from qconvert.base.dtypes import NUMPY_TYPES
from qconvert.base.errors import Refusal
from qconvert.core import views
from qconvert.core.plan import Entry, WeightFile
from qconvert.engine.executor import run
from tests.engine.test_block_compensation import FLOATS, NF4, UNIT_UPDATE, kept, merged
from tests.support import tiny
from tests.support.kept import Yardstick
from tests.support.references import GOLDEN, ROOT

TINY = 0.0044  # brings a tiny model's update down to about 0.05% of its weights


def nearest(values, dtype):
    return values.astype(NUMPY_TYPES[dtype]).astype(np.float32)


def narrowed(folder, tensor, dtype, keep_update=True, threads=1):
    """The written values, and the update kept that qconvert reports."""
    entry = Entry("weight", tensor, dtype)
    outcome = run([WeightFile("out", b"", [entry])], folder, threads, None, keep_update)[entry]
    return np.fromfile(folder / "out", NUMPY_TYPES[dtype]).astype(np.float32).reshape(tensor.shape), outcome.tally.kept


def neighbours(values, dtype):
    """The values of the type that lie next below and next above."""
    near = values.astype(NUMPY_TYPES[dtype])
    below, above = (np.nextafter(near, near.dtype.type(end)).astype(np.float32) for end in (-np.inf, np.inf))
    near = near.astype(np.float32)
    return np.where(near < values, near, below), np.where(near > values, near, above)


@pytest.mark.parametrize("size", [2e-3, 5e-4, 1e-4, 1e-6])
@pytest.mark.parametrize(("dtype", "packing"), [("BF16", None), ("BF16", "nf4"), ("F16", None)])
def test_it_arrives_within_one_step_and_with_less_error_than_by_chance(tmp_path, dtype, packing, size):
    base = (NF4 if packing else nearest(FLOATS, dtype))[:255, :1001]  # and not whole vectors
    update = UNIT_UPDATE[:255, :1001] * np.float32(size if dtype == "BF16" else size / 8)
    result, reported = narrowed(tmp_path, merged(base, update, packing), dtype)
    assert kept(result, base, update) == pytest.approx(1, abs=0.01)
    assert reported == pytest.approx(kept(result, base, update), abs=1e-3)

    exact = base + update
    below, above = neighbours(exact, dtype)
    assert ((below <= result) & (result <= above)).all()
    stochastic = np.sum((exact - below) * (above - exact) * (exact != nearest(exact, dtype)), dtype=np.float64)
    assert np.sum((result - exact) ** 2, dtype=np.float64) < 0.5 * stochastic


@pytest.mark.parametrize(("dtype", "size"), [("BF16", 0.004), ("BF16", 0.1), ("F16", 0.0005)])
def test_nearest_is_left_alone_where_it_keeps_enough(tmp_path, dtype, size):
    base, update = nearest(FLOATS, dtype), UNIT_UPDATE * np.float32(size)
    assert np.array_equal(narrowed(tmp_path, merged(base, update, None), dtype)[0], nearest(base + update, dtype))


def test_turned_off_it_is_lost_and_the_report_says_so(tmp_path):
    update = UNIT_UPDATE * np.float32(5e-4)
    result, reported = narrowed(tmp_path, merged(NF4, update, "nf4"), "BF16", keep_update=False)
    assert np.array_equal(result, nearest(NF4 + update, "BF16"))
    assert reported == pytest.approx(kept(result, NF4, update), abs=1e-3)
    assert reported < 0.4


def test_entries_of_one_size_and_rows_without_any(tmp_path):
    """Adam's first step moves every weight alike, and an embedding's unseen tokens do not move."""
    base, update = nearest(FLOATS, "BF16"), np.sign(UNIT_UPDATE) * np.float32(2e-6)
    update[np.arange(len(update)) % 100 != 7] = 0
    result = narrowed(tmp_path, merged(base, update, None), "BF16")[0]
    assert kept(result, base, update) == pytest.approx(1, abs=0.02)
    assert np.array_equal(result[update == 0], base[update == 0])


def test_each_expert_keeps_its_own_whatever_the_threads(tmp_path):
    base = NF4.reshape(4, 256, 1024)
    update = UNIT_UPDATE.reshape(base.shape) * np.array([0.1, 1e-3, 1e-4, 1e-5], np.float32)[:, None, None]
    one, three = (narrowed(tmp_path, merged(base, update, "nf4"), "BF16", threads=count)[0] for count in (1, 3))
    assert np.array_equal(one, three)
    assert [kept(*expert) for expert in zip(one, base, update, strict=True)] == pytest.approx([1] * 4, abs=0.01)


@pytest.mark.parametrize(("value", "dtype", "check"), [(np.nan, "BF16", "not-finite"), (7e4, "F16", "overflow")])
def test_a_value_that_cannot_be_stored_is_refused_where_the_update_is_zero(tmp_path, value, dtype, check):
    base, update = NF4[:3, :33].copy(), UNIT_UPDATE[:3, :33] * np.float32(1e-4)
    base[-1, -1], update[-1, -1] = value, 0
    with pytest.raises(Refusal, match=check):
        narrowed(tmp_path, merged(base, update, None), dtype)


def test_a_function_of_a_merged_tensor_keeps_its_update(tmp_path):
    update = UNIT_UPDATE[:64] * np.float32(1e-4)
    result = narrowed(tmp_path, views.mapped(merged(NF4[:64], update, "nf4"), lambda values: -2 * values), "BF16")[0]
    assert kept(result, -2 * NF4[:64], -2 * update) == pytest.approx(1, abs=0.01)


@pytest.mark.parametrize(("kind", "base"), [("llama", "float"), ("llama", "nf4"), ("mixtral", "nf4"), ("gpt2", "nf4")])
def test_folders_and_ggufs_keep_it_in_one_step_and_two(tmp_path, kind, base):
    model = tiny.model(kind)
    source, inputs = getattr(model, base), {"adapters": [model.adapter], "weights": [TINY]}
    yardstick = Yardstick(tmp_path, source, **inputs)
    folder = qconvert.merge(source, **inputs, output=tmp_path / "merged", dtype="bf16")
    assert folder.update_kept == pytest.approx(1, abs=0.01)
    for origin, given in ((source, inputs), (tmp_path / "merged", {})):
        for variant in qconvert.gguf(
            origin, **given, outtype="bf16,f16,q8_0", output=tmp_path / "out", force=True
        ).variants:
            measured = yardstick.kept(tmp_path / "out" / variant.files[0])
            assert (measured, variant.update_kept) == pytest.approx((1, measured), abs=0.05)
            assert variant.update_kept == pytest.approx(measured, abs=0.02)


@pytest.mark.parametrize(
    ("scale", "keep_update", "verdict"),
    [(1, True, "merged"), (1, False, "lost-in-rounding"), (0, True, "not-merged"), (2, True, "merged-twice"),
     (0.6, True, "wrong-scale")],
)  # fmt: skip
def test_verify_passes_it_and_still_finds_a_wrong_scale(tmp_path, scale, keep_update, verdict):
    model = tiny.model("llama")
    inputs = {"base": model.nf4, "adapters": [model.adapter]}
    qconvert.merge(**inputs, weights=[scale * TINY], output=tmp_path / "merged", keep_update=keep_update)
    assert qconvert.verify(tmp_path / "merged", **inputs, weights=[TINY]).merge.verdict == verdict


@pytest.mark.skipif(not get_host_cpu_features().get("avx2"), reason="this CPU cannot run AVX2 code")
def test_the_compensated_bytes_are_the_same_on_an_older_cpu(tmp_path):
    base, adapter = GOLDEN / "tiny" / "base", GOLDEN / "tiny" / "adapter"
    for name, keep_update in (("host", True), ("plain", False)):
        qconvert.merge(base, adapters=[adapter], weights=[0.001], output=tmp_path / name, keep_update=keep_update)
    command = ["merge", base, "--adapter", adapter, "--weight", "0.001", "-o", tmp_path / "older"]
    settings = {"NUMBA_CPU_NAME": "x86-64", "NUMBA_CPU_FEATURES": "+avx,+fma"}
    subprocess.run([sys.executable, "-m", "qconvert", *command], check=True, cwd=ROOT, env=os.environ | settings)
    host, plain, older = ((tmp_path / name / "model.safetensors").read_bytes() for name in ("host", "plain", "older"))
    assert older == host != plain
