"""Reports as lines for people."""

from collections import Counter
from collections.abc import Iterable, Iterator

from qconvert.base.errors import fold_names, show_shape
from qconvert.base.reports import Conversion, Variant
from qconvert.base.units import show_bytes, show_count, show_seconds
from qconvert.cli.console import Line
from qconvert.verification.reports import Comparison, Inspection, MergeProof, TensorDifference, Verification

_MOST_ROWS = 20


def summary(report: Conversion | Verification | Inspection | Comparison, seconds: float) -> Iterator[Line]:
    if isinstance(report, Conversion):
        return _conversion(report, seconds)
    if isinstance(report, Verification):
        return _verification(report)
    return _inspection(report) if isinstance(report, Inspection) else _comparison(report)


def _rows(label: str, texts: Iterable[str]) -> Iterator[str]:
    return (f"  {'' if number else label:<12} {text}" for number, text in enumerate(texts))


def _row(label: str, text: str | None) -> Iterator[str]:
    return _rows(label, [text] if text else [])


def _counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def _capped(texts: list[str]) -> list[str]:
    rest = len(texts) - _MOST_ROWS
    return [*texts[:_MOST_ROWS], f"and {rest:,} more, which `--json` lists"] if rest > 1 else texts


def _notes(notes: Iterable[str]) -> Iterator[str]:
    return (f"note: {note}" for note in notes)


def _conversion(report: Conversion, seconds: float) -> Iterator[Line]:
    what = f"`{report.output}`: {show_bytes(report.bytes)}"
    yield f"would write {what}" if report.dry_run else f"wrote {what} in {show_seconds(seconds)}"
    yield from _row("base", report.base)
    yield from _rows("adapter", report.adapters)
    yield from _row("tokenizer", report.tokenizer_from)
    yield from _row("template", report.template_from)
    yield from _rows("would remove" if report.dry_run else "replaced", _capped(report.replaces))
    for variant in report.variants:
        yield from _variant(variant, report)
    yield from _notes(report.notes)
    if report.next_steps:
        yield "next:"
        yield from (f"  {step}" for step in report.next_steps)


def _variant(variant: Variant, report: Conversion) -> Iterator[str]:
    files = set(variant.files)
    types = Counter(tensor.type for tensor in report.tensors if tensor.file in files)
    where = variant.files[0] if len(files) == 1 else _counted(len(files), "file")
    mix = ", ".join(f"{count:,} {name}" for name, count in types.most_common())
    facts = [f"{where}, {show_bytes(variant.bytes)}, {variant.bits_per_weight:.2f} bits per weight"]
    yield from _rows(variant.name or "weights", [*facts, f"{_counted(types.total(), 'tensor')}: {mix}"])
    if variant.update_kept is not None:
        is_quantized = any("Q" in name for name in types)
        yield from _row("update kept", f"{variant.update_kept:.2f} {_kept_meaning(is_quantized)}")


def _kept_meaning(is_quantized: bool) -> str:
    """The figure measures the update alone, and must not be read as "equal to the trained model"."""
    return "(1 is all of the adapter's update" + ("; quantizing still adds its own error)" if is_quantized else ")")


def _verification(report: Verification) -> Iterator[Line]:
    yield f"`{report.path}`: {report.description}"
    for finding in report.findings:
        yield ""
        yield finding
    if report.findings:
        yield ""
    if report.merge:
        yield from _merge_proof(report.merge, is_quantized=report.kind != "model")
    if report.logits_error is not None:
        yield from _row("logits", f"{report.logits_error:.2g} relative RMS from bitsandbytes + PEFT")
    yield from _rows("not checked", report.not_checked)
    counts = Counter(finding.severity for finding in report.findings)
    found = " and ".join(_counted(count, severity) for severity, count in sorted(counts.items()))
    yield f"{'ok' if report.ok else 'failed'}: {found or 'no fault found'}"


def _merge_proof(proof: MergeProof, is_quantized: bool) -> Iterator[str]:
    yield from _row("verdict", f"{proof.verdict}, over {_counted(proof.tensors, 'tensor')}")
    yield from _row("update kept", f"{proof.update_kept:.3f} +/- {proof.noise:.3f} {_kept_meaning(is_quantized)}")
    yield from _row("the rest", "is rounding" if proof.rest_is_rounding else "is more than rounding explains")
    worst = proof.worst[:1] if proof.verdict == "merged" else proof.worst
    yield from _rows("worst", (f"{kept.update_kept:.3f} +/- {kept.noise:.3f} in `{kept.name}`" for kept in worst))


def _inspection(report: Inspection) -> Iterator[Line]:
    yield f"`{report.path}`: {report.description}"
    yield from _row("family", report.family)
    by_type = ", ".join(f"{show_count(count)} {name}" for name, count in report.parameters_by_type.items())
    yield from _row("parameters", f"{report.parameters:,} in {show_bytes(report.bytes)}: {by_type}")
    if adapter := report.adapter:
        yield from _row("base", adapter.base)
        yield from _row("rank", ", ".join(map(str, adapter.ranks)))
        yield from _row("alpha", None if adapter.alpha is None else f"{adapter.alpha:g}")
        yield from _row("targets", ", ".join(adapter.targets))
        yield from _row("saved whole", fold_names(adapter.saved_whole))
    yield from _row("template", _counted(len(report.chat_template), "character") if report.chat_template else "none")
    yield from _row("stop tokens", ", ".join(f"`{token}`" for token in report.stop_tokens))
    yield from _rows("outputs", (f"{name:<12} {show_bytes(size):>8}" for name, size in report.output_bytes.items()))
    if serving := report.serving:
        total = f"about {show_bytes(serving.total)} as {serving.type} with {serving.context:,} tokens"
        yield from _row(
            "to serve", f"{total}: {show_bytes(serving.weights)} weights, {show_bytes(serving.kv_cache)} KV cache"
        )
    yield from _notes(report.notes)


def _comparison(report: Comparison) -> Iterator[Line]:
    yield f"`{report.first}` and `{report.second}` {'are the same' if report.same else 'differ'}"
    largest = f"the largest relative RMS difference is {report.largest_relative_rms:.3g}"
    yield from _row(
        "compared", f"{_counted(report.compared, 'tensor')} with a tolerance of {report.tolerance:g}; {largest}"
    )
    yield from _rows("tensors", _capped([_difference(tensor) for tensor in report.tensors]))
    yield from _row("only first", fold_names(report.only_first))
    yield from _row("only second", fold_names(report.only_second))
    for part in ("config", "tokenizer"):
        settings = [setting for setting in report.settings if setting.part == part]
        texts = [f"`{s.key}`: {s.first or 'absent'} against {s.second or 'absent'}" for s in settings]
        yield from _rows(part, _capped(texts))
    yield from _notes(report.notes)


def _difference(tensor: TensorDifference) -> str:
    if tensor.shapes[0] != tensor.shapes[1]:
        how = " against ".join(map(show_shape, tensor.shapes))
    elif tensor.relative_rms is None or tensor.max_absolute is None:
        how = "NaN or Inf on one side"
    else:
        how = f"relative RMS {tensor.relative_rms:.3g}, at most {tensor.max_absolute:.3g}"
    return f"`{tensor.name}` ({', '.join(dict.fromkeys(tensor.types))}): {how}"
