"""Reading a tokenizer from a base's folder and its adapters', with the precedence that transformers gives the files."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import Any, TypeAlias

from qconvert.base.errors import Problem, Refusal, fold_names, refusal
from qconvert.base.warning import warn
from qconvert.core.checkpoint import Checkpoint
from qconvert.formats.json_file import read_json
from qconvert.formats.sentencepiece_file import require_whole
from qconvert.inputs.tokenizer import files, registry
from qconvert.inputs.tokenizer.chat import chat_markers, read_templates
from qconvert.inputs.tokenizer.pipelines import added_token, malformed, read_pipeline
from qconvert.inputs.tokenizer.records import AddedToken, Pipeline, Tokenizer
from qconvert.inputs.tokenizer.token_ids import check_stop_ids, token_ids

__all__ = ["GENERATION_CONFIG", "token_ids"]

GENERATION_CONFIG = "generation_config.json"

_Runs: TypeAlias = Sequence[Sequence[Path]]  # for each adapter, the folders of its run, with its own last

_ROLE = re.compile(r"(?!hf_|(use_)?auth_)\w+_token")  # such as `pad_token`, but no access token


@dataclass(frozen=True)
class _TokenizerSet:
    """One folder's tokenizer, without its templates."""

    folder: Path
    paths: dict[str, Path]
    settings: dict[str, Any]
    pipeline: Pipeline | None
    added: dict[int, AddedToken]
    conflicts: list[Problem]
    is_amended: bool = False


def load_tokenizer(checkpoint: Checkpoint) -> Tokenizer:
    """For an output: warns where the files contradict each other."""
    tokenizer = trained_tokenizer(checkpoint)
    for problem in tokenizer.conflicts:
        if problem.check != "bad-token-id":  # outputs get whole numbers
            warn(problem.message)
    return tokenizer


def trained_tokenizer(checkpoint: Checkpoint) -> Tokenizer:
    return _assemble(_trained_set(checkpoint), checkpoint.folder, checkpoint.runs, checkpoint.config)


def trained_added_tokens(checkpoint: Checkpoint) -> dict[int, AddedToken]:
    """Without the work of rendering the template."""
    return _trained_set(checkpoint).added


def tokenizer_sources(checkpoint: Checkpoint, tokenizer: Tokenizer) -> tuple[str | None, str | None]:
    """The inputs whose tokenizer and whose chat template are used, for the summary."""
    has_files = bool(tokenizer.files.keys() - {GENERATION_CONFIG})
    folders = (tokenizer.folder if has_files else None, tokenizer.template_folder)
    tokenizer_from, template_from = (checkpoint.label_of(folder) if folder else None for folder in folders)
    return tokenizer_from, template_from


def read_tokenizer(folder: Path, config: Mapping[str, Any], adapter_folders: Sequence[Path] = ()) -> Tokenizer:
    """The tokenizer of any folder, even one with no tokenizer files. `config` is its config.json, or empty."""
    runs = [[adapter] for adapter in adapter_folders]
    return _assemble(_choose_set(folder, runs), folder, runs, config)


def _assemble(chosen: _TokenizerSet, base: Path, runs: _Runs, config: Mapping[str, Any]) -> Tokenizer:
    folders = [base, *(folder for run in runs for folder in run)]
    template_folder, conflicts = _choose_template_folder(base, runs)
    templates, template_paths, disagreements = _read_chosen_templates(template_folder, base)
    conflicts += disagreements
    notes = []
    if templates and template_folder == base != chosen.folder:
        notes.append("the adapter's tokenizer has no chat template: the base's is used")
    conflicts += chosen.conflicts
    paths = chosen.paths | template_paths | files.find_latest(folders, [GENERATION_CONFIG])
    if "tokenizer.model" in paths:  # beside a tokenizer.json it is only copied
        require_whole(paths["tokenizer.model"])
    generation = read_json(paths[GENERATION_CONFIG]) if GENERATION_CONFIG in paths else {}

    pipeline = chosen.pipeline
    regular = cache(lambda: pipeline.vocabulary().ids if pipeline else {})
    special_tokens = _special_tokens(chosen.settings, config)
    added, special_ids = _with_special_tokens(chosen, special_tokens, regular)
    add_bos, add_eos = _framing(chosen, special_ids, conflicts)
    if pipeline and pipeline.frame and len(pipeline.frame[0]) == 1 and add_bos and "bos_token" not in special_ids:
        special_ids["bos_token"] = pipeline.frame[0][0]

    chat_start, turn_end = None, None
    if "default" in templates:
        try:
            chat_start, turn_end = chat_markers(templates["default"], special_tokens, added)
        except Refusal as refused:
            if refused.problems[0].check != "template-failed":
                raise
            conflicts += refused.problems

    declared = _declared_stops(config, generation, conflicts)
    trusted = declared.get(GENERATION_CONFIG) or declared.get("config.json", [])
    # Beside a generation config, which transformers obeys, a config's id may be a forgotten default.
    stop_ids = [turn_end, special_ids.get("eos_token"), *trusted, *(set(declared.get("config.json", [])) & set(added))]
    stops = {index: text for index in stop_ids if index is not None and (text := _text_of(index, added, regular))}
    return Tokenizer(
        files=paths,
        model_type=str(config.get("model_type", "")),
        pipeline=pipeline,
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
        notes=notes,
        folder=chosen.folder,
        template_folder=template_folder if templates else None,
        is_amended=chosen.is_amended,
    )


