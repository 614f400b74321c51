"""Typed access to `adapter_config.json`. A value of another type is refused by name, never guessed at."""

import json
from collections.abc import Callable
from typing import Any, TypeVar

from qconvert.base.errors import Refusal, refusal

Value = TypeVar("Value")


def is_number(value: object) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool) and abs(value) < 1e30


def is_index(value: object) -> bool:
    return isinstance(value, int) and not isinstance(value, bool) and 0 <= value < 1 << 31


def is_text(value: object) -> bool:
    return isinstance(value, str)


def is_flag(value: object) -> bool:
    return value in (True, False)


def list_of(test: Callable[[Any], bool]) -> Callable[[Any], bool]:
    return lambda value: isinstance(value, list) and all(map(test, value))


def object_of(test: Callable[[Any], bool] = lambda _: True) -> Callable[[Any], bool]:
    return lambda value: isinstance(value, dict) and all(map(test, value.values()))


def optional(config: dict[str, Any], key: str, test: Callable[[Any], bool], expected: str, default: Value) -> Value:
    """The value under `key`, or `default` where it is absent or null."""
    return default if config.get(key) is None else required(config, key, test, expected)


def required(config: dict[str, Any], key: str, test: Callable[[Any], bool], expected: str) -> Any:
    if not test(config.get(key)):
        raise bad_field(key, config.get(key), expected)
    return config[key]


def flag(config: dict[str, Any], key: str) -> bool:
    return bool(optional(config, key, is_flag, "true or false", False))


def text(config: dict[str, Any], key: str) -> str:
    return optional(config, key, is_text, "a string", "").strip()


def texts(config: dict[str, Any], key: str) -> list[str]:
    return optional(config, key, list_of(is_text), "a list of strings", list[str]())


def table(config: dict[str, Any], key: str) -> dict[str, Any]:
    return optional(config, key, object_of(), "an object", dict[str, Any]())


def bad_field(key: str, value: object, expected: str) -> Refusal:
    message = f"`{key}` in `adapter_config.json` is {'missing' if value is None else 'not valid'}"
    found = "" if value is None else json.dumps(value)[:80]
    return refusal("adapter-config", message, "set it to the value used in training", expected=expected, found=found)
