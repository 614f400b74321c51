"""`merge` and `dequantize`: a float Hugging Face folder."""

import os
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

from typing_extensions import Unpack

from qconvert import text_only as text
from qconvert.commands.deliver import RunOptions, deliver
from qconvert.commands.inputs import Inputs, Source, default_output, open_model
from qconvert.dtypes import float_type
from qconvert.errors import Problem, refusal
from qconvert.formats.hf_output import default_dtype, is_gemma, parse_size, plan_weights
from qconvert.formats.side_files import side_files
from qconvert.keep.sidefile import plan_side_file
from qconvert.memory import forgetting
from qconvert.plan import Plan
from qconvert.reports import Conversion
from qconvert.tokenizer import load_tokenizer


class Options(Inputs, RunOptions, total=False):
    """The keyword arguments that name the model and steer the run."""


@forgetting()
def merge(
    model: Source | None = None,
    *,
    output: str | os.PathLike[str] | None = None,
    dtype: str | None = None,
    max_shard_size: str | int = "5GB",
    text_only: bool = False,
    keep_update: bool = True,
    **options: Unpack[Options],
) -> Conversion:
    """Merge adapters into their base, and write a folder that transformers and vLLM load.

    `dtype` is `bf16`, `f16` or `f32`, and defaults to the base's. `text_only` leaves out a multimodal model's towers.
    `keep_update` adds the small file that lets a later `gguf` or `ollama` keep the update through quantization.
    """
    return _write_folder(model, output, "-merged", dtype, max_shard_size, text_only, keep_update, options)


@forgetting()
def dequantize(
    model: Source | None = None,
    *,
    output: str | os.PathLike[str] | None = None,
    dtype: str | None = None,
    max_shard_size: str | int = "5GB",
    text_only: bool = False,
    **options: Unpack[Options],
) -> Conversion:
    """Unpack a quantized checkpoint into a float folder. The arguments are those of `merge`."""
    return _write_folder(model, output, "-dequantized", dtype, max_shard_size, text_only, True, options)


def _write_folder(
    model: Source | None,
    output: str | os.PathLike[str] | None,
    suffix: str,
    dtype: str | None,
    max_shard_size: str | int,
    text_only: bool,
    keep_update: bool,
    options: Options,
) -> Conversion:
    shard_bytes = parse_size(max_shard_size, "--max-shard-size")
    asked = None if dtype is None else float_type(str(dtype))
    if dtype is not None and asked is None:
        hint = "use `bf16`, `f16` or `f32`; for a quantized model, run `qconvert gguf`"
        raise refusal("bad-option", f"`--dtype {dtype}` is not a float type", hint)
    checkpoint = open_model(model, options, text.text_config if text_only else None)
    stored_as = asked or default_dtype(checkpoint)
    if text_only:
        checkpoint = text.language_model(checkpoint)
    tokenizer = load_tokenizer(checkpoint)
    weights = plan_weights(checkpoint, stored_as, shard_bytes)
    sides = side_files(checkpoint, tokenizer, stored_as, with_processor=not text_only)
    plan = Plan(weights.files, sides | weights.side_files, plan_side_file(weights.files) if keep_update else None)
    target = default_output(checkpoint, suffix) if output is None else Path(output)
    report = deliver(checkpoint, plan, target, options, is_folder=True, check=_check, keep_update=keep_update)

    notes = [*report.notes, *tokenizer.notes]
    if stored_as == "F16" and is_gemma(checkpoint):
        notes.append("Gemma overflows in float16, and vLLM refuses it; `--dtype bf16` is safe")
    if suffix == "-merged" and not checkpoint.adapter_folders:
        notes.append("no adapter was given, so nothing was merged; name one with `--adapter`")
    if not tokenizer.files.keys() - {"generation_config.json"}:
        notes.append("the inputs have no tokenizer files, so the folder has none")
    return replace(report, notes=notes)


def _check(folder: Path) -> Iterable[Problem]:
    from qconvert.checks import check_folder

    return check_folder(folder, quick=True)
