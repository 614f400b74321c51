"""The input embedding and the output head, which may be one tensor and may have been resized."""

import math

import numpy as np

from qconvert.adapters.adapter import Adapter
from qconvert.adapters.working_copy import WorkingCopy
from qconvert.base.errors import Refusal, refusal
from qconvert.core import views
from qconvert.core.dora import Term
from qconvert.core.tensor import same_end, same_values
from qconvert.models import anatomy, registry
from qconvert.models.family import Trait

_SHARED_COPIES = ("encoder.embed_tokens.weight", "decoder.embed_tokens.weight")
_RESIZED_WITH_IT = ("embed_tokens_per_layer.weight", "lm_head.bias", "predictions.bias", "vocab_projector.bias")
_MASKED_CLASSES = ("MaskedLM", "PreTraining")

KEEP_NEW_ROWS = (
    "if the trained model is still loaded, save it with `save_embedding_layers=True`; "
    'otherwise train again with `modules_to_save=["embed_tokens", "lm_head"]`'
)


class Embeddings:
    """While adapters are bound, a tied head stands in the model as a tensor of its own. `settle` then decides."""

    def __init__(self, model: WorkingCopy) -> None:
        self._model = model
        self.embedding = anatomy.embedding_name(model.config, model.tensors)
        self.rows = model.tensors[self.embedding].rows if self.embedding else 0
        plain_name = model.names.plain(self.embedding or "")
        # An encoder and a decoder use `shared` under names of their own, which some checkpoints store too.
        self.shared = plain_name == "shared.weight"
        prefix = (self.embedding or "").removesuffix("shared.weight")
        self._copies = [prefix + name for name in _SHARED_COPIES] if self.shared else []

        self.head = anatomy.head_name(model.config, model.tensors)
        self._head_stored = self.head is not None
        class_name = anatomy.class_name(model.config)
        is_encoder = class_name.endswith(_MASKED_CLASSES) or plain_name == "embeddings.word_embeddings.weight"
        self._head_unknown = is_encoder and not self.head and not registry.head_module(model.config)
        is_stated = anatomy.ties_head(model.config, is_head_stored=self._head_stored)
        has_head = not class_name or class_name.endswith(anatomy.GENERATING_CLASSES + _MASKED_CLASSES)
        self.tied = False
        if not (self.embedding and is_stated):
            return
        embedding = model.tensors[self.embedding]
        if self.head and same_end(embedding, model.tensors[self.head]):
            self.tied = True
            model.tensors[self.head] = embedding
        elif not self.head and has_head:
            self.tied = True
            head = anatomy.usual_head_name(model.config)
            self.head = f"language_model.{head}" if self.embedding.startswith("language_model.") else head
            model.add_tensor(self.head, embedding)

    def find(self, name: str) -> str | None:
        """Like `WorkingCopy.find`, but every name of a shared embedding leads to the one tensor."""
        return self.embedding if self.is_copy(name) else self._model.find(name)

    def is_copy(self, name: str) -> bool:
        return self.shared and self._model.names.plain(name) in _SHARED_COPIES

    def has_token_rows(self, name: str) -> bool:
        """Whether `resize_token_embeddings` changes this tensor's first axis."""
        sized = self._model.tensors[name].shape[:1] == (self.rows,)
        return name in (self.embedding, self.head) or (sized and name.endswith(_RESIZED_WITH_IT))

    def resize(self) -> None:
        """Bring what was not saved to the size of what was. Rows can be cut, but new ones cannot be made up."""
        model = self._model
        pair = [name for name in (self.embedding, self.head) if name]
        rows = next((model.tensors[name].rows for name in pair if model.tensors[name].rows != self.rows), self.rows)
        if rows == self.rows:
            return
        for name, tensor in model.tensors.items():
            if name.endswith("final_logits_bias") and len(tensor.shape) == 2:  # transformers extends it with zeros
                values = np.pad(tensor.array()[..., :rows], [(0, 0), (0, max(0, rows - tensor.width))])
                model.tensors[name] = views.constant(values, tensor.dtype)
            elif self.has_token_rows(name) and tensor.shape[0] < rows:
                raise unsaved_tokens(f"`{name}`", rows, tensor.shape[0])
            elif self.has_token_rows(name) and tensor.shape[0] > rows:
                model.tensors[name] = views.slice_rows(tensor, 0, rows)
        if model.count("vocab_size_per_layer_input") == self.rows:
            model.set_option("vocab_size_per_layer_input", rows)
        model.set_option("vocab_size", rows)
        model.notes.append(f"the vocabulary was resized in training, from {self.rows:,} rows to {rows:,}")

    def settle(self) -> list[str]:
        """Keep the tie if training did. Returns the names of the tensors that untying added."""
        model = self._model
        added = []
        if self.tied and self.embedding and self.head:
            if not self._are_alike(self.embedding, self.head):
                added = self._untie(self.head)
            elif not self._head_stored:
                del model.tensors[self.head]
                model.terms.pop(self.head, None)
        for name in self._copies:
            if self.embedding and (name in model.tensors or added):
                model.tensors[name] = model.tensors[self.embedding]
        return added

    def _are_alike(self, first: str, second: str) -> bool:
        ours, theirs = (self._model.terms.get(name, []) for name in (first, second))
        has_same_terms = len(ours) == len(theirs) and all(map(_is_same_term, ours, theirs))
        return has_same_terms and same_values(self._model.tensors[first], self._model.tensors[second])

    def _untie(self, head: str) -> list[str]:
        model = self._model
        if self._head_unknown:
            message = f"training untied the embedding from the head, whose name in `{model.architecture}` is unknown"
            raise refusal("adapter-tying", message, "train with `ensure_weight_tying=True`, or on an untied base")
        model.config["tie_word_embeddings"] = model.text_config["tie_word_embeddings"] = False
        if head.endswith(".decoder.weight") and (bias := model.tensors.get(head.replace("decoder.weight", "bias"))):
            model.tensors[head.replace("weight", "bias")] = bias  # BERT ties this as well
        norm = "decoder.final_layer_norm.weight"
        scaled = registry.has_trait(model.config, Trait.SCALES_TIED_HEAD)
        if scaled and model.config.get("scale_decoder_outputs", True) and (weight := model.tensors.get(norm)):
            model.tensors[norm] = views.constant(weight.array() / math.sqrt(weight.size), weight.dtype)
            model.config["scale_decoder_outputs"] = False
        model.notes.append("training made the embedding and the head differ, so they are no longer tied")
        return [head]


