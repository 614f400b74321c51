import contextlib
import struct

import gguf
import numpy as np
import pytest
from gguf import GGUFValueType as Type
from hypothesis import given, settings
from hypothesis import strategies as st

from qconvert.base.errors import Refusal
from qconvert.base.limits import HEADER_BYTES
from qconvert.formats.gguf_reader import is_gguf, read_gguf
from qconvert.formats.gguf_writer import weight_file
from tests.support.ggufs import write_hollow, write_with_package

SCALARS = {
    Type.UINT8: 200, Type.INT8: -100, Type.UINT16: 60000, Type.INT16: -30000, Type.UINT32: 2**32 - 1,
    Type.INT32: -(2**31), Type.UINT64: 2**64 - 1, Type.INT64: -(2**63), Type.FLOAT32: 0.25, Type.FLOAT64: 0.1,
    Type.BOOL: True, Type.STRING: "é" * 50_000,
}  # fmt: skip


def text(string):
    return struct.pack("<Q", len(string)) + string


def key(name, code, value):
    return text(name) + struct.pack("<I", code) + value


def tensor(name=b"t", sizes=(8,), code=0, offset=0):
    return text(name) + struct.pack(f"<I{len(sizes)}QIQ", len(sizes), *sizes, code, offset)


def raw(keys=(), tensors=(), version=3, counts=None, data=128):
    header = (
        b"GGUF" + struct.pack("<IQQ", version, *(counts or (len(tensors), len(keys)))) + b"".join([*keys, *tensors])
    )
    return header + bytes(-len(header) % 32 + data)


def check_of(path):
    with pytest.raises(Refusal) as caught:
        read_gguf(path)
    assert str(path.parent) in str(caught.value)
    return caught.value.problems[0].check


def test_every_value_type_is_read_and_copied_exactly(tmp_path):
    metadata = {kind.name: (value, kind) for kind, value in SCALARS.items()}
    metadata |= {f"{kind.name}s": ([value] * 3, Type.ARRAY, kind) for kind, value in SCALARS.items()}
    path = write_with_package(tmp_path / "a.gguf", metadata)
    read = read_gguf(path).metadata
    assert dict(read) == {"general.architecture": "llama"} | {name: case[0] for name, case in metadata.items()}
    assert (read.encoded["INT16s"].type_name, read.encoded["INT16s"].count) == ("array of int16", 3)
    assert weight_file("b.gguf", [], read.encoded).header == path.read_bytes()


