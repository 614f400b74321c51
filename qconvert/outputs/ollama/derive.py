"""Learn a template's prompt format from what it does to probe conversations, whose every field is a numbered marker."""

import re
from collections import defaultdict
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import product

from qconvert.models.conversation import BLANKS, TOOLS, Call, Conversation, Jinja, Message, scripted
from qconvert.outputs.ollama.prompt_format import (
    HOLE,
    KINDS,
    Facts,
    Filter,
    JsonStyle,
    PromptFormat,
    ToolFormat,
    hole,
    learn,
    pieces,
    shared_ends,
)

# Between them, these hold every pair of neighbouring pieces in every place: see `conversation.scripted`.
_CHATS = ("u", "ururu", "ur", "urur", "ru", "ursu", "usu", "urus", "usr", "r")
_THOUGHTS = ("uRu", "uR", "Ru")
_TOOL_USES = (
    "uct",
    "uructctru",
    "uptt",
    "upttru",
    "uctt",
    "ubt",
    "ubtru",
    "uctbt",
    "uctu",
    "uctr",
    "uc",
    "ucu",
    "usct",
    "uctsu",
    "ct",
    "t",
)
_THOUGHTFUL_TOOL_USES = ("uCtCt", "uBt", "uCtRu", "uctR", "usCt", "Ct")

_FIELDS = {"name": "N", "id": "I", "arguments": "A"}  # every other field is a text, `T`
_MARKER = re.compile(r"QZ(\d\d)([NIAT])XXZQ")
_JSON_STYLES = (
    JsonStyle(),
    JsonStyle(compact=True),
    *(JsonStyle(indent, margin) for indent in (2, 4) for margin in (0, indent)),
)
_FILTERS = [
    Filter(left, right, escaped) for escaped in (False, True) for left, right in product(("", "\n", BLANKS), repeat=2)
]
_OVERALL = frozenset(("system", "tools", "think"))


def marker(number: int, name: str) -> str:
    """Nine letters and digits, as Mistral's templates demand of a call's id."""
    return hole("system") if (number, name) == (0, "system") else hole(f"{number:02}{_FIELDS.get(name, 'T')}XX")


def probe(script: str, *, tools: bool = False, think: bool | None = None) -> Conversation:
    return Conversation(scripted(script, marker), TOOLS if tools else (), think)


def thoughtful_probes() -> list[Conversation]:
    """Each has thinking as its piece number 1."""
    return [probe(script, tools="t" in script, think=True) for script in ("uR", "uCt", "uRu")]


def derive(jinja: Jinja, toggles_thinking: bool) -> PromptFormat | None:
    """None if the template does not show a user's message."""
    tools = _tool_format(jinja)
    thinks = any(marker(1, "thinking") in (jinja(conversation) or "") for conversation in thoughtful_probes())
    chats = _CHATS + _THOUGHTS if thinks else _CHATS
    tool_uses = _TOOL_USES + _THOUGHTFUL_TOOL_USES if thinks else _TOOL_USES
    think_modes = (False, True) if toggles_thinking else (None,)
    seen = _Samples(jinja, tools)
    for script, system, think in product(chats, ("", "s"), think_modes):
        seen.add(probe(system + script, think=think))
    for script, system, think in product(chats + tool_uses if tools else (), ("", "s"), think_modes):
        seen.add(probe(system + script, tools=True, think=think))
    if "user" not in seen.joints:
        return None
    opening = seen.take_opening()
    return PromptFormat(
        opening=learn(opening),
        joints={kind: learn(seen.joints[kind]) for kind in KINDS if kind in seen.joints},
        frames=seen.frames,
        shown={kind: learn(samples) for kind, samples in seen.shown.items()},
        filters=_filters(jinja, tools is not None),
        tools=tools,
        date_formats=tuple(seen.date_formats),
        user_first=not any("after start" in facts for facts in seen.joints.get("assistant", ())),
    )


def _tool_format(jinja: Jinja) -> ToolFormat | None:
    """None unless tools are declared, called and answered in JSON: Ollama's parser for templates reads nothing else."""
    conversation = probe("uct", tools=True)
    text = jinja(conversation) or ""
    call = conversation.messages[1].calls[0]
    arguments = next((style for style in _JSON_STYLES if style(call.arguments) in text), None)
    if arguments is None or call.name not in text or conversation.messages[2].text not in text:
        return None
    for bare, style in product((False, True), _JSON_STYLES):
        first, second = (re.escape(ToolFormat(style, bare, "", arguments).declare([tool])) for tool in TOOLS)
        if between := re.search(f"{first}([^{{}}]*){second}", text):
            return ToolFormat(style, bare, between[1], arguments)
    return None


