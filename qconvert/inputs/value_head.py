"""A reward model's head, which LLaMA-Factory keeps in a file of its own (`fix_valuehead_checkpoint` in its source)."""

from pathlib import Path

from qconvert.base.errors import refusal
from qconvert.core.checkpoint import Checkpoint
from qconvert.inputs.folder import require_whole
from qconvert.inputs.tokenizer import files

FILES = ("value_head.safetensors", "value_head.bin")
CRITIC_HINT = "if it is only PPO's critic and you want the chat model, move that file out of the folder"


def find_value_head(checkpoint: Checkpoint) -> Path | None:
    """The adapters', or else the base's."""
    path = checkpoint.adapter_value_head or next(iter(files.find(checkpoint.folder, FILES).values()), None)
    if path:
        require_whole(path)
    return path


def refuse_value_head(checkpoint: Checkpoint) -> None:
    """For outputs that have no place for one."""
    if path := find_value_head(checkpoint):
        message = f"`{path}` makes this a reward model, and a GGUF has no place for that head"
        raise refusal("value-head", message, f"use `qconvert merge`, which keeps it; {CRITIC_HINT}")
