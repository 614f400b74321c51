"""The end of every writing command: run the plan, check the result, publish it."""

import shutil
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import TypedDict

from qconvert.checkpoint import Checkpoint
from qconvert.errors import Problem, refuse_errors
from qconvert.plan import Plan, WeightFile
from qconvert.publish import Destination
from qconvert.reports import Conversion, PlannedTensor, Progress, Variant


class RunOptions(TypedDict, total=False):
    """The keyword arguments that every writing command takes."""

    force: bool  # replace an earlier output
    dry_run: bool  # plan, and write nothing
    threads: int | None  # None: as many as this process may use
    progress: Progress | None


def deliver(
    checkpoint: Checkpoint,
    plan: Plan,
    output: Path,
    options: RunOptions,
    *,
    is_folder: bool,
    check: Callable[[Path], Iterable[Problem]],
    keep_update: bool = True,
    other_inputs: Sequence[Path] = (),
) -> Conversion:
    """Write `plan` as the folder `output`, or, if it is no folder, as files in `output`'s parent.

    `check` gets the folder that holds the finished files, before they are published. It need only read
    headers: the executor refuses values that are not finite as it writes them.
    """
    started = time.perf_counter()
    inputs = [checkpoint.folder, *checkpoint.adapter_folders, *(file.path for file in checkpoint.files), *other_inputs]
    destination = Destination(output, plan.names, is_folder, inputs, force=options.get("force", False))
    kept: dict[str, float] = {}
    if not (dry_run := options.get("dry_run", False)):
        from qconvert.executor import run

        with destination.staged(plan.nbytes) as staging:
            for name, content in plan.side_files.items():
                (staging / name).parent.mkdir(parents=True, exist_ok=True)
                if isinstance(content, bytes):
                    (staging / name).write_bytes(content)
                else:
                    shutil.copyfile(content, staging / name)
            kept = run(plan.files, staging, options.get("threads"), options.get("progress"), keep_update)
            for file in checkpoint.files:
                file.check_unchanged()
            refuse_errors(check(staging))
    return Conversion(
        output=str(output),
        base=checkpoint.label,
        adapters=list(checkpoint.adapter_labels),
        dry_run=dry_run,
        tensors=[
            PlannedTensor(entry.name, entry.type, entry.tensor.shape, entry.nbytes, file.name)
            for file in plan.files
            for entry in file.entries
        ],
        bytes=plan.nbytes,
        seconds=time.perf_counter() - started,
        variants=_variants(plan.files, kept),
        update_kept=max(kept.values(), key=lambda share: abs(share - 1), default=None),
        notes=list(checkpoint.notes),
    )


def _variants(files: list[WeightFile], kept: dict[str, float]) -> list[Variant]:
    groups: dict[str, list[WeightFile]] = defaultdict(list)
    for file in files:
        groups[file.variant].append(file)
    variants = []
    for name, group in groups.items():
        entries = [entry for file in group for entry in file.entries]
        bits = 8 * sum(entry.nbytes for entry in entries) / max(1, sum(entry.tensor.size for entry in entries))
        variants.append(Variant(name, [f.name for f in group], sum(f.nbytes for f in group), bits, kept.get(name)))
    return variants
