"""Which tensors of any model are its embedding, its head, its towers and its draft layers, and whether it ties."""

import re
from collections.abc import Iterable, Mapping
from typing import Any

from qconvert.core.checkpoint import text_config
from qconvert.core.tensor import Tensor
from qconvert.models import registry
from qconvert.models.family import Trait
from qconvert.models.names import EMBEDDING_MODULES, Names

GENERATING_CLASSES = ("CausalLM", "LMHeadModel", "ConditionalGeneration", "ImageTextToText")
DRAFT_LAYER_COUNTS = ("mtp_num_hidden_layers", "num_nextn_predict_layers")

# By their plain names, the likeliest first.
_EMBEDDINGS = (
    "shared.weight",
    *(f"{module}.weight" for module in EMBEDDING_MODULES),
    "decoder.embed_tokens.weight",
    "embeddings.word_embeddings.weight",
    "embeddings.tok_embeddings.weight",
)
_OTHER_HEADS = ("output.weight", "output_layer.weight", "head.weight")  # of untied models with code of their own
_TOWER = re.compile(
    r"(model\.)?(language_model\.)?(vision_tower|audio_tower|vision_model|visual|multi_modal_projector|connector"
    r"|embed_vision|embed_audio|vision_embedder|image_newline)\b"
)
# Buffers that older versions saved, and a vision tower's pooling head.
_NEVER_USED = re.compile(r"\.(inv_freq|position_ids|cos_cached|sin_cached)$|vision_tower\.(vision_model\.)?head\.")
_DRAFT_MODULE = re.compile(r"(^|\.)(mtp|nextn)")


def class_name(config: Mapping[str, Any]) -> str:
    names = config.get("architectures")
    return str(names[0]) if isinstance(names, list) and names else ""


def generates_text(config: Mapping[str, Any]) -> bool:
    return class_name(config).endswith(GENERATING_CLASSES)


def is_headless(config: Mapping[str, Any]) -> bool:
    """Whether the class is a bare backbone."""
    return class_name(config).endswith("Model") and not generates_text(config)


def stated_count(config: Mapping[str, Any], key: str) -> int:
    """A count in the language model's config, or 0."""
    value = text_config(config).get(key)
    return max(0, value) if isinstance(value, int) else 0


def embedding_name(config: Mapping[str, Any], tensors: Mapping[str, Tensor]) -> str | None:
    """By a usual name, or else by its shape."""
    if name := _first_matrix(config, tensors, _EMBEDDINGS):
        return name
    rows = stated_count(config, "vocab_size")
    fitting = (name for name, tensor in tensors.items() if tensor.shape[:-1] == (rows,))
    return next((name for name in fitting if "emb" in name and "embed_out" not in name), None)


def usual_head_name(config: Mapping[str, Any]) -> str:
    return (registry.head_module(config) or "lm_head") + ".weight"


def head_name(config: Mapping[str, Any], tensors: Mapping[str, Tensor]) -> str | None:
    """None if no head is stored."""
    return _first_matrix(config, tensors, (usual_head_name(config), *_OTHER_HEADS))


def ties_head(config: Mapping[str, Any], *, is_head_stored: bool) -> bool:
    """What the config says. transformers still unties a stored head whose values differ.

    A multimodal model's own setting counts. In transformers 4 its language model tied itself too, and saved no head.
    """
    levels = (config, text_config(config))
    stated = [level["tie_word_embeddings"] for level in levels if "tie_word_embeddings" in level]
    if stated:
        return bool(stated[0]) if is_head_stored else any(stated)
    # transformers 4 left the key out of any config in which it was true.
    return registry.find_family(config) is None or registry.has_trait(config, Trait.TIES_HEAD)


def is_in_tower(name: str) -> bool:
    """Whether a multimodal model's weight is not its language model's."""
    return _TOWER.match(name) is not None


def is_never_used(name: str) -> bool:
    return _NEVER_USED.search(name) is not None


def draft_layer_names(config: Mapping[str, Any], names: Iterable[str]) -> list[str]:
    """The weights of multi-token prediction. They have a module of their own, or follow the last layer."""
    is_counted = any(level.get(key) for level in (config, text_config(config)) for key in DRAFT_LAYER_COUNTS)
    layers = stated_count(config, "num_hidden_layers") if is_counted else 0
    return [name for name in names if _DRAFT_MODULE.search(name) or (layers and f".layers.{layers}." in name)]


def _first_matrix(config: Mapping[str, Any], tensors: Mapping[str, Tensor], wanted: tuple[str, ...]) -> str | None:
    plain = Names((), str(config.get("model_type"))).plain
    endings = tuple(".".join(name.split(".")[-2:]) for name in wanted)
    found = {plain(name): name for name, tensor in tensors.items() if name.endswith(endings) and len(tensor.shape) == 2}
    return next((found[plain(name)] for name in wanted if plain(name) in found), None)
