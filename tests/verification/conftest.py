import pytest

import qconvert
from tests.support.spoil import INPUTS, copy


@pytest.fixture(scope="session")
def healthy(tmp_path_factory):
    """A folder with golden/tiny merged as `folder`, `model.gguf` and `bundle`. Copy them before editing."""
    root = tmp_path_factory.mktemp("healthy")
    qconvert.merge(output=root / "folder", **INPUTS)
    qconvert.gguf(output=root / "model.gguf", **INPUTS)
    qconvert.ollama(output=root / "bundle", **INPUTS)
    return root


@pytest.fixture
def folder(healthy, tmp_path):
    return copy(healthy / "folder", tmp_path)
