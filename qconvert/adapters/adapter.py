"""An adapter folder, read and checked as far as is possible without its base."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from qconvert.formats.json_file import read_json
from qconvert.formats.safetensors import read_header
from qconvert.formats.stored import InputFile
from qconvert.tensor import Tensor


@dataclass(frozen=True)
class Adapter:
    label: str  # the folder or hub id, as the user gave it
    folder: Path
    config: dict[str, Any]  # adapter_config.json, as plain JSON
    base: str | None  # the base that it names
    revision: str | None  # of that base
    tensors: dict[str, Tensor]  # by their keys in the file
    files: tuple[InputFile, ...]


def is_adapter(folder: Path) -> bool:
    return (folder / "adapter_config.json").is_file()


def open_adapter(folder: Path, label: str) -> Adapter:
    config = read_json(folder / "adapter_config.json")
    tensors, _ = read_header(folder / "adapter_model.safetensors")
    files = tuple({tensor.file for tensor in tensors.values()})
    base, revision = config.get("base_model_name_or_path"), config.get("revision")
    return Adapter(label, folder, config, base, revision, dict(tensors), files)
