"""What training changed in the config, by a `config.json` saved beside the adapter or by the run's recipe."""

import copy
import json
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from qconvert.adapters.adapter import Adapter
from qconvert.adapters.contents import Contents
from qconvert.adapters.embeddings import unsaved_tokens
from qconvert.adapters.trainers import context
from qconvert.adapters.trainers.records import Recipe
from qconvert.adapters.unused_files import refuse_trained_state
from qconvert.adapters.working_copy import WorkingCopy
from qconvert.base.errors import fold_names, refusal
from qconvert.core.checkpoint import text_config
from qconvert.formats.json_file import read_json
from qconvert.inputs.tokenizer.token_ids import token_ids
from qconvert.models.rope import FULL, KEYS, as_parameters, read_rope, write_rope

# These say how a model was saved, run or trained, or else the tensors settle them.
_INCIDENTAL = re.compile(
    r"_.*|.*(dtype|version|dropout|pdrop|drop_rate|layerdrop|_path|_implementation|loss_coef|jitter_noise).*"
    r"|(use|output|return)_(cache|attentions|hidden_states|router_logits|scores|dict).*|use_flash.*|unsloth.*"
    r"|(quantization|compression)(_config)?|architectures|auto_map|model_(type|name)|initializer_range|pretraining_tp"
    r"|gradient_checkpointing|vocab_size.*|tie_word_embeddings|num_labels|(mtp_num_hidden|num_nextn_predict)_layers"
)
# The shapes of tensors follow from these, so another value means another base.
_SIZES = re.compile(r"(.*_)?(hidden|intermediate)_size|num_\w+_(layers|heads)|n_(embd|layer|head)|head_dim|d_model")
# transformers writes out defaults that the base's file leaves unsaid. Of those, only these are worth stating.
_COMPUTATION = re.compile(
    r".*(softcap|window|causal|bidirectional|_eps|_act|scal|multiplier|per_tok|topk|pooling|clip|alibi|position).*"
    r"|layer_types|problem_type|id2label|label2id|pad_token_id"
)
_WINDOW_KEYS = ("sliding_window", "max_window_layers")
_ROPE_DEFAULTED = ("rope_theta", "partial_rotary_factor", "original_max_position_embeddings", "mrope_section")
_DEFAULT_LABELS = ({"0": "LABEL_0", "1": "LABEL_1"}, {"LABEL_0": 0, "LABEL_1": 1})


def apply_trained_config(model: WorkingCopy, base: Path, surveyed: Sequence[tuple[Adapter, Contents]]) -> list[str]:
    """Edit the model's config. Returns the keys that are now other than the base's."""
    original = copy.deepcopy(model.config)
    changes: dict[str, Any] = {}
    for adapter, contents in surveyed:
        refuse_trained_state(model, contents.places, adapter)
        trained = copy.deepcopy(original)
        _apply(trained, base, adapter, contents)
        own = dict(_differences(original, trained))
        differing = [key for key, value in own.items() if changes.get(key, value) != value]
        changes |= own
        if disputed := [key for key in differing if not key.endswith("_token_id")]:
            message = f"the adapters were trained with different values of {fold_names(disputed)}"
            raise refusal("adapter-conflict", message, "merge only adapters that were trained with the same config")
        if own:
            listed = ", ".join(f"`{key}` {json.dumps(value)[:120]}" for key, value in list(own.items())[:6])
            model.notes.append(f"the config is as `{adapter.label}` was trained: {listed}")
        _copy_edits(original, trained, model.config)
    return list(changes)


