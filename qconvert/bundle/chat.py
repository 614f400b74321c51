"""The part of a Modelfile that makes Ollama prompt a model as its chat template does."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from qconvert.bundle import go_template
from qconvert.bundle.conversation import Jinja
from qconvert.bundle.derive import derive, marker, probe, thoughtful_probes
from qconvert.bundle.differences import Difference, differences
from qconvert.bundle.layout import HOLE, Layout, decide, outcomes, shared_start, without, words
from qconvert.bundle.modelfile import Command
from qconvert.bundle.renderers import Renderer, renderers
from qconvert.errors import refusal
from qconvert.tokenizer.files import read_text

_TAG = r"<[^<>\s\"{}]+>|\[[^][\s\"{}]+\]"
_SHORTEST_STOP = 4  # characters; a shorter string is likely to turn up inside an answer
_MOST_DIFFERENCES = 6
_TEMPLATE_BYTES = 1 << 20


@dataclass(frozen=True)
class Vocabulary:
    """What the prompt depends on in the tokenizer."""

    special_tokens: Mapping[str, str]  # the template's variables, such as `bos_token`
    adds_bos: bool  # to plain text
    markers: Sequence[str]  # the added tokens

    @property
    def bos(self) -> str:
        return self.special_tokens.get("bos_token", "")


@dataclass(frozen=True)
class OwnTemplate:
    """The user's template, which takes the place of the model's."""

    text: str
    is_jinja: bool  # or else Go

    @classmethod
    def read(cls, path: Path) -> "OwnTemplate":
        text = read_text(path, _TEMPLATE_BYTES)
        if "{{" not in text:
            hint = "give a Go template, such as `{{ .Prompt }}`, or a Jinja chat template"
            raise refusal("ollama-template", f"`{path}` is not a template: it has no `{{{{`", hint)
        return cls(text, is_jinja=bool(re.search(r"\{%[-+\s]*(for|if|set|macro)\b|\{\{[-\s]*messages\b", text)))

    @property
    def embedded(self) -> dict[str, str]:
        """The GGUF's chat templates."""
        return {"default": self.text} if self.is_jinja else {}


@dataclass(frozen=True)
class Chat:
    commands: list[Command]
    adds_bos: bool  # what the GGUF must say for the prompt to hold as many BOS as in training
    takes_system: bool = True
    stops: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


def choose(
    templates: Mapping[str, str], own: OwnTemplate | None, vocabulary: Vocabulary, architecture: str, has_system: bool
) -> Chat:
    """`templates` are the Jinja templates in force, by name."""
    if own and not own.is_jinja:
        return _from_go(own.text, vocabulary, architecture)
    if "default" in templates:
        return _from_jinja(Jinja(templates, vocabulary.special_tokens), vocabulary, architecture)
    return _for_completion(vocabulary, architecture, has_system)


def _forces_renderer(architecture: str) -> bool:
    """Ollama gives Gemma 4 its renderer whatever the Modelfile says, and then ignores TEMPLATE (server/create.go)."""
    return architecture == "gemma4"


def _for_completion(vocabulary: Vocabulary, architecture: str, has_system: bool) -> Chat:
    note = "the model has no chat template, so the bundle continues the text that it is given"
    if _forces_renderer(architecture):
        note = (
            "the model has no chat template, but Ollama wraps every Gemma 4 prompt in chat turns: "
            f'for plain completion send `"raw": true`, and begin the prompt with `{vocabulary.bos}`'
        )
        return Chat([Command("RENDERER", "gemma4-small"), Command("PARSER", "gemma4")], False, notes=[note])
    template = '{{ with .System }}{{ . }}{{ "\\n\\n" }}{{ end }}' * has_system + "{{ .Prompt }}"
    return Chat([Command("TEMPLATE", template)], vocabulary.adds_bos, notes=[note])


