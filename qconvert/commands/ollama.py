"""`qconvert ollama`: a folder with the finished GGUF and a Modelfile that chats as the model was trained."""

import os
import re
import shlex
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

from qconvert.base.errors import Problem, fold_names, refusal
from qconvert.base.reports import Conversion, Progress
from qconvert.base.warning import warn
from qconvert.commands.arguments import command, gather, given_flags
from qconvert.commands.deliver import RunOptions, deliver
from qconvert.commands.gguf import GgufOptions, plan_gguf
from qconvert.commands.inputs import Inputs, Source, open_model
from qconvert.core.checkpoint import Checkpoint
from qconvert.core.plan import Plan, WeightFile
from qconvert.formats.gguf_reader import is_gguf, read_gguf
from qconvert.inputs.tokenizer import Tokenizer, load_tokenizer
from qconvert.inputs.tokenizer.chat import chat_markers
from qconvert.models import registry
from qconvert.models.family import Quirk
from qconvert.models.gguf_map import GgufModel
from qconvert.outputs.gguf import longrope, mapping, mix, pooling
from qconvert.outputs.gguf.engine_keys import engine_warnings, ignored_window, window_warning
from qconvert.outputs.gguf.pooled_serving import for_ollama
from qconvert.outputs.gguf.token_types import visible_tags
from qconvert.outputs.naming import default_output
from qconvert.outputs.ollama import chat as chats
from qconvert.outputs.ollama import modelfile, names
from qconvert.outputs.ollama import parameters as parameter_lines
from qconvert.outputs.ollama.chat import Chat, OwnTemplate, Settings, Vocabulary
from qconvert.outputs.ollama.existing import ADD_BOS, ExistingModel
from qconvert.outputs.ollama.modelfile import Command
from qconvert.outputs.ollama.parameters import Parameters
from qconvert.outputs.ollama.stops import listed_stops

MODELFILE = "Modelfile"
_MODEL, _PROJECTOR = "model.gguf", "mmproj.gguf"
# From this release on, Ollama runs every model in llama-server.
_LLAMA_SERVER_RELEASE = (0, 30)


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
    short_context: int | None  # of a LongRoPE model
    tokenizer_from: str | None
    template_from: str | None
    inputs: list[Path] = field(default_factory=list)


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
    own_parameters = parameter_lines.parse(parameters)
    own_template = None if template is None else OwnTemplate.read(Path(template))
    num_ctx = parameter_lines.for_api(own_parameters).get("num_ctx")
    settings = Settings(own_template, bool(system), think, num_ctx)
    system_lines = [Command("SYSTEM", system)] if system else []
    modelfile.write(system_lines + own_parameters)  # text that cannot be carried is refused before any download
    server, release = None, (0, 0)
    if create is not None:
        from qconvert.outputs.ollama.server import Server

        names.check(create)
        server = Server.of_user()
        release = server.release()
        if not force:
            server.refuse_replacing(create)

    source = model if model is not None else base
    if source is not None and is_gguf(Path(source)):
        _refuse_changing(Path(source), inputs if model is not None else replace(inputs, base=None), options)
        planned = _existing(Path(source), outtype, settings)
    else:
        planned = _converted(model, inputs, mix.parse_outtype(outtype or "q8_0"), settings, keep_update, options)
    chat = planned.chat
    if chat is None and (system or own_template or think):
        message = "the model gives embeddings or scores, so it takes no system prompt and no chat template"
        raise refusal("usage", message, "leave out `--system`, `--template` and `--think`")
    if system and chat and not chat.takes_system:
        hint = "leave out `--system`, or give a template that has one with `--template`"
        raise refusal("ollama-system", "the template has no place for a system prompt, and would drop it", hint)

    sources, notes = [file.name for file in planned.files], planned.notes + (chat.notes if chat else [])
    for warning in engine_warnings(planned.metadata):
        warn(warning)
    window = ignored_window(planned.metadata)
    if window and not (num_ctx and num_ctx <= window):
        warn(window_warning(window, f"--parameter num_ctx={window}"))
    architecture = planned.metadata["general.architecture"]
    can_load = not registry.has_quirk(architecture, Quirk.OLLAMA_LOADS_NO_PROJECTOR) or release >= _LLAMA_SERVER_RELEASE
    if _PROJECTOR in sources and not can_load:
        if mmproj:
            notes.append(f"this bundle needs Ollama 0.30 or later; for an earlier one, delete `FROM ./{_PROJECTOR}`")
        else:
            sources = [_MODEL]
            warn(
                f"the Modelfile leaves out the trained `{_PROJECTOR}`, with which Ollama before 0.30 cannot load the "
                f"model; for images on a later release, add the line `FROM ./{_PROJECTOR}`"
            )
    commands = [Command("FROM", f"./{name}") for name in sources]
    short = planned.short_context
    context = [Command("PARAMETER", str(short), "num_ctx")] if short else []
    if chat:
        commands += chat.commands + system_lines
        commands += parameter_lines.settle(planned.generation, chat.stops + planned.stops, context + own_parameters)
    else:
        commands += parameter_lines.distinct(context + own_parameters)
    if pooling.is_reranker(architecture, planned.metadata):
        warn("Ollama cannot run a reranker: serve the bundle's GGUF with `llama-server --reranking`")
    elif chat is None:
        notes.append("this is an embedding model: Ollama serves it at `/api/embed`")
    if short:
        notes.append(_longrope_note(short, architecture))
    elif num_ctx is None:
        notes.append(_context_note(planned.metadata.get(f"{architecture}.context_length")))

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
    if pooling.is_reranker(architecture, planned.metadata):
        run = pooling.server_command(architecture, planned.metadata, str(folder / _MODEL))
    elif chat is None:
        run.append("some text")  # which prints its vector
    steps = [shlex.join(["ollama", "create", name, "-f", str(folder / MODELFILE)]), shlex.join(run)]
    if server and not report.dry_run:
        server.create(name, folder, commands, f"the bundle is written; to try again, run `{steps.pop(0)}`")
        notes.append(f"Ollama at {server.url.geturl()} now has the model as `{name}`")
    return replace(
        report,
        notes=report.notes + notes,
        tokenizer_from=planned.tokenizer_from,
        template_from=planned.template_from if template is None else os.fspath(template),
        next_steps=[] if report.dry_run else steps,
    )


