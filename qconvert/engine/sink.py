"""Writing a large file from start to end, past the page cache where the filesystem allows.

A 60 GB output would otherwise evict everything that the user has cached, and filling the cache is slower than
the disk. Direct writes need whole, aligned pages, so each piece is computed in a buffer at the same offset within
its page as it will have in the file, and the unfinished page is carried over to the front of the next buffer.
"""

import errno
import os
import sys
from contextlib import suppress
from pathlib import Path

from qconvert.base.dtypes import Bytes
from qconvert.base.memory import PAGE, aligned_bytes


class Sink:
    def __init__(self, path: Path) -> None:
        self._file = path.open("wb", buffering=0)
        self._carry = aligned_bytes(PAGE)
        self.size = 0
        self._is_direct = False
        with suppress(OSError):  # many network and FUSE drives refuse
            self._set_direct(True)

    def append(self, buffer: Bytes, size: int) -> None:
        """Write `size` bytes, which stand in the page-aligned `buffer` at the file's size so far modulo `PAGE`."""
        lead = self.size % PAGE
        buffer[:lead] = self._carry[:lead]
        rest = (lead + size) % PAGE
        whole = lead + size - rest
        self._write(buffer[:whole])
        self._carry[:rest] = buffer[whole : whole + rest]
        self.size += size

    def finish(self) -> None:
        """Write the last partial page, and close."""
        if self._is_direct:
            self._set_direct(False)
        self._write(self._carry[: self.size % PAGE])
        self.close()

    def close(self) -> None:
        self._file.close()

    def _write(self, data: Bytes) -> None:
        rest = data.data
        while rest:
            try:
                rest = rest[self._file.write(rest) :]
            except OSError as error:
                if not (self._is_direct and error.errno == errno.EINVAL):
                    raise
                self._set_direct(False)  # the drive took the flag, but wants another alignment

    def _set_direct(self, wanted: bool) -> None:
        if sys.platform == "linux":
            import fcntl

            fcntl.fcntl(self._file, fcntl.F_SETFL, os.O_DIRECT if wanted else 0)
            self._is_direct = wanted
