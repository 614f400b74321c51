"""Whether the GGUF of an embedding model or a reranker pools its texts as the trained model does."""

from collections.abc import Iterator

from qconvert.base.errors import Problem
from qconvert.core.checkpoint import Checkpoint
from qconvert.formats.gguf_reader import Gguf
from qconvert.inputs.tokenizer import load_tokenizer
from qconvert.models.task import Kind, read_task
from qconvert.outputs.gguf import mapping, pooled_inputs

_ADD_EOS, _EOS = "tokenizer.ggml.add_eos_token", "tokenizer.ggml.eos_token_id"
_HINT = "convert it again from the base and the adapter with `qconvert gguf`"


def compare(output: Checkpoint | Gguf, expected: Checkpoint) -> Iterator[Problem]:
    """`expected` is the base with its adapters merged in."""
    if not isinstance(output, Gguf) or (task := read_task(expected)) is None:
        return
    model = mapping.language_model(expected)
    if output.metadata.get("general.architecture") != model.architecture:
        return  # a projector, or a model that the comparison of weights fails
    pooling, causal = (f"{model.architecture}.{key}" for key in ("pooling_type", "attention.causal"))
    if task.kind is Kind.YES_NO and pooling not in output.metadata:  # as Ollama needs it
        message = "this reranker is written as a language model, so `llama-server --reranking` gives no true scores"
        yield Problem("wrong-pooling", message, "take the scores from its answers' log-probabilities", "warning")
        return
    wanted = dict(model.metadata)
    defaults: dict[str, object] = {pooling: 0, causal: True}  # each key, with what llama.cpp takes in its absence
    if task.kind is Kind.EMBEDDING:
        wanted |= pooled_inputs.input_fields(expected, load_tokenizer(expected), [])
        defaults |= {_ADD_EOS: False, _EOS: None} if wanted[_ADD_EOS] else {_ADD_EOS: False}
    for key, default in defaults.items():
        right, found = wanted.get(key, default), output.metadata.get(key, default)
        if found != right:
            message, symptom = f"`{key}` is not the trained model's", "the server refuses, or gives other values"
            yield Problem("wrong-pooling", message, _HINT, "error", str(right), str(found), symptom)
