"""How kernels are compiled."""

import logging
from collections.abc import Callable
from typing import Any, TypeVar, cast

import numba
from numba.core import event

from qconvert.kernels.cache import cache_folders, keep_on_disk

Function = TypeVar("Function", bound=Callable[..., Any])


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
    dispatcher = numba.njit(nogil=True, **_OPTIONS)(function)
    keep_on_disk(dispatcher, cache_folders())
    return cast(Function, dispatcher)


def step(function: Function) -> Function:
    """A part of a kernel, which only other compiled code calls."""
    return cast(Function, numba.njit(no_cpython_wrapper=True, **_OPTIONS)(function))


def inline(function: Function) -> Function:
    """A step that is small, or takes or returns vectors, and so is compiled into its callers."""
    return cast(Function, numba.njit(no_cpython_wrapper=True, forceinline=True, **_OPTIONS)(function))
