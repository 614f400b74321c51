"""Small and hollow GGUFs for tests of the format and of the type mix."""

import gguf
import numpy as np

from qconvert.core.plan import Entry
from qconvert.core.views import zeros
from qconvert.formats.gguf_writer import weight_file


def write_floats(folder, files):
    """Write planned files whose entries are all F32, without the executor. Returns the first's path."""
    for file in files:
        data = (entry.tensor.array().tobytes() + bytes(entry.padding) for entry in file.entries)
        (folder / file.name).write_bytes(file.header + b"".join(data))
    return folder / files[0].name


def write_hollow(path, shapes, metadata, dtype="F32"):
    """A GGUF whose tensors are a hole in a sparse file."""
    file = weight_file(path.name, [Entry(name, zeros(shape), dtype) for name, shape in shapes.items()], metadata)
    with path.open("wb") as sink:
        sink.write(file.header)
        sink.truncate(file.nbytes)
    return path


def write_with_package(path, metadata=None, tensors=None, **options):
    """The `gguf` package's file. `metadata` maps keys to `add_key_value`'s arguments, `tensors` to (data, type)."""
    writer = gguf.GGUFWriter(path, "llama", **options)
    for key, arguments in (metadata or {}).items():
        writer.add_key_value(key, *arguments)
        if key == "general.alignment":
            writer.data_alignment = arguments[0]
    for name, (data, dtype) in (tensors or {}).items():
        writer.add_tensor(name, data, raw_dtype=gguf.GGMLQuantizationType[dtype])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def package_types(path):
    return {tensor.name: tensor.tensor_type.name for tensor in gguf.GGUFReader(path).tensors}


def package_values(path):
    """Each tensor of a file as float32, decoded by the `gguf` package."""
    tensors = gguf.GGUFReader(path).tensors
    return {tensor.name: np.array(gguf.dequantize(tensor.data, tensor.tensor_type)) for tensor in tensors}
