"""From a checkpoint to GGUF files, in three steps: `map_model`, `add_tokenizer`, `add_files`."""

import os
import shlex
from collections.abc import Mapping, MutableMapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
from gguf.constants import GGML_QUANT_VERSION, GGUFType, Keys

from qconvert.adapters import record
from qconvert.adapters.update_file import recall_update
from qconvert.base.dtypes import Floats
from qconvert.base.errors import fold_names, refusal
from qconvert.base.storage_types import OUTTYPES
from qconvert.base.warning import warn
from qconvert.core.checkpoint import Checkpoint
from qconvert.core.plan import Entry, WeightFile
from qconvert.core.tensor import Tensor
from qconvert.formats.gguf_writer import weight_file, weight_files
from qconvert.formats.imatrix import read_imatrix
from qconvert.inputs.location import Source
from qconvert.inputs.tokenizer import Tokenizer, load_tokenizer, read_tokenizer, tokenizer_sources
from qconvert.inputs.value_head import refuse_value_head
from qconvert.models.family import Quirk
from qconvert.models.gguf_map import GgufModel
from qconvert.outputs.gguf import lora_file, mapping, mix, pooled_serving, positions
from qconvert.outputs.gguf.file_names import Outputs
from qconvert.outputs.gguf.keys import ARCHITECTURE, has_quirk, is_pooled
from qconvert.outputs.gguf.repairs import apply_repairs, usual_repairs
from qconvert.outputs.gguf.tokenizer_keys import gguf_metadata, gguf_name, gguf_notes
from qconvert.outputs.naming import default_output

# The names in generation_config.json, and the keys under which llama.cpp takes their values as its defaults.
SAMPLING_KEYS = {
    "top_k": Keys.General.SAMPLING_TOP_K,
    "top_p": Keys.General.SAMPLING_TOP_P,
    "min_p": Keys.General.SAMPLING_MIN_P,
    "temperature": Keys.General.SAMPLING_TEMP,
    "repetition_penalty": Keys.General.SAMPLING_PENALTY_REPEAT,
}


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


@dataclass
class GgufPlan:
    checkpoint: Checkpoint
    metadata: MutableMapping[str, Any]  # of the language model: what all its types share
    tensors: dict[str, Tensor]
    notes: list[str] = field(default_factory=list)
    files: list[WeightFile] = field(default_factory=list)  # the language model type by type, then any projector
    inputs: list[Path] = field(default_factory=list)  # read besides the checkpoint
    tokenizer_from: str | None = None
    template_from: str | None = None


def plan_model(
    checkpoint: Checkpoint, outputs: Outputs, options: GgufOptions, keep_update: bool, max_size: int | None
) -> GgufPlan:
    """A model for llama.cpp in each outtype."""
    plan = map_model(checkpoint, outputs, options, keep_update)
    add_tokenizer(plan, load_tokenizer(checkpoint), options, chat=False)
    apply_repairs(plan.metadata, usual_repairs())
    add_files(plan, outputs, options, max_size)
    if fault := pooled_serving.ollama_fault(plan.metadata):
        warn(f"serve this file with llama-server: {fault}")
    positions.warn_of_ignored_window(plan.metadata, option="-c ")
    if short := positions.short_context(plan.metadata, plan.tensors):
        plan.notes.append(
            f"with a context of more than {short:,} tokens, llama.cpp and Ollama use the long-range positions even for "
            "short texts, unlike training: set `-c` or `num_ctx` higher only for longer texts"
        )
        if has_quirk(plan.metadata, Quirk.OLLAMA_LOADS_ONE_ROPE_TABLE):
            plan.notes.append("Ollama 0.24 loads this model only from a bundle: give this file to `qconvert ollama`")
    return plan


def map_model(checkpoint: Checkpoint, outputs: Outputs, options: GgufOptions, keep_update: bool) -> GgufPlan:
    """With `keep_update`, a folder from `qconvert merge` gets its update back from its update file."""
    refuse_value_head(checkpoint)
    recalled = recall_update(checkpoint)  # which also tells whether a merged folder's towers were trained
    model = mapping.language_model(recalled if keep_update else checkpoint)
    metadata = _general(checkpoint, model, GGUFType.MODEL) | model.metadata
    plan = GgufPlan(checkpoint, metadata, model.tensors, list(model.notes))
    _add_projector(plan, recalled, outputs, options)
    return plan


