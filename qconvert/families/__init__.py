"""From a checkpoint to llama.cpp's names, layouts and metadata. Everything here is lazy and knows no storage type."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from qconvert import views
from qconvert.checkpoint import TOWER, Checkpoint
from qconvert.errors import Problem, Refusal, fold_names, refusal, refuse_errors
from qconvert.families import gemma, gemma4, gpt2, llama, phi3, pooled, qwen, qwen35, towers
from qconvert.families.config import OTHER_ROUTE, Config
from qconvert.families.draft import Draft, Family
from qconvert.families.task import read_task
from qconvert.lowrank import LowRank
from qconvert.tensor import Tensor, same_values

# By `model_type`. Mistral 3's wrapper goes by that of its language model, in `llama.MISTRAL3`.
FAMILIES = {
    "llama": llama.LLAMA, "mistral": llama.MISTRAL, "ministral": llama.MISTRAL, "mixtral": llama.MIXTRAL,
    "ministral3": llama.MINISTRAL3,
    "gemma2": gemma.GEMMA2, "gemma3": gemma.GEMMA3, "gemma3_text": gemma.GEMMA3,
    "gemma4": gemma4.GEMMA4, "gemma4_text": gemma4.GEMMA4,
    "gemma4_unified": gemma4.GEMMA4_UNIFIED, "gemma4_unified_text": gemma4.GEMMA4_UNIFIED,
    "qwen2": qwen.QWEN2, "qwen3": qwen.QWEN3, "qwen3_moe": qwen.QWEN3_MOE,
    "qwen3_5": qwen35.QWEN35, "qwen3_5_text": qwen35.QWEN35,
    "qwen3_5_moe": qwen35.QWEN35_MOE, "qwen3_5_moe_text": qwen35.QWEN35_MOE,
    "phi3": phi3.PHI3, "gpt2": gpt2.GPT2,
}  # fmt: skip
ARCHITECTURES = frozenset(family.architecture for family in FAMILIES.values())

_GENERATES = ("ForCausalLM", "ForConditionalGeneration", "LMHeadModel")
_RANKS = "ForSequenceClassification"
_DRAFT_LAYER = re.compile(r"(model\.)?mtp\.")
# Buffers that older versions saved, and SigLIP's pooling head.
_NEVER_USED = re.compile(r"\.(inv_freq|position_ids|cos_cached|sin_cached)$|vision_tower\.(vision_model\.)?head\.")


@dataclass(frozen=True)
class GgufModel:
    architecture: str
    metadata: dict[str, Any]  # the keys that start with the architecture's name, and any that override the tokenizer's
    tensors: dict[str, Tensor]
    notes: tuple[str, ...] = ()


def family_of(config: Mapping[str, Any]) -> Family:
    """Refuses whatever the config alone shows that `convert` would refuse."""
    family = _look_up(config)
    _draft_text(family, Config(pooled.backbone_config(config)), {})  # other files tell whether it has to be causal
    return family


def convert(checkpoint: Checkpoint) -> GgufModel:
    """The language model. Towers are left to `projector`."""
    family, task = _look_up(checkpoint.config), read_task(checkpoint)
    backbone = pooled.backbone(checkpoint, task) if task else checkpoint
    config, sources = Config(backbone.config), backbone.tensors
    draft = _draft_text(family, config, sources)
    rest = _left_over(draft)
    refuse_errors(draft.problems([name for name in rest if not TOWER.match(name)]))
    for name, original in draft.copies.items():
        if not same_values(sources[name], original):
            message = f"`{name}` differs from the embedding, and llama.cpp always ties the two in {family.name}"
            hint = "`qconvert merge` writes this model for transformers; for a GGUF, train with `ensure_weight_tying`"
            raise refusal("untied-head", message, hint)
    if task:
        pooled.add_pooling(checkpoint, task, family.architecture, draft)
    notes = [*config.notes(), *draft.notes]
    if any(_DRAFT_LAYER.match(name) for name in sources):
        notes.append("left out the `mtp.*` draft layer, which only speeds up decoding and which Ollama cannot load")
    adapted = _adapted(backbone)
    if unused := [name for name in adapted if name not in draft.expected and name not in rest]:
        notes.append(f"skipped the update on {fold_names(unused)}: the model never uses these weights")
    if zero := [name for name in adapted if name in rest and not _is_changed(checkpoint, name)]:
        notes.append(f"skipped the update on {fold_names(zero, 2)}: it is zero")
    return _finish(family.architecture, draft, notes)


def is_headless(config: Mapping[str, Any]) -> bool:
    """Whether the class is a bare backbone, such as `Qwen3Model`."""
    return _class_name(config).endswith("Model") and not _class_name(config).endswith(_GENERATES)


def has_projector(config: Mapping[str, Any]) -> bool:
    return _look_up(config).projector is not None and config.get("vision_config") is not None


def tower_updates(checkpoint: Checkpoint) -> list[str]:
    """The tower weights that an adapter really changed. A LoRA that no image ever reached has a zero factor."""
    in_towers = (name for name in _adapted(checkpoint) if TOWER.match(name) and not _NEVER_USED.search(name))
    return [name for name in in_towers if _is_changed(checkpoint, name)]


def projector(checkpoint: Checkpoint) -> GgufModel:
    """The towers, for the second file that llama.cpp calls `mmproj`."""
    family, config = _look_up(checkpoint.config), Config(checkpoint.config)
    if config.get("vision_config") is None:
        raise refusal("no-projector", f"`{checkpoint.label}` has no vision tower", "leave out `--mmproj`")
    if family.projector is None:
        hint = f"pass `--text-only` for the language model; for the projector, {OTHER_ROUTE} with `--mmproj`"
        raise refusal("no-projector", f"qconvert cannot write the projector of {family.name}", hint)
    draft = Draft(checkpoint.tensors)
    family.projector(config, draft, _text_config(family, config).size("hidden_size"))
    refuse_errors(draft.problems([name for name in _left_over(draft) if TOWER.match(name)]))
    draft.metadata.update(towers.image_statistics(checkpoint))
    return _finish("clip", draft, config.notes())


def tensor_problems(config: Mapping[str, Any], shapes: Mapping[str, Sequence[int]]) -> list[Problem] | None:
    """The missing, extra and misshapen among a checkpoint's unpacked tensors; None if no family knows its layout."""
    sources = {name: views.zeros(shape) for name, shape in shapes.items()}
    if not _class_name(config).endswith(_GENERATES):
        return None
    try:
        family, whole = _look_up(config), Config(config)
        draft = _draft_text(family, whole, sources)
        knows_towers = has_projector(config)
        if family.projector and knows_towers:
            family.projector(whole, draft, draft.metadata["embedding_length"])
    except Refusal:
        return None
    return draft.problems([name for name in _left_over(draft) if knows_towers or not TOWER.match(name)])


