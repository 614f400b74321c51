"""Each private part of numba that kernels/jit.py uses. A failure here means that the installed numba has changed it."""

import inspect
import logging
import re

import numba
import numpy as np
import pytest
from llvmlite.binding import get_host_cpu_features
from numba.core import caching, compiler, serialize
from numba.core.errors import NumbaError

from qconvert.kernels import jit
from qconvert.kernels.lanes import LANES, has_avx512, load, store
from tests.support.references import ROOT

PRIVATE = re.compile(
    r"numba\.core|from numba import .*\bcore\b|\b_nrt\b|no_c\w+_wrapper|njit|"
    r"\bcontext\.(codegen|make_array|get_data_type)"
)


def double(value):
    return 2 * value


def test_no_other_file_uses_them():
    users = [path.name for path in (ROOT / "qconvert").rglob("*.py") if PRIVATE.search(path.read_text())]
    assert users == ["jit.py"]


def test_the_dispatchers_cache_has_the_methods_that_ours_overrides():
    assert isinstance(numba.njit(double)._cache, caching.NullCache)
    for name in ("load_overload", "save_overload"):
        assert len(inspect.signature(getattr(caching.NullCache, name)).parameters) == 3


def test_a_compiled_kernel_can_be_pickled_and_rebuilt(tmp_path):
    """The cache hides these calls' exceptions, and would only compile on every run."""
    kernel = jit.kernel(double, [tmp_path])
    kernel(1)
    (compiled,) = kernel.overloads.values()
    assert compiled.library.has_dynamic_globals is False
    assert compiled.codegen.magic_tuple() == kernel.targetctx.codegen().magic_tuple()
    state = serialize.pickle.loads(serialize.dumps(compiled._reduce()))
    assert compiler.CompileResult._rebuild(kernel.targetctx, *state).entry_point(21) == 42


def test_nrt_false_leaves_the_runtime_out(tmp_path):
    with pytest.raises((NumbaError, RuntimeError), match="NRT"):
        jit.kernel(lambda size: np.empty(size), [tmp_path])(1)


@pytest.mark.parametrize(("decorator", "wrappers"), [("kernel", ["cpython"]), ("step", []), ("inline", [])])
def test_only_the_wrappers_that_are_needed_are_compiled(tmp_path, decorator, wrappers):
    function = jit.kernel(double, [tmp_path]) if decorator == "kernel" else getattr(jit, decorator)(double)
    function.compile("int64(int64)")
    (code,) = function.inspect_llvm().values()
    assert [name for name in ("cpython", "cfunc") if re.search(f"^define .*{name}", code, re.MULTILINE)] == wrappers
    assert ("alwaysinline" in code) == (decorator == "inline")


def test_the_context_gives_the_cpus_features_and_an_arrays_data(tmp_path):
    def shift(values):
        store(values, 0, load(values, 1))
        return has_avx512()

    values = np.arange(LANES + 1, dtype=np.float32)
    assert jit.kernel(shift, [tmp_path])(values) == get_host_cpu_features().get("avx512f", False)
    assert values[:LANES].tolist() == list(range(1, LANES + 1))


def test_compiling_is_announced_once_and_loading_is_not(tmp_path, caplog):
    with caplog.at_level(logging.INFO, "qconvert"):
        for expected in (1, 0):
            jit._announce_compiling.cache_clear()
            caplog.clear()
            kernel = jit.kernel(double, [tmp_path])
            assert (kernel(1), kernel(1.5)) == (2, 3)
            assert caplog.text.count("compiling kernels") == expected
