"""Calling a public function on the user's behalf, and showing what came of it."""

import os
import time
from contextlib import suppress
from typing import Any

import qconvert
from qconvert.base.errors import Problem, Refusal
from qconvert.cli import console, summaries
from qconvert.cli.process import Stopped, signals


def run(command: str, keywords: dict[str, Any], *, has_progress: bool) -> int:
    """Returns the exit status."""
    started = time.perf_counter()
    as_json, quiet = keywords.pop("as_json", False), keywords.pop("quiet", False)
    if quiet:
        os.environ["HF_HUB_DISABLE_PROGRESS_BARS"] = "1"
    bar = console.ProgressBar("reading" if command in ("verify", "diff") else "writing")

    def progress(done: int, total: int) -> None:
        signals.raise_if_stopped()
        if not quiet:
            bar(done, total)

    if has_progress:
        keywords["progress"] = progress
    try:
        with bar, console.showing_log(bar, quiet):
            report = getattr(qconvert, command)(**keywords)
        if as_json:
            console.show_json(report)
        elif quiet:
            console.show([report.output])
        else:
            console.show(summaries.summary(report, time.perf_counter() - started))
    except Refusal as refusal:
        return _fail(2, as_json, *refusal.problems)
    except OSError as error:
        cause = f"cannot use `{error.filename}`: {error.strerror}" if error.filename else str(error)
        return _fail(2, as_json, Problem("io", cause, "check the path, its permissions and its drive"))
    except MemoryError:
        return _fail(2, as_json, Problem("out-of-memory", "not enough memory", "free some, or lower `--threads`"))
    except Stopped as stop:
        return _fail(
            128 + stop.number, as_json, Problem("interrupted", f"stopped by {stop}, leaving no partial output")
        )
    return 0 if getattr(report, "ok", getattr(report, "same", True)) else 1


def _fail(status: int, as_json: bool, *problems: Problem) -> int:
    console.show_problems(problems)
    if as_json:
        with suppress(OSError):  # stdout may be what failed
            console.show_json({"ok": False, "findings": problems})
    return status