def add_tokenizer(plan: GgufPlan, tokenizer: Tokenizer, options: GgufOptions, *, chat: bool) -> None:
    """`chat` sets the tokenizer's flags for chats, where those differ from plain text's."""
    framing = pooled_serving.framing_keys(plan.checkpoint, plan.metadata, tokenizer)
    if framing:
        tokenizer = replace(tokenizer, chat_templates={}, add_eos=False, generation={})
    rows = plan.tensors["token_embd.weight"].rows
    plan.notes += gguf_notes(tokenizer, rows, chat=chat)
    plan.metadata[Keys.General.NAME] = gguf_name(tokenizer, plan.metadata[Keys.General.NAME])
    for name, key in SAMPLING_KEYS.items():
        value = tokenizer.generation.get(name, "")
        if type(value) in (int, float) and abs(value) < 1 << 31:
            plan.metadata[key] = np.int32(value) if name == "top_k" else float(value)
    plan.metadata.update(gguf_metadata(tokenizer, rows, options.pre_tokenizer, chat=chat) | framing)
    plan.tokenizer_from, template_from = tokenizer_sources(plan.checkpoint, tokenizer)
    plan.template_from = template_from if tokenizer.chat_templates else None


def add_files(plan: GgufPlan, outputs: Outputs, options: GgufOptions, max_size: int | None = None) -> None:
    overrides = mix.Overrides.parse(
        options.tensor_type or (), options.output_tensor_type, options.token_embedding_type, options.pure
    )
    imatrix = None if options.imatrix is None else read_imatrix(Path(options.imatrix))
    importance = imatrix.importance(plan.tensors) if imatrix else {}
    files = []
    for outtype, name in outputs.names.items():
        chosen = mix.choose_types(plan.tensors, plan.metadata, outtype, overrides, imatrix is not None)
        searched = [key for key, dtype in chosen.types.items() if dtype not in mix.UNSEARCHED]
        weights = {key: importance[key] for key in searched if key in importance}
        entries = _entries(plan.tensors, chosen.types, weights)
        metadata = dict(plan.metadata) | _file_type(outtype) | (imatrix.metadata() if imatrix and weights else {})
        files += weight_files(name, entries, metadata, outtype, max_size)
        notes = chosen.notes() + (imatrix.notes(searched, plan.tensors) if imatrix else [])
        plan.notes += [f"{outtype}: {note}" for note in notes]
    if oversized := [entry.name for file in files if max_size and file.nbytes > max_size for entry in file.entries]:
        plan.notes.append(f"a tensor is never cut, so parts exceed `--split-max-size` for {fold_names(oversized)}")
    plan.files = files + plan.files
    plan.inputs += [imatrix.path] if imatrix else []


def _add_projector(plan: GgufPlan, checkpoint: Checkpoint, outputs: Outputs, options: GgufOptions) -> None:
    if options.mmproj and options.text_only:
        raise refusal("usage", "`--mmproj` writes the projector, and `--text-only` leaves it out", "give one of them")
    updated = mapping.tower_updates(checkpoint)
    if options.text_only:
        plan.notes += _left_out(updated)
    elif options.mmproj or updated:
        model = mapping.projector(checkpoint)
        outtypes = list(outputs.names)
        outtype = outtypes[0] if outtypes in (["f32"], ["bf16"]) else "f16"
        entries = _entries(model.tensors, mix.projector_types(model, outtype), importance={})
        metadata = _general(checkpoint, model, GGUFType.MMPROJ) | _file_type(outtype) | model.metadata
        plan.files.append(weight_file(outputs.projector, entries, metadata, variant=GGUFType.MMPROJ))
        plan.notes += model.notes
        if not options.mmproj:
            changed = fold_names(updated, 2)
            plan.notes.append(
                f"the adapter changes {changed}, so images need `{outputs.projector}`, not the base's projector"
            )
    elif mapping.has_projector(checkpoint.config):
        note = "this is the language model alone; `--mmproj` also writes the projector, for images"
        if not checkpoint.adapter_labels:
            note += "; if a tower was trained, the original model's projector is no substitute"
        plan.notes.append(note)