def _from_go(template: str, vocabulary: Vocabulary, architecture: str) -> Chat:
    """The user's own Go template, as it is."""
    if _forces_renderer(architecture):
        raise refusal("ollama-template", "Ollama ignores TEMPLATE for Gemma 4", "leave out `--template`")
    writes_bos = bool(vocabulary.bos) and re.sub(r"\{\{[^{}]*\}\}|\s", "", template).startswith(vocabulary.bos)
    endings = re.findall(r"\.(?:Response|Content)[\s-]*\}\}\s*([^{]*)", template)
    stops = [token for token in vocabulary.markers if token.strip() and any(e.startswith(token) for e in endings)]
    takes_system = bool(re.search(r"\.(System|Messages)\b", template))
    return Chat([Command("TEMPLATE", template)], vocabulary.adds_bos and not writes_bos, takes_system, stops)


def _from_jinja(jinja: Jinja, vocabulary: Vocabulary, architecture: str) -> Chat:
    takes_text, takes_parts = (
        marker(0, "user") in (replace(jinja, in_parts=in_parts)(probe("u")) or "").upper() for in_parts in (False, True)
    )
    jinja = replace(jinja, in_parts=takes_parts and not takes_text)
    jinja.render(probe("u"))  # a template that fails on this is refused with its own error
    notes = []
    if jinja(probe("su")) is None:
        jinja = replace(jinja, system_in_user=True)
        notes.append("the chat template has no system role: a system prompt goes at the top of the first user message")
    default, on, off = (jinja(probe("u", think=think)) for think in (None, True, False))
    if renderer := _renderer(jinja, architecture):
        chat = _with_renderer(jinja, renderer)
    elif layout := derive(jinja, toggles_thinking=on != off):
        chat = _with_layout(jinja, layout, vocabulary, toggles_thinking=on != off)
    else:
        hint = "give the prompt format as a Go template or as Jinja with `--template FILE`"
        raise refusal("ollama-template", "the chat template does not put a user's message in the prompt", hint)
    if default != on:
        notes.append("Ollama thinks unless told not to, the chat template only when asked: run with `--think=false`")
    return replace(chat, stops=_stops(jinja, vocabulary), notes=chat.notes + notes)


def _renderer(jinja: Jinja, architecture: str) -> Renderer | None:
    """The built-in renderer that behaves like the template, or the nearest of those that Ollama will force."""

    def found(renderer: Renderer) -> Iterator[Difference]:
        return differences(jinja, renderer.prompt, (True, False))

    if _forces_renderer(architecture):
        gemmas = [renderer for renderer in renderers(jinja) if renderer.parser == "gemma4"]
        return min(gemmas, key=lambda renderer: sum(len(d.ollama) + len(d.template) for d in found(renderer)))
    return next((r for r in renderers(jinja) if not any(d.situation.is_common for d in found(r))), None)


def _with_renderer(jinja: Jinja, renderer: Renderer) -> Chat:
    has_tools = _declares_tools(jinja)  # if not, the renderer's tools are an extra and not a difference
    found = [
        d for d in differences(jinja, renderer.prompt, (True, False)) if has_tools or not d.situation.conversation.tools
    ]
    notes = _listed(found) + [renderer.limit] * has_tools
    if any(difference.situation.is_common for difference in found):
        notes.insert(
            0,
            f"Ollama forces its `{renderer.name}` renderer on this model, which does not follow the model's own chat "
            'template: for the trained prompt, send it with `"raw": true` or use llama.cpp',
        )
    # The Gemma 4 renderer writes the BOS itself, and Qwen3.5 has none.
    return Chat([Command("RENDERER", renderer.name), Command("PARSER", renderer.parser)], False, notes=notes)


