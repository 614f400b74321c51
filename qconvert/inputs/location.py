"""What a name on the command line stands for: a folder here, or a repository on the hub."""

import os
import re
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, TypeAlias

from qconvert.base.errors import fold_names, refusal
from qconvert.formats.json_file import open_input

if TYPE_CHECKING:
    from qconvert.inputs.hub import Repo

Source: TypeAlias = str | os.PathLike[str]  # a folder, or `owner/name[/folder][@revision]`

ADAPTER_CONFIG = "adapter_config.json"
CONFIGS = (ADAPTER_CONFIG, "config.json")

_PART = r"\w[\w.-]{0,95}"
_HUB_ID = re.compile(rf"({_PART}(?:/{_PART})?)((?:/{_PART})*)(?:@({_PART}(?:/{_PART})*))?", re.ASCII)
_TRAINER_STEP = re.compile(r"checkpoint-([0-9]+)")
# transformers' Trainer writes `checkpoint-N` and pushes `last-checkpoint`. Other trainers count steps or epochs.
_CHECKPOINT = re.compile(r"checkpoint[-_].+|(last|final|best)[-_]checkpoint|(global_)?(step|epoch|iter)[-_]?[0-9]+")
_WEIGHT_FILE = re.compile(r"(adapter_|pytorch_)?model(-\d+-of-\d+)?\.(safetensors|bin)|adapters\.safetensors")


@dataclass(frozen=True)
class Location:
    label: str  # for messages and the summary
    folder: Path
    repo: "Repo | None" = None  # set if weights may have to be downloaded into `folder`
    notes: tuple[str, ...] = ()
    is_within: bool = False  # whether the user named the folder above

    def files(self) -> set[str]:
        """The names of the files directly in it, whether downloaded yet or not, without hidden ones."""
        return {name for name in self._entries() if not name.endswith("/")}

    def has_file(self, name: str) -> bool:
        """A link to nothing is none."""
        return os.path.isfile(self.folder / name) or (self.repo is not None and name in self.files())

    def subfolders(self) -> set[str]:
        return {name.removesuffix("/") for name in self._entries() if name.endswith("/")}

    def relative(self, name: str) -> "Location":
        """A folder in this one, or `..`. It need not exist."""
        if name != "..":
            return self.at(self.folder / name)
        is_plain = self.folder.name not in ("", "..")
        return self.at(self.folder.parent if is_plain else self.folder.resolve().parent)

    def at(self, folder: Path) -> "Location":
        """Another folder on the same disk, or in the same repository."""
        if not self.repo:
            return Location(str(folder), folder)
        name, at, revision = self.label.partition("@")
        path = os.path.normpath(os.path.join(name, os.path.relpath(folder, self.folder)))
        return Location(Path(path).as_posix() + at + revision, folder, self.repo)

    def fetch(self, name: str) -> Path:
        return self.repo.fetch(self.folder / name) if self.repo else self.folder / name

    def first_bytes(self, name: str, count: int) -> bytes:
        path = self.folder / name
        if self.repo and not path.exists():
            return self.repo.first_bytes(path, count)
        file = open_input(path)
        return file.first_bytes(count)

    def _entries(self) -> set[str]:
        """A folder's name ends with `/`."""
        names: set[str] = set()
        with suppress(OSError, ValueError):  # no such folder, or one above the repository's root
            if self.repo:
                names = {"".join(name.partition("/")[:2]) for name in self.repo.names_under(self.folder)}
            else:
                names = {f"{path.name}/" if os.path.isdir(path) else path.name for path in self.folder.iterdir()}
        return {name for name in names if not name.startswith(".")}