def plan_adapter(checkpoint: Checkpoint, outputs: Outputs, text_only: bool) -> GgufPlan:
    """The adapters unmerged, as a LoRA file in each outtype."""
    if not checkpoint.adapter_labels:
        raise refusal("usage", f"`{checkpoint.label}` is a whole model", "`--adapter-only` needs an `--adapter`")
    refuse_value_head(checkpoint)
    pooled_serving.refuse_own_pooling(checkpoint)
    trained = [key for key in checkpoint.trained_keys if not key.endswith("_token_id")]
    if lost := trained + list(checkpoint.new_tokens):
        message = f"training also changed {fold_names(lost)}, which a llama.cpp LoRA file cannot carry"
        raise refusal("adapter-only", message, "leave out `--adapter-only` to merge it into a model")
    updated = mapping.tower_updates(checkpoint)
    if updated and not text_only:
        hint = "leave out `--adapter-only` to merge it into a model and a projector, or drop it with `--text-only`"
        raise refusal("adapter-only", f"a llama.cpp LoRA file cannot carry the update on {fold_names(updated)}", hint)
    model = mapping.language_model(checkpoint)
    tensors = lora_file.lora_tensors(checkpoint, lambda changed: mapping.language_model(changed).tensors, updated)
    metadata = _general(checkpoint, model, GGUFType.ADAPTER) | lora_file.METADATA
    # No weight of the base is read, so none is to be downloaded.
    own_files = tuple(file for file in checkpoint.files if file.path.parent in checkpoint.adapter_folders)
    plan = GgufPlan(replace(checkpoint, files=own_files), metadata, tensors, model.notes + _left_out(updated))
    plan.inputs = [file.path for file in checkpoint.files]
    for outtype, name in outputs.names.items():
        wanted = OUTTYPES[outtype][0]
        entries = [Entry(key, tensor, mix.fitting_type(wanted, tensor.width)) for key, tensor in tensors.items()]
        plan.files.append(weight_file(name, entries, metadata | _file_type(outtype), outtype))
    for_base = shlex.join(["qconvert", "gguf", checkpoint.label, *record.simulation_flags(checkpoint.metadata)])
    plan.notes.append(f"the file applies to a GGUF of its base, which `{for_base}` writes")
    if load_tokenizer(checkpoint).chat_template != read_tokenizer(checkpoint.folder, checkpoint.config).chat_template:
        warn("the adapter has its own chat template: give it to llama.cpp with `--chat-template-file`")
    return plan


def serving_command(plan: GgufPlan, folder: Path) -> str:
    """Runs the first model in `folder`. llama.cpp finds its other parts itself."""
    path = str(folder / plan.files[0].name)
    command = ["llama-cli", "-m", path]
    if plan.metadata.get(Keys.General.TYPE) == GGUFType.ADAPTER:
        command = ["llama-cli", "-m", "BASE.gguf", "--lora", path]
    elif is_pooled(plan.metadata):
        mode = "--reranking" if pooled_serving.is_reranker(plan.metadata) else "--embeddings"
        command = ["llama-server", "-m", path, mode]
    if plan.files[-1].variant == GGUFType.MMPROJ:
        command += ["--mmproj", str(folder / plan.files[-1].name)]
    if short := positions.short_context(plan.metadata, plan.tensors):
        command += ["-c", str(short)]
    return shlex.join(command)


def _entries(tensors: Mapping[str, Tensor], types: Mapping[str, str], importance: Mapping[str, Floats]) -> list[Entry]:
    return [Entry(name, tensors[name], dtype, importance=importance.get(name)) for name, dtype in types.items()]


def _left_out(updated: list[str]) -> list[str]:
    return [f"`--text-only` left out the update on {fold_names(updated, 2)}"] if updated else []


def _general(checkpoint: Checkpoint, model: GgufModel, kind: str) -> dict[str, Any]:
    name = os.fsencode(default_output(checkpoint, "").name).decode(errors="replace")
    keys = {ARCHITECTURE: model.architecture, Keys.General.TYPE: kind, Keys.General.NAME: name}
    if record.KEY in checkpoint.metadata and kind != GGUFType.ADAPTER:
        keys[record.KEY] = checkpoint.metadata[record.KEY]
    return keys


def _file_type(outtype: str) -> dict[str, int]:
    return {Keys.General.FILE_TYPE: OUTTYPES[outtype][1], Keys.General.QUANTIZATION_VERSION: GGML_QUANT_VERSION}
