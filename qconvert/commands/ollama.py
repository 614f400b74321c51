"""`qconvert ollama`: a folder with the finished GGUF and a Modelfile that chats as the model was trained."""

import os
import shlex
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from qconvert.base.errors import fold_names, refusal
from qconvert.base.reports import Conversion, Progress
from qconvert.commands.arguments import command, gather, given_flags
from qconvert.commands.deliver import RunOptions, deliver
from qconvert.commands.inputs import Inputs, Source, open_model
from qconvert.core.plan import Plan
from qconvert.formats.gguf_reader import is_gguf
from qconvert.outputs.gguf import mix
from qconvert.outputs.gguf.planner import GgufOptions, serving_command
from qconvert.outputs.gguf.pooled_serving import is_reranker
from qconvert.outputs.ollama import modelfile, names
from qconvert.outputs.ollama.chat import BundleOptions
from qconvert.outputs.ollama.parameters import Parameters
from qconvert.outputs.ollama.planner import default_folder, plan_converted, plan_copy, plan_modelfile


@command
def ollama(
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
    outtype: str | None = None,
    system: str | None = None,
    parameters: Parameters | None = None,
    template: Source | None = None,
    think: bool | None = None,
    create: str | None = None,
    keep_update: bool = True,
    imatrix: Source | None = None,
    tensor_type: Sequence[str] | None = None,
    output_tensor_type: str | None = None,
    token_embedding_type: str | None = None,
    pure: bool = False,
    mmproj: bool = False,
    text_only: bool = False,
    pre_tokenizer: str | None = None,
    force: bool = False,
    dry_run: bool = False,
    threads: int | None = None,
    progress: Progress | None = None,
) -> Conversion:
    """Merge any adapters and write an Ollama bundle of `outtype` (default `q8_0`). A GGUF is bundled as it is.

    `template` is a file with a Go or Jinja template to use for the model's own. `think` says whether the model
    thinks; by default it does if its template does. `create` registers the bundle under that name with
    the Ollama at OLLAMA_HOST.
    """
    arguments = locals()
    inputs = gather(Inputs, arguments)
    options = gather(GgufOptions, arguments)
    asked = BundleOptions.parse(system, parameters, template, think)
    server = None
    if create is not None:
        from qconvert.outputs.ollama.server import Server

        server = Server(create, force)
    release = server.release if server else None

    source = model if model is not None else base
    if source is not None and is_gguf(Path(source)):
        _refuse_changing(Path(source), inputs if model is not None else replace(inputs, base=None), options)
        plan, chat = plan_copy(Path(source), outtype, asked, release)
    else:
        outtype = mix.parse_outtype(outtype or "q8_0")
        checkpoint = open_model(model, inputs, options.check_config)
        plan, chat = plan_converted(checkpoint, outtype, asked, options, keep_update, release)
    commands = plan_modelfile(plan, chat, asked, mmproj, release)

    folder = default_folder(plan.checkpoint) if output is None else Path(output)
    report = deliver(
        plan.checkpoint,
        Plan(plan.files, {modelfile.NAME: modelfile.write(commands).encode()}),
        folder,
        gather(RunOptions, arguments),
        is_folder=True,
        keep_update=keep_update,
        other_inputs=plan.inputs + ([] if template is None else [Path(template)]),
    )
    name = create or names.nearest(Path(os.path.abspath(folder)).name.removesuffix("-ollama"))
    run = ["ollama", "run", name] if chat else ["ollama", "run", name, "some text"]  # which prints its vector
    steps = [
        shlex.join(["ollama", "create", name, "-f", str(folder / modelfile.NAME)]),
        serving_command(plan, folder) if is_reranker(plan.metadata) else shlex.join(run),
    ]
    if server and not dry_run:
        server.create(name, folder, commands, hint=f"the bundle is written; to try again, run `{steps.pop(0)}`")
        plan.notes.append(f"Ollama at {server.url.geturl()} now has the model as `{name}`")
    return replace(
        report,
        notes=report.notes + plan.notes,
        tokenizer_from=plan.tokenizer_from,
        template_from=plan.template_from if template is None else os.fspath(template),
        next_steps=[] if dry_run else steps,
    )


def _refuse_changing(path: Path, inputs: Inputs, options: GgufOptions) -> None:
    if flags := given_flags(inputs) + given_flags(options):
        message = f"`{path}` is a GGUF, which is bundled as it is: {fold_names(flags)} cannot apply"
        raise refusal("usage", message, "start from the model's Hugging Face folder instead")
