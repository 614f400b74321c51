"""Compiled kernels on disk.

numba's own cache keeps an index beside numbered data files, and writes the index first. A full drive, or two cold
runs at once, can leave it pointing at another signature's machine code, which numba then runs (numba/core/caching.py).
Here there is no index. An entry is one file, named by a hash of its key, and laid out as:

    SHA-256 of the key and the content together, then the content

So an entry that is damaged, or that was made for any other key, fails one comparison before it is unpickled.
"""

import hashlib
import os
import uuid
from pathlib import Path

import numba

_KERNELS = Path(__file__).parent
_CHECKSUM_BYTES = 32

# A kernel holds the code and the constants of all that it calls, so these are the kernels and all that they import.
SOURCES = [
    *sorted(_KERNELS.glob("*.py")),
    *(_KERNELS.parent / "base" / name for name in ("dtypes.py", "memory.py", "storage_types.py")),
]
SOURCE_DIGEST = hashlib.sha256(b"".join(path.read_bytes() for path in SOURCES)).hexdigest()


def cache_folders() -> list[Path]:
    """The user's cache, then a place in the installed package for when that cannot be written."""
    home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    preferred = Path(numba.config.CACHE_DIR or os.path.join(home, "qconvert"))
    return [root / f"kernels-{SOURCE_DIGEST[:12]}" for root in (preferred, _KERNELS / "__pycache__")]


def read_entry(folder: Path, key: bytes) -> bytes:
    entry = _path(folder, key).read_bytes()
    content = entry[_CHECKSUM_BYTES:]
    if entry[:_CHECKSUM_BYTES] != _checksum(key, content):
        raise ValueError("the entry is damaged, or is another kernel's")
    return content


def write_entry(folder: Path, key: bytes, content: bytes) -> None:
    """Another run sees the old entry or the new one, and never a part."""
    folder.mkdir(parents=True, exist_ok=True)
    temporary = folder / f"{uuid.uuid4().hex[:16]}.tmp"
    try:
        temporary.write_bytes(_checksum(key, content) + content)
        temporary.replace(_path(folder, key))
    finally:
        temporary.unlink(missing_ok=True)


def _path(folder: Path, key: bytes) -> Path:
    return folder / f"{hashlib.sha256(key).hexdigest()[:24]}.nbc"


def _checksum(key: bytes, content: bytes) -> bytes:
    return hashlib.sha256(key + b"\0" + content).digest()
