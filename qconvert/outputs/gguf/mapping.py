"""From a checkpoint to llama.cpp's names, layouts and metadata. Everything here is lazy."""

from collections.abc import Callable, Mapping
from typing import Any

from qconvert.base.errors import fold_names, refusal, refuse_errors
from qconvert.core.checkpoint import Checkpoint
from qconvert.core.lowrank import LowRank
from qconvert.core.tensor import Tensor, base_of, same_values
from qconvert.formats.json_file import read_json
from qconvert.models import anatomy, gguf_map, registry, text_only
from qconvert.models.description import Description, describe, has_own_code
from qconvert.models.family import Family
from qconvert.models.gguf_map import GgufModel
from qconvert.models.schema import Schema
from qconvert.models.settings import Settings, unchecked
from qconvert.models.task import read_task
from qconvert.outputs.gguf import pooled

_OTHER_ROUTE = (
    "run `qconvert merge` with the same inputs, then llama.cpp's `convert_hf_to_gguf.py` on the merged folder"
)


class _ImageProcessor(Settings):
    do_normalize = unchecked()
    image_mean = unchecked()
    image_std = unchecked()


def check_config(config: Mapping[str, Any], is_text_only: bool = False) -> Family[Any]:
    """Refuses whatever the config alone shows that `language_model` would refuse."""
    if inner := _config_inside_unknown_wrapper(config):
        if not is_text_only:
            message = f"qconvert can write only the language model of a `{config.get('model_type')}` model"
            raise refusal("unsupported-family", message, f"add `--text-only`; or, for images too, {_OTHER_ROUTE}")
        config = inner
    family = _family(config)
    _map_text(describe(family, pooled.backbone_config(config), {}))  # other files tell whether it has to be causal
    return family


def language_model(checkpoint: Checkpoint) -> GgufModel:
    """Towers are left to `projector`."""
    if _config_inside_unknown_wrapper(checkpoint.config):
        checkpoint = text_only.language_model(checkpoint)
    family = _family(checkpoint.config)
    task = read_task(checkpoint)
    backbone = pooled.backbone(checkpoint, task) if task else checkpoint
    description = describe(family, backbone.config, backbone.tensors)
    model = _map_text(description)
    extra = [name for name in description.left_over() if not anatomy.is_in_tower(name)]
    refuse_errors(description.schema.problems(extra))
    copy = model.tensors.pop("output.weight", None) if family.architecture.always_ties else None
    if copy and not same_values(copy, model.tensors["token_embd.weight"]):
        message = f"`lm_head.weight` differs from the embedding, and llama.cpp always ties the two in {family.name}"
        hint = "`qconvert merge` writes this model for transformers; for a GGUF, train with `ensure_weight_tying`"
        raise refusal("untied-head", message, hint)
    if task:
        pooled.add_pooling(checkpoint, task, family.architecture, model)
    model.notes.extend(description.config.notes() + _omissions(backbone, description))
    return model


def has_projector(config: Mapping[str, Any]) -> bool:
    family = registry.find_family(config)
    return bool(family and family.towers) and config.get("vision_config") is not None


def tower_updates(checkpoint: Checkpoint) -> list[str]:
    """The tower weights that an adapter really changed. A LoRA that no image ever reached has a zero factor."""
    in_towers = (name for name in _adapted(checkpoint) if anatomy.is_in_tower(name) and not anatomy.is_never_used(name))
    return [name for name in in_towers if _is_changed(checkpoint, name)]


def projector(checkpoint: Checkpoint) -> GgufModel:
    """The towers, for the second file that llama.cpp calls `mmproj`."""
    family = _family(checkpoint.config)
    if checkpoint.config.get("vision_config") is None:
        raise refusal("no-projector", f"`{checkpoint.label}` has no vision tower", "leave out `--mmproj`")
    if not family.towers:
        hint = f"pass `--text-only` for the language model; for the projector, {_OTHER_ROUTE} with `--mmproj`"
        raise refusal("no-projector", f"qconvert cannot write the projector of {family.name}", hint)
    description = describe(family, checkpoint.config, checkpoint.tensors)
    description.config.assumed.clear()  # the language model reports its own
    whole = GgufModel("clip")
    for tower, settings, schema in description.towers():
        part = _mapped(whole.architecture, schema, tower.gguf_names, tower.to_gguf, settings)
        whole.set(f"has_{tower.sense}_encoder", True)
        whole.set(f"{tower.sense}.projection_dim", description.settings.hidden_size)
        whole.metadata.update(part.metadata)
        whole.tensors.update(part.tensors)
        whole.float_types.update(part.float_types)
    refuse_errors(description.schema.problems(list(filter(anatomy.is_in_tower, description.left_over()))))
    images = _image_processor(checkpoint)
    normalizes = images.do_normalize is not False
    whole.set("vision.image_mean", images.numbers("image_mean", 3, minimum=0) if normalizes else [0.0] * 3)
    whole.set("vision.image_std", images.numbers("image_std", 3) if normalizes else [1.0] * 3)
    whole.notes.extend(description.config.notes())
    return whole


