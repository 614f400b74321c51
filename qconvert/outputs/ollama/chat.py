"""The part of a Modelfile that makes Ollama prompt a model as its chat template does."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

from qconvert.base.errors import refusal
from qconvert.base.warning import warn
from qconvert.inputs.location import Source
from qconvert.inputs.tokenizer.files import read_text
from qconvert.models import registry
from qconvert.models.conversation import Jinja
from qconvert.models.family import Quirk, Renderer
from qconvert.outputs.ollama import go_template, modelfile, parameters, thinking
from qconvert.outputs.ollama.derive import derive, marker, probe
from qconvert.outputs.ollama.differences import Difference, differences
from qconvert.outputs.ollama.modelfile import Command
from qconvert.outputs.ollama.parameters import Parameters
from qconvert.outputs.ollama.prompt_format import HOLE, PromptFormat, decide, outcomes, shared_ends, without
from qconvert.outputs.ollama.thinking import Thinking

_SHORTEST_STOP = 4  # characters; a shorter string is likely to turn up inside an answer
_MOST_DIFFERENCES = 6
_TEMPLATE_BYTES = 1 << 20


@dataclass(frozen=True)
class PromptTokens:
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
class BundleOptions:
    """What the user has asked of the bundle."""

    template: OwnTemplate | None = None
    think: bool | None = None  # None: as the template does by default
    system: list[Command] = field(default_factory=list)  # the SYSTEM line, if any
    parameters: list[Command] = field(default_factory=list)

    @classmethod
    def parse(
        cls, system: str | None, given: Parameters | None, template: Source | None, think: bool | None
    ) -> "BundleOptions":
        own_template = None if template is None else OwnTemplate.read(Path(template))
        asked = cls(own_template, think, [Command("SYSTEM", system)] if system else [], parameters.parse(given))
        modelfile.write(asked.system + asked.parameters)  # text that cannot be carried is refused before any download
        return asked

    @property
    def num_ctx(self) -> int | None:
        return parameters.for_api(self.parameters).get("num_ctx")


@dataclass(frozen=True)
class ChatSetup:
    commands: list[Command]
    adds_bos: bool  # what the GGUF must say for the prompt to hold as many BOS as in training
    takes_system: bool = True
    stops: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    thinking_tags: tuple[str, ...] = ()
    preamble: str = ""
    generation: Mapping[str, Any] = field(default_factory=dict)  # the sampling defaults, as transformers names them

    def embed(self, templates: Mapping[str, str]) -> dict[str, str]:
        """The Jinja templates as the GGUF must hold them, since Ollama from 0.30 may prefer those to a Go template."""
        return {name: self.preamble + text for name, text in templates.items()}


def choose(templates: Mapping[str, str], asked: BundleOptions, tokens: PromptTokens, architecture: str) -> ChatSetup:
    """`templates` are the Jinja templates in force, by name."""
    if asked.template and not asked.template.is_jinja:
        if asked.think is not None:
            message = "a Go template is used as it is, so `--think` and `--no-think` cannot apply"
            raise refusal("ollama-think", message, "Ollama makes the model think if the template has `.Thinking`")
        return _from_go(asked.template.text, tokens, architecture)
    if "default" in templates:
        return _from_jinja(Jinja(templates, tokens.special_tokens), tokens, architecture, asked.think)
    return _for_completion(tokens, architecture, asked)


def _for_completion(tokens: PromptTokens, architecture: str, asked: BundleOptions) -> ChatSetup:
    note = "the model has no chat template, so the bundle continues the text that it is given"
    if registry.has_quirk(architecture, Quirk.OLLAMA_FORCES_RENDERER):
        note = (
            f"the model has no chat template, but Ollama wraps every `{architecture}` prompt in chat turns: "
            f'for plain completion send `"raw": true`, and begin the prompt with `{tokens.bos}`'
        )
        return _rendered(registry.architecture(architecture).renderers[0], bool(asked.think), [note])
    if asked.think:
        raise refusal("ollama-think", "the model has no chat template to think in", "give one with `--template`")
    system = '{{ with .System }}{{ . }}{{ "\\n\\n" }}{{ end }}' if asked.system else ""
    return ChatSetup([Command("TEMPLATE", system + "{{ .Prompt }}")], tokens.adds_bos, notes=[note])


def _from_go(template: str, tokens: PromptTokens, architecture: str) -> ChatSetup:
    """The user's own Go template, as it is."""
    if registry.has_quirk(architecture, Quirk.OLLAMA_FORCES_RENDERER):
        raise refusal("ollama-template", f"Ollama ignores TEMPLATE for `{architecture}`", "leave out `--template`")
    writes_bos = bool(tokens.bos) and re.sub(r"\{\{[^{}]*\}\}|\s", "", template).startswith(tokens.bos)
    endings = re.findall(r"\.(?:Response|Content)[\s-]*\}\}\s*([^{]*)", template)
    stops = [token for token in tokens.markers if token.strip() and any(e.startswith(token) for e in endings)]
    takes_system = bool(re.search(r"\.(System|Messages)\b", template))
    adds_bos = tokens.adds_bos and not writes_bos
    tags = thinking.tags_of_go(template)
    return ChatSetup([Command("TEMPLATE", template)], adds_bos, takes_system, stops, thinking_tags=tags)


