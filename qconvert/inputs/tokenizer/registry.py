"""The names that transformers and llama.cpp give to kinds of tokenizer. Many families share each."""

# `tokenizer.ggml.model`
BYTE_LEVEL = "gpt2"
SENTENCEPIECE = "llama"
MERGED_PIECES = "gemma4"  # SentencePiece's pieces, joined by their merges and not by their scores

# Where a GGUF does not say, llama.cpp adds a BOS for these kinds, and for these splitting rules (src/llama-vocab.cpp).
KINDS_WITH_BOS = (SENTENCEPIECE, MERGED_PIECES, "bert")
RULES_WITH_BOS = (
    "llama3", "llama-v3", "llama-bpe", "falcon3", "falcon-h1", "pixtral", "midm-2.0", "lfm2", "jina-v5-nano", "tekken",
    "chameleon",
)  # fmt: skip
# llama.cpp drops the white space after control tokens if and only if the model's name holds one of these.
STRIPPING_NAMES = ("phi3", "phi-3")

_SUFFIXES = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]"
_LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"

BYTE_LEVEL_RULE = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
DIGIT = r"\p{N}"
_LLAMA3 = "|".join([_SUFFIXES, _LEAD + r"\p{L}+", r"\p{N}{1,3}", r" ?[^\s\p{L}\p{N}]+[\r\n]*", _SPACES])
_QWEN2 = "|".join([_SUFFIXES, _LEAD + r"\p{L}+", DIGIT, r" ?[^\s\p{L}\p{N}]+[\r\n]*", _SPACES])
_QWEN35 = "|".join([_SUFFIXES, _LEAD + r"[\p{L}\p{M}]+", DIGIT, r" ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*", _SPACES])
_BY_CASE = [f"{_LEAD}{_UPPER}*{_LOWER}+", f"{_LEAD}{_UPPER}+{_LOWER}*"]
_SIGNS = r" ?[^\s\p{L}\p{N}]+[\r\n/]*"
_TEKKEN = "|".join([*_BY_CASE, DIGIT, _SIGNS, _SPACES])
_GPT4O = "|".join([*(f"{word}{_SUFFIXES}?" for word in _BY_CASE), r"\p{N}{1,3}", _SIGNS, _SPACES])

# (the patterns in the order applied, ignore_merges): the name
PRE_TOKENIZERS = {
    ((BYTE_LEVEL_RULE,), False): "gpt-2",
    ((DIGIT, BYTE_LEVEL_RULE), False): "smollm",
    ((_LLAMA3,), True): "llama-bpe",
    ((_LLAMA3,), False): "dbrx",  # Phi-4 too
    ((_QWEN2,), False): "qwen2",
    ((_QWEN35,), False): "qwen35",
    ((_TEKKEN,), True): "tekken",
    ((_GPT4O,), False): "gpt-4o",  # Phi-4-mini
}
# These match every character, so keeping only the matches, as Phi-4 asks, equals splitting at them.
EXHAUSTIVE = {BYTE_LEVEL_RULE, _LLAMA3, _QWEN2, _QWEN35, _TEKKEN, _GPT4O}

USUAL_CLASS = "GPT2Tokenizer"  # of `vocab.json` with `merges.txt`
CLASS_OF_MODEL_TYPE = {"gpt2": USUAL_CLASS}
CLASS_RULES = {USUAL_CLASS: BYTE_LEVEL_RULE, "Qwen2Tokenizer": _QWEN2, "Qwen3_5Tokenizer": _QWEN35}
# What tokenizer classes assume where their config is silent.
CLASS_DEFAULTS = {
    USUAL_CLASS: dict.fromkeys(["bos_token", "eos_token", "unk_token"], "<|endoftext|>"),
    "LlamaTokenizer": {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"},
    "GemmaTokenizer": {"bos_token": "<bos>", "eos_token": "<eos>", "unk_token": "<unk>", "pad_token": "<pad>"},
}
