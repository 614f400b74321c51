import shutil
from functools import cache

import pytest

from tests.support import tiny_tokenizers
from tests.support.vocabularies import edit_json


@pytest.fixture(scope="session")
def trained(tmp_path_factory):
    @cache
    def train(name):
        folder = tmp_path_factory.mktemp(name)
        edit_json(folder / "generation_config.json", **tiny_tokenizers.write(name, folder)[1])
        return folder

    return train


@pytest.fixture
def saved(trained, tmp_path):
    """A fresh folder with one of the tiny tokenizers."""
    return lambda name, folder="base": shutil.copytree(trained(name), tmp_path / folder)
