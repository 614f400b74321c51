"""MLX-LM's adapters, and Unsloth's from a Mac. Keys are a module's name and `lora_a`, `lora_b` or, for DoRA, `m`."""

from collections import defaultdict
from collections.abc import Mapping
from typing import Any

from qconvert.adapters.edits import Edits, Lora, Saved, is_zero, misfit, take, zero_scale
from qconvert.adapters.trainers import mlx_lm, unsloth
from qconvert.base import limits
from qconvert.base.errors import fold_names, refusal, show_shape
from qconvert.core.lowrank import product
from qconvert.core.tensor import Tensor
from qconvert.models.names import EMBEDDING_MODULES


def read_edits(tensors: Mapping[str, Tensor], config: dict[str, Any]) -> Edits:
    kind = mlx_lm.kind(config)
    if kind not in ("lora", "dora"):
        message = f"the MLX fine-tune is of type `{kind[:80]}`, and qconvert merges LoRA and DoRA"
        raise refusal("adapter-kind", message, "run `mlx_lm.fuse --dequantize`, then give qconvert that folder")
    scale, scales = mlx_lm.scale(config), unsloth.mlx_scales(config)
    if scale == 0 and not scales:
        raise zero_scale("scale")
    modules: dict[str, dict[str, Tensor]] = defaultdict(dict)
    for key, tensor in tensors.items():
        module, _, role = key.rpartition(".")
        modules[module][role] = tensor
    adapted = {module: roles for module, roles in modules.items() if {"lora_a", "lora_b"} & set(roles)}
    loras = [_lora(module, roles, scales.get(module, scale), kind == "dora") for module, roles in adapted.items()]
    # Unsloth also saves whatever else was trained, such as an embedding or the norms.
    whole = [(module, role) for module, roles in modules.items() for role in roles if role in ("weight", "bias")]
    saved = [Saved(f"{module}.{role}", modules[module].pop(role), trained=True) for module, role in whole]
    if unused := [f"{module}.{role}" for module, roles in modules.items() for role in roles]:
        message = f"nothing in `adapter_config.json` accounts for {fold_names(unused)}"
        raise refusal("adapter-unused", message, "use the `adapter_config.json` that was saved with these weights")
    return Edits(loras, saved=saved)


def _lora(module: str, roles: dict[str, Tensor], scale: float, dora: bool) -> Lora:
    """A linear layer's update is (a·b)ᵀ, an embedding's a·b, and that of a stack of experts b·a."""
    a, b = take(roles, module, "lora_a"), take(roles, module, "lora_b")
    stacked, embedding = len(a.shape) == 3, module.rpartition(".")[2].startswith(EMBEDDING_MODULES)
    left, right = (b, a) if stacked else (a, b)
    if len(a.shape) > 3 or (*left.shape[:-2], left.width) != right.shape[:-1]:
        raise misfit(module, f"{show_shape(a.shape)} and {show_shape(b.shape)}")
    limits.require_within(left.width, limits.RANK, f"the rank of `{module}`")
    factors = product(left, right) if stacked or embedding else product(left, right).transposed()
    magnitude = take(roles, module, "m") if dora else None
    if magnitude and magnitude.shape != factors.shape[:-1]:
        raise misfit(module, f"`m` of {show_shape(magnitude.shape)} for {factors.shape[-2]} outputs")
    zero = is_zero(b) or is_zero(a)
    if scale == 0 and not zero:
        raise zero_scale("unsloth_mlx_lora_module_scales", module)
    return Lora(module, factors.scaled(scale), zero, embedding=embedding, magnitude=magnitude, reaches_head=embedding)
