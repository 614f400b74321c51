"""Reading a tokenizer from a base's folder and its adapters', with the precedence that transformers gives the files."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from qconvert.base.errors import Problem, Refusal
from qconvert.base.warning import warn
from qconvert.core.checkpoint import Checkpoint, text_config
from qconvert.formats.json_file import read_json
from qconvert.formats.sentencepiece_file import require_whole
from qconvert.inputs.folder import CONFIG
from qconvert.inputs.tokenizer import files
from qconvert.inputs.tokenizer.chat import chat_markers, choose_templates
from qconvert.inputs.tokenizer.records import AddedToken, Tokenizer
from qconvert.inputs.tokenizer.saved import SavedTokenizer, choose_tokenizer, named_tokens
from qconvert.inputs.tokenizer.token_ids import check_stop_ids, token_ids

GENERATION_CONFIG = "generation_config.json"


def load_tokenizer(checkpoint: Checkpoint) -> Tokenizer:
    """For an output: warns where the files contradict each other."""
    tokenizer = trained_tokenizer(checkpoint)
    for problem in tokenizer.conflicts:
        if problem.check != "bad-token-id":  # outputs get whole numbers
            warn(problem.message)
    return tokenizer


def read_tokenizer(folder: Path, model_config: Mapping[str, Any]) -> Tokenizer:
    """The tokenizer of any folder, even one with no tokenizer files. `model_config` is its config.json, or empty."""
    return trained_tokenizer(Checkpoint(str(folder), folder, dict(model_config), tensors={}))


def tokenizer_sources(checkpoint: Checkpoint, tokenizer: Tokenizer) -> tuple[str | None, str | None]:
    """The inputs whose tokenizer and whose chat template are used, for the summary."""
    has_files = bool(tokenizer.files.keys() - {GENERATION_CONFIG})
    tokenizer_from = checkpoint.label_of(tokenizer.folder) if has_files else None
    template_from = checkpoint.label_of(tokenizer.template_folder) if tokenizer.template_folder else None
    return tokenizer_from, template_from


def trained_tokenizer(checkpoint: Checkpoint) -> Tokenizer:
    saved = choose_tokenizer(checkpoint)
    templates = choose_templates(checkpoint)
    conflicts = templates.conflicts + saved.conflicts
    notes = []
    if templates.texts and templates.folder == checkpoint.folder != saved.folder:
        notes.append("the adapter's tokenizer has no chat template: the base's is used")
    paths = saved.paths | templates.paths | files.find_latest(checkpoint.side_folders, [GENERATION_CONFIG])
    if "tokenizer.model" in paths:  # beside a tokenizer.json it is only copied
        require_whole(paths["tokenizer.model"])
    generation = read_json(paths[GENERATION_CONFIG]) if GENERATION_CONFIG in paths else {}

    model_type = str(checkpoint.config.get("model_type", ""))
    special_tokens = named_tokens(saved.config, model_type)
    added, special_ids = _with_special_tokens(saved, special_tokens)
    add_bos, add_eos = _framing(saved, special_ids, conflicts)
    if add_bos and saved.frame and len(saved.frame[0]) == 1:
        special_ids.setdefault("bos_token", saved.frame[0][0])

    chat_start = turn_end = None
    if "default" in templates.texts:
        try:
            chat_start, turn_end = chat_markers(templates.texts["default"], special_tokens, added)
        except Refusal as refused:
            if refused.problems[0].check != "template-failed":
                raise
            conflicts += refused.problems

    declared = _declared_stops(checkpoint.config, generation, conflicts)
    in_config = declared.get(CONFIG, [])
    trusted = declared.get(GENERATION_CONFIG) or in_config
    # Beside a generation config, which transformers obeys, a config's id may be a forgotten default.
    stop_ids = [turn_end, special_ids.get("eos_token"), *trusted, *(set(in_config) & set(added))]
    texts = {index: _text_of(index, added, saved) for index in stop_ids if index is not None}
    return Tokenizer(
        files=paths,
        model_type=model_type,
        pipeline=saved.pipeline,
        added=added,
        special_tokens=special_tokens,
        special_ids=special_ids,
        add_bos=add_bos,
        add_eos=add_eos,
        chat_templates=templates.texts,
        chat_start_id=chat_start,
        turn_end_id=turn_end,
        stops={index: text for index, text in texts.items() if text},
        declared_stops=declared,
        generation=generation,
        conflicts=conflicts,
        notes=notes,
        folder=saved.folder,
        template_folder=templates.folder if templates.texts else None,
        is_amended=saved.is_amended,
    )


def _with_special_tokens(
    saved: SavedTokenizer, special_tokens: Mapping[str, str]
) -> tuple[dict[int, AddedToken], dict[str, int]]:
    """transformers turns each token that the config names into an added token, if it is not one yet."""
    added = dict(saved.added)
    ids = {token.text: index for index, token in added.items()}
    lists = [saved.config.get(key) for key in files.TOKEN_LISTS]
    extras = [text for texts in lists if isinstance(texts, list) for text in texts if isinstance(text, str)]
    for text in [*special_tokens.values(), *extras]:
        if text not in ids and text in saved.regular_ids:
            ids[text] = saved.regular_ids[text]
            added.setdefault(ids[text], AddedToken(text, special=True))
    return added, {role: ids[text] for role, text in special_tokens.items() if text in ids}


def _framing(saved: SavedTokenizer, special_ids: Mapping[str, int], conflicts: list[Problem]) -> tuple[bool, bool]:
    """Whether plain text gets a BOS and an EOS. tokenizer.json decides, as in transformers 5 and llama.cpp."""
    stated = saved.config.get("add_bos_token")
    if saved.frame is None:
        is_sentencepiece = saved.pipeline is not None and saved.pipeline.source.name == "tokenizer.model"
        add_bos = stated is True or (stated is None and is_sentencepiece)
        return add_bos and "bos_token" in special_ids, saved.config.get("add_eos_token") is True
    before, after = saved.frame
    add_bos = bool(before) and before[0] == special_ids.get("bos_token", before[0])
    if isinstance(stated, bool) and stated != add_bos and "bos_token" in special_ids:
        message = f"`add_bos_token` is {str(stated).lower()}, but `tokenizer.json` adds {'a' if add_bos else 'no'} BOS"
        hint = "make them agree: transformers 4 may follow the first, and transformers 5 follows the second"
        conflicts.append(Problem("bos-conflict", message, hint, severity="warning"))
    return add_bos, bool(after)


def _declared_stops(
    model_config: Mapping[str, Any], generation: Mapping[str, Any], conflicts: list[Problem]
) -> dict[str, list[int]]:
    in_config = model_config.get("eos_token_id")
    if in_config in (None, []):
        in_config = text_config(model_config).get("eos_token_id")
    declared = {}
    for name, value in ((CONFIG, in_config), (GENERATION_CONFIG, generation.get("eos_token_id"))):
        conflicts += check_stop_ids(value, name)
        if ids := token_ids(value):
            declared[name] = ids
    return declared


def _text_of(index: int, added: Mapping[int, AddedToken], saved: SavedTokenizer) -> str | None:
    if index in added:
        return added[index].text
    return next((text for text, other in saved.regular_ids.items() if other == index), None)
