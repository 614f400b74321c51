import json

import pytest

from qconvert.base import limits
from qconvert.base.errors import Refusal
from qconvert.formats.json_file import read_json

VALUE = {"name": "Zoë 模型", "sizes": [1, 2.5, None]}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_as_editors_save_it(tmp_path, encoding, newline):
    (tmp_path / "a.json").write_text(json.dumps(VALUE, indent=1, ensure_ascii=False), encoding, newline=newline)
    assert read_json(tmp_path / "a.json") == VALUE


def nested(levels):
    return b'{"a":' + b"[" * (levels - 1) + b"0" + b"]" * (levels - 1) + b"}"


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (b"", "not valid JSON"),
        (b'{"a": 1,\n}', "line [12]"),
        (b'{"a": "\xe9"}', "not valid JSON"),
        (b"[]", "does not hold a JSON object"),
        (nested(limits.NESTING + 1), "levels deep"),
        (nested(100_000), "levels deep"),
        (b"version https://git-lfs.github.com/spec/v1\n", "LFS pointer"),
    ],
    ids=range(7),
)
def test_faults_name_the_file(tmp_path, content, words):
    (tmp_path / "a.json").write_bytes(content)
    with pytest.raises(Refusal, match=f"a.json.*{words}"):
        read_json(tmp_path / "a.json")


def test_nesting_up_to_the_limit(tmp_path):
    (tmp_path / "a.json").write_bytes(nested(limits.NESTING))
    assert list(read_json(tmp_path / "a.json")) == ["a"]


def test_what_is_not_a_readable_file(tmp_path):
    with (tmp_path / "large.json").open("wb") as file:
        file.truncate(limits.JSON_BYTES + 1)
    for name, words in (("large.json", "over the limit"), ("absent.json", "cannot read"), (".", "not a regular file")):
        with pytest.raises(Refusal, match=words):
            read_json(tmp_path / name)
