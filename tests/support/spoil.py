"""Copies of a healthy model to spoil, and the names of what `verify` then finds."""

import json
import shutil

import numpy as np

import qconvert
from qconvert.base.dtypes import NUMPY_TYPES
from qconvert.core.plan import Entry
from qconvert.core.views import zeros
from qconvert.formats import gguf_writer, safetensors
from qconvert.formats.gguf_reader import read_gguf
from tests.support.references import GOLDEN

BASE, ADAPTER = GOLDEN / "tiny" / "base", GOLDEN / "tiny" / "adapter"
INPUTS = {"base": BASE, "adapters": [ADAPTER]}


def found(path, **options):
    return [finding.check for finding in qconvert.verify(path, **options).findings]


def only_finding(path, **options):
    (finding,) = qconvert.verify(path, **options).findings
    assert finding.hint
    return finding


def copy(folder, target):
    return shutil.copytree(folder, target / "copy")


def edit_json(path, **changes):
    """None deletes a key."""
    value = json.loads(path.read_text("utf-8")) | changes
    path.write_text(json.dumps({key: item for key, item in value.items() if key not in changes or item is not None}))


def load_arrays(path):
    return {name: tensor.load() for name, tensor in safetensors.read_header(path)[0].items()}


def save_arrays(path, arrays):
    types = {dtype: name for name, dtype in NUMPY_TYPES.items()}
    entries = [Entry(name, zeros(array.shape), types[array.dtype]) for name, array in arrays.items()]
    file = safetensors.weight_file(path.name, entries, {"format": "pt"})
    path.write_bytes(file.header + b"".join(arrays[entry.name].tobytes() for entry in file.entries))


def edit_weights(folder, change):
    """`change` edits the dict of arrays in place, or returns another."""
    arrays = load_arrays(folder / "model.safetensors")
    save_arrays(folder / "model.safetensors", change(arrays) or arrays)
    return folder


def edit_gguf(source, target, metadata=None, tensors=None):
    """A copy with some keys and tensors changed. None deletes one; a tensor is given as a float array."""
    model = read_gguf(source)
    data = {name: (t.shape, t.dtype, t.byte_range(0, t.nbytes, "test").tobytes()) for name, t in model.tensors.items()}
    for name, array in (tensors or {}).items():
        data[name] = (
            None if array is None else (array.shape, "F16" if array.dtype == np.float16 else "F32", array.tobytes())
        )
    entries = [Entry(name, zeros(item[0]), item[1]) for name, item in data.items() if item]
    keys = {key: value for key, value in (model.metadata.encoded | (metadata or {})).items() if value is not None}
    file = gguf_writer.weight_file(target.name, entries, keys)
    target.write_bytes(file.header + b"".join(data[entry.name][2] + bytes(entry.padding) for entry in file.entries))
    return target
