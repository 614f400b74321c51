"""Merging adapters into a checkpoint. Nothing large is read: tensors are wrapped, and computed when written."""

import math
from collections.abc import Sequence
from dataclasses import replace

from qconvert.adapters import structure
from qconvert.adapters.adapter import Adapter
from qconvert.adapters.bind import Binder
from qconvert.adapters.contents import Contents, survey, with_trained_weights
from qconvert.adapters.embeddings import Embeddings
from qconvert.adapters.record import with_record
from qconvert.adapters.replace import replace_rows, replace_tensors
from qconvert.adapters.tokens import match_tokens_to_rows
from qconvert.adapters.trained_config import apply_trained_config, match_config_to_rows
from qconvert.adapters.working_copy import WorkingCopy
from qconvert.base.errors import refusal
from qconvert.core import views
from qconvert.core.checkpoint import Checkpoint
from qconvert.core.dora import DoraMerged, DoraUpdate, Term
from qconvert.core.lowrank import Merged, total
from qconvert.core.tensor import Tensor


def merge_adapters(
    checkpoint: Checkpoint, adapters: Sequence[Adapter], weights: Sequence[float] | None = None
) -> Checkpoint:
    """Every tensor of every adapter is used, or the merge is refused. Each weight scales its adapter's updates."""
    weights = _checked(weights or [1.0] * len(adapters), len(adapters))
    if not adapters:
        return checkpoint
    metadata = with_record(checkpoint, adapters, weights)
    surveys = [survey(adapter) for adapter in adapters]
    adapters = list(map(with_trained_weights, adapters, surveys))
    model = WorkingCopy(checkpoint)
    structure.replicate_layers(model, adapters)
    settings = apply_trained_config(model, checkpoint.folder, list(zip(adapters, surveys, strict=True)))
    heads = [name for adapter in adapters for name in structure.fit_classifier(model, adapter)]

    embeddings = Embeddings(model)
    replace_tensors(model, embeddings, adapters)
    replace_rows(model, embeddings, adapters)
    embeddings.resize()
    for adapter, weight in zip(adapters, weights, strict=True):
        Binder(model, embeddings, adapter, weight).bind()
        if weight != 1 and adapter.edits.sets_values:
            model.notes.append(f"the weight scales the LoRA of `{adapter.label}`; its saved modules are taken whole")
    model.refuse_faults()
    rows = model.tensors[embeddings.embedding].rows if embeddings.embedding else 0
    if rows:
        match_config_to_rows(model, checkpoint.config, surveys, rows)
    heads += embeddings.settle()

    for name, terms in model.terms.items():
        model.tensors[name] = _merged(model.tensors[name], terms)
    if heads:
        structure.add_backbone_prefix(model, adapters, heads)
    merged = replace(
        checkpoint,
        config=model.config,
        tensors=model.tensors,
        unmerged=checkpoint.unmerged or checkpoint.tensors,
        metadata=metadata,
        files=(*checkpoint.files, *(file for adapter in adapters for file in adapter.files)),
        adapter_folders=(*checkpoint.adapter_folders, *(adapter.folder for adapter in adapters)),
        adapter_labels=(*checkpoint.adapter_labels, *(adapter.label for adapter in adapters)),
        notes=(*checkpoint.notes, *model.notes),
        trained_keys=(*checkpoint.trained_keys, *settings),
    )
    for contents in surveys:
        merged = _with_contents(merged, contents)
    return match_tokens_to_rows(merged, adapters, embeddings.rows, rows) if rows or embeddings.rows else merged


def _with_contents(merged: Checkpoint, contents: Contents) -> Checkpoint:
    *others, own = contents.places
    head = contents.value_head
    if head and merged.adapter_value_head:
        raise refusal("adapter-conflict", "more than one adapter has a value head", "keep it in only one of them")
    tokens = contents.new_tokens
    shorter, longer = sorted((merged.new_tokens, tokens), key=len)
    if longer[: len(shorter)] != shorter:
        hint = "merge only adapters that were trained with the same tokenizer"
        raise refusal("tokenizer-conflict", "the adapters' `args.json` add different tokens", hint)
    used = [*contents.trained_files, *([head.name] if head else [])]
    return replace(
        merged,
        run_folders=merged.run_folders | {own.folder: {place.folder: place.label for place in others}},
        new_tokens=longer,
        adapter_value_head=head or merged.adapter_value_head,
        notes=(*merged.notes, *(f"`{name}` of `{own.label}` is used too" for name in used)),
    )


def _checked(weights: Sequence[float], count: int) -> list[float]:
    if len(weights) != count:
        message = "the number of weights is not the number of adapters"
        hint = "give one `--weight` for each `--adapter`, in the same order, or none"
        raise refusal("adapter-weights", message, hint, expected=str(count), found=str(len(weights)))
    if not all(math.isfinite(weight) and abs(weight) < 1e30 for weight in weights):
        raise refusal("adapter-weights", "an adapter's weight is not a finite number", "give a number such as 0.5")
    return [float(weight) for weight in weights]


def _merged(base: Tensor, terms: Sequence[Term]) -> Merged:
    """A convolution's update is computed as a matrix, and viewed in the weight's shape."""
    if not any(term.magnitude for term in terms):
        update = total([term.factors.scaled(term.weight) for term in terms])
        return Merged(base, update if update.shape == base.shape else views.reshape(update, base.shape))
    change = DoraUpdate(views.reshape(base, terms[0].factors.shape), terms)
    return DoraMerged(base, change) if change.shape == base.shape else Merged(base, views.reshape(change, base.shape))
