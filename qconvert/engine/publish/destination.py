"""Where an output goes, and the steps that take it there."""

import errno
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from qconvert.base.errors import refusal
from qconvert.engine.publish.drive import missing_folders, nearest_folder, require_space, write_failure
from qconvert.engine.publish.earlier import Contents, earlier_output, needs_force, refuse_strangers
from qconvert.engine.publish.lock import Lock
from qconvert.engine.publish.permissions import keep_permissions
from qconvert.engine.publish.protected import Protected, real
from qconvert.engine.publish.stage import PREFIX, Stage, clear, is_cut_short, work_folder


class Destination:
    """The folder `output`, or files in `output`'s parent. Making one writes nothing, and may refuse."""

    def __init__(self, output: Path, new: Contents, is_folder: bool, inputs: Sequence[Path], *, force: bool):
        self._output, self._new, self._is_folder, self._force = output, new, is_folder, force
        self._protected = Protected(inputs)
        # A folder is written where its link leads. A file takes the place of its link.
        self._path = real(output) if is_folder else real(output.parent) / output.name
        self._folder = self._path if is_folder else self._path.parent
        self._shown = output if is_folder else output.parent
        self._earlier: list[str] = []
        try:
            self._check_path()
            # A folder that exists is filled and never renamed, so all else about it stays. A new one appears whole.
            self._home = self._path if is_folder and self._path.is_dir() else self._path.parent
            if not os.access(nearest_folder(self._home), os.W_OK):
                raise OSError(errno.EACCES, "its folder cannot be written to")
            if not (is_folder and is_cut_short(self._path)):  # `staged` mends that before it looks
                self._look()
        except OSError as error:
            raise write_failure(output, error) from error

    @property
    def replaces(self) -> list[str]:
        """The files of the earlier output, which go."""
        return [str(self._shown / name) for name in self._earlier]

    def require_space(self, size: int) -> None:
        require_space(self._home, size, f"`{self._output}`")

    @contextmanager
    def staged(self, size: int) -> Iterator[Path]:
        """A folder to write `size` bytes into. They are published if the block ends without an exception."""
        try:
            with ExitStack() as cleanup:
                stage = self._open_stage(cleanup)
                self._look()  # clearing up after a killed run may have brought an earlier output back
                self.require_space(size)
                within = self._folder.relative_to(self._home)
                staging = stage.new / within
                staging.mkdir(exist_ok=True)
                yield staging
                stage.sync()
                outgoing = self._look()  # hours may have passed
                keep_permissions(staging, self._new.names, self._folder, outgoing)
                stage.publish([within / name for name in outgoing])
        except OSError as error:
            raise write_failure(self._output, error) from error

    def _check_path(self) -> None:
        self._protected.refuse_overlap(self._output, [self._path])
        if os.path.lexists(self._path) and self._path.is_dir() != self._is_folder:
            found, wanted = ("file", "folder") if self._is_folder else ("folder", "file")
            message = f"`{self._output}` is a {found}, and the output is a {wanted}"
            raise refusal("output-not-replaceable", message, f"name a {wanted} with `-o`")

    def _look(self) -> list[str]:
        """The names that the new files take the place of. Refuses if any file that must stay is in the way."""
        self._check_path()
        self._earlier = earlier_output(self._folder, self._new)
        taken = [name for name in self._new.names if os.path.lexists(self._folder / name)]
        outgoing = sorted({*self._earlier, *taken})
        self._protected.refuse_overlap(self._output, [self._folder / name for name in outgoing])
        refuse_strangers(self._folder, self._shown, self._new, self._earlier)
        if self._earlier and not self._force:
            raise needs_force(self._shown, self._earlier)
        return outgoing

    def _open_stage(self, cleanup: ExitStack) -> Stage:
        for folder in reversed(missing_folders(self._home)):
            cleanup.callback(_remove_if_empty, folder)
        self._home.mkdir(parents=True, exist_ok=True)
        work = work_folder(self._home, self._path.name)
        # A run that began before the folder existed works beside it.
        beside = work_folder(self._path.parent, self._path.name)
        if beside != work and os.access(beside, os.W_OK):
            self._claim(beside, cleanup)
        self._claim(work, cleanup)
        for other in self._home.glob(f"{PREFIX}*"):
            # One that holds only its lock may be that of a run which is just starting.
            with suppress(OSError), ExitStack() as held:  # it may be another user's
                if other != work and len(os.listdir(other)) > 1 and (other_lock := Lock(other)).acquire():
                    held.callback(other_lock.release)
                    self._clear(other)
        stage = Stage.fresh(work)
        _undo_with(cleanup, stage.settle)
        stage.create()
        return stage

    def _claim(self, work: Path, cleanup: ExitStack) -> None:
        lock = Lock(work)
        _undo_with(cleanup, lock.release)
        if not lock.acquire():
            hint = f"wait for it or choose another output; if no run is left, remove `{work}`"
            raise refusal("output-busy", f"another run is writing `{self._output}`", hint)
        self._clear(work)

    def _clear(self, work: Path) -> None:
        if not self._protected.input_at(work):
            clear(work)


def _undo_with(cleanup: ExitStack, step: Callable[[], None]) -> None:
    """Twice, since a signal may arrive in the middle of the first, as while an earlier output is being deleted."""
    cleanup.callback(step)
    cleanup.callback(step)


def _remove_if_empty(folder: Path) -> None:
    with suppress(OSError):
        folder.rmdir()
