"""Write a prompt format as a Go template for Ollama (template/template.go).

All of the model's text stands in Go string literals, one action to a line. So it cannot end the Modelfile's quotes or
open an action, and an editor that changes line endings changes no prompt.
"""

import calendar
import re
from collections.abc import Iterable, Iterator

from qconvert.outputs.ollama.modelfile import survives
from qconvert.outputs.ollama.prompt_format import (
    HOLE,
    Filter,
    Fork,
    JsonStyle,
    PromptFormat,
    Rule,
    ToolFormat,
    hole,
    outcomes,
    shared_ends,
    without,
)

_CONDITIONS = {
    "system": "$system",
    "tools": "$.Tools",
    "think": "$.Think",
    "recent": "(ge $i $asked)",
    "final": "(eq $i $last)",
    "calling": "$m.ToolCalls",
}
_VALUES = {
    "system": {"text": "$m.Content"},
    "user": {"text": "$m.Content"},
    "thinking": {"text": "$m.Thinking"},
    "assistant": {"text": "$m.Content"},
    "call": {"name": ".Function.Name", "id": ".ID"},
    "tool": {"text": "$m.Content", "name": "$m.ToolName", "id": "$m.ToolCallID"},
}
_ESCAPES = {"\\": "\\\\", '"': '\\"', "\n": "\\n", "\t": "\\t", "\r": "\\r"}

# Go templates have no arithmetic: `len (slice $s 1)` is the length of `$s` less one.
_TRIM_LEFT = """
range len $s
if not (eq (index $s 0) {codes})
break
end
$s = slice $s 1
end"""
_TRIM_RIGHT = """
range len $s
$n := len (slice $s 1)
if not (eq (index $s $n) {codes})
break
end
$s = slice $s 0 $n
end"""
# Go writes JSON without spaces, and escapes five characters that Python does not. This walks over it.
_WALK_JSON = r"""
range len $s
if not $s
break
end
$c := slice $s 0 1
if eq $c "\\"
$c = slice $s 0 (or (and (eq (slice $s 1 2) "u") 6) 2)
else if and (not $quoted) (eq $c "{" "[") (eq (slice $s 1 2) "}" "]")
$c = slice $s 0 2
else if eq $c "\""
$quoted = not $quoted
end
$s = slice $s (len $c)
if $quoted
or (and (eq $c `\u003c`) "<") (and (eq $c `\u003e`) ">") (and (eq $c `\u0026`) "&") (and (eq $c `\u2028`) "\u2028") (and (eq $c `\u2029`) "\u2029") $c"""  # noqa: E501
_SPACED = """
else if eq $c "," ":"
print $c " "
"""
_INDENTED = """
else if eq $c "{{" "["
$break = print $break {indent}
print $c $break
else if eq $c "}}" "]"
$break = slice $break 0 (len (slice $break {width}))
print $break $c
else if eq $c ","
print $c $break
else if eq $c ":"
": "
"""
# Ollama hands over the parameters as a map. The required ones usually lead, in the order of their list.
_DECLARATION = """
$p := .Function.Parameters
$s := ""
range $name := $p.Required
range $key, $value := $p.Properties
if eq $key $name
$s = print $s (and $s ",") (json $key) ":" (json $value)
end
end
end
range $key, $value := $p.Properties
$optional := true
range $p.Required
$optional = and $optional (ne . $key)
end
if $optional
$s = print $s (and $s ",") (json $key) ":" (json $value)
end
end
$s = printf `"type":%s,"properties":{%s}` (json $p.Type) $s
if ne (json $p.Required) "null"
$s = printf `%s,"required":%s` $s (json $p.Required)
end
with $p.Defs
$s = printf `"$defs":%s,%s` (json .) $s
end
$s = printf `{"name":%s,"description":%s,"parameters":{%s}}` (json .Function.Name) (json .Function.Description) $s"""


def literal(text: str) -> str:
    return '"' + "".join(_ESCAPES.get(c) or (c if survives(c) else f"\\U{ord(c):08x}") for c in text) + '"'


