"""How kernels are compiled and cached."""

import hashlib
import logging
import os
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar, cast

import numba
from numba.core import caching, event

Function = TypeVar("Function", bound=Callable[..., Any])


def _cache_folder() -> str:
    # numba stamps a cached kernel with its own file alone, and would miss a change in the shared primitives.
    digest = hashlib.sha256(b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py"))))
    home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return os.path.join(numba.config.CACHE_DIR or os.path.join(home, "qconvert"), f"kernels-{digest.hexdigest()[:12]}")


_CACHE_FOLDER = _cache_folder()


class _Cache(caching.FunctionCache):  # type: ignore[misc]
    def load_overload(self, signature: Any, context: Any) -> Any:
        # numba would first import all of its compiler, for 0.15 s. Code that does not use its runtime needs none.
        with suppress(OSError):
            return self._load_overload(signature, context)

    def save_overload(self, signature: Any, compiled: Any) -> None:
        with suppress(OSError):  # a full home drive is no reason to stop
            super().save_overload(signature, compiled)


class _Notice(event.Listener):  # type: ignore[misc]
    """Says once why the first run is slow."""

    is_given = False

    def on_start(self, compiling: Any) -> None:
        if not self.is_given and compiling.data["dispatcher"].py_func.__module__.startswith("qconvert."):
            self.is_given = True
            logging.getLogger("qconvert").info("compiling kernels for this CPU; later runs start at once")

    def on_end(self, compiling: Any) -> None:
        pass


event.register("numba:compile", _Notice())


# Without numba's runtime a kernel cannot allocate, and pays no reference counting on the arrays that it passes on.
_OPTIONS = {"error_model": "numpy", "_nrt": False, "no_cfunc_wrapper": True}


def kernel(function: Function) -> Function:
    """Compile on first call, keep the machine code on disk, and run without the GIL.

    Kernels allocate nothing and check no bounds: the caller must have checked every size that comes from a file.
    """
    users_folder, numba.config.CACHE_DIR = numba.config.CACHE_DIR, _CACHE_FOLDER
    dispatcher = numba.njit(nogil=True, **_OPTIONS)(function)
    with suppress(RuntimeError):  # numba's word for "nowhere to write": every run then compiles
        dispatcher._cache = _Cache(function)
    numba.config.CACHE_DIR = users_folder
    return cast(Function, dispatcher)


def step(function: Function) -> Function:
    """A part of a kernel, which only other compiled code calls."""
    return cast(Function, numba.njit(no_cpython_wrapper=True, **_OPTIONS)(function))


def inline(function: Function) -> Function:
    """A step that is small, or takes or returns vectors, and so is compiled into its callers."""
    return cast(Function, numba.njit(no_cpython_wrapper=True, forceinline=True, **_OPTIONS)(function))
