"""`qconvert ollama`: a folder with the finished GGUF and a Modelfile that chats as the model was trained."""

import os
import re
import shlex
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from qconvert import families, mix
from qconvert.bundle import chat as chats
from qconvert.bundle import modelfile, names, pooling
from qconvert.bundle import parameters as parameter_lines
from qconvert.bundle.chat import Chat, OwnTemplate, Vocabulary
from qconvert.bundle.engine_keys import engine_notes, own_spellings, short_context
from qconvert.bundle.existing import ADD_BOS, ExistingModel
from qconvert.bundle.modelfile import Command
from qconvert.bundle.parameters import Parameters
from qconvert.bundle.token_types import whole_runs
from qconvert.checkpoint import Checkpoint
from qconvert.commands.arguments import command, gather, given_flags
from qconvert.commands.deliver import RunOptions, deliver
from qconvert.commands.gguf import GgufOptions, plan_gguf, precheck
from qconvert.commands.inputs import Inputs, Source, default_output, open_model
from qconvert.errors import Problem, fold_names, refusal
from qconvert.formats.gguf_reader import is_gguf, read_gguf
from qconvert.plan import Plan, WeightFile
from qconvert.reports import Conversion, Progress
from qconvert.tokenizer import Tokenizer, load_tokenizer
from qconvert.tokenizer.chat import chat_markers
from qconvert.warning import warn

MODELFILE = "Modelfile"
_MODEL, _PROJECTOR = "model.gguf", "mmproj.gguf"
# Before this release a projector sends the model to an old llama.cpp, which knows none of these architectures.
_LLAMA_SERVER_RELEASE = (0, 30)
_NEW_ARCHITECTURES = ("gemma4", "qwen35", "qwen35moe")


@dataclass(frozen=True)
class _Model:
    """The weights of a bundle, and what its Modelfile has to say about them."""

    checkpoint: Checkpoint
    files: list[WeightFile]  # the language model, then any projector
    metadata: Mapping[str, Any]  # of the language model
    chat: Chat | None  # None for an embedding model or a reranker
    stops: list[str]
    generation: dict[str, Any]
    notes: list[str]
    inputs: list[Path] = field(default_factory=list)


