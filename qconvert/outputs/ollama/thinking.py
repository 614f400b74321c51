"""Whether a model thinks before it answers, and between which tags, judged by what its chat template renders.

Ollama (server/routes.go) makes every model that can think do so unless a request says otherwise, and holds back
`format` until the thoughts end. So a bundle may claim that ability only if the model is meant to think.
"""

import re
from dataclasses import dataclass, replace

from qconvert.base.errors import refusal
from qconvert.models.conversation import SWITCHES, Jinja
from qconvert.outputs.gguf.repairs import USUAL_THINKING_TAGS
from qconvert.outputs.ollama.derive import marker, probe, thoughtful_probes

_TAG = r"<[^<>\s\"{}]+>|\[[^][\s\"{}]+\]"


@dataclass(frozen=True)
class Thinking:
    is_on: bool
    tags: tuple[str, str]
    has_switch: bool = False
    is_guess: bool = False  # the template has a place for thoughts, but its prompt neither asks for nor forbids them


def with_switch(jinja: Jinja) -> Jinja:
    """With the variable that turns this template's thinking on and off, if any does."""
    return next(filter(_has_switch, (replace(jinja, switch=name) for name in SWITCHES)), jinja)


def decide(jinja: Jinja, wanted: bool | None) -> Thinking:
    """`wanted` is the user's choice, or None for the template's default."""
    prompt = (jinja(probe("u")) or "").rstrip()
    shown = _tags_around_thoughts(jinja)
    named = next((tags for tags in USUAL_THINKING_TAGS if tags[0] in prompt), None)
    tags = shown or named or USUAL_THINKING_TAGS[0]
    if _has_switch(jinja):
        by_default = jinja(probe("u")) != jinja(probe("u", think=False))
        return Thinking(by_default if wanted is None else wanted, tags, has_switch=True)
    if prompt.endswith(tags):
        is_open = prompt.endswith(tags[0])
        if wanted not in (None, is_open):
            flag = "--think" if wanted else "--no-think"
            last_tag = tags[0] if is_open else tags[1]
            message = f"the chat template has no thinking switch, and ends every prompt with `{last_tag}`"
            raise refusal("ollama-think", message, f"leave out `{flag}`, or give another template with `--template`")
        return Thinking(is_open, tags)
    if wanted is not None:
        return Thinking(wanted, tags)
    if named:  # the default system prompt tells the model of its tags
        return Thinking(True, tags)
    if shown:  # a place for the usual tags proves nothing: instruct models inherit it from their thinking siblings
        is_inherited = shown in USUAL_THINKING_TAGS
        return Thinking(not is_inherited, tags, is_guess=is_inherited)
    # Some models think unasked, and their templates only cut the thoughts from earlier replies.
    return Thinking(_drops_thoughts(jinja, tags), tags)


def switch_off(jinja: Jinja) -> str:
    """A first line for the template, after which no request can turn its thinking on. It renders as nothing."""
    return f"{{% set {jinja.switch} = false %}}\n"


def tags_of_go(template: str) -> tuple[str, ...]:
    """The tags that Ollama finds around `.Thinking` in a Go template (thinking/template.go)."""
    return _tags_around(r"\{\{[-\s]*\.Thinking[-\s]*\}\}", template) or ()


def _has_switch(jinja: Jinja) -> bool:
    return jinja(probe("u", think=True)) != jinja(probe("u", think=False))


def _tags_around(pattern: str, text: str) -> tuple[str, str] | None:
    found = re.search(rf"({_TAG})\s*{pattern}\s*({_TAG})", text)
    return (found[1], found[2]) if found else None


def _tags_around_thoughts(jinja: Jinja) -> tuple[str, str] | None:
    found = (_tags_around(marker(1, "thinking"), jinja(conversation) or "") for conversation in thoughtful_probes())
    return next(filter(None, found), None)


def _drops_thoughts(jinja: Jinja, tags: tuple[str, str]) -> bool:
    history = probe("uru")
    question, reply, next_question = history.messages
    reply = replace(reply, text=f"{tags[0]}pondering{tags[1]}answer")
    shown = jinja(replace(history, messages=(question, reply, next_question))) or ""
    return "answer" in shown and "pondering" not in shown
