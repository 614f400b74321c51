"""The names of a tokenizer's files, and finding files in folders from strangers."""

import io
import re
from collections.abc import Iterable, Sequence
from pathlib import Path

from qconvert.base import limits
from qconvert.base.errors import refusal
from qconvert.formats.json_file import read_bytes

CONFIG = "tokenizer_config.json"
TEMPLATE = "chat_template.jinja"
PROCESSOR_TEMPLATE = "chat_template.json"
SPECIAL_TOKENS = "special_tokens_map.json"
ADDED_TOKENS = "added_tokens.json"
TOKEN_LISTS = ("additional_special_tokens", "extra_special_tokens")  # in configs of transformers 4, and of 5

VOCABULARY_FILES = (
    "tokenizer.json", "tokenizer.model", "vocab.json", "vocab.txt", "spiece.model", "spm.model",
    "sentencepiece.model", "sentencepiece.bpe.model", "tekken.json", "tiktoken.model", "*.tiktoken",
)  # fmt: skip
VOCABULARY_PARTS = (
    "merges.txt", "bpe.codes", "dict.txt", "entity_vocab.json", "normalizer.json", "source.spm", "target.spm",
    "target_vocab.json", "tokenizer.model.v[0-9]*",
)  # fmt: skip
CONFIG_FILES = (CONFIG, SPECIAL_TOKENS, ADDED_TOKENS)
TEMPLATE_FILES = (TEMPLATE, PROCESSOR_TEMPLATE, "additional_chat_templates/*.jinja")
ALL_FILES = frozenset((*VOCABULARY_FILES, *VOCABULARY_PARTS, *CONFIG_FILES, *TEMPLATE_FILES))

_PLAIN_NAMES = {"vocab.json", "vocab.txt"}  # scripts keep their labels under these too
_MARKER = re.compile(rb"\[UNK\]|<unk>|<\|endoftext\|>")
_XET_HASH = re.compile(r"[0-9a-f]{64}")


def find(folder: Path, patterns: Iterable[str]) -> dict[str, Path]:
    """The files that match, by their names within the folder."""
    paths = [path for pattern in patterns for path in sorted(folder.glob(pattern)) if not path.name.startswith(".")]
    for path in paths:
        _refuse_foreign_link(folder, path)
    return {path.relative_to(folder).as_posix(): path for path in paths}


def find_latest(folders: Sequence[Path], patterns: Sequence[str]) -> dict[str, Path]:
    """Each file from the last folder that has it."""
    return {name: path for folder in folders for name, path in find(folder, patterns).items()}


def holds_tokenizer(folder: Path) -> bool:
    return bool(find(folder, CONFIG_FILES)) or holds_vocabulary(folder)


def holds_vocabulary(folder: Path) -> bool:
    paths = find(folder, VOCABULARY_FILES)
    is_in_doubt = paths.keys() <= _PLAIN_NAMES and not find(folder, ("merges.txt", *CONFIG_FILES))
    return any(not is_in_doubt or _MARKER.search(read_bytes(path)) for path in paths.values())


def read_text(path: Path, limit: int = limits.JSON_BYTES) -> str:
    """A text file without its BOM, and with line ends as transformers reads them."""
    try:
        return io.TextIOWrapper(io.BytesIO(read_bytes(path, limit)), "utf-8-sig").read()
    except UnicodeDecodeError as error:
        raise refusal("bad-text", f"`{path}` is not UTF-8 text", "save it again as UTF-8") from error


def _refuse_foreign_link(folder: Path, path: Path) -> None:
    """A cloned repository can link a harmless name to a private file, which would be published with the output.

    Links stay usable within the folder, into the hub cache's `blobs`, and to another folder's file of that name.
    """
    if not path.exists():
        raise refusal("read-failed", f"`{path}` is a link to nothing", "copy the real file here, or delete the link")
    target = path.resolve()
    namesake = target.name == path.name and path.parent == folder
    if not (namesake or target.is_relative_to(folder.resolve()) or _is_hub_blob(target)):
        message = f"`{path}` is a link to a file of another name outside its folder"
        raise refusal("foreign-link", message, "if you trust it, replace the link with a copy of the file")


def _is_hub_blob(path: Path) -> bool:
    """A repository's own `blobs/ETAG`, or `blobs/AB/ABCD...` in the store that all repositories of a cache share.

    huggingface_hub 2 keeps Xet files in the second (utils/_shared_blobs.py). To link to one, a stranger would have to
    know the hash of its content.
    """
    is_shared = _XET_HASH.fullmatch(path.name) is not None and path.parent.name == path.name[:2]
    return is_shared or path.parent.name == "blobs"
