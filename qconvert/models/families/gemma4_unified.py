"""Gemma 4's unified models, which have no encoders: pixels and samples are projected directly."""

from dataclasses import replace
from functools import partial

import numpy as np

from qconvert.core import views
from qconvert.models import gguf_map
from qconvert.models.families.gemma4 import GEMMA4, Gemma4Settings
from qconvert.models.family import Tower
from qconvert.models.gguf_map import GgufModel
from qconvert.models.schema import Schema
from qconvert.models.settings import Settings, count, number, optional_size, size


class UnifiedSettings(Gemma4Settings):
    max_position_embeddings = size(262144)
    sliding_window = size(1024)
    hidden_size_per_layer_input = optional_size()


class VisionSettings(Settings):
    patch_size = count(16)
    pooling_kernel_size = count(3)
    mm_embed_dim = size(3840)
    mm_posemb_size = size(1120)
    rms_norm_eps = number(1e-6)

    @property
    def token_values(self) -> int:
        """A token's patches are flattened together."""
        return (self.pooling_kernel_size * self.patch_size) ** 2 * 3


class AudioSettings(Settings):
    audio_embed_dim = size(640)  # samples in one token


def _body(schema: Schema) -> Schema:
    return schema.locate(("model.", ""), "vision_embedder.pos_embedding", "embed_vision.pos_embedding")


def _vision_schema(settings: VisionSettings, schema: Schema, text_width: int) -> None:
    hidden = settings.mm_embed_dim
    body = _body(schema)
    embedder = body.locate(("vision_embedder.", "embed_vision."), "pos_embedding")
    embedder.module("patch_ln1", settings.token_values, bias=True)
    embedder.module("patch_dense", hidden, settings.token_values, bias=True)
    embedder.module("patch_ln2", hidden, bias=True)
    embedder.module("pos_norm", hidden, bias=True)
    embedder.parameter("pos_embedding", settings.mm_posemb_size, 2, hidden)
    projection = body.locate(("embed_vision.", "embed_vision.multimodal_embedder."), "embedding_projection.weight")
    projection.module("embedding_projection", text_width, hidden)


def _audio_schema(settings: AudioSettings, schema: Schema, text_width: int) -> None:
    _body(schema).module("embed_audio.embedding_projection", text_width, settings.audio_embed_dim)


_VISION_NAMES = {
    "patch_ln1": "v.patch_norm.1",
    "patch_dense": "v.patch_embd",
    "patch_ln2": "v.patch_norm.2",
    "pos_norm": "v.patch_norm.3",
    "pos_embedding": "v.position_embd.weight",
    "embedding_projection": "mm.input_projection",
}
_AUDIO_NAMES = {"embed_audio.embedding_projection": "mm.a.input_projection"}


def _vision_to_gguf(settings: VisionSettings, model: GgufModel) -> None:
    gguf_map.require(settings, "pooling_kernel_size", 3)
    hidden = settings.mm_embed_dim
    positions = settings.mm_posemb_size
    gguf_map.write_tower(model, "vision", layers=0, hidden=hidden, inner=0, heads=0, eps=settings.rms_norm_eps)
    model.set("vision.projector_type", "gemma4uv")
    model.set("vision.image_size", 224)  # required, though images keep their own size
    model.set("vision.patch_size", settings.patch_size)
    # transformers flattens the patches with the colours last, and llama.cpp with them first.
    colours_first = np.arange(settings.token_values).reshape(-1, 3).T.ravel()
    model.change(r"patch_norm\.1|patch_embd\.weight", partial(views.take_columns, order=colours_first))
    table = views.reshape(model.tensors["v.position_embd.weight"], (-1, hidden))
    by_axis = views.take_rows(table, np.arange(2 * positions).reshape(-1, 2).T.ravel())
    model.tensors["v.position_embd.weight"] = views.reshape(by_axis, (2, positions, hidden))


def _audio_to_gguf(settings: AudioSettings, model: GgufModel) -> None:
    gguf_map.require(settings, "audio_embed_dim", 640)
    gguf_map.require(settings, "rms_norm_eps", 1e-6)
    gguf_map.write_tower(model, "audio", layers=0, hidden=settings.audio_embed_dim, inner=0, heads=0, eps=1e-6)
    model.set("audio.projector_type", "gemma4ua")
    model.set("audio.num_mel_bins", 128)  # required, and then ignored


FAMILIES = [
    replace(
        GEMMA4,
        model_type="gemma4_unified_text",
        wrappers=("gemma4_unified",),
        causal_lm="Gemma4UnifiedForCausalLM",
        settings=UnifiedSettings,
        towers=(
            Tower(
                sense="vision",
                settings=VisionSettings,
                schema=_vision_schema,
                gguf_names=_VISION_NAMES,
                to_gguf=_vision_to_gguf,
            ),
            Tower(
                sense="audio",
                settings=AudioSettings,
                schema=_audio_schema,
                gguf_names=_AUDIO_NAMES,
                to_gguf=_audio_to_gguf,
            ),
        ),
    )
]
