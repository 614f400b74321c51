"""GPTQ: (code - zero point) * scale, stored transposed.

qweight   I32 [in * bits / 32, out]
qzeros    I32 [groups, out * bits / 32]; the first version stores each zero point less one
scales    [groups, out]
g_idx     I32 [in], each input's group; with act-order these are not runs
"""

from typing import Any

import numpy as np

from qconvert.base.dtypes import Floats
from qconvert.core.packing import Packing
from qconvert.core.stored import Stored
from qconvert.core.tensor import Tensor
from qconvert.inputs.packings.claims import claim, damaged, expect, modules_with, unsupported
from qconvert.inputs.packings.config import quantization_config
from qconvert.inputs.packings.scaled import PackedColumns, Scheme, Words, ceil_div, scale_dtype, slabs, split_words

_ONES = {4: 0x11111111, 8: 0x01010101}  # a word of ones, by the bits of a code


def unpack(stored: dict[str, Stored], config: dict[str, Any]) -> dict[str, Tensor]:
    quantization = quantization_config(config)
    version = str(quantization.get("checkpoint_format") or quantization.get("format") or "gptq").lower()
    if quantization.get("is_marlin_format"):
        version = "marlin"
    if version not in ("gptq", "gptq_v2"):
        raise unsupported(f"GPTQ in the `{version}` format")
    if quantization.get("rotation"):
        raise unsupported("GPTQ with a `rotation`")
    modules = modules_with(stored, ".qweight")
    _drop_invented_biases(stored, modules)
    return {module + ".weight": _weight(module, stored, config, is_v1=version == "gptq") for module in modules}


def _weight(module: str, stored: dict[str, Stored], config: dict[str, Any], is_v1: bool) -> Tensor:
    name = module + ".weight"
    codes, zeros = (claim(stored, name, f"{module}.{part}", ["I32"]) for part in ("qweight", "qzeros"))
    scales = claim(stored, name, module + ".scales")
    if not codes.size or not scales.size:
        raise damaged(name, "is empty")
    # Layers may differ from the config in bits and in group size, so both are taken from the shapes.
    bits = 32 * zeros.width / codes.width
    if bits not in (4, 8):
        raise unsupported(f"{bits:g}-bit GPTQ")
    per_word = int(32 // bits)
    width = codes.rows * per_word
    expect(name, codes, (codes.rows, codes.width))
    expect(name, zeros, (scales.rows, codes.width // per_word))
    group = quantization_config(config).get("group_size")
    if type(group) is not int or group < 1 or ceil_div(width, group) != scales.rows:
        group = ceil_div(width, scales.rows)
    is_reordered = module + ".g_idx" in stored or (quantization_config(config).get("desc_act") and scales.rows > 1)
    order = claim(stored, name, module + ".g_idx", ["I32"]) if is_reordered else None
    # Writers subtract the ones from the whole word, borrows and all, so they are added back the same way.
    ones = np.int32(_ONES[int(bits)] if is_v1 else 0)

    def fill(begin: int, end: int, zero_points: Floats, words: Words) -> None:
        for row, values in slabs(zeros, begin // per_word, end // per_word):
            zero_points[row : row + len(values), : end - begin] = split_words(values + ones, int(bits))
        for row, values in slabs(codes, begin, end):
            words[row : row + len(values), : end - begin] = values

    packing = Packing("gptq", f"int{bits:g}", int(bits))
    scheme = Scheme(packing, scale_dtype(scales, config), "zero point", group, order)
    return PackedColumns(name, (codes.width, width), scheme, scales, fill)


def _drop_invented_biases(stored: dict[str, Stored], modules: list[str]) -> None:
    """AutoGPTQ gave every layer a bias, of zeros where the architecture has none. Loaders of float models reject it."""
    if all(module + ".bias" in stored for module in modules):
        for module in modules:
            if not stored[module + ".bias"].load().any():
                del stored[module + ".bias"]
