"""`verify`: what a model really is, what is wrong with it, and whether a merge took."""

from collections.abc import Sequence

import numpy as np

from qconvert.adapters import merge_adapters, open_adapter_at, record
from qconvert.base.errors import Refusal, refusal
from qconvert.base.reports import Progress
from qconvert.commands.arguments import command, gather, given_flags
from qconvert.commands.inputs import Inputs, Source, open_inputs
from qconvert.core.checkpoint import Checkpoint
from qconvert.inputs.location import locate
from qconvert.verification import forward
from qconvert.verification.examine import check_headers, check_tokenizer, check_values
from qconvert.verification.reading import Reading
from qconvert.verification.reports import MergeProof, Verification
from qconvert.verification.subject import Subject, open_subject
from qconvert.verification.symptoms import findings


@command
def verify(
    path: Source,
    *,
    base: Source | None = None,
    adapters: Source | Sequence[Source] | None = None,
    weights: float | Sequence[float] | None = None,
    simulate_nf4: bool | None = None,
    simulate_fp4: bool = False,
    double_quant: bool | None = None,
    skip_modules: Sequence[str] | None = None,
    quick: bool = False,
    run: bool = False,
    threads: int | None = None,
    progress: Progress | None = None,
) -> Verification:
    """Check a model folder, an adapter, a GGUF or an Ollama bundle, made by any tool. Faults are reported, not raised.

    `quick` reads only headers. With `adapters`, or a `base`, the weights are compared with what merging them gives.
    `run` also loads a folder in transformers, and compares its logits with those of bitsandbytes and PEFT.
    """
    inputs = gather(Inputs, locals())
    reading = Reading(threads, progress, quick)
    subject = open_subject(path)
    if run:
        forward.require_runnable(subject)
    expected = four_bit = None
    if given_flags(inputs) and subject.kind != "adapter":
        written = subject.model or subject.gguf
        merged = record.merged_adapters(written.metadata) if written else ()
        expected, four_bit = open_inputs(None, inputs, merged=merged)
    check_headers(subject)
    check_tokenizer(subject, quick)
    check_values(subject, reading)
    if subject.adapter:
        _check_fit(subject, inputs)
    proof = _prove(subject, expected, inputs, reading) if expected else None
    logits_error = forward.compare_logits(subject, expected, inputs.weights or (), four_bit) if run else None
    return Verification(
        path=subject.label,
        kind=subject.kind,
        description=subject.describe(),
        ok=subject.ok,
        findings=findings(subject),
        not_checked=subject.skipped,
        update_kept=proof.update_kept if proof else None,
        merge=proof,
        logits_error=logits_error,
    )


def _check_fit(subject: Subject, inputs: Inputs) -> None:
    if not inputs.base:
        subject.skipped.append("whether the adapter fits its base: give `--base`")
        return
    try:
        open_inputs(subject.label, inputs)
    except Refusal as refused:
        open_inputs(None, Inputs(base=inputs.base))  # a base that cannot be opened is no fault of the adapter
        subject.problems += refused.problems


def _prove(subject: Subject, expected: Checkpoint, inputs: Inputs, reading: Reading) -> MergeProof | None:
    from qconvert.verification.proof import prove
    from qconvert.verification.trained import check_trained

    output = subject.model or subject.gguf
    if output is None or subject.role not in (None, "model", "projector"):
        if subject.ok:  # passing would claim a proof
            message = f"`{subject.label}` is {subject.describe()}, so it has no merged weights to compare"
            raise refusal("usage", message, "leave out `--base` and `--adapter`")
        subject.skipped.append("the merge: the faults above come first")
        return None
    base, _ = open_inputs(None, Inputs(base=expected.label))
    subject.problems += check_trained(output, base, expected)
    return prove(subject, expected, _each_alone(base, inputs), reading)


def _each_alone(base: Checkpoint, inputs: Inputs) -> list[Checkpoint]:
    """For each of several adapters, the merge in which the others have a weight of 0."""
    if not inputs.adapters or len(inputs.adapters) == 1:
        return []
    adapters = [open_adapter_at(locate(source)) for source in inputs.adapters]
    weights = np.diag(inputs.weights or [1.0] * len(adapters))
    return [merge_adapters(base, adapters, row) for row in weights.tolist()]
