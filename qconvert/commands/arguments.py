"""What every public function does with its arguments before its own work starts."""

import difflib
import functools
import inspect
import os
from collections.abc import Callable, Iterable, Mapping
from dataclasses import fields, replace
from numbers import Integral, Real
from typing import Any, ParamSpec, TypeVar, cast

from qconvert.base import limits
from qconvert.base.errors import refusal
from qconvert.base.memory import forgetting
from qconvert.base.reports import Conversion
from qconvert.base.warning import collecting_warnings

Arguments = ParamSpec("Arguments")
Report = TypeVar("Report")
Group = TypeVar("Group")

_FLAG_SPELLINGS = {
    "adapter": "adapters",
    "lora": "adapters",
    "weight": "weights",
    "skip_module": "skip_modules",
    "parameter": "parameters",
    "outfile": "output",
}
_TERMINAL_FLAGS = ("quiet", "json")  # a function prints nothing and returns its report, so these have nothing to do
_PATHS = ("model", "base", "output", "imatrix", "template", "path", "first", "second")
_PATH_TYPES = (str, os.PathLike)
# The repeatable flags, and the types of their items. One item stands for a list of one.
_LISTS: dict[str, tuple[type, ...]] = {
    "adapters": _PATH_TYPES,
    "weights": (Real,),
    "skip_modules": (str,),
    "tensor_type": (str,),
}


def command(function: Callable[Arguments, Report]) -> Callable[Arguments, Report]:
    """Accept the flags' own spellings, raise on any other keyword, expand `~`, and put the warnings in the report."""
    signature = inspect.signature(function)

    @functools.wraps(function)
    def call(*positional: Any, **keywords: Any) -> Report:
        bound = signature.bind(*positional, **_respelled(keywords, function.__name__, signature.parameters))
        for name, value in bound.arguments.items():
            if value is not None:
                bound.arguments[name] = _checked(signature.parameters[name], value)
        with forgetting(), collecting_warnings() as warnings:
            report = function(*bound.args, **bound.kwargs)
        return cast(Report, replace(report, warnings=warnings)) if isinstance(report, Conversion) else report

    return call


def gather(group: type[Group], arguments: Mapping[str, Any]) -> Group:
    """The dataclass `group`, filled from a command's arguments of the same names."""
    return group(**{field.name: arguments[field.name] for field in fields(cast(Any, group))})


def given_flags(group: Any) -> list[str]:
    """The flags that stand for those fields of the dataclass `group` that are set."""
    flags = {name: flag for flag, name in reversed(_FLAG_SPELLINGS.items())}
    names = [field.name for field in fields(group) if getattr(group, field.name)]
    return ["--" + flags.get(name, name).replace("_", "-") for name in names]


def _respelled(keywords: Mapping[str, Any], function: str, known: Mapping[str, inspect.Parameter]) -> dict[str, Any]:
    respelled: dict[str, Any] = {}
    for keyword, value in keywords.items():
        name = _FLAG_SPELLINGS.get(keyword, keyword)
        negated = known.get(keyword.removeprefix("no_")) if keyword.startswith("no_") else None
        if negated and _is_switch(negated) and negated.default is not False:
            name = negated.name
            value = False if _checked(negated, value) else negated.default
        if name in _TERMINAL_FLAGS:
            continue
        if name not in known:
            nearest = difflib.get_close_matches(keyword, known, n=1)
            advice = f"did you mean `{nearest[0]}`?" if nearest else f"it takes {', '.join(known)}"
            raise TypeError(f"{function}() has no parameter `{keyword}`; {advice}")
        if name in respelled:
            raise TypeError(f"{function}() got `{name}` twice, in two spellings")
        respelled[name] = value
    return respelled


def _is_switch(parameter: inspect.Parameter) -> bool:
    return parameter.annotation in (bool, bool | None)


def _checked(parameter: inspect.Parameter, value: Any) -> Any:
    name = parameter.name
    if _is_switch(parameter) and value not in (True, False):  # the text "false" would count as true
        raise TypeError(f"`{name}` takes True or False, not {value!r}")
    if name == "threads" and not (isinstance(value, Integral) and 1 <= int(value) <= limits.THREADS):
        hint = f"give 1 to {limits.THREADS}, or leave it out to use every core"
        raise refusal("bad-option", f"`threads={value!r}` is not a number of threads", hint)
    if name == "progress" and not callable(value):
        raise TypeError("`progress` takes a function of the bytes done and the total, such as `qconvert.ProgressBar()`")
    if parameter.annotation == str | None and name != "dtype":  # which may be one of torch's
        return _of_type(name, value, (str,))
    if name == "parameters" and not isinstance(value, Mapping):
        return [_of_type(name, item, (str,)) for item in ([value] if isinstance(value, str) else value)]
    if name in _PATHS:
        return _with_home(_of_type(name, value, _PATH_TYPES))
    if name in _LISTS:
        is_several = isinstance(value, Iterable) and not isinstance(value, str | bytes | Mapping)
        items = [_of_type(name, item, _LISTS[name]) for item in (value if is_several else [value])]
        return [_with_home(item) for item in items] if name == "adapters" else items
    return value


def _of_type(name: str, value: Any, types: tuple[type, ...]) -> Any:
    if not isinstance(value, types):
        raise TypeError(f"`{name}` cannot be of type {type(value).__name__}")
    return value


def _with_home(path: str | os.PathLike[str]) -> str | os.PathLike[str]:
    """Only a shell expands `~`, and not in `--output=~/x`. Any other name is left as it is: it may be a hub id."""
    return os.path.expanduser(path) if os.fspath(path).startswith("~") else path
