"""Where an output goes, and the steps that take it there."""

import os
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from qconvert.base.errors import fold_names, refusal
from qconvert.base.warning import warn
from qconvert.engine.publish import drive
from qconvert.engine.publish.earlier import Contents, earlier_output, foreign_files, refuse_strangers, unsplit_name
from qconvert.engine.publish.lock import Lock
from qconvert.engine.publish.stage import PREFIX, Stage, clear, is_cut_short, work_folder


class Destination:
    """The folder `output`, or files in `output`'s parent. Making one writes nothing, and may refuse."""

    def __init__(self, output: Path, new: Contents, is_folder: bool, inputs: Sequence[Path], *, force: bool):
        self._output = output
        self._new = new
        self._is_folder = is_folder
        self._force = force
        self._inputs = _by_identity(inputs)
        # A folder is written where its link leads. A file takes the place of its link.
        self._path = _real(output) if is_folder else _real(output.parent) / output.name
        self._folder = self._path if is_folder else self._path.parent
        self._shown = output if is_folder else output.parent
        self._earlier: list[str] = []
        self._kept: set[str] = set()  # the user's own files, in whose favour ours are left out
        try:
            self._check_path()
            # A folder that exists is filled and never renamed, so all else about it stays. A new one appears whole.
            self._home = self._path if is_folder and self._path.is_dir() else self._path.parent
            drive.require_writable(self._home)
            if not (is_folder and is_cut_short(self._path)):  # `staged` mends that before it looks
                self._look()
        except OSError as error:
            raise drive.write_failure(output, error) from error

    @property
    def replaces(self) -> list[str]:
        """The files of the earlier output, which go."""
        return [str(self._shown / name) for name in self._earlier]

    def require_space(self, size: int) -> None:
        drive.require_space(self._home, size, f"`{self._output}`")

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
                drive.keep_permissions(staging, self._new.names, self._folder, outgoing)
                for name in self._kept:
                    (staging / name).unlink()
                stage.publish([within / name for name in outgoing])
        except OSError as error:
            raise drive.write_failure(self._output, error) from error

    def _check_path(self) -> None:
        self._refuse_inputs([self._path])
        if os.path.lexists(self._path) and self._path.is_dir() != self._is_folder:
            found, wanted = ("file", "folder") if self._is_folder else ("folder", "file")
            message = f"`{self._output}` is a {found}, and the output is a {wanted}"
            raise refusal("output-not-replaceable", message, f"name a {wanted} with `-o`")

    def _look(self) -> list[str]:
        """The names that the new files take the place of. Refuses if any file that must stay is in the way."""
        self._check_path()
        self._earlier = earlier_output(self._folder, self._new)
        foreign = foreign_files(self._folder, self._new, self._earlier)
        self._kept = foreign.intersection(self._new.optional)
        taken = self._new.taken_in(self._folder)
        outgoing = sorted(taken.union(self._earlier) - self._kept)
        self._refuse_inputs(self._folder / name for name in outgoing)
        refuse_strangers(self._folder, self._shown, self._new, self._earlier, foreign - self._kept)
        if self._earlier and not self._force:
            paths = self.replaces
            message = f"`{paths[0]}` exists" if len(paths) == 1 else f"an earlier output exists: {fold_names(paths)}"
            raise refusal("output-exists", message, "add `--force` to replace it, or choose another with `-o`")
        self._warn_of_what_stays()
        return outgoing

    def _warn_of_what_stays(self) -> None:
        for name in sorted(self._kept):
            warn(f"`{self._shown / name}` is kept, and differs from the base's, whose terms may apply to this model")
        # A projector is named after one model's file, and may serve that model's other types too.
        for model in sorted(set(map(unsplit_name, self._earlier))):
            projector = f"mmproj-{model}"
            if projector not in self._new.weights and os.path.isfile(self._folder / projector):
                warn(f"`{self._shown / projector}` is left from an earlier run, and may be another model's projector")

    def _input_at(self, path: Path) -> Path | None:
        """An input that `path` is, holds or links to."""
        return next((self._inputs[identity] for identity in _identities(path) if identity in self._inputs), None)

    def _refuse_inputs(self, paths: Iterable[Path]) -> None:
        for source in filter(None, map(self._input_at, paths)):
            message = f"the output `{self._output}` is, holds or links to the input `{source}`"
            raise refusal("output-is-input", message, "choose another output with `-o`: inputs are never replaced")

    def _open_stage(self, cleanup: ExitStack) -> Stage:
        for folder in reversed(drive.missing_folders(self._home)):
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
                lock = Lock(other)
                if other != work and len(os.listdir(other)) > 1 and lock.acquire():
                    held.callback(lock.release)
                    self._clear(other)
        stage = Stage(work / f"run-{os.urandom(6).hex()}")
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
        if not self._input_at(work):
            clear(work)


def _real(path: Path) -> Path:
    """`path` with its links followed. Unlike `Path.resolve`, this never raises on a loop."""
    return Path(os.path.realpath(path))


def _identities(path: Path) -> set[Hashable]:
    """Two names for one file share an identity: through links, mounts, or letter case where that is ignored."""
    try:
        status = path.stat()
    except OSError:
        return set()
    return {_real(path), (status.st_dev, status.st_ino)} if status.st_ino else {_real(path)}


def _by_identity(inputs: Iterable[Path]) -> dict[Hashable, Path]:
    """Each input, under the identities of itself, the files that its links lead to, and every folder above those."""
    holders: dict[Path, Path] = {}
    for given in inputs:
        children = given.iterdir() if given.is_dir() else ()
        links = [path for path in children if path.is_symlink() and path.is_file()]
        for path in (given, *links):
            for holder in (path, *Path(os.path.abspath(path)).parents, *_real(path).parents):
                holders.setdefault(holder, given)
    return {identity: given for holder, given in reversed(holders.items()) for identity in _identities(holder)}


def _undo_with(cleanup: ExitStack, step: Callable[[], None]) -> None:
    """Twice, since a signal may arrive in the middle of the first, as while an earlier output is being deleted."""
    cleanup.callback(step)
    cleanup.callback(step)


def _remove_if_empty(folder: Path) -> None:
    with suppress(OSError):
        folder.rmdir()
