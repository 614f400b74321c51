"""A GGUF that another run or another tool made, as the model of a bundle."""

import re
from collections import ChainMap
from pathlib import Path
from typing import Any

from qconvert.base.errors import refusal
from qconvert.core.plan import Entry, WeightFile
from qconvert.formats.gguf_reader import Gguf
from qconvert.formats.gguf_writer import weight_file
from qconvert.formats.sentencepiece_file import CONTROL, USER_DEFINED
from qconvert.models import registry
from qconvert.models.family import Quirk
from qconvert.outputs.gguf import mix
from qconvert.outputs.gguf.engine_keys import own_spellings
from qconvert.outputs.gguf.longrope import with_one_table
from qconvert.outputs.gguf.token_types import visible_tags, whole_markers, whole_runs
from qconvert.outputs.gguf.tokenizer_keys import adds_bos_unasked
from qconvert.outputs.ollama.chat import Chat, Vocabulary
from qconvert.outputs.ollama.stops import listed_stops

ADD_BOS, ADD_EOS = "tokenizer.ggml.add_bos_token", "tokenizer.ggml.add_eos_token"
TEMPLATE = "tokenizer.chat_template"
_TEMPLATE_KEYS = {"default": TEMPLATE, "tool_use": f"{TEMPLATE}.tool_use"}
_SAMPLING = {
    "temp": "temperature",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "penalty_repeat": "repetition_penalty",
}
_BLOCK = re.compile(r"blk\.(\d{1,9})\.")


