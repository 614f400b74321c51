"""`diff`: two models, tensor by tensor, whatever their formats."""

import math

from qconvert.base.errors import refusal
from qconvert.base.reports import Progress
from qconvert.commands.arguments import command
from qconvert.inputs.location import Source
from qconvert.verification import config_diff, tensor_diff
from qconvert.verification.pairing import line_up
from qconvert.verification.reading import Reading
from qconvert.verification.reports import Comparison
from qconvert.verification.subject import open_subject


@command
def diff(
    first: Source,
    second: Source,
    *,
    tolerance: float = 0.0,
    threads: int | None = None,
    progress: Progress | None = None,
) -> Comparison:
    """Compare the values of two folders, adapters, GGUFs or bundles, and their configs and tokenizers.

    `tolerance` is the RMS difference to allow in each tensor, over the RMS of the larger side.
    """
    if not 0 <= tolerance < math.inf:
        raise refusal("bad-option", f"`--tolerance {tolerance}` is not a size", "give one such as 0.01")
    subjects = open_subject(first), open_subject(second)
    pairing = line_up(subjects[0].require_whole(), subjects[1].require_whole())
    if bool(subjects[0].adapter) != bool(subjects[1].adapter):
        hint = "to see whether it was merged, run `qconvert verify MODEL --adapter ADAPTER`"
        raise refusal("usage", "an adapter can be compared only with another adapter", hint)

    found = tensor_diff.compare(pairing.pairs, Reading(threads, progress))
    beyond = [tensor for tensor in found if tensor.relative_rms is None or tensor.relative_rms > tolerance]
    beyond.sort(key=lambda tensor: -math.inf if tensor.relative_rms is None else -tensor.relative_rms)

    notes: list[str] = []
    differing = config_diff.compare(*subjects, notes)
    if bool(subjects[0].gguf) != bool(subjects[1].gguf):
        notes.append("the folder was compared in llama.cpp's names and layout, without what that file leaves out")
    return Comparison(
        first=subjects[0].label,
        second=subjects[1].label,
        same=not (beyond or pairing.only_first or pairing.only_second or differing),
        tolerance=tolerance,
        compared=len(found),
        largest_relative_rms=max((tensor.relative_rms or 0.0 for tensor in found), default=0.0),
        tensors=beyond,
        only_first=list(pairing.only_first),
        only_second=list(pairing.only_second),
        settings=differing,
        notes=notes,
    )
