"""What an output is called if the user does not say."""

import os
import re
from pathlib import Path

from qconvert.core.checkpoint import Checkpoint


def default_output(checkpoint: Checkpoint, suffix: str) -> Path:
    """The input's name followed by `suffix`, such as `-merged` or `-q8_0.gguf`.

    It is in the working directory, unless that lies below an input folder; then it is beside that folder.
    """
    label = (checkpoint.label, *checkpoint.adapter_labels)[-1]
    named = Path(os.path.abspath(label if os.path.exists(label) else label.partition("@")[0]))
    is_step = re.fullmatch(r"checkpoint-\d+", named.name) and named.parent.name
    name = f"{named.parent.name}-{named.name}" if is_step else named.name or "model"
    folders = {folder.resolve() for folder in (checkpoint.folder, *checkpoint.adapter_folders)}
    above = [parent for parent in Path.cwd().parents if parent in folders]
    return (above[-1].parent if above else Path()) / (name + suffix)
