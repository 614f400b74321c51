"""Signs of training to embed or rerank, from trainers that pool and score in their own code and save none of it."""

from dataclasses import replace

from qconvert.adapters.trainers.records import read_arguments
from qconvert.core.checkpoint import Checkpoint
from qconvert.models import task


def with_retrieval_recorded(merged: Checkpoint) -> Checkpoint:
    """In the metadata, so that a merged folder shows them too."""
    peft_tasks = [read_arguments(folder / "adapter_config.json").get("task_type") for folder in merged.adapter_folders]
    swift_tasks = [read_arguments(folder / "args.json").get("task_type") for folder in merged.side_folders]
    if "generative_reranker" in swift_tasks:
        return replace(merged, metadata=merged.metadata | {task.KEY: task.TRAINED_TO_ANSWER})
    if "embedding" in swift_tasks or "FEATURE_EXTRACTION" in peft_tasks:
        return replace(merged, metadata={task.KEY: task.TRAINED_TO_EMBED} | merged.metadata)
    return merged
