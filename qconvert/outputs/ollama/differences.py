"""Where Ollama's prompt is not the template's, found by giving both the same conversations."""

import json
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from datetime import date

from qconvert.models.conversation import TOOLS, Conversation, Jinja, scripted
from qconvert.outputs.ollama.prompt_format import shared_ends

# Not the conversations, texts or day that a prompt format is learnt from, so that one that only fits those shows.
_CHATS = {
    "u": "a first question",
    "su": "a system prompt",
    "urururu": "a longer chat",
    "surururu": "a longer chat with a system prompt",
}
_TOOL_USES = {"u": "tools", "su": "tools and a system prompt", "suCt": "a tool's result"}
_RARER_CHATS = {
    "uRuRu": "thinking in earlier turns",
    "sruru": "a chat that the assistant opens",
    "sursuru": "a later system message",
}
_RARER_TOOL_USES = {
    "urubtCtct": "several rounds of tool calls",
    "uptt": "parallel tool calls",
    "suCtRuru": "tool calls in earlier turns",
}
_QUOTING_TOOL = {**TOOLS[0], "function": {**TOOLS[0]["function"], "description": 'The "tide".'}}
_DAY = date(2031, 3, 9)
_SHOWN = 120  # characters of each side of a difference


@dataclass(frozen=True)
class Situation:
    name: str
    conversation: Conversation
    is_common: bool


@dataclass(frozen=True)
class Difference:
    situation: Situation
    template: str  # the part that differs, on each side
    ollama: str

    def __str__(self) -> str:
        ollama, template = (_excerpt(text) for text in (self.ollama, self.template))
        return f"with {self.situation.name}, Ollama writes {ollama} where the chat template writes {template}"


def _text(number: int, name: str) -> str:
    return {"id": f"call{number:05}", "name": f"name_{number}"}.get(name, f"{name} text {number}")


def _spaced_text(number: int, name: str) -> str:
    return f' \n{name} "é" {number}\n ' if name in ("system", "user", "assistant") else _text(number, name)


def situations(think_modes: tuple[bool | None, ...]) -> Iterator[Situation]:
    groups = (
        (_CHATS, (), True),
        (_TOOL_USES, TOOLS, True),
        (_RARER_CHATS, (), False),
        (_RARER_TOOL_USES, TOOLS, False),
    )
    for think in think_modes:
        mode = " and thinking off" if think is False else ""
        for scripts, tools, is_common in groups:
            for script, name in scripts.items():
                conversation = Conversation(scripted(script, _text), tools, think, _DAY)
                yield Situation(name + mode, conversation, is_common and not (tools and mode))
        spaced = Conversation(scripted("suru", _spaced_text), (), think, _DAY)
        yield Situation("blanks around a message" + mode, spaced, is_common=False)
        quoting = Conversation(scripted("u", _text), (_QUOTING_TOOL,), think, _DAY)
        yield Situation("quotes in a tool's description" + mode, quoting, is_common=False)


def differences(
    jinja: Jinja, ollama: Callable[[Conversation], str | None], think_modes: tuple[bool | None, ...]
) -> Iterator[Difference]:
    """Each difference once. A conversation that either side rejects has no prompt to differ in."""
    seen = set()
    jinja = replace(jinja, system_in_user=False)
    for situation in situations(think_modes):
        want = jinja(situation.conversation)
        got = ollama(situation.conversation)
        if want is None or got is None or want == got:
            continue
        start, end = shared_ends([want, got])
        parts = tuple(text.removeprefix(start).removesuffix(end) for text in (want, got))
        if parts not in seen:
            seen.add(parts)
            yield Difference(situation, *parts)


def _excerpt(text: str) -> str:
    short = text if len(text) <= _SHOWN else f"{text[: _SHOWN // 2]} ... {text[-_SHOWN // 2 :]}"
    return json.dumps(short, ensure_ascii=False) if text else "nothing"
