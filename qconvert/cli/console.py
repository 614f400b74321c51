"""The one module that prints: results to stdout, progress and diagnostics to stderr."""

import json
import logging
import math
import os
import re
import shutil
import sys
import time
import traceback
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import fields, is_dataclass, replace
from typing import TYPE_CHECKING, Any, TextIO, TypeAlias, cast

from qconvert.base.errors import Problem
from qconvert.base.warning import ConversionWarning

if TYPE_CHECKING:
    from tqdm import tqdm

Line: TypeAlias = str | Problem

_COLOURS = {"error": 31, "failed": 31, "warning": 33, "hint": 36, "note": 36, "ok": 32, "wrote": 32}
_LEADING_WORD = re.compile(rf"^({'|'.join(_COLOURS)})\b(\[[\w-]+\])?", re.MULTILINE)


def printable(text: str) -> str:
    """`text` with escapes for whatever could move the cursor, or start or reverse a line: names are strangers'."""
    return text if text.isprintable() else "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def show(lines: Iterable[Line]) -> None:
    _write(sys.stdout, "".join(_render(line, sys.stdout) + "\n" for line in lines))


def show_json(report: object) -> None:
    _write(sys.stdout, json.dumps(_plain(report), default=str) + "\n")


def show_problems(problems: Iterable[Problem]) -> None:
    _diagnose("\n\n".join(_render(problem, sys.stderr) for problem in problems) + "\n")


def show_bug(error: BaseException) -> None:
    if os.environ.get("QCONVERT_TRACEBACK"):
        _diagnose("".join(printable(line) + "\n" for line in "".join(traceback.format_exception(error)).splitlines()))
    hint = "this is a bug in qconvert: please report it, with the output of a run with `QCONVERT_TRACEBACK=1`"
    show_problems([Problem("internal", f"{type(error).__name__}: {error}", hint)])


class ProgressBar:
    """A `progress` callback that shows the rate and the time left on stderr.

    In a terminal or a notebook it redraws one line. In a log it adds a line now and then. Quick jobs show nothing.
    """

    def __init__(self, label: str = "writing") -> None:
        self._label = label
        self._redraws = (sys.stderr.isatty() and os.environ.get("TERM") != "dumb") or "ipykernel" in sys.modules
        self._due = math.inf
        self._done = math.inf
        self._bar: tqdm[Any] | None = None

    def __call__(self, done: int, total: int) -> None:
        if done < self._done:  # a new pass
            self.clear()
            self._due = time.monotonic() + (0.3 if self._redraws else 5)
        self._done = done
        if done >= total:
            self.clear()
        elif self._bar is not None:
            self._bar.update(done - self._bar.n)
        elif time.monotonic() >= self._due:
            self._bar = self._new_bar(done, total)

    def clear(self) -> None:
        if self._bar is not None:
            self._bar.close()
        self._bar = None

    def __enter__(self) -> "ProgressBar":
        return self

    def __exit__(self, *exception: object) -> None:
        self.clear()

    def _new_bar(self, done: int, total: int) -> "tqdm[Any]":
        from tqdm import tqdm

        return tqdm(
            desc=self._label,
            initial=done,
            total=total,
            unit="B",
            unit_scale=True,
            leave=False,
            file=cast(TextIO, _BarStream(self._redraws)),
            ncols=shutil.get_terminal_size().columns - 1 if self._redraws else 0,
            mininterval=0.2 if self._redraws else 30,
            miniters=1,
            position=0,  # another would move the cursor with escape codes, which notebooks show as text
        )


class _BarStream:
    """stderr, where a log gets each state of the bar as a line of its own."""

    def __init__(self, redraws: bool) -> None:
        self._redraws = redraws

    def write(self, text: str) -> None:
        if self._redraws:
            _diagnose(text)
        elif text.strip():
            _diagnose(text.strip() + "\n")


class _LogLines(logging.Handler):
    def __init__(self, bar: ProgressBar) -> None:
        super().__init__()
        self._bar = bar

    def emit(self, record: logging.LogRecord) -> None:
        self._bar.clear()
        prefix = "warning: " if record.levelno >= logging.WARNING else ""
        _diagnose(_render(prefix + record.getMessage(), sys.stderr) + "\n")


@contextmanager
def showing_log(bar: ProgressBar, quiet: bool) -> Iterator[None]:
    """Show what the library logs and warns of, above the bar."""
    logger, handler = logging.getLogger("qconvert"), _LogLines(bar)
    level = logger.level
    logger.setLevel(logging.WARNING if quiet else logging.INFO)
    logger.addHandler(handler)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("always", ConversionWarning)  # whatever PYTHONWARNINGS says
            warnings.showwarning = lambda message, *_where, **_how: logger.warning("%s", message)
            yield
    finally:
        logger.removeHandler(handler)
        logger.setLevel(level)


def _render(line: Line, stream: TextIO) -> str:
    if isinstance(line, Problem):
        safe: dict[str, Any] = {field.name: printable(getattr(line, field.name)) for field in fields(line)}
        text = str(replace(line, **safe))
    else:
        text = printable(line)
    if not _has_colour(stream):
        return text
    return _LEADING_WORD.sub(lambda word: f"\x1b[1;{_COLOURS[word[1]]}m{word[0]}\x1b[0m", text)


def _has_colour(stream: TextIO) -> bool:
    # Windows' old console shows escape codes as text. Its newer terminals set one of these variables.
    terminal = os.environ.get("TERM") or os.environ.get("WT_SESSION") or "dumb"
    return not os.environ.get("NO_COLOR") and terminal != "dumb" and stream.isatty()


def _plain(value: Any) -> Any:
    """`dataclasses.asdict` without its deep copies, and with null for the floats that JSON lacks."""
    if isinstance(value, str | int):
        return value
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if is_dataclass(value):
        value = vars(value)
    return {key: _plain(item) for key, item in value.items()} if isinstance(value, dict) else value


def _write(stream: TextIO, text: str) -> None:
    with suppress(BrokenPipeError):  # `| head` has seen enough
        stream.write(text)
        stream.flush()


def _diagnose(text: str) -> None:
    with suppress(OSError):  # a full log or a closed terminal must not end a conversion
        _write(sys.stderr, text)
