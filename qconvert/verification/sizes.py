"""How large a model's outputs would be, and the memory to serve it, from shapes alone."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from qconvert.base.dtypes import TORCH_NAMES, byte_size
from qconvert.base.storage_types import OUTTYPES
from qconvert.core.checkpoint import Checkpoint
from qconvert.core.tensor import Tensor
from qconvert.models import registry
from qconvert.outputs.gguf import mapping, mix
from qconvert.outputs.gguf.loader import Dimensions
from qconvert.outputs.hf.guard import tied_pair
from qconvert.verification.reports import Serving

_BYTES_PER_TENSOR = 110  # of a safetensors header
_BYTES_PER_TOKEN = 45  # of a GGUF's vocabulary and merges: 36 for SmolLM2, 60 for Gemma 4
_BATCH = 512  # llama.cpp's default: a sliding window's cache and the logits each have room for this many tokens
_CELLS = 256  # a cache holds a multiple of this many tokens
_CONFIG_KEYS = {
    "block_count": "num_hidden_layers", "embedding_length": "hidden_size",
    "attention.head_count": "num_attention_heads", "attention.head_count_kv": "num_key_value_heads",
    "attention.key_length": "head_dim", "attention.value_length": "head_dim",
}  # fmt: skip


def folder_sizes(model: Checkpoint) -> dict[str, int]:
    """Of the weight files. Planning each would take seconds for a mixture of experts, to be a few kB closer."""
    floats = sum(tensor.size for tensor in model.tensors.values() if tensor.dtype in TORCH_NAMES)
    others = [byte_size(other.dtype, other.shape) for other in model.tensors.values() if other.dtype not in TORCH_NAMES]
    fixed = sum(others) + _BYTES_PER_TENSOR * len(model.tensors)
    return {f"merge {dtype.lower()}": fixed + byte_size(dtype, (floats,)) for dtype in sorted(TORCH_NAMES)}


def as_gguf(model: Checkpoint) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """The metadata and tensors that `gguf` would write. Refuses as it would."""
    family = registry.find_family(model.config)
    if family and family.architecture.always_ties and (pair := tied_pair(model)):
        # Converting would read the whole head, to see that it is a copy.
        model = replace(model, tensors={name: tensor for name, tensor in model.tensors.items() if name != pair[1]})
    converted = mapping.language_model(model)
    return {"general.architecture": converted.architecture, **converted.metadata}, converted.tensors


def gguf_sizes(metadata: Mapping[str, Any], tensors: Mapping[str, Tensor]) -> dict[str, int]:
    header = _BYTES_PER_TOKEN * tensors["token_embd.weight"].rows
    mixes = {outtype: mix.choose_types(tensors, metadata, outtype).types for outtype in OUTTYPES}
    return {
        f"gguf {outtype}": header + sum(byte_size(dtype, tensors[name].shape) for name, dtype in types.items())
        for outtype, types in mixes.items()
    }


def plain_metadata(model: Checkpoint) -> dict[str, Any]:
    """For a decoder of a family that we do not know, read as if it were a Llama."""
    sizes = {f"other.{key}": model.text_config.get(name) for key, name in _CONFIG_KEYS.items()}
    return {"general.architecture": "other", **sizes}


def serving(metadata: Mapping[str, Any], tokens: int, stored_as: str, weights: int, context: int) -> Serving | None:
    """Weights, a 16-bit cache for one sequence, and the logits of one batch. None without attention layers."""
    dimensions = Dimensions(metadata, {})
    layers = [dimensions.attention(block) for block in range(min(dimensions.blocks, 1 << 12))]
    cache = 0
    for layer in (layer for layer in layers if layer.has_cache):
        cells = min(context, layer.window + _BATCH) if layer.window else context
        cache += 2 * layer.kv_heads * (layer.key_size + layer.value_size) * (cells + -cells % _CELLS)
    if not cache:
        return None
    logits = 4 * min(_BATCH, context) * (tokens + dimensions.width)
    return Serving(stored_as, context, weights, cache, total=weights + cache + logits)
