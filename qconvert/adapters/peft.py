"""PEFT's tensors, sorted into edits. Keys are `base_model.model.`, a module's name, and a suffix for the role."""

import re
from collections import defaultdict
from collections.abc import Mapping

import numpy as np

from qconvert.adapters import edits
from qconvert.adapters.edits import Edits, Lora, ParameterLora, Saved, Tokens, is_zero, misfit, show_pair, take
from qconvert.adapters.lora_config import LoraConfig
from qconvert.adapters.trainers import tinker
from qconvert.base.dtypes import Floats
from qconvert.base.errors import Refusal, fold_names, refusal, show_shape
from qconvert.core import views
from qconvert.core.lowrank import product
from qconvert.core.tensor import Tensor
from qconvert.models.names import ends_with

# Left in keys by torch.compile, FSDP and activation checkpointing.
_WRAPPERS = re.compile(r"(?<![^.])(_orig_mod|_fsdp_wrapped_module|_checkpoint_wrapped_module)\.")
# `pretrained_model` is the PEFT model inside TRL's wrapper with a value head.
_PREFIX = re.compile(r"^(module\.|pretrained_model\.(?=base_model\.)|base_model\.model\.)+")
# A raw state dict keeps the adapter's name after the role, as in `lora_A.default.weight`.
_ROLE = re.compile(
    r"\.(lora_A|lora_B|lora_embedding_A|lora_embedding_B|lora_magnitude_vector|trainable_tokens_delta)"
    r"(?:\.[^.]+)??(?:\.weight|(\.bias))?$"
)
_TRAINING_ONLY = re.compile(r"\.(lora_velora_embed|lora_monteclora_sampler)(\.|$)")
_HOLDERS = re.compile(r"\.(base_layer|token_adapter|original_module)(?=\.|$)")
_TRAINED_COPY = re.compile(r"\.modules_to_save(\.default|\.[^.]+(?=\.(weight|bias)$))?(?=\.)")
_STACKED = re.compile(r"\.experts\.[a-z]\w*$")  # with 3-D factors, as Tinker saves them
_PAIRS = (("lora_A", "lora_B"), ("lora_embedding_A", "lora_embedding_B"))


def read_edits(tensors: Mapping[str, Tensor], config: LoraConfig) -> Edits:
    found = Edits()
    modules: dict[str, dict[str, Tensor]] = defaultdict(dict)
    unknown = []
    repeated = []
    # After a resize, PEFT saves a trained embedding a second time, without saying that it is the trained one.
    duplicates = {_TRAINED_COPY.sub("", key) for key in tensors if ".modules_to_save." in key}
    for key, tensor in tensors.items():
        if key in duplicates:
            continue
        name = _PREFIX.sub("", _WRAPPERS.sub("", tinker.with_standard_head(key)))
        if match := _ROLE.search(name):
            role = match[1] + (match[2] or "")
            if modules[name[: match.start()]].setdefault(role, tensor) is not tensor:
                repeated.append(key)
        elif ".lora_" not in name:
            found.saved.append(_saved(name, tensor, config))
        elif not _TRAINING_ONLY.search(name):
            unknown.append(key)
    if repeated:
        message = f"the file holds more than one adapter's {fold_names(repeated)}"
        raise refusal("adapter-ambiguous", message, "save each adapter on its own with `save_pretrained`")
    for holder, roles in modules.items():
        _add_module(found, holder, roles, config)
    edits.refuse_unused(modules, unknown)
    if any(config.trained_tokens.values()) and not found.tokens:
        raise edits.incomplete("trainable_tokens_delta")
    return found


def _saved(key: str, tensor: Tensor, config: LoraConfig) -> Saved:
    name = _HOLDERS.sub("", _TRAINED_COPY.sub("", key))
    is_trained_bias = config.bias.lower() in ("all", "lora_only") and name.endswith("bias")
    is_listed = config.saves(name) or is_trained_bias
    trained = ".modules_to_save." in key or (is_listed and ".original_module." not in key)
    return Saved(name, tensor, trained)


def _add_module(found: Edits, holder: str, roles: dict[str, Tensor], config: LoraConfig) -> None:
    """Takes the tensors that it uses out of `roles`."""
    module = _HOLDERS.sub("", holder)
    if "trainable_tokens_delta" in roles and config.trained_tokens:
        found.tokens.append(_tokens(module, roles.pop("trainable_tokens_delta"), config))
    for pair in _PAIRS:
        if not any(role in roles for role in pair):
            continue
        a, b = (take(roles, module, role) for role in pair)
        if len(a.shape) == len(b.shape) == 3 and _STACKED.search(module):
            found.loras.append(_stacked_lora(module, a, b, config))
        elif pair[0] == "lora_A" and _wraps_parameter(module, holder, config):
            depth = holder.count(".base_layer")
            found.parameter_loras.append(ParameterLora(module, depth, a, b, is_zero(b, a)))
        else:
            found.loras.append(_lora(module, a, b, roles, config, embedding=pair[0] != "lora_A"))


