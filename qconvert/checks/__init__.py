"""The checks that answer `verify` and guard every output."""

from pathlib import Path

from qconvert.errors import Problem, fold_names


def check_folder(path: Path, quick: bool = True) -> list[Problem]:
    from qconvert.formats.safetensors import read_header

    tensors = {name: t for file in sorted(path.glob("*.safetensors")) for name, t in read_header(file)[0].items()}
    if packed := [name for name, tensor in tensors.items() if name.endswith(".weight") and tensor.dtype == "U8"]:
        return [Problem("still-packed", f"{fold_names(packed)} are still packed")]
    return []


def check_gguf(path: Path, quick: bool = True) -> list[Problem]:
    with path.open("rb") as file:
        return [] if file.read(4) == b"GGUF" else [Problem("gguf-structure", f"`{path.name}` is not a GGUF file")]


def check_bundle(path: Path, quick: bool = True) -> list[Problem]:
    return [problem for file in sorted(path.glob("*.gguf")) for problem in check_gguf(file, quick)]
