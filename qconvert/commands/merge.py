"""`merge` and `dequantize`: a float Hugging Face folder."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from qconvert.adapters.update_file import plan_update_file, recall_update
from qconvert.base.dtypes import float_type
from qconvert.base.errors import Problem, refusal
from qconvert.base.reports import Conversion, Progress
from qconvert.base.units import parse_size
from qconvert.base.warning import warn
from qconvert.commands.arguments import command, gather
from qconvert.commands.deliver import RunOptions, deliver
from qconvert.commands.inputs import Inputs, Source, open_model
from qconvert.core.plan import Plan
from qconvert.inputs.tokenizer import load_tokenizer, tokenizer_sources
from qconvert.models import text_only as text
from qconvert.models.task import with_task_recorded
from qconvert.outputs.hf.side_files import side_files
from qconvert.outputs.hf.weights import default_dtype, overflows_float16, plan_weights
from qconvert.outputs.naming import default_output
from qconvert.verification.examine import refuse_faulty_tensors


@dataclass(frozen=True)
class _FolderOptions:
    output: Source | None
    dtype: str | None
    max_shard_size: str | int
    text_only: bool


@command
def merge(
    model: Source | None = None,
    *,
    base: Source | None = None,
    adapters: Source | Sequence[Source] | None = None,
    weights: float | Sequence[float] | None = None,
    simulate_nf4: bool | None = None,
    simulate_fp4: bool = False,
    double_quant: bool | None = None,
    skip_modules: Sequence[str] | None = None,
    output: Source | None = None,
    dtype: str | None = None,
    max_shard_size: str | int = "5GB",
    text_only: bool = False,
    keep_update: bool = True,
    force: bool = False,
    dry_run: bool = False,
    threads: int | None = None,
    progress: Progress | None = None,
) -> Conversion:
    """Merge adapters into their base, and write a folder that transformers and vLLM load.

    `dtype` is `bf16`, `f16` or `f32`, and defaults to the base's. `text_only` leaves out a multimodal model's towers.
    `keep_update` adds the small file that lets a later `gguf` or `ollama` keep the update through quantization.
    Without it, values are also rounded to nearest, which loses part of a small update in 16 bits.
    """
    return _write_folder(model, "-merged", keep_update, locals())


@command
def dequantize(
    model: Source | None = None,
    *,
    base: Source | None = None,
    adapters: Source | Sequence[Source] | None = None,
    weights: float | Sequence[float] | None = None,
    simulate_nf4: bool | None = None,
    simulate_fp4: bool = False,
    double_quant: bool | None = None,
    skip_modules: Sequence[str] | None = None,
    output: Source | None = None,
    dtype: str | None = None,
    max_shard_size: str | int = "5GB",
    text_only: bool = False,
    force: bool = False,
    dry_run: bool = False,
    threads: int | None = None,
    progress: Progress | None = None,
) -> Conversion:
    """Unpack a quantized checkpoint into a float folder. The arguments are those of `merge`."""
    return _write_folder(model, "-dequantized", True, locals())


def _write_folder(model: Source | None, suffix: str, keep_update: bool, arguments: Mapping[str, Any]) -> Conversion:
    options = gather(_FolderOptions, arguments)
    dtype, text_only = options.dtype, options.text_only
    shard_bytes = parse_size(options.max_shard_size, "--max-shard-size")
    asked = None if dtype is None else float_type(str(dtype))
    if dtype is not None and asked is None:
        hint = "use `bf16`, `f16` or `f32`; for a quantized model, run `qconvert gguf`"
        raise refusal("bad-option", f"`--dtype {dtype}` is not a float type", hint)
    checkpoint = open_model(model, gather(Inputs, arguments), text.check_config if text_only else None)
    checkpoint = with_task_recorded(checkpoint)
    if keep_update:
        checkpoint = recall_update(checkpoint)
    stored_as = asked or default_dtype(checkpoint)
    if text_only:
        checkpoint = text.language_model(checkpoint)
    refuse_faulty_tensors(checkpoint)
    tokenizer = load_tokenizer(checkpoint)
    weights = plan_weights(checkpoint, stored_as, shard_bytes)
    sides = side_files(checkpoint, tokenizer, stored_as, with_processor=not text_only)
    plan = Plan(weights.files, sides | weights.side_files, plan_update_file(weights.files) if keep_update else None)
    target = default_output(checkpoint, suffix) if options.output is None else Path(options.output)
    run = gather(RunOptions, arguments)
    report = deliver(checkpoint, plan, target, run, is_folder=True, check=_check, keep_update=keep_update)

    notes = [*report.notes, *tokenizer.notes]
    if stored_as == "F16" and overflows_float16(checkpoint):
        warn("this model overflows in float16, and vLLM refuses it; `--dtype bf16` is safe")
    if suffix == "-merged" and not checkpoint.adapter_folders:
        notes.append("no adapter was given, so nothing was merged; name one with `--adapter`")
    if not tokenizer.files.keys() - {"generation_config.json"}:
        warn("the inputs have no tokenizer files, so the folder has none")
    tokenizer_from, template_from = tokenizer_sources(checkpoint, tokenizer)
    return replace(report, notes=notes, tokenizer_from=tokenizer_from, template_from=template_from)


def _check(folder: Path) -> Iterable[Problem]:
    from qconvert.verification import check_folder

    return check_folder(folder, quick=True)