def write(form: PromptFormat, thinking_tags: tuple[str, str] | None, call_tag: str) -> str:
    """Ollama finds its parsers' tags in the template's syntax tree, so they stand in a branch that never runs."""
    tags = ""
    if thinking_tags:
        tags += "{{ range .Messages }}" + "{{ .Thinking }}".join(thinking_tags) + "{{ end }}"
    if call_tag:
        tags += "{{ if .ToolCalls }}" + call_tag + "{{ end }}"
    writer = _Writer(form)
    actions = [*writer.body()]
    actions += [line for name, lines in writer.routines.items() for line in (f'define "{name}"', *lines, "end")]
    never_run = "{{- if false }}" + tags + "{{ end }}\n" if tags else ""
    return never_run + "\n".join(_indented(actions))


def _indented(actions: Iterable[str]) -> Iterator[str]:
    depth = 0
    for action in actions:
        word = action.split()[0]
        depth -= word in ("end", "else")
        yield "  " * depth + "{{- " + action + " }}"
        depth += word in ("if", "else", "range", "with", "define")


def _lines(text: str) -> list[str]:
    return text.strip().split("\n")


def _test(fact: str) -> str:
    return _CONDITIONS.get(fact) or f'(eq $after "{fact.removeprefix("after ")}")'


def _condition(rule: Rule) -> str:
    """A rule whose outcomes are yes or no, as one expression."""
    if isinstance(rule, str):
        return "true" if rule else "false"
    sides = ((_test(rule.fact), _condition(rule.then)), (f"(not {_test(rule.fact)})", _condition(rule.otherwise)))
    terms = [test if rest == "true" else f"(and {test} {rest})" for test, rest in sides if rest != "false"]
    return terms[0] if len(terms) == 1 else f"(or {' '.join(terms)})"


def _walk_json(style: JsonStyle, quoted: str = "false") -> list[str]:
    start = [f"$quoted := {quoted}"]
    spacing = [] if style.compact else _lines(_SPACED)
    if style.indent:
        start.append("$break := " + literal("\n" + " " * style.margin))
        spacing = _lines(_INDENTED.format(indent=literal(" " * style.indent), width=style.indent))
    return [*start, *_lines(_WALK_JSON), *spacing, "else", "$c", "end", "end"]


def _date(pattern: str) -> Iterator[str]:
    """Ollama gives today as 2006-01-02."""
    for part in re.findall(r"%.|[^%]+", pattern):
        if span := {"%Y": "0 4", "%y": "2 4", "%m": "5 7", "%d": "8 10"}.get(part):
            yield f"slice currentDate {span}"
        elif names := {"%b": calendar.month_abbr, "%B": calendar.month_name}.get(part):
            yield "$month := slice currentDate 5 7"
            yield "or " + " ".join(f'(and (eq $month "{n:02}") {literal(names[n])})' for n in range(1, 13))
        else:
            yield literal(part)


