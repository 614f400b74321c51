"""An adapter as llama.cpp's LoRA file: `NAME.lora_a` and `NAME.lora_b` for each matrix of the GGUF that it changes.

A family reorders, splits, stacks and transposes matrices, and the factors must follow. To learn how without knowing
the family, the checkpoint is converted with each update replaced by the numbers of its rows, or of its columns.
"""

import itertools
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from qconvert.checkpoint import Checkpoint
from qconvert.dtypes import Floats
from qconvert.errors import Refusal, fold_names, refusal
from qconvert.lowrank import LowRank, Merged
from qconvert.tensor import Tensor, pieces
from qconvert.views import Computed, transpose

Convert: TypeAlias = Callable[[Checkpoint], Mapping[str, Tensor]]
Numbers: TypeAlias = NDArray[np.uint32]

# With an alpha of 0 llama.cpp applies no scale of its own, so every module's true scale can be folded into its factors.
METADATA: dict[str, Any] = {"adapter.type": "lora", "adapter.lora.alpha": 0.0}

_TILE_WEIGHTS = 1 << 17  # small enough to stay in cache
_MERGE_INSTEAD = "leave out `--adapter-only` to merge the adapter into a whole model"
# llama.cpp loads a LoRA for these and never applies it.
_NEVER_APPLIED = ("per_layer_token_embd.weight", "per_layer_model_proj.weight", "position_embd.weight", "conv1d.weight")


def lora_tensors(checkpoint: Checkpoint, convert: Convert, dropped: Collection[str] = ()) -> dict[str, Tensor]:
    """The file's tensors. `convert` gives a checkpoint's tensors under their GGUF names.

    Any change that the file cannot carry is refused, unless its tensor is among `dropped`.
    """
    sources = _low_rank_updates(checkpoint, set(dropped))
    converted = convert(checkpoint)
    updates = {name: tensor.parts.update for name, tensor in converted.items() if tensor.parts}
    if not updates:
        raise refusal("adapter-only", "the adapter changes nothing in the language model", _MERGE_INSTEAD)
    if ignored := [name for name in updates if name.endswith(_NEVER_APPLIED)]:
        raise _cannot_carry(f"an update to {fold_names(ignored)}, which llama.cpp would load and not apply")
    if "token_embd.weight" in updates and "output.weight" not in converted:
        raise _cannot_carry("an update to an embedding that is also the output head")

    numbering = _Numbering(checkpoint, sources, convert)
    tensors = {}
    for name, update in updates.items():
        product = update if isinstance(update, LowRank) else numbering.factors(name, update)
        stack = product.shape[:-2]
        left = _by_matrix((*stack, product.matrix_rows, product.rank), product.left)
        right = _by_matrix((*stack, product.rank, product.width), product.right)
        # The embedding is looked up, not multiplied: its `lora_a` has a row for each token.
        pair = (left, transpose(right)) if name == "token_embd.weight" else (right, left)
        tensors[f"{name}.lora_a"], tensors[f"{name}.lora_b"] = pair
    return tensors


def _low_rank_updates(checkpoint: Checkpoint, dropped: set[str]) -> dict[str, LowRank]:
    before, sources, others = checkpoint.unmerged or checkpoint.tensors, {}, []
    for name in before | checkpoint.tensors:
        tensor = checkpoint.tensors.get(name)
        if tensor is before.get(name) or name in dropped:
            continue
        parts = tensor.parts if tensor else None
        if parts and parts.base is before.get(name) and isinstance(parts.update, LowRank):
            sources[name] = parts.update
        else:
            others.append(name)
    if others:
        raise _cannot_carry(
            f"the change to {fold_names(others)}, which is more than a plain LoRA on the base's weights"
        )
    return sources


def _cannot_carry(what: str) -> Refusal:
    return refusal("adapter-only", f"a llama.cpp LoRA file cannot carry {what}", _MERGE_INSTEAD)


@dataclass(frozen=True)
class _Block:
    """The rows of a converted matrix that come from one matrix of one update."""

    source: LowRank
    matrix: int
    places: slice | Numbers
    rows: slice | Numbers
    columns: slice | Numbers


