"""`verify`: what a model really is, what is wrong with it, and whether a merge took."""

from collections.abc import Sequence
from pathlib import Path

from qconvert.adapters import record
from qconvert.base.errors import Refusal, refusal
from qconvert.base.reports import Progress
from qconvert.commands.arguments import command, gather, given_flags
from qconvert.commands.inputs import Inputs, Source, open_inputs
from qconvert.core.checkpoint import Checkpoint
from qconvert.outputs.gguf import guard as gguf_guard
from qconvert.verification.examine import Findings, check_headers, check_tokenizer, check_values
from qconvert.verification.reports import MergeProof, Verification
from qconvert.verification.subject import Subject, open_subject
from qconvert.verification.symptoms import with_symptom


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
    subject, findings = open_subject(path), Findings()
    if run:
        _require_runnable(subject)
    expected, four_bit = None, None
    if given_flags(inputs) and subject.kind != "adapter":
        written = subject.model or subject.gguf
        expected, four_bit = open_inputs(
            None, inputs, merged=record.merged_adapters(written.metadata) if written else ()
        )
    check_headers(subject, findings)
    check_tokenizer(subject, findings, quick)
    if quick:
        findings.skipped.append(
            "NaN and infinity, tied heads and the count of ordinary tokens: `--quick` reads headers"
        )
    else:
        check_values(subject, findings, threads, progress)
    if subject.adapter:
        _check_fit(subject, inputs, findings)
    proof = _prove(subject, expected, findings, quick, threads, progress) if expected else None

    logits_error = None
    if run and subject.model:
        from qconvert.verification.forward import compare_logits

        logits_error = compare_logits(subject.model, expected, inputs.weights or (), four_bit, findings)
    elif run:
        findings.skipped.append("its logits: the faults above come first")
    is_gguf = subject.kind == "gguf" or (
        subject.bundle is not None and not any(map(Path.is_dir, subject.bundle.sources))
    )
    problems = [with_symptom(problem, is_gguf) for problem in dict.fromkeys(findings.problems)]
    problems.sort(key=lambda problem: problem.severity != "error")
    return Verification(
        path=subject.label,
        kind=subject.kind,
        description=subject.describe(),
        ok=all(problem.severity != "error" for problem in problems),
        findings=problems,
        not_checked=findings.skipped,
        update_kept=proof.update_kept if proof else None,
        merge=proof,
        logits_error=logits_error,
    )


def _require_runnable(subject: Subject) -> None:
    from qconvert.verification.forward import require_libraries

    if subject.kind != "model" and not subject.model:
        message = f"`--run` loads a model folder in transformers, and `{subject.label}` is {subject.describe()}"
        raise refusal("usage", message, "leave out `--run`: `--base` and `--adapter` prove a merge in any format")
    require_libraries()


def _check_fit(subject: Subject, inputs: Inputs, findings: Findings) -> None:
    if not inputs.base:
        findings.skipped.append("whether the adapter fits its base: give `--base`")
        return
    try:
        open_inputs(subject.label, inputs)
    except Refusal as refused:
        open_inputs(None, Inputs(base=inputs.base))  # a base that cannot be opened is no fault of the adapter
        findings.problems += refused.problems


def _prove(
    subject: Subject,
    expected: Checkpoint,
    findings: Findings,
    quick: bool,
    threads: int | None,
    progress: Progress | None,
) -> MergeProof | None:
    from qconvert.verification.proof import prove
    from qconvert.verification.trained import check_trained

    output = subject.model or subject.gguf
    if output is None or (subject.gguf and gguf_guard.role(subject.gguf) not in ("model", "projector")):
        if all(problem.severity != "error" for problem in findings.problems):  # passing would claim a proof
            message = f"`{subject.label}` is {subject.describe()}, so it has no merged weights to compare"
            raise refusal("usage", message, "leave out `--base` and `--adapter`")
        findings.skipped.append("the merge: the faults above come first")
        return None
    base, _ = open_inputs(None, Inputs(base=expected.label))
    findings.problems += check_trained(output, base, expected)
    return prove(output, expected, findings, quick, threads, progress)
