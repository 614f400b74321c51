"""Reading a tokenizer from a base's folder and its adapters', with the precedence that transformers gives the files."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

from qconvert.checkpoint import Checkpoint
from qconvert.errors import Problem, Refusal, fold_names, refusal
from qconvert.formats.json_file import read_json
from qconvert.tokenizer import files
from qconvert.tokenizer.chat import chat_markers, read_templates
from qconvert.tokenizer.encoders import added_token, malformed, read_encoder
from qconvert.tokenizer.records import AddedToken, Encoder, Tokenizer

GENERATION_CONFIG = "generation_config.json"

_ROLE = re.compile(r"(?!hf_|(use_)?auth_)\w+_token")  # such as `pad_token`, but no access token

# What tokenizer classes assume where their config is silent.
_GPT2_DEFAULTS = dict.fromkeys(["bos_token", "eos_token", "unk_token"], "<|endoftext|>")
_CLASS_DEFAULTS: dict[str, Mapping[str, Any]] = {
    "GPT2Tokenizer": _GPT2_DEFAULTS,
    "LlamaTokenizer": {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"},
    "GemmaTokenizer": {"bos_token": "<bos>", "eos_token": "<eos>", "unk_token": "<unk>", "pad_token": "<pad>"},
}


@dataclass(frozen=True)
class _TokenizerSet:
    """One folder's tokenizer, without its templates."""

    folder: Path
    paths: dict[str, Path]
    settings: dict[str, Any]
    encoder: Encoder | None
    added: dict[int, AddedToken]
    conflicts: list[Problem]


def load_tokenizer(checkpoint: Checkpoint) -> Tokenizer:
    return read_tokenizer(checkpoint.folder, checkpoint.config, checkpoint.adapter_folders)


def read_tokenizer(folder: Path, config: Mapping[str, Any], adapter_folders: Sequence[Path] = ()) -> Tokenizer:
    """The tokenizer of any folder, even one with no tokenizer files. `config` is its config.json, or empty."""
    folders = [folder, *adapter_folders]
    chosen = _choose_set(folders)
    templates, template_paths, conflicts, notes = _choose_templates(folders, chosen.folder)
    conflicts += chosen.conflicts
    paths = chosen.paths | template_paths | files.find_latest(folders, [GENERATION_CONFIG])
    generation = read_json(paths[GENERATION_CONFIG]) if GENERATION_CONFIG in paths else {}

    encoder = chosen.encoder
    regular = cache(lambda: encoder.vocabulary().ids if encoder else {})
    special_tokens = _special_tokens(chosen.settings, config)
    added, special_ids = _with_special_tokens(chosen, special_tokens, regular)
    add_bos, add_eos = _framing(chosen, special_ids, conflicts)
    if encoder and encoder.frame and len(encoder.frame[0]) == 1 and add_bos and "bos_token" not in special_ids:
        special_ids["bos_token"] = encoder.frame[0][0]

    chat_start, turn_end = None, None
    if "default" in templates:
        try:
            chat_start, turn_end = chat_markers(templates["default"], special_tokens, added)
        except Refusal as refused:
            if refused.problems[0].check != "template-failed":
                raise
            conflicts += refused.problems

    declared = _declared_stops(config, generation)
    trusted = declared.get(GENERATION_CONFIG) or declared.get("config.json", [])
    # Beside a generation config, which transformers obeys, a config's id may be a forgotten default.
    stop_ids = [turn_end, special_ids.get("eos_token"), *trusted, *(set(declared.get("config.json", [])) & set(added))]
    stops = {index: text for index in stop_ids if index is not None and (text := _text_of(index, added, regular))}
    return Tokenizer(
        files=paths,
        model_type=str(config.get("model_type", "")),
        encoder=encoder,
        added=added,
        special_tokens=special_tokens,
        special_ids=special_ids,
        add_bos=add_bos,
        add_eos=add_eos,
        chat_templates=templates,
        chat_start_id=chat_start,
        turn_end_id=turn_end,
        stops=stops,
        declared_stops=declared,
        generation=generation,
        conflicts=conflicts,
        notes=notes + [problem.message for problem in conflicts],
    )


