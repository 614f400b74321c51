"""`merge` and `dequantize`: a float Hugging Face folder."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from qconvert.base.dtypes import float_type
from qconvert.base.errors import refusal
from qconvert.base.reports import Conversion, Progress
from qconvert.base.units import parse_size
from qconvert.commands.arguments import command, gather
from qconvert.commands.deliver import RunOptions, deliver
from qconvert.commands.inputs import Inputs, Source, open_model
from qconvert.inputs.tokenizer import tokenizer_sources
from qconvert.models.text_only import check_config
from qconvert.outputs.hf.folder import plan_folder
from qconvert.outputs.naming import default_output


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
    report = _write_folder(locals(), suffix="-merged", keep_update=keep_update)
    if not report.adapters:
        report.notes.append("no adapter was given, so nothing was merged; name one with `--adapter`")
    return report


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
    return _write_folder(locals(), suffix="-dequantized", keep_update=True)


def _write_folder(arguments: Mapping[str, Any], *, suffix: str, keep_update: bool) -> Conversion:
    shard_bytes = parse_size(arguments["max_shard_size"], "--max-shard-size")
    dtype = _parse_dtype(arguments["dtype"])
    text_only = arguments["text_only"]
    checkpoint = open_model(arguments["model"], gather(Inputs, arguments), check_config if text_only else None)
    checkpoint, tokenizer, plan = plan_folder(
        checkpoint, dtype=dtype, shard_bytes=shard_bytes, text_only=text_only, keep_update=keep_update
    )
    output = default_output(checkpoint, suffix) if arguments["output"] is None else Path(arguments["output"])
    report = deliver(checkpoint, plan, output, gather(RunOptions, arguments), is_folder=True, keep_update=keep_update)
    tokenizer_from, template_from = tokenizer_sources(checkpoint, tokenizer)
    return replace(report, tokenizer_from=tokenizer_from, template_from=template_from)


def _parse_dtype(name: str | None) -> str | None:
    if name is not None and not float_type(str(name)):
        hint = "use `bf16`, `f16` or `f32`; for a quantized model, run `qconvert gguf`"
        raise refusal("bad-option", f"`--dtype {name}` is not a float type", hint)
    return float_type(str(name))
