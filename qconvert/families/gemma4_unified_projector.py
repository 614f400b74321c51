"""The projector of Gemma 4's unified models, which have no towers: pixels and samples are projected directly."""

from functools import partial

import numpy as np

from qconvert import views
from qconvert.families import towers
from qconvert.families.config import Config
from qconvert.families.draft import Draft

DEFAULTS = {
    "patch_size": 16, "pooling_kernel_size": 3, "mm_embed_dim": 3840, "mm_posemb_size": 1120, "rms_norm_eps": 1e-6,
}  # fmt: skip
_FRAME = 640  # samples in one audio token


def build(config: Config, draft: Draft, text_width: int) -> None:
    body = draft.locate(("model.", ""), "vision_embedder.pos_embedding", "embed_vision.pos_embedding")
    _build_vision(config.section("vision_config", DEFAULTS), body, text_width)
    if config.get("audio_config") is not None:
        audio = config.section("audio_config", {})
        audio.require("audio_embed_dim", _FRAME)
        audio.require("rms_norm_eps", 1e-6)
        towers.describe(draft, "audio", text_width, 0, _FRAME, 0, 0)
        draft.metadata["audio.projector_type"] = "gemma4ua"
        draft.metadata["audio.num_mel_bins"] = 128  # required, and then ignored
        draft.metadata["audio.attention.layer_norm_epsilon"] = 1e-6
        body.module("embed_audio.embedding_projection", "mm.a.input_projection", (text_width, _FRAME))


def _build_vision(config: Config, body: Draft, text_width: int) -> None:
    config.require("pooling_kernel_size", 3)
    hidden, positions = config.size("mm_embed_dim"), config.size("mm_posemb_size")
    patch = config.count("patch_size")
    towers.describe(body, "vision", text_width, 0, hidden, 0, 0)
    body.metadata.update(
        {
            "vision.projector_type": "gemma4uv",
            "vision.image_size": 224,  # required, though images keep their own size
            "vision.patch_size": patch,
            "vision.attention.layer_norm_epsilon": config.number("rms_norm_eps"),
        }
    )
    # 3 x 3 patches are flattened together: by transformers with the colours last, by llama.cpp with them first.
    order = np.arange((3 * patch) ** 2 * 3).reshape(-1, 3).T.ravel()
    colours_first = partial(views.take_columns, order=order)
    embedder = body.locate(("vision_embedder.", "embed_vision."), "pos_embedding").under("", "v.")
    embedder.module("patch_ln1", "patch_norm.1", order.shape, colours_first, bias=True)
    embedder.module("patch_dense", "patch_embd", (hidden, len(order)), colours_first)
    embedder.move("patch_dense.bias", "patch_embd.bias", (hidden,))
    embedder.module("patch_ln2", "patch_norm.2", (hidden,), bias=True)
    embedder.module("pos_norm", "patch_norm.3", (hidden,), bias=True)
    table = views.reshape(embedder.take("pos_embedding", (positions, 2, hidden)), (-1, hidden))
    by_axis = views.take_rows(table, np.arange(2 * positions).reshape(-1, 2).T.ravel())
    embedder.put("position_embd.weight", views.reshape(by_axis, (2, positions, hidden)))
    projection = body.locate(("embed_vision.", "embed_vision.multimodal_embedder."), "embedding_projection.weight")
    projection.module("embedding_projection", "mm.input_projection", (text_width, hidden))
