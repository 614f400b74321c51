"""Which files a new output takes the place of: only those that qconvert provably wrote as that same output."""

import os
import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path

from qconvert.base.errors import Problem, fold_names, refuse_errors
from qconvert.engine.publish import unrecorded
from qconvert.engine.publish.record import ANY_CONTENT, digest, read_record

_PART = re.compile(r"-\d{5}-of-\d{5}(?=\.\w+$)")
_NAMES_SHOWN = 12


@dataclass(frozen=True)
class Contents:
    """What an output is to hold, by names within its folder."""

    weights: Collection[str]
    side_files: Mapping[str, str]  # with their digests
    read_with: Collection[str] = ()  # patterns of the files that loaders would take for part of it
    optional: Collection[str] = ()  # side files that are left out where the user has one of that name

    @property
    def names(self) -> list[str]:
        return [*self.weights, *self.side_files]

    def taken_in(self, folder: Path) -> set[str]:
        return {name for name in self.names if os.path.lexists(folder / name)}


def unsplit_name(name: str) -> str:
    """`model.gguf`, for itself or any of its parts."""
    return _PART.sub("", name)


def earlier_output(folder: Path, new: Contents) -> list[str]:
    """The names in `folder` that an earlier run of this output wrote, and that nobody has changed since."""
    candidates = _weight_candidates(folder, new)
    records = {}
    for name in candidates:
        record = read_record(folder / name)
        # A GGUF that stands alone is no earlier bundle, and the reverse.
        if record is not None and bool(record) == bool(new.side_files):
            records[name] = record
    # `mktemp` leaves an empty file, and nothing is lost with it.
    names = [name for name in new.weights if (folder / name).is_file() and not (folder / name).stat().st_size]
    if records:
        # The largest file speaks for the folder: a projector may have been copied in from another bundle.
        side_files = records[max(records, key=lambda name: (folder / name).stat().st_size)]
        names += [name for name, record in records.items() if record == side_files]
        names += [name for name, written in side_files.items() if _holds(folder, name, written)]
    if not (records and new.side_files):
        names += unrecorded.earlier_output(folder, [name for name in candidates if name not in records], new.side_files)
    return sorted(set(names))


def foreign_files(folder: Path, new: Contents, earlier: Collection[str]) -> set[str]:
    """The files that have a name which `new` needs, and whose content would be lost."""
    same = [name for name, wanted in new.side_files.items() if wanted != ANY_CONTENT and _holds(folder, name, wanted)]
    return new.taken_in(folder).difference(earlier, same)


def refuse_strangers(folder: Path, shown: Path, new: Contents, earlier: Collection[str], foreign: set[str]) -> None:
    """Refuse if any other file is in the way of `new`, or would be loaded with it. `shown` is the user's `folder`."""
    blocking = {parent for name in new.names for parent in _false_folders(folder, name)}
    found = (path for pattern in new.read_with for path in folder.glob(pattern) if not path.name.startswith("."))
    loaded = {path.relative_to(folder).as_posix() for path in found}
    dangers = {
        "would be overwritten": foreign | blocking,
        "would be loaded with the new model": loaded.difference(earlier, new.names),
    }
    refuse_errors(_not_replaceable(shown, names, danger) for danger, names in dangers.items() if names)


def _not_replaceable(shown: Path, names: Collection[str], danger: str) -> Problem:
    paths = fold_names((str(shown / name) for name in sorted(names)), _NAMES_SHOWN)
    them = "it" if len(names) == 1 else "them"
    message = f"{paths} {danger}, and nothing shows that qconvert wrote {them}, unchanged, as this output"
    return Problem("output-not-replaceable", message, f"move {them} away, or choose another output with `-o`")


def _weight_candidates(folder: Path, new: Contents) -> list[str]:
    """Where an earlier output's weights may be: anywhere in a folder of its own, or else under the same names."""
    present = sorted(os.listdir(folder)) if folder.is_dir() and os.access(folder, os.R_OK) else []
    if new.side_files:
        suffixes = tuple({Path(name).suffix for name in new.weights})
        return [name for name in present if name.endswith(suffixes)]
    models = set(map(unsplit_name, new.weights))
    return sorted({*new.weights, *(name for name in present if unsplit_name(name) in models)})


def _holds(folder: Path, name: str, wanted: str) -> bool:
    """Whether `name`, which may come from a stranger's record, is a file inside `folder` with this digest."""
    path = folder / name
    if Path(name).anchor or ".." in Path(name).parts or _false_folders(folder, name) or not os.path.isfile(path):
        return False
    return wanted == ANY_CONTENT or digest(path) == wanted


def _false_folders(folder: Path, name: str) -> list[str]:
    """The folders on the way to `name` that are in fact files or links."""
    parents = [parent.as_posix() for parent in Path(name).parents if parent.name]
    return [parent for parent in parents if os.path.islink(folder / parent) or os.path.isfile(folder / parent)]
