"""`verify --run`: a folder's logits in transformers, beside those of bitsandbytes and PEFT on the unmerged model."""

import logging
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from importlib.util import find_spec
from typing import Any

import numpy as np

from qconvert.adapters.load_in_4bit import FourBit
from qconvert.adapters.trainers.files import TRAINED_WEIGHTS
from qconvert.base.dtypes import Floats
from qconvert.base.errors import fold_names, refusal
from qconvert.core.checkpoint import Checkpoint
from qconvert.models.task import read_task
from qconvert.verification.subject import Subject

_PROMPTS = (
    "The lighthouse keeper climbed the stairs at dusk, and wrote down the weather.",
    "What is the capital of Portugal, and how many people live there?",
    "def mean(values):\n    return sum(values) / len(values)",
)
_AGAIN = "merge again with `qconvert merge`"
_FLOAT32_WEIGHTS = 1 << 30  # larger models run in their own type, to fit in memory
# The limit is half the adapter's effect, within these bounds. bf16 arithmetic alone gives 0.01 to 0.03.
_LEAST_LIMIT, _MOST_LIMIT = 0.06, 0.12
# What transformers, PEFT and torch raise for a model that they cannot load or run.
_FAILURES = (OSError, ValueError, RuntimeError, LookupError, TypeError, AttributeError, AssertionError, ImportError)


def require_runnable(subject: Subject) -> None:
    if subject.kind != "model" and not subject.model:
        message = f"`--run` loads a model folder in transformers, and `{subject.label}` is {subject.describe()}"
        raise refusal("usage", message, "leave out `--run`: `--base` and `--adapter` prove a merge in any format")
    if absent := [name for name in ("torch", "transformers", "peft", "bitsandbytes") if not find_spec(name)]:
        message = f"`--run` needs {fold_names(absent)}"
        raise refusal("needs-torch", message, "install the extra: `pip install 'qconvert[torch]'`")


class _Skipped(Exception):
    """Why the logits cannot be compared."""


def compare_logits(
    subject: Subject, expected: Checkpoint | None, weights: Sequence[float], load_in_4bit: FourBit | None
) -> float | None:
    """The median over positions of the logits' relative RMS difference: one flipped expert does not move it."""
    try:
        with _quiet(), subject.catching():
            return _compare(subject, expected, weights, load_in_4bit)
    except _Skipped as reason:
        subject.skipped.append(str(reason))
    return None


def _compare(
    subject: Subject, expected: Checkpoint | None, weights: Sequence[float], four_bit: FourBit | None
) -> float:
    try:
        prompts, logits = _run_folder(subject)
    except _FAILURES as error:
        message = f"transformers cannot load and run it: {_first_line(error)}"
        raise refusal("load-failed", message, "fix any other faults, or upgrade transformers") from error
    if not np.isfinite(logits).all():
        raise refusal("logits-not-finite", "its logits hold NaN or infinity", "merge it as bf16")
    if expected is None:
        raise _Skipped("its logits against the trained model's: give `--adapter` or `--base`")
    if expected.trained_keys or any(TRAINED_WEIGHTS.fullmatch(file.path.name) for file in expected.files):
        raise _Skipped("its logits: PEFT does not load the config or weights saved beside the adapter")
    try:
        trained, untrained = _run_reference(expected, weights, four_bit, prompts)
    except _FAILURES as error:
        raise _Skipped(f"its logits: the base and adapter do not run in PEFT: {_first_line(error)}") from error
    distance = _distance(logits, trained)
    effect = _distance(untrained, trained)
    if not np.isfinite(distance) or (expected.adapter_folders and effect == 0):
        raise _Skipped("its logits: PEFT does not apply this adapter to this base, or gives NaN")
    limit = min(max(effect / 2, _LEAST_LIMIT), _MOST_LIMIT)
    if distance > limit:
        found = f"{distance:.3f}" + (f", and the adapter's whole effect is {effect:.3f}" if effect else "")
        message = "its logits are not those of the trained model"
        subject.fail("logits-differ", message, _AGAIN, expected=f"under {limit:.3f}", found=found)
    return distance


def _run_folder(subject: Subject) -> tuple[list[list[int]], Floats]:
    import transformers

    if subject.model is None:
        raise _Skipped("its logits: the faults above come first")
    model, report = _load(subject.model)
    missing = sorted(report["missing_keys"])
    if missing == ["lm_head.weight"] and read_task(subject.model):
        raise _Skipped("its logits: an embedding model has no head")
    if missing:
        message = f"transformers finds no weights for {fold_names(missing)}, and fills them at random"
        subject.fail("load-incomplete", message, _AGAIN)
    if model.main_input_name != "input_ids":
        raise _Skipped("its logits: the model does not take text")
    tokenizer = transformers.AutoTokenizer.from_pretrained(subject.model.folder, trust_remote_code=False)
    prompts = [tokenizer(text)["input_ids"] for text in _PROMPTS]
    return prompts, _logits(model, prompts)


