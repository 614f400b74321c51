"""The weights of a Hugging Face folder: each tensor's type, the shards, and their index."""

import re
from collections import Counter
from collections.abc import Iterable, Mapping

from qconvert.base import limits
from qconvert.base.dtypes import TORCH_NAMES, float_type
from qconvert.base.version import VERSION
from qconvert.core.checkpoint import Checkpoint
from qconvert.core.packing import FP4, NF4
from qconvert.core.plan import Entry, Plan
from qconvert.core.tensor import Tensor
from qconvert.formats.json_file import json_bytes
from qconvert.formats.safetensors import weight_file
from qconvert.inputs.packings.config import quantization_config
from qconvert.inputs.tokenizer import files as tokenizer_files
from qconvert.models import registry
from qconvert.models.family import Trait
from qconvert.outputs.hf.side_files import without_private_values

# What loaders take for part of the model in a folder. vLLM and llama.cpp's converter find safetensors by a pattern,
# and transformers applies an adapter that lies beside the weights.
READ_BY_LOADERS = (
    "*.safetensors", "*.safetensors.index.json", "pytorch_model*.bin", "pytorch_model.bin.index.json",
    "consolidated*.pth", "adapter_config.json", "adapter_model.bin", "qconvert.update",
    "generation_config.json", "processor_config.json", "*preprocessor_config.json", "modules.json",
    "sentence_bert_config.json", "config_sentence_transformers.json",
    "quantize_config.json", "quant_config.json", "hf_quant_config.json",
    *tokenizer_files.VOCABULARY_FILES, *tokenizer_files.CONFIG_FILES, *tokenizer_files.TEMPLATE_FILES,
)  # fmt: skip

# Too sensitive for 16 bits, by transformers' `_keep_in_fp32_modules`: routing biases, decay rates, frequencies.
_SENSITIVE = re.compile(r"(?:^|\.)(e_score_correction_bias|expert_bias|A_log|dt_bias|inv_freq|time_decay|time_first)$")


def default_dtype(checkpoint: Checkpoint) -> str:
    """The base's type: for a packed base, the one that it computes in."""
    packed = [tensor for tensor in checkpoint.tensors.values() if tensor.packing]
    if not packed:
        return main_type(checkpoint.tensors.values()) or "F32"
    stated = quantization_config(checkpoint.config)
    # An 8-bit config holds the 4-bit fields too, at their defaults.
    is_4bit = any(tensor.packing in (NF4, FP4) for tensor in packed)
    compute_type = float_type(str(stated.get("bnb_4bit_compute_dtype"))) if is_4bit else None
    recorded = compute_type or main_type(packed)
    # float32 is left by k-bit preparation. Gemma's float16 is left by a T4, and overflows.
    return "F16" if recorded == "F16" and not overflows_float16(checkpoint) else "BF16"


def overflows_float16(checkpoint: Checkpoint) -> bool:
    configs = checkpoint.config, checkpoint.text_config
    return any(registry.has_trait(config, Trait.OVERFLOWS_FLOAT16) for config in configs)


def plan_weights(checkpoint: Checkpoint, dtype: str, shard_bytes: int) -> Plan:
    """As transformers lays them out: one file, or numbered shards and an index. No tensor is cut."""
    shards: list[list[Entry]] = []
    filled = 0
    for entry in _entries(checkpoint.tensors, dtype):
        if not shards or filled + entry.nbytes > shard_bytes:
            shards.append([])
            filled = 0
        shards[-1].append(entry)
        filled += entry.nbytes
    limits.require_within(len(shards), limits.SHARDS, "the number of shards that `--max-shard-size` gives")
    # transformers 4 rejects metadata without `format`.
    metadata = without_private_values(checkpoint.metadata) | {"format": "pt", "qconvert": VERSION}
    if len(shards) == 1:
        return Plan([weight_file("model.safetensors", shards[0], metadata, dtype.lower())])
    files = [
        weight_file(f"model-{number:05}-of-{len(shards):05}.safetensors", shard, metadata, dtype.lower())
        for number, shard in enumerate(shards, 1)
    ]
    index = {
        "metadata": {"total_size": sum(entry.nbytes for shard in shards for entry in shard)},
        "weight_map": dict(sorted((entry.name, file.name) for file in files for entry in file.entries)),
    }
    return Plan(files, {"model.safetensors.index.json": json_bytes(index)})


def _entries(tensors: Mapping[str, Tensor], dtype: str) -> list[Entry]:
    """Float tensors take `dtype`, but for the float32 ones that must stay so. Others are copied as they are."""
    plain = [tensor for tensor in tensors.values() if not tensor.packing]
    singled_out = main_type(plain) != "F32"  # among 16-bit weights, float32 is the model's own choice

    def stored_as(name: str, tensor: Tensor) -> str:
        if tensor.packing or tensor.dtype in ("F16", "BF16") or tensor.dtype.startswith("F8"):
            return dtype
        if tensor.dtype != "F32":
            return dtype if tensor.parts else tensor.dtype
        is_router = name.removesuffix("weight") + "e_score_correction_bias" in tensors
        overflows = dtype == "F16" and name.endswith("DenseReluDense.wo.weight")  # transformers keeps it in float32
        sensitive = _SENSITIVE.search(name) or is_router or overflows
        return "F32" if sensitive or (singled_out and not tensor.parts) else dtype

    return [Entry(name, tensor, stored_as(name, tensor)) for name, tensor in tensors.items()]


def main_type(tensors: Iterable[Tensor]) -> str | None:
    """The float type that holds the most values."""
    sizes: Counter[str] = Counter()
    for tensor in tensors:
        if tensor.dtype in TORCH_NAMES:
            sizes[tensor.dtype] += tensor.size
    return max(sizes, key=sizes.__getitem__, default=None)