class _Writer:
    def __init__(self, form: PromptFormat) -> None:
        self.form = form
        self.routines: dict[str, list[str]] = {}

    def body(self) -> Iterator[str]:
        form = self.form
        # Where the template has no place for later system messages, `.System` gathers them into the first.
        in_place = "system" in form.shown
        loop = [*self._messages()]
        yield '$system := ""' if in_place else "$system := .System"
        notes = ['if and (eq $i 0) (eq $m.Role "system")', "$system = $m.Content", "end"] if in_place else []
        for name, update in (("$asked", ['if eq $m.Role "user"', "$asked = $i", "end"]), ("$last", ["$last = $i"])):
            if any(f"$i {name})" in action for action in loop):
                yield f"{name} := len .Messages"
                notes += update
        if notes:
            yield from ("range $i, $m := .Messages", *notes, "end")
        yield from self._rule(form.opening)
        yield from ('$after := "start"', "range $i, $m := .Messages", *loop, "end")
        yield from ('if ne $after "assistant"', *self._rule(form.joints.get("end", "")), "end")

    def _messages(self) -> Iterator[str]:
        if self.form.user_first:
            # Ollama drops the oldest messages of a long chat, and so may begin with an answer.
            yield 'if and (eq $after "start") (eq $m.Role "assistant" "tool")'
            yield from (*self._rule(_given(self.form.joints["user"], "after start")), '$after = "user"', "end")
        yield from self._piece("system", '(eq $m.Role "system")', "$i")
        yield from self._piece("user", '(eq $m.Role "user")')
        yield from self._piece("thinking", "$m.Thinking")
        yield from self._piece("assistant", '(eq $m.Role "assistant")', "(or $m.Content (not $m.ToolCalls))")
        if calls := [*self._piece("call")]:
            yield from ("range $m.ToolCalls", *calls, "end")
        yield from self._piece("tool", '(eq .Role "tool")')  # the spelling by which Ollama 0.30 knows a tool round trip

    def _piece(self, kind: str, *tests: str) -> Iterator[str]:
        if kind not in self.form.joints:
            return
        shown = _condition(self.form.shown[kind])
        actions = [*self._rule(self.form.joints[kind]), *self._text(self.form.frames[kind], kind)]
        actions.append(f'$after = "{kind}"')
        if shown != "true":
            tests += (shown,)
        condition = "and " + " ".join(tests) if len(tests) > 1 else "".join(tests)
        yield from (f"if {condition}", *actions, "end") if condition else actions

    def _rule(self, rule: Rule) -> Iterator[str]:
        """What all outcomes begin or end with is written once, outside the branches."""
        if isinstance(rule, str):
            yield from self._text(rule)
            return
        start, end = shared_ends(outcomes(rule))
        then = [*self._rule(without(rule.then, start, end))]
        otherwise = [*self._rule(without(rule.otherwise, start, end))]
        yield from self._text(start)
        if then and otherwise:
            yield from (f"if {_test(rule.fact)}", *then, "else", *otherwise, "end")
        elif then:
            yield from (f"if {_test(rule.fact)}", *then, "end")
        else:
            yield from (f"if not {_test(rule.fact)}", *otherwise, "end")
        yield from self._text(end)

    def _text(self, text: str, kind: str = "") -> Iterator[str]:
        for index, part in enumerate(HOLE.split(text)):
            if index % 2:
                yield from self._hole(part.lower(), kind)
            elif part:
                yield literal(part)

    def _hole(self, name: str, kind: str) -> Iterator[str]:
        form = self.form
        fields = _VALUES.get(kind, {})
        if name == "system":
            yield self._filtered("$system", form.filters["system"])
        elif name == "text" and name in fields:
            yield self._filtered(fields[name], form.filters[kind])
        elif name == "tools" and form.tools:
            yield from self._declarations(form.tools)
        elif name == "arguments" and kind == "call" and form.tools:
            yield self._call("json", ["$s := .", *_walk_json(form.tools.arguments)], "print .Function.Arguments")
        elif name.startswith("date") and int(name[-1]) < len(form.date_formats):
            yield from _date(form.date_formats[int(name[-1])])
        else:  # a field, or the template's own text that only looks like a hole
            yield fields.get(name) or literal(hole(name))

    def _declarations(self, tools: ToolFormat) -> Iterator[str]:
        wrap = [] if tools.bare else ['$s = printf `{"type":%s,"function":%s}` (json .Type) $s']
        restyle = self._call("json", ["$s := .", *_walk_json(tools.style)], "$s")
        yield from ("range $n, $tool := $.Tools", "if $n", literal(tools.separator), "end")
        yield from (self._call("tool", [*_lines(_DECLARATION), *wrap, restyle], "$tool"), "end")

    def _filtered(self, value: str, text_filter: Filter) -> str:
        if text_filter == Filter():
            return value
        lines = ["$s := ."]
        for characters, trim in ((text_filter.left, _TRIM_LEFT), (text_filter.right, _TRIM_RIGHT)):
            if characters:
                lines += _lines(trim.format(codes=" ".join(str(ord(c)) for c in characters)))
        if not text_filter.escaped:
            return self._call("trim", [*lines, "$s"], value)
        unquoted = ["$s = slice (json $s) 1", "$s = slice $s 0 (len (slice $s 1))"]
        return self._call("escape", [*lines, *unquoted, *_walk_json(JsonStyle(compact=True), "true")], value)

    def _call(self, name: str, lines: list[str], argument: str) -> str:
        while self.routines.setdefault(name, lines) != lines:
            name += "_"
        return f'template "{name}" {argument}'


def _given(rule: Rule, fact: str) -> Rule:
    """The rule for a piece that comes after a known one."""
    if isinstance(rule, str):
        return rule
    if rule.fact.startswith("after "):
        return _given(rule.then if rule.fact == fact else rule.otherwise, fact)
    then, otherwise = _given(rule.then, fact), _given(rule.otherwise, fact)
    return then if then == otherwise else Fork(rule.fact, then, otherwise)
