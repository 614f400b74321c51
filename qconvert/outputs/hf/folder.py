"""The plan of a Hugging Face folder: its weights, its side files and its update file."""

from dataclasses import replace

from qconvert.adapters.update_file import plan_update_file, recall_update
from qconvert.base.warning import warn
from qconvert.core.checkpoint import Checkpoint
from qconvert.core.plan import Plan
from qconvert.inputs.tokenizer import Tokenizer, load_tokenizer
from qconvert.models.task import with_task_recorded
from qconvert.models.text_only import language_model
from qconvert.outputs.hf.side_files import side_files
from qconvert.outputs.hf.weights import default_dtype, overflows_float16, plan_weights


def plan_folder(
    checkpoint: Checkpoint, *, dtype: str | None, shard_bytes: int, text_only: bool, keep_update: bool
) -> tuple[Checkpoint, Tokenizer, Plan]:
    """The model and the tokenizer that the folder is to hold, and its files. `dtype` defaults to the base's."""
    checkpoint = with_task_recorded(checkpoint)
    if keep_update:
        checkpoint = recall_update(checkpoint)
    dtype = dtype or default_dtype(checkpoint)
    if text_only:
        checkpoint = language_model(checkpoint)
    if dtype == "F16" and overflows_float16(checkpoint):
        warn("this model overflows in float16, and vLLM refuses it; `--dtype bf16` is safe")
    tokenizer = load_tokenizer(checkpoint)
    if not tokenizer.files.keys() - {"generation_config.json"}:
        warn("the inputs have no tokenizer files, so the folder has none")
    weights = plan_weights(checkpoint, dtype, shard_bytes)
    others = side_files(checkpoint, tokenizer, dtype, with_processor=not text_only)
    update_file = plan_update_file(weights.files) if keep_update else None
    plan = Plan(weights.files, others | weights.side_files, update_file)
    return replace(checkpoint, notes=(*checkpoint.notes, *tokenizer.notes)), tokenizer, plan