def locate(source: Source, revision: str | None = None) -> Location:
    """A path that exists wins over a hub id. `revision` applies to a hub id that has none."""
    label = os.fspath(source)
    path = Path.home() / label[2:] if label.startswith("~/") else Path(label)
    if not label:
        raise refusal("not-found", "a model's name is empty", "give a folder or a hub id")
    if os.path.isdir(path):
        return _model_within(Location(label, path))
    if os.path.exists(path):
        return _model_beside(path)
    match = _HUB_ID.fullmatch(label) if isinstance(source, str) else None
    is_local = len(path.parts) > 2 and os.path.isdir(path.parts[0])
    if not match or is_local or path.suffix.lower() in (".safetensors", ".bin", ".json", ".gguf"):
        raise refusal("not-found", f"`{label}` does not exist", "give a folder, or a hub id such as `owner/name`")
    from qconvert.inputs.hub import Repo

    repo_id, subfolder, own_revision = match.groups()
    if revision and not own_revision:
        return locate(f"{label}@{revision}")
    repo = Repo(repo_id, own_revision, subfolder.lstrip("/"))
    place = Location(label, repo.folder, repo, tuple(repo.notes))
    inner = _model_within(place)
    return place if inner is place else replace(locate(inner.label), notes=inner.notes, is_within=inner.is_within)


def run_folder(adapter_folder: Path) -> Path | None:
    """The run's folder above a checkpoint. PEFT saves an adapter that has a name one folder deeper."""
    for folder in (adapter_folder, adapter_folder.resolve()):
        if is_checkpoint(folder.name):
            return folder.parent
        if _TRAINER_STEP.fullmatch(folder.parent.name):
            return folder.parent.parent
    return None


def is_checkpoint(name: str) -> bool:
    return _CHECKPOINT.fullmatch(name) is not None


def _model_beside(file: Path) -> Location:
    """A file stands for its folder, unless it is weights that the folder's model would not use."""
    if file.suffix.lower() == ".gguf":
        message = f"`{file}` is a GGUF file, and this command reads Hugging Face folders"
        raise refusal("not-a-folder", message, "give the folder or hub id that it was made from")
    if file.suffix.lower() != ".json" and not _WEIGHT_FILE.fullmatch(file.name):
        hint = "give the model's folder; weights are read from `model.safetensors` or `adapter_model.safetensors` in it"
        raise refusal("not-a-folder", f"`{file}` is a file, and not one that a model's folder is loaded from", hint)
    return Location(str(file.parent), file.parent)


def _model_within(place: Location) -> Location:
    """The folder itself, or else a Trainer's last checkpoint in it, or the one adapter that PEFT saved by name."""
    if _has_config(place):
        # axolotl/train.py saves the configs in the run's folder at the start, and the weights only at the end.
        has_weights = any(map(_WEIGHT_FILE.match, place.files()))
        return place if has_weights else _last_step(place) or place
    inner = list(filter(_has_config, map(place.relative, sorted(place.subfolders()))))
    paths = [other.folder for other in inner]
    # ms-swift links `best` and `last` to checkpoints.
    if all(_TRAINER_STEP.fullmatch(path.name) or _TRAINER_STEP.fullmatch(path.resolve().name) for path in paths):
        if last := _last_step(place):
            return last
    elif len(inner) == 1 and ADAPTER_CONFIG in inner[0].files():
        return replace(inner[0], is_within=True)
    if inner:
        message = f"`{place.label}` is not a model's folder, but holds {fold_names(path.name for path in paths)}"
        raise refusal("config-missing", message, f"name the one that you mean, such as `{inner[-1].label}`")
    return place


def _last_step(run: Location) -> Location | None:
    names = run.subfolders()
    steps = {int(match[1]): name for name in names if (match := _TRAINER_STEP.fullmatch(name))}
    newest_first = [steps[step] for step in sorted(steps, reverse=True)] or names & {"last-checkpoint"}
    for last in map(run.relative, newest_first):
        if _has_config(last):
            return replace(last, notes=(f"`{last.label}` is the last checkpoint in `{run.label}`",))
    return None


def _has_config(place: Location) -> bool:
    return not place.files().isdisjoint(CONFIGS)
