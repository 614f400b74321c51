"""Whether a model embeds or scores texts in place of generating them. Its config alone does not tell."""

import re
from dataclasses import dataclass, replace
from enum import Enum, auto
from pathlib import Path

from qconvert import limits
from qconvert.checkpoint import Checkpoint
from qconvert.families.config import Config
from qconvert.formats import sentence_modules
from qconvert.formats.json_file import open_input, read_json
from qconvert.formats.sentence_modules import Module

# In the safetensors metadata. A merged folder has another name than its base, and no model card.
KEY = "qconvert.task"
_RERANK = "rerank"
_GENERATE = "generate"

# Qwen3-Reranker was released with a chat model's config, so llama.cpp's converter too goes by its name or its card.
_RERANKER_TYPE = "qwen3"
_RERANKER_NAME = re.compile(r"qwen3[-_ ]reranker", re.IGNORECASE)
_RERANKER_TITLE = re.compile(rb"# qwen3-reranker", re.IGNORECASE)


class Kind(Enum):
    EMBEDDING = auto()  # pools the hidden states into a vector
    CLASSIFIER = auto()  # scores the last token with a `score` head
    YES_NO = auto()  # scores by the logit of one next token against another's


@dataclass(frozen=True)
class Task:
    kind: Kind
    files: dict[str, Path]  # those of sentence-transformers, if it saved the model as this kind
    modules: list[Module]

    @property
    def settings(self) -> Config:
        return self._config(sentence_modules.SETTINGS)

    @property
    def backbone_settings(self) -> Config:
        return self._config(sentence_modules.BACKBONE_SETTINGS)

    def module(self, name: str) -> Config | None:
        """The settings of the first module of a class, such as `Pooling`."""
        for module in self.modules:
            if module.name == name:
                path = f"{module.folder}/config.json"
                if path not in self.files:
                    raise sentence_modules.missing_file(self.files[sentence_modules.MODULES].parent / path)
                return self._config(path)
        return None

    def _config(self, name: str) -> Config:
        return Config(read_json(self.files[name]) if name in self.files else {}, file=name)


def read_task(checkpoint: Checkpoint) -> Task | None:
    """None for a model that generates text."""
    if checkpoint.metadata.get(KEY) == _GENERATE:
        return None
    files = sentence_modules.module_files(checkpoint.side_folders)
    listing = files.get(sentence_modules.MODULES)
    modules = sentence_modules.read_modules(listing) if listing else []
    names = {module.name for module in modules}
    if "ForSequenceClassification" in str(checkpoint.config.get("architectures")):
        if names & {"Pooling", "LogitScore"}:  # left from the base on which the classifier was trained
            return Task(Kind.CLASSIFIER, {}, [])
        return Task(Kind.CLASSIFIER, files, modules)
    if "LogitScore" in names:
        return Task(Kind.YES_NO, files, modules)
    if modules:
        return Task(Kind.EMBEDDING, files, modules)
    return Task(Kind.YES_NO, {}, []) if is_qwen3_reranker(checkpoint) else None


def is_qwen3_reranker(checkpoint: Checkpoint) -> bool:
    if checkpoint.config.get("model_type") != _RERANKER_TYPE:
        return False
    if checkpoint.metadata.get(KEY) == _RERANK:
        return True
    folder = checkpoint.folder.resolve()
    # The hub's cache keeps a model in `models--OWNER--NAME/snapshots/COMMIT`.
    folder_name = folder.parent.parent.name if folder.parent.name == "snapshots" else folder.name
    saved_name = Path(str(checkpoint.config.get("_name_or_path"))).name
    if any(map(_RERANKER_NAME.search, (folder_name, Path(checkpoint.label).name, saved_name))):
        return True
    if not (folder / "README.md").is_file():
        return False
    card = open_input(folder / "README.md")
    return _RERANKER_TITLE.search(card.read(0, min(card.size, limits.JSON_BYTES))) is not None


def with_task_recorded(checkpoint: Checkpoint) -> Checkpoint:
    """For writing a folder, which would otherwise lose what only the base's name or card says."""
    if not is_qwen3_reranker(checkpoint):
        return checkpoint
    return replace(checkpoint, metadata=checkpoint.metadata | {KEY: _RERANK})


def as_generator(checkpoint: Checkpoint) -> Checkpoint:
    """A yes-no reranker, to be converted as the language model that it also is."""
    return replace(checkpoint, metadata=checkpoint.metadata | {KEY: _GENERATE})
