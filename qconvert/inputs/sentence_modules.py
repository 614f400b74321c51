"""The files that sentence-transformers saves beside a backbone or an adapter (`BaseModel.save` in its source)."""

import glob
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from qconvert.base.errors import Refusal, refusal
from qconvert.formats.json_file import parse_object
from qconvert.inputs.folder import CONFIG, WEIGHT_NAMES, require_whole
from qconvert.inputs.tokenizer import files

MODULES = "modules.json"
MODEL_CONFIG = "config_sentence_transformers.json"  # the prompts, and the kind of model
BACKBONE_CONFIG = "sentence_bert_config.json"

_MODULE_FILES = ("*config.json", *WEIGHT_NAMES)
# What a module cannot be loaded without: one file of each group.
_NEEDED: dict[str, tuple[tuple[str, ...], ...]] = {
    "Pooling": ((CONFIG,),),
    **dict.fromkeys(("Dense", "LayerNorm", "WeightedLayerPooling"), ((CONFIG,), WEIGHT_NAMES)),
}
_FOLDER_NAME = re.compile(r"(\w[\w. -]*)?")
_OWN_CLASS = re.compile(r"(\w+)\.\w+")  # `FILE.Class`, for a module whose code is saved with the model


@dataclass(frozen=True)
class Module:
    """An entry of `modules.json`."""

    class_path: str  # such as `sentence_transformers.models.Pooling`
    folder: str  # empty for the backbone

    @property
    def name(self) -> str:
        """`Pooling` for sentence-transformers' class, which has moved between releases. Any other keeps its path."""
        is_standard = self.class_path.startswith("sentence_transformers.")
        return self.class_path.rpartition(".")[2] if is_standard else self.class_path


def module_files(folders: Sequence[Path]) -> dict[str, Path]:
    """The files by their names within a model's folder.

    The last folder with a `modules.json` wins as a set: what it lacks is not filled in from earlier folders.
    """
    listing = [index for index, folder in enumerate(folders) if _lists_modules(folder)]
    if not listing:
        return files.find_latest(folders, [MODEL_CONFIG, BACKBONE_CONFIG])
    folders = folders[listing[-1] :]
    paths = files.find_latest(folders, module_patterns(folders[0] / MODULES))
    paths[MODULES] = folders[0] / MODULES  # one in a later folder is a script's
    for module in read_modules(paths[MODULES]):
        for choices in _NEEDED.get(module.name, ()):
            if not any(f"{module.folder}/{name}".lstrip("/") in paths for name in choices):
                raise missing_file(folders[0] / module.folder / choices[0])
    for path in paths.values():
        if path.name in WEIGHT_NAMES:
            require_whole(path)
    return paths


def module_patterns(listing: Path) -> list[str]:
    """For `glob`: the files of the modules that a `modules.json` lists."""
    patterns = [MODULES, MODEL_CONFIG, BACKBONE_CONFIG]
    for module in read_modules(listing):
        folder = f"{glob.escape(module.folder)}/" if module.folder else ""
        if folder:  # a Router keeps each of its own modules one level further down
            patterns += [f"{folder}{level}{name}" for level in ("", "*/") for name in _MODULE_FILES]
        if own := _OWN_CLASS.fullmatch(module.class_path):
            patterns += [f"{own[1]}.py", f"{folder}{own[1]}.py"]
    return patterns


def read_modules(path: Path) -> list[Module]:
    """The modules of a `modules.json`, in the order in which they run."""
    entries = _read_entries(path)
    if not isinstance(entries, list) or not all(map(_is_entry, entries)):
        message = f"`{path}` is not a list of modules, each with a `type` and a `path` inside the model's folder"
        raise refusal("bad-config", message, "save the model again with sentence-transformers")
    return [Module(entry["type"], entry["path"]) for entry in entries]


def missing_file(path: Path) -> Refusal:
    message = f"`{MODULES}` lists a module, and `{path}` is missing"
    return refusal("bad-config", message, "copy the model's whole folder")


def _read_entries(path: Path) -> object:
    return parse_object(f'{{"modules": {files.read_text(path)}}}', f"`{path}`")["modules"]


def _lists_modules(folder: Path) -> bool:
    """Scripts keep the names of their target modules in a `modules.json` too."""
    entries = _read_entries(folder / MODULES) if files.find(folder, [MODULES]) else None
    return isinstance(entries, list) and any(isinstance(entry, dict) and "type" in entry for entry in entries)


def _is_entry(entry: object) -> bool:
    if not isinstance(entry, dict) or not isinstance(entry.get("type"), str):
        return False
    return isinstance(entry.get("path"), str) and _FOLDER_NAME.fullmatch(entry["path"]) is not None
