"""What is known about a tokenizer, whichever files it came from."""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeAlias

from qconvert.base.errors import Problem

TOKEN_FLAGS = ("lstrip", "normalized", "rstrip", "single_word", "special")

Frame: TypeAlias = tuple[list[int], list[int]]  # the ids that are put before and after a text


@dataclass(frozen=True)
class AddedToken:
    """A token that is matched in the raw text, before any splitting."""

    text: str
    special: bool
    rstrip: bool = False  # it swallows the white space that follows it
    lstrip: bool = False
    normalized: bool = False
    single_word: bool = False


@dataclass(frozen=True)
class Vocabulary:
    """The large part of a tokenizer. Added tokens may or may not be among `ids`."""

    algorithm: str  # `BPE`, `Unigram`, `WordPiece`
    ids: dict[str, int]
    merges: list[str] = field(default_factory=list)  # `left right`, in order of rank
    scores: list[float] | None = None  # by id, where a SentencePiece file gives them in place of merges
    byte_fallback: bool = False
    ignore_merges: bool = False  # a word that is a token is taken whole


@dataclass(frozen=True)
class Pipeline:
    """How text becomes ids."""

    source: Path  # `tokenizer.json`, `tokenizer.model` or `vocab.json`
    added: dict[int, AddedToken]
    steps: list[dict[str, Any]]  # the normalizers, then the pre-tokenizers, as tokenizer.json spells them
    frame: Frame | None  # if this file says
    vocabulary: Callable[[], Vocabulary]  # reads it anew: Gemma's takes 150 MB, so nothing holds on to it


@dataclass(frozen=True)
class Tokenizer:
    files: dict[str, Path]  # the tokenizer, template and generation files in force, by name
    model_type: str
    pipeline: Pipeline | None  # None if the folder has no vocabulary, or one in a format that only gets copied
    added: dict[int, AddedToken]  # from all the files
    special_tokens: dict[str, str]  # `bos_token`, `eos_token` and so on, which a template gets as variables
    special_ids: dict[str, int]  # of those among them that are tokens, under the same keys
    add_bos: bool  # plain text gets a BOS. A chat gets only what its template writes
    add_eos: bool
    chat_templates: dict[str, str]  # by name; the usual one is `default`
    chat_start_id: int | None  # the added token that the template starts a chat with
    turn_end_id: int | None  # the added token that the template ends the assistant's turn with
    stops: dict[int, str]  # every token that should stop generation, with its text; the turn's end comes first
    declared_stops: dict[str, list[int]]  # the stop ids that each of the config files gives
    generation: dict[str, Any]  # generation_config.json, or nothing
    conflicts: list[Problem]  # where the files contradict each other, or the template does not run
    notes: list[str]  # lines for the closing summary
    folder: Path  # whose tokenizer this is
    template_folder: Path | None  # whose chat template
    is_amended: bool  # `added` and the pad token are not as `files` give them

    @property
    def chat_template(self) -> str | None:
        return self.chat_templates.get("default")

    @property
    def bos_id(self) -> int | None:
        return self.special_ids.get("bos_token")

    @property
    def eos_id(self) -> int | None:
        return self.special_ids.get("eos_token")

    @property
    def template_writes_bos(self) -> bool:
        return self.bos_id is not None and self.chat_start_id == self.bos_id

    def count(self) -> int:
        """One more than the highest id. This reads the whole vocabulary."""
        regular = self.pipeline.vocabulary().ids.values() if self.pipeline else ()
        return max(max(regular, default=-1), max(self.added, default=-1)) + 1
