"""The hidden folder in which an output is written, and the moves that bring it out.

    .qconvert-partial-1a2b3c4d/   one for each output name, beside the output
        lock
        run-XXXX/                 one for each run, so two never share a file even where locks fail
            new/                  the output
            old/ or replaced/     the earlier output, once the new one is complete

Publishing moves the earlier output into `old`, renames that to `replaced`, then moves the new one out. Wherever
that is cut short, `settle` gives a whole output: the earlier one before the rename, the new one after it.
"""

import os
import shutil
import zlib
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from qconvert.publish.drive import sync

PREFIX = ".qconvert-partial-"


def work_folder(home: Path, name: str) -> Path:
    # A checksum, since the name itself may already be as long as a name can be.
    return home / f"{PREFIX}{zlib.crc32(os.fsencode(name)):08x}"


class Stage:
    """One run's files. They go into the folder that holds the work folder."""

    def __init__(self, run: Path) -> None:
        self._run, self._home = run, run.parents[1]
        self.new, self._old, self._replaced = run / "new", run / "old", run / "replaced"

    @classmethod
    def fresh(cls, work: Path) -> "Stage":
        return cls(work / f"run-{os.urandom(6).hex()}")

    def create(self) -> None:
        # Publishing needs `old`, so it fails if another run has taken this one for dead and cleared its files.
        self._old.mkdir(parents=True)
        self.new.mkdir()

    def sync(self) -> None:
        for path in [*self.new.rglob("*"), self.new]:
            sync(path)

    def publish(self, earlier: Sequence[Path]) -> None:
        """Put what is in `new` in the place of `earlier`."""
        finished = list(self.new.iterdir())
        if len(finished) == 1 and finished[0].is_file() and all(path.name == finished[0].name for path in earlier):
            self._old.rmdir()
            finished[0].replace(self._home / finished[0].name)
        else:
            for path in earlier:
                path.rename(self._old / path.name)
            self._old.rename(self._replaced)
            try:
                for path in finished:
                    path.rename(self._home / path.name)
            except OSError:
                for path in finished:
                    if not path.exists():
                        (self._home / path.name).rename(path)
                self._replaced.rename(self._old)
                raise
        sync(self._home)

    def settle(self) -> None:
        """Finish or undo a publication that was cut short, then remove this run's files."""
        pending = self.new if self._replaced.exists() else self._old
        if pending.is_dir() and not pending.is_symlink():
            for path in list(pending.iterdir()):
                if not os.path.lexists(self._home / path.name):
                    path.rename(self._home / path.name)
        # Renamed first, so that nothing half removed can be published.
        dropped = self._run.with_name(f"dropped-{self._run.name}")
        with suppress(FileNotFoundError):
            self._run.rename(dropped)
        shutil.rmtree(dropped, ignore_errors=True)


def clear(work: Path) -> None:
    """Settle what killed runs left in a work folder. The caller holds its lock."""
    for run in work.glob("run-*"):
        if not run.is_symlink():
            Stage(run).settle()
    for dropped in work.glob("dropped-*"):
        shutil.rmtree(dropped, ignore_errors=True)
