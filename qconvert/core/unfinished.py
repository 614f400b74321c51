"""Zeros that a stopped download left in a weight file, told apart from the zeros of a healthy model.

Downloaders reserve a file's whole size and then fill it, from the start or in parallel pieces. A model's own zeros
(biases, padded rows, untrained factors, idle experts) are whole rows or tensors, or the same columns of row after row.
A download stops at any byte, so its zeros nearly always begin or end in the middle of a row of ordinary values.
"""

import bisect
import math
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple, TypeAlias

import numpy as np

from qconvert.base.dtypes import NUMPY_TYPES, Bytes, block_layout, byte_size

Read: TypeAlias = Callable[[int, int], bytes]  # the file's bytes, by offset and size

_PAGE = 4096
_PROBES = 64  # places that are looked at when a file is opened
_SHORTEST_TAIL = 64  # bytes
_MOST_SPOTS = 1 << 14  # a matrix that is nearly all zeros would give one on every other page
_LONGEST_READ = 1 << 22
_CONTEXT = 256  # values beside the zeros that they are compared with
_CHANCE = 1e-6
_PACKED_BLOCK = 32  # bytes: bitsandbytes stores a matrix as one column, in blocks of at least 64 codes

_WEIGHT = re.compile(r"(weight|weight_packed|_proj|_blocks|lora_a)$")
_STARTS_AS_ZEROS = re.compile(r"lora_B|lora_embedding_A")
_PROJECTION_FACTOR = re.compile(r"_proj\.lora_B\.")


class Span(NamedTuple):
    """Where a tensor lies in its file."""

    begin: int
    end: int
    name: str
    shape: tuple[int, ...]
    dtype: str

    @property
    def value_bytes(self) -> int:
        return byte_size(self.dtype, ()) if self.dtype in NUMPY_TYPES else 1

    @property
    def row_bytes(self) -> int:
        """Zero if it has no rows to go by: a bias, or a vector of scales, may turn to zeros anywhere."""
        if len(self.shape) < 2 and not self.name.endswith("weight"):
            return 0
        if self.shape[1:] == (1,):
            return _PACKED_BLOCK if self.dtype == "U8" else 0
        # A factor's rows are too short to tell by. Its own zeros are whole heads or parts of a fused projection.
        rows = 8 if _PROJECTION_FACTOR.search(self.name) else 1
        return rows * byte_size(self.dtype, self.shape[-1:])


class Gap(NamedTuple):
    begin: int
    end: int
    names: list[str]  # of the tensors that it reaches into


