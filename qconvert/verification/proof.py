"""Comparing an output with what its base and adapters should have given."""

from collections.abc import Sequence
from dataclasses import replace

from qconvert.base.errors import errors_first, fold_names, show_shape
from qconvert.core import views
from qconvert.core.checkpoint import Checkpoint
from qconvert.core.lowrank import Merged
from qconvert.core.tensor import Tensor, may_be_infinite
from qconvert.formats.gguf_reader import Gguf
from qconvert.models.anatomy import embedding_name, head_name
from qconvert.verification.measure import measure
from qconvert.verification.pairing import Pairs, line_up
from qconvert.verification.reading import Reading
from qconvert.verification.reports import MergeProof
from qconvert.verification.shares import judge_each
from qconvert.verification.subject import Subject
from qconvert.verification.verdict import can_tell_sibling, judge


def prove(subject: Subject, expected: Checkpoint, alone: Sequence[Checkpoint], reading: Reading) -> MergeProof | None:
    """`expected` is the base with the adapters merged in, lazily. If there are several, `alone` has each by itself."""
    output = subject.model or subject.gguf
    assert output is not None
    pairs, absent = _pairs(output, _with_replacements(expected))
    hint = "give the base that it was made from"
    if not pairs:
        subject.fail("wrong-base", f"no tensor has a place in the base `{expected.label}`", hint)
        return None
    if misfits := [name for name, (found, wanted) in pairs.items() if found.shape != wanted.shape]:
        found, wanted = (show_shape(tensor.shape) for tensor in pairs[misfits[0]])
        message = f"{fold_names(misfits)} do not fit the base `{expected.label}`"
        subject.fail("wrong-base", message, hint, expected=wanted, found=found)
        return None
    if absent:
        subject.skipped.append(f"the update on {fold_names(absent, 2)}: this model does not hold them")
    measures = measure(pairs, reading)
    if broken := [each.name for each in measures if not each.is_finite]:
        subject.skipped.append(f"the merge in {fold_names(broken)}: they hold values that are not finite")
    measures = [each for each in measures if each.is_finite]
    if reading.quick:
        subject.skipped.append("the merge in every row: `--quick` compares a few rows of each tensor")
    if not can_tell_sibling(measures):
        subject.skipped.append("which sibling of the base was used: rounding to these types hides the gap between them")
    by_lora = _updates(output, expected)
    proof, problems = judge(measures, replaced=pairs.keys() - by_lora)
    if proof and alone and proof.verdict not in ("wrong-base", "wiped-by-repacking", "merge-unproven"):
        adapters = list(zip(expected.adapter_labels, (_updates(output, model) for model in alone), strict=True))
        own = list(judge_each([each for each in measures if each.name in by_lora], adapters, reading))
        if any(problem.severity == "error" for problem in own):  # they explain what the sum shows
            problems = [problem for problem in problems if problem.check == "sibling-base"]
        problems = errors_first(own + problems)
        proof = replace(proof, verdict=problems[0].check if problems else "merged")
    subject.problems += problems
    return proof


def _updates(output: Checkpoint | Gguf, expected: Checkpoint) -> dict[str, Tensor]:
    """What LoRA adds to each tensor, in the output's names and layout."""
    return {name: tensor.parts.update for name, (_, tensor) in _pairs(output, expected)[0].items() if tensor.parts}


def _pairs(output: Checkpoint | Gguf, expected: Checkpoint) -> tuple[Pairs, list[str]]:
    """And the adapted tensors that the output does not hold."""
    pairing = line_up(output, expected)
    absent = pairing.only_second
    # An output that stayed tied computes its logits with the embedding.
    embedding = output.tensors.get(embedding_name(expected.config, output.tensors) or "token_embd.weight")
    if embedding and (head := head_name(expected.config, absent)):
        pairing.pairs[head] = embedding, absent.pop(head)
    pairs = {
        name: _common_rows(name, found, wanted)
        for name, (found, wanted) in pairing.pairs.items()
        if found.size and wanted.dtype.startswith(("F", "BF")) and not may_be_infinite(name, wanted)
    }
    return pairs, [name for name, tensor in absent.items() if tensor.parts]


def _common_rows(name: str, first: Tensor, second: Tensor) -> tuple[Tensor, Tensor]:
    """Tools pad an embedding, or cut its padding off."""
    differs_in_rows = first.shape != second.shape and first.shape[1:] == second.shape[1:] != ()
    named = {name: first}
    if differs_in_rows and (name == "token_embd.weight" or embedding_name({}, named) or head_name({}, named)):
        rows = min(first.rows, second.rows)
        return views.slice_rows(first, 0, rows), views.slice_rows(second, 0, rows)
    return first, second


def _with_replacements(expected: Checkpoint) -> Checkpoint:
    """Give parts to `modules_to_save` and trained tokens too, so that a head that reverted shows as skipped."""
    tensors = dict(expected.tensors)
    base = expected.unmerged or expected.tensors
    from_base = set(base.values())  # under any name: layers may be repeated, and a prefix added
    head = head_name(expected.config, expected.tensors)
    for name, tensor in expected.tensors.items():
        is_unchanged = tensor.packing or tensor in from_base
        old = base.get(name)
        if name == head and not old:
            old = base.get(embedding_name(expected.config, base) or "")
        if not tensor.parts and not is_unchanged and old and old.shape == tensor.shape:
            tensors[name] = Merged(old, views.difference(tensor, old))
    return replace(expected, tensors=tensors)
