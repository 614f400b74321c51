import pytest
import sentencepiece
from hypothesis import given
from hypothesis import strategies as st

from qconvert.base.errors import Refusal
from qconvert.formats.sentencepiece_file import BYTE, CONTROL, USER_DEFINED, parse_sentencepiece, read_sentencepiece


@pytest.mark.parametrize(
    ("name", "adds_space", "marker"), [("gemma3", False, USER_DEFINED), ("mistral", True, CONTROL)]
)
def test_reads_what_the_library_reads(name, adds_space, marker, trained):
    path = trained(name) / "tokenizer.model"
    model, library = read_sentencepiece(path), sentencepiece.SentencePieceProcessor(model_file=str(path))
    ids = list(range(len(library)))
    assert (model.pieces, model.scores) == (library.id_to_piece(ids), library.get_score(ids))
    assert [kind == BYTE for kind in model.types] == library.is_byte(ids)
    assert (model.is_bpe, model.adds_space, model.rewrites_text, model.types[4]) == (True, adds_space, False, marker)


def test_a_tiktoken_file_is_not_taken_for_one(tmp_path):
    (tmp_path / "tokenizer.model").write_text("IQ== 0\nIg== 1\n")
    assert read_sentencepiece(tmp_path / "tokenizer.model") is None


@given(st.data())
def test_a_file_cut_short_is_refused(trained, data):
    whole = (trained("mistral") / "tokenizer.model").read_bytes()
    with pytest.raises(Refusal, match="not a whole SentencePiece model"):
        parse_sentencepiece(whole[: data.draw(st.integers(0, len(whole) - 1))], "it")
