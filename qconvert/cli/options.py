"""The flags that commands share. A flag's Python name is the keyword of the function that it is passed to."""

from collections.abc import Callable
from functools import reduce
from typing import Any, TypeAlias

import click
from click.shell_completion import CompletionItem

from qconvert.base.storage_types import OUTTYPES

Decorator: TypeAlias = Callable[[Callable[..., Any]], Callable[..., Any]]

# Completes as a path, and is checked by the function alone: it may be a hub id.
PATH = click.Path(readable=False)


def _completing(*words: str) -> Callable[[click.Context, click.Parameter, str], list[CompletionItem]]:
    return lambda context, parameter, typed: [CompletionItem(word) for word in words if word.startswith(typed.lower())]


def _together(*decorators: Decorator) -> Decorator:
    return lambda function: reduce(lambda inner, decorate: decorate(inner), reversed(decorators), function)


def flag(name: str, text: str) -> Decorator:
    return click.option(name, is_flag=True, help=text)


def output(metavar: str, text: str, *aliases: str) -> Decorator:
    text += " Default: a name made from the input's."
    return click.option("-o", "--output", *aliases, "output", type=PATH, metavar=metavar, help=text)


model = click.argument("model", type=PATH, required=False)

inputs = _together(
    click.option(
        "--base", type=PATH, metavar="B", help="A folder or hub id (repo@revision). Default: the one the adapter names."
    ),
    click.option(
        "--adapter", "--lora", "adapters", type=PATH, multiple=True, metavar="A", help="A folder or hub id. Repeatable."
    ),
    click.option("--weight", "weights", type=float, multiple=True, metavar="X", help="One for each adapter, in order."),
    click.option(
        "--simulate-nf4/--no-simulate-nf4",
        default=None,
        help="Pass a 16-bit base through NF4 as load_in_4bit did, or keep it as it is. Default: as training recorded.",
    ),
    flag("--simulate-fp4", "Pass it through FP4, which load_in_4bit uses unless it is told otherwise."),
    click.option(
        "--double-quant/--no-double-quant", default=None, help="Whether a simulated base has double quantization."
    ),
    click.option(
        "--skip-module",
        "skip_modules",
        multiple=True,
        metavar="NAME",
        help="A module that a simulated base leaves in 16 bits. Repeatable.",
    ),
)

dtype = click.option(
    "--dtype",
    metavar="TYPE",
    shell_complete=_completing("bf16", "f16", "f32"),
    help="bf16, f16 or f32. Default: the base's.",
)
max_shard_size = click.option("--max-shard-size", metavar="SIZE", help="The largest weight file. Default: 5GB.")
text_only = flag("--text-only", "Write only the language model of a multimodal checkpoint.")


def no_keep_update(text: str) -> Decorator:
    return click.option("--no-keep-update", "keep_update", flag_value=False, default=True, help=text)


def outtype(*, multiple: bool) -> Decorator:
    text = f"{', '.join(OUTTYPES)}. Default: q8_0."
    if multiple:
        text += " Repeat it to write several from one read."
    return click.option(
        "--outtype", multiple=multiple, metavar="TYPE", shell_complete=_completing(*OUTTYPES), help=text
    )


quantizing = _together(
    click.option("--imatrix", type=PATH, metavar="FILE", help="An importance matrix from llama-imatrix."),
    click.option(
        "--tensor-type", multiple=True, metavar="PATTERN=TYPE", help="The type of tensors that match. Repeatable."
    ),
    click.option("--output-tensor-type", metavar="TYPE", help="The type of the output layer."),
    click.option("--token-embedding-type", metavar="TYPE", help="The type of the token embeddings."),
    flag("--pure", "One type for all quantized tensors, instead of llama.cpp's mix."),
    no_keep_update("Quantize plainly, even where that rounds the adapter's update away."),
    click.option(
        "--pre-tokenizer", metavar="NAME", help="llama.cpp's name for splitting rules that are not recognized."
    ),
)

as_json = click.option("--json", "as_json", is_flag=True, help="Print the report as JSON.")
quiet = click.option("-q", "--quiet", is_flag=True, help="Print no progress, and of a summary only the output's path.")
threads = click.option(
    "-t", "--threads", type=click.IntRange(1, 1024), metavar="N", help="Default: as many as this process may use."
)

writing = _together(
    flag("--force", "Replace an earlier output, once the new one is complete."),
    flag("--dry-run", "Show the plan and write nothing."),
    threads,
    as_json,
    quiet,
)
