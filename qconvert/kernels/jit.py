"""How kernels are compiled and cached."""

import hashlib
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar, cast

import numba

Function = TypeVar("Function", bound=Callable[..., Any])


def _cache_folder() -> str:
    # numba stamps a cached kernel with its own file alone, and would miss a change in the shared primitives.
    digest = hashlib.sha256(b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py"))))
    home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return os.path.join(numba.config.CACHE_DIR or os.path.join(home, "qconvert"), f"kernels-{digest.hexdigest()[:12]}")


_CACHE_FOLDER = _cache_folder()


def kernel(function: Function) -> Function:
    """Compile on first call, keep the machine code on disk, and run without the GIL.

    Kernels do not check bounds: the caller must have checked every size that comes from a file.
    """
    users_folder, numba.config.CACHE_DIR = numba.config.CACHE_DIR, _CACHE_FOLDER
    try:
        return cast(Function, numba.njit(nogil=True, cache=True, error_model="numpy")(function))
    finally:
        numba.config.CACHE_DIR = users_folder
