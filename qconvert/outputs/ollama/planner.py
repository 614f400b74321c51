"""A bundle's GGUF files and its Modelfile, from a checkpoint or from an existing GGUF."""

import re
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from gguf.constants import Keys

from qconvert.base.errors import refusal
from qconvert.base.warning import warn
from qconvert.core.checkpoint import Checkpoint
from qconvert.core.plan import Entry
from qconvert.formats.gguf_reader import read_gguf
from qconvert.formats.gguf_writer import weight_file
from qconvert.inputs.tokenizer import Tokenizer, load_tokenizer
from qconvert.inputs.tokenizer.chat import chat_markers
from qconvert.models.family import Quirk
from qconvert.outputs.gguf import mix, pooled_serving, positions
from qconvert.outputs.gguf.file_names import Outputs
from qconvert.outputs.gguf.keys import ADD_BOS, ARCHITECTURE, has_quirk, is_pooled, stated
from qconvert.outputs.gguf.planner import GgufOptions, GgufPlan, add_files, add_tokenizer, map_model
from qconvert.outputs.gguf.repairs import Repair, apply_repairs, usual_repairs
from qconvert.outputs.naming import default_output
from qconvert.outputs.ollama import existing, parameters
from qconvert.outputs.ollama.chat import BundleOptions, ChatSetup, OwnTemplate, PromptTokens, choose
from qconvert.outputs.ollama.modelfile import Command
from qconvert.outputs.ollama.stops import listed_stops

Release = tuple[int, int] | None  # of the Ollama that the bundle is for, if that is known

_MODEL = "model.gguf"
_PROJECTOR = "mmproj.gguf"


def plan_converted(
    checkpoint: Checkpoint,
    outtype: str,
    asked: BundleOptions,
    options: GgufOptions,
    keep_update: bool,
    release: Release,
) -> tuple[GgufPlan, ChatSetup | None]:
    """There is no chat for an embedding model."""
    outputs = Outputs(Path(), {outtype: _MODEL}, _PROJECTOR, is_new_folder=True)
    plan = map_model(pooled_serving.without_rank_head(checkpoint), outputs, options, keep_update)
    fault = pooled_serving.ollama_fault(plan.metadata)
    if fault and not _runs_llama_server(release):
        hint = "`qconvert gguf` writes it for llama-server; for a later Ollama, give that file to `qconvert ollama`"
        raise refusal("ollama-pooling", fault, hint)
    tokenizer = load_tokenizer(checkpoint)
    chat = None
    if not is_pooled(plan.metadata):
        tokenizer = _with_template(tokenizer, asked.template) if asked.template else tokenizer
        markers = [token.text for token in tokenizer.added.values()]
        tokens = PromptTokens(tokenizer.special_tokens, tokenizer.add_bos, markers)
        chat = choose(tokenizer.chat_templates, asked, tokens, plan.metadata[ARCHITECTURE])
        stops = [text for index, text in tokenizer.stops.items() if index in tokenizer.added]
        chat = replace(chat, stops=chat.stops + stops, generation=tokenizer.generation)
        tokenizer = replace(tokenizer, chat_templates=chat.embed(tokenizer.chat_templates))
    add_tokenizer(plan, tokenizer, options, chat=chat is not None)
    _repair(plan, chat, asked)
    add_files(plan, outputs, options)
    return plan, chat


def plan_copy(
    path: Path, outtype: str | None, asked: BundleOptions, release: Release
) -> tuple[GgufPlan, ChatSetup | None]:
    """The same weights, in one file that Ollama runs right."""
    gguf = read_gguf(path)
    metadata = gguf.metadata
    existing.check(gguf, path)
    own_outtype = existing.outtype(metadata)
    if outtype is not None and mix.parse_outtype(outtype) != own_outtype:
        message = f"`{path}` is not {outtype}, and a GGUF is never quantized again"
        raise refusal("usage", message, "leave out `--outtype`, or start from the model's Hugging Face folder")
    fault = pooled_serving.ollama_fault(metadata)
    if fault and release is None:
        warn(f"use this bundle only with a later Ollama, or serve its GGUF with llama-server: {fault}")
    elif fault and not _runs_llama_server(release):
        raise refusal("ollama-pooling", fault, "update Ollama, or serve the file with `llama-server --embeddings`")

    plan = GgufPlan(Checkpoint(str(path), path, {}, {}, files=gguf.files), metadata, dict(gguf.tensors))
    templates = existing.templates(metadata)
    plan.tokenizer_from = str(path)
    plan.template_from = str(path) if templates else None
    chat = None
    if not is_pooled(metadata):
        templates = asked.template.embedded if asked.template else templates
        chat = choose(templates, asked, existing.prompt_tokens(metadata), metadata[ARCHITECTURE])
        chat = replace(chat, stops=chat.stops + existing.stops(metadata), generation=existing.generation(metadata))
        plan.notes += existing.set_templates(metadata, chat.embed(templates))
    plan.notes += _repair(plan, chat, asked)
    plan.notes += existing.drop_draft_layer(metadata, plan.tensors)
    entries = [Entry(name, tensor, tensor.dtype) for name, tensor in plan.tensors.items()]
    plan.files = [weight_file(_MODEL, entries, metadata.encoded, variant=own_outtype or "copy")]
    return plan, chat


