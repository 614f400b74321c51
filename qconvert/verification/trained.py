"""Whether an output has what training changed outside the tensors: its config, pooling, modules and value head."""

import filecmp
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from qconvert.adapters.trained_config import lacking_keys
from qconvert.base.errors import Problem, fold_names
from qconvert.core.checkpoint import Checkpoint
from qconvert.formats.gguf_reader import Gguf
from qconvert.formats.json_file import read_json
from qconvert.inputs.sentence_modules import MODULES, module_files, read_modules
from qconvert.inputs.tokenizer import load_tokenizer
from qconvert.models.task import Kind, read_task
from qconvert.outputs.gguf import guard as gguf_guard
from qconvert.outputs.gguf import mapping, pooled_inputs
from qconvert.outputs.gguf.keys import ARCHITECTURE
from qconvert.outputs.hf.side_files import without_private_values

_ADD_EOS = "tokenizer.ggml.add_eos_token"
_EOS = "tokenizer.ggml.eos_token_id"
_CONVERT = "convert it again from the base and the adapter with `qconvert gguf`"
_HINT = "convert the adapter again with qconvert, which carries these over"


def check_trained(output: Checkpoint | Gguf, base: Checkpoint, expected: Checkpoint) -> Iterator[Problem]:
    """`expected` is `base` with its adapters."""
    if isinstance(output, Checkpoint):
        keys = lacking_keys(output.config, expected.config, expected.trained_keys)
        names = list(_lacking_files(output, expected))
    else:
        keys = _lacking_metadata(output, base, expected)
        names = [expected.adapter_value_head.name] if expected.adapter_value_head else []
    if keys:
        message = f"training changed {fold_names(keys)}, and the output does not follow"
        yield Problem("trained-config-lost", message, _HINT)
    if names:
        yield Problem("trained-file-lost", f"the output lacks {fold_names(names)} as training saved it", _HINT)
    if isinstance(output, Gguf):
        yield from _wrong_pooling(output, expected)


def _lacking_metadata(output: Gguf, base: Checkpoint, expected: Checkpoint) -> list[str]:
    """The keys that training changed, where the file still has the base's value or another number."""
    if not expected.trained_keys or gguf_guard.role(output) != "model":
        return []
    before = mapping.language_model(base).metadata
    after = mapping.language_model(expected).metadata
    scalars = {key: value for key, value in after.items() if isinstance(value, str | int | float)}
    changed = {key: value for key, value in scalars.items() if value != before.get(key)}
    return [key for key, value in changed.items() if not _is_same(output.metadata.get(key), value)]


def _is_same(found: object, wanted: str | float) -> bool:
    if found is None or isinstance(wanted, str) or isinstance(found, str):
        return found == wanted
    return bool(np.allclose(np.asarray(found), wanted, atol=0))  # a GGUF holds float32


def _lacking_files(output: Checkpoint, expected: Checkpoint) -> Iterator[str]:
    own = module_files(expected.side_folders[1:])
    if head := expected.adapter_value_head:
        own[head.name] = head
    for name, path in own.items():
        if not ((output.folder / name).is_file() and _has_same_content(output.folder / name, path)):
            yield name


def _has_same_content(found: Path, wanted: Path) -> bool:
    if wanted.name == MODULES:
        return read_modules(found) == read_modules(wanted)
    if wanted.suffix != ".json":
        return filecmp.cmp(found, wanted, shallow=False)
    first, second = (without_private_values(read_json(path)) | {"__version__": None} for path in (found, wanted))
    return bool(first == second)


def _wrong_pooling(output: Gguf, expected: Checkpoint) -> Iterator[Problem]:
    """Whether an embedding model or a reranker pools its texts as the trained model does."""
    task = read_task(expected)
    if task is None:
        return
    model = mapping.language_model(expected)
    if output.metadata.get(ARCHITECTURE) != model.architecture:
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
        right = wanted.get(key, default)
        found = output.metadata.get(key, default)
        if found != right:
            message = f"`{key}` is not the trained model's"
            symptom = "the server refuses, or gives other values"
            yield Problem("wrong-pooling", message, _CONVERT, "error", str(right), str(found), symptom)
