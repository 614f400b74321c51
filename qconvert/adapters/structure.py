"""Adapters that were trained on another structure than the base's: repeated layers, or a classifier for a head."""

import re
from collections.abc import Sequence

from qconvert.adapters.adapter import Adapter
from qconvert.adapters.edits import MERGE_WITH_PEFT
from qconvert.adapters.working_copy import WorkingCopy
from qconvert.base.errors import refusal
from qconvert.core import views
from qconvert.core.tensor import Tensor
from qconvert.models import registry
from qconvert.models.family import Trait

_LAYER = re.compile(r"((?:^|\.)(?:layers|layer|h)\.)(\d{1,9})(?=\.)")
_LAYER_COUNTS = ("num_hidden_layers", "n_layer")

_TASK_CLASSES = {
    "SEQ_CLS": "ForSequenceClassification", "TOKEN_CLS": "ForTokenClassification",
    "QUESTION_ANS": "ForQuestionAnswering",
}  # fmt: skip
_CLASS_ENDING = re.compile(r"(For[A-Z]\w*|LMHeadModel|Model)$")
_CLASSIFIERS = ("score", "classifier", "pre_classifier", "qa_outputs", "classification_head")
_LANGUAGE_HEADS = (
    "lm_head", "cls", "proj_out", "final_logits_bias", "vocab_transform", "vocab_layer_norm", "vocab_projector",
    "lm_predictions", "mask_predictions", "discriminator_predictions",
)  # fmt: skip


def replicate_layers(model: WorkingCopy, adapters: Sequence[Adapter]) -> None:
    """PEFT's `layer_replication`: the adapter's keys number the layers of the new stack."""
    orders = [[layer for pair in each.lora_config.layer_replication for layer in range(*pair)] for each in adapters]
    order = orders[0]  # the base's layer at each place
    if any(other != order for other in orders):
        raise refusal("adapter-conflict", "the adapters differ in `layer_replication`", "merge them one at a time")
    if not order:
        return
    key = next((key for key in _LAYER_COUNTS if model.count(key)), _LAYER_COUNTS[0])
    count = model.count(key)
    if max(order) >= count:
        message = f"`layer_replication` repeats layer {max(order)}, and the base has {count} layers"
        raise refusal("adapter-shape", message, model.base_hint(adapters[0]))
    kinds = model.config.get("layer_types")
    stacks = {name[: match.start(2)] for name in model.tensors if (match := _LAYER.search(name))}
    if len(stacks) != 1 or (isinstance(kinds, list) and any(kind != kinds[0] for kind in kinds)):
        message = "`layer_replication` is merged only into a single stack of layers that are all alike"
        raise refusal("adapter-option", message, MERGE_WITH_PEFT)
    tensors: dict[str, Tensor] = {}
    for name, tensor in model.tensors.items():
        if match := _LAYER.search(name):
            places = (place for place, layer in enumerate(order) if layer == int(match[2]))
            tensors |= {f"{name[: match.start(2)]}{place}{name[match.end(2) :]}": tensor for place in places}
        else:
            tensors[name] = tensor
    model.set_tensors(tensors)
    model.set_option(key, len(order))
    if isinstance(kinds, list):
        model.set_option("layer_types", kinds[:1] * len(order))
    model.notes.append(f"the adapter repeats layers: the model has {len(order)} in place of {count}")


