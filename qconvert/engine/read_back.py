"""Reading a block of each tensor back from a written file, so that garbage from a wrong kernel is never published.

numpy and the `gguf` package decode the block, and numpy multiplies a LoRA's factors, so the comparison owes nothing to
the kernels that did those things for the file. Only a packed base is unpacked by a kernel here too.
"""

import os
import sys
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from qconvert.base.dtypes import Bytes, Floats, as_floats, byte_size
from qconvert.base.errors import fold_names, refusal
from qconvert.base.memory import forget
from qconvert.core.lowrank import LowRank, Merged
from qconvert.core.plan import Entry
from qconvert.core.tensor import Tensor
from qconvert.kernels.grids import SUPERBLOCK, codec

# The RMS error that a block may have, as a share of its values' RMS. A 16-bit value may be rounded up or down to keep
# an update, so it gets a little over its type's widest step. float32 allows for sums taken in another order.
_FLOAT_ERRORS = {"BF16": 1.25 * 2.0**-7, "F16": 1.25 * 2.0**-10, "F32": 2.0**-14}
_SMALLEST_HALF = 2.0**-24
_NOISE = 1e-6  # what is left where large terms cancel

# An importance matrix or a kept update may put one block far off, but a wrong kernel spoils them all.
_SECOND_LOOK_ROWS = 32
_SPOILED_SHARE = 0.25


class Block(NamedTuple):
    """The last `SUPERBLOCK` values of one row of an entry, as they should be."""

    entry: Entry
    offset: int  # of the entry in its file
    row: int
    values: Floats
    allowance: float  # for an error that does not come from rounding


def expected_block(entry: Entry, offset: int, row: int) -> Block | None:
    """None for integers and for blocks that are copied as they are."""
    if not (entry.is_encoded or entry.type in _FLOAT_ERRORS):
        return None
    tensor = entry.tensor
    allowance = 0.0
    with np.errstate(all="ignore"):  # the encoder refuses what is not finite
        values = _row_end(tensor, row)
        if tensor.parts and not tensor.parts.is_exact:  # the encoder restores what an earlier rounding lost of it
            allowance = float(np.abs(tensor.parts.update.read(row, row + 1)[0, -SUPERBLOCK:]).max())
    return Block(entry, offset, row, values, allowance)


def check_blocks(path: Path, blocks: Sequence[Block]) -> None:
    """Refuse unless the file at `path` holds these blocks, within what their types' rounding allows."""
    spoiled = [block.entry for block in _far_off(path, blocks) if _is_spoiled_throughout(path, block)]
    if spoiled:
        message = f"what was written for {fold_names(entry.name for entry in spoiled)} does not decode to its values"
        hint = "run again with `NUMBA_CACHE_DIR` set to an empty folder; if that fails too, check the drive and memory"
        raise refusal("read-back", message, hint)


def _row_end(tensor: Tensor, row: int) -> Floats:
    if not (isinstance(tensor, Merged) and isinstance(update := tensor.parts.update, LowRank)):
        return tensor.read(row, row + 1)[0, -SUPERBLOCK:].copy()
    matrix, within = divmod(row, update.matrix_rows)
    right = update.right(matrix).reshape(update.rank, update.width)
    forget((update, "right", matrix))  # the kernels hold it in another layout
    product: Floats = np.einsum("k,kj->j", update.left(matrix)[within], right[:, -SUPERBLOCK:])
    return _row_end(tensor.parts.base, row) + product


def _is_spoiled_throughout(path: Path, first: Block) -> bool:
    rows = np.unique(np.linspace(0, first.entry.tensor.rows - 1, _SECOND_LOOK_ROWS, dtype=int))
    blocks = [block for row in rows if (block := expected_block(first.entry, first.offset, int(row)))]
    if first.entry.tensor.parts and first.entry.is_encoded:
        # What rows of large weights lose of an update is compensated in any row, even one of tiny weights.
        wanted = np.stack([block.values for block in blocks], dtype=np.float64)
        largest = _rounding_errors(wanted, first.entry.type).max()
        blocks = [block._replace(allowance=block.allowance + largest / 2) for block in blocks]
    return len(_far_off(path, blocks)) > _SPOILED_SHARE * len(blocks)


def _far_off(path: Path, blocks: Sequence[Block]) -> list[Block]:
    """Blocks of one type and size are decoded together, since a call costs more than a block does."""
    groups: dict[tuple[str, int], list[Block]] = defaultdict(list)
    for block in blocks:
        groups[block.entry.type, len(block.values)].append(block)
    found = []
    for (dtype, _), group in groups.items():
        with np.errstate(all="ignore"):  # garbage may hold anything
            is_close = _is_close(_decode(_read(path, group), dtype), group, dtype)
        found += [block for block, close in zip(group, is_close, strict=True) if not close]
    return found


def _read(path: Path, blocks: Sequence[Block]) -> Bytes:
    dtype = blocks[0].entry.type
    size = byte_size(dtype, blocks[0].values.shape)
    data = np.full((len(blocks), size), 0xFF, np.uint8)  # NaN in every type, should the file be short
    with path.open("rb", buffering=0) as file:
        if sys.platform == "linux":
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_RANDOM)
        for block, out in zip(blocks, data, strict=True):
            row_end = byte_size(dtype, (block.row + 1, block.entry.tensor.width))
            file.seek(block.offset + row_end - size)
            file.readinto(out.data)
    return data


def _decode(data: Bytes, dtype: str) -> Floats:
    if dtype in _FLOAT_ERRORS:
        return as_floats(data, dtype)
    import gguf

    return gguf.dequantize(data, gguf.GGMLQuantizationType[dtype])


def _is_close(written: Floats, blocks: Sequence[Block], dtype: str) -> NDArray[np.bool_]:
    wanted = np.stack([block.values for block in blocks], dtype=np.float64)
    errors = np.where(written == wanted, 0, written - wanted)  # a clip bound may be infinite
    weights = np.ones_like(errors)
    for block, own in zip(blocks, weights, strict=True):
        # An encoder that has an importance matrix gives up the columns that do not count.
        if (importance := block.entry.importance_at(block.row)) is not None and importance[-SUPERBLOCK:].any():
            own[:] = importance[-SUPERBLOCK:]
    error = np.sqrt(np.average(np.square(errors), axis=1, weights=weights))
    allowances = np.array([block.allowance for block in blocks])
    is_close: NDArray[np.bool_] = error <= _rounding_errors(wanted, dtype) + allowances + _NOISE
    return is_close


def _rounding_errors(blocks: NDArray[np.float64], dtype: str) -> NDArray[np.float64]:
    """The most that each block's RMS error can be. For a block type that is one step of its grid."""
    if dtype in _FLOAT_ERRORS:
        sizes = np.sqrt(np.square(blocks).mean(axis=1))
        return np.asarray(_FLOAT_ERRORS[dtype] * sizes, np.float64)
    grid = codec(dtype).grid
    peaks = np.abs(blocks).max(axis=1)
    reach = 2 * peaks if grid.has_offset else peaks  # with an offset, the steps go from one extreme to the other
    # Scales are f16, so those of very small values are coarse, or zero.
    largest_multiple = max(-grid.low, grid.high) * max(-grid.scale_low, grid.scale_high, 1)
    return np.asarray(reach / grid.steps + _SMALLEST_HALF * largest_multiple, np.float64)
