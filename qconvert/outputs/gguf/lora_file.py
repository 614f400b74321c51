"""An adapter as llama.cpp's LoRA file: `NAME.lora_a` and `NAME.lora_b` for each matrix of the GGUF that it changes.

A family reorders, splits, stacks and transposes matrices, and the factors must follow. To learn how without knowing
the family, the checkpoint is converted with each update replaced by the numbers of its rows, or of its columns.
"""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from qconvert.base.dtypes import Floats
from qconvert.base.errors import Refusal, fold_names, refusal
from qconvert.core.checkpoint import Checkpoint
from qconvert.core.lowrank import LowRank, Merged
from qconvert.core.tensor import Tensor, base_of, same_end
from qconvert.core.views import Computed, transpose

Convert: TypeAlias = Callable[[Checkpoint], Mapping[str, Tensor]]
Numbers: TypeAlias = NDArray[np.uint32]

# With an alpha of 0 llama.cpp applies no scale of its own, so every module's true scale can be folded into its factors.
METADATA: dict[str, Any] = {"adapter.type": "lora", "adapter.lora.alpha": 0.0}

_TILE_WEIGHTS = 1 << 17  # small enough to stay in cache
_CAST_ERROR = (2**-8, 2**-25)  # half a step: bfloat16's, relative, and that of float16's smallest numbers
_MERGE_INSTEAD = "leave out `--adapter-only` to merge the adapter into a whole model"
# llama.cpp loads a LoRA for these and never applies it.
_NEVER_APPLIED = (
    "per_layer_token_embd.weight", "per_layer_model_proj.weight", "position_embd.weight", "conv1d.weight",
    "cls.output.weight",  # a reranker's head
)  # fmt: skip


def lora_tensors(checkpoint: Checkpoint, convert: Convert, dropped: Collection[str] = ()) -> dict[str, Tensor]:
    """The file's tensors. `convert` gives a checkpoint's tensors under their GGUF names.

    Any change that the file cannot carry is refused, unless its tensor is among `dropped`.
    """
    converted = convert(checkpoint)
    if _updates_tied_pair(converted):
        raise _cannot_carry("an update to `lm_head` or the embedding, which are one tensor in the base's GGUF")
    sources = _low_rank_updates(checkpoint, set(dropped))
    updates = {name: tensor.parts.update for name, tensor in converted.items() if tensor.parts}
    if not updates:
        raise refusal("adapter-only", "the adapter changes nothing in the language model", _MERGE_INSTEAD)
    if ignored := [name for name in updates if name.endswith(_NEVER_APPLIED)]:
        raise _cannot_carry(f"an update to {fold_names(ignored)}, which llama.cpp would load and not apply")

    numbering = _Numbering(checkpoint, sources, convert)
    tensors = {}
    for name, update in updates.items():
        product = update if isinstance(update, LowRank) else numbering.factors(name, update)
        left, right = product.factors()
        # The embedding is looked up, not multiplied: its `lora_a` has a row for each token.
        pair = (left, transpose(right)) if name == "token_embd.weight" else (right, left)
        tensors[f"{name}.lora_a"], tensors[f"{name}.lora_b"] = pair
    return tensors


def _updates_tied_pair(converted: Mapping[str, Tensor]) -> bool:
    """The GGUF of a tied base has one tensor for the embedding and the head, so a LoRA can reach neither alone."""
    pair = [converted[name] for name in ("token_embd.weight", "output.weight") if name in converted]
    return any(tensor.parts for tensor in pair) and same_end(base_of(pair[0]), base_of(pair[-1]))


def _low_rank_updates(checkpoint: Checkpoint, dropped: set[str]) -> dict[str, LowRank]:
    before = checkpoint.unmerged or checkpoint.tensors
    sources = {}
    others = []
    for name in before | checkpoint.tensors:
        if name in dropped:
            continue
        tensor = checkpoint.tensors.get(name)
        if not tensor or name not in before or not _is_copy(base_of(tensor), before[name]):
            others.append(name)
        elif tensor.parts and isinstance(tensor.parts.update, LowRank):
            sources[name] = tensor.parts.update
        elif tensor.parts:
            others.append(name)
    if others:
        what = f"the change to {fold_names(others)}, which is more than a plain LoRA on the base's weights"
        raise _cannot_carry(what)
    return sources


