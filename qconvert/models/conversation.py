"""Conversations to probe a chat template with, and the model's own template as a function of them."""

import re
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from datetime import date
from typing import Any, TypeAlias

from qconvert.base.errors import Refusal, refusal

Json: TypeAlias = dict[str, Any]
SWITCHES = ("enable_thinking", "thinking")  # the variables by which templates turn thinking on and off
BLANKS = " \t\n\r\v\f"
_PROBING_SECONDS = 4  # of processor time; the slowest real templates need a twentieth of that


@dataclass(frozen=True)
class Call:
    name: str
    id: str
    arguments: Json


@dataclass(frozen=True)
class Message:
    role: str
    text: str = ""
    thinking: str = ""
    calls: tuple[Call, ...] = ()
    answers: Call | None = None  # the call that a tool's message is the result of

    def for_jinja(self, in_parts: bool = False) -> Json:
        fields: Json = {"role": self.role, "content": [{"type": "text", "text": self.text}] if in_parts else self.text}
        if self.thinking:
            fields["reasoning_content"] = self.thinking
        if self.calls:
            fields["tool_calls"] = [
                {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}
                for call in self.calls
            ]
        if self.answers:
            fields |= {"name": self.answers.name, "tool_call_id": self.answers.id}
        return fields


@dataclass(frozen=True)
class Conversation:
    messages: tuple[Message, ...]
    tools: tuple[Json, ...] = ()
    think: bool | None = None  # None: the template's default
    today: date = date(2093, 11, 27)

    @property
    def system(self) -> str:
        return self.messages[0].text if self.messages[0].role == "system" else ""

    @property
    def last_question(self) -> int:
        """The index of the last user message, or one past the end."""
        asked = (index for index, message in enumerate(self.messages) if message.role == "user")
        return max(asked, default=len(self.messages))

    @property
    def is_prefill(self) -> bool:
        """Ollama lets the model continue a final reply, and adds nothing after it."""
        return self.messages[-1].role == "assistant" and not self.messages[-1].calls

    def with_one_system(self) -> "Conversation":
        """With every system message gathered at the start, as in the `.System` of a Go template."""
        system = "\n\n".join(message.text for message in self.messages if message.role == "system")
        rest = [message for message in self.messages if message.role != "system"]
        return replace(self, messages=(Message("system", system), *rest)) if system else self


TOOLS: tuple[Json, ...] = tuple(
    {
        "type": "function",
        "function": {
            "name": name,
            "description": f"Look up the {name}.",
            "parameters": {"type": "object", "properties": {"port": {"type": "string", "description": "Where."}}},
        },
    }
    for name in ("tide", "wind")
)


def scripted(script: str, value: Callable[[int, str], str]) -> tuple[Message, ...]:
    """Messages from a script, a letter each. `value` gives each field's text from a running number and its name.

    s: system, u: user, t: a tool's result. From the assistant, r: a reply, c: a tool call, b: both, p: two calls.
    A capital adds thinking.
    """
    numbers = iter(range(100))
    messages: list[Message] = []
    pending: list[Call] = []

    def call() -> Call:
        number = next(numbers)
        pending.append(Call(value(number, "name"), value(number, "id"), {"a": value(number, "arguments"), "b": 2}))
        return pending[-1]

    for letter in script:
        if letter in "sut":
            role = {"s": "system", "u": "user", "t": "tool"}[letter]
            answers = (pending.pop(0) if pending else None) if letter == "t" else None
            messages.append(Message(role, value(next(numbers), role), answers=answers))
        else:
            thinking = value(next(numbers), "thinking") if letter.isupper() else ""
            text = value(next(numbers), "assistant") if letter in "rRbB" else ""
            calls = tuple(call() for _ in range({"r": 0, "p": 2}.get(letter.lower(), 1)))
            messages.append(Message("assistant", text, thinking, calls))
    return tuple(messages)


@dataclass(frozen=True)
class Jinja:
    """The model's own chat template, as `apply_chat_template` runs it."""

    templates: Mapping[str, str]  # by name: `default`, and `tool_use` for conversations with tools
    special_tokens: Mapping[str, str]
    in_parts: bool = False  # some processors' templates take a message's content only as a list
    system_in_user: bool = False  # stand in for a template that has no system role
    switch: str = SWITCHES[0]
    date_formats: set[str] = field(default_factory=set)  # that the template has asked for so far
    # One rendering is bounded by the sandbox; this bounds the few hundred that probing takes.
    deadline: float = field(default_factory=lambda: time.thread_time() + _PROBING_SECONDS)

    def __call__(self, conversation: Conversation) -> str | None:
        """The prompt, or None if the template rejects the conversation."""
        if time.thread_time() > self.deadline:
            message = f"the chat template takes more than {_PROBING_SECONDS} s for a few short conversations"
            raise refusal("template-unsafe", message, "give the template that you trained with as `--template FILE`")
        try:
            return self.render(conversation)
        except Refusal:  # also where the sandbox stops it: transformers' would too, and plain chats may still work
            return None

    def render(self, conversation: Conversation) -> str:
        """After a final reply, the prompt holds what ends that reply in training."""
        from qconvert.inputs.tokenizer.template import render

        def strftime_now(pattern: str) -> str:
            pattern = re.sub(r"%[-_^#0-9]{2,}", "%", pattern[:100])  # a field can be any width
            today = conversation.today.strftime(pattern)
            self.date_formats.add(pattern)
            return today

        messages = conversation.messages
        if self.system_in_user and conversation.system and messages[1].role == "user":
            messages = (replace(messages[1], text=f"{conversation.system}\n\n{messages[1].text}"), *messages[2:])
        variables: Json = {
            **self.special_tokens,
            "tools": list(conversation.tools) or None,
            "add_generation_prompt": not conversation.is_prefill,
            "strftime_now": strftime_now,
        }
        toggle = {} if conversation.think is None else {self.switch: conversation.think}
        template = self.templates["tool_use" if conversation.tools and "tool_use" in self.templates else "default"]
        return render(template, [message.for_jinja(self.in_parts) for message in messages], **variables, **toggle)
