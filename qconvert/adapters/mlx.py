"""MLX-LM's adapters, and Unsloth's from a Mac. Keys are a module's name and `lora_a`, `lora_b` or, for DoRA, `m`."""

from collections import defaultdict
from collections.abc import Mapping

from qconvert.adapters.edits import Edits, Lora, Saved, is_zero, misfit, refuse_unused, show_pair, take, zero_scale
from qconvert.adapters.trainers.mlx_lm import MlxConfig
from qconvert.base.errors import refusal, show_shape
from qconvert.core.lowrank import product
from qconvert.core.tensor import Tensor
from qconvert.models.names import EMBEDDING_MODULES


def read_edits(tensors: Mapping[str, Tensor], config: MlxConfig) -> Edits:
    kind = config.kind()
    if kind not in ("lora", "dora"):
        message = f"the MLX fine-tune is of type `{kind[:80]}`, and qconvert merges LoRA and DoRA"
        raise refusal("adapter-kind", message, "run `mlx_lm.fuse --dequantize`, then give qconvert that folder")
    scale = config.scale()
    scales = config.unsloth_mlx_lora_module_scales
    if scale == 0 and not scales:
        raise zero_scale("scale")
    modules: dict[str, dict[str, Tensor]] = defaultdict(dict)
    for key, tensor in tensors.items():
        module, _, role = key.rpartition(".")
        modules[module][role] = tensor
    edits = Edits()
    for module, roles in modules.items():
        if "lora_a" in roles or "lora_b" in roles:
            edits.loras.append(_lora(module, roles, scales.get(module, scale), dora=kind == "dora"))
        for role in ("weight", "bias"):  # Unsloth also saves whatever else was trained, such as the norms
            if role in roles:
                edits.saved.append(Saved(f"{module}.{role}", roles.pop(role), trained=True))
    refuse_unused(modules)
    return edits


def _lora(module: str, roles: dict[str, Tensor], scale: float, dora: bool) -> Lora:
    """A linear layer's update is (a·b)ᵀ, an embedding's a·b, and that of a stack of experts b·a."""
    a, b = take(roles, module, "lora_a"), take(roles, module, "lora_b")
    stacked = len(a.shape) == 3
    embedding = module.rpartition(".")[2].startswith(EMBEDDING_MODULES)
    left, right = (b, a) if stacked else (a, b)
    if len(a.shape) > 3 or (*left.shape[:-2], left.width) != right.shape[:-1]:
        raise misfit(module, show_pair(a, b))
    factors = product(left, right) if stacked or embedding else product(left, right).transposed()
    magnitude = take(roles, module, "m") if dora else None
    if magnitude and magnitude.shape != factors.shape[:-1]:
        raise misfit(module, f"`m` of {show_shape(magnitude.shape)} for {factors.shape[-2]} outputs")
    zero = is_zero(b, a)
    if scale == 0 and not zero:
        raise zero_scale("unsloth_mlx_lora_module_scales", module)
    return Lora(module, factors.scaled(scale), zero, embedding=embedding, magnitude=magnitude, reaches_head=embedding)