class ExistingModel:
    def __init__(self, gguf: Gguf, path: Path) -> None:
        self.gguf = gguf
        self.architecture = self._value("general.architecture", str, "")
        self.tokens = self._value("tokenizer.ggml.tokens", list, [])
        is_text = self.architecture and self.tokens and isinstance(self.tokens[0], str)
        if not (is_text and gguf.tensors and self._value("general.type", str, "model") == "model"):
            hint = "give the language model's GGUF; a projector, an adapter or a vocabulary cannot run alone"
            raise refusal("gguf-not-model", f"`{path}` is not a whole language model", hint)
        for key in ("token_type", "scores"):
            self._value(f"tokenizer.ggml.{key}", list, [], of=(int, float))

    def _value(self, key: str, kind: type, absent: Any, of: tuple[type, ...] = (object,)) -> Any:
        value = self.gguf.metadata.get(key, absent)
        if not isinstance(value, kind) or (isinstance(value, list) and value and not isinstance(value[0], of)):
            raise refusal("gguf-metadata", f"`{key}` has the wrong type", "`qconvert verify` lists the file's faults")
        return value

    def _token(self, index: object) -> str:
        return str(self.tokens[index]) if isinstance(index, int) and 0 <= index < len(self.tokens) else ""

    def _special(self, role: str) -> str:
        return self._token(self._value(f"tokenizer.ggml.{role}_token_id", int, -1))

    @property
    def outtype(self) -> str:
        """Empty if it is none that qconvert writes."""
        number = self._value("general.file_type", int, -1)
        return next((name for name, (_, file_type) in mix.OUTTYPES.items() if file_type == number), "")

    @property
    def templates(self) -> dict[str, str]:
        return {name: text for name, key in _TEMPLATE_KEYS.items() if (text := self._value(key, str, ""))}

    @property
    def special_tokens(self) -> dict[str, str]:
        roles = {"bos_token": "bos", "eos_token": "eos", "unk_token": "unknown", "pad_token": "padding"}
        return {name: text for name, role in roles.items() if (text := self._special(role))}

    @property
    def stops(self) -> list[str]:
        listed = map(self._token, self._value("tokenizer.ggml.eos_token_ids", list, []))
        return list(filter(None, [*map(self._special, ("eot", "eos", "eom")), *listed]))

    @property
    def vocabulary(self) -> Vocabulary:
        types = self._value("tokenizer.ggml.token_type", list, [])
        markers = [token for token, kind in zip(self.tokens, types, strict=False) if kind in (CONTROL, USER_DEFINED)]
        usual = adds_bos_unasked(self.gguf.metadata)
        return Vocabulary(self.special_tokens, self._value(ADD_BOS, bool, usual), markers)

    @property
    def generation(self) -> dict[str, Any]:
        keys = {name: f"general.sampling.{key}" for key, name in _SAMPLING.items()}
        return {name: self.gguf.metadata[key] for name, key in keys.items() if key in self.gguf.metadata}

    def copy(
        self, name: str, chat: Chat | None, templates: dict[str, str], num_ctx: int | None
    ) -> tuple[WeightFile, list[str]]:
        """The same weights in one file that Ollama runs right, and what was repaired."""
        metadata: dict[str, Any] = dict(self.gguf.metadata.encoded)
        notes = []
        flags = ((ADD_BOS, chat.adds_bos, None), (ADD_EOS, False, False)) if chat else ()
        for key, wanted, absent in flags:
            if self.gguf.metadata.get(key, absent) is not wanted:
                metadata[key] = wanted
                notes.append(f"`{key}` is set to {str(wanted).lower()} in the copy, so that prompts are as in training")
        repaired = ChainMap[str, Any]({}, self.gguf.metadata)  # type: ignore[arg-type]

        def repair(keys: dict[str, Any], note: str) -> None:
            if keys:
                repaired.update(keys)
                notes.append(note)

        repair(
            whole_runs(repaired),
            "runs of white space are ordinary tokens in the copy, or Ollama 0.24 would cut them up",
        )
        repair(
            whole_markers(repaired, templates.values()),
            "the chat template's markers were ordinary tokens, and are matched whole in the copy",
        )
        repair(own_spellings(repaired), "the copy also has its position settings under the keys that Ollama 0.24 reads")
        if chat:
            repair(
                visible_tags(repaired, chat.thinking_tags),
                "the thinking tags are not control tokens in the copy, or Ollama from 0.30 would not see them",
            )
            repair(
                listed_stops(repaired), "the copy lists the tokens at which llama.cpp stops, so that Ollama does too"
            )
            templates = chat.embed(templates)
        metadata |= repaired.maps[0]
        if templates != self.templates:
            metadata = {key: value for key, value in metadata.items() if not key.startswith(TEMPLATE)}
            metadata |= {_TEMPLATE_KEYS[name]: text for name, text in templates.items()}
        rope_keys, tensors = with_one_table(self.architecture, self.gguf.metadata, self.gguf.tensors, num_ctx)
        if rope_keys:
            metadata |= rope_keys
            notes.append("the copy keeps one of LongRoPE's two tables, since Ollama 0.24 cannot load both")
        count_key, mtp_key = (f"{self.architecture}.{key}" for key in ("block_count", "nextn_predict_layers"))
        refuses_mtp = registry.has_quirk(self.architecture, Quirk.OLLAMA_LOADS_NO_DRAFT_LAYER)
        if refuses_mtp and (mtp := self._value(mtp_key, int, 0)):
            count = self._value(count_key, int, 0)
            tensors = {n: t for n, t in tensors.items() if not (at := _BLOCK.match(n)) or int(at[1]) < count - mtp}
            per_layer = [k for k, v in self.gguf.metadata.encoded.items() if v.count == count and _is_per_layer(k)]
            metadata |= {key: self.gguf.metadata[key][: count - mtp] for key in per_layer} | {count_key: count - mtp}
            del metadata[mtp_key]
            notes.append("the MTP layer is left out of the copy, since Ollama 0.24 cannot load it")
        return weight_file(
            name, [Entry(n, tensor, tensor.dtype) for n, tensor in tensors.items()], metadata, self.outtype or "copy"
        ), notes


def _is_per_layer(key: str) -> bool:
    return key.endswith((".head_count", ".head_count_kv", ".feed_forward_length", ".recurrent_layers"))
