"""The cache, through the installed numba's dispatcher."""

import ast
import errno
import os
from pathlib import Path

import llvmlite
import numba
import numpy as np
import pytest
from numba.core.codegen import JITCPUCodegen

from qconvert.kernels import cache, jit
from qconvert.kernels.finite import _sum_halves
from tests.support.references import ROOT


def first(values):
    return values[0]


def last(values):
    return values[-1]


def run(*folders, function=first, dtype=np.float32):
    """As a new process would. Checks the result, and says whether the code came from the cache."""
    dispatcher = jit.kernel(function, list(folders))
    values = np.array([3, 5], dtype)
    assert dispatcher(values) == function(values)
    return "hit" if dispatcher.stats.cache_hits else "miss"


def test_each_function_and_signature_is_compiled_once(tmp_path):
    for expected in ("miss", "hit"):
        assert [run(tmp_path), run(tmp_path, dtype=np.int32), run(tmp_path, function=last)] == [expected] * 3


def test_the_digest_covers_every_file_that_the_kernels_import():
    for source in cache.SOURCES:
        for node in ast.walk(ast.parse(source.read_text())):
            if isinstance(node, ast.ImportFrom | ast.Import):
                module = getattr(node, "module", None)
                for name in [module] if module else [alias.name for alias in node.names]:
                    if name.startswith("qconvert") and name != "qconvert.kernels":
                        assert ROOT / f"{name.replace('.', '/')}.py" in cache.SOURCES, f"{source} imports {name}"


def test_the_products_kernels_can_be_cached():
    assert _sum_halves(np.array([3, 5], np.uint16)) == 8
    signature = _sum_halves.signatures[0]
    assert _sum_halves._cache.load_overload(signature, _sum_halves.targetctx).signature.args == signature


@pytest.mark.parametrize(
    "damage",
    [
        lambda entry: b"",
        lambda entry: entry[:-100],
        lambda entry: entry[:1000].ljust(len(entry), b"\0"),
        lambda entry: entry[:1000] + bytes([entry[1000] ^ 1]) + entry[1001:],
    ],
    ids=["empty", "cut short", "ends in zeros", "one bit"],
)
def test_a_damaged_entry_is_compiled_again_and_replaced(tmp_path, damage):
    run(tmp_path)
    (entry,) = tmp_path.iterdir()
    entry.write_bytes(damage(entry.read_bytes()))
    assert [run(tmp_path), run(tmp_path)] == ["miss", "hit"]


@pytest.mark.parametrize("other", [{"dtype": np.int32}, {"function": last}], ids=["signature", "function"])
def test_another_kernels_sound_entry_is_not_run(tmp_path, other):
    run(tmp_path / "own")
    run(tmp_path / "other", **other)
    (own,), (foreign,) = (tmp_path / "own").iterdir(), (tmp_path / "other").iterdir()
    foreign.replace(own)
    assert run(tmp_path / "own") == "miss"


@pytest.mark.parametrize(
    ("owner", "name", "value"),
    [
        (numba, "__version__", "99.0"),
        (llvmlite, "__version__", "99.0"),
        (cache, "SOURCE_DIGEST", "edited"),
        (JITCPUCodegen, "magic_tuple", lambda codegen: ("another CPU",)),
    ],
    ids=["numba", "llvmlite", "source", "cpu"],
)
def test_an_upgrade_on_a_full_drive_loads_nothing_old(tmp_path, monkeypatch, owner, name, value):
    def fill_drive(path, content):
        path.touch()
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    run(tmp_path)
    before = list(tmp_path.iterdir())
    with monkeypatch.context() as upgraded:
        upgraded.setattr(owner, name, value)
        upgraded.setattr(Path, "write_bytes", fill_drive)
        assert [run(tmp_path), run(tmp_path)] == ["miss", "miss"]
    assert list(tmp_path.iterdir()) == before
    assert run(tmp_path) == "hit"


def test_a_cold_run_that_saves_in_the_middle_of_another(tmp_path, monkeypatch):
    replace = Path.replace

    def let_the_other_run_finish(path, target):
        monkeypatch.setattr(Path, "replace", replace)
        run(tmp_path, dtype=np.int32)
        run(tmp_path)
        replace(path, target)

    monkeypatch.setattr(Path, "replace", let_the_other_run_finish)
    run(tmp_path)
    assert len(list(tmp_path.iterdir())) == 2
    assert [run(tmp_path), run(tmp_path, dtype=np.int32)] == ["hit", "hit"]


def test_a_folder_that_cannot_be_made_is_passed_over(tmp_path):
    (tmp_path / "file").touch()
    folders = tmp_path / "file" / "cache", tmp_path / "spare"
    assert [run(*folders), run(*folders)] == ["miss", "hit"]