def added_tokens(folder: Path, adapter_folders: Sequence[Path] = ()) -> dict[int, AddedToken]:
    """The tokens that the files list as added, without the work of rendering the template."""
    return _choose_set(folder, [[adapter] for adapter in adapter_folders]).added


def _trained_set(checkpoint: Checkpoint) -> _TokenizerSet:
    chosen = _with_new_tokens(_choose_set(checkpoint.folder, checkpoint.runs), checkpoint.new_tokens)
    if checkpoint.unused_pad is None:
        return chosen
    return _without_pad(chosen, checkpoint.unused_pad, checkpoint.folder)


def _choose_set(base: Path, runs: _Runs) -> _TokenizerSet:
    """The adapters' tokenizer if they have one. Of several, the last that holds the added tokens of all."""
    owners = [owning for run in runs if (owning := list(filter(_holds_tokenizer, run)))]
    sets = [_read_set([base, *owning]) for owning in owners or [[]]]
    every = {(index, token.text) for candidate in sets for index, token in candidate.added.items()}
    for candidate in reversed(sets):
        if every == {(index, token.text) for index, token in candidate.added.items()}:
            return candidate
    message = "the adapters' tokenizers add different tokens: " + ", ".join(f"`{folder}`" for *_, folder in owners)
    raise refusal("tokenizer-conflict", message, "merge only adapters that were trained with the same tokenizer")


def _holds_tokenizer(folder: Path) -> bool:
    return files.holds_vocabulary(folder) or bool(files.find(folder, files.CONFIG_FILES))


def _read_set(folders: Sequence[Path]) -> _TokenizerSet:
    """The last folder's. Earlier ones supply the vocabulary or the config if it lacks them."""
    folder = folders[-1]
    home = next(filter(files.holds_vocabulary, reversed(folders[1:])), folders[0])
    paths = files.find(home, (*files.VOCABULARY_FILES, *files.VOCABULARY_PARTS))
    paths |= files.find_latest(folders, [files.CONFIG]) | files.find(folder, files.CONFIG_FILES)
    settings = read_json(paths[files.CONFIG]) if files.CONFIG in paths else {}
    listed: dict[int, AddedToken] = {}
    if isinstance(decoder := settings.get("added_tokens_decoder"), dict):
        listed = dict(added_token(paths[files.CONFIG], index, record) for index, record in decoder.items())
        if paths[files.CONFIG].parent != folder:
            _refuse_hidden_tokens(paths, settings, listed)
    elif decoder is not None:
        raise malformed(paths[files.CONFIG], "its `added_tokens_decoder` does not map ids to tokens")
    else:  # the older layout
        settings |= read_json(path) if (path := paths.get("special_tokens_map.json")) else {}
        if path := paths.get("added_tokens.json"):
            listed = dict(added_token(path, index, {"content": text}) for text, index in read_json(path).items())
    pipeline = read_pipeline(paths, settings)
    own = pipeline.added if pipeline else {}
    conflicts = []
    if pipeline and pipeline.source.name == "tokenizer.json":
        if differing := [token.text for index, token in listed.items() if own.get(index, token).text != token.text]:
            message = f"`tokenizer.json` has other tokens at the ids that its config gives {fold_names(differing)}"
            conflicts.append(Problem("token-conflict", message, "save the tokenizer again into an empty folder"))
        texts = {token.text for token in own.values()}
        added = {index: token for index, token in listed.items() if token.text not in texts} | own
    else:
        added = own | listed
    return _TokenizerSet(folder, paths, settings, pipeline, added, conflicts)


def _refuse_hidden_tokens(
    paths: Mapping[str, Path], settings: Mapping[str, Any], listed: Mapping[int, AddedToken]
) -> None:
    """Beside another folder's config that lists the added tokens, transformers reads neither of the older files."""
    hidden = []
    if (path := paths.get("added_tokens.json")) and read_json(path).keys() - {token.text for token in listed.values()}:
        hidden.append(path)
    if path := paths.get("special_tokens_map.json"):
        named = _special_tokens(settings, {})
        hidden += [path] if named | _special_tokens(read_json(path), {}) != named else []
    if hidden:
        message = f"`{hidden[0]}` changes the tokens, but the `{files.CONFIG}` that was saved with it is missing"
        raise refusal("tokenizer-missing", message, "copy all the tokenizer's files, or save it again")


