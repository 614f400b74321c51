"""An Ollama bundle's Modelfile: whether Ollama finds it, finds its weights, and gets a prompt from it."""

import os
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from qconvert.base.errors import Problem, Refusal, fold_names
from qconvert.formats.gguf_reader import Gguf
from qconvert.models.family import Quirk
from qconvert.outputs.gguf.keys import ADD_BOS, ARCHITECTURE, TOKENS, has_quirk, is_pooled
from qconvert.outputs.ollama import adapter_line, modelfile, stops
from qconvert.outputs.ollama.modelfile import NAME

# Anything else is the name of a model that Ollama has or can pull, such as `llama3.2` or `hf.co/owner/name:Q4_K_M`.
_PATH = re.compile(r"^([./~{]|[A-Za-z]:[/\\])|\\|\.(gguf|safetensors|bin)$", re.IGNORECASE)
_BUNDLE_AGAIN = "`qconvert ollama` writes a Modelfile that follows the model's own chat template"


@dataclass
class Bundle:
    commands: list[modelfile.Command] = field(default_factory=list)
    sources: list[Path] = field(default_factory=list)  # the files and folders that FROM names, the model first
    adapters: dict[str, Path] = field(default_factory=dict)  # by the value of their ADAPTER line
    named_models: list[str] = field(default_factory=list)
    problems: list[Problem] = field(default_factory=list)

    def values(self, keyword: str, name: str = "") -> list[str]:
        return modelfile.values(self.commands, keyword, name)


def find(folder: Path) -> Path | None:
    """The Modelfile, even as an editor or a browser renamed it."""
    candidates = (path for path in folder.glob("*") if path.name.lower() in ("modelfile", "modelfile.txt"))
    return min(candidates, key=lambda path: (path.name != NAME, len(path.name), path.name), default=None)


def read_bundle(path: Path) -> Bundle:
    bundle = Bundle()
    if path.suffix.lower() == ".txt":
        symptom = "no Modelfile or safetensors files found; run in this folder, Ollama silently imports the GGUF alone"
        message = f"the Modelfile is named `{path.name}`, and `ollama create` looks for `{NAME}`"
        bundle.problems.append(Problem("modelfile-name", message, f"rename it to `{NAME}`", symptom=symptom))
    try:
        bundle.commands = modelfile.read(path)
    except Refusal as refused:
        bundle.problems += refused.problems
    for keyword in ("FROM", "ADAPTER"):
        for value in dict.fromkeys(bundle.values(keyword)):
            source = path.parent / os.path.expanduser(value)
            if os.path.exists(source) and keyword == "FROM":
                bundle.sources.append(source)
            elif os.path.exists(source):
                bundle.adapters[value] = source
            elif keyword == "FROM" and not _PATH.search(value):
                bundle.named_models.append(value)
            else:
                message = f"`{keyword} {value}` names nothing that exists"
                hint = "give the path from the Modelfile's own folder, such as `./model.gguf`"
                symptom = "invalid model name" if keyword == "FROM" else "no such file or directory"
                bundle.problems.append(Problem("from-unresolved", message, hint, symptom=symptom))
    return bundle


def check_adapter(bundle: Bundle, model: Gguf | None) -> Iterator[Problem]:
    architecture = model.metadata.get(ARCHITECTURE) if model else None
    return adapter_line.check(bundle.adapters, architecture, has_projector=len(bundle.sources) > 1)


def check_stops(bundle: Bundle, model: Gguf) -> Iterator[Problem]:
    """llama.cpp knows end tokens by their text, so its converter lists none. Ollama's own engine needs the list."""
    metadata = model.metadata
    if not has_quirk(metadata, Quirk.OLLAMA_OWN_ENGINE) or len(bundle.sources) > 1 or is_pooled(metadata):
        return
    harmless = stops.AFTER_INFILL.union(bundle.values("PARAMETER", "stop"))
    if texts := [text for index in stops.unheard(metadata) if (text := metadata[TOKENS][index]) not in harmless]:
        yield Problem(
            "end-token-not-stop",
            f"llama.cpp stops at {fold_names(texts)}, and Ollama 0.24 does not",
            "bundle the GGUF with `qconvert ollama`, or add a `PARAMETER stop` line for each",
            "warning" if stops.STOP_IDS in metadata else "error",  # a list of its own is likely the model's true one
            symptom="the model prints the token as text, and goes on",
        )


def check_template(bundle: Bundle, model: Gguf | None) -> Iterator[Problem]:
    """A model that FROM names brings its own template, and Ollama gives some models a renderer unasked."""
    if model and (is_pooled(model.metadata) or has_quirk(model.metadata, Quirk.OLLAMA_FORCES_RENDERER)):
        return
    if bundle.commands and not bundle.named_models and not any(bundle.values("TEMPLATE") + bundle.values("RENDERER")):
        symptom = "Ollama 0.24 joins the messages with no markers, unless it knows the embedded template by sight"
        yield Problem("no-template", "the Modelfile has no TEMPLATE or RENDERER", _BUNDLE_AGAIN, symptom=symptom)


def check_bos(bundle: Bundle, model: Gguf, bos: str | None) -> Iterator[Problem]:
    """Unlike llama.cpp, Ollama 0.24 does not take a BOS off the prompt when the file adds one."""
    if not bos or model.metadata.get(ADD_BOS) is not True:
        return
    templates = [] if bundle.values("RENDERER") else bundle.values("TEMPLATE")
    has_forced_renderer = has_quirk(model.metadata, Quirk.OLLAMA_FORCES_RENDERER)
    if has_forced_renderer or (templates and templates[-1].startswith(bos)):
        writer = "built-in renderer" if has_forced_renderer else "TEMPLATE"
        message = f"the {writer} writes `{bos}`, and the GGUF adds another"
        hint = "bundle the GGUF with `qconvert ollama`, which leaves exactly one"
        yield Problem("double-bos", message, hint, symptom="the final prompt starts with 2 BOS tokens")
