"""Which type each tensor of a GGUF gets: the choice of llama.cpp's converter and `src/llama-quant.cpp`."""

import itertools
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from qconvert.base.dtypes import TORCH_NAMES, block_layout, float_type
from qconvert.base.errors import fold_names, refusal
from qconvert.base.storage_types import BLOCK_TYPES, OUTTYPES
from qconvert.core.tensor import Tensor
from qconvert.models import registry
from qconvert.models.gguf_map import GgufModel
from qconvert.outputs.gguf.keys import ARCHITECTURE, block_of

TENSOR_TYPES = (*TORCH_NAMES, *BLOCK_TYPES)
# These are plainly rounded, so an imatrix changes nothing.
UNSEARCHED = (*TORCH_NAMES, *(name for name, record in BLOCK_TYPES.items() if not (record.peaks or record.insets)))

# Norms, routers, position tables and short convolutions, which ggml uses as F32 or which are too touchy to round.
_ALWAYS_F32 = re.compile(r"(_norm|ffn_gate_inp|ffn_gate_inp_shexp|position_embd|ssm_conv1d|cls\.output)\.weight$")
_EMBEDDINGS = ("token_embd.weight", "per_layer_token_embd.weight")
_VALUES = ("attn_v.weight", "attn_qkv.weight")


def parse_outtype(name: str) -> str:
    """`q4_k_m` for `Q4_K`, `bf16` for `torch.bfloat16`, and so on."""
    spelling = (float_type(name.strip()) or name.strip()).lower()
    outtype = spelling + "_m" if spelling + "_m" in OUTTYPES else spelling
    if outtype not in OUTTYPES:
        hint = f"choose from {', '.join(OUTTYPES)}; `llama-quantize` makes the other types from a bf16 file"
        raise refusal("outtype", f"`{name}` is not an output type", hint)
    return outtype


def parse_tensor_type(name: str) -> str:
    if (dtype := float_type(name.strip()) or name.strip().upper()) not in TENSOR_TYPES:
        raise refusal("tensor-type", f"`{name}` is not a tensor type", f"choose from {', '.join(TENSOR_TYPES).lower()}")
    return dtype


@dataclass(frozen=True)
class Overrides:
    """`llama-quantize`'s options that change the mix."""

    patterns: Sequence[tuple[re.Pattern[str], str]] = ()  # the first that is found in a name gives its type
    output: str | None = None
    embedding: str | None = None
    pure: bool = False

    @classmethod
    def parse(cls, patterns: Sequence[str], output: str | None, embedding: str | None, pure: bool) -> "Overrides":
        texts = [patterns] if isinstance(patterns, str) else patterns
        return cls(
            patterns=[_parse_pattern(text) for text in texts],
            output=None if output is None else parse_tensor_type(output),
            embedding=None if embedding is None else parse_tensor_type(embedding),
            pure=pure,
        )


@dataclass(frozen=True)
class Mix:
    types: dict[str, str] = field(default_factory=dict)  # in llama.cpp's order: by layer, then by name
    fallbacks: dict[str, str] = field(default_factory=dict)  # the type that a tensor's rows did not fit

    def notes(self) -> list[str]:
        groups: dict[tuple[str, str], list[str]] = defaultdict(list)
        for name, wanted in self.fallbacks.items():
            groups[wanted, self.types[name]].append(name)
        return [
            f"{len(names)} of {len(self.types)} tensors fell back from {wanted} to {got}, because their rows are "
            f"not a multiple of {block_layout(wanted)[0]}: {fold_names(names, 2)}"
            for (wanted, got), names in groups.items()
        ]


def choose_types(
    tensors: Mapping[str, Tensor],
    metadata: Mapping[str, Any],
    outtype: str,
    overrides: Overrides | None = None,
    has_imatrix: bool = False,
) -> Mix:
    """The types of a language model's tensors, given their GGUF names and the file's metadata."""
    overrides = overrides or Overrides()
    default = OUTTYPES[outtype][0]
    rules = _Rules(outtype, list(tensors), metadata, has_imatrix)
    is_tied = "output.weight" not in tensors
    unused = {pattern for pattern, _ in overrides.patterns}
    mix = Mix()
    for name in sorted(tensors, key=lambda name: (block_of(name), name)):
        tensor = tensors[name]
        if _stays_f32(name, tensor):
            mix.types[name] = "F32"
            continue
        if tensor.rows == 1 or name == "per_layer_model_proj.weight":  # `llama-quantize` leaves these as they come
            mix.types[name] = next(dtype for dtype in (default, tensor.dtype, "F32") if dtype in TORCH_NAMES)
            continue
        matches = [(pattern, dtype) for pattern, dtype in overrides.patterns if pattern.search(name)]
        unused.difference_update(pattern for pattern, _ in matches)
        is_head = name == "output.weight" or (is_tied and name in _EMBEDDINGS)
        if overrides.embedding and name in _EMBEDDINGS and not (matches and name == "per_layer_token_embd.weight"):
            wanted = overrides.embedding
        elif overrides.output and is_head and not (matches and is_tied):
            wanted = overrides.output
        elif matches:
            wanted = matches[0][1]
        elif overrides.pure or default in TORCH_NAMES:
            wanted = default
        elif is_head:
            wanted = "Q8_0" if default == "Q8_0" else "Q6_K"
        else:
            wanted = rules.next_type(name) or default
        mix.types[name] = fitting_type(wanted, tensor.width)
        if mix.types[name] != wanted:
            mix.fallbacks[name] = wanted
    if unused:
        listed = ", ".join(sorted(f"`{pattern.pattern}`" for pattern in unused))
        hint = "patterns are searched for in GGUF names, such as `blk.0.attn_v.weight`; `--dry-run` lists them"
        raise refusal("tensor-type", f"no tensor that can be quantized matches {listed}", hint)
    return mix


