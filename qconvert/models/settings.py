"""One level of a config.json, as named and typed settings with the defaults of its transformers class.

    class TowerSettings(Settings):
        hidden_size = size(768)
        standardize = flag()

A setting is checked when it is first read, so a job is never refused for a value that it does not need.
"""

from collections.abc import Callable, Mapping
from typing import Any, Generic, TypeVar, cast

from qconvert.base.errors import Refusal, refusal

MAX_SIZE = 1 << 24  # of any one dimension, or of the context
MAX_COUNT = 1024  # of layers, heads or experts; llama.cpp's own limits are no higher

Value = TypeVar("Value")
Level = TypeVar("Level", bound="Settings")


class Settings:
    """transformers 4 leaves out of nested levels every value that equals its default."""

    def __init__(
        self, values: Mapping[str, Any], parent: "Settings | None" = None, key: str = "", file: str = "config.json"
    ) -> None:
        self.values = values
        self.parent = parent
        self.file: str = parent.file if parent else file
        self.path: str = (parent.path if parent else "") + (f"{key}." if key else "")  # such as `text_config.`
        self.assumed: dict[str, Any] = parent.assumed if parent else {}  # the defaults that were used, at any level

    def section(self, key: str, kind: type[Level]) -> Level:
        values = self.values.get(key) or {}
        if not isinstance(values, dict):
            raise self.invalid(key, "an object")
        return kind(values, self, key)

    def view(self, kind: type[Level], changes: Mapping[str, Any] | None = None) -> Level:
        """This same level, read as `kind` and with some values changed."""
        return kind({**self.values, **(changes or {})}, self)

    def numbers(self, key: str, length: int, minimum: float = 1e-37) -> list[float]:
        """A list whose length only the caller knows."""
        items = getattr(self, key)
        is_list = isinstance(items, list) and len(items) == length
        if not is_list or not all(_is_number(item) and minimum <= item <= MAX_SIZE for item in items):
            raise self.invalid(key, f"a list of {length} {'positive ' if minimum > 0 else ''}numbers")
        return [float(item) for item in items]

    def invalid(self, key: str, expected: str) -> Refusal:
        message = f"`{self.path}{key}` in `{self.file}` is {'not valid' if key in self.values else 'missing'}"
        hint = f"compare it with the base model's `{self.file}`"
        return refusal("bad-config", message, hint, expected=expected, found=self.shown(key))

    def shown(self, key: str) -> str:
        return f"{self.values[key]!r:.100}" if key in self.values else ""

    def notes(self) -> list[str]:
        listed = ", ".join(f"`{key}` = {value}" for key, value in self.assumed.items())
        return [f"used transformers' defaults for what `{self.file}` leaves out: {listed}"] if listed else []


class Setting(Generic[Value]):
    """Read from the key of its own name, or else from `alias`. `parse` gives None for a value that is not valid."""

    def __init__(self, parse: Callable[[Any], Value | None], expected: str, default: Any, alias: str = "") -> None:
        self._parse = parse
        self._expected = expected
        self._alias = alias
        self.default = default

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, settings: Settings, owner: type) -> Value:
        is_aliased = self._alias in settings.values and self._name not in settings.values
        key = self._alias if is_aliased else self._name
        if key not in settings.values and self.default:
            settings.assumed[settings.path + key] = self.default
        given = settings.values.get(key, self.default)
        value = self._parse(given)
        if value is None and self._expected:
            raise settings.invalid(key, self._expected)
        vars(settings)[self._name] = value  # later reads find it there
        return cast(Value, value)


def size(default: int | None = None, *, alias: str = "", limit: int = MAX_SIZE) -> Setting[int]:
    return Setting(lambda value: _whole(value, limit), f"a whole number from 1 to {limit:,}", default, alias)


def count(default: int | None = None, *, alias: str = "") -> Setting[int]:
    return size(default, alias=alias, limit=MAX_COUNT)


def optional_size(default: int | None = None, *, limit: int = MAX_SIZE) -> Setting[int]:
    """0 where the config has null or 0."""
    return Setting(lambda value: _whole(value, limit) if value else 0, f"a whole number up to {limit:,}", default)


def number(default: float | None = None) -> Setting[float]:
    return Setting(_positive, "a positive number", default)


def optional_number(default: float | None = None) -> Setting[float]:
    """0 where the config has null or 0."""
    return Setting(lambda value: _positive(value) if value else 0.0, "a positive number", default)


def flag(default: bool = False) -> Setting[bool]:
    return Setting(lambda value: bool(value) if value in (True, False, None) else None, "true or false", default)


def unchecked(default: Any = None, *, alias: str = "") -> Setting[Any]:
    """A name, a list or an object, which its reader checks."""
    return Setting(lambda value: value, "", default, alias)


def _whole(value: Any, limit: int) -> int | None:
    return int(value) if _is_number(value) and 1 <= value <= limit and not value % 1 else None


def _positive(value: Any) -> float | None:
    return float(value) if _is_number(value) and 1e-37 < value < 1e38 else None


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool)