def _look_up(config: Mapping[str, Any]) -> Family:
    model_type, class_name = config.get("model_type"), _class_name(config)
    if not isinstance(model_type, str):
        raise Config(config).invalid("model_type", "a name such as `llama`")
    known: Mapping[str, Family] = FAMILIES
    if model_type == "mistral3":
        known, model_type = (
            llama.MISTRAL3,
            str(Config(config).section("text_config", {}).get("model_type") or "mistral"),
        )
    if model_type not in known:
        raise refusal("unsupported-family", f"qconvert cannot write a GGUF of a `{model_type}` model", OTHER_ROUTE)
    can_rank = known[model_type].architecture in pooled.RANKING_ARCHITECTURES and class_name.endswith(_RANKS)
    if class_name.endswith(("Classification", "QuestionAnswering")) and not can_rank:
        raise pooled.cannot_write(f"llama.cpp has no place for the head of a `{class_name}`", "unsupported-family")
    if config.get("auto_map") and class_name and not _is_standard_class(class_name, str(config["model_type"])):
        message = f"`{class_name}` has code of its own, so it may not compute what {known[model_type].name} does"
        raise refusal("unsupported-family", message, OTHER_ROUTE)
    return known[model_type]


def _is_standard_class(class_name: str, model_type: str) -> bool:
    stem = model_type.removesuffix("_text").replace("_", "")
    endings = (*_GENERATES, _RANKS, "Model")
    return class_name.replace("_", "").lower() in (stem + ending.lower() for ending in endings)


def _class_name(config: Mapping[str, Any]) -> str:
    names = config.get("architectures")
    return str(names[0]) if isinstance(names, list) and names else ""


def _text_config(family: Family, config: Config) -> Config:
    if config.values.get("text_config") is not None:
        return config.section("text_config", family.defaults)
    return Config(config.values, family.defaults, assumed=config.assumed)


def _draft_text(family: Family, config: Config, sources: Mapping[str, Tensor]) -> Draft:
    draft = Draft(sources)
    family.build(_text_config(family, config), draft)
    return draft


def _left_over(draft: Draft) -> dict[str, None]:
    """In order, the names that the draft did not take, though the model may compute with them."""
    untaken = (name for name in draft.sources if name not in draft.expected and name not in draft.unused)
    return dict.fromkeys(name for name in untaken if not _NEVER_USED.search(name) and not _DRAFT_LAYER.match(name))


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
    return before is None or not same_values(tensor.parts.base if tensor.parts else tensor, before)


def _is_zero(update: Tensor) -> bool:
    if isinstance(update, LowRank) and update.rows == update.matrix_rows:
        return not (update.left().any(axis=0) & update.right().any(axis=1)).any()
    return not any(update.read(*tile).any() for tile in update.tiles())


def _finish(architecture: str, draft: Draft, notes: list[str]) -> GgufModel:
    metadata = {f"{architecture}.{key}": value for key, value in draft.metadata.items()}
    return GgufModel(architecture, metadata, draft.tensors, tuple(notes))