def projector_types(model: GgufModel, outtype: str) -> dict[str, str]:
    """For `f32`, `f16` or `bf16`."""
    default = OUTTYPES[outtype][0]

    def choose(name: str, tensor: Tensor) -> str:
        if allowed := model.float_types.get(name):
            return default if default in allowed else allowed[-1]
        if name.startswith("v.patch_embd.weight"):  # ggml has no bf16 convolution
            return "F16" if default == "F16" else "F32"
        return "F32" if _stays_f32(name, tensor) else default

    return {name: choose(name, tensor) for name, tensor in model.tensors.items()}


def fitting_type(wanted: str, width: int) -> str:
    """`wanted`, or what llama.cpp falls back to when rows of `width` are not whole blocks of it."""
    while width % block_layout(wanted)[0]:
        wanted = BLOCK_TYPES[wanted].fallback
    return wanted


class _Rules:
    """The tensors that get more bits than the rest. Ask in llama.cpp's order: the rules count as they go."""

    def __init__(self, outtype: str, names: list[str], metadata: Mapping[str, Any], has_imatrix: bool) -> None:
        architecture = metadata[ARCHITECTURE]

        def number(key: str, absent: int = 0) -> int:  # of the first layer, if there is one for each
            return int(np.ravel(metadata.get(f"{architecture}.{key}", absent))[0])

        heads = number("attention.head_count")
        kv_heads = number("attention.head_count_kv", heads)
        self._outtype = outtype
        self._has_imatrix = has_imatrix
        self._layers = number("block_count")
        self._experts = number("expert_count")
        self._shares_values = kv_heads > 0 and heads // kv_heads >= 4
        is_70b = registry.architecture(architecture).is_70b
        self._is_70b = is_70b is not None and is_70b(self._layers, heads, kv_heads)
        self._value_count = sum(name.endswith(_VALUES) for name in names)
        self._value_numbers, self._down_numbers = itertools.count(), itertools.count()

    def next_type(self, name: str) -> str | None:
        if self._experts == 8 and name.endswith((*_VALUES, "attn_k.weight")):
            return "Q8_0"
        if name.endswith(_VALUES):
            dtype = self._value_type(next(self._value_numbers)) or OUTTYPES[self._outtype][0]
            return "Q5_K" if self._is_70b and dtype in ("Q3_K", "Q4_K") else dtype
        if "ffn_down" in name:
            return self._down_type(block_of(name) if self._experts > 1 else next(self._down_numbers))
        if name.endswith("attn_output.weight"):
            if self._experts != 8:
                return {"q2_k": "Q3_K", "q3_k_m": "Q4_K", "q3_k_l": "Q5_K"}.get(self._outtype)
            if self._outtype in ("q2_k", "q3_k_s", "q3_k_m", "q4_k_s", "q4_k_m", "iq4_nl", "iq4_xs"):
                return "Q5_K"
        return None

    def _value_type(self, index: int) -> str | None:
        match self._outtype:
            case "q2_k":
                return "Q4_K" if self._shares_values else "Q3_K"
            case "q3_k_m":
                return "Q5_K" if index < 2 else "Q4_K"
            case "q3_k_l":
                return "Q5_K"
            case "iq4_nl" | "iq4_xs" if self._shares_values:
                return "Q5_K"
            case "q4_k_s" if index < 4:
                return "Q5_K"
            case "q4_k_m" | "q5_k_m" if _is_favoured(index, self._value_count):
                return "Q6_K"
        return None

    def _down_type(self, layer: int) -> str | None:
        is_early = layer < self._layers // 8
        match self._outtype:
            case "q2_k":
                return "Q3_K"
            case "q3_k_m":
                return "Q5_K" if layer < self._layers // 16 else "Q4_K"
            case "q3_k_l":
                return "Q5_K"
            case "iq4_nl" | "iq4_xs" if is_early and not self._has_imatrix:
                return "Q5_K"
            case "q4_0" | "q5_0" if is_early and self._has_imatrix:
                return "Q4_1" if self._outtype == "q4_0" else "Q5_1"
            case "q4_k_s" if is_early:
                return "Q5_K"
            case "q4_k_m" | "q5_k_m" if _is_favoured(layer, self._layers):
                return "Q6_K"
        return None


def _stays_f32(name: str, tensor: Tensor) -> bool:
    return len(tensor.shape) < 2 or not name.endswith(".weight") or bool(_ALWAYS_F32.search(name))


def _is_favoured(index: int, count: int) -> bool:
    """The first and last eighth, and every third in between."""
    return index < count // 8 or index >= 7 * count // 8 or (index - count // 8) % 3 == 2


def _parse_pattern(text: str) -> tuple[re.Pattern[str], str]:
    pattern, _, dtype = text.rpartition("=")
    hint = r"write PATTERN=TYPE with a regular expression, such as `attn_v=q8_0` or `blk\.[0-3]\.ffn_down=q6_k`"
    if not pattern:
        raise refusal("tensor-type", f"`{text}` names no tensors", hint)
    try:
        return re.compile(pattern, re.IGNORECASE), parse_tensor_type(dtype)
    except (re.error, OverflowError) as error:
        raise refusal("tensor-type", f"`{pattern}` is not a regular expression: {error}", hint) from error
