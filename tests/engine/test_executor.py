import errno
import os
import subprocess
import sys

import numpy as np
import pytest
from llvmlite.binding import get_host_cpu_features

from qconvert.base.dtypes import NUMPY_TYPES, byte_size
from qconvert.base.errors import Refusal
from qconvert.core import views
from qconvert.core.lowrank import LowRank, Merged
from qconvert.core.packing import NF4
from qconvert.core.plan import Entry, WeightFile
from qconvert.core.stored import InputFile, Stored
from qconvert.engine.encoding import JOB_BYTES, row_ranges
from qconvert.engine.executor import run
from qconvert.engine.sink import Sink
from qconvert.formats.safetensors import read_header
from qconvert.inputs.packings.bitsandbytes import unpack
from tests.support.ggml import ggml_encode
from tests.support.references import GOLDEN, ROOT


def written(folder, tensor, dtypes, threads=2, name="weight", importance=None, keep_update=True):
    """The tensor's bytes in each type, from one run. The files have headers and padding that upset alignment."""
    files = [WeightFile(t, b"head", [Entry(name, tensor, t, 3, importance)], t) for t in dtypes]
    run(files, folder, threads, None, keep_update)
    contents = [(folder / dtype).read_bytes() for dtype in dtypes]
    assert all(content[:4] == b"head" and content[-3:] == bytes(3) for content in contents)
    return [content[4:-3] for content in contents]


def with_update(base, rank=5):
    rng = np.random.default_rng(0)
    left, right = (rng.normal(0, 0.01, size).astype(np.float32) for size in ((base.rows, rank), (rank, base.width)))
    base.packing = NF4  # so that the update is compensated
    return Merged(base, LowRank(base.shape, rank, lambda _: left, lambda _: right))


def stored(folder, shape, dtype="BF16"):
    (np.random.default_rng(1).normal(0, 0.02, shape).astype(NUMPY_TYPES[dtype])).tofile(folder / "input")
    return Stored(InputFile(folder / "input"), 0, shape, dtype)


def test_bytes_depend_on_neither_the_threads_nor_the_other_types_written(tmp_path):
    tensor = with_update(stored(tmp_path, (4133, 1024)))
    dtypes = ["Q4_K", "Q8_0", "BF16", "F32"]
    alone = [written(tmp_path, tensor, [dtype], threads=1)[0] for dtype in dtypes]
    assert written(tmp_path, tensor, dtypes, threads=5) == alone
    assert written(tmp_path, tensor, dtypes[:2], threads=3) == alone[:2]
    assert alone[3] == tensor.array().tobytes()
    assert alone[2] == tensor.array().astype(NUMPY_TYPES["BF16"]).tobytes()


@pytest.mark.parametrize(
    "source", ["BF16", "F16", "nf4_double_bf16", "nf4_double_f16", "nf4_block4096", "fp4_plain_f32"]
)
def test_encoding_from_stored_rows_equals_ggml_on_the_values_read(tmp_path, source):
    if source.isupper():
        base = stored(tmp_path, (70, 288), source)
    else:
        base = unpack(read_header(GOLDEN / "bnb-cuda" / "packed.safetensors")[0], {})[f"{source}.weight"]
    tensor = views.take_rows(with_update(base), np.random.default_rng(2).permutation(base.rows)[5:])
    assert written(tmp_path, tensor, ["Q8_0"], keep_update=False) == [ggml_encode(tensor.array(), "Q8_0").tobytes()]


