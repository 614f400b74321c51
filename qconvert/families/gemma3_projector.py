"""Gemma 3's SigLIP tower and its projection."""

import math

from qconvert.families import decoder, towers
from qconvert.families.config import Config
from qconvert.families.draft import Draft

DEFAULTS = {
    "hidden_size": 768, "intermediate_size": 3072, "num_hidden_layers": 12, "num_attention_heads": 12,
    "image_size": 224, "patch_size": 16, "layer_norm_eps": 1e-6,
}  # fmt: skip
_PREFIXES = ("vision_tower.vision_model.", "vision_tower.", "model.vision_tower.vision_model.", "model.vision_tower.")


def build(config: Config, draft: Draft, text_width: int) -> None:
    vision = config.section("vision_config", DEFAULTS)
    vision.require("hidden_act", *decoder.TANH_GELU)
    vision.require("num_channels", 3)
    hidden, inner = vision.size("hidden_size"), vision.size("intermediate_size")
    image, patch, layers = vision.size("image_size"), vision.size("patch_size"), vision.count("num_hidden_layers")
    towers.describe(draft, "vision", text_width, layers, hidden, inner, vision.count("num_attention_heads"))
    draft.metadata.update(
        {
            "projector_type": "gemma3",
            "use_gelu": True,
            "vision.image_size": image,
            "vision.patch_size": patch,
            "vision.attention.layer_norm_epsilon": vision.number("layer_norm_eps"),
        }
    )
    tokens = config.size("mm_tokens_per_image") if "mm_tokens_per_image" in config.values else 256
    if not (pooling := image // patch // math.isqrt(tokens)):
        raise config.invalid("mm_tokens_per_image", "at most one token for each patch")
    if pooling != 4:
        draft.metadata["vision.projector.scale_factor"] = pooling

    tower = draft.locate(_PREFIXES, "embeddings.patch_embedding.weight")
    tower.module("embeddings.patch_embedding", "v.patch_embd", (hidden, 3, patch, patch), bias=True)
    tower.module("embeddings.position_embedding", "v.position_embd", ((image // patch) ** 2, hidden))
    tower.module("post_layernorm", "v.post_ln", (hidden,), bias=True)
    for index in range(layers):
        layer = tower.under(f"encoder.layers.{index}.", f"v.blk.{index}.")
        for number in (1, 2):
            layer.module(f"layer_norm{number}", f"ln{number}", (hidden,), bias=True)
        for role in ("q", "k", "v", "out"):
            layer.module(f"self_attn.{role}_proj", f"attn_{role}", (hidden, hidden), bias=True)
        layer.module("mlp.fc1", "ffn_up", (inner, hidden), bias=True)
        layer.module("mlp.fc2", "ffn_down", (hidden, inner), bias=True)

    projection = draft.locate(("multi_modal_projector.", "model.multi_modal_projector."), "mm_soft_emb_norm.weight")
    projection.move("mm_input_projection_weight", "mm.input_projection.weight", (hidden, text_width))
    projection.module("mm_soft_emb_norm", "mm.soft_emb_norm", (hidden,), decoder.plus_one)