class _Numbering:
    """Rows count from 1 through all the updates, and columns from 1 in each; 0 is a value that no update changes."""

    def __init__(self, checkpoint: Checkpoint, sources: dict[str, LowRank], convert: Convert) -> None:
        self._matrices = [(source, index) for source in sources.values() for index in range(_matrix_count(source))]
        self._firsts = np.cumsum([1, *(source.matrix_rows for source, _ in self._matrices)])
        firsts = dict(zip(sources, itertools.accumulate((s.rows for s in sources.values()), initial=1), strict=False))

        def converted(numbers: Callable[[int, tuple[int, ...]], NDArray[Any]]) -> dict[str, Tensor]:
            def numbered(name: str) -> Tensor:
                def fill(start: int, out: Floats) -> None:  # as bits: views with `parts` only move values
                    out.view(np.uint32)[:] = numbers(firsts[name] + start, out.shape).astype(np.uint32)

                return Merged(checkpoint.tensors[name], Computed(sources[name].shape, "F32", fill))

            tensors = convert(
                replace(checkpoint, tensors=checkpoint.tensors | {name: numbered(name) for name in sources})
            )
            return {name: tensor.parts.update for name, tensor in tensors.items() if tensor.parts}

        self._rows = converted(lambda first, shape: np.arange(first, first + shape[0])[:, None])
        self._columns = converted(lambda first, shape: np.arange(1, 1 + shape[1]))

    def factors(self, name: str, update: Tensor) -> LowRank:
        """`update`, which a family made from the sources, as a product again."""
        rows, columns = self._rows[name], self._columns[name]
        if is_transposed := (row_numbers := _row_numbers(rows)) is None:
            rows, columns = transpose(rows), transpose(columns)
            row_numbers = _row_numbers(rows)
        if row_numbers is None:
            raise _cannot_carry(f"the update to `{name}`, whose rows and columns are mixed for llama.cpp")
        blocks = [
            self._blocks(numbers, columns, index * rows.matrix_rows)
            for index, numbers in enumerate(row_numbers.reshape(-1, rows.matrix_rows))
        ]
        rank = max(1, *(sum(block.source.rank for block in group) for group in blocks))

        def factor(index: int, is_left: bool) -> Floats:
            out, used = np.zeros((rank, rows.matrix_rows if is_left else rows.width), np.float32), 0
            for block in blocks[index]:
                part = out[used : used + block.source.rank]
                if is_left:
                    part[:, block.places] = block.source.left(block.matrix)[block.rows].T
                else:
                    part[:] = block.source.right(block.matrix)[:, block.columns]
                used += block.source.rank
            return out

        return LowRank(update.shape, rank, lambda i: factor(i, not is_transposed).T, lambda i: factor(i, is_transposed))

    def _blocks(self, numbers: Numbers, columns: Tensor, first_row: int) -> list[_Block]:
        origins = np.searchsorted(self._firsts, numbers, "right") - 1
        blocks = []
        for origin in np.unique(origins[origins >= 0]):
            places = np.flatnonzero(origins == origin)
            row = first_row + int(places[0])
            picks = (places, numbers[places] - self._firsts[origin], columns.read(row, row + 1).view(np.uint32)[0] - 1)
            blocks.append(_Block(*self._matrices[origin], *map(_compact, picks)))
        return blocks


def _row_numbers(rows: Tensor) -> Numbers | None:
    """The source row of each row, or None if some row draws on several."""
    found = np.empty(rows.rows, np.uint32)
    for start, stop in rows.tiles(_TILE_WEIGHTS):
        tile = rows.read(start, stop).view(np.uint32)
        found[start:stop] = tile[:, 0]
        if (tile != tile[:, :1]).any():
            return None
    return found


def _compact(indices: NDArray[Any]) -> slice | Numbers:
    """A slice where one will do: a large mixture of experts has a hundred million rows."""
    return slice(int(indices[0]), int(indices[-1]) + 1) if (np.diff(indices) == 1).all() else indices.astype(np.uint32)


def _matrix_count(tensor: Tensor) -> int:
    return tensor.rows // tensor.matrix_rows


def _by_matrix(shape: tuple[int, ...], matrix: Callable[[int], Floats]) -> Tensor:
    def fill(start: int, out: Floats) -> None:
        for index, first, part in pieces(start, len(out), shape[-2]):
            out[part] = matrix(index)[first : first + part.stop - part.start]

    return Computed(shape, "F32", fill)