def _run_reference(
    expected: Checkpoint, weights: Sequence[float], load_in_4bit: FourBit | None, prompts: list[list[int]]
) -> tuple[Floats, Floats]:
    """With the adapters, and without."""
    import peft
    import transformers
    from peft.tuners.lora import LoraLayer

    options = {}
    if load_in_4bit:
        options["quantization_config"] = transformers.BitsAndBytesConfig(  # type: ignore[no-untyped-call]
            load_in_4bit=True,
            bnb_4bit_quant_type=load_in_4bit.quant_type,
            bnb_4bit_use_double_quant=load_in_4bit.double_quant,
            llm_int8_skip_modules=None if load_in_4bit.skip_modules is None else list(load_in_4bit.skip_modules),
        )
    model, _ = _load(expected, **options)
    if not expected.adapter_folders:
        logits = _logits(model, prompts)
        return logits, logits
    rows = expected.text_config.get("vocab_size")
    if rows and rows != model.get_input_embeddings().num_embeddings:
        model.resize_token_embeddings(rows, mean_resizing=False)
    names = [f"adapter{number}" for number in range(len(expected.adapter_folders))]
    adapted: Any = peft.PeftModel.from_pretrained(model, expected.adapter_folders[0], names[0])
    for name, folder in zip(names[1:], expected.adapter_folders[1:], strict=True):
        adapted.load_adapter(folder, name)
    adapted.base_model.set_adapter(names)
    for layer in adapted.modules():
        if isinstance(layer, LoraLayer):
            for name, weight in zip(names, weights, strict=False):
                layer.set_scale(name, weight)
    trained = _logits(adapted, prompts)
    with adapted.disable_adapter():
        return trained, _logits(adapted, prompts)


def _load(checkpoint: Checkpoint, **options: Any) -> tuple[Any, dict[str, Any]]:
    import torch
    import transformers

    classes = checkpoint.config.get("architectures")
    loader: Any = getattr(transformers, classes[0]) if classes else transformers.AutoModelForCausalLM
    if classes and transformers.PreTrainedModel not in loader.__mro__:
        raise TypeError(f"`{classes[0]}` is not a model class")
    is_small = sum(tensor.size for tensor in checkpoint.tensors.values()) <= _FLOAT32_WEIGHTS
    dtype_keyword = "dtype" if int(transformers.__version__[0]) > 4 else "torch_dtype"
    options[dtype_keyword] = torch.float32 if is_small else "auto"
    device = "auto" if torch.cuda.is_available() else "cpu"
    model, report = loader.from_pretrained(
        checkpoint.folder, device_map=device, trust_remote_code=False, output_loading_info=True, **options
    )
    return model, report


def _logits(model: Any, prompts: list[list[int]]) -> Floats:
    """[positions, vocabulary], or the last hidden states of a model with no head."""
    import torch

    rows = []
    with torch.no_grad():
        for prompt in prompts:
            ids = torch.tensor([prompt], device=model.device)
            inputs = {"decoder_input_ids": ids} if model.config.is_encoder_decoder else {}
            values = model.eval()(input_ids=ids, **inputs)[0]
            rows.append(values.reshape(-1, values.shape[-1]).float().cpu().numpy())
    return np.concatenate(rows)


def _distance(logits: Floats, reference: Floats) -> float:
    width = min(logits.shape[1], reference.shape[1])  # either may have a padded vocabulary
    difference = logits[:, :width] - reference[:, :width]
    return float(np.median(np.linalg.norm(difference, axis=1) / np.linalg.norm(reference[:, :width], axis=1)))


def _first_line(error: Exception) -> str:
    return f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0][:300]}"


@contextmanager
def _quiet() -> Iterator[None]:
    """These libraries print as they load, and what matters of it is in the findings."""
    from transformers.utils import logging as their_logging

    bars: Any = their_logging
    had_bars = bars.is_progress_bar_enabled()
    disabled = logging.root.manager.disable
    bars.disable_progress_bar()
    logging.disable(logging.ERROR)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield
    finally:
        logging.disable(disabled)
        if had_bars:
            bars.enable_progress_bar()
