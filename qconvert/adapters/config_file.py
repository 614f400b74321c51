"""`adapter_config.json` as typed settings. Null means the default, and a value of another type is refused by name."""

import json
from collections.abc import Callable
from typing import Any, TypeVar

from qconvert.base.errors import Refusal, refusal
from qconvert.models.settings import Setting, Settings

Value = TypeVar("Value")


class ConfigFile(Settings):
    """Any level of the file."""

    def invalid(self, key: str, expected: str) -> Refusal:
        value = self.values.get(key)
        message = f"`{key}` in `adapter_config.json` is {'missing' if value is None else 'not valid'}"
        hint = "set it to the value used in training"
        found = "" if value is None else json.dumps(value)[:80]
        return refusal("adapter-config", message, hint, expected=expected, found=found)


def checked(is_valid: Callable[[Any], bool], expected: str, default: Value | None) -> Setting[Value]:
    """With no default, the setting is required."""

    def parse(value: Any) -> Any:
        if value is None:
            return default
        return value if is_valid(value) else None

    return Setting(parse, expected, None)


def text() -> Setting[str]:
    return Setting(lambda value: (value or "").strip() if isinstance(value, str | None) else None, "a string", None)


def texts() -> Setting[list[str]]:
    return checked(list_of(lambda value: isinstance(value, str)), "a list of strings", [])


def real(default: float | None = None) -> Setting[float]:
    return checked(_is_real, "a number", default)


def reals() -> Setting[dict[str, float]]:
    return checked(object_of(_is_real), "an object of numbers", {})


def is_index(value: object) -> bool:
    return type(value) is int and 0 <= value < 1 << 31


def list_of(test: Callable[[Any], bool]) -> Callable[[Any], bool]:
    return lambda value: isinstance(value, list) and all(map(test, value))


def object_of(test: Callable[[Any], bool]) -> Callable[[Any], bool]:
    return lambda value: isinstance(value, dict) and all(map(test, value.values()))


def _is_real(value: Any) -> bool:
    return type(value) in (int, float) and abs(value) < 1e30
