"""Whether an embedding model or a reranker still has what its base and adapters put around the backbone."""

from collections.abc import Iterator
from pathlib import Path

from qconvert import families
from qconvert.checkpoint import Checkpoint
from qconvert.errors import Problem, fold_names
from qconvert.families import pooled_inputs
from qconvert.families.task import Kind, Task, read_task
from qconvert.formats.folder import read_tensors
from qconvert.formats.gguf_reader import Gguf
from qconvert.tensor import same_values
from qconvert.tokenizer import load_tokenizer

_ADD_EOS, _EOS = "tokenizer.ggml.add_eos_token", "tokenizer.ggml.eos_token_id"


def compare(output: Checkpoint | Gguf, expected: Checkpoint) -> list[Problem]:
    """`expected` is the base with its adapters merged in."""
    task = read_task(expected)
    if task is None or task.kind is not Kind.EMBEDDING:
        return []  # a reranker's head is among the weights
    if isinstance(output, Gguf):
        return list(_compare_keys(output, expected, task))
    return list(_compare_modules(read_task(output), task))


def _compare_keys(output: Gguf, expected: Checkpoint, task: Task) -> Iterator[Problem]:
    model = families.convert(expected)
    if output.metadata.get("general.architecture") != model.architecture:
        return
    pooling, causal = (f"{model.architecture}.{key}" for key in ("pooling_type", "attention.causal"))
    fields = pooled_inputs.embedding_fields(task, load_tokenizer(expected), model.metadata[pooling], [])
    wanted = model.metadata | fields
    # Each key, with what llama.cpp takes in its absence.
    defaults = {pooling: 0, causal: True, _ADD_EOS: False} | ({_EOS: None} if fields[_ADD_EOS] else {})
    for key, default in defaults.items():
        right, found = wanted.get(key, default), output.metadata.get(key, default)
        if found != right:
            message = f"`{key}` is not that of the trained embedding model"
            hint = "convert it again from the base and the adapter with `qconvert gguf`"
            symptom = "the server refuses to embed, or gives other vectors"
            yield Problem("wrong-pooling", message, hint, "error", str(right), str(found), symptom)


def _compare_modules(output: Task | None, task: Task) -> Iterator[Problem]:
    hint = "merge again with `qconvert merge`, which takes these from the adapter's folder"
    found = [module.name for module in output.modules] if output else []
    wanted = [module.name for module in task.modules]
    if output is None or found != wanted:
        message = "`modules.json` does not list the modules that were trained"
        yield Problem("wrong-modules", message, hint, "error", fold_names(wanted), fold_names(found) or "none")
        return
    modules = zip(output.modules, task.modules, strict=True)
    pairs = [(_weights(output, own.folder), _weights(task, trained.folder)) for own, trained in modules]
    if stale := [trained.parent.name for own, trained in pairs if trained and not (own and _same(own, trained))]:
        yield Problem("wrong-modules", f"the weights of {fold_names(stale)} are not the trained ones", hint)
    own_prompts = pooled_inputs.prompts_of(output)
    if lost := [name for name, text in pooled_inputs.prompts_of(task).items() if own_prompts.get(name, "") != text]:
        yield Problem("wrong-modules", f"the prompts {fold_names(lost)} are not those of training", hint)


def _weights(task: Task, folder: str) -> Path | None:
    return task.files.get(f"{folder}/model.safetensors") or task.files.get(f"{folder}/pytorch_model.bin")


def _same(first: Path, second: Path) -> bool:
    own, trained = read_tensors(first)[0], read_tensors(second)[0]
    return own.keys() == trained.keys() and all(same_values(own[name], trained[name]) for name in own)