def _with_new_tokens(chosen: _TokenizerSet, texts: Sequence[str]) -> _TokenizerSet:
    """As `add_special_tokens` numbers them: a text that is a token already keeps its id."""
    known = {token.text for token in chosen.added.values()}
    if not (lacking := [text for text in texts if text not in known]):
        return chosen
    if chosen.pipeline is None:
        message = f"training added {fold_names(lacking)} to a tokenizer that qconvert cannot edit"
        raise refusal("tokenizer-missing", message, "add them, and save the tokenizer beside the adapter")
    regular, added = chosen.pipeline.vocabulary().ids, dict(chosen.added)
    last = max(regular.values(), default=-1)
    for text in dict.fromkeys(lacking):
        added[regular.get(text, max([last, *added]) + 1)] = AddedToken(text, special=True)
    return replace(chosen, added=added, is_amended=True)


def _without_pad(chosen: _TokenizerSet, pad: int, base: Path) -> _TokenizerSet:
    added = {index: token for index, token in chosen.added.items() if index != pad}
    replacement = _read_set([base]).settings.get("pad_token") or chosen.settings.get("eos_token")
    return replace(chosen, added=added, settings=chosen.settings | {"pad_token": replacement}, is_amended=True)


def _choose_template_folder(base: Path, runs: _Runs) -> tuple[Path, list[Problem]]:
    """The last adapter's that has a template, or else the base's."""
    found = {folder: templates for run in runs for folder in run if (templates := read_templates(folder)[0])}
    chosen = [base, *found][-1]
    others = [f"`{folder}`" for folder, templates in found.items() if templates != found[chosen]]
    if not others:
        return chosen, []
    message = f"the chat template of `{chosen}` is used, and differs from that of {' and '.join(others)}"
    return chosen, [Problem("template-conflict", message, severity="warning")]


def _read_chosen_templates(folder: Path, base: Path) -> tuple[dict[str, str], dict[str, Path], list[Problem]]:
    templates, paths, conflicts = read_templates(folder)
    if folder != base:
        base_templates, base_paths, _ = read_templates(base)
        lost_processors = files.PROCESSOR_TEMPLATE in base_paths and files.PROCESSOR_TEMPLATE not in paths
        if templates == base_templates and lost_processors:
            paths = base_paths  # training left the template alone, so the base's processor keeps its own
    return templates, paths, conflicts


def _special_tokens(settings: Mapping[str, Any], config: Mapping[str, Any]) -> dict[str, str]:
    default_class = registry.CLASS_OF_MODEL_TYPE.get(str(config.get("model_type")), "")
    defaults = registry.CLASS_DEFAULTS.get(
        str(settings.get("tokenizer_class") or default_class).removesuffix("Fast"), {}
    )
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
    stated, pipeline = chosen.settings.get("add_bos_token"), chosen.pipeline
    if pipeline is None or pipeline.frame is None:
        is_sentencepiece = pipeline is not None and pipeline.source.name == "tokenizer.model"
        add_bos = stated is True or (stated is None and is_sentencepiece)
        return add_bos and "bos_token" in special_ids, chosen.settings.get("add_eos_token") is True
    before, after = pipeline.frame
    add_bos = bool(before) and before[0] == special_ids.get("bos_token", before[0])
    if isinstance(stated, bool) and stated != add_bos and "bos_token" in special_ids:
        message = f"`add_bos_token` is {str(stated).lower()}, but `tokenizer.json` adds {'a' if add_bos else 'no'} BOS"
        hint = "make them agree: transformers 4 may follow the first, and transformers 5 follows the second"
        conflicts.append(Problem("bos-conflict", message, hint, "warning"))
    return add_bos, bool(after)


def _declared_stops(
    config: Mapping[str, Any], generation: Mapping[str, Any], conflicts: list[Problem]
) -> dict[str, list[int]]:
    nested = config.get("text_config")
    in_config = config.get("eos_token_id")
    if in_config in (None, []) and isinstance(nested, dict):
        in_config = nested.get("eos_token_id")
    stated = {"config.json": in_config, GENERATION_CONFIG: generation.get("eos_token_id")}
    for name, value in stated.items():
        conflicts += check_stop_ids(value, name)
    declared = {name: token_ids(value) for name, value in stated.items()}
    return {name: ids for name, ids in declared.items() if ids}


def _text_of(index: int, added: Mapping[int, AddedToken], regular: Callable[[], dict[str, int]]) -> str | None:
    if index in added:
        return added[index].text
    return next((text for text, other in regular().items() if other == index), None)
