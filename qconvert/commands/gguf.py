"""`qconvert gguf`: a model, or an adapter alone, as GGUF files for llama.cpp."""

import os
import shlex
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from qconvert.adapters import record
from qconvert.adapters.update_file import recall_update
from qconvert.base.errors import Problem, fold_names, refusal
from qconvert.base.reports import Conversion, Progress
from qconvert.base.units import parse_size
from qconvert.base.warning import warn
from qconvert.commands.arguments import command, gather, given_flags
from qconvert.commands.deliver import RunOptions, deliver
from qconvert.commands.inputs import Inputs, Source, open_model
from qconvert.core.checkpoint import Checkpoint
from qconvert.core.plan import Entry, Plan, WeightFile
from qconvert.formats.gguf_writer import weight_file, weight_files
from qconvert.formats.imatrix import read_imatrix
from qconvert.inputs.tokenizer import Tokenizer, load_tokenizer, read_tokenizer, tokenizer_sources
from qconvert.inputs.value_head import refuse_value_head
from qconvert.models.gguf_map import GgufModel
from qconvert.outputs.gguf import longrope, lora_file, mapping, mix, pooling
from qconvert.outputs.gguf.engine_keys import ignored_window, window_warning
from qconvert.outputs.gguf.file_names import name_outputs
from qconvert.outputs.gguf.pooled_serving import for_serving, refuse_own_pooling
from qconvert.outputs.gguf.repairs import repaired
from qconvert.outputs.gguf.tokenizer_keys import gguf_metadata, gguf_name, gguf_notes
from qconvert.outputs.naming import default_output

PROJECTOR = "mmproj"  # its file's variant
_QUANTIZATION_VERSION = 2  # of ggml's block layouts
_ADAPTER_OUTTYPES = ("f32", "f16", "bf16", "q8_0")
# generation_config.json's settings, and the keys under which llama.cpp takes them as its defaults.
_SAMPLING = {"top_k": "top_k", "top_p": "top_p", "min_p": "min_p", "temperature": "temp",
             "repetition_penalty": "penalty_repeat"}  # fmt: skip


@dataclass(frozen=True)
class GgufOptions:
    """The keyword arguments that shape a GGUF, for `gguf` and `ollama` alike."""

    imatrix: Source | None  # a file from `llama-imatrix`
    tensor_type: Sequence[str] | None  # each is `PATTERN=TYPE`
    output_tensor_type: str | None
    token_embedding_type: str | None
    pure: bool  # one type for all quantized tensors
    mmproj: bool  # write the projector even if no adapter changed it
    text_only: bool  # leave it out even if one did
    pre_tokenizer: str | None  # llama.cpp's name for the tokenizer's splitting rules

    def check_config(self, config: Mapping[str, Any]) -> None:
        """Refuse a model that no family can write, before its weights are fetched."""
        mapping.check_config(config, self.text_only)


@dataclass(frozen=True)
class GgufPlan:
    files: list[WeightFile]  # of the language model, type by type
    projector: WeightFile | None
    architecture: str
    metadata: dict[str, Any]  # what all the types share
    notes: list[str]
    inputs: list[Path] = field(default_factory=list)  # read besides the checkpoint
    tokenizer_from: str | None = None
    template_from: str | None = None