def _with_layout(jinja: Jinja, layout: Layout, vocabulary: Vocabulary, toggles_thinking: bool) -> Chat:
    notes = _listed(list(differences(jinja, layout, (True, False) if toggles_thinking else (None,))))
    if jinja(probe("uu")) is not None:
        notes.append("Ollama joins neighbouring messages of one role with a blank line")
    if layout.tools:
        notes.append(
            "Ollama sorts the arguments of earlier tool calls and a tool's optional parameters by name, "
            "and keeps only the schema keys that it knows"
        )
    elif _declares_tools(jinja):
        notes.append(
            "the chat template's tool format is not one that a Go template can follow: Ollama 0.24 rejects requests "
            "with tools, while releases from 0.30 run the chat template itself"
        )
    # `apply_chat_template` adds no BOS of its own: the prompt has one exactly if the template writes it.
    adds_bos = bool(vocabulary.bos) and vocabulary.adds_bos
    adds_bos = adds_bos and all(text.startswith(vocabulary.bos) for text in outcomes(layout.opening))
    written = replace(layout, opening=without(layout.opening, vocabulary.bos, "")) if adds_bos else layout
    template = go_template.write(written, _thinking_tags(jinja, layout, toggles_thinking), _call_tag(layout))
    return Chat([Command("TEMPLATE", template)], adds_bos, layout.fills("system"), notes=notes)


def _declares_tools(jinja: Jinja) -> bool:
    return jinja(probe("u", tools=True)) not in (None, jinja(probe("u")))


def _listed(found: list[Difference]) -> list[str]:
    notes = [str(difference) for difference in found[:_MOST_DIFFERENCES]]
    if rest := found[_MOST_DIFFERENCES:]:
        notes.append("the prompt also differs with " + ", with ".join(each.situation.name for each in rest))
    return notes


def _thinking_tags(jinja: Jinja, layout: Layout, toggles_thinking: bool) -> tuple[str, str] | None:
    """What the model wraps its thinking in, if it thinks."""
    for conversation in thoughtful_probes():
        if tags := re.search(rf"({_TAG})\s*{marker(1, 'thinking')}\s*({_TAG})", layout(conversation) or ""):
            return tags[1], tags[2]
    history = probe("uru")
    inline = replace(history.messages[1], text="<think>pondering</think>answer")
    shown = jinja(replace(history, messages=(history.messages[0], inline, history.messages[2]))) or ""
    drops_thinking = "answer" in shown and "pondering" not in shown
    prompt = jinja(probe("u", think=True)) or ""
    if "[THINK]" in prompt:  # Mistral's reasoning models are told of their tags in the default system prompt
        return "[THINK]", "[/THINK]"
    thinks = toggles_thinking or drops_thinking or prompt.rstrip().endswith("<think>")
    return ("<think>", "</think>") if thinks else None


def _call_tag(layout: Layout) -> str:
    """What the model writes before a tool call's JSON. Without one, Ollama takes an answer that begins with `{`."""
    if not layout.tools:
        return ""
    facts = frozenset(("after user", "tools", "think", "recent"))
    asking = words(decide(layout.joints.get("end", ""), facts))
    calling = words(decide(layout.joints["call"], facts | {"calling"}))
    written = HOLE.split("".join(calling[shared_start([asking, calling]) :]))[0].partition("{")[0]
    tag = written.rpartition("</think>")[2].strip().partition("\n")[0]
    return tag if tag.isprintable() and '"""' not in tag else ""


def _stops(jinja: Jinja, vocabulary: Vocabulary) -> list[str]:
    """What ends a reply: the first added token and any words before it, or else the way to the next turn."""
    closing = (jinja(probe("ur")) or "").partition(marker(1, "assistant"))[2]
    onward = HOLE.split((jinja(probe("ururu")) or "").partition(marker(1, "assistant"))[2])[0]
    for text in (closing, onward):
        at, token = min(((text.find(m), m) for m in vocabulary.markers if m.strip() and m in text), default=(None, ""))
        plain = text[:at].strip()
        if stops := [plain] * (len(plain) >= _SHORTEST_STOP) + [token] * bool(token):
            return stops
    return [onward.rstrip(" ")] if onward.strip() and "\n" in onward else []
