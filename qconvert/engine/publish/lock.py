"""One run at a time in a work folder, and telling a live run from a dead one."""

import os
import platform
import sys
import time
from contextlib import suppress
from pathlib import Path

from qconvert.engine.publish.drive import UNSUPPORTED

# Without locks, a run on another machine counts as dead once it has written nothing for this long.
SILENT_SECONDS = 600


class Lock:
    """The file `lock` in a folder that exists only while the lock is held, or after its holder was killed."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._path = folder / "lock"
        self._descriptor: int | None = None

    def acquire(self) -> bool:
        """False if a live run holds the lock."""
        while True:
            with suppress(FileExistsError):
                self._folder.mkdir()
            if self._folder.is_symlink() or self._path.is_symlink():
                return False
            try:
                return self._take()
            except FileNotFoundError:  # the last holder has just removed the folder
                continue

    def release(self) -> None:
        if self._descriptor is not None:
            # Closing comes first: Windows cannot remove an open file, and NFS would keep it under another name.
            descriptor, self._descriptor = self._descriptor, None
            try:
                os.close(descriptor)
            finally:
                with suppress(OSError):
                    self._path.unlink()
        with suppress(OSError):  # it holds another run's files, or some that could not be removed
            self._folder.rmdir()

    def _take(self) -> bool:
        try:
            descriptor = os.open(self._path, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o666)
            is_new = True
        except FileExistsError:
            descriptor = os.open(self._path, os.O_RDWR)
            is_new = False
        try:
            if self._is_free(descriptor, is_new):
                self._descriptor = descriptor
                os.write(descriptor, f"{os.getpid():<10} {platform.node():<255}".encode())
        finally:
            if self._descriptor is None:
                os.close(descriptor)
        return self._descriptor is not None

    def _is_free(self, descriptor: int, is_new: bool) -> bool:
        """Not by `FileLock`, which fails on a drive that answers ENOLCK, as NFS does without its lock daemon."""
        from filelock import lock_descriptor

        try:
            return lock_descriptor(descriptor, blocking=False)
        except OSError as error:
            if error.errno not in UNSUPPORTED:
                raise
            return is_new or self._holder_is_dead()

    def _holder_is_dead(self) -> bool:
        process, _, machine = self._path.read_text("utf-8", "replace").strip().partition(" ")
        is_here = process.isdecimal() and len(process) < 10 and machine.strip() == platform.node()
        if is_here and sys.platform != "win32":
            try:
                os.kill(int(process), 0)  # signal 0 only asks whether it exists, except on Windows
            except ProcessLookupError:
                return True
            except PermissionError:  # it exists, and is another user's
                pass
        return time.time() - max(path.lstat().st_mtime for path in self._folder.rglob("*")) > SILENT_SECONDS
