"""The checks of `verify --quick` that an output must pass: first as it is planned, then as it was written.

Its tokenizer is left out. That is the input's, and was read when the run was planned.
"""

import json
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, cast

from qconvert.base.errors import refuse_errors
from qconvert.core.checkpoint import Checkpoint
from qconvert.core.plan import Plan, WeightFile
from qconvert.core.views import zeros
from qconvert.formats.gguf_reader import Gguf, Metadata
from qconvert.formats.gguf_values import encode
from qconvert.formats.gguf_writer import GgufFile
from qconvert.inputs.folder import CONFIG
from qconvert.outputs.ollama import guard as bundle_guard
from qconvert.outputs.ollama import modelfile
from qconvert.verification.examine import check_headers
from qconvert.verification.subject import Subject, open_bundle, open_folder, open_gguf

# A merge carries these over from its base, and the model still computes what it did.
_INHERITED = ("extra-tensor", "mtp-without-tensors")


def guard(subjects: Iterable[Subject]) -> None:
    """Their files are closed once this returns, as Windows needs for renaming them."""
    for subject in subjects:
        check_headers(subject)
        excused = _INHERITED if subject.model else ()
        refuse_errors(problem for problem in subject.problems if problem.check not in excused)


def as_planned(checkpoint: Checkpoint, plan: Plan) -> Iterator[Subject]:
    """The models that `plan` is to write from `checkpoint`, without their values."""
    if CONFIG in plan.side_files:
        config = json.loads(cast(bytes, plan.side_files[CONFIG]))
        model = replace(checkpoint, config=config, tensors=_blank_tensors(plan.files))
        yield Subject(checkpoint.label, "model", model=model)
        return
    bundle = None
    if modelfile.NAME in plan.side_files:
        bundle = bundle_guard.Bundle(modelfile.parse(cast(bytes, plan.side_files[modelfile.NAME]).decode()))
    for files in by_variant(plan).values():
        keys = {key: encode(key, value) for key, value in cast(GgufFile, files[0]).metadata.items()}
        yield Subject(checkpoint.label, "gguf", gguf=Gguf(Metadata(keys), _blank_tensors(files), ()), bundle=bundle)
        bundle = None  # it is the first model's, and not the projector's


def as_written(folder: Path, plan: Plan) -> list[Subject]:
    if CONFIG in plan.side_files:
        return [open_folder(folder)]
    if modelfile.NAME in plan.side_files:
        return [open_bundle(folder / modelfile.NAME, str(folder))]
    return [open_gguf(folder / files[0].name) for files in by_variant(plan).values()]


def by_variant(plan: Plan) -> dict[str, list[WeightFile]]:
    groups: dict[str, list[WeightFile]] = {}
    for file in plan.files:
        groups.setdefault(file.variant, []).append(file)
    return groups


def _blank_tensors(files: Sequence[WeightFile]) -> dict[str, Any]:
    return {entry.name: zeros(entry.tensor.shape, entry.type) for file in files for entry in file.entries}
