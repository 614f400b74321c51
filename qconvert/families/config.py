"""A model's config.json, read with type checks and with the defaults of its transformers class."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from qconvert.errors import Refusal, refusal

MAX_SIZE = 1 << 24  # of any one dimension, or of the context
MAX_COUNT = 1024  # of layers, heads or experts; llama.cpp's own limits are no higher
MAX_HEAD_SIZE = 4096

OTHER_ROUTE = "run `qconvert merge` with the same inputs, then llama.cpp's `convert_hf_to_gguf.py` on the merged folder"


@dataclass(frozen=True)
class Config:
    """One level of a config. transformers 4 leaves out of nested levels every value that equals its default."""

    values: Mapping[str, Any]
    defaults: Mapping[str, Any] = field(default_factory=dict)
    path: str = ""  # such as `text_config.`
    parent: "Config | None" = None
    assumed: dict[str, Any] = field(default_factory=dict)  # the defaults that were used, at any level
    file: str = "config.json"

    def section(self, key: str, defaults: Mapping[str, Any]) -> "Config":
        values = self.values.get(key) or {}
        if not isinstance(values, dict):
            raise self.invalid(key, "an object")
        return Config(values, defaults, f"{self.path}{key}.", self, self.assumed, self.file)

    def get(self, key: str) -> Any:
        if key in self.values:
            return self.values[key]
        if (default := self.defaults.get(key)) is not None:
            self.assumed[self.path + key] = default
        return default

    def size(self, key: str, limit: int = MAX_SIZE) -> int:
        value = self.get(key)
        if not _is_number(value) or not 1 <= value <= limit or value % 1:
            raise self.invalid(key, f"a whole number from 1 to {limit:,}")
        return int(value)

    def count(self, key: str) -> int:
        return self.size(key, MAX_COUNT)

    def optional_size(self, key: str, limit: int = MAX_SIZE) -> int:
        """0 where the config has null or 0."""
        return self.size(key, limit) if self.get(key) else 0

    def number(self, key: str) -> float:
        value = self.get(key)
        if not _is_number(value) or not 1e-37 < value < 1e38:
            raise self.invalid(key, "a positive number")
        return float(value)

    def optional_number(self, key: str) -> float:
        return self.number(key) if self.get(key) else 0.0

    def numbers(self, key: str, length: int, minimum: float = 1e-37) -> list[float]:
        items = self.get(key)
        is_list = isinstance(items, list) and len(items) == length
        if not is_list or not all(_is_number(item) and minimum <= item <= MAX_SIZE for item in items):
            raise self.invalid(key, f"a list of {length} {'positive ' if minimum > 0 else ''}numbers")
        return [float(item) for item in items]

    def flag(self, key: str) -> bool:
        if (value := self.get(key)) not in (True, False, None):
            raise self.invalid(key, "true or false")
        return bool(value)

    def require(self, key: str, *supported: Any) -> None:
        """A setting that a GGUF cannot record. The first supported value is also transformers' default."""
        if self.values.get(key, supported[0]) not in supported:
            raise self.unsupported(key, f"always uses {supported[0]!r}")

    def invalid(self, key: str, expected: str) -> Refusal:
        message = f"`{self.path}{key}` in `{self.file}` is {'not valid' if key in self.values else 'missing'}"
        hint = f"compare it with the base model's `{self.file}`"
        return refusal("bad-config", message, hint, expected=expected, found=self._shown(key))

    def unsupported(self, key: str, limitation: str) -> Refusal:
        """`limitation` completes "for this family, llama.cpp ..."."""
        message = f"`{self.path}{key}` cannot be converted: for this family, llama.cpp {limitation}"
        hint = "`qconvert merge` writes this model for transformers and vLLM"
        return refusal("unsupported-config", message, hint, found=self._shown(key))

    def notes(self) -> list[str]:
        listed = ", ".join(f"`{key}` = {value}" for key, value in self.assumed.items())
        return [f"used transformers' defaults for what `{self.file}` leaves out: {listed}"] if listed else []

    def _shown(self, key: str) -> str:
        return f"{self.values[key]!r:.100}" if key in self.values else ""


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool)
