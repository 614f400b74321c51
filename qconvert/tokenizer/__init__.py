"""A model's tokenizer, chat template and stop tokens: read from its folder, and written as GGUF metadata."""

from qconvert.tokenizer.gguf_fields import gguf_metadata, gguf_name, gguf_notes
from qconvert.tokenizer.reading import added_tokens, load_tokenizer, read_tokenizer, tokenizer_sources
from qconvert.tokenizer.records import AddedToken, Tokenizer, Vocabulary

__all__ = [
    "AddedToken",
    "Tokenizer",
    "Vocabulary",
    "added_tokens",
    "gguf_metadata",
    "gguf_name",
    "gguf_notes",
    "load_tokenizer",
    "read_tokenizer",
    "tokenizer_sources",
]