def _from_jinja(jinja: Jinja, tokens: PromptTokens, architecture: str, think: bool | None) -> ChatSetup:
    in_parts = replace(jinja, in_parts=True)
    if _shows_question(in_parts) and not _shows_question(jinja):
        jinja = in_parts
    jinja.render(probe("u"))  # a template that fails on this is refused with its own error
    notes = []
    if jinja(probe("su")) is None:
        jinja = replace(jinja, system_in_user=True)
        notes.append("the chat template has no system role: a system prompt goes at the top of the first user message")
    jinja = thinking.with_switch(jinja)
    thoughts = thinking.decide(jinja, think)
    if renderer := _renderer(jinja, architecture, thoughts.is_on):
        chat = _with_renderer(jinja, renderer, thoughts.is_on)
    else:
        chat = _with_go_template(jinja, tokens, thoughts)
    if thoughts.is_guess:
        notes.append("the chat template does not ask the model to think; if it does so anyway, bundle with `--think`")
    elif thoughts.has_switch and think is None and not thoughts.is_on:
        notes.append("the bundle does not think, as is the chat template's default; `--think` makes one that does")
    return replace(chat, stops=_stops(jinja, tokens), notes=chat.notes + notes, thinking_tags=thoughts.tags)


def _renderer_differences(jinja: Jinja, renderer: Renderer, thinks: bool) -> Iterator[Difference]:
    think_modes = (True, False) if thinks else (False,)  # what a request can ask of the bundle
    return differences(jinja, partial(renderer.prompt, jinja), think_modes)


def _renderer(jinja: Jinja, architecture: str, thinks: bool) -> Renderer | None:
    """The built-in renderer that behaves like the template, or the nearest of those that Ollama will force."""
    found = partial(_renderer_differences, jinja, thinks=thinks)
    if registry.has_quirk(architecture, Quirk.OLLAMA_FORCES_RENDERER):
        forced = reversed(registry.architecture(architecture).renderers)
        return min(forced, key=lambda renderer: sum(len(d.ollama) + len(d.template) for d in found(renderer)))
    for known in registry.ARCHITECTURES.values():
        for renderer in reversed(known.renderers):
            if thinks in renderer.parsers and not any(each.situation.is_common for each in found(renderer)):
                return renderer
    return None


def _with_renderer(jinja: Jinja, renderer: Renderer, thinks: bool) -> ChatSetup:
    has_tools = _declares_tools(jinja)  # if not, the renderer's tools are an extra and not a difference
    every = _renderer_differences(jinja, renderer, thinks)
    found = [difference for difference in every if has_tools or not difference.situation.conversation.tools]
    notes = _listed(found) + ([renderer.limit] if has_tools else [])
    if any(difference.situation.is_common for difference in found):
        warn(
            f"Ollama forces its `{renderer.name}` renderer on this model, which does not follow the model's own chat "
            'template: for the trained prompt, send it with `"raw": true` or use llama.cpp'
        )
    return _rendered(renderer, thinks, notes)


