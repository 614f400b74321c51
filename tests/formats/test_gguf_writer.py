import numpy as np
import pytest
from gguf import GGUFValueType as Type
from hypothesis import given, settings
from hypothesis import strategies as st

from qconvert.base.errors import Refusal
from qconvert.core.plan import Entry
from qconvert.core.views import constant, zeros
from qconvert.formats.gguf_reader import read_gguf
from qconvert.formats.gguf_writer import weight_file, weight_files
from tests.support.ggufs import package_values, write_floats, write_with_package
from tests.support.references import llama_source, run_llama

ARCHITECTURE = {"general.architecture": "llama"}


def counting(*shapes):
    arrays = [np.arange(np.prod(shape), dtype=np.float32).reshape(shape) + 0.5 for shape in shapes]
    return {f"t{index}": array for index, array in enumerate(arrays)}


def entries(arrays):
    return [Entry(name, constant(array), "F32") for name, array in arrays.items()]


@pytest.mark.parametrize("alignment", [32, 8, 256])
def test_bytes_equal_the_gguf_packages(tmp_path, alignment):
    words = ["", "a b", "é\0€", "😀", *map(str, range(5000))]
    cases = {
        "general.alignment": (alignment, (alignment, Type.UINT32)),
        "int": (2**32 - 1, (2**32 - 1, Type.UINT32)),
        "float": (1e-5, (1e-5, Type.FLOAT32)),
        "whole float": (10000.0, (10000.0, Type.FLOAT32)),
        "bool": (False, (False, Type.BOOL)),
        "clé": ("ü\n", ("ü\n", Type.STRING)),
        "u16": (np.uint16(7), (7, Type.UINT16)),
        "i64": (np.int64(-(2**40)), (-(2**40), Type.INT64)),
        "f64": (np.float64(0.1), (0.1, Type.FLOAT64)),
        "words": (words, (words, Type.ARRAY, Type.STRING)),
        "ints": ([-1, 2], ([-1, 2], Type.ARRAY, Type.INT32)),
        "floats": ((1, 0.5), ([1.0, 0.5], Type.ARRAY, Type.FLOAT32)),
        "bools": ([True, False], ([True, False], Type.ARRAY, Type.BOOL)),
        "u32s": (np.array([1, 2], np.uint32), ([1, 2], Type.ARRAY, Type.UINT32)),
    }
    arrays = counting((3,), (5, 7), (2, 3, 4), (2, 1, 3, 5))
    theirs = write_with_package(
        tmp_path / "theirs.gguf",
        {key: case[1] for key, case in cases.items()},
        {name: (array, "F32") for name, array in arrays.items()},
    )
    file = weight_file("ours.gguf", entries(arrays), ARCHITECTURE | {key: case[0] for key, case in cases.items()})
    assert write_floats(tmp_path, [file]).read_bytes() == theirs.read_bytes()
    assert file.nbytes == theirs.stat().st_size


@pytest.mark.parametrize("value", [-1, 2**32, 2**70, [2**31], 1e39, "\ud800", None, {}, ["a", 1], [1, "a"], [[1], [2]]])
def test_a_value_that_does_not_fit_is_refused_by_key(value):
    with pytest.raises(Refusal, match=r"llama\.context_length"):
        weight_file("a.gguf", [], {"llama.context_length": value})


@pytest.mark.parametrize(("name", "shape"), [("n" * 64, (2,)), ("five", (1, 2, 1, 2, 1))])
def test_a_tensor_that_ggml_cannot_load_is_refused(name, shape):
    with pytest.raises(Refusal, match=name):
        weight_file("a.gguf", [Entry(name, zeros(shape), "F32")], {})


def test_a_real_vocabulary_is_copied_exactly():
    path = llama_source() / "models" / "ggml-vocab-gemma-4.gguf"
    metadata = read_gguf(path).metadata
    assert len(metadata["tokenizer.ggml.tokens"]) == 262144
    assert weight_file("a.gguf", [], metadata.encoded).header.rstrip(b"\0") == path.read_bytes().rstrip(b"\0")


def test_parts_stay_under_the_size_and_llama_cpp_joins_them(tmp_path):
    arrays = counting((100,), (3, 90), (900,), (7,), (11,), (300,))
    files = weight_files("m.gguf", entries(arrays), ARCHITECTURE | {"text": "x" * 500}, max_size=2000)
    assert [file.name for file in files] == [f"m-0000{number}-of-00004.gguf" for number in (1, 2, 3, 4)]
    assert [[entry.name for entry in file.entries] for file in files if file.nbytes > 2000] == [["t2"]]
    run_llama("llama-gguf-split", "--merge", write_floats(tmp_path, files), tmp_path / "joined.gguf")
    np.testing.assert_equal(package_values(tmp_path / "joined.gguf"), arrays)
    assert list(read_gguf(tmp_path / "joined.gguf").tensors) == list(arrays)


def test_a_model_that_fits_is_not_split():
    [file] = weight_files("m.gguf", entries(counting((4,), (4,))), {"split.count": np.uint16(3)}, max_size=10_000)
    assert file.name == "m.gguf"
    assert b"split" not in file.header


TEXT = st.text(st.characters(codec="utf-8"), max_size=12)
FLOATS = st.floats(width=32, allow_nan=False)
VALUES = st.one_of(
    TEXT,
    st.booleans(),
    st.integers(0, 2**32 - 1),
    FLOATS,
    *(st.lists(element, max_size=5) for element in (TEXT, st.booleans(), st.integers(-(2**31), 2**31 - 1), FLOATS)),
)


@settings(max_examples=100)
@given(
    metadata=st.dictionaries(TEXT.map("key.{}".format), VALUES, max_size=6),
    shapes=st.lists(st.lists(st.integers(1, 5), min_size=1, max_size=4), max_size=5),
    max_size=st.none() | st.integers(1, 2000),
)
def test_round_trip(tmp_path_factory, metadata, shapes, max_size):
    arrays = counting(*shapes)
    files = weight_files("m.gguf", entries(arrays), metadata, max_size=max_size)
    assert max_size is None or all(file.nbytes <= max_size or len(file.entries) <= 1 for file in files)
    model = read_gguf(write_floats(tmp_path_factory.mktemp("trip"), files))
    assert {key: model.metadata[key] for key in metadata} == metadata
    assert len(model.metadata) == len(metadata) + 3 * (len(files) > 1)
    np.testing.assert_equal({name: tensor.array() for name, tensor in model.tensors.items()}, arrays)