class GapFinder:
    """For one file. It costs no pass of its own: it probes a few places, and is shown what others read."""

    def __init__(self, spans: Iterable[Span]) -> None:
        self._spans = sorted(span for span in spans if span.end > span.begin)
        self._begin = self._spans[0].begin if self._spans else 0
        self._end = max((span.end for span in self._spans), default=0)
        self._spots: set[int] = set()  # offsets that may lie in a long run of zeros

    def probe(self, read: Read) -> None:
        """The end, and evenly spaced places from the start on."""
        last = self._end - _SHORTEST_TAIL
        if last >= self._begin:
            places = {self._begin + (last - self._begin) * step // _PROBES for step in range(_PROBES + 1)}
            self._spots = {place for place in places if not any(read(place, _SHORTEST_TAIL))}

    def is_blank(self, read: Read) -> bool:
        """Whether every matrix starts with one value over and over, as in a model made by hand for a test."""
        for span in self._spans:
            if len(span.shape) > 1:
                start = read(span.begin, min(_SHORTEST_TAIL, span.end - span.begin))
                if start[span.value_bytes :] != start[: -span.value_bytes]:
                    return False
        return True

    def notice(self, offset: int, data: Bytes) -> None:
        """Look at bytes that were just read: at one word of each page, and at eight if one of those is zero."""
        first = -offset % _PAGE
        pages = (data.size - first) // _PAGE
        if pages <= 0 or len(self._spots) >= _MOST_SPOTS:
            return
        words = np.ndarray((pages, 8), np.uint64, data, first, (_PAGE, _PAGE // 8))
        if np.count_nonzero(words[:, 0]) < pages:
            is_zero = np.count_nonzero(words, axis=1) == 0
            is_first = is_zero & ~np.roll(is_zero, 1)
            is_first[0] = is_zero[0]
            self._spots.update((offset + first + _PAGE * np.flatnonzero(is_first)).tolist())

    def find(self, read: Read) -> Gap | None:
        """The first run of zeros, among those met since the last call, that no model would have."""
        spots = sorted(self._spots)
        self._spots = set()
        end = self._begin
        for spot in spots:
            if end <= spot < self._end:
                begin = spot - _count_zeros(read, spot, self._begin)
                end = spot + _count_zeros(read, spot, self._end)
                if spans := self._damaged_by(read, begin, end):
                    return Gap(begin, end, [span.name for span in spans])
        return None

    def _damaged_by(self, read: Read, begin: int, end: int) -> list[Span]:
        is_tail = end == self._end
        if end - begin < (_SHORTEST_TAIL if is_tail else _PAGE):
            return []
        first = bisect.bisect_right(self._spans, begin, key=lambda span: span.end)
        spans = self._spans[first : bisect.bisect_left(self._spans, end, key=lambda span: span.begin)]
        if not spans:
            return []
        if begin == self._begin and is_tail:
            is_damage = _wipes_matrices(spans, begin, least=4)
        elif is_tail:
            is_damage = _cuts_a_row(read, spans[0], begin, side=-1)
            is_damage = is_damage or (_wipes_matrices(spans, begin, least=2) and not self.is_blank(read))
        else:
            # Within a row or two, it may be a block of a block-sparse or block-diagonal matrix.
            edges = ((spans[0], begin, -1), (spans[-1], end, 1))
            is_damage = any(
                end - begin >= 2 * span.row_bytes and _cuts_a_row(read, span, edge, side) for span, edge, side in edges
            )
        return spans if is_damage else []


def _count_zeros(read: Read, start: int, limit: int) -> int:
    """How many bytes are zero from `start` towards `limit`, which may lie before it."""
    count = 0
    for data in _pieces(read, start, limit):
        if data.any():
            return count + int(np.argmax(data != 0))
        count += data.size
    return count


def _pieces(read: Read, start: int, limit: int) -> Iterator[Bytes]:
    """The bytes from `start` to `limit` in the order that they are met, in reads that grow."""
    size = _PAGE
    while start != limit:
        stop = min(start + size, limit) if start < limit else max(start - size, limit)
        data = np.frombuffer(read(min(start, stop), abs(stop - start)), np.uint8)
        yield data if start < stop else data[::-1]
        start = stop
        size = min(2 * size, _LONGEST_READ)


def _wipes_matrices(spans: Sequence[Span], begin: int, least: int) -> bool:
    """Whether zeros from `begin` on take rows from `least` matrices, and all of one that never starts as zeros."""
    if spans[-1].end - begin < _PAGE:
        return False
    matrices = [span for span in spans if len(span.shape) > 1 and span.end - begin >= span.row_bytes]
    wiped = (span.name for span in matrices if span.begin >= begin)
    return len(matrices) >= least and any(_WEIGHT.search(name) and not _STARTS_AS_ZEROS.search(name) for name in wiped)


def _cuts_a_row(read: Read, span: Span, edge: int, side: int) -> bool:
    """Whether zeros meet ordinary values within a row. Those lie before `edge` if `side` is -1, else after it."""
    size = span.value_bytes
    width = span.row_bytes // size
    # The values between the edge and the tensor's end on that side. One that is only partly zero is among them.
    outer = span.begin if side < 0 else span.end
    reach = side * (outer - edge)
    count = math.ceil(reach / size)
    if not width or count <= 0 or reach >= span.end - span.begin:
        return False
    kept = count % width  # of the row that holds the edge
    margin = min(4, max(1, width // 4))
    block = block_layout(span.dtype)[1] // size  # a block of tiny weights has zeros for its scales
    if kept < margin or width - kept < max(margin, block):
        return False

    edge = outer - side * count * size
    nearest = min(count, max(_CONTEXT, width))
    data = np.concatenate(list(_pieces(read, edge, edge + side * nearest * size)))
    values = data.reshape(-1, size)  # the one beside the zeros comes first
    is_set = np.count_nonzero(values, axis=1) > 0
    # Pruned weights, and those that were once 4-bit, have zeros of their own, and so some runs by chance.
    zero_share = 1 - is_set[:_CONTEXT].mean()
    is_chance = zero_share ** (width - kept) > _CHANCE
    is_sparse = zero_share > 0.6 or is_set[:margin].mean() < 0.5
    same_columns = is_set[kept:width]  # of the neighbouring row
    is_padding = same_columns.size and same_columns.mean() < 0.25
    # The first row of sinusoidal positions is zeros, then ones.
    is_table = len(span.shape) > 1 and kept > 1 and (values[:kept] == values[0]).all()
    return not (is_chance or is_sparse or is_padding or is_table)
