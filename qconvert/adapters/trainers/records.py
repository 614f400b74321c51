"""Changes to the context and the vocabulary that a trainer records only in files of its own."""

import math
from pathlib import Path
from typing import Any

from qconvert.adapters.adapter import Adapter
from qconvert.adapters.contents import Contents
from qconvert.base.errors import Refusal, refusal
from qconvert.base.warning import warn
from qconvert.formats.json_file import parse_object, read_json
from qconvert.formats.yaml_file import parse_yaml
from qconvert.inputs.tokenizer import files
from qconvert.models.rope import FULL, KEYS, read_rope, write_rope

_LENGTH = "max_position_embeddings"
_ORIGINAL_LENGTH = "original_max_position_embeddings"
_NO_LIMIT = 10**9  # transformers saves 1e30 for a tokenizer without a length
_SAVE_CONFIG = "save the trained model's config beside the adapter, with `model.config.save_pretrained`"

# unsloth/models/loader.py gives these to `FastLlamaModel`, which stretches RoPE. Whether Gemma's rotary embedding
# obeys depends on the release.
_UNSLOTH_STRETCHES = ("llama", "mistral", "qwen2", "qwen3", "qwen3_moe")
_UNSLOTH_MAY_STRETCH = ("gemma", "gemma2")


def apply_records(config: dict[str, Any], base: Path, adapter: Adapter, contents: Contents) -> None:
    """Edit the language model's config as the trainer did when it loaded the base."""
    if path := contents.find("args.json"):
        _apply_swift(config, path)
    if recorded := _llama_factory_settings(contents):
        _apply_llama_factory(config, *recorded)
    _apply_tokenizer_length(config, base, adapter, contents, is_explained=recorded is not None)


def new_tokens(contents: Contents) -> list[str]:
    """ms-swift saves no tokenizer with an adapter, and adds these whenever it loads one (swift/model/register.py)."""
    path = contents.find("args.json")
    tokens = path and read_json(path).get("new_special_tokens")
    if not tokens:
        return []
    if not isinstance(tokens, list) or not all(isinstance(text, str) and text for text in tokens):
        raise refusal("bad-config", f"`new_special_tokens` in `{path}` is not a list of tokens", "correct the file")
    return tokens


def is_ppo(contents: Contents) -> bool:
    """LLaMA-Factory saves PPO's critic as it does a reward model's head, though the result is a chat model."""
    recorded = _llama_factory_settings(contents)
    return recorded is not None and str(recorded[1].get("stage")).lower() == "ppo"


def _apply_swift(config: dict[str, Any], path: Path) -> None:
    """swift/arguments/base_args/model_args.py completes the scaling before it is saved; early releases did not."""
    arguments = read_json(path)
    scaling, length = arguments.get("rope_scaling"), _count(arguments.get("max_model_len"))
    if isinstance(scaling, str):
        is_json = scaling.lstrip().startswith("{")
        scaling = parse_object(scaling, f"`rope_scaling` in `{path}`") if is_json else {"type": scaling}
    if scaling:
        settings = read_rope({"rope_scaling": scaling}).get(FULL)
        if not isinstance(scaling, dict) or settings is None:
            raise _incomplete(path)
        if settings["rope_type"] in ("linear", "dynamic", "yarn") and "factor" not in settings:
            original = _original_length(config)
            if not (length and original):
                raise _incomplete(path)
            settings |= {"factor": float(math.ceil(length / original)), _ORIGINAL_LENGTH: original}
        _set_scaling(config, settings)
    if length and _LENGTH in config and (scaling or length > _count(config[_LENGTH])):
        config[_LENGTH] = length


def _llama_factory_settings(contents: Contents) -> tuple[Path, dict[str, Any]] | None:
    """Its web interface saves the settings with the run (llamafactory/webui). Users copy their own file there."""
    for place in reversed(contents.places):
        for path in files.find(place.folder, ["training_args.yaml", "*.yaml", "*.yml"]).values():
            text = files.read_text(path)
            if "cutoff_len" in text or "finetuning_type" in text:
                stated = parse_yaml(text, refusal("bad-config", f"`{path}` is not valid YAML", "correct the file"))
                # The web form's own keys are such as `top.rope_scaling`.
                settings = {str(key).rpartition(".")[2]: value for key, value in stated.items()}
                if settings.keys() & {"cutoff_len", "stage"}:
                    return path, settings
    return None


