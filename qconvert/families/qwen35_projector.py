"""Qwen3.5's vision tower and its patch merger."""

import math

from qconvert import views
from qconvert.families import decoder, towers
from qconvert.families.config import Config
from qconvert.families.draft import Draft

DEFAULTS = {
    "depth": 27, "hidden_size": 1152, "intermediate_size": 4304, "num_heads": 16, "patch_size": 16,
    "num_position_embeddings": 2304,
}  # fmt: skip
_FIXED = {"in_channels": 3, "spatial_merge_size": 2, "temporal_patch_size": 2}


def build(config: Config, draft: Draft, text_width: int) -> None:
    vision = config.section("vision_config", DEFAULTS)
    vision.require("hidden_act", *decoder.TANH_GELU)
    for key, value in _FIXED.items():
        vision.require(key, value)
    hidden, inner, layers = vision.size("hidden_size"), vision.size("intermediate_size"), vision.count("depth")
    patch, positions = vision.count("patch_size"), vision.size("num_position_embeddings")
    towers.describe(draft, "vision", text_width, layers, hidden, inner, vision.count("num_heads"))
    draft.metadata.update(
        {
            "projector_type": "qwen3vl_merger",
            "use_gelu": True,
            "vision.image_size": math.isqrt(positions) * patch,
            "vision.patch_size": patch,
            "vision.spatial_merge_size": 2,
            "vision.attention.layer_norm_epsilon": 1e-6,  # fixed in transformers
            "vision.is_deepstack_layers": [False] * layers,
        }
    )
    tower = draft.locate(("model.visual.", "visual.", "model.language_model.visual."), "pos_embed.weight")
    # The kernel spans two frames, and llama.cpp takes one 2-D kernel for each.
    kernel = views.reshape(tower.take("patch_embed.proj.weight", (hidden, 3, 2, patch, patch)), (-1, 2 * patch, patch))
    for frame, name in enumerate(("v.patch_embd.weight", "v.patch_embd.weight.1")):
        rows = views.slice_rows(kernel, frame * patch, (frame + 1) * patch)
        tower.put(name, views.reshape(rows, (hidden, 3, patch, patch)))
    tower.move("patch_embed.proj.bias", "v.patch_embd.bias", (hidden,))
    tower.module("pos_embed", "v.position_embd", (positions, hidden))
    for index in range(layers):
        layer = tower.under(f"blocks.{index}.", f"v.blk.{index}.")
        for number in (1, 2):
            layer.module(f"norm{number}", f"ln{number}", (hidden,), bias=True)
        layer.module("attn.qkv", "attn_qkv", (3 * hidden, hidden), bias=True)
        layer.module("attn.proj", "attn_out", (hidden, hidden), bias=True)
        layer.module("mlp.linear_fc1", "ffn_up", (inner, hidden), bias=True)
        layer.module("mlp.linear_fc2", "ffn_down", (hidden, inner), bias=True)
    tower.module("merger.norm", "v.post_ln", (hidden,), bias=True)
    tower.module("merger.linear_fc1", "mm.0", (4 * hidden, 4 * hidden), bias=True)
    tower.module("merger.linear_fc2", "mm.2", (text_width, 4 * hidden), bias=True)
