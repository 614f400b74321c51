"""What follows the last norm in an embedding model or a reranker: `build_pooling` in llama.cpp's llama-graph.cpp."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from qconvert.base.errors import Refusal, fold_names, refusal, show_shape
from qconvert.core import views
from qconvert.core.checkpoint import Checkpoint
from qconvert.core.tensor import Tensor
from qconvert.inputs.tokenizer import load_tokenizer
from qconvert.models.family import Architecture
from qconvert.models.gguf_map import GgufModel
from qconvert.models.schema import lacking
from qconvert.models.settings import Settings
from qconvert.models.task import Kind, Task

_POOLING_TYPES = {"mean": "MEAN", "cls": "CLS", "lasttoken": "LAST"}  # as `gguf.PoolingType` names them
# sentence-transformers once saved a flag for each mode, and now saves `pooling_mode`.
_MODE_FLAGS = {
    "pooling_mode_cls_token": "cls",
    "pooling_mode_max_tokens": "max",
    "pooling_mode_mean_tokens": "mean",
    "pooling_mode_mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "pooling_mode_weightedmean_tokens": "weightedmean",
    "pooling_mode_lasttoken": "lasttoken",
}
# Both servers normalize every vector, and dropout acts only in training.
_WRITABLE_MODULES = {
    Kind.EMBEDDING: ("Transformer", "Pooling", "Normalize", "Dropout"),
    Kind.CLASSIFIER: ("Transformer",),
    Kind.YES_NO: ("Transformer", "LogitScore"),
}
_SCORE = "score.weight"
_POSITIVE_LABELS = ("yes", "true", "relevant", "positive")


def cannot_write(message: str, check: str = "unsupported-pooling") -> Refusal:
    return refusal(check, message, "`qconvert merge` writes this model for sentence-transformers and transformers")


def backbone_config(config: Mapping[str, Any]) -> dict[str, Any]:
    """The config of a causal model with these layers. Tied, because the language head is unused and often absent."""
    plain = {key: value for key, value in config.items() if key != "is_causal"} | {"tie_word_embeddings": True}
    if isinstance(nested := config.get("text_config"), dict):
        plain["text_config"] = backbone_config(nested)
    return plain


def backbone(checkpoint: Checkpoint, task: Task) -> Checkpoint:
    """The part that a family converts."""
    if task.kind is Kind.YES_NO:
        return checkpoint
    tensors = {name: tensor for name, tensor in checkpoint.tensors.items() if name != _SCORE}
    return replace(checkpoint, config=backbone_config(checkpoint.config), tensors=tensors)


def add_pooling(checkpoint: Checkpoint, task: Task, architecture: Architecture, model: GgufModel) -> None:
    """Turn the map of `backbone(checkpoint, task)` into that of the whole model."""
    from gguf.constants import PoolingType

    if task.kind is Kind.YES_NO and not architecture.has_rank_head:
        return  # it stays a language model, whose logits give the scores
    _refuse_other_modules(task)
    language_head = model.tensors.pop("output.weight", model.tensors["token_embd.weight"])
    pooling = pooling_type(task)
    model.set("pooling_type", PoolingType[pooling].value)
    if task.kind is Kind.EMBEDDING:
        _truncate(task, model)
    else:
        if task.kind is Kind.CLASSIFIER:
            head, rows = _score_rows(checkpoint, language_head.width)
        else:
            head = language_head
            rows = _answer_rows(checkpoint, task, language_head.rows)
        model.set("classifier.output_labels", ["yes", "no"])
        model.tensors["cls.output.weight"] = _two_logits(head, rows)
    if not _is_causal(checkpoint, task):
        _attend_both_ways(architecture, model, pooling)


def _refuse_other_modules(task: Task) -> None:
    for module in task.modules:
        if module.name not in _WRITABLE_MODULES[task.kind]:
            place = f" in `{module.folder}`" if module.folder else ""
            message = f"neither llama.cpp nor Ollama applies the `{module.name}` module{place} to this family"
            raise cannot_write(message, "unsupported-module")


def pooling_type(task: Task) -> str:
    if task.kind is not Kind.EMBEDDING:
        return "RANK"
    pooling = task.module("Pooling")
    if pooling is None:
        raise cannot_write("`modules.json` has no `Pooling` module, so the model gives no single vector for a text")
    flagged = [mode for key, mode in _MODE_FLAGS.items() if pooling.values.get(key)]
    stated = pooling.values.get("pooling_mode") or flagged or "mean"
    modes = [str(mode) for mode in stated] if isinstance(stated, list) else [str(stated)]
    if len(modes) > 1 or modes[0] not in _POOLING_TYPES:
        message = f"`{pooling.file}` pools by {fold_names(modes)}; llama.cpp has one of {fold_names(_POOLING_TYPES)}"
        raise cannot_write(message)
    return _POOLING_TYPES[modes[0]]


def _truncate(task: Task, model: GgufModel) -> None:
    """A GGUF cannot shorten its vectors. Zeros in place of the dropped values give the same similarities."""
    kept = task.settings.truncate_dim
    width = model.get("embedding_length")
    if not 0 < kept < width:
        return
    mask = np.arange(width) < kept
    for name in ("output_norm.weight", "output_norm.bias"):
        if name in model.tensors:
            model.tensors[name] = views.mapped(model.tensors[name], lambda values: values * mask)
    model.notes.append(f"`truncate_dim` is {kept}, so each vector has that many values, then zeros up to {width}")


def _score_rows(checkpoint: Checkpoint, width: int) -> tuple[Tensor, list[int]]:
    """The `score` head and its rows, that of a relevant document first."""
    head = checkpoint.tensors.get(_SCORE)
    if head is None:
        raise Refusal(lacking([_SCORE]))
    if head.shape not in ((1, width), (2, width)):
        message = f"`{_SCORE}` is {show_shape(head.shape)}, and llama.cpp scores with a head of one or two labels"
        raise cannot_write(message)
    first_label = str(Settings(checkpoint.config).section("id2label", Settings).values.get("0")).lower()
    if head.rows == 2 and first_label not in _POSITIVE_LABELS:
        return head, [1, 0]
    return head, list(range(head.rows))


def _answer_rows(checkpoint: Checkpoint, task: Task, count: int) -> list[int]:
    """The id of the token that says a document is relevant, then that of any which says it is not."""
    if (score := task.module("LogitScore")) is not None:
        keys = ["true_token_id"] if score.values.get("false_token_id") is None else ["true_token_id", "false_token_id"]
        for key in keys:
            if type(score.values.get(key)) is not int or not 0 <= score.values[key] < count:
                raise score.invalid(key, f"a token's id, under {count:,}")
        return [score.values[key] for key in keys]
    pipeline = load_tokenizer(checkpoint).pipeline
    ids = pipeline.vocabulary().ids if pipeline else {}
    rows = [ids.get(answer, count) for answer in ("yes", "no")]
    if max(rows) >= count:
        message = f"`{checkpoint.label}` is named as a reranker, and its tokenizer lacks the answers `yes` and `no`"
        raise refusal("bad-tokenizer", message, "use the base model's tokenizer files")
    return rows


def _two_logits(head: Tensor, rows: list[int]) -> Tensor:
    """llama.cpp's score is the first entry of a softmax. Against a row of zeros, that is the sigmoid of one logit."""
    taken = views.take_rows(head, rows)
    return taken if len(rows) == 2 else views.concat([taken, views.zeros((1, head.width), head.dtype)])