def _default_folder(checkpoint: Checkpoint) -> Path:
    folder = default_output(checkpoint, "-ollama")
    return folder.with_name(re.sub(r"(-\d{5}-of-\d{5})?\.gguf(?=-ollama$)", "", folder.name, flags=re.IGNORECASE))


def _check(staging: Path) -> Iterable[Problem]:
    from qconvert.verification import check_bundle

    return check_bundle(staging)


def _converted(
    model: Source | None,
    inputs: Inputs,
    outtype: str,
    settings: Settings,
    keep_update: bool,
    options: GgufOptions,
) -> _Model:
    checkpoint = for_ollama(open_model(model, inputs, options.check_config))
    mapped = mapping.language_model(checkpoint)
    tokenizer = load_tokenizer(checkpoint)
    chat = None
    if not pooling.is_pooled(mapped.architecture, mapped.metadata):
        tokenizer = _with_template(tokenizer, settings.template) if settings.template else tokenizer
        markers = [token.text for token in tokenizer.added.values()]
        vocabulary = Vocabulary(tokenizer.special_tokens, tokenizer.add_bos, markers)
        chat = chats.choose(tokenizer.chat_templates, settings, vocabulary, mapped.architecture)
        tokenizer = replace(tokenizer, chat_templates=chat.embed(tokenizer.chat_templates))
    planned = plan_gguf(
        checkpoint,
        {outtype: _MODEL},
        options,
        tokenizer=tokenizer,
        chat=chat is not None,
        adapt=partial(_with_one_table, settings.num_ctx),
        amend=partial(_chat_keys, chat) if chat else None,
        keep_update=keep_update,
        projector_name=_PROJECTOR,
    )
    files = planned.files + ([planned.projector] if planned.projector else [])
    stops = [text for index, text in tokenizer.stops.items() if index in tokenizer.added]
    short = longrope.short_context(mapped.architecture, mapped.metadata, mapped.tensors)
    return _Model(
        checkpoint,
        files,
        planned.metadata,
        chat,
        stops,
        tokenizer.generation,
        planned.notes,
        short,
        planned.tokenizer_from,
        planned.template_from,
        planned.inputs,
    )


def _with_one_table(num_ctx: int | None, model: GgufModel) -> GgufModel:
    keys, tensors = longrope.with_one_table(model.architecture, model.metadata, model.tensors, num_ctx)
    return replace(model, metadata=model.metadata | keys, tensors=tensors)


def _chat_keys(chat: Chat, metadata: Mapping[str, Any]) -> dict[str, Any]:
    return {ADD_BOS: chat.adds_bos, **visible_tags(metadata, chat.thinking_tags), **listed_stops(metadata)}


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


def _existing(path: Path, outtype: str | None, settings: Settings) -> _Model:
    gguf = read_gguf(path)
    model = ExistingModel(gguf, path)
    if outtype is not None and mix.parse_outtype(outtype) != model.outtype:
        message = f"`{path}` is not {outtype}, and a GGUF is never quantized again"
        raise refusal("usage", message, "leave out `--outtype`, or start from the model's Hugging Face folder")
    templates = settings.template.embedded if settings.template else model.templates
    chat = None
    if not pooling.is_pooled(model.architecture, gguf.metadata):
        chat = chats.choose(templates, settings, model.vocabulary, model.architecture)
    file, notes = model.copy(_MODEL, chat, templates, settings.num_ctx)
    checkpoint = Checkpoint(str(path), path, {}, {}, files=gguf.files)
    short = longrope.short_context(model.architecture, gguf.metadata, gguf.tensors)
    template_from = str(path) if model.templates else None
    return _Model(
        checkpoint, [file], gguf.metadata, chat, model.stops, model.generation, notes, short, str(path), template_from
    )


def _longrope_note(short: int, architecture: str) -> str:
    how = "a bundle made with `--parameter num_ctx=N`" if longrope.loads_one_table(architecture) else "`num_ctx`"
    return (
        f"short texts run as trained in a context of up to {short} tokens, which is the default; "
        f"{how} allows more, but then even they use the long-range positions"
    )


def _context_note(longest: object) -> str:
    limit = f", up to the model's {longest}" if isinstance(longest, int) else ""
    return f"Ollama may keep as few as 4096 tokens of a text; `--parameter num_ctx=N` raises that{limit}"
