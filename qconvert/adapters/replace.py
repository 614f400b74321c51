"""Tensors and rows that an adapter replaces outright. They come before any low-rank update."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from qconvert.adapters import health
from qconvert.adapters.adapter import Adapter
from qconvert.adapters.edits import Tokens
from qconvert.adapters.embeddings import Embeddings, missed_scale, missed_scale_refusal, unsaved_tokens
from qconvert.adapters.working_copy import WorkingCopy
from qconvert.base.dtypes import Floats
from qconvert.base.errors import refusal
from qconvert.base.memory import recent
from qconvert.core import views
from qconvert.core.tensor import Tensor, same_values

_ONE_AT_A_TIME = "keep it in only one of them, or merge one adapter and train the next on the result"


def replace_tensors(model: WorkingCopy, embeddings: Embeddings, adapters: Sequence[Adapter]) -> None:
    """A trained tensor outranks a frozen copy. Two of the same standing have to agree."""
    chosen: dict[bool, dict[str, Tensor]] = {False: {}, True: {}}
    for adapter in adapters:
        _require_saved_modules(model, embeddings, adapter)
        for trained, tensors in chosen.items():
            for name, tensor in _bind_saved(model, embeddings, adapter, trained).items():
                if not same_values(tensors.setdefault(name, tensor), tensor):
                    model.fault(name, "adapter-conflict", "the adapters hold different values for {}", _ONE_AT_A_TIME)
    retyped: dict[tuple[Tensor, str], Tensor] = {}  # so that what was one tensor stays one
    for name, tensor in (chosen[False] | chosen[True]).items():
        if name.endswith(("weight", "bias")):  # and no counter or statistic
            health.judge_replacement(model, name, tensor)
        dtype = model.tensors[name].dtype
        view = tensor if tensor.dtype == dtype else views.Computed(tensor.shape, dtype, tensor.read_into)
        model.tensors[name] = retyped.setdefault((tensor, dtype), view)


def replace_rows(model: WorkingCopy, embeddings: Embeddings, adapters: Sequence[Adapter]) -> None:
    """PEFT's trainable tokens. A tied head shares the embedding's rows unless it has its own."""
    edits: dict[str, list[Tokens]] = defaultdict(list)
    for adapter in adapters:
        own = {}
        for tokens in adapter.edits.tokens:
            if not (name := embeddings.find(f"{tokens.module}.weight")):
                model.unmatched(tokens.module, adapter)
            elif model.tensors[name].shape[1:] != (tokens.rows.width,):
                model.misshapen(name, (model.tensors[name].rows, tokens.rows.width), adapter)
            elif missed_scale(model, adapter, name) != 1:
                raise missed_scale_refusal("single tokens")
            else:
                health.judge_replacement(model, name, tokens.rows)
                own[name] = tokens
        if embeddings.tied and embeddings.head and embeddings.embedding in own:
            own.setdefault(embeddings.head, own[embeddings.embedding])
        for name, tokens in own.items():
            edits[name].append(tokens)
    built: dict[tuple[Tensor, ...], Tensor] = {}
    for name, parts in edits.items():
        base = model.tensors[name]
        model.tensors[name] = built.setdefault((base, *(part.rows for part in parts)), _with_rows(name, base, parts))


def _bind_saved(model: WorkingCopy, embeddings: Embeddings, adapter: Adapter, trained: bool) -> dict[str, Tensor]:
    bound: dict[str, Tensor] = {}
    for saved in adapter.edits.saved:
        if saved.trained != trained:
            continue
        if not (name := embeddings.find(saved.name)):
            model.unmatched(saved.name, adapter)
            continue
        shape, has = saved.tensor.shape, model.tensors[name].shape
        if shape != has and not (embeddings.has_token_rows(name) and shape and shape[1:] == has[1:]):
            model.misshapen(name, shape, adapter)
        elif not same_values(bound.setdefault(name, saved.tensor), saved.tensor):
            message = "the adapter holds different values for {}, which the model keeps as one tensor"
            model.fault(name, "adapter-tying", message, "train again with `ensure_weight_tying=True`")
    pair = [name for name in (embeddings.embedding, embeddings.head) if name]
    present = [name for name in pair if name in bound]
    # Training a copy of one side leaves the other behind, unless PEFT was told to keep the tie.
    if embeddings.tied and len(present) == 1 and (not trained or adapter.lora_config.ensure_weight_tying):
        bound |= dict.fromkeys(pair, bound[present[0]])
    return bound


def _require_saved_modules(model: WorkingCopy, embeddings: Embeddings, adapter: Adapter) -> None:
    """PEFT lists heads that the model does not have, so only a module that the base has can be missed."""
    for module in adapter.lora_config.modules_to_save:
        if any(f"{module}." in saved.name for saved in adapter.edits.saved):
            continue
        owners = [name for name in model.tensors if f".{module}." in f".{name}"]
        if owners and not (adapter.lora_config.ensure_weight_tying and embeddings.tied and owners == [embeddings.head]):
            message = f"`{adapter.label}` lists {{}} in `modules_to_save` but does not hold it, so its training is lost"
            hint = "use a checkpoint that holds it, or remove it from `modules_to_save` if it was never trained"
            model.fault(module, "adapter-incomplete", message, hint)


def _with_rows(name: str, base: Tensor, parts: Sequence[Tokens]) -> Tensor:
    indices = np.concatenate([part.indices for part in parts])
    if len(np.unique(indices)) < len(indices):
        raise refusal("adapter-conflict", f"the adapters train the same rows of `{name}`", _ONE_AT_A_TIME)
    # An unsaved resize does no harm if every new row was trained.
    rows = max(base.rows, int(indices.max()) + 1)
    new = int((indices >= base.rows).sum())
    if base.rows + new < rows:
        raise unsaved_tokens(f"`{name}`", rows, base.rows + new)
    trained = views.concat([part.rows for part in parts])

    def fill(start: int, out: Floats) -> None:
        if start < base.rows:
            base.read_into(start, out[: base.rows - start])
        inside = (indices >= start) & (indices < start + len(out))
        if inside.any():
            out[indices[inside] - start] = recent(trained, trained.array)[inside]

    return views.Computed((rows, base.width), base.dtype, fill)
