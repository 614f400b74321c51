"""The golden models with one part replaced, taken through the code that interprets that part."""

import json
import os
import shutil
import struct
import tempfile
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np

import qconvert
from qconvert.adapters import update_file
from qconvert.core import views
from qconvert.core.plan import Entry
from qconvert.formats import gguf_writer
from qconvert.formats.gguf_reader import read_gguf
from qconvert.formats.safetensors import read_header
from qconvert.models.loading import open_checkpoint
from scripts.fuzz.parsers import CHAT, as_json, save_json_files, saved

GOLDEN = Path(__file__).parents[2] / "golden"
TINY = GOLDEN / "tiny"

_INDEX = "model.safetensors.index.json"
_SETTINGS = ("base/config.json", "base/generation_config.json", f"base/{_INDEX}", "adapter/adapter_config.json")


def use_settings(data: bytes, folder: Path) -> None:
    """The tiny golden model's configs and index, through one of the commands, as far as headers take it."""
    if not (folder / "base").exists():
        shutil.copytree(TINY, folder, dirs_exist_ok=True)
        (folder / "base/model.safetensors").rename(folder / "base/model-00001-of-00001.safetensors")
    if save_json_files(data, _SETTINGS, folder):
        base, adapter = folder / "base", folder / "adapter"
        writing = {"base": base, "adapters": [adapter], "output": folder / "out", "dry_run": True}
        commands = [partial(command, **writing) for command in (qconvert.merge, qconvert.gguf)]
        commands += [partial(qconvert.verify, path, quick=True) for path in (base, adapter)]
        commands += [partial(qconvert.inspect, path) for path in (base, adapter)]
        commands[len(data) % len(commands)]()


def settings_seeds() -> list[bytes]:
    files = {name: json.loads((TINY / name).read_bytes()) for name in _SETTINGS if (TINY / name).exists()}
    names = read_header(TINY / "base/model.safetensors")[0]
    files[f"base/{_INDEX}"] = {"metadata": {}, "weight_map": dict.fromkeys(names, "model-00001-of-00001.safetensors")}
    (seed,) = as_json(files)
    return [seed + b" " * count for count in range(6)]


@cache
def _tiny_gguf() -> tuple[dict[str, object], dict[str, object]]:
    """The golden model's metadata, and the type and shape of each tensor."""
    with tempfile.TemporaryDirectory() as folder:
        model = read_gguf(Path(qconvert.gguf(TINY / "base", output=Path(folder, "tiny.gguf"), threads=1).output))
        tensors = {name: [tensor.dtype, *tensor.shape] for name, tensor in model.tensors.items()}
        metadata = dict(model.metadata)
        del model  # which closes its file
    return metadata, tensors


def use_gguf_model(data: bytes, folder: Path) -> None:
    """A well-formed GGUF whose keys and tensors are any at all, through the commands that take one."""
    try:
        described = json.loads(data)
        metadata = {key: value for key, value in _tiny_gguf()[0].items() if key in _LONG_KEYS} | described["metadata"]
        tensors = described["tensors"].items()
        entries = [Entry(name, views.zeros(list(map(int, shape))), kind) for name, (kind, *shape) in tensors]
        file = gguf_writer.weight_file("model.gguf", entries, metadata)
        os.truncate(path := saved(file.header, folder / file.name), min(file.nbytes, 1 << 24))
    except (ArithmeticError, AttributeError, LookupError, RecursionError, TypeError, ValueError, struct.error):
        return  # it describes no file
    bundle = partial(qconvert.ollama, output=folder / "out", dry_run=True)
    (partial(qconvert.verify, quick=True), qconvert.inspect, bundle)[len(data) % 3](path)


_LONG_KEYS = [f"tokenizer.ggml.{name}" for name in ("tokens", "token_type", "merges")]


def gguf_model_seeds() -> list[bytes]:
    metadata, tensors = _tiny_gguf()
    (seed,) = as_json({"metadata": {k: v for k, v in metadata.items() if k not in _LONG_KEYS}, "tensors": tensors})
    return [seed + b" " * count for count in range(3)]


def use_own_template(data: bytes, folder: Path) -> None:
    """A Jinja or Go template, through the making of a Modelfile."""
    qconvert.ollama(TINY / "base", template=saved(data, folder / "template"), output=folder / "out", dry_run=True)


def own_template_seeds() -> list[bytes]:
    go = "{{ if .System }}<s>{{ .System }}{{ end }}{{ range .Messages }}{{ .Content }}<|eot_id|>{{ end }}"
    return [(TINY / "base/chat_template.jinja").read_bytes(), CHAT.encode(), go.encode()]


@cache
def _merged_files() -> dict[str, bytes]:
    with tempfile.TemporaryDirectory() as folder:
        qconvert.merge(TINY / "adapter", base=TINY / "base", output=folder, threads=1)
        return {path.name: path.read_bytes() for path in Path(folder).iterdir()}


def _split_header(file: bytes) -> tuple[Any, bytes]:
    end = 8 + int.from_bytes(file[:8], "little")
    return json.loads(file[8:end]), file[end:]


def _with_header(header: bytes, file: bytes) -> bytes:
    return struct.pack("<Q", len(header)) + header + _split_header(file)[1]


def use_update_file(data: bytes, folder: Path) -> None:
    """The record in the update file that `merge` leaves for `gguf`."""
    if not (folder / "config.json").exists():
        for name, content in _merged_files().items():
            saved(content, folder / name)
    header = _split_header(file := _merged_files()[update_file.NAME])[0]
    header["__metadata__"]["tensors"] = data.decode(errors="replace")
    saved(_with_header(json.dumps(header).encode(), file), folder / update_file.NAME)
    update_file.recall_update(open_checkpoint(folder, "merged"))


def update_file_seeds() -> list[bytes]:
    return [_split_header(_merged_files()[update_file.NAME])[0]["__metadata__"]["tensors"].encode()]


def use_packed_model(data: bytes, folder: Path) -> None:
    """A golden file of another packing, with any settings and with its tensors labelled in any way that fits."""
    try:
        described = json.loads(data)
        file = _packed_files()[described["case"]]
        header = _split_header(file)[0]
        for name, labels in described["tensors"].items():
            header[name] |= labels
        config = {"model_type": "llama"} | described["config"]
    except (AttributeError, LookupError, RecursionError, TypeError, ValueError):
        return  # it describes no model
    saved(json.dumps(config).encode(), folder / "config.json")
    saved(_with_header(json.dumps(header).encode(), file), folder / "model.safetensors")
    tensors = open_checkpoint(folder, "packed").tensors
    with np.errstate(all="ignore"):
        for name in tensors.keys() & {name.rpartition(".")[0] + ".weight" for name in described["tensors"]}:
            assert tensors[name].array().shape == tensors[name].shape


@cache
def _packed_files() -> dict[str, bytes]:
    return {path.parent.name: path.read_bytes() for path in sorted(GOLDEN.glob("packings/*/model.safetensors"))}


def packed_model_seeds() -> list[bytes]:
    seeds = []
    for case, file in _packed_files().items():
        config = json.loads((GOLDEN / "packings" / case / "config.json").read_bytes())
        settings = {key: value for key, value in config.items() if "quantization" in key or key == "model_type"}
        records = {name: record for name, record in _split_header(file)[0].items() if "up_proj" in name}
        tensors = {name: {"dtype": record["dtype"], "shape": record["shape"]} for name, record in records.items()}
        seeds += as_json({"case": case, "config": settings, "tensors": tensors})
    return seeds