def _is_causal(checkpoint: Checkpoint, task: Task) -> bool:
    """sentence-transformers passes its own `config_kwargs`, formerly `config_args`, over the config."""
    overrides = [task.backbone_settings.section(key, Settings) for key in ("config_kwargs", "config_args")]
    for config in (*overrides, Settings(checkpoint.text_config), Settings(checkpoint.config)):
        if config.values.get("is_causal") is not None:
            return bool(config.values["is_causal"])
    if task.kind is Kind.EMBEDDING and "AutoModel" in Settings(checkpoint.config).section("auto_map", Settings).values:
        message = "the model has code of its own, and no `is_causal` in `config.json` to say which way it attends"
        raise refusal("unsupported-family", message, "read that code, then set `is_causal` to true or false")
    return True


def _attend_both_ways(architecture: Architecture, model: GgufModel, pooling: str) -> None:
    # With last-token pooling, llama-server reuses the states of a prefix that an earlier text shared.
    if pooling not in ("MEAN", "CLS"):
        raise cannot_write("`is_causal` is false, which llama.cpp computes only with mean or CLS pooling")
    if not architecture.may_attend_both_ways:
        raise cannot_write(f"`is_causal` is false, which qconvert cannot write for a `{architecture.name}` model")
    model.set("attention.causal", False)
