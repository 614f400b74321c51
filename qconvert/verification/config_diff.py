"""The differences between two models' configs and tokenizers."""

import json
import math
import re
from collections.abc import Iterator, Mapping
from typing import Any, Literal

import numpy as np

from qconvert.base.errors import Refusal, fold_names
from qconvert.inputs.tokenizer import read_tokenizer
from qconvert.models import rope
from qconvert.models.gguf_map import GgufModel
from qconvert.outputs.gguf import mapping
from qconvert.outputs.gguf.keys import ARCHITECTURE
from qconvert.outputs.gguf.pooled_inputs import input_fields
from qconvert.outputs.gguf.repairs import repaired
from qconvert.outputs.gguf.tokenizer_keys import gguf_metadata
from qconvert.verification import chat
from qconvert.verification.reports import ConfigDifference
from qconvert.verification.subject import Subject

# These say how, where or by what a model was saved. Stop tokens are compared with the tokenizer, wherever they stand.
_INCIDENTAL = re.compile(
    r"(^|\.)((quantization|compression)_config(\..*)?|(torch_)?dtype|(transformers|peft|unsloth)_version|use_cache"
    r"|_name_or_path|_attn_implementation\w*|inference_mode)$|^(text_config\.)?eos_token_id$"
    r"|^(general\.(?!architecture)|quantize\.|split\.|qconvert\.)"
)
_SHOWN = 60


def compare(first: Subject, second: Subject, notes: list[str]) -> list[ConfigDifference]:
    """Beside a GGUF, a folder is read as `gguf` would write it, and only the keys that both have are compared."""
    is_mixed = bool(first.gguf) != bool(second.gguf)
    is_projector = (first.role or second.role) == "projector"
    convert = mapping.projector if is_projector else mapping.language_model
    sides = [(side, convert(side.model) if side.model and is_mixed else None) for side in (first, second)]
    configs = [_config(side, converted) for side, converted in sides]
    differences = list(_differences("config", configs[0], configs[1], is_mixed))
    if incidental := [found.key for found in differences if _INCIDENTAL.search(found.key)]:
        keys = dict.fromkeys(re.sub(r"(?<=ion_config)\..*", "", key) for key in incidental)
        notes.append(f"not counted, since they only say how it was saved: {fold_names(keys)}")
    differences = [found for found in differences if not _INCIDENTAL.search(found.key)]
    if is_projector:
        return differences
    try:
        tokenizers = [_tokenizer(side, converted) for side, converted in sides]
    except Refusal as refused:
        notes.append(f"the tokenizers were not compared: {refused.problems[0].message}")
        return differences
    return differences + list(_differences("tokenizer", tokenizers[0], tokenizers[1], is_mixed))


def _config(subject: Subject, converted: GgufModel | None) -> dict[str, Any]:
    if subject.gguf:
        metadata = subject.gguf.metadata
        return {key: metadata[key] for key in metadata if not key.startswith("tokenizer.")}
    if converted:
        return {ARCHITECTURE: converted.architecture, **converted.metadata}
    owner = subject.model or subject.adapter
    flat = dict(_flatten(owner.config if owner else {}))
    config = {key: value for key, value in flat.items() if flat.get(f"text_config.{key}") != value}  # no mere copies
    # PEFT saves these from sets, in any order.
    sets = ("target_modules", "target_parameters", "modules_to_save")
    return config | {key: sorted(map(str, config[key])) for key in sets if isinstance(config.get(key), list)}


def _tokenizer(subject: Subject, converted: GgufModel | None) -> dict[str, Any]:
    if subject.gguf:
        return {key: subject.gguf.metadata[key] for key in subject.gguf.metadata if key.startswith("tokenizer.")}
    owner = subject.model or subject.adapter
    assert owner is not None
    tokenizer = read_tokenizer(owner.folder, subject.model.config if subject.model else {})
    if subject.model and converted:
        keys = gguf_metadata(tokenizer, converted.tensors["token_embd.weight"].rows)
        keys |= input_fields(subject.model, tokenizer, [])
        return repaired({ARCHITECTURE: converted.architecture, **keys, **converted.metadata})
    facts: dict[str, Any] = {**tokenizer.special_tokens, "adds BOS": tokenizer.add_bos, "adds EOS": tokenizer.add_eos}
    facts |= {f"template {name}": text for name, text in tokenizer.chat_templates.items()}
    facts |= {"stop tokens": sorted(chat.of_folder(tokenizer).stops)}
    if tokenizer.pipeline:
        vocabulary = tokenizer.pipeline.vocabulary()
        texts = {index: text for text, index in vocabulary.ids.items()}
        texts |= {index: token.text for index, token in tokenizer.added.items()}
        facts |= {
            "tokens": list(map(texts.get, range(max(texts) + 1))),
            "special tokens": [token.text for _, token in sorted(tokenizer.added.items()) if token.special],
            "merges": vocabulary.merges,
            "splitting": tokenizer.pipeline.steps,
        }
    return facts


def _flatten(config: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    # transformers 5 renamed the RoPE keys, and a config may hold both spellings.
    if "rope_parameters" not in prefix and config.keys() & {"rope_parameters", "rope_theta"}:
        parameters = rope.as_parameters(rope.read_rope(config))
        config = {**config, **dict.fromkeys(rope.KEYS), "rope_parameters": parameters}
    for key, value in config.items():
        if isinstance(value, dict):
            yield from _flatten(value, f"{prefix}{key}.")
        elif value is not None:  # null and absent mean the same
            yield prefix + key, value


def _differences(
    part: Literal["config", "tokenizer"], first: Mapping[str, Any], second: Mapping[str, Any], shared_only: bool
) -> Iterator[ConfigDifference]:
    for key in sorted(first.keys() & second.keys() if shared_only else first.keys() | second.keys()):
        a = _plain(first.get(key))
        b = _plain(second.get(key))
        if _is_same(a, b):
            continue
        if isinstance(a, list) and isinstance(b, list) and max(len(a), len(b)) > 8:
            at = _first_difference(a, b)
            shown = [f"{len(items):,} items, with {_show(items[at : at + 1])} at {at}" for items in (a, b)]
            yield ConfigDifference(part, key, shown[0], shown[1])
        elif isinstance(a, str) and isinstance(b, str) and (start := _first_difference(a, b) - 20) > 0:
            yield ConfigDifference(part, key, "..." + _show(a[start:]), "..." + _show(b[start:]))
        else:
            yield ConfigDifference(part, key, None if a is None else _show(a), None if b is None else _show(b))


def _plain(value: Any) -> Any:
    return value.tolist() if isinstance(value, np.ndarray | np.number) else value


def _is_same(a: Any, b: Any) -> bool:
    if isinstance(a, list) and isinstance(b, list):
        return a == b or (len(a) == len(b) and all(map(_is_same, a, b)))
    if isinstance(a, float) and isinstance(b, float):  # a GGUF holds float32
        return math.isclose(a, b, rel_tol=2e-7) or (math.isnan(a) and math.isnan(b))
    return bool(a == b)


def _first_difference(a: list[Any] | str, b: list[Any] | str) -> int:
    return next((at for at, pair in enumerate(zip(a, b, strict=False)) if not _is_same(*pair)), min(len(a), len(b)))


def _show(value: Any) -> str:
    text = json.dumps(value, ensure_ascii=False)
    return text if len(text) <= _SHOWN else text[: _SHOWN - 3] + "..."
