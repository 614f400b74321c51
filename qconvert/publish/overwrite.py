"""What may be replaced: never an input, and with `--force` only what qconvert could write again."""

import os
import re
from collections.abc import Collection, Hashable, Iterable, Sequence
from pathlib import Path

from qconvert.errors import Refusal, refusal
from qconvert.publish.stage import PREFIX

# Besides weights, an earlier output may hold these even if the new one does not.
_SIDE_FILE = re.compile(
    r"Modelfile|qconvert[-_.].*|model\.safetensors\.index\.json|tokenizer\.(json|model)|(spiece|sentencepiece\.bpe)\.model"
    r"|(|generation_|tokenizer_|processor_|(video_)?preprocessor_)config\.json|(special_tokens_map|added_tokens)\.json"
    r"|vocab\.(json|txt)|merges\.txt|normalizer\.json|tekken\.json|chat_template\.(json|jinja)"
    r"|additional_chat_templates/[^/]+\.jinja"
)
_LITTER = {".DS_Store", "Thumbs.db", "desktop.ini"}  # what file browsers leave
_MARK_WITHIN = 1 << 16  # a safetensors header starts with its metadata


def real(path: Path) -> Path:
    """`path` with its links followed. Unlike `Path.resolve`, this never raises on a loop."""
    return Path(os.path.realpath(path))


def contents(folder: Path) -> list[Path]:
    """What is in a folder, less our work folders and the one that every ext4 drive has."""
    paths = folder.iterdir() if folder.is_dir() else ()
    return sorted(path for path in paths if not path.name.startswith(PREFIX) and path.name != "lost+found")


def _identities(path: Path) -> set[Hashable]:
    """Two names for one file share an identity: through links, mounts, or letter case where that is ignored."""
    try:
        status = path.stat()
    except OSError:
        return set()
    return {real(path), (status.st_dev, status.st_ino)} if status.st_ino else {real(path)}


class Protected:
    """The inputs, the files that their links lead to, and every folder that holds one of those."""

    def __init__(self, inputs: Iterable[Path]) -> None:
        self._inputs: dict[Hashable, Path] = {}
        folders: set[Path] = set()
        for given in inputs:
            links = [path for path in given.iterdir() if path.is_symlink() and path.is_file()] if given.is_dir() else []
            for path in (given, *links):
                parents = {*Path(os.path.abspath(path)).parents, *real(path).parents} - folders
                folders |= parents
                for held in (path, *parents):
                    for identity in _identities(held):
                        self._inputs.setdefault(identity, given)

    def input_at(self, path: Path) -> Path | None:
        """An input that `path` is, holds or links to."""
        return next((self._inputs[identity] for identity in _identities(path) if identity in self._inputs), None)

    def refuse_overlap(self, output: Path, paths: Iterable[Path]) -> None:
        for path in paths:
            if source := self.input_at(path):
                message = f"the output `{output}` is, holds or links to the input `{source}`"
                raise refusal("output-is-input", message, "choose another output with `-o`: inputs are never replaced")


def refuse_replacing_files(output: Path, earlier: Sequence[Path], force: bool) -> None:
    for path in earlier:
        if not _is_gguf(path):
            raise _not_replaceable(output.with_name(path.name), "it is no GGUF")
    if earlier and not force:
        raise _needs_force(output.with_name(earlier[0].name))


def refuse_replacing_folder(output: Path, earlier: Sequence[Path], names: Collection[str], force: bool) -> None:
    """`earlier` is what the folder holds, and `names` what it is to hold."""
    if stranger := _stranger_among(earlier, names):
        raise _not_replaceable(output, f"qconvert did not write its `{stranger.name}`")
    if earlier and not force:
        raise _needs_force(output)


def _not_replaceable(path: Path, reason: str) -> Refusal:
    hint = "choose another output with `-o`, or move this one away: `--force` replaces only earlier outputs"
    return refusal("output-not-replaceable", f"`{path}` exists, and {reason}", hint)


def _needs_force(path: Path) -> Refusal:
    return refusal("output-exists", f"`{path}` exists", "add `--force` to replace it, or choose another with `-o`")


def _stranger_among(paths: Sequence[Path], names: Collection[str]) -> Path | None:
    """Something in an existing folder that shows it to be no earlier output."""
    waiting = [(path, path.name) for path in paths if path.name not in _LITTER and not path.name.startswith("._")]
    first, has_weights = waiting[0][0] if waiting else None, False
    while waiting:
        path, name = waiting.pop()
        if path.is_dir() and not path.is_symlink() and (inner := contents(path)):
            waiting += [(child, f"{name}/{child.name}") for child in inner]
        elif path.suffix in (".gguf", ".safetensors") and name == path.name:
            if not (_is_gguf(path) or b'"qconvert' in _start_of(path, _MARK_WITHIN)):
                return path
            has_weights = True
        elif not (path.is_dir() or name in names or _SIDE_FILE.fullmatch(name)):
            return path
    return None if has_weights else first


def _is_gguf(path: Path) -> bool:
    """An empty file counts: `mktemp` leaves one, and nothing is lost with it."""
    return path.is_file() and _start_of(path, 4) in (b"GGUF", b"")


def _start_of(path: Path, size: int) -> bytes:
    if not path.is_file():
        return b""
    with path.open("rb") as file:
        return file.read(size)
