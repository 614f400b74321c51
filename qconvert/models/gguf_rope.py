"""RoPE as llama.cpp's keys and frequency tables."""

import math

from qconvert.core import views
from qconvert.models.gguf_map import GgufModel, require, unsupported
from qconvert.models.rope import SLIDING, Rope, RopeSettings

# Dynamic scaling changes nothing up to the context length that the file states.
LINEAR = ("default", "dynamic", "linear")
PLAIN = (*LINEAR, "yarn")
# These need a table of divisors, one for each rotated pair. Only some architectures load those.
TABLES = ("llama3", "longrope")

_USUAL_BETAS = {"beta_fast": 32.0, "beta_slow": 1.0}


def write_rope(rope: Rope, model: GgufModel, size: int, types: tuple[str, ...] = PLAIN, partial: bool = False) -> None:
    """`size` is how many of a head's values are rotated; only with `partial` may that be fewer than all."""
    if rope.rope_type not in types:
        raise unsupported(rope, "rope_type", f"has only these kinds of RoPE: {', '.join(types)}")
    if not partial:
        require(rope, "partial_rotary_factor", 1.0)
    model.set("rope.freq_base", rope.rope_theta)
    if rope.rope_type == "linear" or (rope.rope_type == "proportional" and rope.values.get("factor") not in (None, 1)):
        model.set("rope.scaling.type", "linear")
        model.set("rope.scaling.factor", rope.factor)
    if rope.rope_type == "yarn":
        _write_yarn(rope, model)
    if rope.rope_type == "llama3":
        model.tensors["rope_freqs.weight"] = views.constant(rope.blended_divisors(size))
    if rope.rope_type == "longrope":
        model.set("rope.scaling.original_context_length", rope.original_max_position_embeddings)
        model.set("rope.scaling.attn_factor", rope.magnitude())
        for length in ("long", "short"):
            model.tensors[f"rope_factors_{length}.weight"] = views.constant(rope.numbers(f"{length}_factor", size // 2))


def write_sliding_rope(settings: RopeSettings, model: GgufModel) -> None:
    """Sliding layers have a base of their own, and llama.cpp never scales them."""
    rope = settings.rope(SLIDING)
    require(rope, "rope_type", "default")
    require(rope, "partial_rotary_factor", 1.0)
    model.set("rope.freq_base_swa", rope.rope_theta)


def _write_yarn(rope: Rope, model: GgufModel) -> None:
    require(rope, "truncate", True)
    model.set("rope.scaling.type", "yarn")
    model.set("rope.scaling.factor", rope.stretch)
    model.set("rope.scaling.original_context_length", rope.original_max_position_embeddings)
    # Only the architectures that have this multiplier, which is written by now, read the betas.
    multiplier = model.get("rope.scaling.yarn_log_multiplier")
    for key, usual in _USUAL_BETAS.items():
        if multiplier is None:
            require(rope, key, usual, None)
        if beta := getattr(rope, key):
            model.set(f"rope.scaling.yarn_{key}", beta)
    applied = rope.yarn_magnitude(1) / rope.yarn_magnitude(multiplier or 0)  # by llama.cpp, unasked
    if not math.isclose(rope.magnitude(), applied):
        model.set("rope.scaling.attn_factor", rope.magnitude() / applied)
