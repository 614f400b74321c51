"""`qconvert gguf`: a model, or an adapter alone, as GGUF files for llama.cpp."""

from collections.abc import Sequence
from dataclasses import replace

from qconvert.base.errors import fold_names, refusal
from qconvert.base.reports import Conversion, Progress
from qconvert.base.units import parse_size
from qconvert.commands.arguments import command, gather, given_flags
from qconvert.commands.deliver import RunOptions, deliver
from qconvert.commands.inputs import Inputs, Source, open_model
from qconvert.core.plan import Plan
from qconvert.outputs.gguf import mix
from qconvert.outputs.gguf.file_names import name_outputs
from qconvert.outputs.gguf.planner import GgufOptions, plan_adapter, plan_model, serving_command

_ADAPTER_OUTTYPES = ("f32", "f16", "bf16", "q8_0")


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
    outputs = name_outputs(checkpoint, output, outtypes, tag="-lora" if adapter_only else "")
    if adapter_only:
        plan = plan_adapter(checkpoint, outputs, text_only)
    else:
        plan = plan_model(checkpoint, outputs, options, keep_update, max_size)

    report = deliver(
        plan.checkpoint,
        Plan(plan.files),
        outputs.folder if outputs.is_new_folder else outputs.folder / outputs.names[outtypes[0]],
        gather(RunOptions, arguments),
        is_folder=outputs.is_new_folder,
        keep_update=keep_update,
        other_inputs=plan.inputs,
    )
    return replace(
        report,
        output=str(outputs.folder if len(outtypes) > 1 else outputs.folder / plan.files[0].name),
        notes=report.notes + plan.notes,
        tokenizer_from=plan.tokenizer_from,
        template_from=plan.template_from,
        next_steps=[] if dry_run else [serving_command(plan, outputs.folder)],
    )


def _parse_outtypes(given: str | Sequence[str] | None) -> list[str]:
    words = [given] if isinstance(given, str) else given or []
    return list(dict.fromkeys(mix.parse_outtype(name) for word in words for name in word.split(",")))


def _check_adapter_options(outtypes: Sequence[str], max_size: int | None, options: GgufOptions) -> None:
    flags = given_flags(replace(options, text_only=False))
    if max_size is not None:
        flags.append("--split-max-size")
    flags += [f"--outtype {outtype}" for outtype in outtypes if outtype not in _ADAPTER_OUTTYPES]
    if flags:
        hint = f"a LoRA file is one small file in {', '.join(_ADAPTER_OUTTYPES)}; use the option for the base's GGUF"
        raise refusal("usage", f"`--adapter-only` does not go with {fold_names(flags)}", hint)