def fit_classifier(model: WorkingCopy, adapter: Adapter) -> list[str]:
    """Make room for a trained classifier, and let the config name the class that loads it. Returns the new names."""
    trained = {saved.name: saved.tensor for saved in adapter.edits.saved if saved.trained}
    head = {name: tensor for name, tensor in trained.items() if model.names.plain(name).split(".")[0] in _CLASSIFIERS}
    wanted = _classifier_class(model, adapter)
    if not head:
        if wanted and not any(name.split(".")[0] in _CLASSIFIERS for name in model.tensors):
            message = f"`{adapter.label}` was trained as `{wanted}`, but neither it nor the base holds the classifier"
            raise refusal("adapter-head", message, "train again with `task_type` set, so that PEFT saves the head")
        return []
    if not wanted and not all(map(model.find, head)):
        return []  # with no class to load it, the head is reported as unmatched
    if wanted and wanted != model.architecture:
        _change_class(model, adapter, wanted)
        head |= {name: tensor for name, tensor in trained.items() if "pooler." in name}
    dtype = next((tensor.dtype for tensor in model.tensors.values() if len(tensor.shape) == 2), "F32")
    added = [name for name in head if not model.find(name)]
    for name, tensor in head.items():
        if not (known := model.find(name)):
            model.add_tensor(name, views.zeros(tensor.shape, dtype))
        elif model.tensors[known].shape != tensor.shape and model.tensors[known].shape[1:] == tensor.shape[1:]:
            model.tensors[known] = views.zeros(tensor.shape, dtype)  # another number of labels
    _check_classifier_input(model, adapter, [tensor.width for tensor in head.values() if len(tensor.shape) == 2])
    labels = min((tensor.rows for tensor in head.values() if len(tensor.shape) == 2), default=0)
    known_labels = model.config.get("id2label")
    if labels and not (isinstance(known_labels, dict) and len(known_labels) == labels):
        model.config["id2label"] = {str(index): f"LABEL_{index}" for index in range(labels)}
        model.config["label2id"] = {f"LABEL_{index}": index for index in range(labels)}
        model.config.pop("num_labels", None)
        model.notes.append(f"adapters do not record label names: set the {labels} of `id2label` in `config.json`")
    return added


def add_backbone_prefix(model: WorkingCopy, adapters: Sequence[Adapter], heads: Sequence[str]) -> None:
    """A checkpoint such as GPT-2's has no `transformer.` in its names. With a head beside them, loaders need it."""
    modules = (lora.module.partition(".") for adapter in adapters for lora in adapter.edits.loras)
    usual = "transformer" if "wte.weight" in model.tensors else ""
    prefix = next((first for first, _, rest in modules if f"{rest}.weight" in model.tensors), usual)
    if prefix and not any(name.startswith((f"{prefix}.", "language_model.")) for name in model.tensors):
        model.set_tensors({name if name in heads else f"{prefix}.{name}": t for name, t in model.tensors.items()})


def _classifier_class(model: WorkingCopy, adapter: Adapter) -> str:
    if re.search(r"For\w*(Classification|QuestionAnswering|MultipleChoice)$", adapter.lora_config.model_class):
        return adapter.lora_config.model_class
    ending = _TASK_CLASSES.get(adapter.lora_config.task_type.upper().removeprefix("TASKTYPE."), "")
    if not ending or model.architecture.endswith("Classification"):
        return ending and model.architecture
    stem = _CLASS_ENDING.sub("", model.architecture) or model.model_type.title()
    return stem + ("Text" if model.model_type.endswith("_text") and not stem.endswith("Text") else "") + ending


def _change_class(model: WorkingCopy, adapter: Adapter, wanted: str) -> None:
    has_pooler = registry.has_trait(model.config, Trait.HAS_POOLER)
    pooled = has_pooler and wanted.endswith(("SequenceClassification", "MultipleChoice"))
    names = [*model.tensors, *(saved.name for saved in adapter.edits.saved)]
    if pooled and not any("pooler." in name for name in names):
        message = f"`{adapter.label}` was trained on a random `pooler` that neither it nor the base holds"
        raise refusal("adapter-head", message, 'train again with `modules_to_save=["pooler"]`')
    unused = _LANGUAGE_HEADS if pooled else (*_LANGUAGE_HEADS, "pooler")
    kept = {}
    for name, tensor in model.tensors.items():
        plain = model.names.plain(name)
        if plain.split(".")[0] not in unused and plain not in ("decoder.weight", "decoder.bias"):
            kept[name] = tensor
    model.set_tensors(kept)
    model.config["architectures"] = [wanted]
    model.notes.append(f"the adapter holds a classifier, so the model is now a `{wanted}`")


def _check_classifier_input(model: WorkingCopy, adapter: Adapter, widths: list[int]) -> None:
    hidden = model.count("word_embed_proj_dim") or model.count("hidden_size") or model.count("n_embd")
    if hidden and widths and model.architecture.endswith(tuple(_TASK_CLASSES.values())) and hidden not in widths:
        shapes = f"{widths[0]} by the adapter", f"{hidden} in the base"
        message = "the adapter does not fit the input of {}"
        model.fault("classifier", "adapter-shape", message, model.base_hint(adapter), *shapes)
