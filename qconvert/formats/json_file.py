"""JSON from strangers: any encoding that editors save it in, within the limits."""

import gc
import json
import os
from pathlib import Path
from typing import Any

from qconvert.base import limits
from qconvert.base.errors import refusal
from qconvert.core.stored import InputFile

_LFS_POINTER = b"version https://git-lfs"


def read_json(path: Path) -> dict[str, Any]:
    """The object in a JSON file, or a refusal that names the file and the fault."""
    return parse_object(read_bytes(path), f"`{path}`")


def read_bytes(path: Path, limit: int = limits.JSON_BYTES) -> bytes:
    """All of a config, vocabulary or template. Zeros at its end are what a stopped download left."""
    file = open_input(path)
    limits.require_within(file.size, limit, f"the size of `{path}`")
    content = file.read(0, file.size)
    if content.endswith(bytes(8)):
        raise file.unfinished("it ends in zeros")
    return content


def parse_object(text: bytes | str, what: str, check: str = "bad-json") -> dict[str, Any]:
    """`what` names the text in a refusal, as in "the header of `model.safetensors`"."""
    hint = "correct the file, or fetch it again"
    too_deep = f"{what} nests more than {limits.NESTING} levels deep"
    try:
        value = json.loads(text)
    except ValueError as error:
        raise refusal(check, f"{what} is not valid JSON: {error}", hint) from error
    except RecursionError as error:
        raise refusal("over-limit", too_deep, hint) from error
    if not isinstance(value, dict):
        raise refusal(check, f"{what} does not hold a JSON object", hint)
    level: list[Any] = [value]
    for _ in range(limits.NESTING + 1):
        level = gc.get_referents(*level)  # all their children in one call: a tokenizer has a million
    if level:
        raise refusal("over-limit", too_deep, hint)
    return value


def open_input(path: Path) -> InputFile:
    """Open a model's file, refusing what only stands in for one."""
    if os.path.exists(path) and not os.path.isfile(path):  # opening a pipe would wait forever
        raise refusal("read-failed", f"`{path}` is not a regular file", "replace it with the real file")
    file = InputFile(path)
    if file.first_bytes(len(_LFS_POINTER)) == _LFS_POINTER:
        message = f"`{path}` is a Git LFS pointer, not the file itself"
        raise refusal("lfs-pointer", message, "run `git lfs pull` in that folder, or give the model's hub id instead")
    return file


def json_bytes(content: object) -> bytes:
    return (json.dumps(content, indent=2, ensure_ascii=False) + "\n").encode(errors="backslashreplace")
