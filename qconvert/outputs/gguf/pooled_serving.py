"""Whether llama-server and Ollama give an embedding model's trained vectors, or a reranker's trained scores."""

from dataclasses import replace

from qconvert.adapters.trainers.retrieval import trained_for_retrieval
from qconvert.base.errors import refusal
from qconvert.base.warning import warn
from qconvert.core.checkpoint import Checkpoint
from qconvert.inputs.tokenizer import Tokenizer
from qconvert.models import anatomy, registry
from qconvert.models.family import Quirk
from qconvert.models.gguf_map import GgufModel
from qconvert.models.task import Kind, Task, as_generator, read_task
from qconvert.outputs.gguf import mapping, pooled, pooled_inputs
from qconvert.outputs.gguf.pooling import is_pooled


def for_serving(checkpoint: Checkpoint, model: GgufModel, tokenizer: Tokenizer) -> tuple[GgufModel, Tokenizer]:
    """The model with the keys that frame its texts, and the tokenizer without chats. A chat model is left as it is."""
    task = read_task(checkpoint)
    if task is None:
        _warn_of_unknown_pooling(checkpoint)
        return model, tokenizer
    if not is_pooled(model.architecture, model.metadata):
        message = f"llama.cpp has no rank head for a `{model.architecture}` reranker"
        hint = "`qconvert ollama` writes it as a language model, whose log-probabilities give the scores"
        raise refusal("unsupported-pooling", message, hint)
    warnings: list[str] = []
    fields = pooled_inputs.input_fields(checkpoint, tokenizer, warnings)
    for warning in warnings:
        warn(warning)
    if task.kind is Kind.EMBEDDING:
        _warn_of_lengths(task)
        if fault := _ollama_fault(model):
            warn(f"serve this file with llama-server: Ollama before 0.30 {fault}")
    plain = replace(tokenizer, chat_templates={}, add_eos=False, generation={})
    return replace(model, metadata=model.metadata | fields), plain


def for_ollama(checkpoint: Checkpoint) -> Checkpoint:
    """Refuses a model that Ollama would not run as trained. It has no rank head, and crashes on a file with one."""
    task = read_task(checkpoint)
    if task is None:
        return checkpoint
    if task.kind is Kind.CLASSIFIER:
        hint = "`qconvert gguf` writes it for `llama-server --reranking`"
        raise refusal("ollama-pooling", "Ollama cannot run a model with a `score` head", hint)
    if task.kind is Kind.YES_NO:
        warn(
            "Ollama cannot rerank, so this reranker is bundled as a language model: send its prompt with `raw` and "
            "`logprobs`, and compare the log-probabilities of its two answers"
        )
        return as_generator(checkpoint)
    if fault := _ollama_fault(mapping.language_model(checkpoint)):
        hint = "`qconvert gguf` writes it for llama-server; for a later Ollama, give that file to `qconvert ollama`"
        raise refusal("ollama-pooling", f"Ollama before 0.30 {fault}", hint)
    return checkpoint


def refuse_own_pooling(checkpoint: Checkpoint) -> None:
    """For a LoRA file, which llama.cpp runs with the pooling of the base's GGUF."""
    if _pooling(checkpoint) != _pooling(replace(checkpoint, adapter_folders=())):
        message = "the adapter's `modules.json` pools differently from the base, which a LoRA file cannot carry"
        raise refusal("adapter-only", message, "leave out `--adapter-only` to merge it into a model")


def _pooling(checkpoint: Checkpoint) -> Kind | int | None:
    task = read_task(checkpoint)
    if task is None:
        return None
    return pooled.pooling_type(task) if task.kind is Kind.EMBEDDING else task.kind


def _ollama_fault(model: GgufModel) -> str | None:
    """Completes "Ollama before 0.30 ..."."""
    architecture = model.architecture
    keys = {key.removeprefix(f"{architecture}."): value for key, value in model.metadata.items()}
    pools = registry.has_quirk(architecture, Quirk.OLLAMA_POOLS)
    if registry.has_quirk(architecture, Quirk.OLLAMA_CANNOT_EMBED):
        return f"cannot run a `{architecture}` embedding model"
    if keys.get("attention.causal") is False:
        return "ignores the model's bidirectional attention, and so gives other vectors"
    if keys["pooling_type"] != pooled.LAST and not pools:
        return f"pools every `{architecture}` model by its last token, and so gives other vectors"
    if pools and keys.get("rope.scaling.factor", 1) != 1:
        return f"ignores the RoPE scaling of a `{architecture}` embedding model, and so gives other vectors"
    return None


def _warn_of_lengths(task: Task) -> None:
    similarity = task.settings.values.get("similarity_fn_name")
    if similarity not in (None, "cosine") and all(module.name != "Normalize" for module in task.modules):
        warn(
            f"the model compares vectors by `{similarity}`, for which their lengths count: send llama-server "
            '`"embd_normalize": -1`; Ollama\'s `/api/embed` always normalizes them'
        )


def _warn_of_unknown_pooling(checkpoint: Checkpoint) -> None:
    if any(map(trained_for_retrieval, checkpoint.side_folders)) or anatomy.is_headless(checkpoint.config):
        warn(
            "this looks like an embedding model or a reranker, but no `modules.json` says how it pools, so it is "
            "written as a language model; save it with sentence-transformers to record that"
        )