@command
def gguf(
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
    outtype: str | Sequence[str] | None = None,
    split_max_size: str | int | None = None,
    adapter_only: bool = False,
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
    """Merge any adapters and write a GGUF of each `outtype` (default `q8_0`), from one read of the weights.

    `output` is a file, a folder, or a name with `{ftype}` in it. With `adapter_only`, the adapters are written
    unmerged, as a LoRA file (default `f32`) for a GGUF of their base.
    """
    arguments = locals()
    options = gather(GgufOptions, arguments)
    outtypes = _parse_outtypes(outtype) or ["f32" if adapter_only else "q8_0"]
    max_size = None if split_max_size in (None, 0, "0") else parse_size(str(split_max_size), "--split-max-size")
    if adapter_only:
        _check_adapter_options(outtypes, max_size, options)
    checkpoint = open_model(model, gather(Inputs, arguments), options.check_config)
    outputs = name_outputs(checkpoint, output, outtypes, "-lora" if adapter_only else "")
    if adapter_only:
        planned = _plan_adapter(checkpoint, outputs.names, options.text_only)
        # No weight of the base is read, so none is to be downloaded.
        own = tuple(file for file in checkpoint.files if file.path.parent in checkpoint.adapter_folders)
        checkpoint = replace(checkpoint, files=own)
    else:
        planned = plan_gguf(
            checkpoint,
            outputs.names,
            options,
            keep_update=keep_update,
            projector_name=outputs.projector,
            max_size=max_size,
        )
    if window := ignored_window(planned.metadata):
        warn(window_warning(window, f"-c {window}"))
    files = planned.files + ([planned.projector] if planned.projector else [])
    firsts = {file.variant: file.name for file in reversed(files)}  # llama.cpp finds a model's other parts itself

    def check(staging: Path) -> Iterator[Problem]:
        from qconvert.verification import check_gguf

        for name in firsts.values():
            yield from check_gguf(staging / name)

    target = outputs.folder if outputs.is_new_folder else outputs.folder / outputs.names[outtypes[0]]
    report = deliver(
        checkpoint,
        Plan(files),
        target,
        gather(RunOptions, arguments),
        is_folder=outputs.is_new_folder,
        check=check,
        keep_update=keep_update,
        other_inputs=planned.inputs,
    )
    first = outputs.folder / firsts[outtypes[0]]
    run = ["llama-cli", "-m", *(["BASE.gguf", "--lora"] if adapter_only else []), str(first)]
    if pooling.is_pooled(planned.architecture, planned.metadata):
        run = pooling.server_command(planned.architecture, planned.metadata, str(first))
    if planned.projector:
        run += ["--mmproj", str(outputs.folder / outputs.projector)]
    notes = report.notes + planned.notes
    tensors = {entry.name: entry for file in planned.files for entry in file.entries}
    if short := longrope.short_context(planned.architecture, planned.metadata, tensors):
        run += ["-c", str(short)]
        notes += _longrope_notes(short, planned.architecture)
    return replace(
        report,
        output=str(outputs.folder if len(outtypes) > 1 else first),
        notes=notes,
        tokenizer_from=planned.tokenizer_from,
        template_from=planned.template_from,
        next_steps=[] if report.dry_run else [shlex.join(run)],
    )


def _longrope_notes(short: int, architecture: str) -> list[str]:
    notes = [
        f"with a context of more than {short:,} tokens, llama.cpp and Ollama use the long-range positions even for "
        "short texts, unlike training: set `-c` or `num_ctx` higher only for longer texts"
    ]
    if longrope.loads_one_table(architecture):
        notes.append("Ollama 0.24 loads this model only from a bundle, which `qconvert ollama` makes of this file")
    return notes


def plan_gguf(
    checkpoint: Checkpoint,
    names: Mapping[str, str],
    options: GgufOptions,
    *,
    tokenizer: Tokenizer | None = None,
    chat: bool = False,
    adapt: Callable[[GgufModel], GgufModel] | None = None,
    amend: Callable[[Mapping[str, Any]], Mapping[str, Any]] | None = None,
    keep_update: bool = True,
    projector_name: str = "mmproj.gguf",
    max_size: int | None = None,
) -> GgufPlan:
    """A model for each outtype in `names`, under the file name given there.

    `adapt` may change the mapped model. `amend` gets the finished metadata and returns the keys to override.
    `chat` sets the tokenizer's flags for chats where those differ from plain text's. With `keep_update`, a folder
    from `qconvert merge` gets its update back from its side file.
    """
    refuse_value_head(checkpoint)
    overrides = mix.Overrides.parse(
        options.tensor_type or (),
        options.output_tensor_type,
        options.token_embedding_type,
        options.pure,
    )
    recalled = recall_update(checkpoint)  # which also tells whether a merged folder's towers were trained
    model = mapping.language_model(recalled if keep_update else checkpoint)
    projector, tower_notes = _plan_projector(recalled, projector_name, list(names), options)
    model, tokenizer = for_serving(checkpoint, model, tokenizer or load_tokenizer(checkpoint))
    model = adapt(model) if adapt else model
    rows = model.tensors["token_embd.weight"].rows
    notes = [
        *model.notes,
        *tower_notes,
        *gguf_notes(tokenizer, rows, chat=chat),
    ]
    shared = {
        **_general(checkpoint, model.architecture, "model"),
        "general.name": gguf_name(tokenizer, _model_name(checkpoint)),
        **_sampling(tokenizer.generation),
        **model.metadata,
        **gguf_metadata(tokenizer, rows, options.pre_tokenizer, chat=chat),
    }
    shared.update(model.metadata)  # the model's keys win over the tokenizer's: an embedding model adds an end token
    shared = repaired(shared)
    if amend:
        shared.update(amend(shared))
    imatrix = None if (path := options.imatrix) is None else read_imatrix(Path(path))
    importance = imatrix.importance(model.tensors) if imatrix else {}

    files = []
    for outtype, name in names.items():
        chosen = mix.choose_types(model.tensors, shared, outtype, overrides, imatrix is not None)
        searched = [key for key, dtype in chosen.types.items() if dtype not in mix.UNSEARCHED]
        weights = {key: importance[key] for key in searched if key in importance}
        entries = [Entry(key, model.tensors[key], dtype, 0, weights.get(key)) for key, dtype in chosen.types.items()]
        keys = shared | _file_type(outtype) | (imatrix.metadata() if imatrix and weights else {})
        files += weight_files(name, entries, keys, outtype, max_size)
        own_notes = chosen.notes() + (imatrix.notes(searched, model.tensors) if imatrix else [])
        notes += [f"{outtype}: {note}" for note in own_notes]
    if oversized := [entry.name for file in files if max_size and file.nbytes > max_size for entry in file.entries]:
        notes.append(f"a tensor is never cut, so parts exceed `--split-max-size` for {fold_names(oversized)}")
    inputs = [imatrix.path] if imatrix else []
    tokenizer_from, template_from = tokenizer_sources(checkpoint, tokenizer)
    template_from = template_from if tokenizer.chat_templates else None
    return GgufPlan(files, projector, model.architecture, shared, notes, inputs, tokenizer_from, template_from)


def _plan_projector(
    checkpoint: Checkpoint, name: str, outtypes: Sequence[str], options: GgufOptions
) -> tuple[WeightFile | None, list[str]]:
    is_asked, is_declined = options.mmproj, options.text_only
    if is_asked and is_declined:
        raise refusal("usage", "`--mmproj` writes the projector, and `--text-only` leaves it out", "give one of them")
    updated = mapping.tower_updates(checkpoint)
    if is_declined:
        return None, _left_out(updated)
    if not is_asked and not updated:
        note = "this is the language model alone; `--mmproj` also writes the projector, for images"
        if not checkpoint.adapter_labels:
            note += "; if a tower was trained, the original model's projector is no substitute"
        return None, [note] if mapping.has_projector(checkpoint.config) else []
    model = mapping.projector(checkpoint)
    outtype = next((outtype for outtype in ("f32", "bf16") if list(outtypes) == [outtype]), "f16")
    types = mix.projector_types(model, outtype)
    entries = [Entry(key, model.tensors[key], dtype) for key, dtype in types.items()]
    metadata = _general(checkpoint, model.architecture, "mmproj") | _file_type(outtype) | model.metadata
    notes = list(model.notes)
    if not is_asked:
        notes.append(f"the adapter changes {fold_names(updated, 2)}, so images need `{name}`, not the base's projector")
    return weight_file(name, entries, metadata, PROJECTOR), notes


def _plan_adapter(checkpoint: Checkpoint, names: Mapping[str, str], text_only: bool) -> GgufPlan:
    if not checkpoint.adapter_labels:
        raise refusal("usage", f"`{checkpoint.label}` is a whole model", "`--adapter-only` needs an `--adapter`")
    refuse_value_head(checkpoint)
    refuse_own_pooling(checkpoint)
    settings = [key for key in checkpoint.trained_settings if not key.endswith("_token_id")]
    if lost := settings + list(checkpoint.new_tokens):
        message = f"training also changed {fold_names(lost)}, which a llama.cpp LoRA file cannot carry"
        raise refusal("adapter-only", message, "leave out `--adapter-only` to merge it into a model")
    if (updated := mapping.tower_updates(checkpoint)) and not text_only:
        hint = "leave out `--adapter-only` to merge it into a model and a projector, or drop it with `--text-only`"
        raise refusal("adapter-only", f"a llama.cpp LoRA file cannot carry the update on {fold_names(updated)}", hint)
    model = mapping.language_model(checkpoint)
    tensors = lora_file.lora_tensors(checkpoint, lambda changed: mapping.language_model(changed).tensors, updated)
    metadata = _general(checkpoint, model.architecture, "adapter") | lora_file.METADATA
    files = []
    for outtype, name in names.items():
        wanted = mix.OUTTYPES[outtype][0]
        entries = [Entry(key, tensor, mix.fitting_type(wanted, tensor.width)) for key, tensor in tensors.items()]
        files.append(weight_file(name, entries, metadata | _file_type(outtype), outtype))
    notes = [*model.notes, *_left_out(updated)]
    for_base = shlex.join(["qconvert", "gguf", checkpoint.label, *record.simulation_flags(checkpoint.metadata)])
    notes.append(f"the file applies to a GGUF of its base, which `{for_base}` writes")
    if load_tokenizer(checkpoint).chat_template != read_tokenizer(checkpoint.folder, checkpoint.config).chat_template:
        warn("the adapter has its own chat template: give it to llama.cpp with `--chat-template-file`")
    return GgufPlan(files, None, model.architecture, metadata, notes, [file.path for file in checkpoint.files])


def _left_out(updated: list[str]) -> list[str]:
    return [f"`--text-only` left out the update on {fold_names(updated, 2)}"] if updated else []


def _parse_outtypes(given: str | Sequence[str] | None) -> list[str]:
    words = [given] if isinstance(given, str) else given or []
    return list(dict.fromkeys(mix.parse_outtype(name) for word in words for name in word.split(",")))


def _check_adapter_options(outtypes: Sequence[str], max_size: int | None, options: GgufOptions) -> None:
    flags = given_flags(replace(options, text_only=False)) + ["--split-max-size"] * (max_size is not None)
    flags += [f"--outtype {outtype}" for outtype in outtypes if outtype not in _ADAPTER_OUTTYPES]
    if flags:
        hint = f"a LoRA file is one small file in {', '.join(_ADAPTER_OUTTYPES)}; use the option for the base's GGUF"
        raise refusal("usage", f"`--adapter-only` does not go with {fold_names(flags)}", hint)


def _model_name(checkpoint: Checkpoint) -> str:
    return os.fsencode(default_output(checkpoint, "").name).decode(errors="replace")


def _general(checkpoint: Checkpoint, architecture: str, kind: str) -> dict[str, Any]:
    keys = {"general.architecture": architecture, "general.type": kind, "general.name": _model_name(checkpoint)}
    return keys | {key: text for key, text in checkpoint.metadata.items() if key == record.KEY and kind != "adapter"}


def _file_type(outtype: str) -> dict[str, int]:
    return {"general.file_type": mix.OUTTYPES[outtype][1], "general.quantization_version": _QUANTIZATION_VERSION}


def _sampling(generation: Mapping[str, Any]) -> dict[str, Any]:
    return {
        f"general.sampling.{key}": np.int32(value) if key == "top_k" else float(value)
        for setting, key in _SAMPLING.items()
        if type(value := generation.get(setting, "")) in (int, float) and abs(value) < 1 << 31
    }
