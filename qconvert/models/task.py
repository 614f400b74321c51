"""Whether a model embeds or scores texts in place of generating them. Its config alone does not tell."""

import re
from dataclasses import dataclass, replace
from enum import Enum, auto
from pathlib import Path

from qconvert.base import limits
from qconvert.core.checkpoint import Checkpoint
from qconvert.formats.json_file import open_input, read_json
from qconvert.inputs import sentence_modules
from qconvert.inputs.sentence_modules import Module
from qconvert.models import anatomy, registry
from qconvert.models.family import Reranker
from qconvert.models.settings import Settings, optional_size

# In the safetensors metadata. A merged folder has another name than its base, and no model card.
KEY = "qconvert.task"
_RERANK = "rerank"
_GENERATE = "generate"
# By a trainer that saves nothing of how it pools or scores.
TRAINED_TO_EMBED = "embed"
TRAINED_TO_ANSWER = "answer"


class SentenceSettings(Settings):
    truncate_dim = optional_size()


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
    def settings(self) -> SentenceSettings:
        return self._config(sentence_modules.MODEL_CONFIG).view(SentenceSettings)

    @property
    def backbone_settings(self) -> Settings:
        return self._config(sentence_modules.BACKBONE_CONFIG)

    def module(self, name: str) -> Settings | None:
        """The settings of the first module of a class, such as `Pooling`."""
        for module in self.modules:
            if module.name == name:
                path = f"{module.folder}/config.json"
                if path not in self.files:
                    raise sentence_modules.missing_file(self.files[sentence_modules.MODULES].parent / path)
                return self._config(path)
        return None

    def _config(self, name: str) -> Settings:
        return Settings(read_json(self.files[name]) if name in self.files else {}, file=name)


def read_task(checkpoint: Checkpoint) -> Task | None:
    """None for a model that generates text."""
    if checkpoint.metadata.get(KEY) == _GENERATE:
        return None
    files = sentence_modules.module_files(checkpoint.side_folders)
    listing = files.get(sentence_modules.MODULES)
    modules = sentence_modules.read_modules(listing) if listing else []
    names = {module.name for module in modules}
    if checkpoint.metadata.get(KEY) == TRAINED_TO_ANSWER and "Pooling" in names:  # left from the base
        return None
    if anatomy.class_name(checkpoint.config).endswith("ForSequenceClassification"):
        if names & {"Pooling", "LogitScore"}:  # left from the base on which the classifier was trained
            return Task(Kind.CLASSIFIER, {}, [])
        return Task(Kind.CLASSIFIER, files, modules)
    if "LogitScore" in names:
        return Task(Kind.YES_NO, files, modules)
    if modules:
        return Task(Kind.EMBEDDING, files, modules)
    return Task(Kind.YES_NO, {}, []) if known_reranker(checkpoint) else None


def is_for_retrieval(checkpoint: Checkpoint) -> bool:
    """Whether a model with no `Task` shows signs of being an embedding model or a reranker all the same."""
    was_trained = checkpoint.metadata.get(KEY) in (TRAINED_TO_EMBED, TRAINED_TO_ANSWER)
    return was_trained or anatomy.is_headless(checkpoint.config)


def known_reranker(checkpoint: Checkpoint) -> Reranker | None:
    """llama.cpp's converter too goes by the name or the card."""
    family = registry.find_family(checkpoint.config)
    reranker = family.reranker if family else None
    is_known = reranker and (checkpoint.metadata.get(KEY) == _RERANK or _is_named(checkpoint, reranker.name))
    return reranker if is_known else None


def _is_named(checkpoint: Checkpoint, pattern: str) -> bool:
    folder = checkpoint.folder.resolve()
    # The hub's cache keeps a model in `models--OWNER--NAME/snapshots/COMMIT`.
    folder_name = folder.parent.parent.name if folder.parent.name == "snapshots" else folder.name
    saved_name = Path(str(checkpoint.config.get("_name_or_path"))).name
    if any(re.search(pattern, name, re.IGNORECASE) for name in (folder_name, Path(checkpoint.label).name, saved_name)):
        return True
    if not (folder / "README.md").is_file():
        return False
    card = open_input(folder / "README.md")
    text = card.first_bytes(limits.JSON_BYTES)
    return re.search(f"# {pattern}".encode(), text, re.IGNORECASE) is not None


def with_task_recorded(checkpoint: Checkpoint) -> Checkpoint:
    """For writing a folder, which would otherwise lose what only the base's name or card says."""
    if not known_reranker(checkpoint):
        return checkpoint
    return replace(checkpoint, metadata=checkpoint.metadata | {KEY: _RERANK})


def as_generator(checkpoint: Checkpoint) -> Checkpoint:
    """A yes-no reranker, to be converted as the language model that it also is."""
    return replace(checkpoint, metadata=checkpoint.metadata | {KEY: _GENERATE})