def added_tokens(folder: Path, adapter_folders: Sequence[Path] = ()) -> dict[int, AddedToken]:
    """The tokens that the files list as added, without the work of rendering the template."""
    return _choose_set([folder, *adapter_folders]).added


def token_ids(value: object) -> list[int]:
    """The ids in a config's `eos_token_id`, which is one id, a list, or null."""
    return [index for index in (value if isinstance(value, list) else [value]) if type(index) is int and index >= 0]


def _choose_set(folders: Sequence[Path]) -> _TokenizerSet:
    """The adapters' tokenizer if they have one. Of several, the last that holds the added tokens of all."""
    owners = [folder for folder in folders[1:] if files.find(folder, (*files.VOCABULARY_FILES, files.CONFIG))]
    sets = [_read_set(folder, folders[0]) for folder in owners or folders[:1]]
    every = {(index, token.text) for candidate in sets for index, token in candidate.added.items()}
    for candidate in reversed(sets):
        if every == {(index, token.text) for index, token in candidate.added.items()}:
            return candidate
    message = "the adapters' tokenizers add different tokens: " + ", ".join(f"`{folder}`" for folder in owners)
    raise refusal("tokenizer-conflict", message, "merge only adapters that were trained with the same tokenizer")


def _read_set(folder: Path, base: Path) -> _TokenizerSet:
    home = folder if files.find(folder, files.VOCABULARY_FILES) else base
    paths = files.find(home, (*files.VOCABULARY_FILES, *files.VOCABULARY_COMPANIONS))
    own_settings = files.find(folder, files.SETTINGS_FILES)
    paths |= own_settings if files.CONFIG in own_settings else files.find(base, [files.CONFIG]) | own_settings
    settings = read_json(paths[files.CONFIG]) if files.CONFIG in paths else {}
    listed: dict[int, AddedToken] = {}
    if isinstance(decoder := settings.get("added_tokens_decoder"), dict):
        listed = dict(added_token(paths[files.CONFIG], index, record) for index, record in decoder.items())
    elif decoder is not None:
        raise malformed(paths[files.CONFIG], "its `added_tokens_decoder` does not map ids to tokens")
    else:  # the older layout
        settings |= read_json(path) if (path := paths.get("special_tokens_map.json")) else {}
        if path := paths.get("added_tokens.json"):
            listed = dict(added_token(path, index, {"content": text}) for text, index in read_json(path).items())
    encoder = read_encoder(paths, settings)
    own = encoder.added if encoder else {}
    conflicts = []
    if encoder and encoder.source.name == "tokenizer.json":
        if differing := [token.text for index, token in listed.items() if own.get(index, token).text != token.text]:
            message = f"`tokenizer.json` has other tokens at the ids that its config gives {fold_names(differing)}"
            conflicts.append(Problem("token-conflict", message, "save the tokenizer again into an empty folder"))
        texts = {token.text for token in own.values()}
        added = {index: token for index, token in listed.items() if token.text not in texts} | own
    else:
        added = own | listed
    return _TokenizerSet(folder, paths, settings, encoder, added, conflicts)


def _choose_templates(
    folders: Sequence[Path], tokenizer_folder: Path
) -> tuple[dict[str, str], dict[str, Path], list[Problem], list[str]]:
    """The templates of the last adapter that has any, or else the base's."""
    found = {folder: result for folder in folders[1:] if (result := read_templates(folder))[0]}
    base = read_templates(folders[0])
    templates, paths, conflicts = [base, *found.values()][-1]
    if templates == base[0] and files.PROCESSOR_TEMPLATE not in paths and files.PROCESSOR_TEMPLATE in base[1]:
        paths = base[1]  # training left the template alone, so the base's processor keeps its own
    notes = []
    if any(other != templates for other, _, _ in found.values()):
        notes.append("the adapters have different chat templates: the last one's is used")
    if templates and not found and tokenizer_folder != folders[0]:
        notes.append("the adapter's tokenizer has no chat template: the base's is used")
    return templates, paths, conflicts, notes


