"""`inspect`: what a model is, from its headers alone."""

import re
from dataclasses import replace

from qconvert.adapters import Adapter
from qconvert.adapters.named_base import local_bases
from qconvert.base.errors import Refusal, refusal
from qconvert.commands.arguments import command
from qconvert.core.checkpoint import Checkpoint
from qconvert.inputs.location import Source
from qconvert.verification import sizes
from qconvert.verification.chat import read_format
from qconvert.verification.reports import AdapterFacts, Inspection
from qconvert.verification.subject import Subject, open_folder, open_subject


@command
def inspect(path: Source, *, context: int = 8192) -> Inspection:
    """Describe a model folder, an adapter, a GGUF or a bundle. `context` is the tokens to estimate memory for."""
    if context < 1:
        raise refusal("bad-option", f"`--context {context}` is not a number of tokens", "give one such as 8192")
    subject = open_subject(path)
    whole = subject.require_whole()
    counts = subject.parameters()
    report = Inspection(
        path=subject.label,
        kind=subject.kind,
        description=subject.describe(),
        family=subject.family,
        parameters=counts.total(),
        parameters_by_type=dict(counts),
        bytes=sum(file.size for file in whole.files),
        notes=[problem.message for problem in subject.problems],
    )
    report = _with_chat(report, subject)
    if subject.adapter:
        report = replace(report, adapter=_adapter_facts(subject.adapter))
        if base := _local_base(subject.adapter):
            return _with_outputs(replace(report, family=str(base.config.get("model_type"))), base, context)
        return replace(report, notes=[*report.notes, "its outputs are the size of its base's: inspect that for them"])
    if subject.model:
        return _with_outputs(report, subject.model, context)
    if subject.gguf and subject.role == "model" and counts:
        embedding = subject.tensors.get("token_embd.weight")
        stored_as = next(iter(counts)).lower()
        tokens = embedding.rows if embedding else 0
        return replace(report, serving=sizes.serving(subject.gguf.metadata, tokens, stored_as, report.bytes, context))
    return report


def _with_chat(report: Inspection, subject: Subject) -> Inspection:
    try:
        chat = read_format(subject, quick=True)
    except Refusal as refused:
        return replace(report, notes=[*report.notes, refused.problems[0].message])
    stops = (chat.stops if chat else []) + subject.stop_strings
    return replace(report, chat_template=chat.template if chat else None, stop_tokens=list(dict.fromkeys(stops)))


def _local_base(adapter: Adapter) -> Checkpoint | None:
    """A base on the hub is left there: the command should not need a network."""
    folders = local_bases(adapter)
    return open_folder(folders[0]).model if len(folders) == 1 else None


def _adapter_facts(adapter: Adapter) -> AdapterFacts:
    edits = adapter.edits
    lora_config = adapter.lora_config
    ranks = {lora.factors.rank for lora in edits.loras} or ({int(lora_config.r)} if edits.parameter_loras else set())
    modules = [re.sub(r"(\.\d+)+$", "", lora.module).rpartition(".")[2] for lora in edits.loras]
    return AdapterFacts(
        base=adapter.base,
        ranks=sorted(ranks),
        alpha=lora_config.lora_alpha or None,
        targets=sorted({*modules, *lora_config.target_parameters}),
        saved_whole=[saved.name for saved in edits.saved] + [f"{tokens.module} (some rows)" for tokens in edits.tokens],
    )


def _with_outputs(report: Inspection, model: Checkpoint, context: int) -> Inspection:
    outputs = sizes.folder_sizes(model)
    try:
        metadata, tensors = sizes.as_gguf(model)
    except Refusal as refused:
        is_decoder = "CausalLM" in str(model.config.get("architectures"))
        serving = sizes.serving(sizes.plain_metadata(model), 0, "bf16", outputs["merge bf16"], context)
        notes = [*report.notes, f"no GGUF sizes: {refused.problems[0].message}"]
        return replace(report, output_bytes=outputs, serving=serving if is_decoder else None, notes=notes)
    outputs |= sizes.gguf_sizes(metadata, tensors)
    serving = sizes.serving(metadata, tensors["token_embd.weight"].rows, "q8_0", outputs["gguf q8_0"], context)
    return replace(report, output_bytes=outputs, serving=serving)
