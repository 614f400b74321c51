"""From a name in the model that was trained to the one tensor on disk that it means."""

import re
from collections import defaultdict
from collections.abc import Collection

from qconvert.models.registry import BACKBONES

EMBEDDING_MODULES = ("embed_tokens", "wte", "embed_in", "word_embeddings", "tok_embeddings", "embeddings")

# Containers that come and go between transformers releases, between a model's classes, and in MLX.
_CONTAINERS = frozenset(("model", "language_model", "text_model", "base_model", "multimodal_embedder", "switch_glu"))
_SYNONYMS = {
    "block_sparse_moe": "mlp", "switch_mlp": "experts", "router": "gate", "embed_out": "lm_head",
    "vision_embedder": "embed_vision", "gamma": "weight", "beta": "bias",
}  # fmt: skip
_EXPERT_SYNONYMS = {"w1": "gate_proj", "w3": "up_proj", "w2": "down_proj"}
_RESPELLINGS = {
    "vision_tower.vision_model.": "vision_tower.",
    ".linear.weight": ".weight",  # Gemma 4's towers wrap each linear layer
    ".linear.bias": ".bias",
    "mlp.input_linear.weight": "mlp.experts.gate_up_proj",  # Granite
    "mlp.output_linear.weight": "mlp.experts.down_proj",
    ".gate.layer.": ".gate.",
    "predictions.decoder.bias": "predictions.bias",  # one parameter under two names
    "lm_head.decoder.bias": "lm_head.bias",
}
_RESPELLED = re.compile("|".join(map(re.escape, _RESPELLINGS)))


class Names:
    """An exact name wins. Otherwise both sides lose what is known to vary, and must then be equal in full."""

    def __init__(self, names: Collection[str], model_type: str) -> None:
        self._names = names  # live: `add` tells of a new one
        self._model_type = model_type
        self._by_plain: dict[str, list[str]] | None = None

    def matches(self, name: str) -> list[str]:
        if name in self._names:
            return [name]
        if self._by_plain is None:
            self._by_plain = defaultdict(list)
            for known in self._names:
                self.add(known)
        return self._by_plain.get(self.plain(name), [])

    def add(self, name: str) -> None:
        if self._by_plain is not None:
            self._by_plain[self.plain(name)].append(name)

    def plain(self, name: str) -> str:
        parts = [_SYNONYMS.get(part, part) for part in name.split(".") if part not in _CONTAINERS]
        if len(parts) > 1 and (parts[0] in BACKBONES or parts[0] == self._model_type):
            del parts[0]
        if "experts" in parts:
            parts = [_EXPERT_SYNONYMS.get(part, part) for part in parts]
        return _RESPELLED.sub(lambda match: _RESPELLINGS[match[0]], ".".join(parts))


def ends_with(name: str, ending: str) -> bool:
    """By whole components."""
    return name == ending or name.endswith("." + ending)
