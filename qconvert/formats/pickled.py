"""`.bin` files that `torch.save` wrote. torch unpickles them, weights only, and the values are read in place."""

import pickle
import struct
import zipfile
from pathlib import Path
from typing import Any

import numpy as np

from qconvert.base import limits
from qconvert.base.dtypes import NUMPY_TYPES, Bytes
from qconvert.base.errors import refusal
from qconvert.core.stored import InputFile, Stored, spans_of
from qconvert.formats.safetensors import check_shape

_TYPES = {f"torch.{element.name}": name for name, element in NUMPY_TYPES.items()}
# torch's restricted unpickler reports damage with whatever its next step happens to raise.
_DAMAGE = (
    *(RuntimeError, EOFError, OSError, LookupError, ValueError, TypeError, AttributeError, AssertionError),
    *(struct.error, zipfile.BadZipFile),
)
_SAVE_AGAIN = "fetch the file again, or ask its author for safetensors"


class _PickleFile(InputFile):
    """Offsets past the file's end address tensors held in memory: strided ones, and those of torch's old format."""

    def __init__(self, path: Path) -> None:
        super().__init__(path)
        self._held: list[Bytes] = []

    def hold(self, data: Bytes) -> int:
        self._held.append(data)
        return len(self._held) << 48

    def read_into(self, offset: int, out: Bytes) -> None:
        number, start = divmod(offset, 1 << 48)
        if number:
            out[:] = self._held[number - 1][start : start + out.size]
        else:
            super().read_into(offset, out)


def read_pickle(path: Path) -> dict[str, Stored]:
    torch = _import_torch(path)
    file = _PickleFile(path)
    try:
        records = _plain_records(file)
        state = torch.load(path, map_location="cpu", weights_only=True, mmap=bool(records))
    except pickle.UnpicklingError as error:
        message = f"`{path}` is damaged, or holds more than tensors and could run code when loaded"
        raise refusal("bad-pickle", message, _SAVE_AGAIN) from error
    except _DAMAGE as error:
        message = f"`{path}` is cut short or unfinished, or is not a file that torch saved"
        raise refusal("bad-pickle", message, _SAVE_AGAIN) from error
    if not isinstance(state, dict) or not all(_is_weight(torch, *item) for item in state.items()):
        raise refusal("bad-pickle", f"`{path}` is not a plain dict of names and tensors", "save with `save_pretrained`")
    limits.require_within(len(state), limits.TENSORS, f"the number of tensors in `{path}`")

    # The storages are slices of one mapping of the file, so they lie as far apart in memory as their records do.
    memory = [tensor.untyped_storage() for tensor in state.values()]
    storages = {(storage.data_ptr(), storage.nbytes()) for storage in memory if storage.nbytes()}
    mapped_at = min(storages, default=(0, 0))[0] - min(records, default=(0, 0))[0]
    in_place = {(address - mapped_at, size) for address, size in storages} == records
    tensors = {}
    for name, tensor in state.items():
        check_shape(name, list(tensor.shape))
        if in_place and tensor.is_contiguous() and tensor.numel():
            offset = tensor.data_ptr() - mapped_at
        else:
            offset = file.hold(tensor.detach().reshape(-1).contiguous().view(torch.uint8).numpy())
        tensors[name] = Stored(file, offset, tensor.shape, _TYPES[str(tensor.dtype)])
    file.watch([span for span in spans_of(tensors) if span.end <= file.size])
    return tensors


def _import_torch(path: Path) -> Any:
    hint = "install it with `pip install 'torch>=2.6'`, or through qconvert's `[torch]` extra"
    try:
        import torch
    except ImportError as error:
        raise refusal("needs-torch", f"`{path}` is a pickle, and reading one needs torch", hint) from error
    if torch.__version__ < "2.6":  # compared as versions; before 2.6, `weights_only` could be evaded (CVE-2025-32434)
        raise refusal("needs-torch", f"torch {torch.__version__} cannot load the pickle `{path}` safely", hint)
    return torch


def _is_weight(torch: Any, name: object, tensor: Any) -> bool:
    if not (isinstance(name, str) and name.isprintable() and isinstance(tensor, torch.Tensor)):
        return False
    is_dense = tensor.layout == torch.strided and tensor.device.type == "cpu" and not tensor.is_nested
    return is_dense and str(tensor.dtype) in _TYPES and tensor.nbytes <= tensor.untyped_storage().nbytes()


def _plain_records(file: InputFile) -> set[tuple[int, int]]:
    """The offset and size of each storage in the zip archive. Empty, unless all can be read as they lie."""
    if file.first_bytes(2) != b"PK":
        return set()
    records = set()
    with zipfile.ZipFile(file.path) as archive:
        inflated = sum(member.file_size for member in archive.infolist())
        limits.require_within(inflated, limits.INFLATION * file.size, f"the unzipped size of `{file.path}`")
        for member in archive.infolist():
            if member.compress_type != zipfile.ZIP_STORED:
                return set()
            if member.filename.endswith("/byteorder") and archive.read(member) != b"little":
                return set()
            if member.filename.split("/")[1:-1] == ["data"] and member.file_size:
                # A member's data follows a 30-byte header that ends with the lengths of two more fields.
                lengths = np.frombuffer(file.read(member.header_offset + 26, 4), "<u2")
                records.add((member.header_offset + 30 + int(lengths.sum()), member.file_size))
    return records
