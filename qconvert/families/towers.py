"""What the projectors share: the metadata of a vision or audio tower, and how its images are normalized."""

from qconvert.checkpoint import Checkpoint
from qconvert.errors import refusal
from qconvert.families.config import Config
from qconvert.families.draft import Draft
from qconvert.formats.json_file import read_json


def describe(draft: Draft, sense: str, text_width: int, layers: int, hidden: int, inner: int, heads: int) -> None:
    """`sense` is `vision` or `audio`."""
    draft.metadata.update(
        {
            f"has_{sense}_encoder": True,
            f"{sense}.projection_dim": text_width,
            f"{sense}.block_count": layers,
            f"{sense}.embedding_length": hidden,
            f"{sense}.feed_forward_length": inner,
            f"{sense}.attention.head_count": heads,
        }
    )


def image_statistics(checkpoint: Checkpoint) -> dict[str, list[float]]:
    images = _image_processor(checkpoint)
    if images.get("do_normalize") is False:
        return {"vision.image_mean": [0.0] * 3, "vision.image_std": [1.0] * 3}
    return {"vision.image_mean": images.numbers("image_mean", 3, 0), "vision.image_std": images.numbers("image_std", 3)}


def _image_processor(checkpoint: Checkpoint) -> Config:
    """The settings that were saved last. transformers 5 nests them in the processor's file, and prefers that."""
    for folder in reversed(checkpoint.side_folders):
        nested, alone = folder / "processor_config.json", folder / "preprocessor_config.json"
        if nested.exists() and "image_processor" in (values := read_json(nested)):
            return Config(values, file=nested.name).section("image_processor", {})
        if alone.exists():
            return Config(read_json(alone), file=alone.name)
    message = f"`{checkpoint.label}` has no `preprocessor_config.json`, which says how images are normalized"
    raise refusal("missing-file", message, "copy it from the base model, or pass `--text-only`")
