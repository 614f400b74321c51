"""A Hugging Face model folder: which files hold the weights, and what is in them."""

import os
import re
import zipfile
from collections.abc import Collection
from dataclasses import dataclass, field
from pathlib import Path, PureWindowsPath
from typing import TYPE_CHECKING, Any

from qconvert.base import limits
from qconvert.base.errors import Problem, Refusal, fold_names, refusal
from qconvert.core.stored import InputFile, Stored
from qconvert.formats import safetensors
from qconvert.formats.json_file import open_input, read_json

if TYPE_CHECKING:
    from qconvert.inputs.hub import Repo

CONFIG = "config.json"
WEIGHT_NAMES = ("model.safetensors", "pytorch_model.bin")  # in the order that transformers prefers them
INDEX_SUFFIX = ".index.json"

# Faults that stop other programs, but leave no doubt about what the weights are.
_HARMLESS = {"index-missing", "index-outdated"}


@dataclass
class Weights:
    """A folder's tensors as they are stored, packed ones and companions included, and every fault met on the way."""

    paths: list[Path] = field(default_factory=list)  # the files that should hold them
    stored: dict[str, Stored] = field(default_factory=dict)
    metadata: dict[str, str] = field(default_factory=dict)
    problems: list[Problem] = field(default_factory=list)

    @property
    def files(self) -> tuple[InputFile, ...]:
        return tuple(dict.fromkeys(tensor.file for tensor in self.stored.values()))

    @property
    def errors(self) -> list[Problem]:
        """The faults after which `stored` may not be the whole model."""
        return [problem for problem in self.problems if problem.severity == "error" and problem.check not in _HARMLESS]


def read_config(folder: Path, label: str) -> dict[str, Any]:
    if not os.path.lexists(folder / CONFIG):
        hint = "give the folder that `save_pretrained` wrote, or copy the missing file into this one"
        raise refusal("config-missing", f"`{label}` has no `{CONFIG}` or `adapter_config.json`", hint)
    return read_json(folder / CONFIG)


def read_tensors(source: Path | InputFile) -> tuple[dict[str, Stored], dict[str, str]]:
    """The tensors and metadata of one weight file: safetensors, or else a torch pickle."""
    file = source if isinstance(source, InputFile) else open_input(source)
    if file.path.suffix.lower() == ".safetensors":
        return safetensors.read_header(file)
    from qconvert.formats.pickled import read_pickle

    return read_pickle(file.path), {}


def require_whole(path: Path) -> None:
    """For a weight file that is only copied, and so should need no torch."""
    file = open_input(path)
    if path.suffix == ".safetensors":
        safetensors.read_header(file)
    elif file.size < 2 or (file.read(0, 2) == b"PK" and not zipfile.is_zipfile(path)):
        raise file.unfinished("its end is missing")


def read_weights(folder: Path, repo: "Repo | None" = None) -> Weights:
    """Index the headers of all shards. Faults in the files are recorded, not raised."""
    weights = Weights()
    on_hub = repo.names if repo else set()
    try:
        names, index = _choose_files(folder, on_hub, weights.problems)
    except Refusal as refused:
        return Weights(problems=list(refused.problems))
    weights.paths = [folder / name for name in names]
    if absent := [name for name in names if name not in on_hub and not os.path.exists(folder / name)]:
        message = f"`{folder}` lacks {len(absent)} of its {len(names)} weight files: {fold_names(absent)}"
        weights.problems.append(Problem("shard-missing", message, "finish the download or copy, then run again"))
    homes: dict[str, str] = {}
    repeated: list[str] = []
    for name in sorted(set(names).difference(absent)):
        try:
            stored, metadata = read_tensors(repo.open(name) if repo else folder / name)
            limits.require_within(len(homes) + len(stored), limits.TENSORS, f"the number of tensors in `{folder}`")
        except Refusal as refused:
            weights.problems += refused.problems
            if repo or refused.problems[0].check == "needs-torch":  # the other shards would fail alike
                break
            continue
        repeated += (key for key in stored if key in homes)
        homes |= dict.fromkeys(stored, name)
        weights.stored |= stored
        weights.metadata |= metadata
    if repeated:
        message = f"more than one shard holds {fold_names(repeated)}"
        weights.problems.append(Problem("tensor-repeated", message, "two saves are mixed: save into an empty folder"))
    if index and not weights.errors:
        weights.problems += _compare_with_index(homes, index)
    if not weights.stored and not weights.errors:
        weights.problems.append(Problem("no-weights", f"the weight files in `{folder}` hold no tensors", "save again"))
    return weights


def is_model(names: Collection[str]) -> bool:
    return CONFIG in names and has_weights(names)


def has_weights(names: Collection[str]) -> bool:
    """Whether a folder with these file names holds a whole model's weights, or part of them."""
    return any(single in names or single + INDEX_SUFFIX in names or _shards(names, single) for single in WEIGHT_NAMES)


