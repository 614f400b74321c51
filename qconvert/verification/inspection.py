"""What a model is, how large its outputs would be, and the memory to serve it, from headers alone."""

import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from qconvert.adapters import Adapter
from qconvert.adapters.named_base import local_bases
from qconvert.base.dtypes import TORCH_NAMES, byte_size
from qconvert.base.errors import Refusal
from qconvert.base.storage_types import OUTTYPES
from qconvert.core.checkpoint import Checkpoint
from qconvert.models import anatomy, registry
from qconvert.outputs.gguf import mapping, mix
from qconvert.outputs.gguf.keys import ARCHITECTURE
from qconvert.outputs.gguf.loader import Dimensions
from qconvert.outputs.hf.guard import tied_pair
from qconvert.verification.chat import read_format
from qconvert.verification.reports import AdapterFacts, Inspection, Serving
from qconvert.verification.subject import Subject, open_folder

_BYTES_PER_TENSOR = 110  # of a safetensors header
_BYTES_PER_TOKEN = 45  # of a GGUF's vocabulary and merges: 36 for SmolLM2, 60 for Gemma 4
_BATCH = 512  # llama.cpp's default: a sliding window's cache and the logits each have room for this many tokens
_CELLS = 256  # a cache holds a multiple of this many tokens
_CONFIG_KEYS = {
    "block_count": "num_hidden_layers", "embedding_length": "hidden_size",
    "attention.head_count": "num_attention_heads", "attention.head_count_kv": "num_key_value_heads",
    "attention.key_length": "head_dim", "attention.value_length": "head_dim",
}  # fmt: skip


def describe(subject: Subject, context: int) -> Inspection:
    whole = subject.require_whole()
    counts = subject.parameters()
    notes = [problem.message for problem in subject.problems]
    try:
        chat = read_format(subject, quick=True)
    except Refusal as refused:
        chat = None
        notes.append(refused.problems[0].message)
    report = Inspection(
        path=subject.label,
        kind=subject.kind,
        description=subject.describe(),
        family=subject.family,
        parameters=counts.total(),
        parameters_by_type=dict(counts),
        bytes=sum(file.size for file in whole.files),
        adapter=_adapter_facts(subject.adapter) if subject.adapter else None,
        chat_template=chat.template if chat else None,
        stop_tokens=list(dict.fromkeys((chat.stops if chat else []) + subject.stop_strings)),
        notes=notes,
    )
    if subject.adapter:
        folders = local_bases(subject.adapter)  # one on the hub is left there: this should not need a network
        if len(folders) == 1 and (base := open_folder(folders[0]).model):
            return _with_outputs(replace(report, family=str(base.config.get("model_type"))), base, context)
        report.notes.append("its outputs are the size of its base's: inspect that for them")
    elif subject.model:
        return _with_outputs(report, subject.model, context)
    elif subject.gguf and subject.role == "model" and counts:
        embedding = subject.tensors.get("token_embd.weight")
        tokens = embedding.rows if embedding else 0
        main_type = next(iter(counts)).lower()
        return replace(report, serving=_serving(subject.gguf.metadata, tokens, main_type, report.bytes, context))
    return report


def _adapter_facts(adapter: Adapter) -> AdapterFacts:
    edits = adapter.edits
    lora_config = adapter.lora_config
    ranks = {lora.factors.rank for lora in edits.loras} or ({int(lora_config.r)} if edits.parameter_loras else set())
    modules = [re.sub(r"(\.\d+)+$", "", lora.module).rpartition(".")[2] for lora in edits.loras]
    return AdapterFacts(
        base=adapter.base,
        ranks=sorted(ranks),
        alpha=lora_config.lora_alpha or None,
        targets=sorted({*modules, *lora_config.target_parameters}),
        saved_whole=[saved.name for saved in edits.saved] + [f"{tokens.module} (some rows)" for tokens in edits.tokens],
    )


def _with_outputs(report: Inspection, model: Checkpoint, context: int) -> Inspection:
    sizes = _folder_sizes(model)
    family = registry.find_family(model.config)
    if family and family.architecture.always_ties and (pair := tied_pair(model)):
        # Converting would read the whole head, to see that it is a copy.
        model = replace(model, tensors={name: tensor for name, tensor in model.tensors.items() if name != pair[1]})
    try:
        converted = mapping.language_model(model)
    except Refusal as refused:
        report.notes.append(f"no GGUF sizes: {refused.problems[0].message}")
        # A decoder of a family that we do not know is read as if it were a Llama.
        metadata = {f"other.{key}": model.text_config.get(name) for key, name in _CONFIG_KEYS.items()}
        serving = _serving(metadata | {ARCHITECTURE: "other"}, 0, "bf16", sizes["merge bf16"], context)
        is_decoder = "CausalLM" in anatomy.class_name(model.config)
        return replace(report, output_bytes=sizes, serving=serving if is_decoder else None)
    metadata = {ARCHITECTURE: converted.architecture, **converted.metadata}
    tensors = converted.tensors
    tokens = tensors["token_embd.weight"].rows
    for outtype in OUTTYPES:
        types = mix.choose_types(tensors, metadata, outtype).types
        weights = sum(byte_size(dtype, tensors[name].shape) for name, dtype in types.items())
        sizes[f"gguf {outtype}"] = weights + _BYTES_PER_TOKEN * tokens
    return replace(report, output_bytes=sizes, serving=_serving(metadata, tokens, "q8_0", sizes["gguf q8_0"], context))


def _folder_sizes(model: Checkpoint) -> dict[str, int]:
    """Of the weight files. Planning each would take seconds for a mixture of experts, to be a few kB closer."""
    floats = sum(tensor.size for tensor in model.tensors.values() if tensor.dtype in TORCH_NAMES)
    others = [byte_size(other.dtype, other.shape) for other in model.tensors.values() if other.dtype not in TORCH_NAMES]
    fixed = sum(others) + _BYTES_PER_TENSOR * len(model.tensors)
    return {f"merge {dtype.lower()}": fixed + byte_size(dtype, (floats,)) for dtype in sorted(TORCH_NAMES)}


def _serving(metadata: Mapping[str, Any], tokens: int, stored_as: str, weights: int, context: int) -> Serving | None:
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
