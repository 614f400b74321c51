import io
import json
import logging
import re
import sys
import time
from dataclasses import asdict

import pytest
import tqdm.std
from hypothesis import given
from hypothesis import strategies as st

from qconvert.base.errors import Problem
from qconvert.base.reports import Conversion, PlannedTensor, Variant
from qconvert.base.units import show_bytes, show_count, show_seconds
from qconvert.cli import console

HOSTILE = "a\x1b]0;title\x07\x9b2J\r\nok: no fault found\u202e\x08\udcff"


class Terminal(io.StringIO):
    def isatty(self):
        return True


def attach(monkeypatch, stream):
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("COLUMNS", "100")
    monkeypatch.delenv("NO_COLOR", raising=False)
    monkeypatch.setattr(sys, "stderr", stream)
    return stream


def advance(monkeypatch, bar, seconds, total):
    """A job that writes at an even rate, and reports ten times a second."""
    for tick in range(10 * seconds + 1):
        monkeypatch.setattr(time, "monotonic", lambda tick=tick: tick / 10)
        monkeypatch.setattr(tqdm.std, "time", lambda: time.monotonic())
        bar(total * tick // (10 * seconds), total)


@given(st.text(st.characters()))
def test_any_text_becomes_printable(text):
    assert console.printable(text).isprintable()


def test_letters_of_any_language_stay():
    assert console.printable("modèle 模型 🦙 C:\\models") == "modèle 模型 🦙 C:\\models"


def test_names_cannot_drive_the_terminal_or_forge_a_line(capsys):
    console.show([HOSTILE, Problem("x", HOSTILE, HOSTILE, expected=HOSTILE, found=HOSTILE, symptom=HOSTILE)])
    console.show_json({"name": HOSTILE})
    lines = capsys.readouterr().out.split("\n")
    assert all(line.isprintable() and not line.startswith("ok") for line in lines)
    assert json.loads(lines[-2]) == {"name": HOSTILE}


def test_a_diagnostic_goes_to_stderr_with_its_hint_apart(capsys):
    console.show_problems([Problem("adapter-shape", "no fit", "try another", expected="3 x 1", found="6 x 2")])
    assert capsys.readouterr() == (
        "",
        "error[adapter-shape]: no fit\n  expected 3 x 1, found 6 x 2\n\nhint: try another\n",
    )


@pytest.mark.parametrize(
    ("stream", "variables", "coloured"),
    [
        (Terminal, {}, True),
        (Terminal, {"NO_COLOR": "1"}, False),
        (Terminal, {"TERM": "dumb"}, False),
        (io.StringIO, {}, False),
    ],
)
def test_colour_is_for_terminals_that_want_it(monkeypatch, stream, variables, coloured):
    stream = attach(monkeypatch, stream())
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    console.show_problems([Problem("x", "bad")])
    assert stream.getvalue() == ("\x1b[1;31merror[x]\x1b[0m: bad\n" if coloured else "error[x]: bad\n")


def test_json_is_the_report_as_a_dict_and_never_holds_nan(capsys):
    tensors, variants = [PlannedTensor("w", "F32", (1, 2), 8, "f")], [Variant("f32", ["f"], 8, 32.0, None)]
    report = Conversion("o", "b", [], False, tensors, 8, 1.0, variants, float("nan"))
    console.show_json(report)
    assert json.loads(capsys.readouterr().out) == json.loads(json.dumps(asdict(report) | {"update_kept": None}))


@pytest.mark.parametrize("in_notebook", [False, True])
def test_the_bar_redraws_one_line_without_escape_codes_and_wipes_it(monkeypatch, in_notebook):
    stream = attach(monkeypatch, io.StringIO() if in_notebook else Terminal())
    if in_notebook:
        monkeypatch.setitem(sys.modules, "ipykernel", sys)
    advance(monkeypatch, console.ProgressBar(), 20, 2 * 10**9)
    *frames, wiped, end = stream.getvalue().split("\r")
    halfway = next(frame for frame in frames if "[00:10<" in frame)
    assert re.fullmatch(r"writing:  5\d%\|#{24}.* {20}\| 1.\d\dG/2.00G \[00:10<00:09, 100MB/s\] *", halfway)
    assert all(frame.isprintable() and len(frame) < 100 for frame in frames)
    assert wiped.isspace() and len(wiped) >= len(frames[-1]) and not end


def test_a_log_gets_a_few_whole_lines(monkeypatch):
    stream = attach(monkeypatch, io.StringIO())
    advance(monkeypatch, console.ProgressBar(), 4, 10**9)
    assert not stream.getvalue()
    advance(monkeypatch, console.ProgressBar(), 600, 60 * 10**9)
    lines = stream.getvalue().split("\n")
    assert lines[1] == "writing:   6% 3.50G/60.0G [00:30<09:25, 100MB/s]"
    assert 10 < len(lines) < 30 and all(line.isprintable() for line in lines)


@pytest.mark.parametrize(("quiet", "shown"), [(False, "compiling\nwarning: odd\n"), (True, "warning: odd\n")])
def test_the_library_log_is_shown(capsys, quiet, shown):
    with console.showing_log(console.ProgressBar(), quiet):
        logging.getLogger("qconvert").info("compiling")
        logging.getLogger("qconvert.part").warning("odd")
    assert capsys.readouterr() == ("", shown)


def test_units():
    assert [show_bytes(n) for n in (0, 999, 999_600, 18_672_000_000)] == ["0 B", "999 B", "1 MB", "18.7 GB"]
    assert show_count(1_711_376_384) == "1.71B"
    assert [show_seconds(n) for n in (1.26, 42, 59.7, 3725)] == ["1.3 s", "42 s", "1 min 00 s", "1 h 02 min"]
