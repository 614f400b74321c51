"""The end of every writing command: check the plan, run it, check the result, publish it."""

import shutil
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from qconvert.base.errors import Refusal
from qconvert.base.reports import Conversion, PlannedTensor, Progress, Variant
from qconvert.base.warning import warn
from qconvert.core.checkpoint import Checkpoint
from qconvert.core.plan import Entry, Outcome, Plan
from qconvert.core.tally import Tally, furthest_from_whole
from qconvert.engine.publish import Contents, Destination
from qconvert.engine.publish.record import side_digests, with_record
from qconvert.outputs.hf.side_files import TERMS
from qconvert.outputs.hf.weights import READ_BY_LOADERS
from qconvert.verification.guard import as_planned, as_written, by_variant, guard


@dataclass(frozen=True)
class RunOptions:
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
    keep_update: bool = True,
    other_inputs: Sequence[Path] = (),
) -> Conversion:
    """Write `plan` as the folder `output`, or, if it is no folder, as files in `output`'s parent."""
    started = time.perf_counter()
    guard(as_planned(checkpoint, plan))
    digests = side_digests(plan)
    plan = replace(plan, files=[with_record(file, digests) for file in plan.files])
    read_with = READ_BY_LOADERS if "config.json" in digests else ()
    contents = Contents([file.name for file in plan.files], digests, read_with, optional=TERMS)
    inputs = [checkpoint.folder, *checkpoint.adapter_folders, *(file.path for file in checkpoint.files), *other_inputs]
    destination = Destination(output, contents, is_folder, inputs, force=options.force)
    size = plan.nbytes + sum(file.bytes_to_fetch(output) for file in checkpoint.files)
    if options.dry_run:
        _warn_of_space(destination, size)
        variants = _variants(plan, {})
    else:
        with destination.staged(size) as staging:
            variants = _variants(plan, _write(checkpoint, plan, staging, options, keep_update))
            # Headers suffice: the executor refuses values that are not finite as it writes them.
            guard(as_written(staging, plan))
            if keep_update:
                _warn_of_lost_update(plan, variants)
    kept = [variant.update_kept for variant in variants if variant.update_kept is not None]
    return Conversion(
        output=str(output),
        base=checkpoint.label,
        adapters=list(checkpoint.adapter_labels),
        dry_run=options.dry_run,
        tensors=[
            PlannedTensor(entry.name, entry.type, entry.tensor.shape, entry.nbytes, file.name)
            for file in plan.files
            for entry in file.entries
        ],
        bytes=plan.nbytes,
        seconds=time.perf_counter() - started,
        variants=variants,
        update_kept=furthest_from_whole(kept),
        notes=list(checkpoint.notes),
        replaces=destination.replaces,
    )


def _write(
    checkpoint: Checkpoint, plan: Plan, folder: Path, options: RunOptions, keep_update: bool
) -> dict[Entry, Outcome]:
    from qconvert.engine.executor import run

    for file in checkpoint.files:
        file.fetch()
    for name, content in plan.side_files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        if isinstance(content, bytes):
            (folder / name).write_bytes(content)
        else:
            shutil.copyfile(content, folder / name)
    outcomes = run(plan.files, folder, options.threads, options.progress, keep_update)
    if plan.deferred:
        plan.deferred.write(folder, outcomes, options.threads)
    for file in checkpoint.files:
        file.check_unchanged()
    return outcomes


def _warn_of_space(destination: Destination, size: int) -> None:
    """No refusal, since a dry run is how to learn what an output needs."""
    try:
        destination.require_space(size)
    except Refusal as refused:
        [problem] = refused.problems
        warn(f"{problem.message}: it needs {problem.expected}, and there are {problem.found}")


def _warn_of_lost_update(plan: Plan, variants: list[Variant]) -> None:
    """A 16-bit output keeps an update by rounding some weights the other way, which a tiny one may have too few of."""
    for variant, files in zip(variants, by_variant(plan).values(), strict=True):
        types = {entry.type for file in files for entry in file.entries if entry.tensor.parts} - {"F32"}
        if variant.update_kept is not None and variant.update_kept < 0.9 and types in ({"BF16"}, {"F16"}):
            flag = "--outtype" if files[0].name.endswith(".gguf") else "--dtype"
            dtype = types.pop().lower()
            warn(f"{dtype} holds only {variant.update_kept:.2f} of so small an update; `{flag} f32` holds all of it")


def _variants(plan: Plan, outcomes: dict[Entry, Outcome]) -> list[Variant]:
    variants = []
    for name, files in by_variant(plan).items():
        entries = [entry for file in files for entry in file.entries]
        bits = 8 * sum(entry.nbytes for entry in entries) / max(1, sum(entry.tensor.size for entry in entries))
        kept = sum((outcomes[entry].tally for entry in entries if entry in outcomes), Tally()).kept
        variants.append(Variant(name, [file.name for file in files], sum(file.nbytes for file in files), bits, kept))
    return variants
