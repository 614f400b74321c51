"""A model as the rest of the package sees it: a config, a dict of lazy tensors, and where its other files are."""

import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from qconvert.formats.stored import InputFile
from qconvert.tensor import Tensor

# The start of the names of a multimodal model's weights that are not its language model's.
TOWER = re.compile(
    r"(model\.)?(language_model\.)?(vision_tower|audio_tower|vision_model|visual|multi_modal_projector|connector"
    r"|embed_vision|embed_audio|vision_embedder|image_newline)\b"
)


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

    @property
    def text_config(self) -> dict[str, Any]:
        """The language model's config: a multimodal model nests it."""
        nested = self.config.get("text_config")
        return nested if isinstance(nested, dict) else self.config
