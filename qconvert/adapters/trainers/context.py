"""Changes to RoPE and the context that a trainer records only in its recipe, or in the tokenizer's length."""

import math
from pathlib import Path
from typing import Any

from qconvert.adapters.adapter import Adapter
from qconvert.adapters.contents import Contents
from qconvert.adapters.trainers.records import Recipe, is_stated
from qconvert.base.errors import Refusal, refusal
from qconvert.base.warning import warn
from qconvert.formats.json_file import parse_object, read_json
from qconvert.inputs.tokenizer import files
from qconvert.models.rope import FULL, KEYS, read_rope, write_rope

_LENGTH = "max_position_embeddings"
_ORIGINAL_LENGTH = "original_max_position_embeddings"
_SCALINGS = ("linear", "dynamic", "yarn")  # those that a factor alone defines
_NO_LIMIT = 10**9  # transformers saves 1e30 for a tokenizer without a length
_SAVE_CONFIG = "save the trained model's config beside the adapter, with `model.config.save_pretrained`"

# unsloth/models/loader.py gives these to `FastLlamaModel`, which stretches RoPE. Whether Gemma's rotary embedding
# obeys depends on the release.
_UNSLOTH_STRETCHES = ("llama", "mistral", "qwen2", "qwen3", "qwen3_moe")
_UNSLOTH_MAY_STRETCH = ("gemma", "gemma2")


def apply_recipe(config: dict[str, Any], recipe: Recipe) -> None:
    """Edit the language model's config as the trainer did when it loaded the base."""
    if recipe.trainer == "Axolotl":
        _apply_axolotl(config, recipe)
    elif recipe.trainer == "ms-swift":
        _apply_swift(config, recipe)
    elif is_stated(recipe.arguments.get("rope_scaling")):
        _apply_llama_factory(config, recipe)


def apply_tokenizer_length(config: dict[str, Any], base: Path, adapter: Adapter, contents: Contents) -> None:
    """Past the base's context, unsloth/models/llama.py scales RoPE linearly. Only the tokenizer's length shows it."""
    path = contents.find(files.CONFIG)
    length = _tokenizer_length(path)
    native = _count(config.get(_LENGTH))
    if not 0 < native < length < _NO_LIMIT or length == _tokenizer_length(base / files.CONFIG):
        return
    found = f"`model_max_length` in `{path}` is {length:,}, and the base's context is {native:,}"
    mapping = adapter.config.get("auto_mapping")
    is_unsloth = isinstance(mapping, dict) and bool(mapping.get("unsloth_fixed"))
    names_unsloth = (adapter.base or "").startswith("unsloth/") or adapter.config.get("revision") == "unsloth"
    may_stretch = config.get("model_type") in (*_UNSLOTH_STRETCHES, *_UNSLOTH_MAY_STRETCH)
    if not (may_stretch and (is_unsloth or names_unsloth)):
        # LLaMA-Factory raises the length to `cutoff_len` whether or not it scales RoPE (model/patcher.py).
        if config.keys() & set(KEYS) and not contents.recipes:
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


def _apply_axolotl(config: dict[str, Any], recipe: Recipe) -> None:
    """axolotl/loaders/utils.py sets each override on the config. Early releases had `rope_scaling` at the top."""
    overrides = recipe.arguments.get("overrides_of_model_config") or recipe.arguments.get("model_config") or {}
    if not isinstance(overrides, dict):
        raise _incomplete(recipe.path)
    scaling = overrides.get("rope_parameters") or overrides.get("rope_scaling") or recipe.arguments.get("rope_scaling")
    if isinstance(scaling, dict) and not any(scaling.values()):  # as its example recipes leave it
        scaling = None
    rope = _stated_rope(scaling, recipe.path) if is_stated(scaling) else read_rope(config).get(FULL, {})
    if theta := _count(overrides.get("rope_theta")):
        rope = rope | {"rope_theta": float(theta)}
    if rope != read_rope(config).get(FULL, {}):
        _set_scaling(config, rope)
    for key, value in overrides.items():
        if key in config and key not in KEYS and isinstance(value, int | float):
            config[key] = value


def _apply_swift(config: dict[str, Any], recipe: Recipe) -> None:
    """swift/arguments/base_args/model_args.py completes the scaling before it is saved; early releases did not."""
    scaling = recipe.arguments.get("rope_scaling")
    length = _count(recipe.arguments.get("max_model_len"))
    if is_stated(scaling):
        rope = _stated_rope(scaling, recipe.path)
        if rope["rope_type"] in _SCALINGS and "factor" not in rope:
            original = _original_length(config)
            length = length or _count(recipe.arguments.get("max_length"))  # before `max_model_len` existed
            if not (length and original):
                raise _incomplete(recipe.path)
            length = max(length, original)
            rope |= {"factor": float(math.ceil(length / original)), _ORIGINAL_LENGTH: original}
        _set_scaling(config, rope)
    if length and _LENGTH in config and (is_stated(scaling) or length > _count(config[_LENGTH])):
        config[_LENGTH] = length


def _apply_llama_factory(config: dict[str, Any], recipe: Recipe) -> None:
    """llamafactory/model/model_utils/rope.py."""
    kind = str(recipe.arguments["rope_scaling"]).lower()
    original = _original_length(config)
    length = _count(recipe.arguments.get("cutoff_len", 2048))
    if 0 < length <= original:
        return
    if kind not in (*_SCALINGS, "llama3") or not (length and original):
        raise _incomplete(recipe.path)
    factor = math.ceil(length / original)
    scaling: dict[str, Any] = {"rope_type": kind, "factor": float(factor)}
    if kind != "linear":
        scaling[_ORIGINAL_LENGTH] = original
    if kind == "llama3":
        scaling |= {"low_freq_factor": 1.0, "high_freq_factor": 4.0}
    _set_scaling(config, scaling)
    config[_LENGTH] = original * factor


def _stated_rope(scaling: object, path: Path) -> dict[str, Any]:
    """A recipe gives a `rope_scaling` whole, as JSON text, or by its type alone."""
    if isinstance(scaling, str) and scaling.lstrip().startswith("{"):
        scaling = parse_object(scaling, f"`rope_scaling` in `{path}`")
    elif isinstance(scaling, str) and scaling.lower() in _SCALINGS:
        scaling = {"type": scaling.lower()}
    rope = read_rope({"rope_scaling": scaling}).get(FULL) if isinstance(scaling, dict) else None
    if rope is None:
        raise _incomplete(path)
    return rope


def _set_scaling(config: dict[str, Any], scaling: dict[str, Any]) -> None:
    rope = read_rope(config)
    kept = {key: value for key, value in rope.get(FULL, {}).items() if key in KEYS or key.startswith("mrope")}
    write_rope(config, rope | {FULL: kept | scaling})


def _original_length(config: dict[str, Any]) -> int:
    return _count(read_rope(config).get(FULL, {}).get(_ORIGINAL_LENGTH)) or _count(config.get(_LENGTH))


def _tokenizer_length(path: Path | None) -> int:
    return _count(read_json(path).get("model_max_length")) if path and path.exists() else 0


def _count(value: object) -> int:
    return int(value) if isinstance(value, int | float) and 0 < value < math.inf else 0


def _incomplete(path: Path) -> Refusal:
    return refusal("context-unknown", f"`{path}` says that training scaled RoPE, but not how", _SAVE_CONFIG)
