"""Whether llama-server and Ollama give an embedding model's trained vectors, or a reranker's trained scores."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from gguf.constants import PoolingType

from qconvert.base.errors import refusal
from qconvert.base.warning import warn
from qconvert.core.checkpoint import Checkpoint
from qconvert.inputs.tokenizer import Tokenizer
from qconvert.models import registry
from qconvert.models.family import Quirk
from qconvert.models.task import Kind, Task, as_generator, is_for_retrieval, read_task
from qconvert.outputs.gguf import pooled, pooled_inputs
from qconvert.outputs.gguf.keys import ARCHITECTURE, has_quirk, is_pooled, stated


def is_reranker(metadata: Mapping[str, Any]) -> bool:
    return bool(stated(metadata, "pooling_type") == PoolingType.RANK)


def framing_keys(checkpoint: Checkpoint, metadata: Mapping[str, Any], tokenizer: Tokenizer) -> dict[str, Any]:
    """The keys that override the tokenizer's, such as an embedding model's end token. Empty for a chat model."""
    task = read_task(checkpoint)
    if task is None:
        _warn_of_unknown_pooling(checkpoint)
        return {}
    if not is_pooled(metadata):
        message = f"llama.cpp has no rank head for a `{metadata[ARCHITECTURE]}` reranker"
        hint = "`qconvert ollama` writes it as a language model, whose log-probabilities give the scores"
        raise refusal("unsupported-pooling", message, hint)
    warnings: list[str] = []
    keys = pooled_inputs.input_fields(checkpoint, tokenizer, warnings)
    for warning in warnings:
        warn(warning)
    if task.kind is Kind.EMBEDDING:
        _warn_of_lengths(task)
    return keys


def without_rank_head(checkpoint: Checkpoint) -> Checkpoint:
    """For Ollama, which has no rank head, and crashes on a file with one."""
    task = read_task(checkpoint)
    if task is None or task.kind is Kind.EMBEDDING:
        return checkpoint
    if task.kind is Kind.CLASSIFIER:
        hint = "`qconvert gguf` writes it for `llama-server --reranking`"
        raise refusal("ollama-pooling", "Ollama cannot run a model with a `score` head", hint)
    warn(
        "Ollama cannot rerank, so this reranker is bundled as a language model: send its prompt with `raw` and "
        "`logprobs`, and compare the log-probabilities of its two answers"
    )
    return as_generator(checkpoint)


def refuse_own_pooling(checkpoint: Checkpoint) -> None:
    """For a LoRA file, which llama.cpp runs with the pooling of the base's GGUF."""
    if _pooling(checkpoint) != _pooling(replace(checkpoint, adapter_folders=())):
        message = "the adapter's `modules.json` pools differently from the base, which a LoRA file cannot carry"
        raise refusal("adapter-only", message, "leave out `--adapter-only` to merge it into a model")


def _pooling(checkpoint: Checkpoint) -> tuple[Kind, str] | None:
    task = read_task(checkpoint)
    return (task.kind, pooled.pooling_type(task)) if task else None


def ollama_fault(metadata: Mapping[str, Any]) -> str | None:
    """Why an earlier Ollama does not give this embedding model's vectors. Only for an architecture that we know."""
    architecture = metadata[ARCHITECTURE]
    if not is_pooled(metadata) or is_reranker(metadata) or architecture not in registry.ARCHITECTURES:
        return None
    pools = has_quirk(metadata, Quirk.OLLAMA_POOLS)
    if has_quirk(metadata, Quirk.OLLAMA_CANNOT_EMBED):
        return f"Ollama before 0.30 cannot run a `{architecture}` embedding model"
    if stated(metadata, "attention.causal") is False:
        fault = "ignores the model's bidirectional attention"
    elif stated(metadata, "pooling_type") != PoolingType.LAST and not pools:
        fault = f"pools every `{architecture}` model by its last token"
    elif pools and stated(metadata, "rope.scaling.factor") not in (None, 1):
        fault = f"ignores the RoPE scaling of a `{architecture}` embedding model"
    else:
        return None
    return f"Ollama before 0.30 {fault}, and so gives other vectors"


def _warn_of_lengths(task: Task) -> None:
    similarity = task.settings.values.get("similarity_fn_name")
    if similarity not in (None, "cosine") and all(module.name != "Normalize" for module in task.modules):
        warn(
            f"the model compares vectors by `{similarity}`, for which their lengths count: send llama-server "
            '`"embd_normalize": -1`; Ollama\'s `/api/embed` always normalizes them'
        )


def _warn_of_unknown_pooling(checkpoint: Checkpoint) -> None:
    if is_for_retrieval(checkpoint):
        warn(
            "this looks like an embedding model or a reranker, but no `modules.json` says how it pools, so it is "
            "written as a language model; save it with sentence-transformers to record that"
        )
