"""A prompt format in terms that a Go template can follow.

A prompt is an opening, then the pieces of the conversation, each led by a joint: the template's own text between one
piece and the next. A joint depends on a few facts, and holds holes for the system prompt, the tools and the date.
"""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

from qconvert.models.conversation import Conversation, Json

# `end` is the empty piece after the last message: its joint asks for the model's turn.
KINDS = ("system", "user", "thinking", "assistant", "call", "tool", "end")
FACTS = (
    *(f"after {kind}" for kind in ("start", *KINDS[:-1])),
    "system",  # the conversation opens with a system prompt
    "tools",
    "think",
    "recent",  # the piece is in the last user message or a later one
    "final",  # the piece is in the last message
    "calling",  # its message holds tool calls
)
Facts: TypeAlias = frozenset[str]

# Letters and digits pass through any template unharmed. The numbered form is a probe's marker.
HOLE = re.compile(r"QZ(SYSTEM|TOOLS|DATE\d|TEXT|NAME|ID|ARGUMENTS|\d\d[NIAT]XX)ZQ")
_WORD = re.compile(rf"{HOLE.pattern}|<[^<>\s]+>(?:(?!QZ)\w)*|\[[^][\s]+\]|(?:(?!QZ)\w)+|.", re.DOTALL)


def hole(name: str) -> str:
    return f"QZ{name.upper()}ZQ"


def _units(text: str) -> list[str]:
    """The text in units that are never cut: holes, markers, words and single characters."""
    return [match[0] for match in _WORD.finditer(text)]


def _shared_count(texts: Sequence[Sequence[str]]) -> int:
    """How many units all the texts begin with."""
    columns = enumerate(zip(*texts, strict=False))
    return next((at for at, column in columns if len(set(column)) > 1), min(map(len, texts)))


def shared_ends(texts: Sequence[str]) -> tuple[str, str]:
    """What all the texts begin with, and what all end with after that, in whole units."""
    split = [_units(text) for text in texts]
    head = _shared_count(split)
    rests = [units[head:] for units in split]
    tail = _shared_count([units[::-1] for units in rests])
    return "".join(split[0][:head]), "".join(rests[0][len(rests[0]) - tail :])


@dataclass(frozen=True)
class Fork:
    fact: str
    then: "Rule"
    otherwise: "Rule"


Rule: TypeAlias = str | Fork


def learn(samples: Mapping[Facts, str]) -> Rule:
    """A small decision tree that gives each sample its text."""
    if len(texts := set(samples.values())) <= 1:
        return "".join(texts)

    def sides(fact: str) -> list[dict[Facts, str]]:
        return [{facts: text for facts, text in samples.items() if (fact in facts) == side} for side in (True, False)]

    splits = {fact: split for fact in FACTS if all(split := sides(fact))}
    best = min(splits, key=lambda fact: sum(len(set(side.values())) for side in splits[fact]))
    return Fork(best, *map(learn, splits[best]))


def decide(rule: Rule, facts: Facts) -> str:
    while isinstance(rule, Fork):
        rule = rule.then if rule.fact in facts else rule.otherwise
    return rule


def outcomes(rule: Rule) -> list[str]:
    return outcomes(rule.then) + outcomes(rule.otherwise) if isinstance(rule, Fork) else [rule]


def without(rule: Rule, start: str, end: str) -> Rule:
    """The rule with a start and an end taken off every outcome."""
    if isinstance(rule, str):
        return rule.removeprefix(start).removesuffix(end)
    return Fork(rule.fact, without(rule.then, start, end), without(rule.otherwise, start, end))


@dataclass(frozen=True)
class Filter:
    """What the template does to a message's text."""

    left: str = ""  # characters stripped from each side
    right: str = ""
    escaped: bool = False  # as the inside of a JSON string

    def __call__(self, text: str) -> str:
        text = text.lstrip(self.left).rstrip(self.right)
        return json.dumps(text, ensure_ascii=False)[1:-1] if self.escaped else text


