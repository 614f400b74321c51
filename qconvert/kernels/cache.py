"""Compiled kernels on disk. Every call to the private parts of numba's cache is in this file.

numba's own cache keeps an index beside numbered data files, and writes the index first. A full drive, or two cold
runs at once, can leave it pointing at another signature's machine code, which numba then runs (numba/core/caching.py).
Here there is no index. An entry is one file, named by a hash of its key, and laid out as:

    SHA-256 of the key and the pickle together, then the pickle of numba's `CompileResult`

So an entry that is damaged, or that was made for any other key, fails one comparison before it is unpickled.
"""

import hashlib
import os
import pickle
import sys
import uuid
from contextlib import suppress
from pathlib import Path
from typing import Any

import llvmlite
import numba
from numba.core import caching, compiler, serialize

_PACKAGE = Path(__file__).parent
_CONSTANTS = ("base/dtypes.py",)  # outside this package, with values that are compiled into kernels
_CHECKSUM_BYTES = 32


def _source_digest() -> str:
    """Of every file, since a kernel holds the code of the steps that it calls."""
    paths = [*sorted(_PACKAGE.glob("*.py")), *(_PACKAGE.parent / name for name in _CONSTANTS)]
    return hashlib.sha256(b"".join(path.read_bytes() for path in paths)).hexdigest()


_SOURCE_DIGEST = _source_digest()


def cache_folders() -> list[Path]:
    """The user's cache, then a place in the installed package for when that cannot be written."""
    home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    preferred = Path(numba.config.CACHE_DIR or os.path.join(home, "qconvert"))
    return [root / f"kernels-{_SOURCE_DIGEST[:12]}" for root in (preferred, _PACKAGE / "__pycache__")]


def keep_on_disk(dispatcher: Any, folders: list[Path]) -> None:
    """Have a function from `numba.njit` look in `folders` before it compiles, and save what it compiles there."""
    if not numba.config.DISABLE_JIT:
        dispatcher._cache = _KernelCache(dispatcher.py_func, folders)


class _KernelCache(caching.NullCache):  # type: ignore[misc]
    """No failure here is a reason to stop: the kernel is then compiled, in this run or in the next."""

    def __init__(self, function: Any, folders: list[Path]) -> None:
        self._name = f"{function.__module__}.{function.__qualname__}"
        self._folders = folders

    def load_overload(self, signature: Any, context: Any) -> Any:
        # numba would first refresh the context, which imports all of its compiler, for 0.15 s. Code that does not
        # use its runtime needs none.
        for folder in self._folders:
            with suppress(Exception):
                key = self._key(signature, context.codegen())
                entry = (folder / self._file_name(key)).read_bytes()
                checksum, pickled = entry[:_CHECKSUM_BYTES], entry[_CHECKSUM_BYTES:]
                if checksum == _checksum(key, pickled):
                    return compiler.CompileResult._rebuild(context, *pickle.loads(pickled))
        return None

    def save_overload(self, signature: Any, compiled: Any) -> None:
        for folder in self._folders:
            with suppress(Exception):
                if compiled.library.has_dynamic_globals:  # addresses that hold only in this process
                    return
                key = self._key(signature, compiled.codegen)
                pickled = serialize.dumps(compiled._reduce())
                _write_whole(folder / self._file_name(key), _checksum(key, pickled) + pickled)
                return

    def _key(self, signature: Any, codegen: Any) -> bytes:
        """All that the machine code depends on."""
        compilers = (numba.__version__, llvmlite.__version__, sys.implementation.cache_tag)
        cpu = codegen.magic_tuple()  # the target triple, the CPU's name and its features
        return repr((self._name, str(signature), _SOURCE_DIGEST, compilers, cpu)).encode()

    def _file_name(self, key: bytes) -> str:
        function = self._name.rpartition(".")[2]
        return f"{function}-{hashlib.sha256(key).hexdigest()[:24]}.nbc"


def _checksum(key: bytes, pickled: bytes) -> bytes:
    return hashlib.sha256(key + b"\0" + pickled).digest()


def _write_whole(path: Path, content: bytes) -> None:
    """Another run sees the old entry or the new one, and never a part."""
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary = path.with_name(f"{uuid.uuid4().hex[:16]}.tmp")
    try:
        temporary.write_bytes(content)
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)
