"""safetensors headers. The library cannot write a stream, and it maps files without telling where a tensor lies.

Layout: a little-endian u64, that many bytes of JSON, then the tensors' bytes with no gaps.
"""

import json
import math
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from qconvert.base import limits
from qconvert.base.dtypes import NUMPY_TYPES, block_layout
from qconvert.base.errors import Refusal, refusal
from qconvert.core.plan import Entry, WeightFile
from qconvert.core.stored import InputFile, Stored, spans_of
from qconvert.formats.json_file import open_input, parse_object

_FETCH_AGAIN = "download, copy or save the file again"


def read_header(source: Path | InputFile) -> tuple[dict[str, Stored], dict[str, str]]:
    """The tensors, in file order, and the metadata. Every tensor is known to lie whole inside the file."""
    file = source if isinstance(source, InputFile) else open_input(source)
    header, data_start = _read_json(file)
    if (metadata := header.pop("__metadata__", None)) is None:
        metadata = {}
    if not isinstance(metadata, dict) or not all(isinstance(value, str) for value in metadata.values()):
        raise _damaged(file, "its metadata is not all text")
    try:
        "".join([*header, *metadata, *metadata.values()]).encode()
    except UnicodeEncodeError as error:
        raise _damaged(file, "it holds a name that is not Unicode") from error
    limits.require_within(len(header), limits.TENSORS, f"the number of tensors in `{file.path}`")

    tensors = [(name, _tensor(file, data_start, name, record)) for name, record in header.items()]
    tensors.sort(key=lambda item: (item[1].offset, item[1].nbytes))
    end = data_start
    for name, tensor in tensors:
        if tensor.offset != end:
            raise _damaged(file, f"`{name}` does not start where the tensor before it ends")
        end += tensor.nbytes
    if end > file.size:
        raise _truncated(file, end)
    if end < file.size:
        raise _damaged(file, f"{file.size - end:,} bytes follow the last tensor")
    stored = dict(tensors)
    file.watch(spans_of(stored))
    return stored, metadata


def weight_file(name: str, entries: Iterable[Entry], metadata: Mapping[str, str], variant: str = "") -> WeightFile:
    """A file of these entries. Wider types come first, as in the library's files, so that every tensor is aligned."""
    ordered = sorted(entries, key=lambda entry: -block_layout(entry.type)[1])
    header: dict[str, Any] = {"__metadata__": dict(metadata)} if metadata else {}
    end = 0
    for entry in ordered:
        offsets = [end, end + entry.nbytes]
        end += entry.nbytes
        header[entry.name] = {"dtype": entry.type, "shape": entry.tensor.shape, "data_offsets": offsets}
    text = json.dumps(header, separators=(",", ":"), ensure_ascii=False).encode()
    text += b" " * (-len(text) % 8)
    return WeightFile(name, len(text).to_bytes(8, "little") + text, ordered, variant)


def _read_json(file: InputFile) -> tuple[dict[str, Any], int]:
    if file.size < 10:
        raise _truncated(file, 10)
    start = file.read(0, 9)
    if start[8:] not in b"{ \t\r\n":
        raise refusal("bad-header", f"`{file.path}` is not a safetensors file", _FETCH_AGAIN)
    length = int.from_bytes(start[:8], "little")
    limits.require_within(length, limits.HEADER_BYTES, f"the header size of `{file.path}`")
    if 8 + length > file.size:
        raise _truncated(file, 8 + length)
    return parse_object(file.read(8, length), f"the header of `{file.path}`", "bad-header"), 8 + length


def _tensor(file: InputFile, data_start: int, name: str, record: object) -> Stored:
    match record:
        case {"dtype": str(dtype), "shape": list(shape), "data_offsets": [int(begin), int(end)]}:
            if dtype not in NUMPY_TYPES:
                message = f"`{name}` in `{file.path}` has type `{dtype}`, which qconvert cannot read"
                raise refusal("unknown-packing", message, "use a 16-bit or bitsandbytes release of this model")
            if not all(type(size) is int and size >= 0 for size in shape):
                raise _damaged(file, f"the shape of `{name}` is not a list of sizes")
            check_shape(name, shape)
            tensor = Stored(file, data_start + begin, shape, dtype)
            if end - begin != tensor.nbytes:
                raise _damaged(file, f"`{name}` is given {end - begin:,} bytes, and its shape needs {tensor.nbytes:,}")
            return tensor
    raise _damaged(file, f"`{name}` lacks a type, a shape or offsets")


def check_shape(name: str, shape: list[int]) -> None:
    """Refuse a shape that is over the limits. A zero hides the other sizes from the check against the file's size."""
    if len(shape) > limits.DIMENSIONS or math.prod(filter(None, shape)) > limits.ROW:
        limits.require_within(len(shape), limits.DIMENSIONS, f"the number of axes of `{name}`")
        limits.require_within(math.prod(filter(None, shape)), limits.VALUES, f"the size of `{name}`")
        if len(shape) > 1:  # the scales of a packed stack of experts are one long vector
            limits.require_within(shape[-1], limits.ROW, f"the row length of `{name}`")


def _damaged(file: InputFile, reason: str) -> Refusal:
    return refusal("bad-header", f"`{file.path}` is damaged: {reason}", _FETCH_AGAIN)


def _truncated(file: InputFile, size: int) -> Refusal:
    message = f"`{file.path}` is cut short"
    return refusal("truncated", message, _FETCH_AGAIN, expected=f"at least {size:,} bytes", found=f"{file.size:,}")


def with_first_key(file: WeightFile, key: str, text: str) -> WeightFile:
    metadata = json.loads(file.header[8:]).get("__metadata__", {})
    metadata.pop(key, None)
    return weight_file(file.name, file.entries, {key: text} | metadata, file.variant)
