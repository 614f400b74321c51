"""PEFT's `rank_pattern` and `alpha_pattern`: the first key, in file order, that matches the end of a module's name."""

import math
import re
import time
from collections import defaultdict
from typing import Any

from qconvert.base.errors import Refusal, refusal

SECONDS = 5.0  # of matching for one table; real tables take milliseconds
LENGTH = 2000  # of one regular expression
EXPANDED_LENGTH = 20_000  # of all of them, with counted repeats written out as the `regex` package does

_NAME = re.compile(r"(\^?)([\w.]+)\$?")
_COUNT = re.compile(r"\{\s*(\d+)")


class Patterns:
    """Most keys are plain names, and some tools write one for each module, so those are looked up, not tried."""

    def __init__(self, field: str, values: dict[str, float]) -> None:
        self._field = field
        self._values = list(values.values())
        # Plain names by outline: the length, whether anchored at the start, and the places of the dots (wildcards).
        self._names: dict[tuple[int, bool, tuple[int, ...]], dict[str, int]] = defaultdict(dict)
        self._expressions: list[tuple[int, str, Any]] = []
        self._seconds = SECONDS
        self._length = EXPANDED_LENGTH
        for position, key in enumerate(values):
            if plain := _NAME.fullmatch(key):
                dots = tuple(index for index, letter in enumerate(plain[2]) if letter == ".")
                self._names[len(plain[2]), bool(plain[1]), dots].setdefault(plain[2], position)
            else:
                self._expressions.append((position, key, self._compile(key)))

    def get(self, name: str, default: float) -> float:
        started = time.process_time()
        first = len(self._values)
        for (length, anchored, dots), positions in self._names.items():
            if len(name) == length or (not anchored and name[:-length].endswith(".")):
                letters = list(name[-length:])
                for index in dots:
                    letters[index] = "."
                first = min(first, positions.get("".join(letters), first))
        for position, key, expression in self._expressions:
            try:
                left = max(self._seconds - (time.process_time() - started), 0)
                if position < first and expression.match(name, timeout=left):
                    first = position
            except TimeoutError as error:
                raise self._refusal(key, "takes too long to match") from error
        self._seconds -= time.process_time() - started
        if self._seconds < 0:
            raise self._refusal(name, "takes too long to match")
        return self._values[first] if first < len(self._values) else default

    def _compile(self, key: str) -> Any:
        import regex  # unlike `re`, it can give up

        repeats = math.prod(int(count[:9]) or 1 for count in _COUNT.findall(key[:LENGTH]))
        self._length -= len(key) * (repeats - 1)
        if len(key) > LENGTH or self._length < 0:
            raise self._refusal(key, "is too large")
        source = rf"(.*\.)?({key})$"
        try:
            re.compile(source)  # PEFT's dialect decides what is valid
            return regex.compile(source, regex.VERSION0)
        except (re.error, regex.error, OverflowError, RecursionError) as error:
            raise self._refusal(key, f"is not a regular expression ({error})") from error

    def _refusal(self, key: str, what: str) -> Refusal:
        message = f"`{self._field}` in `adapter_config.json` {what}, at `{key[:80]}`"
        hint = "replace the pattern with the names of the modules that it stands for"
        return refusal("adapter-config", message, hint)
