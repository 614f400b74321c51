"""Quantized checkpoints. Each packing is one decoder, which knows its tensors by their companions."""

import re
from collections.abc import Callable, Iterator
from typing import Any, TypeAlias

from qconvert.base.errors import Problem, Refusal, fold_names, refuse_errors
from qconvert.core import views
from qconvert.core.stored import Stored
from qconvert.core.tensor import Tensor
from qconvert.inputs.packings import awq, bitsandbytes, compressed_tensors, expert_linears, fp8, gptq, mlx, mxfp4
from qconvert.inputs.packings.claims import OTHER_RELEASE, unsupported
from qconvert.inputs.packings.config import quantization_config, quantization_method

# Removes the tensors that it claims from the dict, companions included, and returns them unpacked.
Decoder: TypeAlias = Callable[[dict[str, Stored], dict[str, Any]], dict[str, Tensor]]

# By the `quant_method` that a config calls them.
DECODERS: dict[str, Decoder] = {
    "bitsandbytes": bitsandbytes.unpack,
    "compressed-tensors": compressed_tensors.unpack,
    "fp8": fp8.unpack,
    "gptq": gptq.unpack,
    "awq": awq.unpack,
    "mxfp4": mxfp4.unpack,
    "mlx": mlx.unpack,
}
# The others share their tensors' names with other formats or versions, so they need the config to name them.
_KNOWN_BY_NAMES = ("bitsandbytes", "fp8", "mxfp4")
_PACK_AS_LINEAR = ("bitsandbytes", "gptq")  # as [out, in], even a weight that is [in, out] as floats

_COMPANION = re.compile(
    r"\.(absmax|quant_map|nested_absmax|nested_quant_map|bitsandbytes__\w+|SCB|qweight|qzeros|g_idx|W_q|biases|act\.scales"
    r"|weight_(format|packed|scale|scale_2|scale_inv|global_scale|zero_point|shape|g_idx)|\w+_proj_(scales|scale_inv))$"
)
# These quantize activations and the KV cache as a model runs. They say nothing about the weights.
_RUN_TIME_SCALE = re.compile(
    r"[._](activation_scale|input_scale|output_scale|input_zero_point)$|\.(q|k|v|kv)_(scale|zero_point)$"
)


def unpack(
    stored: dict[str, Stored], config: dict[str, Any], is_input_first: Callable[[str], bool] = lambda name: False
) -> tuple[dict[str, Tensor], list[Problem]]:
    """Every tensor by name, unpacked and without companions, and what is wrong with those that cannot be."""
    rest = dict(stored)
    tensors: dict[str, Tensor] = {}
    try:
        check_method(config)
        for method, decode in DECODERS.items():
            if method in (*_KNOWN_BY_NAMES, quantization_method(config)):
                for name, tensor in decode(rest, config).items():
                    is_transposed = method in _PACK_AS_LINEAR and is_input_first(name)
                    tensors[name] = views.transpose(tensor) if is_transposed else tensor
        if any(t.packing and t.packing.method in ("fp8", "compressed-tensors") for t in tensors.values()):
            rest = {name: tensor for name, tensor in rest.items() if not _RUN_TIME_SCALE.search(name)}
        problems = list(_unclaimed(rest, config))
        if twice := [name for name in tensors if name in rest]:
            message = f"{fold_names(twice)} is stored both packed and plain"
            problems.append(Problem("tensor-repeated", message, "two saves are mixed: save into an empty folder"))
        refuse_errors(problems)
        return dict(sorted(expert_linears.restack(rest | tensors, config).items())), []
    except Refusal as refused:
        return dict(sorted((rest | tensors).items())), list(refused.problems)


def check_method(config: dict[str, Any]) -> None:
    """Refuse a packing that has no decoder. Some hold floats that are not the weights, so the types cannot tell."""
    if (method := quantization_method(config)) and method not in DECODERS:
        raise unsupported(f"a model quantized with `{method}`")


def _unclaimed(rest: dict[str, Stored], config: dict[str, Any]) -> Iterator[Problem]:
    """What is packed and yet no decoder's. Casting it would give a model that loads and talks nonsense."""
    float_storage = quantization_config(config).get("bnb_4bit_quant_storage", "uint8") != "uint8"
    flattened, unscaled, integers, companions = [], [], [], []
    for name, tensor in rest.items():
        is_column = len(tensor.shape) == 2 and tensor.width == 1
        if _COMPANION.search(name):
            companions.append(name)
        elif is_column and (tensor.dtype == "U8" or (float_storage and name.endswith("_proj.weight"))):
            flattened.append(name)
        elif tensor.dtype.startswith("F8"):
            unscaled.append(name)
        elif tensor.dtype[0] in "IU" and name.endswith(("weight", "_proj")):
            integers.append(name)
    again = "the values cannot be recovered from this folder: merge again from the base and the adapter"
    if flattened:
        message = f"4-bit weights have lost their `absmax` and `quant_state` companions: {fold_names(flattened)}"
        yield Problem("companions-missing", message, again, symptom="unknown data type: U8")
    if unscaled:
        yield Problem("companions-missing", f"FP8 weights have no scales: {fold_names(unscaled)}", again)
    if integers:
        message = f"weights are integers in a packing that qconvert does not know: {fold_names(integers)}"
        yield Problem("unknown-packing", message, OTHER_RELEASE)
    if companions and not (flattened or unscaled or integers):
        message = f"quantization data belongs to no weight that qconvert can decode: {fold_names(companions)}"
        hint = "fetch the model again, `quantization_config` included, or merge again from the base and the adapter"
        yield Problem("leftover-companions", message, hint, symptom=f"Can not map tensor '{companions[0]}'")
