"""A model's tokenizer, chat template and stop tokens, read from its folder."""

from qconvert.inputs.tokenizer.reading import load_tokenizer, read_tokenizer, tokenizer_sources
from qconvert.inputs.tokenizer.records import AddedToken, Tokenizer, Vocabulary

__all__ = ["AddedToken", "Tokenizer", "Vocabulary", "load_tokenizer", "read_tokenizer", "tokenizer_sources"]