def _config_inside_unknown_wrapper(config: Mapping[str, Any]) -> dict[str, Any] | None:
    inner = None if registry.find_family(config) else text_only.find_config(config)
    return inner if inner and registry.find_family(inner) else None


def _family(config: Mapping[str, Any]) -> Family[Any]:
    if not isinstance(config.get("model_type"), str):
        raise Settings(config).invalid("model_type", "the name of a model type")
    family = registry.find_family(config)
    if family is None:
        message = f"qconvert cannot write a GGUF of a `{config['model_type']}` model"
        raise refusal("unsupported-family", message, _OTHER_ROUTE)
    class_name = anatomy.class_name(config)
    can_rank = family.architecture.has_rank_head and class_name.endswith("ForSequenceClassification")
    if class_name.endswith(("Classification", "QuestionAnswering")) and not can_rank:
        raise pooled.cannot_write(f"llama.cpp has no place for the head of a `{class_name}`", "unsupported-family")
    if has_own_code(config):
        message = f"`{class_name}` has code of its own, so it may not compute what {family.name} does"
        raise refusal("unsupported-family", message, _OTHER_ROUTE)
    return family


def _map_text(description: Description) -> GgufModel:
    family = description.family
    return _mapped(
        family.architecture.name, description.schema, family.gguf_names, family.to_gguf, description.settings
    )


def _mapped(
    architecture: str,
    schema: Schema,
    own_names: Mapping[str, str],
    to_gguf: Callable[[Any, GgufModel], None],
    settings: Settings,
) -> GgufModel:
    names = {**gguf_map.NAMES, **own_names}
    renamed = {key: gguf_map.gguf_name(key, names) for key in schema.tensors}
    model = GgufModel(architecture, {name: schema.tensors[key] for key, name in renamed.items() if name})
    to_gguf(settings, model)  # which refuses the settings that call for tensors that llama.cpp has no name for
    if unmapped := [key for key, name in renamed.items() if not name]:
        raise refusal("unsupported-config", f"llama.cpp has no place for {fold_names(unmapped)}", _OTHER_ROUTE)
    return model


def _omissions(checkpoint: Checkpoint, description: Description) -> list[str]:
    notes = []
    if anatomy.draft_layer_names(checkpoint.config, checkpoint.tensors):
        notes.append("left out the `mtp.*` draft layer, which only speeds up decoding and which Ollama cannot load")
    outside = [name for name in _adapted(checkpoint) if name not in description.schema.shapes]
    in_towers = set(description.left_over())
    if unused := [name for name in outside if name not in in_towers]:
        notes.append(f"skipped the update on {fold_names(unused)}: the model never uses these weights")
    if zero := [name for name in outside if name in in_towers and not _is_changed(checkpoint, name)]:
        notes.append(f"skipped the update on {fold_names(zero, 2)}: it is zero")
    return notes


def _image_processor(checkpoint: Checkpoint) -> _ImageProcessor:
    """The settings that were saved last. transformers 5 nests them in the processor's file, and prefers that."""
    for folder in reversed(checkpoint.side_folders):
        nested = folder / "processor_config.json"
        alone = folder / "preprocessor_config.json"
        if nested.exists() and "image_processor" in (values := read_json(nested)):
            return Settings(values, file=nested.name).section("image_processor", _ImageProcessor)
        if alone.exists():
            return _ImageProcessor(read_json(alone), file=alone.name)
    message = f"`{checkpoint.label}` has no `preprocessor_config.json`, which says how images are normalized"
    raise refusal("missing-file", message, "copy it from the base model, or pass `--text-only`")


def _adapted(checkpoint: Checkpoint) -> list[str]:
    """The weights that an adapter added to or replaced."""
    before = checkpoint.unmerged or checkpoint.tensors
    return [name for name, tensor in checkpoint.tensors.items() if tensor.parts or tensor is not before.get(name)]


def _is_changed(checkpoint: Checkpoint, name: str) -> bool:
    tensor = checkpoint.tensors[name]
    if tensor.parts and not _is_zero(tensor.parts.update):
        return True
    if checkpoint.unmerged is None:
        return False
    before = checkpoint.unmerged.get(name)
    return before is None or not same_values(base_of(tensor), before)


def _is_zero(update: Tensor) -> bool:
    if isinstance(update, LowRank) and update.rows == update.matrix_rows:
        return not (update.left().any(axis=0) & update.right().any(axis=1)).any()
    return not any(update.read(*tile).any() for tile in update.tiles())
