"""Comparing an output with what its base and adapters should have given."""

from dataclasses import replace

from qconvert.base.errors import Problem, fold_names, show_shape
from qconvert.base.reports import Progress
from qconvert.core import views
from qconvert.core.checkpoint import Checkpoint
from qconvert.core.lowrank import Merged
from qconvert.core.tensor import Tensor, may_be_infinite
from qconvert.formats.gguf_reader import Gguf
from qconvert.models.anatomy import embedding_name, head_name
from qconvert.verification import pooled
from qconvert.verification.examine import Findings
from qconvert.verification.measure import measure
from qconvert.verification.pairing import Pair, line_up
from qconvert.verification.reports import MergeProof
from qconvert.verification.verdict import can_tell_sibling, judge


def prove(
    output: Checkpoint | Gguf,
    expected: Checkpoint,
    findings: Findings,
    quick: bool,
    threads: int | None,
    progress: Progress | None,
) -> MergeProof | None:
    """`expected` is the base with the adapters merged in, lazily."""
    findings.problems += pooled.compare(output, expected)
    pairs, absent = _pairs(output, _with_replacements(expected))
    if (misfits := [pair for pair in pairs if pair.first.shape != pair.second.shape]) or not pairs:
        what = f"{fold_names(pair.name for pair in misfits)} do not fit" if misfits else "no tensor has a place in"
        shapes = [show_shape(tensor.shape) for pair in misfits[:1] for tensor in (pair.second, pair.first)] or ["", ""]
        message, hint = f"{what} the base `{expected.label}`", "give the base that it was made from"
        findings.problems.append(Problem("wrong-base", message, hint, expected=shapes[0], found=shapes[1]))
        return None
    if absent:
        findings.skipped.append(f"the update on {fold_names(absent, 2)}: this model does not hold them")
    measures = measure(pairs, quick, threads, progress)
    if broken := [found.name for found in measures if not found.is_finite]:
        findings.skipped.append(f"the merge in {fold_names(broken)}: they hold values that are not finite")
    measures = [found for found in measures if found.is_finite]
    if quick:
        findings.skipped.append("the merge in every row: `--quick` compares a few rows of each tensor")
    if not can_tell_sibling(measures):
        findings.skipped.append(
            "which sibling of the base was used: rounding to these types hides the gap between them"
        )
    by_lora = {pair.name for pair in _pairs(output, expected)[0] if pair.second.parts}
    proof, problems = judge(measures, {pair.name for pair in pairs} - by_lora)
    findings.problems += problems
    return proof


def _pairs(output: Checkpoint | Gguf, expected: Checkpoint) -> tuple[list[Pair], list[str]]:
    """And the adapted tensors that the output does not hold."""
    pairing = line_up(output, expected)
    pairs, absent = list(pairing.pairs), dict(pairing.only_second)
    # An output that stayed tied computes its logits with the embedding.
    embedding = output.tensors.get(embedding_name(expected.config, output.tensors) or "token_embd.weight")
    if embedding and (head := head_name(expected.config, absent)):
        pairs.append(Pair(head, embedding, absent.pop(head)))
    pairs = [_common_rows(pair) for pair in pairs if pair.first.size and not _is_no_weight(pair.name, pair.second)]
    return pairs, [name for name, tensor in absent.items() if tensor.parts]


def _is_no_weight(name: str, tensor: Tensor) -> bool:
    return may_be_infinite(name, tensor) or not tensor.dtype.startswith(("F", "BF"))


def _common_rows(pair: Pair) -> Pair:
    """Tools pad an embedding, or cut its padding off."""
    first, second = pair.first, pair.second
    alone = {pair.name: first}
    has_token_rows = pair.name == "token_embd.weight" or embedding_name({}, alone) or head_name({}, alone)
    if first.shape == second.shape or not has_token_rows or not first.shape[1:] == second.shape[1:] != ():
        return pair
    rows = min(first.rows, second.rows)
    return Pair(pair.name, views.slice_rows(first, 0, rows), views.slice_rows(second, 0, rows))


def _with_replacements(expected: Checkpoint) -> Checkpoint:
    """Give parts to `modules_to_save` and trained tokens too, so that a head that reverted shows as skipped."""
    tensors = dict(expected.tensors)
    base = expected.unmerged or expected.tensors
    from_base = set(base.values())  # under any name: layers may be repeated, and a prefix added
    head = head_name(expected.config, expected.tensors)
    for name, tensor in expected.tensors.items():
        is_unchanged = tensor.packing or tensor in from_base
        old = base.get(name if name in base or name != head else embedding_name(expected.config, base) or "")
        if not tensor.parts and not is_unchanged and old and old.shape == tensor.shape:
            tensors[name] = Merged(old, views.difference(tensor, old))
    return replace(expected, tensors=tensors)
