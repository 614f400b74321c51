"""Every check that needs only the thing itself. Each adds to the subject's `problems` and `skipped`."""

from qconvert.base.errors import fold_names
from qconvert.core.checkpoint import Checkpoint
from qconvert.core.stored import Stored
from qconvert.inputs.sentence_modules import MODULES, module_files
from qconvert.inputs.value_head import find_value_head
from qconvert.models import anatomy
from qconvert.models.registry import ARCHITECTURES
from qconvert.models.task import Kind, read_task
from qconvert.outputs.gguf import guard as gguf_guard
from qconvert.outputs.gguf import pooled
from qconvert.outputs.gguf.keys import is_pooled
from qconvert.outputs.hf import guard as folder_guard
from qconvert.outputs.ollama import guard as bundle_guard
from qconvert.verification import chat
from qconvert.verification.reading import Reading
from qconvert.verification.subject import Subject


def check_headers(subject: Subject) -> None:
    if subject.model:
        subject.problems += folder_guard.check(_as_loaded(subject.model, subject), subject.skipped)
        with subject.catching():
            find_value_head(subject.model)
    elif subject.gguf:
        subject.problems += gguf_guard.check(subject.gguf)
        if subject.role in ("model", "projector") and subject.family not in ARCHITECTURES:
            subject.skipped.append(f"required tensors: qconvert does not know what `{subject.family}` needs")
    elif subject.bundle and subject.bundle.named_models:
        subject.skipped.append(f"the weights: {fold_names(subject.bundle.named_models)} is in Ollama's own store")
    elif not subject.adapter:
        subject.skipped.append("names, shapes, config and tokenizer: the faults above come first")
    owner = subject.model or subject.adapter
    if subject.bundle:
        subject.problems += bundle_guard.check_template(subject.bundle, subject.gguf)
        subject.problems += bundle_guard.check_adapter(subject.bundle, subject.gguf)
    elif owner and (modelfile := bundle_guard.find(owner.folder)):
        subject.skipped.append(f"the bundle that `{modelfile.name}` describes: give that file's path")
    for projector in subject.projectors:
        check_headers(projector)
        subject.problems += projector.problems
        subject.skipped += projector.skipped


def _as_loaded(model: Checkpoint, subject: Subject) -> Checkpoint:
    """An embedding model is loaded without the language head that its config may ask for."""
    task = None
    with subject.catching():
        task = read_task(model)
    return pooled.backbone(model, task) if task and task.kind is Kind.EMBEDDING else model


def _chats(subject: Subject) -> bool:
    """An embedding model or a reranker never starts a chat or stops one."""
    if subject.gguf:
        return not is_pooled(subject.gguf.metadata)
    if subject.model:
        return read_task(subject.model) is None and not anatomy.is_headless(subject.model.config)
    return subject.adapter is None or MODULES not in module_files([subject.adapter.folder])


def check_tokenizer(subject: Subject, quick: bool) -> None:
    with subject.catching():
        chat_format = chat.read_format(subject, quick)
        if not _chats(subject):  # its template, if it uses one, may take only a query and a document
            subject.problems = [problem for problem in subject.problems if problem.check != "template-failed"]
        elif chat_format and not subject.adapter:  # an adapter's stop tokens are settled when it is merged
            subject.problems += chat.check(chat_format, subject.stop_strings)
            if subject.bundle and subject.gguf:
                subject.problems += bundle_guard.check_bos(subject.bundle, subject.gguf, chat_format.bos)
                subject.problems += bundle_guard.check_stops(subject.bundle, subject.gguf)


def check_values(subject: Subject, reading: Reading) -> None:
    if reading.quick:
        subject.skipped.append("NaN and infinity, tied heads and the count of ordinary tokens: `--quick` reads headers")
        return
    from qconvert.verification.scan import can_scan, scan

    stored = {name: tensor for part in (*subject.projectors, subject) for name, tensor in part.stored.items()}
    # bitsandbytes' codes lie in one column, which may be labelled as floats.
    plain = {name for name, tensor in subject.tensors.items() if not tensor.packing}
    for name, codes in stored.items():
        if name not in plain and name.endswith(("weight", "_proj")) and codes.shape[1:] == (1,):
            stored[name] = Stored(codes.file, codes.offset, (codes.nbytes,), "U8")
    if subject.model:
        subject.problems += folder_guard.check_tie(subject.model)
    if others := sorted({tensor.dtype for tensor in stored.values() if not can_scan(tensor.dtype)}):
        subject.skipped.append(f"the scales of {' and '.join(others)} tensors: they are not float16")
    subject.problems += scan(stored, reading)
    for file in dict.fromkeys(tensor.file for tensor in stored.values()):
        with subject.catching():
            file.check_finished()  # by the zeros that the scan met
