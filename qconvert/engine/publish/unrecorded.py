"""Recognizing the outputs of qconvert 0.1.0, which hold no record of their files."""

import itertools
import re
import zlib
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from qconvert.base import limits
from qconvert.base.dtypes import TORCH_NAMES
from qconvert.base.errors import Refusal
from qconvert.engine.publish.record import digest
from qconvert.formats.gguf_reader import read_gguf
from qconvert.formats.gguf_writer import RECORD_KEY
from qconvert.formats.json_file import parse_object, read_json
from qconvert.formats.safetensors import read_header

_SHARD = re.compile(r"model(-\d{5}-of-\d{5})?\.safetensors")
_INDEX = "model.safetensors.index.json"
_UPDATE = "qconvert.update"
_CONFIG = "config.json"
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
    # The update file of any release says whose it is, even once the weights that listed it have been deleted.
    names = [_UPDATE] if _UPDATE in _metadata_keys(folder / _UPDATE) else []
    # 0.1.0 put its mark last. The safetensors library saves the keys that it is given in an order of its own.
    shards = [
        name for name in filter(_SHARD.fullmatch, candidates) if _metadata_keys(folder / name)[-1:] == ["qconvert"]
    ]
    if not shards or (names and _were_changed(folder, shards)):
        return names
    with suppress(Refusal):
        files = read_json(folder / _INDEX).get("weight_map")
        if isinstance(files, dict) and set(map(str, files.values())) == set(shards):
            names.append(_INDEX)
    if _differs_only_in_dtype(folder / _CONFIG, new_config):
        names.append(_CONFIG)
    return names + shards


def _were_changed(folder: Path, shards: Sequence[str]) -> bool:
    """0.1.0's update file has, as the third word on each merged tensor, the CRC-32 of its first 4096 bytes."""
    tensors = {name: tensor for shard in shards for name, tensor in read_header(folder / shard)[0].items()}
    with suppress(Refusal):  # a damaged update file says nothing of the weights
        for name, words in parse_object(read_header(folder / _UPDATE)[1].get("tensors", ""), _UPDATE).items():
            stored = tensors.get(name)
            start = stored.file.read(stored.offset, min(stored.nbytes, 4096)) if stored else b""
            if str(words).split()[2:3] != [f"{zlib.crc32(start):08x}"]:
                return True
    return False


def _metadata_keys(path: Path) -> list[str]:
    """No keys for a file that has a record: only that can speak for it."""
    try:
        metadata = read_header(path)[1]
    except Refusal:
        return []
    return [] if RECORD_KEY in metadata else list(metadata)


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
    if "qconvert.merged" not in keys or RECORD_KEY in keys:
        return []
    # Other tools copy the mark. `llama-quantize` moves these two keys to the end, in the other order (llama-quant.cpp).
    if ("general.file_type", "general.quantization_version") not in itertools.pairwise(keys):
        return []
    # gguf_new_metadata.py puts the keys that it changes last.
    later = keys[keys.index("general.quantization_version") + 1 :]
    is_edited = any(key.startswith(("tokenizer.", "general.")) for key in later)
    # `llama-gguf-split` sets the count of parts last, whether it splits or joins (gguf-split.cpp).
    is_split_again = keys[-1] == "split.count"
    return [] if is_edited or is_split_again else [file.path.name for file in model.files]
