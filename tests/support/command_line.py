"""Running the command line on a copy of the tiny golden model."""

import atexit
import os
import shutil
import subprocess
import sys
import tempfile
from dataclasses import dataclass

import pytest
from click.testing import CliRunner

from qconvert.cli import commands, main
from tests.support.references import GOLDEN

INPUTS = ["--base", "base", "--adapter", "adapter"]
OUTPUTS = {"merge": "out", "gguf": "out.gguf", "ollama": "out"}

# Elsewhere, system libraries do not survive a fork.
forks = pytest.mark.skipif(sys.platform != "linux", reason="forks")


@dataclass
class Run:
    status: int
    out: str
    err: str


def copy_inputs(folder):
    for name in ("base", "adapter"):
        shutil.copytree(GOLDEN / "tiny" / name, folder / name)
    return folder


def invoke(*arguments):
    """In this process. An exception that would be reported as a bug is raised."""
    result = CliRunner().invoke(commands.qconvert, list(map(str, arguments)), catch_exceptions=False)
    return Run(result.exit_code, result.stdout, result.stderr)


def spawn(*arguments, python=sys.executable, **variables):
    """In a new interpreter."""
    command = [python, "-m", "qconvert", *arguments]
    done = subprocess.run(command, env=os.environ | variables, capture_output=True, encoding="utf-8", timeout=600)
    return Run(done.returncode, done.stdout, done.stderr)


def fork(*arguments, before):
    """The whole program, signals and exit included, in a copy of this process that has first called `before`."""
    with tempfile.TemporaryFile("w+") as out, tempfile.TemporaryFile("w+") as err:
        if not (child := os.fork()):
            try:
                sys.argv, sys.stdout, sys.stderr = ["qconvert", *map(str, arguments)], out, err
                atexit._clear()  # those are pytest's
                before()
                main()
            finally:
                if error := sys.exc_info()[1]:
                    sys.excepthook(type(error), error, error.__traceback__)
                os._exit(70)
        status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        out.seek(0)
        err.seek(0)
        return Run(status, out.read(), err.read())
