"""Recognizing the outputs of qconvert 0.1.0, which hold no record of their files."""

import itertools
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from qconvert.base import limits
from qconvert.base.dtypes import TORCH_NAMES
from qconvert.base.errors import Refusal
from qconvert.engine.publish.record import digest
from qconvert.formats.gguf_reader import read_gguf
from qconvert.formats.gguf_writer import RECORD_KEY
from qconvert.formats.json_file import read_json
from qconvert.formats.safetensors import read_header

_SHARD = re.compile(r"model(-\d{5}-of-\d{5})?\.safetensors")
_INDEX, _UPDATE, _CONFIG = "model.safetensors.index.json", "qconvert.update", "config.json"
_BUNDLED = ("model.gguf", "mmproj.gguf")
_DTYPE = re.compile(rb'(?<=dtype": ")(%b)(?=")' % "|".join(TORCH_NAMES.values()).encode())


def earlier_output(folder: Path, candidates: Sequence[str], side_files: Mapping[str, str]) -> list[str]:
    """The files that are certainly 0.1.0's. Most side files cannot be told from edited ones, and are not among them."""
    if _CONFIG in side_files:
        return _merged_folder(folder, candidates, side_files[_CONFIG])
    if side_files:
        # Only its Modelfile tells a bundle from a GGUF that was given the same name.
        is_bundle = all((folder / name).is_file() and digest(folder / name) == side_files[name] for name in side_files)
        candidates = [name for name in candidates if is_bundle and name in _BUNDLED]
    names: list[str] = []
    for name in candidates:
        if name not in names and (folder / name).is_file():
            names += _gguf_parts(folder / name)
    return names


def _merged_folder(folder: Path, candidates: Sequence[str], new_config: str) -> list[str]:
    shards = [name for name in candidates if _SHARD.fullmatch(name) and _has_key(folder / name, "qconvert")]
    if not shards:
        return []
    names = list(shards)
    if _has_key(folder / _UPDATE, _UPDATE):
        names.append(_UPDATE)
    with suppress(Refusal):
        files = read_json(folder / _INDEX).get("weight_map")
        if isinstance(files, dict) and set(map(str, files.values())) == set(shards):
            names.append(_INDEX)
    if _differs_only_in_dtype(folder / _CONFIG, new_config):
        names.append(_CONFIG)
    return names


def _has_key(path: Path, key: str) -> bool:
    try:
        metadata = read_header(path)[1]
    except Refusal:
        return False
    return key in metadata and RECORD_KEY not in metadata


def _differs_only_in_dtype(config: Path, wanted: str) -> bool:
    if not config.is_file() or config.stat().st_size > limits.JSON_BYTES:
        return False
    text = config.read_bytes()
    return any(digest(_DTYPE.sub(dtype.encode(), text)) == wanted for dtype in TORCH_NAMES.values())


def _gguf_parts(path: Path) -> list[str]:
    """All parts of a GGUF with merged adapters. Without adapters, 0.1.0 left no mark."""
    try:
        model = read_gguf(path)
    except Refusal:
        return []
    keys = list(model.metadata)
    # `llama-quantize` copies the mark, but moves these two keys to the end, in the other order (llama-quant.cpp).
    is_in_order = ("general.file_type", "general.quantization_version") in itertools.pairwise(keys)
    # gguf_new_metadata.py also copies it, and puts the keys that it changes last.
    is_edited = is_in_order and any(
        key.startswith(("tokenizer.", "general.")) for key in keys[keys.index("general.quantization_version") + 1 :]
    )
    is_ours = "qconvert.merged" in keys and RECORD_KEY not in keys and is_in_order and not is_edited
    return [file.path.name for file in model.files] if is_ours else []
