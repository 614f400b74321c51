"""AWQ's GEMM layout: (code - zero point) * scale, in 4 bits, stored transposed.

qweight   I32 [in, out / 8]; a word holds outputs 0, 2, 4, 6, 1, 3, 5, 7
qzeros    I32 [groups, out / 8], in the same order
scales    [groups, out]
"""

from typing import Any

import numpy as np

from qconvert.base.dtypes import Floats
from qconvert.core.packing import Packing
from qconvert.core.stored import Stored
from qconvert.core.tensor import Tensor
from qconvert.inputs.packings.claims import claim, damaged, expect, modules_with, unsupported
from qconvert.inputs.packings.config import quantization_config
from qconvert.inputs.packings.scaled import PackedColumns, Scheme, Words, scale_dtype, slabs, split_words

_PLACES = [0, 4, 1, 5, 2, 6, 3, 7]  # of each output in its word


def unpack(stored: dict[str, Stored], config: dict[str, Any]) -> dict[str, Tensor]:
    quantization = quantization_config(config)
    for key in ("version", "format", "checkpoint_format"):
        if (layout := str(quantization.get(key) or "gemm").lower()) != "gemm":
            raise unsupported(f"AWQ in the `{layout}` layout")
    if (bits := quantization.get("bits", 4)) != 4:
        raise unsupported(f"{bits}-bit AWQ")
    return {module + ".weight": _weight(module, stored, config) for module in modules_with(stored, ".qweight")}


def _weight(module: str, stored: dict[str, Stored], config: dict[str, Any]) -> Tensor:
    name = module + ".weight"
    codes, zeros = (claim(stored, name, f"{module}.{part}", ["I32"]) for part in ("qweight", "qzeros"))
    scales = claim(stored, name, module + ".scales")
    if len(codes.shape) != 2 or not scales.size or codes.rows % 8 or codes.rows % scales.rows:
        raise damaged(name, "is not a matrix in whole groups")
    expect(name, zeros, (scales.rows, codes.width))

    def fill(begin: int, end: int, zero_points: Floats, words: Words) -> None:
        from qconvert.kernels.unpack_scaled import regroup_awq

        for row, values in slabs(zeros, begin // 8, end // 8):
            in_order = split_words(values, 4).reshape(-1, 8)[:, _PLACES]
            zero_points[row : row + len(values), : end - begin] = in_order.reshape(len(values), -1)
        for row, values in slabs(codes, begin // 8, end // 8):
            regroup_awq(np.ascontiguousarray(values), words[row // 8 :])

    group = codes.rows // scales.rows
    scheme = Scheme(Packing("awq", "int4", bits=4), scale_dtype(scales, config), "zero point", group)
    return PackedColumns(name, (8 * codes.width, codes.rows), scheme, scales, fill)
