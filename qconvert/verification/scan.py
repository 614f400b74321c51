"""Reading every stored value, to find NaN and infinity."""

from collections.abc import Iterator, Mapping

import numpy as np

from qconvert.base.dtypes import NUMPY_TYPES, block_layout
from qconvert.base.errors import Problem, fold_names
from qconvert.base.storage_types import BLOCK_TYPES
from qconvert.core.stored import Stored
from qconvert.core.tensor import may_be_infinite
from qconvert.kernels.finite import all_finite
from qconvert.verification.reading import Reading, Span

_CACHED_BYTES = 1 << 20  # read and tested while they are in a core's own cache
_TASK_BYTES = 16 << 20

# Where a block's float16 scales lie, in bytes from its start: in the types that we write, and others (ggml-common.h).
_SCALES = {name: block.f16_places for name, block in BLOCK_TYPES.items()} | {"TQ1_0": [52], "TQ2_0": [64]}
_SCALES |= {name: [0] for name in ("IQ3_XXS", "IQ3_S", "IQ2_XXS", "IQ2_XS", "IQ2_S", "IQ1_S")}


def can_scan(dtype: str) -> bool:
    return dtype in NUMPY_TYPES or dtype in _SCALES


def scan(tensors: Mapping[str, Stored], reading: Reading) -> Iterator[Problem]:
    """Integers are read too: that finds a bad sector."""
    spans: list[Span] = []
    for name, tensor in tensors.items():
        if can_scan(tensor.dtype):
            step = _whole_blocks(_TASK_BYTES, tensor.dtype)
            spans += [(name, begin, min(begin + step, tensor.nbytes)) for begin in range(0, tensor.nbytes, step)]
    sizes = [end - begin for _, begin, end in spans]
    results = reading.map(lambda name, begin, end: _is_sound(tensors[name], name, begin, end), spans, sizes)
    faulty = dict.fromkeys(name for name, is_sound in results if not is_sound)
    if plain := [name for name in faulty if tensors[name].dtype in NUMPY_TYPES]:
        hint = "if they overflowed float16, write bf16 instead; if training diverged, use an earlier checkpoint"
        symptom = "probability tensor contains either `inf`, `nan` or element < 0"
        yield Problem("not-finite", f"NaN or infinity in {fold_names(plain)}", hint, symptom=symptom)
    if blocks := [name for name in faulty if tensors[name].dtype not in NUMPY_TYPES]:
        message = f"block scales are NaN or infinite in {fold_names(blocks)}"
        hint = "download it again, or verify the source folder and convert it with `qconvert gguf`"
        yield Problem("scale-not-finite", message, hint, symptom="ggml_validate_row_data: found nan value")


def _whole_blocks(size: int, dtype: str) -> int:
    return size - size % block_layout(dtype)[1]


def _is_sound(tensor: Stored, name: str, begin: int, end: int) -> bool:
    step = _whole_blocks(_CACHED_BYTES, tensor.dtype)
    for start in range(begin, end, step):
        data = tensor.byte_range(start, min(start + step, end), "scan")
        if tensor.dtype in _SCALES:
            blocks = data.view("<u2").reshape(-1, block_layout(tensor.dtype)[1] // 2)
            is_sound = all((blocks[:, at // 2] & 0x7C00).max() != 0x7C00 for at in _SCALES[tensor.dtype])
        elif may_be_infinite(name, tensor):
            is_sound = not np.isnan(data.view(NUMPY_TYPES[tensor.dtype])).any()
        else:
            is_sound = tensor.dtype[0] in "IU" or all_finite(data, tensor.dtype)
        if not is_sound:
            return False
    return True
