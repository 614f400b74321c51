"""An input is never replaced, under whatever name it is met."""

import os
from collections.abc import Hashable, Iterable
from pathlib import Path

from qconvert.base.errors import refusal


def real(path: Path) -> Path:
    """`path` with its links followed. Unlike `Path.resolve`, this never raises on a loop."""
    return Path(os.path.realpath(path))


def _identities(path: Path) -> set[Hashable]:
    """Two names for one file share an identity: through links, mounts, or letter case where that is ignored."""
    try:
        status = path.stat()
    except OSError:
        return set()
    return {real(path), (status.st_dev, status.st_ino)} if status.st_ino else {real(path)}


class Protected:
    """The inputs, the files that their links lead to, and every folder that holds one of those."""

    def __init__(self, inputs: Iterable[Path]) -> None:
        self._inputs: dict[Hashable, Path] = {}
        folders: set[Path] = set()
        for given in inputs:
            links = [path for path in given.iterdir() if path.is_symlink() and path.is_file()] if given.is_dir() else []
            for path in (given, *links):
                parents = {*Path(os.path.abspath(path)).parents, *real(path).parents} - folders
                folders |= parents
                for held in (path, *parents):
                    for identity in _identities(held):
                        self._inputs.setdefault(identity, given)

    def input_at(self, path: Path) -> Path | None:
        """An input that `path` is, holds or links to."""
        return next((self._inputs[identity] for identity in _identities(path) if identity in self._inputs), None)

    def refuse_overlap(self, output: Path, paths: Iterable[Path]) -> None:
        for path in paths:
            if source := self.input_at(path):
                message = f"the output `{output}` is, holds or links to the input `{source}`"
                raise refusal("output-is-input", message, "choose another output with `-o`: inputs are never replaced")
