"""Tensors that lie plainly in a file, read by position: mapped pages would count as our memory."""

import os
import threading
import weakref
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from qconvert.base.dtypes import NUMPY_TYPES, Bytes, Floats, as_floats, byte_size
from qconvert.base.errors import Refusal, fold_names, refusal
from qconvert.base.memory import scratch
from qconvert.core.tensor import Tensor
from qconvert.core.unfinished import GapFinder, Span
from qconvert.kernels.operand import HALVES, KINDS, Operand, in_sequence

_FEW_VALUES = 1 << 14  # not worth loading a kernel for


class InputFile:
    """A file that is open for reading from any thread, until nothing refers to it."""

    _gaps: GapFinder | None = None

    def __init__(self, path: Path) -> None:
        self.path = path
        try:
            self._file = path.open("rb", buffering=0)
        except OSError as error:
            raise self._unreadable(error) from error
        weakref.finalize(self, self._file.close)
        self._lock = threading.Lock()
        status = os.fstat(self._file.fileno())
        self.size = status.st_size
        self.modified = status.st_mtime_ns
        self._is_sparse = hasattr(status, "st_blocks") and 512 * status.st_blocks < self.size / 2

    def read_into(self, offset: int, out: Bytes) -> None:
        self._read_all(offset, out)
        if self._gaps:
            self._gaps.notice(offset, out)

    def _read_all(self, offset: int, out: Bytes) -> None:
        rest = out.data
        while rest:
            try:
                count = self._read_some(offset, rest)
            except OSError as error:
                raise self._unreadable(error) from error
            if not count:
                raise self._changed()
            offset += count
            rest = rest[count:]

    def first_bytes(self, count: int) -> bytes:
        """Fewer, if the file is shorter."""
        return self.read(0, min(self.size, count))

    def read(self, offset: int, size: int) -> bytes:
        out = np.empty(size, np.uint8)
        self.read_into(offset, out)
        return out.tobytes()

    def bytes_to_fetch(self, beside: Path) -> int:
        """What `fetch` will add to the drive that `beside` is on."""
        return 0

    def fetch(self) -> None:
        """Make the file local, if it is still on the hub."""

    def watch(self, spans: Sequence[Span]) -> None:
        """Refuse an unfinished download, as far as a few probes show it, and look for its zeros in all later reads."""
        gaps = GapFinder(spans)
        is_blank = gaps.is_blank(self._read_unwatched)
        if is_blank and self._is_sparse:
            return  # a header and a hole: a stand-in for a large model, since no download stops just there
        self._gaps = gaps
        gaps.probe(self._read_unwatched)
        if not is_blank:  # or else judging it would take reading it all
            self.check_finished()

    def check_finished(self) -> None:
        """Refuse the zeros of an unfinished download, if any were among the bytes read."""
        if self._gaps and (gap := self._gaps.find(self._read_unwatched)):
            stretch = f"its {gap.end - gap.begin:,} bytes from {gap.begin:,} on"
            raise self.unfinished(f"{stretch} are zeros, in {fold_names(gap.names, limit=2)}")

    def unfinished(self, sign: str) -> Refusal:
        message = f"`{self.path}` looks like an unfinished download or copy: {sign}"
        return refusal("unfinished-file", message, "let the download finish, or delete the file and fetch it again")

    def check_unchanged(self) -> None:
        """After the last read."""
        status = os.fstat(self._file.fileno())
        if (status.st_size, status.st_mtime_ns) != (self.size, self.modified):
            raise self._changed()
        self.check_finished()

    def _read_unwatched(self, offset: int, size: int) -> bytes:
        out = np.empty(size, np.uint8)
        self._read_all(offset, out)
        return out.tobytes()

    def _read_some(self, offset: int, out: memoryview) -> int:
        if hasattr(os, "preadv"):
            return os.preadv(self._file.fileno(), [out], offset)
        with self._lock:  # Windows has no positional read
            self._file.seek(offset)
            return self._file.readinto(out) or 0

    def _unreadable(self, error: OSError) -> Refusal:
        message = f"cannot read `{self.path}`: {error.strerror}"
        return refusal("read-failed", message, "check the file and its drive, then run again")

    def _changed(self) -> Refusal:
        message = f"`{self.path}` changed while it was being read"
        return refusal("input-changed", message, "wait for the training or download to finish, then run again")


class Stored(Tensor):
    """A row-major tensor at `offset` in a file."""

    def __init__(self, file: InputFile, offset: int, shape: Sequence[int], dtype: str) -> None:
        super().__init__(shape, dtype)
        self.file = file
        self.offset = offset
        self.nbytes = byte_size(dtype, shape)
        self.row_bytes = byte_size(dtype, (self.width,))
        if dtype in ("BF16", "F16"):
            self.operand_bits = 16

    def copy_into(self, start: int, out: Bytes) -> bool:
        self.file.read_into(self.offset + start * self.row_bytes, out)
        return True

    def operand(self, start: int, stop: int, purpose: str) -> Operand:
        if self.operand_bits != 16:
            return super().operand(start, stop, purpose)
        data = self.row_range(start, stop, purpose)
        return Operand(HALVES, in_sequence(stop - start), data, kind=KINDS[self.dtype])

    def row_range(self, start: int, stop: int, purpose: str) -> Bytes:
        return self.byte_range(start * self.row_bytes, stop * self.row_bytes, purpose)

    def byte_range(self, begin: int, end: int, purpose: str) -> Bytes:
        """The tensor's bytes begin..end, in this thread's scratch buffer for `purpose`."""
        if not 0 <= begin <= end <= self.nbytes:
            raise IndexError(f"bytes {begin}..{end} of {self.nbytes}")
        out = scratch(purpose, (end - begin,))
        self.file.read_into(self.offset + begin, out)
        return out

    def load(self) -> NDArray[Any]:
        """The whole tensor in its own type. For small tensors."""
        out = np.empty(self.nbytes, np.uint8)
        self.copy_into(0, out)
        return out.view(NUMPY_TYPES[self.dtype]).reshape(self.shape)

    def read_into(self, start: int, out: Floats) -> None:
        if self.dtype == "F32":
            self.copy_into(start, out.reshape(-1).view(np.uint8))
            return
        data = self.row_range(start, start + len(out), "stored")
        if self.dtype in ("BF16", "F16") and out.size > _FEW_VALUES:
            from qconvert.kernels.floats import widen

            widen(data, self.dtype, out)
        else:
            out.reshape(-1)[:] = as_floats(data, self.dtype)


def spans_of(tensors: Mapping[str, Stored]) -> list[Span]:
    return [Span(t.offset, t.offset + t.nbytes, name, tuple(t.shape), t.dtype) for name, t in tensors.items()]
