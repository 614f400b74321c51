"""The record of merged adapters in a checkpoint's metadata, which keeps one from being merged twice."""

import hashlib
import json
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from qconvert.adapters.adapter import Adapter
from qconvert.checkpoint import Checkpoint
from qconvert.errors import refusal
from qconvert.formats.json_file import parse_object

KEY = "qconvert.merged"

_HUB_ID = re.compile(r"\w[\w.-]*/[\w.-]+(@[\w./-]+)?")


def merged_adapters(metadata: dict[str, str]) -> list[dict[str, Any]]:
    """Oldest first, each with its `name`, `base`, `weight` and `fingerprint`."""
    entries = parse_object(metadata.get(KEY, "{}"), f"the metadata entry `{KEY}`").get("adapters")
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
        name, base = _public_name(adapter.label), _public_name(checkpoint.label)
        entries.append({"name": name, "base": base, "weight": weight, "fingerprint": identity})
    return checkpoint.metadata | {KEY: json.dumps({"adapters": entries})}


def fingerprint(adapter: Adapter) -> str:
    """Names, shapes and the last rows of every tensor, which any training step changes. The file format is no part."""
    digest = hashlib.sha256()
    for key, tensor in sorted(adapter.tensors.items()):
        digest.update(json.dumps([key, tensor.shape]).encode())
        digest.update(tensor.read(max(0, tensor.rows - 1 - 256 // tensor.width)).tobytes())
    return digest.hexdigest()[:32]


def _public_name(label: str) -> str:
    """A hub id, or a folder's own name: the path to it is private."""
    path = Path(label)
    return label if _HUB_ID.fullmatch(label) and not path.exists() else path.resolve().name
