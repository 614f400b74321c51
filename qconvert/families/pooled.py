"""What follows the last norm in an embedding model or a reranker: `build_pooling` in llama.cpp's llama-graph.cpp."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from qconvert import views
from qconvert.checkpoint import Checkpoint
from qconvert.errors import Refusal, fold_names, refusal, show_shape
from qconvert.families.config import Config
from qconvert.families.draft import Draft
from qconvert.families.task import Kind, Task
from qconvert.tensor import Tensor
from qconvert.tokenizer import load_tokenizer

MEAN, CLS, LAST, RANK = 1, 2, 3, 4  # `llama_pooling_type`
RANKING_ARCHITECTURES = ("qwen3",)  # those of ours for which llama.cpp loads `cls.output`
_BIDIRECTIONAL_ARCHITECTURES = ("llama", "mistral3", "qwen2", "qwen3", "qwen3moe")  # no local or recurrent layers

_POOLING_TYPES = {"mean": MEAN, "cls": CLS, "lasttoken": LAST}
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


def add_pooling(checkpoint: Checkpoint, task: Task, architecture: str, draft: Draft) -> None:
    """Turn the draft of `backbone(checkpoint, task)` into that of the whole model."""
    if task.kind is Kind.YES_NO and architecture not in RANKING_ARCHITECTURES:
        return  # it stays a language model, whose logits give the scores
    _refuse_other_modules(task)
    language_head = draft.tensors.pop("output.weight", draft.tensors["token_embd.weight"])
    if task.kind is Kind.EMBEDDING:
        draft.metadata["pooling_type"] = pooling_type(task)
        _truncate(task, draft)
    else:
        if task.kind is Kind.CLASSIFIER:
            head, rows = _score_rows(checkpoint, language_head.width)
        else:
            head, rows = language_head, _answer_rows(checkpoint, task, language_head.rows)
        draft.metadata["pooling_type"] = RANK
        draft.metadata["classifier.output_labels"] = ["yes", "no"]
        draft.put("cls.output.weight", _two_logits(head, rows))
    if not _is_causal(checkpoint, task):
        _attend_both_ways(architecture, draft)


def _refuse_other_modules(task: Task) -> None:
    for module in task.modules:
        if module.name not in _WRITABLE_MODULES[task.kind]:
            place = f" in `{module.folder}`" if module.folder else ""
            message = f"neither llama.cpp nor Ollama applies the `{module.name}` module{place} to this family"
            raise cannot_write(message, "unsupported-module")


def pooling_type(task: Task) -> int:
    pooling = task.module("Pooling")
    if pooling is None:
        raise cannot_write("`modules.json` has no `Pooling` module, so the model gives no single vector for a text")
    stated = pooling.get("pooling_mode") or [mode for key, mode in _MODE_FLAGS.items() if pooling.flag(key)] or "mean"
    modes = [str(mode) for mode in stated] if isinstance(stated, list) else [str(stated)]
    if len(modes) > 1 or modes[0] not in _POOLING_TYPES:
        message = f"`{pooling.file}` pools by {fold_names(modes)}; llama.cpp has one of {fold_names(_POOLING_TYPES)}"
        raise cannot_write(message)
    return _POOLING_TYPES[modes[0]]


def _truncate(task: Task, draft: Draft) -> None:
    """A GGUF cannot shorten its vectors. Zeros in place of the dropped values give the same similarities."""
    kept = task.settings.optional_size("truncate_dim")
    width = draft.metadata["embedding_length"]
    if not 0 < kept < width:
        return
    mask = np.arange(width) < kept
    for name in ("output_norm.weight", "output_norm.bias"):
        if name in draft.tensors:
            draft.tensors[name] = views.mapped(draft.tensors[name], lambda values: values * mask)
    draft.notes.append(f"`truncate_dim` is {kept}, so each vector has that many values, then zeros up to {width}")


def _score_rows(checkpoint: Checkpoint, width: int) -> tuple[Tensor, list[int]]:
    """The `score` head and its rows, that of a relevant document first."""
    head = checkpoint.tensors.get(_SCORE)
    if head is None:
        hint = "check that `config.json` and the weights come from the same model"
        raise refusal("missing-tensor", f"the checkpoint lacks `{_SCORE}`", hint)
    if head.shape not in ((1, width), (2, width)):
        message = f"`{_SCORE}` is {show_shape(head.shape)}, and llama.cpp scores with a head of one or two labels"
        raise cannot_write(message)
    first_label = str(Config(checkpoint.config).section("id2label", {}).get("0")).lower()
    if head.rows == 2 and first_label not in _POSITIVE_LABELS:
        return head, [1, 0]
    return head, list(range(head.rows))


def _answer_rows(checkpoint: Checkpoint, task: Task, count: int) -> list[int]:
    """The id of the token that says a document is relevant, then that of any which says it is not."""
    if (score := task.module("LogitScore")) is not None:
        keys = ["true_token_id"] if score.get("false_token_id") is None else ["true_token_id", "false_token_id"]
        for key in keys:
            if type(score.get(key)) is not int or not 0 <= score.get(key) < count:
                raise score.invalid(key, f"a token's id, under {count:,}")
        return [score.get(key) for key in keys]
    encoder = load_tokenizer(checkpoint).encoder
    ids = encoder.vocabulary().ids if encoder else {}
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
    overrides = [task.backbone_settings.section(key, {}) for key in ("config_kwargs", "config_args")]
    for config in (*overrides, Config(checkpoint.text_config), Config(checkpoint.config)):
        if config.get("is_causal") is not None:
            return config.flag("is_causal")
    if task.kind is Kind.EMBEDDING and "AutoModel" in Config(checkpoint.config).section("auto_map", {}).values:
        message = "the model has code of its own, and no `is_causal` in `config.json` to say which way it attends"
        raise refusal("unsupported-family", message, "read that code, then set `is_causal` to true or false")
    return True


def _attend_both_ways(architecture: str, draft: Draft) -> None:
    # With last-token pooling, llama-server reuses the states of a prefix that an earlier text shared.
    if draft.metadata["pooling_type"] not in (MEAN, CLS):
        raise cannot_write("`is_causal` is false, which llama.cpp computes only with mean or CLS pooling")
    if architecture not in _BIDIRECTIONAL_ARCHITECTURES:
        raise cannot_write(f"`is_causal` is false, which qconvert cannot write for a `{architecture}` model")
    draft.metadata["attention.causal"] = False
