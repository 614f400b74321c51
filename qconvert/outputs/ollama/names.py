"""The names that Ollama takes for a model: [[HOST/]NAMESPACE/]MODEL[:TAG] (types/model/name.go)."""

import re

from qconvert.base.errors import refusal

_PART = r"\w[\w.-]{0,79}"
_NAME = re.compile(rf"((\w[\w.:-]{{0,349}}/)?\w[\w-]{{0,79}}/)?{_PART}(:{_PART})?", re.ASCII)


def check(name: str) -> None:
    if not _NAME.fullmatch(name):
        hint = "use up to 80 letters, digits, `_`, `-` and `.`, and optionally `:TAG`"
        raise refusal("ollama-name", f"Ollama does not take `{name}` as a model's name", hint)


def nearest(text: str) -> str:
    return re.sub(r"[^\w.-]+", "-", text.lower(), flags=re.ASCII).strip("-.")[:80] or "model"
