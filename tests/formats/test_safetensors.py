import json
import tempfile
from pathlib import Path

import numpy as np
import pytest
import safetensors
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.numpy import save

from qconvert.base import limits
from qconvert.base.dtypes import NUMPY_TYPES
from qconvert.base.errors import Refusal
from qconvert.core import views
from qconvert.core.plan import Entry
from qconvert.formats.safetensors import read_header, weight_file

names = st.text(min_size=1, max_size=8)
shapes = st.lists(st.integers(0, 4), max_size=3).map(tuple)
json_values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.sampled_from(["F32", "U8", "F4", "", "\ud800"]),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(["shape", "a"]), inner, max_size=2),
    max_leaves=4,
)


def read(content):
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "model.safetensors"
        path.write_bytes(content)
        tensors, metadata = read_header(path)
        return {name: (t.dtype, t.shape, t.load().tobytes()) for name, t in tensors.items()}, metadata


def read_with_library(content):
    return {name: (t["dtype"], tuple(t["shape"]), bytes(t["data"])) for name, t in safetensors.deserialize(content)}


def file_of(header, data=b""):
    text = json.dumps(header).encode()
    return len(text).to_bytes(8, "little") + text + data


def record(dtype="F32", shape=(2,), offsets=(0, 8)):
    return {"dtype": dtype, "shape": shape, "data_offsets": offsets}


@given(
    st.dictionaries(names, st.tuples(st.sampled_from(["F64", "F32", "F16", "BF16", "I64", "U8"]), shapes), max_size=5),
    st.dictionaries(names, names, min_size=1, max_size=2),
)
def test_reads_what_the_library_writes(layout, metadata):
    rng = np.random.default_rng(0)
    arrays = {name: np.array(rng.integers(0, 99, shape), NUMPY_TYPES[dtype]) for name, (dtype, shape) in layout.items()}
    content = save(arrays, metadata)
    assert read(content) == (read_with_library(content), metadata)


@given(st.dictionaries(names, st.tuples(st.sampled_from(sorted(NUMPY_TYPES)), shapes), max_size=5))
def test_the_library_reads_what_we_write(layout):
    entries = [Entry(name, views.zeros(shape), dtype) for name, (dtype, shape) in layout.items()]
    file = weight_file("model.safetensors", entries, {"format": "pt"})
    content, expected = file.header, {}
    for number, entry in enumerate(file.entries):
        assert len(content) % NUMPY_TYPES[entry.type].itemsize == 0
        expected[entry.name] = (*layout[entry.name], bytes([number % 2]) * entry.nbytes)
        content += expected[entry.name][2]
    assert len(content) == file.nbytes
    assert read_with_library(content) == expected
    assert read(content) == (expected, {"format": "pt"})


def assert_refused_or_as_the_library(content):
    try:
        tensors, _ = read(content)
    except Refusal:
        return
    assert tensors == read_with_library(content)


@settings(max_examples=300)
@given(st.sampled_from(["a", "b", "__metadata__"]), st.sampled_from([None, *record()]), json_values)
def test_a_header_with_any_value_replaced(name, field, value):
    header = {"__metadata__": {}, "a": record(), "b": record("U8", (2, 2), (8, 12))}
    header[name] = header[name] | {field: value} if field else value
    assert_refused_or_as_the_library(file_of(header, bytes(range(12))))


@settings(max_examples=300)
@given(st.integers(0, 140), st.binary(max_size=2), st.integers(0, 2))
def test_a_file_with_any_bytes_replaced(at, new, removed):
    content = save({"a": np.ones((2, 3), np.float32), "b": np.arange(4, dtype=np.uint8)})
    assert_refused_or_as_the_library(content[:at] + new + content[at + removed :])


@pytest.mark.parametrize(
    ("content", "check", "words"),
    [
        (b"", "truncated", "cut short"),
        (file_of({"a": record()}, bytes(7)), "truncated", "cut short"),
        (file_of({"a": record()})[:-3], "truncated", "cut short"),
        (file_of({"a": record()}, bytes(9)), "bad-header", "follow the last tensor"),
        (file_of({"a": record(), "b": record()}, bytes(8)), "bad-header", "does not start"),
        (file_of({"a": record(offsets=(-8, 0))}), "bad-header", "does not start"),
        (file_of({"a": record(shape=(1000,))}, bytes(8)), "bad-header", "needs 4,000"),
        (file_of({"a": record(shape=(-1, -2))}, bytes(8)), "bad-header", "not a list of sizes"),
        (file_of({"a": record("F4")}, bytes(8)), "unknown-packing", "`F4`"),
        (file_of({"a": record(shape=[1] * 9, offsets=(0, 4))}, bytes(4)), "over-limit", "axes"),
        (file_of({"a": record(shape=(1 << 62, 0), offsets=(0, 0))}), "over-limit", "size of `a`"),
        (file_of({"a": record(shape=(0, 1 << 30), offsets=(0, 0))}), "over-limit", "row length"),
        ((limits.HEADER_BYTES + 1).to_bytes(8, "little") + b"{}", "over-limit", "header size"),
        (b"<!DOCTYPE html><html>", "bad-header", "not a safetensors file"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n", "lfs-pointer", "git lfs pull"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_faults_are_named(content, check, words):
    with pytest.raises(Refusal, match=words) as refused:
        read(content)
    assert refused.value.problems[0].check == check


def test_offsets_past_four_gigabytes(tmp_path):
    size = (1 << 32) + 4096
    header = {"gap": record("U8", (size // 4096, 4096), (0, size)), "far": record(offsets=(size, size + 8))}
    with (tmp_path / "model.safetensors").open("wb") as file:
        file.write(file_of(header))
        file.seek(size - 1, 1)  # leaves a hole, which takes no space
        file.write(b"\x07" + np.float32([1.5, -2]).tobytes())
    tensors, _ = read_header(tmp_path / "model.safetensors")
    assert tensors["far"].array().tolist() == [1.5, -2]
    assert tensors["gap"].read(size // 4096 - 1)[0, -1] == 7
