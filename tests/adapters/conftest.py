import pytest


@pytest.fixture
def lab(tmp_path):
    from tests.adapters.lab import Lab  # needs torch, which the other tests here do not

    return Lab(tmp_path)
