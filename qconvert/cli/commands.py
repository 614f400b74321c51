"""Each command: its flags, its help, and a call of the function of the same name."""

from typing import Any

import click
from click.core import ParameterSource
from click.shell_completion import get_completion_class

from qconvert import __version__
from qconvert.cli import options


class _InOrder(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(self.commands)


def _run(values: dict[str, Any]) -> None:
    from qconvert.cli.run import run

    context = click.get_current_context()
    # Defaults are the function's own business, so only what was typed is passed on.
    typed = {
        key: value for key, value in values.items() if context.get_parameter_source(key) != ParameterSource.DEFAULT
    }
    context.exit(run(str(context.command.name), typed, has_progress="threads" in values))


@click.group(cls=_InOrder, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 120})
@click.version_option(__version__, message="%(prog)s %(version)s")
def qconvert() -> None:
    """Merge LoRA adapters into a quantized or 16-bit base, and write safetensors, GGUF or an Ollama bundle.

    \b
    Examples:
      qconvert merge ./adapter -o merged
      qconvert gguf ./adapter --outtype q4_k_m
      qconvert ollama ./adapter --create my-model
      qconvert verify merged --adapter ./adapter

    Exit status: 0 if fine, 1 if verify or diff found a fault or a difference, 2 if refused or unable to run.
    """


@qconvert.command(short_help="Merge adapters into their base, as a Hugging Face folder.")
@options.model
@options.inputs
@options.output("DIR", "The folder to write.")
@options.dtype
@options.max_shard_size
@options.text_only
@options.no_keep_update("Round to nearest, even where that loses the update, and leave out the update file.")
@options.writing
def merge(**values: Any) -> None:
    """Merge adapters into their base, and write a Hugging Face folder of 16- or 32-bit safetensors.

    MODEL is a checkpoint or an adapter, as a folder or a hub id. Default: the working directory.

    \b
    Examples:
      qconvert merge ./adapter
      qconvert merge --base ./base-nf4 --adapter ./checkpoint-500 -o merged
      qconvert merge ./base --adapter ./a --weight 0.7 --adapter ./b --weight 0.3
    """
    _run(values)


@qconvert.command(short_help="Unpack a quantized checkpoint into a Hugging Face folder.")
@options.model
@options.inputs
@options.output("DIR", "The folder to write.")
@options.dtype
@options.max_shard_size
@options.text_only
@options.writing
def dequantize(**values: Any) -> None:
    """Unpack a quantized checkpoint into a Hugging Face folder of 16- or 32-bit safetensors.

    MODEL is a folder or a hub id. Default: the working directory.

    \b
    Examples:
      qconvert dequantize ./base-nf4
      qconvert dequantize ./base-nf4 --dtype f16 -o base-f16
    """
    _run(values)


@qconvert.command(short_help="Merge and quantize into a GGUF for llama.cpp.")
@options.model
@options.inputs
@options.output("FILE", "The file to write, or the folder for several types.", "--outfile")
@options.outtype(multiple=True)
@options.quantizing
@click.option("--split-max-size", metavar="SIZE", help="Split into files of at most this size, such as 40GB.")
@options.flag("--mmproj", "Write the vision projector too, even if training left it alone.")
@options.text_only
@options.flag("--adapter-only", "Write the adapter alone, as a llama.cpp LoRA file, in f32 by default.")
@options.writing
def gguf(**values: Any) -> None:
    """Merge any adapters, quantize, and write a GGUF for llama.cpp, in one pass.

    MODEL is a checkpoint or an adapter, as a folder or a hub id. Default: the working directory.

    \b
    Examples:
      qconvert gguf ./adapter --outtype q4_k_m -o model.gguf
      qconvert gguf ./merged --outtype q8_0 --outtype q4_k_m -o ggufs
      qconvert gguf ./adapter --outtype iq4_xs --imatrix imatrix.gguf --dry-run
    """
    _run(values)


@qconvert.command(short_help="Merge and quantize into a bundle for Ollama.")
@options.model
@options.inputs
@options.output("DIR", "The folder to write.")
@options.outtype(multiple=False)
@click.option("--create", metavar="NAME", help="Register the bundle with the Ollama at OLLAMA_HOST.")
@click.option("--system", metavar="TEXT", help="The default system prompt.")
@click.option("--parameter", "parameters", multiple=True, metavar="KEY=VALUE", help="Such as num_ctx=8192. Repeatable.")
@click.option(
    "--template", type=options.PATH, metavar="FILE", help="A Go or Jinja template to use instead of the model's own."
)
@click.option("--think/--no-think", default=None, help="Whether the model thinks. Default: as its chat template does.")
@options.quantizing
@options.flag("--mmproj", "Include the vision projector, even if only a newer Ollama loads it.")
@options.text_only
@options.writing
def ollama(**values: Any) -> None:
    """Write a folder with a GGUF and a Modelfile that chats as the model was trained.

    MODEL is a checkpoint or an adapter, as a folder or a hub id, or a GGUF. Default: the working directory.

    \b
    Examples:
      qconvert ollama ./adapter --create my-model
      qconvert ollama ./adapter --outtype q4_k_m --system "Answer in French." --parameter num_ctx=8192
      qconvert ollama model.gguf -o bundle
    """
    _run(values)


@qconvert.command(short_help="Find what is wrong with a model, or prove that a merge took.")
@click.argument("path", type=options.PATH)
@options.inputs
@options.flag("--quick", "Read headers only.")
@options.flag("--run", "Compare logits with bitsandbytes and PEFT. Needs the torch extra.")
@options.threads
@options.as_json
def verify(**values: Any) -> None:
    """Find what is wrong with a model folder, an adapter, a GGUF or an Ollama bundle, made by any tool.

    With --adapter, also prove that the adapter's update is in it.

    \b
    Examples:
      qconvert verify ./merged
      qconvert verify model.gguf --base ./base-nf4 --adapter ./adapter
    """
    _run(values)


@qconvert.command(short_help="Say what a model is, from its headers.")
@click.argument("path", type=options.PATH)
@click.option("--context", type=click.IntRange(1), metavar="N", help="Tokens, for the memory estimate. Default: 8192.")
@options.as_json
def inspect(**values: Any) -> None:
    """Say what a model folder, an adapter, a GGUF or a bundle is, and how large its outputs would be.

    \b
    Examples:
      qconvert inspect ./adapter
      qconvert inspect model.gguf --context 32768
    """
    _run(values)


@qconvert.command(short_help="Compare two models tensor by tensor, across formats.")
@click.argument("first", type=options.PATH)
@click.argument("second", type=options.PATH)
@click.option(
    "--tolerance", type=click.FloatRange(0), metavar="X", help="The relative RMS difference to allow. Default: 0."
)
@options.threads
@options.as_json
def diff(**values: Any) -> None:
    """Compare two models tensor by tensor, whether packed, float or GGUF, and their configs and tokenizers.

    \b
    Examples:
      qconvert diff ./merged ./merged-by-peft
      qconvert diff ./merged model.gguf --tolerance 0.01
    """
    _run(values)


@qconvert.command(short_help="Print the script that completes qconvert in a shell.")
@click.argument("shell", type=click.Choice(["bash", "zsh", "fish"]))
def completion(shell: str) -> None:
    """Print the script that completes commands, flags and types in a shell.

    \b
    Examples:
      eval "$(qconvert completion bash)"
      qconvert completion fish > ~/.config/fish/completions/qconvert.fish
    """
    completer = get_completion_class(shell)
    assert completer
    click.echo(completer(qconvert, {}, "qconvert", "_QCONVERT_COMPLETE").source())
