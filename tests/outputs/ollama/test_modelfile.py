import pytest
from hypothesis import given
from hypothesis import strategies as st

from qconvert.base.errors import Refusal
from qconvert.outputs.ollama import modelfile
from qconvert.outputs.ollama.modelfile import Command

FROM = Command("FROM", "./model.gguf")
AWKWARD = st.lists(
    st.sampled_from(['"', '"""', "\n", "\r\n", " ", "\t", "#", "\\", "{{", "FROM x", "é", "🐑", "\u200d"])
)


@given(AWKWARD.map("".join))
def test_text_reads_back_the_same_or_is_refused(text):
    commands = [FROM, Command("SYSTEM", text), Command("PARAMETER", text, "stop")]
    try:
        written = modelfile.write(commands)
    except Refusal:
        assert modelfile.survives("\u200d") is False and ("\u200d" in text or '"""' in text)
    else:
        assert modelfile.parse(written) == commands


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("a\u200db", "U+200D"),
        ("a\xa0b", "U+00A0"),
        ("\udcff", "U+DCFF"),
        ("\U0001fae9", "U+1FAE9"),
        ('a""" \nb', '`"""`'),
    ],
)
def test_text_that_would_change_is_refused_by_its_cause(text, cause):
    with pytest.raises(Refusal) as refused:
        modelfile.write([Command("SYSTEM", text)])
    assert cause in refused.value.problems[0].message


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_from_notepad_reads_like_a_clean_one(encoding, tmp_path):
    (path := tmp_path / "Modelfile").write_bytes("# mine\r\nfrom ./model.gguf\r\nSystem é\r\n".encode(encoding))
    assert modelfile.read(path) == [FROM, Command("SYSTEM", "é")]


def test_a_fault_names_its_line():
    with pytest.raises(Refusal, match="line 3 of the Modelfile: `TEMPLAET` is not a command"):
        modelfile.parse("FROM a\n\nTEMPLAET b\n")