def _filters(jinja: Jinja, has_tools: bool) -> dict[str, Filter]:
    """For each kind of text, the gentlest filter that explains what becomes of blanks and a quote around it."""
    padded = '\n\n\n\n\t "padded" \t\n\n\n\n'

    def value(kind: str, number: int, name: str) -> str:
        return padded if name == kind else marker(number, name)

    filters = {}
    for kind in ("system", "user", "thinking", "assistant", "tool"):
        script = {"system": "su", "thinking": "uCt" if has_tools else "uR", "tool": "uct"}.get(kind, "uru")
        messages = scripted(script, partial(value, kind))
        text = jinja(Conversation(messages, TOOLS if has_tools and "t" in script else (), think=True)) or ""
        filters[kind] = next((candidate for candidate in _FILTERS if candidate(padded) in text), Filter())
    return filters


@dataclass
class _Samples:
    """What the probes have shown. Where two disagree the first counts; the final comparison reports the rest."""

    jinja: Jinja
    tools: ToolFormat | None
    joints: dict[str, dict[Facts, str]] = field(default_factory=lambda: defaultdict(dict))
    shown: dict[str, dict[Facts, str]] = field(default_factory=lambda: defaultdict(dict))
    frames: dict[str, str] = field(default_factory=dict)
    date_formats: dict[str, int] = field(default_factory=dict)  # with the number of each one's hole

    def add(self, conversation: Conversation) -> None:
        conversation = replace(conversation, messages=_own_markers(conversation))
        if (text := self.jinja(conversation)) is None:
            return
        text = self._with_holes(text, conversation)
        spans: dict[int, tuple[int, int]] = {}
        for match in _MARKER.finditer(text):
            start, _ = spans.get(int(match[1]), match.span())
            spans[int(match[1])] = (start, match.end())
        found = list(pieces(conversation))
        first = 1 if conversation.system else 0
        places = [(len(text),) * 2 if piece.kind == "end" else spans.get(n) for n, piece in enumerate(found, first)]
        edges = [edge for place in places if place for edge in place]
        if not spans or edges != sorted(edges):  # the template reorders or repeats pieces here
            return
        at = 0
        previous = "start"
        for piece, place in zip(found, places, strict=True):
            self.shown[piece.kind].setdefault(piece.facts, "yes" if place else "")
            if place:
                self.joints[piece.kind].setdefault(piece.facts | {f"after {previous}"}, text[at : place[0]])
                self.frames.setdefault(piece.kind, _MARKER.sub(_field_hole, text[slice(*place)]))
                at = place[1]
                previous = piece.kind

    def _with_holes(self, text: str, conversation: Conversation) -> str:
        if self.tools and conversation.tools:
            text = text.replace(self.tools.declare(conversation.tools), hole("tools"))
            for call in (call for message in conversation.messages for call in message.calls):
                text = text.replace(self.tools.arguments(call.arguments), call.arguments["a"])
        for pattern in sorted(self.jinja.date_formats, key=lambda pattern: (-len(pattern), pattern)):
            # A day or a month alone could be any number in the text.
            if len(today := conversation.today.strftime(pattern)) >= 4 and today in text:
                number = self.date_formats.setdefault(pattern, len(self.date_formats))
                text = text.replace(today, hole(f"date{number}"))
        return re.sub(HOLE.pattern, lambda match: match[0].upper(), text, flags=re.IGNORECASE)  # after `lower`

    def take_opening(self) -> dict[Facts, str]:
        """Move what every prompt begins with out of the first joints, so that a long preamble is written once."""
        firsts = defaultdict(list)
        for samples in self.joints.values():
            for facts in samples:
                if "after start" in facts:
                    firsts[facts & _OVERALL].append((samples, facts))
        opening = {}
        for overall, places in firsts.items():
            opening[overall], _ = shared_ends([samples[facts] for samples, facts in places])
            for samples, facts in places:
                samples[facts] = samples[facts].removeprefix(opening[overall])
        return opening


def _own_markers(conversation: Conversation) -> tuple[Message, ...]:
    """The messages, with the name and id in each tool result marked as the result's, not the call's."""
    messages = []
    for message in conversation.messages:
        if message.role == "tool" and (match := _MARKER.fullmatch(message.text)):
            number = int(match[1])
            message = replace(message, answers=Call(marker(number, "name"), marker(number, "id"), {}))
        messages.append(message)
    return tuple(messages)


def _field_hole(match: re.Match[str]) -> str:
    return hole(next((name for name, letter in _FIELDS.items() if letter == match[2]), "text"))
