"""A Modelfile's ADAPTER line: whether Ollama finds the adapter, converts it, and can run it on the base."""

from collections.abc import Iterator
from pathlib import Path

from qconvert.base.errors import Problem, Refusal
from qconvert.formats.gguf_reader import is_gguf, read_gguf
from qconvert.models import registry
from qconvert.models.family import Quirk
from qconvert.outputs.gguf import guard as gguf_guard
from qconvert.outputs.gguf.keys import ARCHITECTURE

_CHECK = "modelfile-adapter"
_MERGE = "merge it instead: `qconvert ollama ADAPTER` writes a bundle that needs no such line"
# What Ollama looks for in a folder (`filesForModel` in parser/parser.go). PEFT's own file name is not among them.
_SAFETENSORS = ("model*.safetensors", "consolidated*.safetensors")


def check(adapters: dict[str, Path], architecture: object, has_projector: bool) -> Iterator[Problem]:
    """`adapters` are the lines' values with their paths, in order. `architecture` is the base's, if that is a GGUF."""
    for number, (value, path) in enumerate(adapters.items(), 1):
        line = f"`ADAPTER {value}`"
        files = sorted(path.glob("*.gguf")) if path.is_dir() else [path]
        if number < len(adapters):
            yield _fault(f"{line} is ignored: Ollama takes only the last such line", "the model lacks that training")
        elif path.is_dir() and any(any(path.glob(pattern)) for pattern in _SAFETENSORS):
            yield _converted(line, path, architecture)
        elif len(files) == 1 and is_gguf(files[0]):
            yield from _loaded(line, files[0], architecture, has_projector)
        elif path.is_dir():
            message = f"{line} holds no adapter that Ollama finds: it looks for `model*.safetensors` or one GGUF"
            yield _fault(message, "no Modelfile or safetensors files found")
        else:
            message = f"{line} is not a GGUF, and Ollama converts no other file without its folder"
            yield _fault(message, "open adapter_config.json: no such file or directory")


def _converted(line: str, folder: Path, architecture: object) -> Problem:
    if not (folder / "adapter_config.json").is_file():
        return _fault(f"{line} has no `adapter_config.json`", "open adapter_config.json: no such file or directory")
    convertible = [name for name in registry.ARCHITECTURES if registry.has_quirk(name, Quirk.OLLAMA_CONVERTS_ADAPTERS)]
    if architecture is not None and architecture not in convertible:
        message = f"{line} is safetensors, which Ollama cannot convert for `{architecture}`"
        return _fault(message, "unsupported architecture")
    message = (
        f"{line} is left to Ollama's converter, which takes only {' and '.join(convertible)} bases, "
        "and of the adapter's settings only its alpha"
    )
    return Problem(_CHECK, message, _MERGE, "warning", symptom="unsupported architecture, or answers unlike training's")


def _loaded(line: str, path: Path, architecture: object, has_projector: bool) -> Iterator[Problem]:
    try:
        adapter = read_gguf(path)
    except Refusal as refused:
        yield _fault(f"{line} cannot be read: {refused.problems[0].message}", "the model does not load")
        return
    own = adapter.metadata.get(ARCHITECTURE)
    if gguf_guard.role(adapter) != "adapter":
        yield _fault(f"{line} is a GGUF, but not a LoRA adapter", "it is not applied as one")
    elif architecture not in (None, own):
        yield _fault(f"{line} is for `{own}`, and the base is `{architecture}`", "model arch and LoRA arch mismatch")
    elif registry.has_quirk(own, Quirk.OLLAMA_OWN_ENGINE) and not has_projector:
        yield _fault(f"{line} cannot be applied to `{own}` by Ollama before 0.30", "loras are not yet implemented")


def _fault(message: str, symptom: str) -> Problem:
    return Problem(_CHECK, message, _MERGE, symptom=symptom)
