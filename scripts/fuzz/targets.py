"""What is fuzzed. A target may only succeed or raise `Refusal`."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from scripts.fuzz import models, parsers


@dataclass(frozen=True)
class Target:
    parse: Callable[[bytes, Path], object]  # also given a folder of its own to write in
    seeds: Callable[[], list[bytes]]
    is_json: bool = False  # most mutations should keep the input valid JSON


TARGETS = {
    "safetensors": Target(parsers.parse_safetensors, parsers.safetensors_seeds, is_json=True),
    "gguf": Target(parsers.parse_gguf, parsers.gguf_seeds),
    "imatrix": Target(parsers.parse_imatrix, parsers.imatrix_seeds),
    "modelfile": Target(parsers.parse_modelfile, parsers.modelfile_seeds),
    "packed-state": Target(parsers.parse_packed_state, parsers.packed_state_seeds, is_json=True),
    "sentencepiece": Target(parsers.parse_sentencepiece, parsers.sentencepiece_seeds),
    "template": Target(parsers.parse_template, parsers.template_seeds),
    "tokenizer": Target(parsers.parse_tokenizer, parsers.tokenizer_seeds, is_json=True),
    "settings": Target(models.use_settings, models.settings_seeds, is_json=True),
    "gguf-model": Target(models.use_gguf_model, models.gguf_model_seeds, is_json=True),
    "own-template": Target(models.use_own_template, models.own_template_seeds),
    "update-file": Target(models.use_update_file, models.update_file_seeds),
    "packed-model": Target(models.use_packed_model, models.packed_model_seeds, is_json=True),
}
