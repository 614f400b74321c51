"""gpt-oss's experts: 4-bit floats, with a power of two for every 32. Unpacked, a stack is [experts, in, out].

K_blocks   U8 [experts, out, in / 32, 16], low nibble first
K_scales   U8 [experts, out, in / 32], exponents with a bias of 127
"""

from typing import Any

import numpy as np

from qconvert.base.dtypes import Bytes, Floats
from qconvert.base.errors import show_shape
from qconvert.base.memory import recent
from qconvert.core.packing import Packing
from qconvert.core.stored import Stored
from qconvert.core.tensor import Tensor, pieces
from qconvert.inputs.packings.claims import claim, damaged, expect, modules_with
from qconvert.inputs.packings.scaled import padded

_LEVELS = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6], np.float32)
_POWERS = np.array([2.0 ** (exponent - 127) for exponent in range(255)] + [np.nan], np.float32)


def unpack(stored: dict[str, Stored], config: dict[str, Any]) -> dict[str, Tensor]:
    return {module + "_proj": _Experts(module + "_proj", stored) for module in modules_with(stored, "_proj_blocks")}


class _Experts(Tensor):
    packing = Packing("mxfp4", "mxfp4", bits=4)

    def __init__(self, name: str, stored: dict[str, Stored]) -> None:
        self._codes, self._exponents = (claim(stored, name, name + part, ["U8"]) for part in ("_blocks", "_scales"))
        if len(self._exponents.shape) != 3 or not self._exponents.size:
            raise damaged(name, "is not a stack of experts", found=show_shape(self._exponents.shape))
        experts, outputs, groups = self._exponents.shape
        expect(name, self._codes, (experts, outputs, groups, 16))
        super().__init__((experts, 32 * groups, outputs), "BF16")

    def read_into(self, start: int, out: Floats) -> None:
        from qconvert.kernels.unpack_scaled import mxfp4_columns

        for index, first, part in pieces(start, len(out), self.matrix_rows):
            words = self._expert(self._codes, index).view(np.int32)
            exponents = self._expert(self._exponents, index)
            with padded(out[part], rows=1, columns=32) as target:
                line, scales = np.zeros(target.shape[1], np.int32), np.zeros(target.shape[1], np.float32)
                mxfp4_columns(words, exponents, first, _LEVELS, _POWERS, line, scales, target)

    def _expert(self, stack: Stored, index: int) -> Bytes:
        def load() -> Bytes:
            data = np.empty(stack.nbytes // stack.shape[0], np.uint8)
            stack.copy_into(index * (stack.rows // stack.shape[0]), data)
            return data.reshape(self.width, -1)

        return recent((stack, index), load)
