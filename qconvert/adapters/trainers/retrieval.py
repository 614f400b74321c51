"""Signs of training to embed or rerank, from trainers that pool and score in their own code and save none of it."""

from pathlib import Path
from typing import Any

from qconvert.formats.json_file import read_json

_SWIFT_TASKS = ("embedding", "generative_reranker")  # `task_type` in ms-swift's `args.json`


def trained_for_retrieval(folder: Path) -> bool:
    return (
        _settings(folder / "adapter_config.json").get("task_type") == "FEATURE_EXTRACTION"
        or _settings(folder / "args.json").get("task_type") in _SWIFT_TASKS
    )


def _settings(path: Path) -> dict[str, Any]:
    return read_json(path) if path.is_file() else {}
