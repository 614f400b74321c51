"""A model as the rest of the package sees it: a config, a dict of lazy tensors, and where its other files are."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar, cast

from qconvert.core.stored import InputFile
from qconvert.core.tensor import Tensor

Config = TypeVar("Config", bound=Mapping[str, Any])


@dataclass(frozen=True)
class Checkpoint:
    """Steps such as merging return a changed copy (`dataclasses.replace`)."""

    label: str  # the folder or hub id, as the user gave it
    folder: Path
    config: dict[str, Any]  # config.json, as plain JSON
    tensors: dict[str, Tensor]  # by their names on disk, unpacked, without companions
    metadata: dict[str, str] = field(default_factory=dict)  # of the safetensors headers
    files: tuple[InputFile, ...] = ()  # every weight file that the tensors read from
    adapter_folders: tuple[Path, ...] = ()  # of the adapters merged in, in order
    adapter_labels: tuple[str, ...] = ()
    unmerged: dict[str, Tensor] | None = None  # the tensors before any adapter was merged
    notes: tuple[str, ...] = ()  # lines for the closing summary
    # For each adapter's folder, the other folders of its run with their labels, the least specific first.
    run_folders: dict[Path, dict[Path, str]] = field(default_factory=dict)
    trained_keys: tuple[str, ...] = ()  # the keys of `config` that training changed
    new_tokens: tuple[str, ...] = ()  # special tokens that training added, and that no tokenizer's files may list
    unused_pad: int | None = None  # a pad token that training added without a row
    adapter_value_head: Path | None = None

    @property
    def runs(self) -> list[list[Path]]:
        """For each adapter, the folders of its run, with its own last."""
        return [[*self.run_folders.get(folder, ()), folder] for folder in self.adapter_folders]

    @property
    def side_folders(self) -> list[Path]:
        """Wherever tokenizers, processors and the like may be. Later folders win."""
        return [self.folder, *(folder for run in self.runs for folder in run)]

    def label_of(self, folder: Path) -> str:
        """One of `side_folders`, as the user knows it."""
        labels = {inner: label for run in self.run_folders.values() for inner, label in run.items()}
        labels |= dict(zip(self.adapter_folders, self.adapter_labels, strict=False))
        return labels.get(folder, self.label)

    @property
    def text_config(self) -> dict[str, Any]:
        return text_config(self.config)


def text_config(config: Config) -> Config:
    """The language model's config: a multimodal model nests it."""
    nested = config.get("text_config")
    return cast(Config, nested) if isinstance(nested, dict) else config
