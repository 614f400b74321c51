import pytest

from tests.support.command_line import copy_inputs


@pytest.fixture
def home(tmp_path, monkeypatch):
    """The working directory, which holds `base` and `adapter`."""
    monkeypatch.chdir(copy_inputs(tmp_path))
    return tmp_path
