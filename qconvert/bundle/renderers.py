"""Ollama's built-in renderers (model/renderers), as far as is needed to say what they make of our probes."""

import hashlib
import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial

from qconvert.bundle.conversation import TOOLS, Conversation, Jinja
from qconvert.bundle.derive import probe
from qconvert.bundle.layout import BLANKS

# Of the declarations of the probe tools with the instructions around them, which are Qwen's text and not ours to copy.
_QWEN35_TOOLS_SHA256 = "7db896b56b76798925888db634dcaecad9d1edf37730b77c99d78b3ac18a886c"
GEMMA4_PARSERS = {True: "gemma4", False: "gemma4-no-thinking"}
_QUOTE = '<|"|>'


@dataclass(frozen=True)
class Renderer:
    name: str
    parsers: Mapping[bool, str]  # by whether the bundle thinks
    prompt: Callable[[Conversation], str | None]
    limit: str  # what it does differently with tools that the probes do not show


def renderers(jinja: Jinja) -> list[Renderer]:
    qwen_limit = (
        "the `qwen3.5` renderer puts a tool's `required` before its `properties` and escapes `<`, `>` and `&` in it; "
        "in earlier calls it writes `true` and `null` for `True` and `None`, and lists and objects without spaces"
    )
    gemma_limit = "the Gemma 4 renderer takes a tool's result as one string, and drops a parameter's `nullable`"
    return [
        # This one thinks unless a request says otherwise, whatever the parser.
        Renderer("qwen3.5", {True: "qwen3.5"}, partial(_qwen35, jinja), qwen_limit),
        Renderer("gemma4-large", GEMMA4_PARSERS, partial(_gemma4, "<|channel>thought\n<channel|>"), gemma_limit),
        Renderer("gemma4-small", GEMMA4_PARSERS, partial(_gemma4, ""), gemma_limit),
    ]


def _qwen35_tools(jinja: Jinja) -> str:
    block = (jinja(probe("u", tools=True)) or "").removeprefix("<|im_start|>system\n").partition("<|im_end|>")[0]
    is_same = hashlib.sha256(block.encode(errors="replace")).hexdigest() == _QWEN35_TOOLS_SHA256
    return block if is_same else "(the renderer's own declarations and instructions)"


def _qwen35(jinja: Jinja, conversation: Conversation) -> str | None:
    if conversation.tools not in ((), TOOLS):
        return None
    messages, think = conversation.messages, conversation.think is not False
    system = [_qwen35_tools(jinja)] if conversation.tools else []
    system += [conversation.system.strip(BLANKS)] if conversation.system else []
    turns = [("system", "\n\n".join(system))] if system else []
    for index, message in list(enumerate(messages))[bool(conversation.system) :]:
        role, text = message.role, message.text.strip(BLANKS)
        calls = "\n".join(
            f"<tool_call>\n<function={call.name}>\n"
            + "".join(f"<parameter={name}>\n{value}\n</parameter>\n" for name, value in call.arguments.items())
            + "</function>\n</tool_call>"
            for call in message.calls
        )
        text = "\n\n".join(filter(None, (text, calls)))
        if role == "assistant" and think and index > conversation.last_question:
            text = f"<think>\n{message.thinking.strip(BLANKS)}\n</think>\n\n{text}"
        if role == "tool":
            earlier = turns.pop()[1] + "\n" if index and messages[index - 1].role == "tool" else ""
            role, text = "user", f"{earlier}<tool_response>\n{text}\n</tool_response>"
        turns.append((role, text))
    if messages[-1].role != "assistant":
        turns.append(("assistant", "<think>\n" if think else "<think>\n\n</think>\n\n"))
    return "<|im_end|>\n".join(f"<|im_start|>{role}\n{text}" for role, text in turns)


def _gemma4_value(value: object) -> str:
    if isinstance(value, dict):
        return "{" + ",".join(f"{key}:{_gemma4_value(item)}" for key, item in sorted(value.items())) + "}"
    return _QUOTE + value + _QUOTE if isinstance(value, str) else json.dumps(value)


def _gemma4(no_thought: str, conversation: Conversation) -> str:
    think = conversation.think is not False
    system = "<|think|>\n" * think + conversation.system.strip(BLANKS)
    for tool in conversation.tools:
        schema = _gemma4_value({key: value for key, value in tool["function"].items() if key != "name"})
        for name in ("object", "string"):
            schema = schema.replace(_gemma4_value(name), _gemma4_value(name.upper()))
        system += f"<|tool>declaration:{tool['function']['name']}{schema}<tool|>"
    prompt = "<bos>" + f"<|turn>system\n{system}<turn|>\n" * bool(system)
    previous, is_calling = "", False
    for index, message in list(enumerate(conversation.messages))[bool(conversation.system) :]:
        if message.role == "tool":
            continue
        if not previous == message.role == "assistant":
            prompt += f"<|turn>{message.role.replace('assistant', 'model')}\n"
        if message.thinking and message.calls and index > conversation.last_question:
            prompt += f"<|channel>thought\n{message.thinking}\n<channel|>"
        prompt += "".join(f"<|tool_call>call:{c.name}{_gemma4_value(c.arguments)}<tool_call|>" for c in message.calls)
        for result in conversation.messages[index + 1 :][: len(message.calls)]:
            name = result.answers.name if result.answers else "unknown"
            prompt += f"<|tool_response>response:{name}{_gemma4_value({'value': result.text})}<tool_response|>"
        prompt += message.text.strip(BLANKS) + "<turn|>\n" if message.text else ""
        previous, is_calling = message.role, bool(message.calls)
    return prompt if is_calling else prompt + "<|turn>model\n" + no_thought * (not think)