def _apply_llama_factory(config: dict[str, Any], path: Path, settings: dict[str, Any]) -> None:
    """llamafactory/model/model_utils/rope.py."""
    kind = str(settings.get("rope_scaling")).lower()
    original, length = _original_length(config), _count(settings.get("cutoff_len", 2048))
    if kind == "none" or 0 < length <= original:
        return
    if kind not in ("linear", "dynamic", "yarn", "llama3") or not (length and original):
        raise _incomplete(path)
    factor = math.ceil(length / original)
    scaling: dict[str, Any] = {"rope_type": kind, "factor": float(factor)}
    if kind != "linear":
        scaling[_ORIGINAL_LENGTH] = original
    if kind == "llama3":
        scaling |= {"low_freq_factor": 1.0, "high_freq_factor": 4.0}
    _set_scaling(config, scaling)
    config[_LENGTH] = original * factor


def _apply_tokenizer_length(
    config: dict[str, Any], base: Path, adapter: Adapter, contents: Contents, is_explained: bool
) -> None:
    """Past the base's context, unsloth/models/llama.py scales RoPE linearly. Only the tokenizer's length shows it."""
    path = contents.find(files.CONFIG)
    length, native = _tokenizer_length(path), _count(config.get(_LENGTH))
    if not 0 < native < length < _NO_LIMIT:
        return
    found = f"`model_max_length` in `{path}` is {length:,}, and the base's context is {native:,}"
    mapping = adapter.config.get("auto_mapping")
    is_unsloth = isinstance(mapping, dict) and bool(mapping.get("unsloth_fixed"))
    may_be_unsloth = (
        is_unsloth or (adapter.base or "").startswith("unsloth/") or adapter.config.get("revision") == "unsloth"
    )
    may_stretch = may_be_unsloth and config.get("model_type") in (*_UNSLOTH_STRETCHES, *_UNSLOTH_MAY_STRETCH)
    is_inherited = length == _tokenizer_length(files.find(base, [files.CONFIG]).get(files.CONFIG))
    if is_inherited or not may_stretch:
        # LLaMA-Factory raises the length to `cutoff_len` whether or not it scales RoPE (model/patcher.py).
        is_open = not (is_inherited or is_explained or contents.find("config.json"))
        if config.keys() & set(KEYS) and (is_open or (is_unsloth and may_stretch)):
            warn(f"{found}; RoPE is left as in the base. If training scaled it, {_SAVE_CONFIG}")
    elif read_rope(config).get(FULL, {}).get("rope_type") == "llama3":  # Unsloth keeps this scaling as it is
        config[_LENGTH] = length
    elif is_unsloth and config.get("model_type") in _UNSLOTH_STRETCHES:
        _set_scaling(config, {"rope_type": "linear", "factor": length / native})
        config[_LENGTH] = length
        warn(f"{found}, so RoPE is scaled linearly, as Unsloth does. If you gave it a `rope_scaling`, {_SAVE_CONFIG}")
    else:
        hint = f"{_SAVE_CONFIG}; if RoPE was not scaled, set `model_max_length` to {native}"
        raise refusal("context-unknown", f"{found}, so Unsloth may have scaled RoPE in training", hint)


def _set_scaling(config: dict[str, Any], scaling: dict[str, Any]) -> None:
    rope = read_rope(config)
    kept = {key: value for key, value in rope.get(FULL, {}).items() if key in KEYS or key.startswith("mrope")}
    write_rope(config, rope | {FULL: kept | scaling})


def _original_length(config: dict[str, Any]) -> int:
    return _count(read_rope(config).get(FULL, {}).get(_ORIGINAL_LENGTH)) or _count(config.get(_LENGTH))


def _tokenizer_length(path: Path | None) -> int:
    return _count(read_json(path).get("model_max_length")) if path else 0


def _count(value: object) -> int:
    return int(value) if isinstance(value, int | float) and 0 < value < math.inf else 0


def _incomplete(path: Path) -> Refusal:
    return refusal("context-unknown", f"`{path}` says that training scaled RoPE, but not how", _SAVE_CONFIG)
