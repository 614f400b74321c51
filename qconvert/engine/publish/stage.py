"""The hidden folder in which an output is written, and the moves that bring it out.

    .qconvert-partial-1a2b3c4d/   one for each output name: beside the output, or in it if it is an existing folder
        lock
        run-XXXX/                 one for each run, so two never share a file even where locks fail
            new/                  the output
            old/ or replaced/     the earlier output, once the new one is complete

Publishing moves the earlier output into `old`, renames that to `replaced`, then moves the new one out. Wherever
that is cut short, `settle` gives a whole output: the earlier one before the rename, the new one after it.
Weights leave first and arrive last, so that nothing loads in between.
"""

import os
import shutil
import zlib
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path

from qconvert.engine.publish.drive import sync

PREFIX = ".qconvert-partial-"

_WEIGHT_SUFFIXES = (".safetensors", ".gguf")


def work_folder(home: Path, name: str) -> Path:
    # A checksum, since the name itself may already be as long as a name can be.
    return home / f"{PREFIX}{zlib.crc32(os.fsencode(name)):08x}"


class Stage:
    """One run's files. They go into the folder that holds the work folder."""

    def __init__(self, run: Path) -> None:
        self._run = run
        self._home = run.parents[1]
        self.new = run / "new"
        self._old = run / "old"
        self._replaced = run / "replaced"

    def create(self) -> None:
        # Publishing needs `old`, so it fails if another run has taken this one for dead and cleared its files.
        self._old.mkdir(parents=True)
        self.new.mkdir()

    def sync(self) -> None:
        for path in [*self.new.rglob("*"), self.new]:
            sync(path)

    def publish(self, earlier: Sequence[Path]) -> None:
        """Put what is in `new` in the place of the files `earlier`, whose paths start at the home folder."""
        finished = [path.relative_to(self.new) for path in self.new.iterdir()]
        if len(finished) == 1 and (self.new / finished[0]).is_file() and set(earlier) <= set(finished):
            self._old.rmdir()
            (self.new / finished[0]).replace(self._home / finished[0])
        else:
            for name in reversed(_weights_last(earlier)):
                for folder in reversed(name.parents[:-1]):  # but never `old` itself: see `create`
                    (self._old / folder).mkdir(exist_ok=True)
                (self._home / name).rename(self._old / name)
            self._old.rename(self._replaced)
            finished = self._absent(self.new)
            try:
                self._bring_out(self.new, finished)
            except OSError:
                for name in reversed(finished):
                    if not (self.new / name).exists():
                        (self._home / name).rename(self.new / name)
                self._replaced.rename(self._old)
                raise
        for folder in sorted({name.parent for name in finished}, reverse=True):
            sync(self._home / folder)

    def settle(self) -> None:
        """Finish or undo a publication that was cut short, then remove this run's files."""
        pending = self.new if self._replaced.exists() else self._old
        if _is_plain_folder(pending):
            self._bring_out(pending, self._absent(pending))
        if _is_plain_folder(self._replaced):
            self._remove_emptied_folders()
        # Renamed first, so that nothing half removed can be published.
        dropped = self._run.with_name(f"dropped-{self._run.name}")
        with suppress(FileNotFoundError):
            self._run.rename(dropped)
        shutil.rmtree(dropped, ignore_errors=True)

    def _absent(self, source: Path, folder: Path = Path()) -> list[Path]:
        """What `source` has and the home folder lacks. A folder that both have is looked into."""
        names = []
        for child in os.listdir(source / folder):
            name = folder / child
            if not os.path.lexists(self._home / name):
                names.append(name)
            elif _is_plain_folder(source / name) and _is_plain_folder(self._home / name):
                names += self._absent(source, name)
        return _weights_last(names)

    def _bring_out(self, source: Path, names: Iterable[Path]) -> None:
        for name in names:
            (source / name).rename(self._home / name)

    def _remove_emptied_folders(self) -> None:
        """Those that held only stale files, such as `additional_chat_templates`."""
        for path in sorted(self._replaced.rglob("*"), reverse=True):
            with suppress(OSError):
                (self._home / path.relative_to(self._replaced)).rmdir()


def _weights_last(names: Iterable[Path]) -> list[Path]:
    return sorted(names, key=lambda name: (name.suffix in _WEIGHT_SUFFIXES, -len(name.parts), name))


def _is_plain_folder(path: Path) -> bool:
    return path.is_dir() and not path.is_symlink()


def is_cut_short(home: Path) -> bool:
    """Whether a run has stopped between its moves, so that what `home` shows is no whole output."""
    return any(home.glob(f"{PREFIX}*/run-*/old/*")) or any(home.glob(f"{PREFIX}*/run-*/replaced"))


def clear(work: Path) -> None:
    """Settle what killed runs left in a work folder. The caller holds its lock."""
    for run in work.glob("run-*"):
        if not run.is_symlink():
            Stage(run).settle()
    for dropped in work.glob("dropped-*"):
        shutil.rmtree(dropped, ignore_errors=True)