@pytest.mark.parametrize(
    "dtype", sorted(gguf.GGMLQuantizationType.__members__.keys() - {"I8", "I16", "I32", "I64", "F64"})
)
def test_rows_decode_as_in_the_gguf_package(tmp_path, dtype):
    kind = gguf.GGMLQuantizationType[dtype]
    values, size = gguf.GGML_QUANT_SIZES[kind]
    data = np.random.default_rng(0).integers(0, 256, (2, 3, 512 // values * size), np.uint8)
    path = write_with_package(tmp_path / "a.gguf", tensors={"first": (np.ones(3, "f4"), "F32"), "t": (data, dtype)})
    read = read_gguf(path).tensors["t"]
    assert (read.shape, read.dtype) == ((2, 3, 512), dtype)
    if dtype in ("Q8_1", "Q8_K", "Q1_0"):
        with pytest.raises(Refusal, match=dtype):
            read.array()
        return
    with np.errstate(all="ignore"):
        want = gguf.dequantize(data, kind).reshape(6, 512)
    assert np.isfinite(want).mean() > 0.5
    np.testing.assert_allclose(read.read(2, 5), want[2:5], rtol=1e-6, atol=0)


def test_offsets_past_four_gigabytes(tmp_path):
    path = write_hollow(tmp_path / "a.gguf", {"large": (2**15 + 1, 2**15), "after": (8,)}, {})
    with path.open("r+b") as file:
        file.seek(-64, 2)
        file.write(np.arange(16, dtype="f4").tobytes())
    tensors = read_gguf(path).tensors
    assert tensors["after"].offset == gguf.GGUFReader(path).tensors[1].data_offset > 2**32
    assert tensors["large"].read(2**15)[0, -8:].tolist() + tensors["after"].array().tolist() == list(range(16))


@pytest.mark.parametrize(
    ("content", "check"),
    [
        (b"", "not-gguf"),
        (b"version https://git-lfs.github.com/spec/v1\n", "not-gguf"),
        (b"GGUF\3\0", "truncated"),
        (raw(version=1), "gguf-version"),
        (raw(version=3 << 24), "gguf-version"),
        (raw(counts=(2**60, 0)), "over-limit"),
        (raw(counts=(0, 2**60)), "over-limit"),
        (raw([struct.pack("<Q", 2**63)]), "over-limit"),
        (raw([key(b"", 0, b"\1")]), "gguf-structure"),
        (raw([key(b"\xff", 0, b"\1")]), "gguf-structure"),
        (raw([key(b"a", 0, b"\1")] * 2), "gguf-structure"),
        (raw([key(b"a", 13, b"")]), "gguf-structure"),
        (raw([key(b"a", 8, struct.pack("<Q", 2**64 - 1))]), "truncated"),
        (raw([key(b"a", 9, struct.pack("<IQ", 9, 1))]), "gguf-structure"),
        (raw([key(b"a", 9, struct.pack("<IQ", 8, 2**40))]), "over-limit"),
        (raw([key(b"a", 9, struct.pack("<IQ", 8, 1000))]), "truncated"),
        (raw([key(b"a", 9, struct.pack("<IQQ", 8, 2, 2**64 - 1))]), "truncated"),
        (raw([key(b"a", 9, struct.pack("<IQ", 6, 1000))]), "truncated"),
        (raw([key(b"general.alignment", 4, struct.pack("<I", 0))]), "gguf-structure"),
        (raw([key(b"general.alignment", 4, struct.pack("<I", 24))]), "gguf-structure"),
        (raw([key(b"general.alignment", 8, text(b"32"))]), "gguf-structure"),
        (raw([key(b"general.alignment", 4, struct.pack("<I", 2**31))]), "over-limit"),
        (raw([key(b"split.count", 8, text(b"2"))]), "gguf-structure"),
        (raw([key(b"split.count", 2, b"\2\0")]), "gguf-split"),
        (raw(tensors=[tensor(b"n" * 64)]), "over-limit"),
        (raw(tensors=[tensor(sizes=(1,) * 5)]), "over-limit"),
        (raw(tensors=[tensor(sizes=(2**63, 2))]), "over-limit"),
        (raw(tensors=[tensor(sizes=(0, 2**62))]), "over-limit"),
        (raw(tensors=[tensor(code=4)]), "gguf-type"),
        (raw(tensors=[tensor(sizes=(16, 2), code=8)]), "gguf-structure"),
        (raw(tensors=[tensor(sizes=(), code=8)]), "gguf-structure"),
        (raw(tensors=[tensor(offset=32)]), "gguf-structure"),
        (raw(tensors=[tensor(), tensor(b"overlaps")]), "gguf-structure"),
        (raw(tensors=[tensor(), tensor(offset=32)]), "gguf-structure"),
        (raw(tensors=[tensor()], data=31), "truncated"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_lying_header_is_refused(tmp_path, content, check):
    (tmp_path / "a.gguf").write_bytes(content)
    assert check_of(tmp_path / "a.gguf") == check


def test_a_huge_header_is_refused_without_being_read(tmp_path):
    with (tmp_path / "a.gguf").open("wb") as file:
        file.write(raw([key(b"a", 8, struct.pack("<Q", HEADER_BYTES))]))
        file.truncate(2 * HEADER_BYTES)
    assert check_of(tmp_path / "a.gguf") == "over-limit"


SOUND = raw(
    [key(b"words", 9, struct.pack("<IQ", 8, 2) + text(b"ab") + text(b"c")), key(b"general.alignment", 4, b" \0\0\0")],
    [tensor(b"a", (4, 2)), tensor(b"b", (32,), 8, 32)],
    data=66,
)


def test_every_truncation_is_refused(tmp_path):
    path = tmp_path / "a.gguf"
    path.write_bytes(SOUND)
    assert is_gguf(path)
    assert read_gguf(path).metadata["words"] == ["ab", "c"]
    for size in range(len(SOUND)):
        path.write_bytes(SOUND[:size])
        assert check_of(path) == ("not-gguf" if size < 4 else "truncated")


@settings(max_examples=500)
@given(st.dictionaries(st.integers(0, len(SOUND) - 67), st.integers(0, 255), min_size=1, max_size=4))
def test_a_corrupted_header_is_refused_or_stays_inside_the_file(tmp_path_factory, changes):
    path = tmp_path_factory.getbasetemp() / "corrupted.gguf"
    path.write_bytes(bytes(changes.get(index, byte) for index, byte in enumerate(SOUND)))
    with contextlib.suppress(Refusal):
        model = read_gguf(path)
        assert len(dict(model.metadata)) <= 3
        for read in model.tensors.values():
            assert read.offset + read.nbytes <= len(SOUND)
            assert sum(read.read(*rows).size for rows in read.tiles()) == read.size


@pytest.fixture
def parts(tmp_path):
    tensors = {f"t{index}": (np.full((2, 3), index, "f4"), "F32") for index in range(5)}
    write_with_package(tmp_path / "m.gguf", tensors=tensors, split_max_tensors=2)
    return sorted(tmp_path.iterdir())


def test_any_part_opens_the_whole_model(parts):
    for part in parts:
        model = read_gguf(part)
        assert model.metadata["general.architecture"] == "llama"
        assert [read.array().mean() for read in model.tensors.values()] == [0, 1, 2, 3, 4]
        assert [file.path for file in model.files] == parts


def test_a_missing_or_misplaced_part_is_named(parts):
    parts[1].unlink()
    with pytest.raises(Refusal, match=r"m-00002-of-00003.gguf`, part 2 of 3, is missing"):
        read_gguf(parts[0])
    parts[1].write_bytes(parts[2].read_bytes())
    with pytest.raises(Refusal, match=r"m-00002-of-00003.gguf` does not belong"):
        read_gguf(parts[0])
