"""Which of a repository's small files are downloaded when it is opened: those that are read or copied by their paths.

Weights, and any file that matters only by its name, are not among them.
"""

from collections.abc import Collection
from pathlib import PurePosixPath

from qconvert.tokenizer import files

_MODEL = (
    "config.json", "adapter_config.json", "generation_config.json",
    "processor_config.json", "preprocessor_config.json", "*_preprocessor_config.json",
    "LICEN[SC]E", "LICENSE.txt", "LICENSE.md", "NOTICE", "NOTICE.txt", "NOTICE.md", "USE_POLICY.md",
)  # fmt: skip
_TOKENIZER = (*files.VOCABULARY_FILES, *files.VOCABULARY_COMPANIONS, *files.SETTINGS_FILES, *files.TEMPLATE_FILES)
_SENTENCE_TRANSFORMERS = (
    "modules.json", "sentence_bert_config.json", "config_sentence_transformers.json",
    "[0-9]_*/config.json", "[0-9]_*/model.safetensors",
)  # fmt: skip
_TRAINING_RECORDS = ("README.md", "args.json", "*.yaml", "*.yml", "trainer_state.json")
_INDEXES = ("model.safetensors.index.json", "pytorch_model.bin.index.json")


def small_files(names: Collection[str], *, of_training: bool) -> list[str]:
    """Among the names in one folder. `of_training` is for an adapter's folder, and the run's folder above it."""
    patterns = [*_MODEL, *_TOKENIZER, *_SENTENCE_TRANSFORMERS, *_INDEXES]
    if of_training:
        patterns += _TRAINING_RECORDS
    return matching(names, patterns)


def matching(names: Collection[str], patterns: Collection[str]) -> list[str]:
    """As `Path.glob` would find them in the folder."""
    return sorted(name for name in names if any(PurePosixPath("/", name).match("/" + p) for p in patterns))
