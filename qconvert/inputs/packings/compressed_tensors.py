"""compressed-tensors, as llm-compressor writes it: (code - zero point) * `weight_scale`.

weight_packed       I32 [out, in * bits / 32], with half the range added to each code, and
weight_shape        [out, in]; or else
weight              I8 or E4M3 [out, in]
weight_zero_point   if asymmetric; beside packed codes it is packed too, along the outputs
weight_g_idx        with act-order, each column's group
"""

from typing import Any

from qconvert.base.dtypes import Floats
from qconvert.base.errors import show_shape
from qconvert.base.memory import recent
from qconvert.core import views
from qconvert.core.packing import Packing
from qconvert.core.stored import Stored
from qconvert.core.tensor import Tensor
from qconvert.inputs.packings.claims import claim, damaged, expect, modules_with, unsupported
from qconvert.inputs.packings.config import quantization_config
from qconvert.inputs.packings.scaled import Formula, PackedRows, Scheme, ceil_div, scale_dtype, scale_grid, split_words

_FORMATS = ("pack-quantized", "int-quantized", "float-quantized", "naive-quantized", "mixed-precision", "dense", None)
_FORMULAS: dict[str, Formula] = {"I32": "zero point", "I8": "signed", "F8_E4M3": "e4m3"}
_BYTES = ("I8", "F8_E4M3")


def unpack(stored: dict[str, Stored], config: dict[str, Any]) -> dict[str, Tensor]:
    schemes = _schemes(quantization_config(config))
    names = [module + ".weight" for module in modules_with(stored, ".weight_scale")]
    return {name: _weight(name, stored, config, schemes) for name in names}


def _schemes(quantization: dict[str, Any]) -> list[dict[str, Any]]:
    """The config's ways to quantize weights, all of which must be ones that are decoded here."""
    if quantization.get("transform_config"):
        raise unsupported("compressed-tensors with a `transform_config`, which rotates weights and activations")
    groups = [_object(group) for group in _object(quantization.get("config_groups")).values()]
    for part in (quantization, _object(quantization.get("sparsity_config")), *groups):
        if part.get("format") not in _FORMATS:
            raise unsupported(f"compressed-tensors' `{part['format']}` format")
    schemes = [scheme for group in groups if (scheme := _object(group.get("weights")))]
    for scheme in schemes:
        number_type, bits = scheme.get("type"), scheme.get("num_bits")
        if (number_type, bits) not in (("int", 4), ("int", 8), ("float", 8)):
            raise unsupported(f"compressed-tensors' {bits}-bit `{number_type}` weights")
    return schemes


def _object(value: object) -> dict[str, Any]:
    return value if isinstance(value, dict) else {}


def _weight(name: str, stored: dict[str, Stored], config: dict[str, Any], schemes: list[dict[str, Any]]) -> Tensor:
    is_in_words = name + "_packed" in stored
    codes = claim(stored, name, name + "_packed", ["I32"]) if is_in_words else claim(stored, name, name, _BYTES)
    shape = codes.shape
    if is_in_words:
        sizes = claim(stored, name, name + "_shape", ["I64", "I32"])
        expect(name, sizes, [2])
        shape = sizes.load().tolist()
    bits = 4 if is_in_words and codes.width == ceil_div(shape[1], 8) else 8
    formula = _FORMULAS[codes.dtype]
    number_type = "float" if formula == "e4m3" else "int"
    fitting = [scheme for scheme in schemes if (scheme["type"], scheme["num_bits"]) == (number_type, bits)]
    if not fitting:
        raise damaged(name, "fits no scheme in the config", found=f"{bits}-bit {number_type}")
    blocks = [scheme.get("block_structure") or [1, scheme.get("group_size")] for scheme in fitting]
    is_asymmetric = all(scheme.get("symmetric") is False for scheme in fitting)
    is_reordered = all(scheme.get("actorder") in ("group", "dynamic", True) for scheme in fitting)
    scales, height, group = scale_grid(name, shape, claim(stored, name, name + "_scale"), blocks)
    order = claim(stored, name, name + "_g_idx", ["I32"]) if is_reordered or name + "_g_idx" in stored else None
    middle = 1 << (bits - 1) if is_in_words else 0
    zeros: Tensor | float = middle
    if formula != "e4m3" and (is_asymmetric or name + "_zero_point" in stored):
        zeros = _zero_points(name, claim(stored, name, name + "_zero_point", ["I32", "I8"]), scales, bits, middle)
    packing = Packing("compressed-tensors", "fp8" if formula == "e4m3" else f"int{bits}", bits)
    scheme = Scheme(packing, scale_dtype(scales, config), formula, group, order)
    return PackedRows(name, shape, scheme, codes, scales, zeros, height)


def _zero_points(name: str, zeros: Stored, scales: Tensor, bits: int, middle: int) -> Tensor:
    """In the shape of `scales`, and counted from the same origin as the codes."""
    if zeros.dtype == "I8":
        if zeros.size != scales.size:
            shapes = show_shape(scales.shape), show_shape(zeros.shape)
            raise damaged(name, "has not one zero point for each scale", *shapes)
        return views.mapped(views.reshape(zeros, scales.shape), lambda values: values + middle)
    expect(name, zeros, (ceil_div(scales.rows * bits, 32), scales.width))

    def fill(start: int, out: Floats) -> None:
        out[:] = recent(zeros, lambda: split_words(zeros.load().T, bits).T.copy())[start : start + len(out)]

    return views.Computed(scales.shape, "F32", fill)