def _is_same_term(first: Term, second: Term) -> bool:
    if first is second or first.magnitude or second.magnitude:
        return first is second
    return first.weight == second.weight and all(map(same_values, first.factors.factors(), second.factors.factors()))


def missed_scale(model: WorkingCopy, adapter: Adapter, name: str) -> float:
    """Some embeddings scale their own output. Before 0.18, PEFT left that scale off what it added to them."""
    scaled = registry.has_trait(model.config, Trait.SCALES_EMBEDDING) or model.config.get("scale_embedding") is True
    if adapter.lora_config.peft_version or adapter.lora_config.from_mlx or not scaled:
        return 1
    if name.endswith("embed_tokens_per_layer.weight"):
        return math.sqrt(model.count("hidden_size_per_layer_input") or 1)
    return math.sqrt(model.tensors[name].width) if name.endswith("embed_tokens.weight") else 1


def missed_scale_refusal(method: str) -> Refusal:
    message = f"before 0.18, PEFT left out this model's embedding scale when it trained {method}"
    return refusal("adapter-unmergeable", message, "train again with PEFT 0.18 or later")


def unsaved_tokens(what: str, needed: int, saved: int) -> Refusal:
    message = f"training added tokens, but their rows of {what} were never saved"
    return refusal("new-tokens-unsaved", message, KEEP_NEW_ROWS, expected=f"{needed:,} rows", found=f"{saved:,}")
