"""Every check that needs only the thing itself."""

from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING

from qconvert.base.errors import Problem, Refusal, fold_names, refuse_errors
from qconvert.base.reports import Progress
from qconvert.core.checkpoint import Checkpoint
from qconvert.core.stored import Stored
from qconvert.inputs.sentence_modules import MODULES
from qconvert.models import anatomy
from qconvert.models.registry import ARCHITECTURES
from qconvert.models.task import Kind, read_task
from qconvert.outputs.gguf import guard as gguf_guard
from qconvert.outputs.gguf import pooled
from qconvert.outputs.gguf.keys import is_pooled
from qconvert.outputs.hf import guard as folder_guard
from qconvert.outputs.ollama import guard as bundle_guard
from qconvert.verification.subject import Subject

if TYPE_CHECKING:
    from qconvert.verification.chat import Chat

# A merge carries these over from its base, and the model still computes what it did.
_INHERITED = ("extra-tensor", "mtp-without-tensors")


@dataclass
class Findings:
    problems: list[Problem] = field(default_factory=list)
    skipped: list[str] = field(default_factory=list)  # checks that could not be made, each with its reason


def guard(subject: Subject, quick: bool) -> list[Problem]:
    """For a staged output. Its tokenizer is the input's, and was read when the run was planned."""
    findings = Findings()
    check_headers(subject, findings)
    if not quick:
        check_values(subject, findings, None, None)
    excused = _INHERITED if subject.model else ()
    return [replace(found, severity="warning") if found.check in excused else found for found in findings.problems]


def refuse_faulty_tensors(model: Checkpoint) -> None:
    """At planning, what `guard` would find in the names and shapes of the folder."""
    findings = Findings()
    findings.problems += folder_guard.check_tensors(_as_loaded(model, findings), [])
    refuse_errors(problem for problem in findings.problems if problem.check not in _INHERITED)


def check_headers(subject: Subject, findings: Findings) -> None:
    findings.problems += subject.problems
    if subject.model:
        findings.problems += folder_guard.check(_as_loaded(subject.model, findings), findings.skipped)
    elif subject.gguf:
        findings.problems += gguf_guard.check(subject.gguf)
        if gguf_guard.role(subject.gguf) in ("model", "projector") and subject.family not in ARCHITECTURES:
            findings.skipped.append(f"required tensors: qconvert does not know what `{subject.family}` needs")
    elif subject.bundle and subject.bundle.named_models:
        findings.skipped.append(f"the weights: {fold_names(subject.bundle.named_models)} is in Ollama's own store")
    elif not subject.adapter:
        findings.skipped.append("names, shapes, config and tokenizer: the faults above come first")
    if subject.bundle:
        findings.problems += bundle_guard.check_template(subject.bundle, subject.gguf)
        findings.problems += bundle_guard.check_adapter(subject.bundle, subject.gguf)
    elif (owner := subject.model or subject.adapter) and (other := bundle_guard.find(owner.folder)):
        findings.skipped.append(f"the bundle that `{other.name}` describes: give that file's path")
    for companion in subject.companions:
        check_headers(companion, findings)


def _as_loaded(model: Checkpoint, findings: Findings) -> Checkpoint:
    """An embedding model is loaded without the language head that its config may ask for."""
    try:
        task = read_task(model)
    except Refusal as refused:
        findings.problems += refused.problems
        return model
    return pooled.backbone(model, task) if task and task.kind is Kind.EMBEDDING else model


def _chats(subject: Subject) -> bool:
    """An embedding model or a reranker never starts a chat or stops one."""
    if subject.gguf:
        return not is_pooled(subject.gguf.metadata)
    if subject.model:
        return read_task(subject.model) is None and not anatomy.is_headless(subject.model.config)
    return subject.adapter is None or not (subject.adapter.folder / MODULES).exists()


def check_tokenizer(subject: Subject, findings: Findings, quick: bool) -> None:
    from qconvert.verification import chat

    try:
        facts = read_chat(subject, findings, quick)
        chats = _chats(subject)
    except Refusal as refused:
        findings.problems += refused.problems
        return
    if not chats:  # its template, if it uses one, may take only a query and a document
        findings.problems = [problem for problem in findings.problems if problem.check != "template-failed"]
        return
    if facts and not subject.adapter:  # an adapter's stop tokens are settled when it is merged
        findings.problems += chat.check(facts, subject.bundle.values("PARAMETER", "stop") if subject.bundle else ())
    if facts and subject.bundle and subject.gguf:
        findings.problems += bundle_guard.check_bos(subject.bundle, subject.gguf, facts.bos)
        findings.problems += bundle_guard.check_stops(subject.bundle, subject.gguf)


def read_chat(subject: Subject, findings: Findings, quick: bool) -> "Chat | None":
    """The tokenizer's facts, with the faults that reading it shows."""
    from qconvert.inputs.tokenizer import read_tokenizer
    from qconvert.verification import chat

    if subject.gguf:
        return chat.of_gguf(subject.gguf, findings.problems)
    if not (owner := subject.model or subject.adapter):
        return None
    tokenizer = read_tokenizer(owner.folder, subject.model.config if subject.model else {})
    findings.problems += tokenizer.conflicts
    if subject.model and not tokenizer.pipeline:
        findings.skipped.append("the tokenizer: the folder has none that qconvert reads")
        return None
    if subject.model:
        findings.problems += chat.check_rows(subject.model, tokenizer, quick)
    return chat.of_folder(tokenizer)


def check_values(subject: Subject, findings: Findings, threads: int | None, progress: Progress | None) -> None:
    from qconvert.verification.scan import can_scan, scan

    stored = {name: tensor for part in (*subject.companions, subject) for name, tensor in part.stored.items()}
    # bitsandbytes' codes lie in one column, which may be labelled as floats.
    plain = {name for name, tensor in subject.tensors.items() if not tensor.packing}
    for name in [name for name in stored if name not in plain and name.endswith(("weight", "_proj"))]:
        if (codes := stored[name]).shape[1:] == (1,):
            stored[name] = Stored(codes.file, codes.offset, (codes.nbytes,), "U8")
    if subject.model:
        findings.problems += folder_guard.check_tie(subject.model)
    if others := sorted({tensor.dtype for tensor in stored.values() if not can_scan(tensor.dtype)}):
        findings.skipped.append(f"the scales of {' and '.join(others)} tensors: they are not float16")
    findings.problems += scan(stored, threads, progress)
