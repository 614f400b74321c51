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
from qconvert.inputs.packings.config import quantization_config, quantization_method
from qconvert.inputs.packings.scaled import PackedColumns, Scheme, Words, ceil_div, scale_dtype, slabs, split_words


def unpack(stored: dict[str, Stored], config: dict[str, Any]) -> dict[str, Tensor]:
    if quantization_method(config) != "gptq":  # only the config tells the two versions apart
        return {}
    settings = quantization_config(config)
    version = str(settings.get("checkpoint_format") or settings.get("format") or "gptq").lower()
    if settings.get("is_marlin_format") or version not in ("gptq", "gptq_v2"):
        raise unsupported(f"GPTQ in the `{'marlin' if settings.get('is_marlin_format') else version}` format")
    if settings.get("rotation"):
        raise unsupported("GPTQ with a `rotation`")
    modules = modules_with(stored, ".qweight")
    _drop_invented_biases(stored, modules)
    tensors = {module + ".weight": _weight(module, stored, config, version == "gptq") for module in modules}
    return tensors


def _weight(module: str, stored: dict[str, Stored], config: dict[str, Any], is_v1: bool) -> Tensor:
    name = module + ".weight"
    codes, zeros = (claim(stored, name, f"{module}.{part}", ["I32"]) for part in ("qweight", "qzeros"))
    scales = claim(stored, name, module + ".scales")
    if not codes.size or not scales.size:
        raise damaged(name, "is empty")
    # Layers may differ from the config in bits and in group size, so both are taken from the shapes.
    if (bits := 32 * zeros.width / codes.width) not in (4, 8):
        raise unsupported(f"{bits:g}-bit GPTQ")
    per_word, rows = int(32 // bits), codes.width
    width = codes.rows * per_word
    expect(name, codes, (codes.rows, rows))
    expect(name, zeros, (scales.rows, rows // per_word))
    group, order = quantization_config(config).get("group_size"), None
    if type(group) is not int or group < 1 or ceil_div(width, group) != scales.rows:
        group = ceil_div(width, scales.rows)
    if module + ".g_idx" in stored or (quantization_config(config).get("desc_act") and scales.rows > 1):
        order = claim(stored, name, module + ".g_idx", ["I32"])

    def fill(begin: int, end: int, zero_points: Floats, words: Words) -> None:
        # Writers subtract the ones from the whole word, borrows and all, so they are added back the same way.
        ones = np.int32((0x11111111 if bits == 4 else 0x01010101) if is_v1 else 0)
        for row, values in slabs(zeros, begin // per_word, end // per_word):
            zero_points[row : row + len(values), : end - begin] = split_words(values + ones, int(bits))
        for row, values in slabs(codes, begin, end):
            words[row : row + len(values), : end - begin] = values

    packing = Packing("gptq", f"int{bits:g}", int(bits))
    scheme = Scheme(packing, scale_dtype(scales, config), "zero point", group, order)
    return PackedColumns(name, (rows, width), scheme, scales, fill)


def _drop_invented_biases(stored: dict[str, Stored], modules: list[str]) -> None:
    """AutoGPTQ gave every layer a bias, of zeros where the architecture has none. Loaders of float models reject it."""
    if all(module + ".bias" in stored for module in modules):
        for module in modules:
            if not stored[module + ".bias"].load().any():
                del stored[module + ".bias"]
