"""Full-size vocabularies, rebuilt as Hugging Face folders from llama.cpp's test files, through `llama-tokenize`."""

import json

import pytest
import transformers
from sentencepiece.sentencepiece_model_pb2 import ModelProto
from tokenizers import AddedToken, Regex, Tokenizer, models, pre_tokenizers
from transformers.tokenization_utils_base import generate_merges

from qconvert.formats.gguf_reader import read_gguf
from tests.support.references import llama_source
from tests.support.tiny_tokenizers import LLAMA3_SPLIT
from tests.support.vocabularies import llama_ids, write_vocabulary

CONTROL = 3
END = "\n__ggml_vocab_test__\n"


def original(name):
    metadata = read_gguf(llama_source() / "models" / f"ggml-vocab-{name}.gguf").metadata
    return {key.removeprefix("tokenizer.ggml."): metadata[key] for key in metadata}


def bpe_parts(source):
    vocab = {token: index for index, token in enumerate(source["tokens"]) if not token.startswith("[PAD")}
    markers = [token for token, kind in zip(source["tokens"], source["token_type"], strict=True) if kind == CONTROL]
    return vocab, [tuple(merge.split(" ")) for merge in source["merges"]], markers


def gemma4(source, folder):
    vocab, merges, markers = bpe_parts(source)
    transformers.GemmaTokenizer(vocab=vocab, merges=merges, extra_special_tokens=markers).save_pretrained(folder)


def qwen2(source, folder):
    vocab, merges, markers = bpe_parts(source)
    transformers.Qwen2Tokenizer(vocab=vocab, merges=merges, extra_special_tokens=markers).save_pretrained(folder)


def gpt2(source, folder):
    vocab, _, _ = bpe_parts(source)
    (folder / "vocab.json").write_text(json.dumps(vocab))
    (folder / "merges.txt").write_text("\n".join(["#version: 0.2", *source["merges"]]), "utf-8")
    (folder / "tokenizer_config.json").write_text('{"tokenizer_class": "GPT2Tokenizer"}')


def llama3(source, folder):
    vocab, merges, markers = bpe_parts(source)
    core = Tokenizer(models.BPE({t: i for t, i in vocab.items() if i < vocab[markers[0]]}, merges, ignore_merges=True))
    core.add_special_tokens(markers)
    core.add_tokens([AddedToken("<invented in training>")])
    steps = [pre_tokenizers.Split(Regex(LLAMA3_SPLIT), "isolated"), pre_tokenizers.ByteLevel(False, use_regex=False)]
    core.pre_tokenizer = pre_tokenizers.Sequence(steps)
    fast = transformers.PreTrainedTokenizerFast(tokenizer_object=core, bos_token=markers[0], eos_token=markers[1])
    fast.save_pretrained(folder)


def sentencepiece_model(source, folder):
    """As released: 32,000 pieces, and Phi-3's markers after them in the config."""
    proto = ModelProto(
        trainer_spec={"model_type": "BPE", "byte_fallback": True},
        normalizer_spec={"name": "identity", "add_dummy_prefix": True, "remove_extra_whitespaces": False},
    )
    rows = list(zip(source["tokens"], source["scores"], source["token_type"], strict=True))
    for index, (piece, score, kind) in enumerate(rows[:32000]):
        proto.pieces.add(piece=piece, score=score, type=["UNKNOWN", "CONTROL", "CONTROL"][index] if index < 3 else kind)
    (folder / "tokenizer.model").write_bytes(proto.SerializeToString())
    added = {i: {"content": t, "special": True} for i, (t, _, _) in enumerate(rows) if i >= 32000 and t.startswith("<")}
    config = {"tokenizer_class": "LlamaTokenizer", "added_tokens_decoder": added}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))


def sentencepiece_json(source, folder):
    """No tokenizer.model. The merges are in the order of the scores, as in the released tokenizer.json."""
    vocab = {token: index for index, token in enumerate(source["tokens"]) if not token.startswith("[PAD")}
    merges = generate_merges(vocab, {token: float(source["scores"][index]) for token, index in vocab.items()})
    markers = [token for token, index in vocab.items() if index >= 32000]
    transformers.LlamaTokenizer(vocab=vocab, merges=merges, extra_special_tokens=markers).save_pretrained(folder)


def sentencepiece_both(source, folder):
    sentencepiece_model(source, folder)
    transformers.LlamaTokenizer.from_pretrained(folder).save_pretrained(folder)


@pytest.mark.parametrize(
    ("name", "rebuild", "separator"),
    [
        ("gemma-4", gemma4, "<pad>"),
        ("llama-bpe", llama3, "<|begin_of_text|>"),
        ("qwen2", qwen2, "<|im_start|>"),
        ("gpt-2", gpt2, "<|endoftext|>"),
        ("llama-spm", sentencepiece_model, "<s>"),
        ("llama-spm", sentencepiece_json, "<s>"),
        ("llama-spm", sentencepiece_both, "<s>"),
        ("phi-3", sentencepiece_model, "<|endoftext|>"),
        ("phi-3", sentencepiece_json, "<|endoftext|>"),
    ],
)
def test_full_size_vocabulary_gives_the_recorded_ids(name, rebuild, separator, tmp_path):
    source = original(name)
    rebuild(source, tmp_path)
    path = write_vocabulary(tmp_path, name.replace("-", ""))
    cases = llama_source() / "models" / f"ggml-vocab-{name}.gguf"
    texts = cases.with_suffix(".gguf.inp").read_bytes().decode().removesuffix(END).split(END)
    answers = [list(map(int, line.split())) for line in cases.with_suffix(".gguf.out").read_text().splitlines()]
    assert len(texts) == len(answers) > 40

    # llama.cpp tokenizes the text between control tokens piece by piece, so one run does for all the cases.
    between = source["tokens"].index(separator)
    expected = [index for answer in answers for index in (*answer, between)]
    assert llama_ids(path, "".join(text + separator for text in texts), "--no-bos") == expected
