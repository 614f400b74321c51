"""The record of merged adapters in a checkpoint's metadata, which keeps one from being merged twice.

Each entry has the adapter's `name`, `base`, `weight` and `fingerprint`. The oldest records have no more. Others also
have a `sketch` of the update, and under `simulated` the 4-bit config that the base passed through, or null.
"""

import hashlib
import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any, TypeAlias

from qconvert.adapters import sketch
from qconvert.adapters.adapter import Adapter
from qconvert.adapters.load_in_4bit import FourBit
from qconvert.base.dtypes import TORCH_NAMES
from qconvert.base.errors import refusal
from qconvert.core.checkpoint import Checkpoint
from qconvert.formats.json_file import parse_object

KEY = "qconvert.merged"
SIMULATED = "simulated"

Entry: TypeAlias = dict[str, Any]

_HUB_ID = re.compile(r"\w[\w.-]*/[\w.-]+(@[\w./-]+)?")


def merged_adapters(metadata: Mapping[str, Any]) -> list[Entry]:
    """Oldest first, from the metadata of safetensors or of a GGUF."""
    entries = parse_object(str(metadata.get(KEY, "{}")), f"the metadata entry `{KEY}`").get("adapters")
    return [entry for entry in entries if isinstance(entry, dict)] if isinstance(entries, list) else []


def with_record(checkpoint: Checkpoint, adapters: Sequence[Adapter], weights: Sequence[float]) -> dict[str, str]:
    entries = merged_adapters(checkpoint.metadata)
    earlier = len(entries)
    for adapter, weight in zip(adapters, weights, strict=True):
        identity = fingerprint(adapter)
        known = [entry.get("fingerprint") for entry in entries]
        if identity in known[:earlier]:
            message = f"`{adapter.label}` is already merged into `{checkpoint.label}`, and would count twice"
            hint = "convert that folder without `--adapter`, or give the original base with `--base`"
            raise refusal("already-merged", message, hint)
        if identity in known:
            message = f"`{adapter.label}` has the same weights as another of the adapters given"
            raise refusal("already-merged", message, "give it once, with `--weight` if it should count more")
        entry = {"name": public_name(adapter.label), "base": public_name(checkpoint.label), "weight": weight}
        entries.append(entry | {"fingerprint": identity, "sketch": sketch.to_json(sketch.sketch(adapter))})
    return _with_entries(checkpoint.metadata, entries)


def with_simulation(checkpoint: Checkpoint, count: int, four_bit: FourBit | None) -> Checkpoint:
    """Record what the base of the last `count` adapters passed through."""
    entries = merged_adapters(checkpoint.metadata)
    for entry in entries[-count:]:
        entry[SIMULATED] = four_bit and asdict(four_bit)
    return replace(checkpoint, metadata=_with_entries(checkpoint.metadata, entries))


def _with_entries(metadata: dict[str, str], entries: list[Entry]) -> dict[str, str]:
    return metadata | {KEY: json.dumps({"adapters": entries})}


def entry_of(adapters: Sequence[Adapter], entries: Sequence[Entry]) -> Entry | None:
    """The oldest entry that is of one of these adapters."""
    identities = [fingerprint(adapter) for adapter in adapters] if entries else []
    return next((entry for entry in entries if entry.get("fingerprint") in identities), None)


def simulation(entry: Entry) -> FourBit | None:
    match entry.get(SIMULATED):
        case None:
            return None
        case {
            "quant_type": "nf4" | "fp4" as quant_type,
            "double_quant": bool(double_quant),
            "skip_modules": None | list() as skipped,
            "dtype": None | str() as dtype,
            "experts": "float" | "linear" | "unknown" as experts,
        } if dtype is None or dtype in TORCH_NAMES:
            skip_modules = None if skipped is None else tuple(map(str, skipped))
            return FourBit(quant_type, double_quant, skip_modules, dtype, experts)
    message = f"the metadata entry `{KEY}` describes its base in a way that this release does not know"
    raise refusal("base-as-trained", message, "upgrade qconvert")


def simulation_flags(metadata: Mapping[str, Any]) -> list[str]:
    """The flags that give the base of the last adapter alone."""
    entries = merged_adapters(metadata)
    four_bit = simulation(entries[-1]) if entries else None
    if not four_bit:
        return []
    flags = [f"--simulate-{four_bit.quant_type}"]
    if four_bit.double_quant:
        flags.append("--double-quant")
    return flags + [f"--skip-module={name}" for name in four_bit.skip_modules or ()]


def fingerprint(adapter: Adapter) -> str:
    """Names, shapes and the last rows of every tensor, which any training step changes. The file format is no part."""
    digest = hashlib.sha256()
    for key, tensor in sorted(adapter.tensors.items()):
        digest.update(json.dumps([key, tensor.shape]).encode())
        digest.update(tensor.read(max(0, tensor.rows - 1 - 256 // tensor.width)).tobytes())
    return digest.hexdigest()[:32]


def bare_name(label: str | None) -> str:
    """In lowercase, without the path or owner before it, and the revision after it."""
    path = str(label).partition("@")[0].rstrip("/\\")
    return re.split(r"[/\\]", path)[-1].lower()


def public_name(label: str) -> str:
    """A hub id, or a folder's own name: the path to it is private."""
    path = Path(label)
    return label if _HUB_ID.fullmatch(label) and not path.exists() else path.resolve().name
