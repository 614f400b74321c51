"""A pytest plugin for an install with no torch: `pytest -p tests.support.without_torch` skips what needs it."""

import pytest

_EXTRA = {"torch", "transformers", "peft", "bitsandbytes", "accelerate", "PIL", "google"}


def _skip_if_needed(error):
    if isinstance(error, ModuleNotFoundError) and str(error.name).partition(".")[0] in _EXTRA:
        pytest.skip(f"needs {error.name}", allow_module_level=True)


class _Module(pytest.Module):
    def collect(self):
        try:
            return super().collect()
        except self.CollectError as error:
            _skip_if_needed(error.__cause__)
            raise


def pytest_pycollect_makemodule(module_path, parent):
    return _Module.from_parent(parent, path=module_path)


def _phase(item):
    try:
        return (yield)
    except ModuleNotFoundError as error:
        _skip_if_needed(error)
        raise


pytest_runtest_setup = pytest_runtest_call = pytest.hookimpl(wrapper=True)(_phase)
