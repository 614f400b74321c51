"""Which chat template is in force, and what its prompts start and end with."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from qconvert.base.errors import Problem, Refusal
from qconvert.core.checkpoint import Checkpoint
from qconvert.formats.json_file import read_json
from qconvert.inputs.tokenizer import files
from qconvert.inputs.tokenizer.pipelines import malformed
from qconvert.inputs.tokenizer.records import AddedToken

_QUESTION = "Which one is it"
_ANSWER = "The seventh one"


@dataclass
class Templates:
    folder: Path
    texts: dict[str, str]  # by name; the usual one is `default`
    paths: dict[str, Path]  # the files that hold nothing else
    conflicts: list[Problem]


def choose_templates(checkpoint: Checkpoint) -> Templates:
    """The last adapter's that has any, or else the base's."""
    base, *others = map(_read_templates, checkpoint.side_folders)
    trained = [templates for templates in others if templates.texts]
    if not trained:
        return base
    chosen = trained[-1]
    if differing := [f"`{templates.folder}`" for templates in trained if templates.texts != chosen.texts]:
        message = f"the chat template of `{chosen.folder}` is used, and differs from that of {' and '.join(differing)}"
        chosen.conflicts.insert(0, Problem("template-conflict", message, severity="warning"))
    if chosen.texts == base.texts and files.PROCESSOR_TEMPLATE in base.paths.keys() - chosen.paths.keys():
        chosen.paths = base.paths  # training left the template alone, so the base's processor keeps its own
    return chosen


def _read_templates(folder: Path) -> Templates:
    """Tokenizers take chat_template.jinja before tokenizer_config.json. Only processors read chat_template.json."""
    paths = files.find(folder, files.TEMPLATE_FILES)
    named = {path.stem: files.read_text(path) for path in paths.values() if path.suffix == ".jinja"}
    if files.TEMPLATE in paths:
        named["default"] = named.pop(Path(files.TEMPLATE).stem)
    sources = {files.TEMPLATE: named} if named else {}
    for name, path in files.find(folder, [files.CONFIG, files.PROCESSOR_TEMPLATE]).items():
        if texts := embedded_templates(path, read_json(path)):
            sources[name] = texts
    conflicts = []
    if len({texts.get("default", "").strip() for texts in sources.values()}) > 1:
        message = "different chat templates are in " + " and ".join(f"`{name}`" for name in sources)
        hint = f"keep only the one that you trained with; qconvert takes `{next(iter(sources))}`, as tokenizers do"
        # Some releases give their processor a template for images, and their tokenizer one for text.
        conflicts.append(Problem("template-conflict", message, hint, severity="error" if named else "warning"))
    return Templates(folder, next(iter(sources.values()), {}), paths, conflicts)


def embedded_templates(path: Path, config: Mapping[str, Any]) -> dict[str, str]:
    """The `chat_template` of a JSON file: one text, or several with names."""
    entry = config.get("chat_template") or {}
    if isinstance(entry, list) and all(isinstance(item, dict) for item in entry):
        entry = {str(item.get("name")): item.get("template") for item in entry}
    templates = entry if isinstance(entry, dict) else {"default": entry}
    if not all(isinstance(text, str) for text in templates.values()):
        raise malformed(path, "its `chat_template` is not text")
    return templates


def chat_markers(
    template: str, variables: Mapping[str, str], added: Mapping[int, AddedToken]
) -> tuple[int | None, int | None]:
    """The added tokens that start a chat and that end the assistant's turn, found by rendering one exchange."""
    try:
        prompt = _render_exchange(template, variables, in_parts=False)
    except Refusal as refused:
        if refused.problems[0].check != "template-failed":
            raise
        prompt = ""
    if _ANSWER not in prompt:  # some processors' templates take only lists of parts
        prompt = _render_exchange(template, variables, in_parts=True)
    ending = prompt.rpartition(_ANSWER)[2] if _ANSWER in prompt else ""
    return _leading_token(prompt, added), _leading_token(ending.lstrip(), added)


def _render_exchange(template: str, variables: Mapping[str, str], in_parts: bool) -> str:
    from qconvert.inputs.tokenizer.template import render

    turns = {"user": _QUESTION, "assistant": _ANSWER}
    messages = [
        {"role": role, "content": [{"type": "text", "text": text}] if in_parts else text}
        for role, text in turns.items()
    ]
    return render(template, messages, **variables)


def _leading_token(text: str, added: Mapping[int, AddedToken]) -> int | None:
    matches = [index for index, token in added.items() if token.text.strip() and text.startswith(token.text)]
    return max(matches, key=lambda index: len(added[index].text), default=None)