def match_config_to_rows(model: WorkingCopy, base: Mapping[str, Any], surveys: Sequence[Contents], rows: int) -> None:
    """A saved config may count rows that were never saved. One more is the usual pad token, which is never read."""
    for contents in surveys:
        path = contents.find("config.json")
        if path is None or contents.find("tokenizer_config.json"):  # a tokenizer tells new tokens from padding
            continue
        counted = text_config(read_json(path)).get("vocab_size")
        if isinstance(counted, int) and counted > max(rows + 1, model.count("vocab_size")):
            raise unsaved_tokens(f"the embedding, which `{path}` counts,", counted, rows)
    for level, original in ((model.config, base), (model.text_config, text_config(base))):
        if any(index >= rows for index in token_ids(level.get("pad_token_id"))):  # torch would refuse to build it
            level["pad_token_id"] = original.get("pad_token_id")


def lacking_keys(config: dict[str, Any], trained: dict[str, Any], keys: Sequence[str]) -> list[str]:
    """Those of `keys` in which `config` is not as `trained`. It may be the language model's alone."""
    if text_config(config) is config:
        keys = [key.removeprefix("text_config.") for key in keys]
        trained = trained | text_config(trained)
        trained.pop("text_config", None)
    # An output's stop tokens are settled with its tokenizer.
    return [key for key, _ in _differences(config, trained) if key in keys and not key.endswith("_token_id")]


