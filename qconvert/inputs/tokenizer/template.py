"""Chat templates, rendered as transformers renders them, with bounded time and size.

Jinja's sandbox keeps a template away from Python's internals, but not from looping forever or doubling a string
forty times. So every value that a template builds, loops over or prints is weighed against a budget, and an
operation that could multiply sizes is weighed before it runs.
"""

import json
import re
import time
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from datetime import datetime
from functools import cache, lru_cache, wraps
from string import Formatter
from typing import Any

import jinja2
from jinja2 import nodes
from jinja2.exceptions import SecurityError
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.runtime import Context, LoopContext
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.utils import Namespace
from jinja2.visitor import NodeTransformer

from qconvert.base.errors import refusal

SOURCE_CHARACTERS = 200_000  # the longest real templates have 20,000
VALUE_SIZE = 1 << 20  # of any one value, the prompt included, in characters
TOTAL_SIZE = 1 << 25  # of all the values of one rendering
SECONDS = 2.0  # of processor time

_ITEM = 8  # what a value weighs apart from its contents
_STEP = 200  # what weighing one costs, so that a loop over small values runs out as well
# Filters and string methods whose result can be as large as the product of their arguments.
_MULTIPLYING = {
    "batch", "center", "expandtabs", "format", "format_map", "indent", "join", "ljust", "replace", "rjust", "round",
    "slice", "to_bytes", "tojson", "translate", "wordwrap", "zfill", "strip", "lstrip", "rstrip", "trim",
}  # fmt: skip
_UNBOUNDED_FILTERS = ("pprint", "random", "striptags", "urlize")
# A width or precision of four digits or more, or one taken from an argument.
_WIDE_PERCENT_FIELD = re.compile(r"[%)][-+ #0-9.]*?(\*|\d{4})")


def render(template: str, messages: Sequence[Mapping[str, Any]], **variables: Any) -> str:
    """The prompt for `messages`. Pass the tokenizer's `special_tokens` among the variables.

    Refuses with `template-failed` if the template has a fault or rejects the conversation, and with
    `template-unsafe` if it passes a limit or reaches out of the sandbox.
    """
    defaults = {"tools": None, "documents": None, "add_generation_prompt": False}
    reset = _budget.set(_Budget(time.thread_time() + SECONDS))
    try:
        prompt = _compile(template).render(defaults | variables, messages=messages)
        _spend(prompt)
        return prompt
    except (SecurityError, RecursionError) as error:
        hint = "do not trust this model; replace its `chat_template.jinja` with the one that you trained with"
        raise refusal("template-unsafe", f"the chat template was stopped: {error}", hint) from error
    except (
        jinja2.TemplateError, ArithmeticError, AssertionError, AttributeError, LookupError, SyntaxError, TypeError,
        ValueError,
    ) as error:  # fmt: skip
        hint = "check that `tokenizer.apply_chat_template` works with it"
        raise refusal("template-failed", f"the chat template fails: {str(error)[:300]}", hint) from error
    finally:
        _budget.reset(reset)


@dataclass
class _Budget:
    deadline: float
    left: int = TOTAL_SIZE


_budget: ContextVar[_Budget] = ContextVar("budget")


def _size(value: object) -> int:
    """Roughly the length of the value when printed, so a list that holds another twice counts it twice."""
    size = 0
    pending = [value]
    while pending and size <= VALUE_SIZE:
        item = pending.pop()
        size += _ITEM
        if isinstance(item, str | bytes):
            size += len(item)
        elif isinstance(item, int):
            size += item.bit_length() ** 2 // 256  # arithmetic on long numbers takes quadratic time
        elif isinstance(item, range):
            size += len(item) * _ITEM
        elif isinstance(item, dict):
            pending += item.items()
        elif isinstance(item, Collection) and not isinstance(item, Context):  # some filters are passed the context
            pending += item
    return size


def _spend(value: Any) -> Any:
    budget = _budget.get()
    size = _size(value)
    budget.left -= size + _STEP
    if size > VALUE_SIZE:
        raise SecurityError(f"it builds a value of more than {VALUE_SIZE:,} characters")
    if budget.left < 0 or time.thread_time() > budget.deadline:
        raise SecurityError("it does not finish")
    return value


def _require_small_product(*operands: object) -> None:
    """A number may be a width or a count, so it weighs as much as its value."""
    weights = [abs(operand) if isinstance(operand, int) else _size(operand) for operand in operands]
    second, first = sorted([1, 1, *weights])[-2:]
    if first * second > TOTAL_SIZE:
        raise SecurityError("it multiplies large values")


def _require_narrow_fields(pattern: object, in_braces: bool = False) -> None:
    if in_braces:
        wide = any(re.search(r"\{|\d{4}", spec or "") for _, _, spec, _ in Formatter().parse(str(pattern)))
    else:
        wide = bool(_WIDE_PERCENT_FIELD.search(str(pattern)))
    if wide:
        raise SecurityError("it formats a field of unbounded width")