def read_index(path: Path) -> dict[str, str]:
    """Which file holds each tensor. The names stay inside the folder; the files may be links, as in the hub's cache."""
    index = read_json(path).get("weight_map")
    if not isinstance(index, dict) or not index or not all(isinstance(name, str) for name in index.values()):
        message = f"`{path}` has no `weight_map` from tensor names to file names"
        raise refusal("bad-index", message, "fetch it again, or delete it")
    names = set(index.values())
    limits.require_within(len(names), limits.SHARDS, f"the number of shards in `{path}`")
    for name in sorted(names):
        place = PureWindowsPath(name)  # knows both separators, and drives
        if place.anchor or ".." in place.parts or not place.parts or not name.isprintable() or len(name.encode()) > 255:
            message = f"`{path}` names {name!r}, which is not a file inside its folder"
            raise refusal("bad-index", message, "do not trust this model; its index must name plain files beside it")
    return index


def _choose_files(folder: Path, on_hub: set[str], problems: list[Problem]) -> tuple[list[str], dict[str, str]]:
    """The names of the weight files, and the index if there is one."""
    try:
        present = {path.name for path in folder.iterdir()} | on_hub
    except OSError as error:
        raise refusal("read-failed", f"cannot list `{folder}`: {error.strerror}", "check the path") from error
    for single in WEIGHT_NAMES:
        shards = _shards(present, single)
        index = read_index(folder / (single + INDEX_SUFFIX)) if single + INDEX_SUFFIX in present else {}
        names = sorted(set(index.values()))
        if single in present and single not in names:
            if any(name in present for name in names):
                message = f"`{folder}` holds two models: `{single}`, and the shards that its index names"
                hint = f"delete the older of the two; transformers would load `{single}` and ignore the shards"
                problems.append(Problem("stale-shards", message, hint))
                return names, index
            if index:
                message = f"the index in `{folder}` names shards that are gone, beside a whole `{single}`"
                problems.append(Problem("index-outdated", message, f"delete `{single}{INDEX_SUFFIX}`"))
            names, index = [single], {}
        elif shards and not index:
            names = _whole_series(folder, shards, single)
            message = f"`{folder}` has shards but no `{single}{INDEX_SUFFIX}`"
            hint = "restore the index, or write a whole folder with `qconvert dequantize`"
            problems.append(Problem("index-missing", message, hint, symptom=f"Error no file named {single}"))
        if names:
            current = {shards[name] for name in names if name in shards}
            if omitted := sorted(name for name in shards.keys() - names if shards[name] in current):
                message = f"the index in `{folder}` leaves out {fold_names(omitted)}"
                problems.append(Problem("index-mismatch", message, "delete the index, or fetch it again"))
            elif stale := sorted(shards.keys() - names):
                message = f"`{folder}` has shards left from another save: {fold_names(stale)}"
                problems.append(Problem("stale-shards", message, "delete them", "warning"))
            return names, index
    others = sorted(name for name in present if name.endswith((".safetensors", ".gguf", ".bin", ".pt", ".pth")))
    expected = "`model.safetensors`, `pytorch_model.bin`, or their shards"
    hint = "give the folder that `save_pretrained` wrote"
    raise refusal("no-weights", f"`{folder}` holds no model weights", hint, expected=expected, found=fold_names(others))


def _shards(names: Collection[str], single: str) -> dict[str, int]:
    """The names like `model-00001-of-00003.safetensors`, each with the count that it states."""
    stem, suffix = single.split(".")
    pattern = re.compile(rf"{stem}-[0-9]{{5}}-of-([0-9]{{5}})\.{suffix}")
    return {name: int(match[1]) for name in names if (match := pattern.fullmatch(name))}


def _whole_series(folder: Path, shards: dict[str, int], single: str) -> list[str]:
    count, *other_counts = set(shards.values())
    if other_counts:
        message = f"`{folder}` has shards from several saves, and no index to say which are current"
        raise refusal("stale-shards", message, "delete the older shards")
    limits.require_within(count, limits.SHARDS, f"the number of shards in `{folder}`")
    stem, suffix = single.split(".")
    return sorted({f"{stem}-{number:05}-of-{count:05}.{suffix}" for number in range(1, count + 1)} | shards.keys())


def _compare_with_index(homes: dict[str, str], index: dict[str, str]) -> list[Problem]:
    if lost := [name for name in index if name not in homes]:
        message = f"the index lists tensors that no shard holds: {fold_names(lost)}"
        return [Problem("index-mismatch", message, "the index and shards come from different saves: fetch them again")]
    if astray := [name for name, home in homes.items() if index.get(name) != home]:
        message = f"the index omits, or names the wrong shard for, {fold_names(astray)}"
        hint = "write a whole folder with `qconvert dequantize`"
        return [Problem("index-outdated", message, hint, symptom="Mismatch between weight map and model parts")]
    return []