def _is_copy(tensor: Tensor, original: Tensor) -> bool:
    """PEFT saves a targeted head or embedding whole, untrained, in the type that the model was loaded in."""
    if tensor is original or tensor.shape != original.shape:
        return tensor is original
    for tile in tensor.tiles():
        values, originals = tensor.read(*tile), original.read(*tile)
        if not np.array_equal(values, originals) and not np.allclose(values, originals, *_CAST_ERROR):
            return False
    return True


def _cannot_carry(what: str) -> Refusal:
    return refusal("adapter-only", f"a llama.cpp LoRA file cannot carry {what}", _MERGE_INSTEAD)


@dataclass(frozen=True)
class _Block:
    """The rows of a converted matrix that come from one matrix of one update."""

    source: LowRank
    matrix: int
    ranks: slice  # its share of the converted matrix's rank
    places: slice | Numbers
    rows: slice | Numbers
    columns: slice | Numbers


class _Numbering:
    """Rows count from 1 through all the updates, and columns from 1 in each; 0 is a value that no update changes."""

    def __init__(self, checkpoint: Checkpoint, sources: dict[str, LowRank], convert: Convert) -> None:
        self._matrices: list[tuple[LowRank, int]] = []
        firsts: dict[str, int] = {}  # the number of each update's first row
        first = 1
        for name, source in sources.items():
            self._matrices += [(source, index) for index in range(source.rows // source.matrix_rows)]
            firsts[name] = first
            first += source.rows
        self._firsts = np.cumsum([1, *(source.matrix_rows for source, _ in self._matrices)])

        def converted(numbers: Callable[[int, tuple[int, ...]], NDArray[Any]]) -> dict[str, Tensor]:
            def numbered(name: str) -> Tensor:
                def fill(start: int, out: Floats) -> None:  # as bits: views with `parts` only move values
                    out.view(np.uint32)[:] = numbers(firsts[name] + start, out.shape).astype(np.uint32)

                return Merged(checkpoint.tensors[name], Computed(sources[name].shape, "F32", fill))

            tensors = checkpoint.tensors | {name: numbered(name) for name in sources}
            outputs = convert(replace(checkpoint, tensors=tensors))
            return {name: tensor.parts.update for name, tensor in outputs.items() if tensor.parts}

        self._rows = converted(lambda first, shape: np.arange(first, first + shape[0])[:, None])
        self._columns = converted(lambda first, shape: np.arange(1, 1 + shape[1]))

    def factors(self, name: str, update: Tensor) -> LowRank:
        """`update`, which a family made from the sources, as a product again."""
        rows, columns = self._rows[name], self._columns[name]
        row_numbers = _row_numbers(rows)
        is_transposed = row_numbers is None
        if is_transposed:
            rows, columns = transpose(rows), transpose(columns)
            row_numbers = _row_numbers(rows)
        if row_numbers is None:
            raise _cannot_carry(f"the update to `{name}`, whose rows and columns are mixed for llama.cpp")
        blocks = [
            self._blocks(numbers, columns, index * rows.matrix_rows)
            for index, numbers in enumerate(row_numbers.reshape(-1, rows.matrix_rows))
        ]
        rank = max(1, *(sum(block.source.rank for block in group) for group in blocks))

        def left(index: int) -> Floats:
            out = np.zeros((rows.matrix_rows, rank), np.float32)
            for block in blocks[index]:
                out[block.places, block.ranks] = block.source.left(block.matrix)[block.rows]
            return out

        def right(index: int) -> Floats:
            out = np.zeros((rank, rows.width), np.float32)
            for block in blocks[index]:
                out[block.ranks] = block.source.right(block.matrix)[:, block.columns]
            return out

        product = LowRank(rows.shape, rank, left, right)
        return product.transposed() if is_transposed else product

    def _blocks(self, numbers: Numbers, columns: Tensor, first_row: int) -> list[_Block]:
        origins = np.searchsorted(self._firsts, numbers, "right") - 1
        blocks = []
        used = 0
        for origin in np.unique(origins[origins >= 0]):
            source, matrix = self._matrices[origin]
            places = np.flatnonzero(origins == origin)
            row = first_row + int(places[0])
            source_rows = numbers[places] - self._firsts[origin]
            source_columns = columns.read(row, row + 1).view(np.uint32)[0] - 1
            ranks = slice(used, used + source.rank)
            blocks.append(_Block(source, matrix, ranks, *map(_compact, (places, source_rows, source_columns))))
            used += source.rank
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
