"""Which of a repository's files are downloaded when it is opened: those that are read or copied by their paths.

A model's own weights, and any file that matters only by its name, are not among them.
"""

from collections.abc import Callable, Collection, Iterable
from contextlib import suppress
from pathlib import Path, PurePosixPath

from qconvert.base.errors import Refusal
from qconvert.inputs import sentence_modules
from qconvert.inputs.tokenizer import files

_SMALL_FILES = (
    "config.json", "adapter_config.json", "generation_config.json", "args.json", "sft_args.json",
    "model.safetensors.index.json", "pytorch_model.bin.index.json",
    "processor_config.json", "preprocessor_config.json", "*_preprocessor_config.json",
    "value_head.safetensors", "value_head.bin", "qconvert.update",
    "README.md", "LICEN[SC]E", "LICENSE.txt", "LICENSE.md", "NOTICE", "NOTICE.txt", "NOTICE.md", "USE_POLICY.md",
    sentence_modules.MODULES, sentence_modules.MODEL_CONFIG, sentence_modules.BACKBONE_CONFIG,
    *files.ALL_FILES,
)  # fmt: skip
_RECIPES = ("*.yaml", "*.yml")


def download_small_files(names: Collection[str], download: Callable[[str], Path], *, of_training: bool) -> None:
    """Of one folder, which holds `names`. Some files say which others are needed."""

    def take(patterns: Iterable[str]) -> dict[str, Path]:
        matches = (name for pattern in patterns for name in names if PurePosixPath("/", name).match("/" + pattern))
        return {name: download(name) for name in sorted(matches)}

    paths = take((*_SMALL_FILES, *_RECIPES) if of_training else _SMALL_FILES)
    # A custom architecture's code is copied to a merged folder. It is never run.
    if any(b'"auto_map"' in path.read_bytes() for name, path in paths.items() if name.endswith("config.json")):
        take(["*.py"])
    patterns = []
    if listing := paths.get(sentence_modules.MODULES):
        with suppress(Refusal):  # a damaged list is reported by whoever needs it
            patterns = sentence_modules.module_patterns(listing)
    take(patterns)