@command
def ollama(
    model: Source | None = None,
    *,
    base: Source | None = None,
    adapters: Source | Sequence[Source] | None = None,
    weights: float | Sequence[float] | None = None,
    simulate_nf4: bool = False,
    double_quant: bool = False,
    skip_modules: Sequence[str] | None = None,
    output: Source | None = None,
    outtype: str | None = None,
    system: str | None = None,
    parameters: Parameters | None = None,
    template: Source | None = None,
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

    `template` is a file with a Go or Jinja template to use for the model's own. `create` registers the bundle under
    that name with the Ollama at OLLAMA_HOST.
    """
    arguments = locals()
    inputs = gather(Inputs, arguments)
    options = gather(GgufOptions, arguments)
    own_parameters = parameter_lines.parse(parameters)
    own_template = None if template is None else OwnTemplate.read(Path(template))
    system_lines = [Command("SYSTEM", system)] if system else []
    modelfile.write(system_lines + own_parameters)  # text that cannot be carried is refused before any download
    server, release = None, (0, 0)
    if create is not None:
        from qconvert.bundle.server import Server

        names.check(create)
        server = Server.of_user()
        release = server.release()
        if not force:
            server.refuse_replacing(create)

    source = model if model is not None else base
    if source is not None and is_gguf(Path(source)):
        _refuse_changing(Path(source), inputs if model is not None else replace(inputs, base=None), options)
        planned = _existing(Path(source), outtype, own_template, bool(system))
    else:
        planned = _converted(
            model, inputs, mix.parse_outtype(outtype or "q8_0"), own_template, bool(system), keep_update, options
        )
    chat = planned.chat
    if chat is None and (system or own_template):
        message = "the model gives embeddings or scores, so it takes no system prompt and no chat template"
        raise refusal("usage", message, "leave out `--system` and `--template`")
    if system and chat and not chat.takes_system:
        hint = "leave out `--system`, or give a template that has one with `--template`"
        raise refusal("ollama-system", "the template has no place for a system prompt, and would drop it", hint)

    sources, notes = [file.name for file in planned.files], planned.notes + (chat.notes if chat else [])
    notes += engine_notes(planned.metadata)
    architecture = planned.metadata["general.architecture"]
    can_load = architecture not in _NEW_ARCHITECTURES or release >= _LLAMA_SERVER_RELEASE
    if _PROJECTOR in sources and not can_load:
        notes.append(_projector_note(mmproj))
        sources = sources if mmproj else [_MODEL]
    commands = [Command("FROM", f"./{name}") for name in sources]
    context = [Command("PARAMETER", str(short), "num_ctx")] if (short := short_context(planned.metadata)) else []
    if chat:
        commands += chat.commands + system_lines
        commands += parameter_lines.settle(planned.generation, chat.stops + planned.stops, context + own_parameters)
    else:
        commands += parameter_lines.distinct(context + own_parameters)
    if pooling.is_reranker(architecture, planned.metadata):
        warn("Ollama has no endpoint for reranking: serve the bundle's GGUF with `llama-server --reranking`")
    elif chat is None:
        notes.append("this is an embedding model: Ollama serves it at `/api/embed`")
    if short or not modelfile.values(own_parameters, "PARAMETER", "num_ctx"):
        notes.append(_context_note(short, planned.metadata.get(f"{architecture}.context_length")))

    folder = _default_folder(planned.checkpoint) if output is None else Path(output)
    report = deliver(
        planned.checkpoint,
        Plan(planned.files, {MODELFILE: modelfile.write(commands).encode()}),
        folder,
        gather(RunOptions, arguments),
        is_folder=True,
        check=_check,
        keep_update=keep_update,
        other_inputs=planned.inputs + ([] if template is None else [Path(template)]),
    )
    name = create or names.nearest(Path(os.path.abspath(folder)).name.removesuffix("-ollama"))
    run = ["ollama", "run", name]
    if chat is None:
        run = pooling.server_command(architecture, planned.metadata, str(folder / _MODEL))
    steps = [shlex.join(["ollama", "create", name, "-f", str(folder / MODELFILE)]), shlex.join(run)]
    if server and not report.dry_run:
        server.create(name, folder, commands, f"the bundle is written; to try again, run `{steps.pop(0)}`")
        notes.append(f"Ollama at {server.url.geturl()} now has the model as `{name}`")
    return replace(report, notes=report.notes + notes, next_steps=[] if report.dry_run else steps)


def _default_folder(checkpoint: Checkpoint) -> Path:
    folder = default_output(checkpoint, "-ollama")
    return folder.with_name(re.sub(r"(-\d{5}-of-\d{5})?\.gguf(?=-ollama$)", "", folder.name, flags=re.IGNORECASE))


def _check(staging: Path) -> Iterable[Problem]:
    from qconvert.checks import check_bundle

    return check_bundle(staging)


def _converted(
    model: Source | None,
    inputs: Inputs,
    outtype: str,
    own: OwnTemplate | None,
    has_system: bool,
    keep_update: bool,
    options: GgufOptions,
) -> _Model:
    checkpoint = open_model(model, inputs, precheck)
    mapped = families.convert(checkpoint)
    tokenizer = load_tokenizer(checkpoint)
    chat = None
    if not pooling.is_pooled(mapped.architecture, mapped.metadata):
        tokenizer = _with_template(tokenizer, own) if own else tokenizer
        markers = [token.text for token in tokenizer.added.values()]
        vocabulary = Vocabulary(tokenizer.special_tokens, tokenizer.add_bos, markers)
        chat = chats.choose(tokenizer.chat_templates, own, vocabulary, mapped.architecture, has_system)
    flags = {ADD_BOS: chat.adds_bos} if chat else {}
    planned = plan_gguf(
        checkpoint,
        {outtype: _MODEL},
        options,
        tokenizer=tokenizer,
        chat=chat is not None,
        amend=lambda metadata: {**flags, **whole_runs(metadata), **own_spellings(metadata)},
        keep_update=keep_update,
        projector_name=_PROJECTOR,
    )
    files = planned.files + ([planned.projector] if planned.projector else [])
    stops = [text for index, text in tokenizer.stops.items() if index in tokenizer.added]
    return _Model(checkpoint, files, planned.metadata, chat, stops, tokenizer.generation, planned.notes, planned.inputs)


def _with_template(tokenizer: Tokenizer, own: OwnTemplate) -> Tokenizer:
    """The GGUF holds the user's template too, or Ollama 0.30 might prefer the model's."""
    if not own.is_jinja:
        return replace(tokenizer, chat_templates={})
    start, end = chat_markers(own.text, tokenizer.special_tokens, tokenizer.added)
    stops = ({} if end is None else {end: tokenizer.added[end].text}) | tokenizer.stops
    return replace(tokenizer, chat_templates=own.embedded, chat_start_id=start, turn_end_id=end, stops=stops)


def _refuse_changing(path: Path, inputs: Inputs, options: GgufOptions) -> None:
    if flags := given_flags(inputs) + given_flags(options):
        message = f"`{path}` is a GGUF, which is bundled as it is: {fold_names(flags)} cannot apply"
        raise refusal("usage", message, "start from the model's Hugging Face folder instead")


def _existing(path: Path, outtype: str | None, own: OwnTemplate | None, has_system: bool) -> _Model:
    gguf = read_gguf(path)
    model = ExistingModel(gguf, path)
    if outtype is not None and mix.parse_outtype(outtype) != model.outtype:
        message = f"`{path}` is not {outtype}, and a GGUF is never quantized again"
        raise refusal("usage", message, "leave out `--outtype`, or start from the model's Hugging Face folder")
    templates = own.embedded if own else model.templates
    chat = None
    if not pooling.is_pooled(model.architecture, gguf.metadata):
        chat = chats.choose(templates, own, model.vocabulary, model.architecture, has_system)
    file, notes = model.copy(_MODEL, chat, templates)
    checkpoint = Checkpoint(str(path), path, {}, {}, files=gguf.files)
    return _Model(checkpoint, [file], gguf.metadata, chat, model.stops, model.generation, notes)


def _projector_note(is_referenced: bool) -> str:
    if is_referenced:
        return f"this bundle needs Ollama 0.30 or later; for an earlier one, delete the line `FROM ./{_PROJECTOR}`"
    return (
        f"the Modelfile leaves out `{_PROJECTOR}`, with which Ollama before 0.30 cannot load the model; "
        f"for images on a later release, add the line `FROM ./{_PROJECTOR}`"
    )


def _context_note(short: int | None, longest: object) -> str:
    how = "`--parameter num_ctx=N` raises that" + (f", up to the model's {longest}" if isinstance(longest, int) else "")
    if short:
        return f"the default context is {short} tokens; {how}, but then even short chats use the long-range positions"
    return f"Ollama may keep as few as 4096 tokens of a chat; {how}"
