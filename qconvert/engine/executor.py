"""Writing weight files: threads compute tiles, and the calling thread writes them in order."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, suppress
from functools import partial
from pathlib import Path
from typing import NamedTuple

from qconvert.base.dtypes import TORCH_NAMES, Bytes, byte_size
from qconvert.base.memory import PAGE, aligned_bytes
from qconvert.base.reports import Progress
from qconvert.core.plan import Entry, Outcome, WeightFile
from qconvert.engine.encoding import JOB_BYTES, Rows, row_ranges
from qconvert.engine.read_back import Block, check_blocks, expected_block
from qconvert.engine.sink import Sink
from qconvert.engine.threads import in_order
from qconvert.kernels.finite import checksum


class _Target(NamedTuple):
    file: WeightFile
    entry: Entry
    offset: int  # of the entry in the file


class _Piece(NamedTuple):
    target: _Target
    buffer: Bytes  # as `Sink.append` wants it
    size: int
    outcome: Outcome
    block: Block | None  # to read back, in one piece of each entry


def run(
    files: Sequence[WeightFile], folder: Path, threads: int | None, progress: Progress | None, keep_update: bool
) -> dict[Entry, Outcome]:
    """Write `files` into `folder`, and read a block of each entry back. Returns the outcomes of those with updates."""
    spare_buffers: list[Bytes] = []
    compute = partial(_compute, spare_buffers=spare_buffers, keep_update=keep_update)
    jobs = ((targets, *rows) for targets in _targets(files) for rows in row_ranges([t.entry for t in targets]))
    outcomes: dict[Entry, Outcome] = defaultdict(Outcome)
    sizes = {file: file.nbytes for file in files}
    total = sum(sizes.values())
    sinks: dict[WeightFile, Sink] = {}
    to_read_back: dict[WeightFile, list[Block]] = defaultdict(list)
    with ExitStack() as stack:

        def append(file: WeightFile, buffer: Bytes, size: int) -> None:
            sinks[file].append(buffer, size)
            if sinks[file].size == sizes[file]:
                sinks[file].finish()
                check_blocks(folder / file.name, to_read_back.pop(file, []))

        def begin(file: WeightFile) -> None:
            if file not in sinks:
                sinks[file] = stack.enter_context(closing(Sink(folder / file.name)))
                header = aligned_bytes(len(file.header))
                header.data[:] = file.header
                append(file, header, len(header))

        for pieces in stack.enter_context(closing(in_order(compute, jobs, threads))):
            for (file, entry, _), buffer, size, outcome, block in pieces:
                if block:
                    to_read_back[file].append(block)
                begin(file)
                append(file, buffer, size)
                spare_buffers.append(buffer)
                if entry.tensor.parts:
                    outcomes[entry] += outcome
            if progress:
                progress(sum(sink.size for sink in sinks.values()), total)
        for file in files:
            begin(file)
    if unfinished := [file.name for file in files if sinks[file].size != sizes[file]]:
        raise AssertionError(f"the plan and the bytes written disagree for {unfinished}")
    return dict(outcomes)


def _compute(job: tuple[list[_Target], int, int], spare_buffers: list[Bytes], keep_update: bool) -> list[_Piece]:
    targets, start, stop = job
    tensor = targets[0].entry.tensor
    # Taken now, since later the factors, scales or transposed matrix would have to be loaded again.
    middle = tensor.rows // 2
    blocks = [expected_block(t.entry, t.offset, middle) if start <= middle < stop else None for t in targets]
    rows = Rows([target.entry for target in targets], start, stop, keep_update)
    pieces = []
    for target, block in zip(targets, blocks, strict=True):
        entry = target.entry
        row_bytes = byte_size(entry.type, (tensor.width,))
        lead = (target.offset + start * row_bytes) % PAGE
        size = (stop - start) * row_bytes
        padding = entry.padding if stop == tensor.rows else 0
        buffer = _reuse(spare_buffers, PAGE + size + padding, usual=2 * PAGE + JOB_BYTES // len(targets))
        buffer[lead + size : lead + size + padding] = 0
        out = buffer[lead : lead + size]
        tally = rows.encode(entry, out)
        summed = checksum(out) if tensor.parts and entry.type in TORCH_NAMES else 0
        pieces.append(_Piece(target, buffer, size + padding, Outcome(tally, summed), block))
    return pieces


def _targets(files: Sequence[WeightFile]) -> Iterator[list[_Target]]:
    """Groups of entries that hold one tensor, in an order that writes every file from start to end."""
    queues: dict[str, list[_Target]] = defaultdict(list)
    for file in files:
        offset = len(file.header)
        for entry in file.entries:
            queues[file.variant].append(_Target(file, entry, offset))
            offset += entry.nbytes + entry.padding
    waiting = [queue[::-1] for queue in queues.values()]
    while waiting := [queue for queue in waiting if queue]:
        tensor = waiting[0][-1].entry.tensor
        yield [queue.pop() for queue in waiting if queue[-1].entry.tensor is tensor]


def _reuse(spare: list[Bytes], size: int, usual: int) -> Bytes:
    """A buffer of at least `size` bytes. One that is too small is dropped, so their number stays that of the window."""
    with suppress(IndexError):
        if len(buffer := spare.pop()) >= size:
            return buffer
    return aligned_bytes(max(size, usual))  # buffers that grow in steps leave holes in the heap
