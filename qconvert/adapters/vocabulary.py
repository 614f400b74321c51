"""The input embedding and the output head, which may be one tensor and may have been resized."""

import math

import numpy as np

from qconvert.adapters.adapter import Adapter
from qconvert.adapters.draft import Draft
from qconvert.base.errors import Refusal, refusal
from qconvert.core import views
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


class Vocabulary:
    """While adapters are bound, a tied head stands in the draft as a tensor of its own. `settle` then decides."""

    def __init__(self, draft: Draft) -> None:
        self._draft = draft
        self.embedding = anatomy.embedding_name(draft.config, draft.tensors)
        self.rows = draft.tensors[self.embedding].rows if self.embedding else 0
        plain_name = draft.names.plain(self.embedding or "")
        # An encoder and a decoder use `shared` under names of their own, which some checkpoints store too.
        self.shared = plain_name == "shared.weight"
        prefix = (self.embedding or "").removesuffix("shared.weight")
        self._copies = [prefix + name for name in _SHARED_COPIES] if self.shared else []

        self.head = anatomy.head_name(draft.config, draft.tensors)
        self._head_stored = self.head is not None
        class_name = anatomy.class_name(draft.config)
        is_encoder = class_name.endswith(_MASKED_CLASSES) or plain_name == "embeddings.word_embeddings.weight"
        self._head_unknown = is_encoder and not self.head and not registry.head_module(draft.config)
        is_stated = anatomy.ties_head(draft.config, is_head_stored=self._head_stored)
        has_head = not class_name or class_name.endswith(anatomy.GENERATING_CLASSES + _MASKED_CLASSES)
        self.tied = False
        if self.embedding and self.head:
            self.tied = is_stated and same_end(draft.tensors[self.embedding], draft.tensors[self.head])
        elif self.embedding and has_head and is_stated:
            self.tied = True
            head = anatomy.usual_head_name(draft.config)
            self.head = f"language_model.{head}" if self.embedding.startswith("language_model.") else head
            draft.add_tensor(self.head, draft.tensors[self.embedding])
        if self.tied and self.head and self.embedding:
            draft.tensors[self.head] = draft.tensors[self.embedding]

    def find(self, name: str) -> str | None:
        """Like `Draft.find`, but every name of a shared embedding leads to the one tensor."""
        return self.embedding if self.is_copy(name) else self._draft.find(name)

    def is_copy(self, name: str) -> bool:
        return self.shared and self._draft.names.plain(name) in _SHARED_COPIES

    def has_token_rows(self, name: str) -> bool:
        """Whether `resize_token_embeddings` changes this tensor's first axis."""
        sized = self._draft.tensors[name].shape[:1] == (self.rows,)
        return name in (self.embedding, self.head) or (sized and name.endswith(_RESIZED_WITH_IT))

    def resize(self) -> None:
        """Bring what was not saved to the size of what was. Rows can be cut, but new ones cannot be made up."""
        draft = self._draft
        pair = [name for name in (self.embedding, self.head) if name]
        rows = next((draft.tensors[name].rows for name in pair if draft.tensors[name].rows != self.rows), self.rows)
        if rows == self.rows:
            return
        for name, tensor in draft.tensors.items():
            if (
                name.endswith("final_logits_bias") and len(tensor.shape) == 2
            ):  # a buffer that transformers extends with zeros
                values = np.pad(tensor.array()[..., :rows], [(0, 0), (0, max(0, rows - tensor.width))])
                draft.tensors[name] = views.constant(values, tensor.dtype)
            elif self.has_token_rows(name) and tensor.shape[0] < rows:
                raise unsaved_tokens(f"`{name}`", rows, tensor.shape[0])
            elif self.has_token_rows(name) and tensor.shape[0] > rows:
                draft.tensors[name] = views.slice_rows(tensor, 0, rows)
        if draft.count("vocab_size_per_layer_input") == self.rows:
            draft.set_option("vocab_size_per_layer_input", rows)
        draft.set_option("vocab_size", rows)
        draft.notes.append(f"the vocabulary was resized in training, from {self.rows:,} rows to {rows:,}")

    def settle(self) -> list[str]:
        """Keep the tie if training did. Returns the names of the tensors that untying added."""
        draft, added = self._draft, []
        if self.tied and self.embedding and self.head:
            ours, theirs = draft.terms.get(self.embedding, []), draft.terms.get(self.head, [])
            alike = len(ours) == len(theirs) and all(
                a is b or (not a.magnitude and not b.magnitude and a.weight == b.weight and a.factors.equals(b.factors))
                for a, b in zip(ours, theirs, strict=True)
            )
            if not alike or not same_values(draft.tensors[self.embedding], draft.tensors[self.head]):
                added = self._untie(self.head)
            elif not self._head_stored:
                del draft.tensors[self.head]
                draft.terms.pop(self.head, None)
        for name in self._copies:
            if self.embedding and (name in draft.tensors or added):
                draft.tensors[name] = draft.tensors[self.embedding]
        return added

    def _untie(self, head: str) -> list[str]:
        draft = self._draft
        if self._head_unknown:
            message = f"training untied the embedding from the head, whose name in `{draft.architecture}` is unknown"
            raise refusal("adapter-tying", message, "train with `ensure_weight_tying=True`, or on an untied base")
        draft.config["tie_word_embeddings"] = draft.text_config["tie_word_embeddings"] = False
        if head.endswith(".decoder.weight") and (bias := draft.tensors.get(head.replace("decoder.weight", "bias"))):
            draft.tensors[head.replace("weight", "bias")] = bias  # BERT ties this as well
        norm = "decoder.final_layer_norm.weight"
        scaled = registry.has_trait(draft.config, Trait.SCALES_TIED_HEAD) and draft.config.get(
            "scale_decoder_outputs", True
        )
        if scaled and (weight := draft.tensors.get(norm)):
            draft.tensors[norm] = views.constant(weight.array() / math.sqrt(weight.size), weight.dtype)
            draft.config["scale_decoder_outputs"] = False
        draft.notes.append("training made the embedding and the head differ, so they are no longer tied")
        return [head]


def missed_scale(draft: Draft, adapter: Adapter, name: str) -> float:
    """Some embeddings scale their own output. Before 0.18, PEFT left that scale off what it added to them."""
    scaled = registry.has_trait(draft.config, Trait.SCALES_EMBEDDING) or draft.config.get("scale_embedding") is True
    if adapter.settings.peft_version != "" or not scaled:
        return 1
    if name.endswith("embed_tokens_per_layer.weight"):
        return math.sqrt(draft.count("hidden_size_per_layer_input") or 1)
    return math.sqrt(draft.tensors[name].width) if name.endswith("embed_tokens.weight") else 1


def missed_scale_refusal(method: str) -> Refusal:
    message = f"before 0.18, PEFT left out this model's embedding scale when it trained {method}"
    return refusal("adapter-unmergeable", message, "train again with PEFT 0.18 or later")


def unsaved_tokens(what: str, needed: int, saved: int) -> Refusal:
    message = f"training added tokens, but their rows of {what} were never saved"
    return refusal("new-tokens-unsaved", message, KEEP_NEW_ROWS, expected=f"{needed:,} rows", found=f"{saved:,}")
