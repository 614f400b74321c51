"""The checks that answer `verify`, `inspect` and `diff`, and that guard every output."""

from pathlib import Path

from qconvert.base.errors import Problem


def check_gguf(path: Path) -> list[Problem]:
    """Never called: `deliver` has its own guard. It goes with the `check=` of `gguf` and `ollama`."""
    raise NotImplementedError


check_bundle = check_gguf
