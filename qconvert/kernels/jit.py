"""How kernels are compiled. Every use of numba's private parts is in this file, and test_jit.py checks each."""

import functools
import logging
import pickle
import sys
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar, cast

import llvmlite
import numba
from llvmlite import ir
from numba.core import caching, compiler, serialize

from qconvert.kernels import cache

Function = TypeVar("Function", bound=Callable[..., Any])

# Without numba's runtime a kernel cannot allocate, and pays no reference counting on the arrays that it passes on.
_compile = functools.partial(numba.njit, error_model="numpy", _nrt=False, no_cfunc_wrapper=True)


def kernel(function: Function, folders: list[Path] | None = None) -> Function:
    """Compile on first call, keep the machine code on disk, and run without the GIL.

    Kernels allocate nothing and check no bounds: the caller must have checked every size that comes from a file.
    """
    dispatcher = _compile(function, nogil=True)
    dispatcher._cache = _KernelCache(function, folders or cache.cache_folders())
    return cast(Function, dispatcher)


def step(function: Function) -> Function:
    """A part of a kernel, which only other compiled code calls."""
    return cast(Function, _compile(function, no_cpython_wrapper=True))


def inline(function: Function) -> Function:
    """A step that is small, or takes or returns vectors, and so is compiled into its callers."""
    return cast(Function, _compile(function, no_cpython_wrapper=True, forceinline=True))


def has_feature(context: Any, feature: str) -> bool:
    """Whether the CPU that is compiled for has this feature, by LLVM's name."""
    return f"+{feature}" in context.codegen().magic_tuple()[2].split(",")


def pointer(context: Any, builder: Any, array_type: Any, array: Any, index: Any, count: int) -> Any:
    """An LLVM pointer to `count` elements of the array from `index` on."""
    data = context.make_array(array_type)(context, builder, array).data
    vector = ir.VectorType(context.get_data_type(array_type.dtype), count)
    return builder.bitcast(builder.gep(data, [index]), vector.as_pointer())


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
                pickled = cache.read_entry(folder, self._key(signature, context.codegen()))
                return compiler.CompileResult._rebuild(context, *pickle.loads(pickled))
        _announce_compiling()
        return None

    def save_overload(self, signature: Any, compiled: Any) -> None:
        for folder in self._folders:
            with suppress(Exception):
                if not compiled.library.has_dynamic_globals:  # addresses that hold only in this process
                    pickled = serialize.dumps(compiled._reduce())
                    cache.write_entry(folder, self._key(signature, compiled.codegen), pickled)
                return

    def _key(self, signature: Any, codegen: Any) -> bytes:
        """All that the machine code depends on."""
        compilers = (numba.__version__, llvmlite.__version__, sys.implementation.cache_tag)
        cpu = codegen.magic_tuple()  # the target triple, the CPU's name and its features
        return repr((self._name, str(signature), cache.SOURCE_DIGEST, compilers, cpu)).encode()


@functools.cache  # so that it is said once
def _announce_compiling() -> None:
    logging.getLogger("qconvert").info("compiling kernels for this CPU; later runs start at once")
