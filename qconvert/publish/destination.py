"""Where an output goes, and the steps that take it there."""

import os
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from qconvert.errors import refusal
from qconvert.publish.drive import missing_folders, require_space, write_failure
from qconvert.publish.lock import Lock
from qconvert.publish.overwrite import Protected, contents, real, refuse_replacing_files, refuse_replacing_folder
from qconvert.publish.stage import PREFIX, Stage, clear, work_folder

_PART = re.compile(r"-\d{5}-of-\d{5}\.gguf$")


class Destination:
    """The folder `output`, or the files `names` in `output`'s parent. Making one writes nothing, and may refuse."""

    def __init__(self, output: Path, names: Sequence[str], is_folder: bool, inputs: Sequence[Path], *, force: bool):
        self._output, self._names, self._is_folder, self._force = output, set(names), is_folder, force
        self._protected = Protected(inputs)
        # A folder is written where its link leads. A file takes the place of its link.
        self._path = real(output) if is_folder else real(output.parent) / output.name
        try:
            self._earlier()
            self._is_filled = is_folder and self._must_stay()
        except OSError as error:
            raise write_failure(output, error) from error
        self._home = self._path if self._is_filled else self._path.parent

    @contextmanager
    def staged(self, size: int) -> Iterator[Path]:
        """A folder to write `size` bytes into. They are published if the block ends without an exception."""
        try:
            with ExitStack() as cleanup:
                stage = self._open_stage(cleanup)
                self._earlier()  # clearing up after a killed run may have brought one back
                require_space(self._home, size, f"`{self._output}`")
                staging = stage.new / self._path.name if self._is_folder and not self._is_filled else stage.new
                staging.mkdir(exist_ok=True)
                yield staging
                stage.sync()
                earlier = self._earlier()  # hours may have passed
                is_swapped = staging != stage.new and self._path.exists()
                stage.publish([self._path] if is_swapped else earlier)
        except OSError as error:
            raise write_failure(self._output, error) from error

    def _must_stay(self) -> bool:
        """Whether the output is an existing folder to move files into, since it cannot or should not be renamed."""
        path = self._path
        if not path.is_dir():
            return False
        return not contents(path) or os.path.ismount(path) or path == Path.cwd() or not os.access(path.parent, os.W_OK)

    def _earlier(self) -> list[Path]:
        """What the new files take the place of. Refuses if any of it must be kept."""
        self._protected.refuse_overlap(self._output, [self._path])
        if os.path.lexists(self._path) and self._path.is_dir() != self._is_folder:
            found, wanted = ("file", "folder") if self._is_folder else ("folder", "file")
            message = f"`{self._output}` is a {found}, and the output is a {wanted}"
            raise refusal("output-not-replaceable", message, f"name a {wanted} with `-o`")
        earlier = contents(self._path) if self._is_folder else self._earlier_files()
        self._protected.refuse_overlap(self._output, earlier)
        if self._is_folder:
            refuse_replacing_folder(self._output, earlier, self._names, self._force)
        else:
            refuse_replacing_files(self._output, earlier, self._force)
        return earlier

    def _earlier_files(self) -> list[Path]:
        """Files with the new names, and the same model split in another way, whose parts would be left stale."""
        folder = self._path.parent
        models = {_PART.sub(".gguf", name) for name in (self._path.name, *self._names)}
        parts = (path.name for path in folder.glob("*-of-*.gguf") if _PART.sub(".gguf", path.name) in models)
        names = {*models, *parts, *self._names}
        return [folder / name for name in sorted(names) if os.path.lexists(folder / name)]

    def _open_stage(self, cleanup: ExitStack) -> Stage:
        for folder in reversed(missing_folders(self._home)):
            cleanup.callback(_remove_if_empty, folder)
        self._home.mkdir(parents=True, exist_ok=True)
        work = work_folder(self._home, self._path.name)
        lock = Lock(work)
        _undo_with(cleanup, lock.release)
        if not lock.acquire():
            hint = f"wait for it or choose another output; if no run is left, remove `{work}`"
            raise refusal("output-busy", f"another run is writing `{self._output}`", hint)
        self._clear(work)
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