def plan_modelfile(
    plan: GgufPlan, chat: ChatSetup | None, asked: BundleOptions, mmproj: bool, release: Release
) -> list[Command]:
    """Adds to the plan's notes."""
    if chat is None and (asked.system or asked.template or asked.think):
        message = "the model gives embeddings or scores, so it takes no system prompt and no chat template"
        raise refusal("usage", message, "leave out `--system`, `--template` and `--think`")
    if asked.system and chat and not chat.takes_system:
        hint = "leave out `--system`, or give a template that has one with `--template`"
        raise refusal("ollama-system", "the template has no place for a system prompt, and would drop it", hint)
    if warning := positions.engine_warning(plan.metadata):
        warn(warning)
    positions.warn_of_ignored_window(plan.metadata, option="--parameter num_ctx=", context=asked.num_ctx)
    if chat:
        plan.notes += chat.notes
    elif pooled_serving.is_reranker(plan.metadata):
        warn("Ollama cannot run a reranker: serve the bundle's GGUF with `llama-server --reranking`")
    else:
        plan.notes.append("this is an embedding model: Ollama serves it at `/api/embed`")

    commands = [Command("FROM", f"./{name}") for name in _sources(plan, mmproj, release)]
    own = _default_context(plan, asked) + asked.parameters
    if chat is None:
        return commands + parameters.distinct(own)
    return commands + chat.commands + asked.system + parameters.settle(chat.generation, chat.stops, own)


def default_folder(checkpoint: Checkpoint) -> Path:
    folder = default_output(checkpoint, "-ollama")
    return folder.with_name(re.sub(r"(-\d{5}-of-\d{5})?\.gguf(?=-ollama$)", "", folder.name, flags=re.IGNORECASE))


def _runs_llama_server(release: Release) -> bool:
    """From this release on, Ollama runs every model in llama-server."""
    return release is not None and release >= (0, 30)


def _with_template(tokenizer: Tokenizer, own: OwnTemplate) -> Tokenizer:
    """The GGUF holds the user's template too, or Ollama 0.30 might prefer the model's."""
    if not own.is_jinja:
        return replace(tokenizer, chat_templates={})
    start, end = chat_markers(own.text, tokenizer.special_tokens, tokenizer.added)
    stops = ({} if end is None else {end: tokenizer.added[end].text}) | tokenizer.stops
    return replace(tokenizer, chat_templates=own.embedded, chat_start_id=start, turn_end_id=end, stops=stops)


def _repair(plan: GgufPlan, chat: ChatSetup | None, asked: BundleOptions) -> list[str]:
    """What the GGUF of every bundle needs. The notes are news only for an existing one."""
    repairs = usual_repairs(chat.thinking_tags if chat else ())
    if chat:
        repairs += [
            _flag(ADD_BOS, chat.adds_bos, absent=None),
            _flag(Keys.Tokenizer.ADD_EOS, False, absent=False),
            (listed_stops, "the copy lists the tokens at which llama.cpp stops, so that Ollama does too"),
        ]
    notes = apply_repairs(plan.metadata, repairs)
    return notes + positions.keep_one_table(plan.metadata, plan.tensors, asked.num_ctx)


def _flag(key: str, wanted: bool, absent: bool | None) -> Repair:
    def replacements(metadata: Mapping[str, Any]) -> dict[str, Any]:
        return {} if metadata.get(key, absent) is wanted else {key: wanted}

    return replacements, f"`{key}` is set to {str(wanted).lower()} in the copy, so that prompts are as in training"


def _sources(plan: GgufPlan, mmproj: bool, release: Release) -> list[str]:
    names = [file.name for file in plan.files]
    can_load = _runs_llama_server(release) or not has_quirk(plan.metadata, Quirk.OLLAMA_LOADS_NO_PROJECTOR)
    if can_load or _PROJECTOR not in names:
        return names
    if mmproj:
        plan.notes.append(f"this bundle needs Ollama 0.30 or later; for an earlier one, delete `FROM ./{_PROJECTOR}`")
        return names
    warn(
        f"the Modelfile leaves out the trained `{_PROJECTOR}`, with which Ollama before 0.30 cannot load the "
        f"model; for images on a later release, add the line `FROM ./{_PROJECTOR}`"
    )
    return [_MODEL]


def _default_context(plan: GgufPlan, asked: BundleOptions) -> list[Command]:
    if short := positions.short_context(plan.metadata, plan.tensors):
        has_one_table = has_quirk(plan.metadata, Quirk.OLLAMA_LOADS_ONE_ROPE_TABLE)
        how = "bundling the original model with `--parameter num_ctx=N`" if has_one_table else "`num_ctx`"
        plan.notes.append(
            f"short texts run as trained in a context of up to {short} tokens, which is the default; "
            f"{how} allows more, but then even they use the long-range positions"
        )
        return [Command("PARAMETER", str(short), "num_ctx")]
    if asked.num_ctx is None:
        longest = stated(plan.metadata, "context_length")
        limit = f", up to the model's {longest}" if isinstance(longest, int) else ""
        plan.notes.append(
            f"Ollama may keep as few as 4096 tokens of a text; `--parameter num_ctx=N` raises that{limit}"
        )
    return []
