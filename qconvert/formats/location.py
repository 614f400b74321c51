"""What a name on the command line stands for: a folder here, or a repository on the hub."""

import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, TypeAlias

from qconvert.errors import fold_names, refusal

if TYPE_CHECKING:
    from qconvert.formats.hub import Repo

Source: TypeAlias = str | os.PathLike[str]  # a folder, or `owner/name[/folder][@revision]`

_PART = r"\w[\w.-]{0,95}"
_HUB_ID = re.compile(rf"({_PART}(?:/{_PART})?)((?:/{_PART})*)(?:@({_PART}(?:/{_PART})*))?", re.ASCII)
_TRAINER_STEP = re.compile(r"checkpoint-([0-9]+)")
# transformers' Trainer writes `checkpoint-N`, and pushes `last-checkpoint`. Scripts add such as `checkpoint-final`.
_CHECKPOINT = re.compile(r"checkpoint[-_]\w+|(last|final|best)[-_]checkpoint")
_CONFIGS = ("adapter_config.json", "config.json")
_WEIGHT_FILE = re.compile(r"(adapter_|pytorch_)?model(-\d+-of-\d+)?\.(safetensors|bin)|adapters\.safetensors")


@dataclass(frozen=True)
class Location:
    label: str  # for messages and the summary
    folder: Path
    repo: "Repo | None" = None  # set if weights may have to be downloaded into `folder`
    notes: tuple[str, ...] = ()

    def names(self) -> set[str]:
        """Of its files, whether downloaded yet or not."""
        return {path.name for path in self.folder.glob("*")} | (self.repo.names if self.repo else set())


def locate(source: Source, revision: str | None = None) -> Location:
    """A path that exists wins over a hub id. `revision` applies to a hub id that has none."""
    label = os.fspath(source)
    path = Path.home() / label[2:] if label.startswith("~/") else Path(label)
    if not label:
        raise refusal("not-found", "a model's name is empty", "give a folder or a hub id")
    if os.path.isdir(path):
        return _model_within(path, label)
    if os.path.exists(path):
        return _model_beside(path)
    match = _HUB_ID.fullmatch(label) if isinstance(source, str) else None
    is_local = len(path.parts) > 2 and os.path.isdir(path.parts[0])
    if not match or is_local or path.suffix.lower() in (".safetensors", ".bin", ".json", ".gguf"):
        raise refusal("not-found", f"`{label}` does not exist", "give a folder, or a hub id such as `owner/name`")
    from qconvert.formats.hub import Repo

    if revision and not match[3]:
        return locate(f"{label}@{revision}")
    repo = Repo(match[1], match[3], match[2].lstrip("/"))
    return Location(label, repo.folder, repo, tuple(repo.notes))


def run_folder(adapter_folder: Path) -> Path | None:
    """The run's folder above a checkpoint. PEFT saves an adapter that has a name one folder deeper."""
    for folder in (adapter_folder, adapter_folder.resolve()):
        for checkpoint in (folder, folder.parent):
            if _CHECKPOINT.fullmatch(checkpoint.name):
                return checkpoint.parent
    return None


def _model_beside(file: Path) -> Location:
    """A file stands for its folder, unless it is weights that the folder's model would not use."""
    if file.suffix.lower() == ".gguf":
        message = f"`{file}` is a GGUF file, and this command reads Hugging Face folders"
        raise refusal("not-a-folder", message, "give the folder or hub id that it was made from")
    if file.suffix.lower() != ".json" and not _WEIGHT_FILE.fullmatch(file.name):
        hint = "give the model's folder; weights are read from `model.safetensors` or `adapter_model.safetensors` in it"
        raise refusal("not-a-folder", f"`{file}` is a file, and not one that a model's folder is loaded from", hint)
    return Location(str(file.parent), file.parent)


def _model_within(folder: Path, label: str) -> Location:
    """The folder itself, or else a Trainer's last checkpoint in it, or the one adapter that PEFT saved by name."""
    if _has_config(folder):
        return Location(label, folder)
    inner = sorted(filter(_has_config, folder.glob("*")))
    if steps := {int(match[1]): path for path in inner if (match := _TRAINER_STEP.fullmatch(path.name))}:
        if len(steps) == len(inner):
            last = steps[max(steps)]
            return Location(str(last), last, notes=(f"`{last}` is the last checkpoint in `{label}`",))
    elif len(inner) == 1 and os.path.isfile(inner[0] / "adapter_config.json"):
        return Location(str(inner[0]), inner[0])
    if inner:
        message = f"`{label}` is not a model's folder, but holds {fold_names(path.name for path in inner)}"
        raise refusal("config-missing", message, f"name the one that you mean, such as `{inner[-1]}`")
    return Location(label, folder)


def _has_config(folder: Path) -> bool:
    return any(os.path.lexists(folder / name) for name in _CONFIGS)
