"""Signs of training to embed or rerank, from trainers that pool and score in their own code and save none of it."""

from pathlib import Path

from qconvert.adapters.trainers.records import read_arguments

_SWIFT_TASKS = ("embedding", "generative_reranker")  # `task_type` in ms-swift's `args.json`


def trained_for_retrieval(folder: Path) -> bool:
    return (
        read_arguments(folder / "adapter_config.json").get("task_type") == "FEATURE_EXTRACTION"
        or read_arguments(folder / "args.json").get("task_type") in _SWIFT_TASKS
    )