def _special_tokens(settings: Mapping[str, Any], config: Mapping[str, Any]) -> dict[str, str]:
    default_class = "GPT2Tokenizer" if config.get("model_type") == "gpt2" else ""
    defaults = _CLASS_DEFAULTS.get(str(settings.get("tokenizer_class") or default_class).removesuffix("Fast"), {})
    extras = [settings.get(key) for key in ("extra_special_tokens", "model_specific_special_tokens")]
    named = {**defaults, **settings} | {k: v for extra in extras if isinstance(extra, dict) for k, v in extra.items()}
    texts = {key: value.get("content") if isinstance(value, dict) else value for key, value in named.items()}
    return {key: text for key, text in texts.items() if _ROLE.fullmatch(key) and isinstance(text, str) and text}


def _with_special_tokens(
    chosen: _TokenizerSet, special_tokens: Mapping[str, str], regular: Callable[[], dict[str, int]]
) -> tuple[dict[int, AddedToken], dict[str, int]]:
    """transformers turns each token that the config names into an added token, if it is not one yet."""
    added = dict(chosen.added)
    ids = {token.text: index for index, token in added.items()}
    lists = [chosen.settings.get(key) for key in ("additional_special_tokens", "extra_special_tokens")]
    extras = [text for texts in lists if isinstance(texts, list) for text in texts if isinstance(text, str)]
    for text in [*special_tokens.values(), *extras]:
        if text not in ids and text in regular():
            ids[text] = regular()[text]
            added.setdefault(ids[text], AddedToken(text, special=True))
    return added, {role: ids[text] for role, text in special_tokens.items() if text in ids}


def _framing(chosen: _TokenizerSet, special_ids: Mapping[str, int], conflicts: list[Problem]) -> tuple[bool, bool]:
    """Whether plain text gets a BOS and an EOS. tokenizer.json decides, as in transformers 5 and llama.cpp."""
    stated, encoder = chosen.settings.get("add_bos_token"), chosen.encoder
    if encoder is None or encoder.frame is None:
        is_sentencepiece = encoder is not None and encoder.source.name == "tokenizer.model"
        add_bos = stated is True or (stated is None and is_sentencepiece)
        return add_bos and "bos_token" in special_ids, chosen.settings.get("add_eos_token") is True
    before, after = encoder.frame
    add_bos = bool(before) and before[0] == special_ids.get("bos_token", before[0])
    if isinstance(stated, bool) and stated != add_bos and "bos_token" in special_ids:
        message = f"`add_bos_token` is {str(stated).lower()}, but `tokenizer.json` adds {'a' if add_bos else 'no'} BOS"
        hint = "make them agree: transformers 4 may follow the first, and transformers 5 follows the second"
        conflicts.append(Problem("bos-conflict", message, hint, "warning"))
    return add_bos, bool(after)


def _declared_stops(config: Mapping[str, Any], generation: Mapping[str, Any]) -> dict[str, list[int]]:
    nested = config.get("text_config")
    in_config = token_ids(config.get("eos_token_id")) or token_ids(
        isinstance(nested, dict) and nested.get("eos_token_id")
    )
    declared = {"config.json": in_config, GENERATION_CONFIG: token_ids(generation.get("eos_token_id"))}
    return {name: ids for name, ids in declared.items() if ids}


def _text_of(index: int, added: Mapping[int, AddedToken], regular: Callable[[], dict[str, int]]) -> str | None:
    if index in added:
        return added[index].text
    return next((text for text, other in regular().items() if other == index), None)
