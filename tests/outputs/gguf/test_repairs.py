import numpy as np
from tokenizers import Tokenizer

from qconvert.formats.gguf_writer import weight_file
from qconvert.inputs.tokenizer import read_tokenizer
from qconvert.outputs.gguf.repairs import own_spellings, whole_runs
from qconvert.outputs.gguf.tokenizer_keys import gguf_metadata
from tests.support import tiny_tokenizers
from tests.support.vocabularies import llama_ids


def test_llama_cpp_splits_retyped_runs_as_training_did(tmp_path):
    tiny_tokenizers.write("gemma3", tmp_path)
    tokenizer = read_tokenizer(tmp_path, {"model_type": "gemma3"})
    metadata = {"general.architecture": "gemma3", **gguf_metadata(tokenizer, tokenizer.count())}
    changed = whole_runs(metadata)
    assert np.count_nonzero(changed["tokenizer.ggml.token_type"] != metadata["tokenizer.ggml.token_type"]) == 2
    (path := tmp_path / "vocabulary.gguf").write_bytes(weight_file(path.name, [], metadata | changed).header)
    text = "one" + "".join("\n" * count + " the end." for count in range(1, 8))
    assert llama_ids(path, text) == Tokenizer.from_file(str(tmp_path / "tokenizer.json")).encode(text).ids


def test_gemma3_gets_ollamas_key_only_for_an_unusual_local_base():
    usual = {"general.architecture": "gemma3", "gemma3.rope.freq_base_swa": 1e4}
    assert own_spellings(usual) == {}  # later releases take that key for a sign of Ollama's own converter
    assert own_spellings(usual | {"gemma3.rope.freq_base_swa": 5e4}) == {"gemma3.rope.local.freq_base": 5e4}
