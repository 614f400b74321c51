"""The record in the header of each weight file that proves which files qconvert wrote as one output.

    qconvert.output = "1 HEADER_BYTES CHECKSUM config.json:DIGEST tokenizer.json:DIGEST qconvert.update:;"

The list names the side files of a merged folder or a bundle, and is empty for a GGUF that stands alone. The checksum
covers the whole header, since `llama-quantize` and metadata editors carry unknown keys into files of their own. In a
folder it also covers the file's name, so that a copy kept under another name is no part of the output.

The text needs no escapes in JSON, so it is found in the same way in safetensors and GGUF, with no header parsed.
"""

import hashlib
import io
import os
import re
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from urllib.parse import quote, unquote

from qconvert.base import limits
from qconvert.core.plan import Plan, WeightFile
from qconvert.formats import gguf_writer, safetensors
from qconvert.formats.gguf_writer import RECORD_KEY

ANY_CONTENT = ""  # the digest of a file that is written after the headers

_VERSION = 1
_DIGITS = 32
_BLANK_SEAL = b"0" * 10 + b" " + b"0" * _DIGITS
_CHUNK_BYTES = 1 << 20
# The key comes first in the header. Its value follows after `":"` in JSON, and after a type and a length in a GGUF.
_RECORD = re.compile(
    rb"%b(?:.{3}|.{12})%d (?P<seal>(?P<size>\d{10}) [0-9a-f]{%d})(?P<files>(?: [\w%%./~-]+:[0-9a-f]*)*);"
    % (re.escape(RECORD_KEY.encode()), _VERSION, _DIGITS),
    re.DOTALL,
)


def digest(content: bytes | Path) -> str:
    """Carriage returns do not count, since git on Windows adds them at checkout."""
    hashed = hashlib.sha256()
    with io.BytesIO(content) if isinstance(content, bytes) else content.open("rb") as file:
        while chunk := file.read(_CHUNK_BYTES):
            hashed.update(chunk.replace(b"\r", b""))
    return hashed.hexdigest()[:_DIGITS]


def side_digests(plan: Plan) -> dict[str, str]:
    digests = {name: digest(content) for name, content in plan.side_files.items()}
    if plan.deferred:
        digests[plan.deferred.name] = ANY_CONTENT
    return digests


def with_record(file: WeightFile, side_files: Mapping[str, str]) -> WeightFile:
    listed = "".join(f" {quote(name, errors='surrogateescape')}:{side_files[name]}" for name in sorted(side_files))
    text = f"{_VERSION} {_BLANK_SEAL.decode()}{listed};"
    if isinstance(file, gguf_writer.GgufFile):
        file = gguf_writer.with_first_key(file, RECORD_KEY, text)
    else:
        file = safetensors.with_first_key(file, RECORD_KEY, text)
    seal = _seal(file.header, file.name if side_files else "")
    return replace(file, header=file.header.replace(_BLANK_SEAL, seal, 1))


def read_record(path: Path) -> dict[str, str] | None:
    """The digests of the side files written with this file, or None unless its header is as qconvert wrote it."""
    if not (os.path.isfile(path) and os.access(path, os.R_OK)):
        return None
    with path.open("rb") as file:
        found = _RECORD.search(file.read(_CHUNK_BYTES))
        if not found or int(found["size"]) > limits.HEADER_BYTES:
            return None
        file.seek(0)
        unsealed = file.read(int(found["size"])).replace(found["seal"], _BLANK_SEAL, 1)
    if _seal(unsealed, path.name if found["files"] else "") != found["seal"]:
        return None
    pairs = (item.split(":") for item in found["files"].decode().split())
    return {unquote(name, errors="surrogateescape"): written for name, written in pairs}


def _seal(header: bytes, name: str) -> bytes:
    hashed = hashlib.sha256(header)
    hashed.update(name.encode(errors="surrogateescape"))
    return f"{len(header):010} {hashed.hexdigest()[:_DIGITS]}".encode()