def _weighed_call(name: str, subject: object, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    # Filters such as `map` give generators, whose contents cannot be weighed until they are listed.
    args = [_spend(_listed(argument)) for argument in args]
    kwargs = {key: _spend(_listed(argument)) for key, argument in kwargs.items()}
    if name in _MULTIPLYING:
        _require_small_product(subject, *args, *kwargs.values())
    return _spend(function(*args, **kwargs))


def _listed(value: object) -> object:
    if isinstance(value, Iterator) and not isinstance(value, LoopContext):
        return [_spend(item) for item in value]
    return value


def _weighed_filter(name: str, function: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(function)
    def weighed(*args: Any, **kwargs: Any) -> Any:
        if name == "format":
            _require_narrow_fields(args[0])
        return _weighed_call(name, "", function, args, kwargs)

    return weighed


class _Sandbox(ImmutableSandboxedEnvironment):
    intercepted_binops = frozenset({"+", "*", "**", "%"})

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        if operator == "**":
            _require_small_product(right, _size(left) << 10)
        elif operator != "+" and not (isinstance(left, int | float) and isinstance(right, int | float)):
            _require_small_product(left, right)
            if operator == "%":
                _require_narrow_fields(left)
        return _spend(super().call_binop(context, operator, left, right))

    def call(self, context: Context, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        # Jinja passes a loop's variables along under these names.
        scopes = {key: kwargs.pop(key) for key in ("_loop_vars", "_block_vars") if key in kwargs}
        method = getattr(function, "__wrapped__", function)  # the sandbox wraps `str.format`
        name = getattr(method, "__name__", "")
        subject = getattr(method, "__self__", None)
        if name in ("format", "format_map"):
            _require_narrow_fields(subject, in_braces=True)
        call = super().call
        return _weighed_call(name, subject, lambda *a, **k: call(context, function, *a, **k, **scopes), args, kwargs)


class _Weighing(NodeTransformer):
    """Sends through `_spend` what no hook of the sandbox sees: literals, slices, comparisons, loops and output."""

    def generic_visit(self, node: nodes.Node, *args: Any, **kwargs: Any) -> nodes.Node:
        node = super().generic_visit(node)
        if isinstance(node, nodes.Output | nodes.Concat):
            node.nodes = [_weighed(child) for child in node.nodes]
        elif isinstance(node, nodes.For):
            node.iter = _weighed(node.iter)
            node.body.insert(0, nodes.ExprStmt(_weighed(nodes.Const(None)), lineno=node.lineno))
        builds = isinstance(node, nodes.Concat | nodes.Compare | nodes.Test | nodes.List | nodes.Dict | nodes.Sub)
        is_tuple = isinstance(node, nodes.Tuple) and node.ctx == "load"
        is_slice = isinstance(node, nodes.Getitem) and isinstance(node.arg, nodes.Slice)
        return _weighed(node) if builds or is_tuple or is_slice else node


def _weighed(expression: nodes.Node) -> nodes.Expr:
    return nodes.Filter(expression, "_weigh", [], [], None, None, lineno=expression.lineno or 1)


class _Generation(Extension):
    """`{% generation %}`, with which templates mark the assistant's text for training."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True), lineno=line)


class _Namespace(Namespace):
    def __repr__(self) -> str:
        return "<Namespace>"  # its contents are not weighed with it, so they are not printed with it


def _reject(message: object) -> None:
    raise jinja2.TemplateError(str(message))


def _today(pattern: str) -> str:
    _require_narrow_fields(re.sub(r"%[_^]", "%", pattern))
    return datetime.now().strftime(pattern)


def _to_json(
    value: object, ensure_ascii: bool = False, indent: Any = None, separators: Any = None, sort_keys: bool = False
) -> str:
    """Without the HTML escapes of Jinja's own filter. Indents grow with depth, so the text is weighed as it comes."""
    encoder = json.JSONEncoder(ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys)
    return "".join(map(_spend, encoder.iterencode(value)))


@cache
def _sandbox() -> _Sandbox:
    sandbox = _Sandbox(trim_blocks=True, lstrip_blocks=True, optimized=False, extensions=[_Generation, loopcontrols])
    sandbox.filters["tojson"] = _to_json
    for name in _UNBOUNDED_FILTERS:
        del sandbox.filters[name]
    sandbox.filters = {name: _weighed_filter(name, function) for name, function in sandbox.filters.items()}
    # A filter that takes the context is never run at compile time.
    sandbox.filters["_weigh"] = jinja2.pass_context(lambda _, value: _spend(value))
    del sandbox.globals["lipsum"]
    sandbox.globals |= {"raise_exception": _reject, "strftime_now": _today, "namespace": _Namespace}
    sandbox.globals["dict"] = lambda *args, **kwargs: dict(*args, **kwargs)
    return sandbox


@lru_cache(maxsize=8)
def _compile(template: str) -> jinja2.Template:
    if len(template) > SOURCE_CHARACTERS:
        raise SecurityError(f"it is longer than {SOURCE_CHARACTERS:,} characters")
    sandbox = _sandbox()
    return sandbox.from_string(_Weighing().visit(sandbox.parse(template)).set_environment(sandbox))