def _wraps_parameter(module: str, holder: str, config: LoraConfig) -> bool:
    """A bare target such as `down_proj` would fit any module, but only fused experts hold such parameters."""
    owners = [target.rpartition(".")[0] for target in config.target_parameters]
    fused = module.endswith("experts") or holder.endswith(".base_layer")
    return any(ends_with(module, owner) if owner else fused for owner in owners)


def _stacked_lora(module: str, a: Tensor, b: Tensor, config: LoraConfig) -> Lora:
    """A is [experts, rank, in] and B is [experts, out, rank]. Either may be one matrix that all experts share."""
    rank = a.shape[1]
    if b.width != rank or len({a.shape[0], b.shape[0]} - {1}) > 1:
        raise misfit(module, show_pair(a, b))
    zero = is_zero(b, a)
    return Lora(module, product(b, a).scaled(config.scale(module, rank, zero)), zero)


def _lora(module: str, a: Tensor, b: Tensor, roles: dict[str, Tensor], config: LoraConfig, embedding: bool) -> Lora:
    """A is [rank, in, k...] and B is [out, rank, 1...]. For an embedding, `in` counts the tokens."""
    rank = a.shape[0]
    kernel = a.shape[1:] if len(a.shape) > 2 else ()
    zero = is_zero(b, a)
    if any(part in module for part in config.block_diagonal.target_modules_bd_a):
        a = _block_diagonal(module, a, config.block_diagonal.nblocks)
    elif any(part in module for part in config.block_diagonal.target_modules_bd_b):
        b = _block_diagonal(module, b, config.block_diagonal.nblocks)
    if b.shape[1:] != (rank, *[1] * (len(a.shape) - 2)):
        raise _unpaired(module, a, b, config)
    scale = config.scale(module, rank, zero)
    factors = product(views.reshape(b, (-1, rank)), views.reshape(a, (rank, -1))) if kernel else product(b, a)
    magnitude = _vector(roles, module, "lora_magnitude_vector", b) if config.use_dora else None
    bias = _vector(roles, module, "lora_B.bias", b) if config.lora_bias and not embedding else None
    return Lora(
        module,
        (factors.transposed() if embedding else factors).scaled(scale),
        zero and (bias is None or is_zero(bias)),
        kernel,
        embedding,
        magnitude,
        by_column=embedding,
        bias=bias and views.mapped(bias, lambda values: values * scale),
    )


def _unpaired(module: str, a: Tensor, b: Tensor, config: LoraConfig) -> Refusal:
    """Why B does not take A's outputs."""
    rank = a.shape[0]
    if len(a.shape) == len(b.shape) > 2 and rank % b.shape[1] == 0 and b.size == b.shape[0] * b.shape[1]:
        message = f"LoRA on the grouped convolution `{module}` mixes its groups, so it cannot be merged"
        return refusal("adapter-unmergeable", message, "train again without that module among the targets")
    # FSDP2 cuts the rows of both factors, and Megatron those of A. B's width is then still the rank.
    if len(a.shape) == len(b.shape) == 2 and rank < b.width == config.rank(module):
        message = f"the adapter looks like one rank's shard of several: `{module}.lora_A` has only some of its rows"
        expected = f"{b.width} rows in `lora_A`"
        return refusal("adapter-partitioned", message, edits.GATHER_SHARDS, expected=expected, found=show_pair(a, b))
    return misfit(module, show_pair(a, b))


def _block_diagonal(module: str, packed: Tensor, blocks: int) -> Tensor:
    """BD-LoRA stores a block-diagonal factor as its blocks, one under the other."""
    if len(packed.shape) != 2 or not blocks or packed.rows % blocks:
        raise misfit(module, f"{show_shape(packed.shape)} in {blocks} blocks")

    def expand(values: Floats) -> Floats:
        out = np.zeros((blocks, packed.rows // blocks, blocks, packed.width), np.float32)
        out[range(blocks), :, range(blocks)] = values.reshape(blocks, -1, packed.width)
        return out

    return views.whole(packed, (packed.rows, packed.width * blocks), expand)


def _vector(roles: dict[str, Tensor], module: str, role: str, b: Tensor) -> Tensor:
    vector = take(roles, module, role)
    if vector.size != b.shape[0]:
        raise misfit(module, f"`{role}` of {show_shape(vector.shape)} for {b.shape[0]} outputs")
    return views.reshape(vector, (-1,))


def _tokens(module: str, rows: Tensor, config: LoraConfig) -> Tokens:
    choices = [indices for name, indices in config.trained_tokens.items() if module.endswith(name)]
    indices = next(iter(choices or config.trained_tokens.values()))
    if len(rows.shape) != 2 or not rows.rows == len(indices) == len(set(indices)):
        raise misfit(module, f"trained rows of {show_shape(rows.shape)} for {len(set(indices))} distinct tokens")
    return Tokens(module, indices, rows)