@pytest.mark.parametrize("dtypes", [["Q2_K"], ["Q8_0"], ["Q6_K", "Q4_K", "Q8_0"]])
@pytest.mark.parametrize("shape", [(5376, 21504), (21504, 5376), (262144, 5376)])
def test_a_jobs_bytes_are_bounded_since_many_threads_hold_many_jobs(shape, dtypes):
    tensor = views.zeros(shape)
    tensor.operand_bits = 4
    sizes = [stop - start for start, stop in row_ranges([Entry("weight", tensor, dtype) for dtype in dtypes])]
    assert sum(sizes) == tensor.rows
    largest = max(sizes) * max(tensor.width // 2, sum(byte_size(dtype, (tensor.width,)) for dtype in dtypes))
    assert JOB_BYTES // 2 < largest <= JOB_BYTES


def test_factors_are_held_until_their_last_row_is_encoded():
    reads = []
    update = LowRank((96, 32), 1, lambda _: reads.append(0) or np.ones((96, 1)), lambda _: np.ones((1, 32)))
    for start, count in [(0, 1), (32, 1), (64, 1), (0, 2)]:
        update.operand(start, start + 32, "update")
        assert len(reads) == count


def test_each_expert_is_encoded_with_its_own_importance(tmp_path):
    rng = np.random.default_rng(3)
    values, importance = rng.normal(size=(3, 5, 256)), rng.uniform(size=(3, 256)).astype(np.float32) ** 4
    importance[1], importance[2, :64] = 0, 0  # calibration never reached these
    apart = [written(tmp_path, views.constant(values[e]), ["Q4_K"], importance=importance[[e]])[0] for e in range(3)]
    assert written(tmp_path, views.constant(values), ["Q4_K"], importance=importance) == [b"".join(apart)]
    assert written(tmp_path, views.constant(values), ["Q4_K"]) != [b"".join(apart)]


@pytest.mark.parametrize(
    ("value", "dtype", "check"),
    [
        *[(np.nan, dtype, "not-finite") for dtype in ("F32", "BF16", "F16", "Q8_0", "Q4_K")],
        (np.inf, "BF16", "not-finite"),
        (7e4, "F16", "overflow"),
        (1e7, "Q8_0", "overflow"),
        (1e9, "Q4_K", "overflow"),
    ],
)
def test_values_that_cannot_be_stored_are_refused_by_name(tmp_path, value, dtype, check):
    values = np.zeros((40, 256))
    values[33, 7] = value
    with pytest.raises(Refusal, match=rf"\[{check}\]: `blk.3.up`"):
        written(tmp_path, views.constant(values), [dtype], name="blk.3.up")


def test_a_clip_bound_may_be_infinite_but_not_nan(tmp_path):
    assert written(tmp_path, views.constant(-np.inf), ["F32"], name="q.input_min") == [np.float32(-np.inf).tobytes()]
    with pytest.raises(Refusal):
        written(tmp_path, views.constant(np.nan), ["F32"], name="q.input_min")


def test_large_integers_and_empty_tensors_pass_through(tmp_path):
    integers = np.array([2**62 + 1, -5])
    integers.tofile(tmp_path / "input")
    entries = [
        Entry("none", views.zeros((0, 4)), "F32"),
        Entry("ids", Stored(InputFile(tmp_path / "input"), 0, (2,), "I64"), "I64"),
    ]
    run([WeightFile("a", b"", entries), WeightFile("b", b"only a header", [])], tmp_path, 1, None, True)
    assert (tmp_path / "a").read_bytes() == integers.tobytes()
    assert (tmp_path / "b").read_bytes() == b"only a header"


def test_drives_without_direct_io_and_systems_without_positional_reads(tmp_path, monkeypatch):
    tensor = stored(tmp_path, (1500, 1024))
    expected = written(tmp_path, tensor, ["Q8_0", "BF16"])

    def refuse(self, wanted):
        raise OSError(errno.EINVAL, "Invalid argument")

    monkeypatch.setattr(Sink, "_set_direct", refuse)
    monkeypatch.delattr(os, "preadv", raising=False)
    assert written(tmp_path, tensor, ["Q8_0", "BF16"]) == expected


@pytest.mark.skipif(not get_host_cpu_features().get("avx2"), reason="this CPU cannot run AVX2 code")
@pytest.mark.parametrize("features", ["+avx2,+fma", "+avx,+fma"])
def test_bytes_are_the_same_on_an_older_cpu(tmp_path, features):
    def convert(name, **settings):
        inputs = ["--base", GOLDEN / "tiny" / "base", "--adapter", GOLDEN / "tiny" / "adapter"]
        command = [sys.executable, "-m", "qconvert", "gguf", *inputs, "--outtype", "q4_k_m,bf16", "-o", tmp_path / name]
        subprocess.run(command, check=True, cwd=ROOT, env=os.environ | settings)
        return [path.read_bytes() for path in sorted((tmp_path / name).iterdir())]

    assert convert("held", NUMBA_CPU_NAME="x86-64", NUMBA_CPU_FEATURES=features) == convert("host")
