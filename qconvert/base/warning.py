"""What the user must see although the job goes on. A note is for the summary; a warning also shows under `--quiet`."""

import inspect
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

_given: ContextVar[list[str]] = ContextVar("warnings")


class ConversionWarning(UserWarning):
    """The output is a true copy of the inputs, but may not be the model that was meant."""


def warn(message: str) -> None:
    """Issue a `ConversionWarning` at once, so that an `error` filter stops the job. A command gives each only once."""
    given = _given.get([])
    if message not in given:
        given.append(message)
        warnings.warn(message, ConversionWarning, stacklevel=_callers_level())


@contextmanager
def collecting_warnings() -> Iterator[list[str]]:
    """The messages given inside the block."""
    given: list[str] = []
    token = _given.set(given)
    try:
        yield given
    finally:
        _given.reset(token)


def _callers_level() -> int:
    """The `stacklevel`, counted from `warn`, of the first frame outside this package."""
    level = 0
    frame = inspect.currentframe()
    while frame and frame.f_globals.get("__name__", "").startswith(("qconvert.", "contextlib")):
        level += 1
        frame = frame.f_back
    return level