@dataclass(frozen=True)
class JsonStyle:
    indent: int | None = None
    margin: int = 0  # of every line but the first, for the items of an indented list
    compact: bool = False

    def __call__(self, value: Any) -> str:
        separators = (",", ":") if self.compact else None
        text = json.dumps(value, ensure_ascii=False, indent=self.indent, separators=separators)
        return text.replace("\n", "\n" + " " * self.margin)


@dataclass(frozen=True)
class ToolFormat:
    style: JsonStyle
    bare: bool  # each declaration is the `function` object alone
    separator: str
    arguments: JsonStyle

    def declare(self, tools: Sequence[Json]) -> str:
        return self.separator.join(self.style(tool["function"] if self.bare else tool) for tool in tools)


@dataclass(frozen=True)
class Piece:
    kind: str
    facts: Facts  # all but the one that names the piece before it
    fields: Json  # by the names of their holes


def pieces(conversation: Conversation) -> Iterator[Piece]:
    """What a template may show of a conversation, in order. An opening system prompt is no piece, but a hole."""
    overall = {"system": conversation.system, "tools": conversation.tools, "think": conversation.think}
    last_question = conversation.last_question
    for index, message in enumerate(conversation.messages):
        here = {"recent": index >= last_question, "final": index == len(conversation.messages) - 1}
        facts = frozenset(fact for fact, holds in (overall | here | {"calling": message.calls}).items() if holds)
        if message.thinking:
            yield Piece("thinking", facts, {"text": message.thinking})
        if message.text and (index or message.role != "system"):
            answers = {"name": message.answers.name, "id": message.answers.id} if message.answers else {}
            yield Piece(message.role, facts, {"text": message.text, **answers})
        for call in message.calls:
            yield Piece("call", facts, {"name": call.name, "id": call.id, "arguments": call.arguments})
    if not conversation.is_prefill:
        yield Piece("end", frozenset(fact for fact, holds in overall.items() if holds), {})


@dataclass(frozen=True)
class PromptFormat:
    opening: Rule
    joints: dict[str, Rule]  # by the kind of piece that follows; a kind that the template never shows is missing
    frames: dict[str, str]  # the inside of a piece: its fields as holes
    shown: dict[str, Rule]  # whether a piece appears at all: any text for yes, none for no
    filters: dict[str, Filter]
    tools: ToolFormat | None
    date_formats: tuple[str, ...]  # the hole `date0` stands for today in the first of these
    user_first: bool  # the template takes no conversation that the assistant opens

    def fills(self, name: str) -> bool:
        """Whether any text has this hole."""
        return any(hole(name) in text for rule in (self.opening, *self.joints.values()) for text in outcomes(rule))

    def __call__(self, conversation: Conversation) -> str | None:
        """The prompt that Ollama renders with this prompt format's Go template. None: it rejects the request."""
        if conversation.tools and not self.tools:
            return None
        if "system" not in self.shown:
            conversation = conversation.with_one_system()
        values = {f"date{n}": conversation.today.strftime(pattern) for n, pattern in enumerate(self.date_formats)}
        values["system"] = self.filters["system"](conversation.system)
        values["tools"] = self.tools.declare(conversation.tools) if self.tools else ""
        prompt = ""
        previous = "start"
        for piece in pieces(conversation):
            if piece.kind in self.joints and decide(self.shown[piece.kind], piece.facts):
                text = decide(self.opening, piece.facts) if previous == "start" else ""
                text += decide(self.joints[piece.kind], piece.facts | {f"after {previous}"}) + self.frames[piece.kind]
                prompt += _fill(text, values | self._fields(piece))
                previous = piece.kind
        return prompt

    def _fields(self, piece: Piece) -> dict[str, str]:
        if piece.kind == "call" and self.tools:
            return piece.fields | {"arguments": self.tools.arguments(piece.fields["arguments"])}
        return piece.fields | {"text": self.filters[piece.kind](piece.fields["text"])} if piece.fields else {}


def _fill(text: str, values: Mapping[str, str]) -> str:
    return HOLE.sub(lambda match: values.get(match[1].lower(), match[0]), text)
