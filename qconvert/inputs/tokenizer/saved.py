"""Whose tokenizer files are in force, and the added tokens that they list. An adapter's win over the base's."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from qconvert.base.errors import Problem, fold_names, refusal
from qconvert.core.checkpoint import Checkpoint
from qconvert.formats.json_file import read_json
from qconvert.inputs.tokenizer import files, registry
from qconvert.inputs.tokenizer.pipelines import added_token, malformed, read_pipeline
from qconvert.inputs.tokenizer.records import AddedToken, Frame, Pipeline

_ROLE = re.compile(r"(?!hf_|(use_)?auth_)\w+_token")  # such as `pad_token`, but no access token


@dataclass
class SavedTokenizer:
    """One folder's tokenizer, without its templates."""

    folder: Path
    paths: dict[str, Path]
    config: dict[str, Any]  # tokenizer_config.json
    pipeline: Pipeline | None
    added: dict[int, AddedToken]
    conflicts: list[Problem] = field(default_factory=list)
    is_amended: bool = False

    @cached_property
    def regular_ids(self) -> dict[str, int]:
        """This reads the whole vocabulary."""
        return self.pipeline.vocabulary().ids if self.pipeline else {}

    @property
    def frame(self) -> Frame | None:
        return self.pipeline.frame if self.pipeline else None


def choose_tokenizer(checkpoint: Checkpoint) -> SavedTokenizer:
    """As training had it: with the tokens that only its recipe lists, and without a pad token that has no row."""
    saved = _choose(checkpoint.folder, checkpoint.runs)
    _add_tokens(saved, checkpoint.new_tokens)
    if checkpoint.unused_pad is not None:
        saved.added.pop(checkpoint.unused_pad, None)
        base_pad = read_saved([checkpoint.folder]).config.get("pad_token")
        saved.config["pad_token"] = base_pad or saved.config.get("eos_token")
        saved.is_amended = True
    return saved


def read_saved(folders: Sequence[Path]) -> SavedTokenizer:
    """The last folder's. Earlier ones supply the vocabulary or the config if it lacks them."""
    folder = folders[-1]
    home = next(filter(files.holds_vocabulary, reversed(folders[1:])), folders[0])
    paths = files.find(home, (*files.VOCABULARY_FILES, *files.VOCABULARY_PARTS))
    paths |= files.find_latest(folders, [files.CONFIG]) | files.find(folder, files.CONFIG_FILES)

    def read(name: str) -> dict[str, Any]:
        return read_json(paths[name]) if name in paths else {}

    config = read(files.CONFIG)
    decoder = config.get("added_tokens_decoder")
    if decoder is None:  # the older layout
        config |= read(files.SPECIAL_TOKENS)
        ids = read(files.ADDED_TOKENS)
        listed = dict(added_token(paths[files.ADDED_TOKENS], index, {"content": text}) for text, index in ids.items())
    elif isinstance(decoder, dict):
        listed = dict(added_token(paths[files.CONFIG], index, record) for index, record in decoder.items())
        # Beside another folder's config that lists the added tokens, transformers reads neither of the older files.
        if paths[files.CONFIG].parent != folder:
            if read(files.ADDED_TOKENS).keys() - {token.text for token in listed.values()}:
                raise _hidden(paths[files.ADDED_TOKENS])
            if named_tokens(read(files.SPECIAL_TOKENS)).items() - named_tokens(config).items():
                raise _hidden(paths[files.SPECIAL_TOKENS])
    else:
        raise malformed(paths[files.CONFIG], "its `added_tokens_decoder` does not map ids to tokens")

    pipeline = read_pipeline(paths, config)
    own = pipeline.added if pipeline else {}
    saved = SavedTokenizer(folder, paths, config, pipeline, added=own | listed)
    if "tokenizer.json" in paths:  # its own added tokens win
        texts = {token.text for token in own.values()}
        saved.added = {index: token for index, token in listed.items() if token.text not in texts} | own
        if differing := [token.text for index, token in listed.items() if own.get(index, token).text != token.text]:
            message = f"`tokenizer.json` has other tokens at the ids that its config gives {fold_names(differing)}"
            saved.conflicts.append(Problem("token-conflict", message, "save the tokenizer again into an empty folder"))
    return saved


def named_tokens(config: Mapping[str, Any], model_type: str = "") -> dict[str, str]:
    """The texts of `bos_token`, `eos_token` and so on, by a tokenizer's config or else by its class."""
    class_name = str(config.get("tokenizer_class") or registry.CLASS_OF_MODEL_TYPE.get(model_type))
    named = {**registry.CLASS_DEFAULTS.get(class_name.removesuffix("Fast"), {}), **config}
    for key in ("extra_special_tokens", "model_specific_special_tokens"):
        if isinstance(config.get(key), dict):
            named |= config[key]
    texts = {key: value.get("content") if isinstance(value, dict) else value for key, value in named.items()}
    return {key: text for key, text in texts.items() if _ROLE.fullmatch(key) and isinstance(text, str) and text}


def _choose(base: Path, runs: Sequence[Sequence[Path]]) -> SavedTokenizer:
    """The adapters' tokenizer if they have one. Of several, the last that holds the added tokens of all."""
    owners = [list(filter(files.holds_tokenizer, run)) for run in runs]
    candidates = [read_saved([base, *folders]) for folders in owners if folders] or [read_saved([base])]
    every = {(index, token.text) for saved in candidates for index, token in saved.added.items()}
    for saved in reversed(candidates):
        if len(saved.added) == len(every):
            return saved
    message = "the adapters' tokenizers add different tokens: " + ", ".join(f"`{saved.folder}`" for saved in candidates)
    raise refusal("tokenizer-conflict", message, "merge only adapters that were trained with the same tokenizer")


def _add_tokens(saved: SavedTokenizer, texts: Sequence[str]) -> None:
    """As `add_special_tokens` numbers them: a text that is a token already keeps its id."""
    known = {token.text for token in saved.added.values()}
    lacking = [text for text in dict.fromkeys(texts) if text not in known]
    if not lacking:
        return
    if saved.pipeline is None:
        message = f"training added {fold_names(lacking)} to a tokenizer that qconvert cannot edit"
        raise refusal("tokenizer-missing", message, "add them, and save the tokenizer beside the adapter")
    last_regular = max(saved.regular_ids.values(), default=-1)
    for text in lacking:
        next_id = max([last_regular, *saved.added]) + 1
        saved.added[saved.regular_ids.get(text, next_id)] = AddedToken(text, special=True)
    saved.is_amended = True


def _hidden(path: Path) -> Exception:
    message = f"`{path}` changes the tokens, but the `{files.CONFIG}` that was saved with it is missing"
    return refusal("tokenizer-missing", message, "copy all the tokenizer's files, or save it again")
