import pytest

from qconvert.base.errors import Refusal
from qconvert.outputs.ollama.server import address


@pytest.mark.parametrize(
    ("setting", "url"),
    [
        ("", "http://127.0.0.1:11434"),
        (":8080", "http://127.0.0.1:8080"),
        ("0.0.0.0", "http://127.0.0.1:11434"),
        (' "box:1" ', "http://box:1"),
        ("http://box", "http://box:80"),
        ("https://box/ollama/", "https://box:443/ollama/"),
        ("::1", "http://[::1]:11434"),
        ("[::]:5", "http://[::1]:5"),
    ],
)
def test_ollama_host_is_read_as_ollama_reads_it(setting, url):
    assert address(setting).geturl() == url


@pytest.mark.parametrize("setting", ["box:port", "ftp://box:1", "box:70000", "[::1", "me:secret@box"])
def test_a_setting_that_is_no_address_is_refused_without_repeating_it(setting):
    with pytest.raises(Refusal, match="OLLAMA_HOST is not an address") as refused:
        address(setting)
    assert setting not in str(refused.value)