def _rendered(renderer: Renderer, thinks: bool, notes: list[str]) -> ChatSetup:
    commands = [Command("RENDERER", renderer.name), Command("PARSER", renderer.parsers[thinks])]
    return ChatSetup(commands, adds_bos=False, notes=notes)  # a renderer writes any BOS itself


def _with_go_template(jinja: Jinja, tokens: PromptTokens, thoughts: Thinking) -> ChatSetup:
    preamble = thinking.switch_off(jinja) if thoughts.has_switch and not thoughts.is_on else ""
    jinja = replace(jinja, templates={name: preamble + text for name, text in jinja.templates.items()})
    toggles_thinking = thoughts.has_switch and thoughts.is_on
    if not (form := derive(jinja, toggles_thinking)):
        hint = "give the prompt format as a Go template or as Jinja with `--template FILE`"
        raise refusal("ollama-template", "the chat template does not put a user's message in the prompt", hint)
    found = list(differences(jinja, form, (True, False) if toggles_thinking else (None,)))
    if common := next((difference for difference in found if difference.situation.is_common), None):
        warn(f"a Go template cannot follow the chat template: {common}")
    notes = _listed(found)
    if jinja(probe("uu")) is not None:
        notes.append("Ollama joins neighbouring messages of one role with a blank line")
    if form.tools:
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
    adds_bos = bool(tokens.bos) and tokens.adds_bos
    adds_bos = adds_bos and all(text.startswith(tokens.bos) for text in outcomes(form.opening))
    written = replace(form, opening=without(form.opening, tokens.bos, "")) if adds_bos else form
    template = go_template.write(written, thoughts.tags if thoughts.is_on else None, _call_tag(form))
    return ChatSetup([Command("TEMPLATE", template)], adds_bos, form.fills("system"), notes=notes, preamble=preamble)


def _shows_question(jinja: Jinja) -> bool:
    return marker(0, "user") in (jinja(probe("u")) or "").upper()


def _declares_tools(jinja: Jinja) -> bool:
    return jinja(probe("u", tools=True)) not in (None, jinja(probe("u")))


def _listed(found: list[Difference]) -> list[str]:
    notes = [str(difference) for difference in found[:_MOST_DIFFERENCES]]
    if rest := found[_MOST_DIFFERENCES:]:
        notes.append("the prompt also differs with " + ", with ".join(each.situation.name for each in rest))
    return notes


def _call_tag(form: PromptFormat) -> str:
    """What the model writes before a tool call's JSON. Without one, Ollama takes an answer that begins with `{`."""
    if not form.tools:
        return ""
    facts = frozenset(("after user", "tools", "think", "recent"))
    asking = decide(form.joints.get("end", ""), facts)
    calling = decide(form.joints["call"], facts | {"calling"})
    start, _ = shared_ends([asking, calling])
    written = HOLE.split(calling.removeprefix(start))[0].partition("{")[0]
    tag = written.rpartition("</think>")[2].strip().partition("\n")[0]
    return tag if tag.isprintable() and '"""' not in tag else ""


def _stops(jinja: Jinja, tokens: PromptTokens) -> list[str]:
    """What ends a reply: the first added token and any words before it, or else the way to the next turn."""
    closing = (jinja(probe("ur")) or "").partition(marker(1, "assistant"))[2]
    onward = HOLE.split((jinja(probe("ururu")) or "").partition(marker(1, "assistant"))[2])[0]
    for text in (closing, onward):
        places = [(text.find(token), token) for token in tokens.markers if token.strip() and token in text]
        at, token = min(places, default=(None, ""))
        plain = text[:at].strip()
        stops = [plain, token] if len(plain) >= _SHORTEST_STOP else [token]
        if any(stops):
            return list(filter(None, stops))
    return [onward.rstrip(" ")] if onward.strip() and "\n" in onward else []
