"""Reading every stored value, to find NaN, infinity and the zeros of an unfinished download."""

from collections.abc import Iterator, Mapping

import numpy as np

from qconvert.base.dtypes import NUMPY_TYPES, block_layout
from qconvert.base.errors import Problem, Refusal, fold_names
from qconvert.base.reports import Progress
from qconvert.core.stored import Stored
from qconvert.core.tensor import may_be_infinite
from qconvert.engine.threads import in_order
from qconvert.kernels.finite import all_finite

_CACHED_BYTES = 1 << 20  # read and tested while they are in a core's own cache
_TASK_BYTES = 16 << 20

# Where a block's float16 scales lie, in bytes from its start (ggml-common.h). Most types begin with their one scale.
_SCALES = {
    "Q4_1": (0, 2), "Q5_1": (0, 2), "Q4_K": (0, 2), "Q5_K": (0, 2), "Q2_K": (80, 82), "Q3_K": (108,), "Q6_K": (208,),
    "TQ1_0": (52,), "TQ2_0": (64,),
} | dict.fromkeys(
    ("Q4_0", "Q5_0", "Q8_0", "IQ4_NL", "IQ4_XS", "IQ3_XXS", "IQ3_S", "IQ2_XXS", "IQ2_XS", "IQ2_S", "IQ1_S"), (0,)
)  # fmt: skip


def can_scan(dtype: str) -> bool:
    return dtype in NUMPY_TYPES or dtype in _SCALES


def scan(tensors: Mapping[str, Stored], threads: int | None, progress: Progress | None) -> list[Problem]:
    """Integers are read too: that finds a bad sector."""
    tasks = list(_tasks({name: tensor for name, tensor in tensors.items() if can_scan(tensor.dtype)}))
    total, done = sum(end - begin for _, begin, end in tasks), 0
    faulty: dict[str, None] = {}
    results = in_order(lambda task: _is_sound(tensors[task[0]], *task), tasks, threads)
    for (name, begin, end), is_sound in zip(tasks, results, strict=True):
        if not is_sound:
            faulty[name] = None
        if progress:
            progress(done := done + end - begin, total)
    problems: list[Problem] = []
    for file in dict.fromkeys(tensor.file for tensor in tensors.values()):
        try:
            file.check_finished()
        except Refusal as refused:
            problems += refused.problems
    if plain := [name for name in faulty if tensors[name].dtype in NUMPY_TYPES]:
        hint = "if they overflowed float16, write bf16 instead; if training diverged, use an earlier checkpoint"
        symptom = "probability tensor contains either `inf`, `nan` or element < 0"
        problems.append(Problem("not-finite", f"NaN or infinity in {fold_names(plain)}", hint, symptom=symptom))
    if blocks := [name for name in faulty if tensors[name].dtype not in NUMPY_TYPES]:
        message = f"block scales are NaN or infinite in {fold_names(blocks)}"
        hint = "download it again, or verify the source folder and convert it with `qconvert gguf`"
        problems.append(Problem("scale-not-finite", message, hint, symptom="ggml_validate_row_data: found nan value"))
    return problems


def _tasks(tensors: Mapping[str, Stored]) -> Iterator[tuple[str, int, int]]:
    for name, tensor in tensors.items():
        step = _whole_blocks(_TASK_BYTES, tensor.dtype)
        for begin in range(0, tensor.nbytes, step):
            yield name, begin, min(begin + step, tensor.nbytes)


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