def _differences(base: Mapping[str, Any], trained: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    """The trained values that surely differ. A value that the base does not state may be its default."""
    if _rope_differs(base, trained):
        yield "rope_parameters", as_parameters(read_rope(trained))
    for key, value in trained.items():
        if key in KEYS or _INCIDENTAL.fullmatch(key) or base.get(key) == value:
            continue
        if key.endswith("_config") and isinstance(value, dict) and isinstance(base.get(key), dict):
            yield from ((f"{key}.{inner}", item) for inner, item in _differences(base[key], value))
        elif key in base or key == "id2label":
            yield key, value


def _apply(config: dict[str, Any], base: Path, adapter: Adapter, contents: Contents) -> None:
    text = text_config(config)
    before = dict(text)
    path = contents.find("config.json")
    saved = read_json(path) if path else {}
    is_saved = _describes_model(saved, config)
    if path and is_saved:
        _apply_saved(config, saved, path)
    if not _rope_differs(before, text):
        _apply_recipes(text, contents.recipes)
    states_context = is_saved and text_config(saved).keys() & {"max_position_embeddings", *KEYS}
    if not (states_context or _rope_differs(before, text)):
        context.apply_tokenizer_length(text, base, adapter, contents)
    if text is not config and config.keys() & set(KEYS) and _rope_differs(before, text):
        write_rope(config, read_rope(text))  # some releases of transformers keep a copy at the top level


def _describes_model(saved: dict[str, Any], config: dict[str, Any]) -> bool:
    """A script's own `config.json` may name the model's type too, among its options."""
    if any(saved.get(key) for key in ("architectures", "transformers_version", *KEYS)):
        return True
    has_sizes = any(map(_SIZES.fullmatch, text_config(saved)))
    return bool(_model_types(config) & _model_types(saved)) and (has_sizes or saved.keys() <= config.keys())


def _apply_recipes(text: dict[str, Any], recipes: Sequence[Recipe]) -> None:
    results = [copy.deepcopy(text) for _ in recipes]
    for result, recipe in zip(results, recipes, strict=True):
        context.apply_recipe(result, recipe)
        if result != results[0]:
            message = f"`{recipes[0].path}` and `{recipe.path}` both train this base, with different contexts or RoPE"
            raise refusal("context-unknown", message, "move the recipe of the other run out of the folder")
    if results:
        text.update(results[0])


def _apply_saved(config: dict[str, Any], saved: dict[str, Any], path: Path) -> None:
    text = text_config(config)
    saved_text = text_config(saved)
    types = _model_types(config)
    saved_types = _model_types(saved)
    if types and saved_types and not types & saved_types:
        raise _other_base(path, "model_type", saved.get("model_type"), config.get("model_type"))
    if text is config:
        _overlay(config, saved | saved_text, path)
    else:
        _overlay(text, saved_text, path)
        top_keys = {*config, "id2label", "label2id", "problem_type"} - set(KEYS)
        _overlay(config, {key: value for key, value in saved.items() if key in top_keys}, path)


def _overlay(config: dict[str, Any], saved: Mapping[str, Any], path: Path) -> None:
    _overlay_rope(config, saved)
    for key, value in saved.items():
        current = config.get(key)
        if key in KEYS or key == "text_config" or value == current or _INCIDENTAL.fullmatch(key):
            continue
        if key.endswith("_config"):
            if isinstance(value, dict) and isinstance(current, dict):
                # transformers 5 spells out the RoPE that a tower always had.
                has_rope = current.keys() & set(KEYS)
                _overlay(current, {name: item for name, item in value.items() if has_rope or name not in KEYS}, path)
        elif _SIZES.fullmatch(key):
            if isinstance(value, int) and isinstance(current, int):
                raise _other_base(path, key, value, current)
        elif (key in config or _COMPUTATION.fullmatch(key)) and not _means_the_same(key, config, saved):
            is_count = isinstance(current, int) and isinstance(value, float) and value.is_integer()
            config[key] = int(value) if is_count else value


def _means_the_same(key: str, config: Mapping[str, Any], saved: Mapping[str, Any]) -> bool:
    """Values that transformers derives or clears when it loads a config."""
    value = saved[key]
    current = config.get(key)
    if key.endswith(("_token_id", "_token_index")):
        return set(token_ids(value)) <= set(token_ids(current))
    if key in _WINDOW_KEYS and saved.get("use_sliding_window") is False:
        return True
    if key == "sliding_window" and saved.get("use_bidirectional_attention") and isinstance(current, int):
        return bool(value == current // 2 + 1)
    if key == "layer_types" and current is None and isinstance(value, list):
        return all(kind == FULL for kind in value)
    return value in _DEFAULT_LABELS and current is None


def _overlay_rope(config: dict[str, Any], saved: Mapping[str, Any]) -> None:
    if not saved.keys() & set(KEYS):
        return
    rope = read_rope(config)
    trained = read_rope(saved)
    if not saved.keys() & {"rope_parameters", "rope_scaling"}:  # silent about scaling
        trained[FULL] = trained[FULL] | {key: value for key, value in rope.get(FULL, {}).items() if key not in KEYS}
    for kind, stated in rope.items():
        unsaid = {key: value for key, value in stated.items() if key in (*KEYS, "mrope_section")}
        trained[kind] = unsaid | trained.get(kind, stated)
    lacks_theta = "rope_theta" in trained.get(FULL, {}) and "rope_theta" not in rope.get(FULL, {})
    if lacks_theta or _rope_differs(config, {"rope_parameters": trained}):
        write_rope(config, trained)


def _rope_differs(base: Mapping[str, Any], trained: Mapping[str, Any]) -> bool:
    before = read_rope(base)
    after = read_rope(trained)
    return any(
        before[kind].get(key, value if key in _ROPE_DEFAULTED else None) != value
        for kind in before.keys() & after.keys()
        for key, value in after[kind].items()
    )


def _copy_edits(before: Mapping[str, Any], after: Mapping[str, Any], target: dict[str, Any]) -> None:
    for key, value in after.items():
        if key.endswith("_config") and isinstance(value, dict):
            _copy_edits(before[key], value, target[key])
        elif key not in before or before[key] != value:
            target[key] = value


def _model_types(config: dict[str, Any]) -> set[str]:
    names = (level.get("model_type") for level in (config, text_config(config)))
    return {name.removesuffix("_text") for name in names if isinstance(name, str) and name}


def _other_base(path: Path, key: str, trained: object, found: object) -> Exception:
    message = f"`{path}` describes another model than the base: `{key}` differs"
    hint = "give the base that training used with `--base`; if that file is not of this run, move it out of the folder"
    expected = f"{trained} by that file"
    return refusal("adapter-other-base", message, hint, expected=expected, found=f"{found} in the base")
