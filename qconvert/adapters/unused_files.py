"""The rule: every weight, config, tokenizer or template file beside an adapter, or in its run's folder, is used, or
is known to be harmless, or stops the run by name. `trainers/files.py` has the names; where they cannot tell, the
start of the file does.
"""

import filecmp
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress

import numpy as np

from qconvert.adapters.adapter import Adapter
from qconvert.adapters.trainers import files as known
from qconvert.adapters.working_copy import WorkingCopy
from qconvert.base.errors import Problem, Refusal, fold_names, refusal
from qconvert.base.warning import warn
from qconvert.core.tensor import Tensor
from qconvert.formats.json_file import read_json
from qconvert.inputs import value_head
from qconvert.inputs.folder import CONFIG, read_tensors
from qconvert.inputs.location import ADAPTER_CONFIG, Location, is_checkpoint
from qconvert.inputs.sentence_modules import MODULES
from qconvert.inputs.tokenizer import files
from qconvert.models.names import EMBEDDING_MODULES

_USE_WEIGHTS = (
    "if the model does not need them, move the file out of the folder; if they are tensors of the model, "
    "under its names, put them beside the adapter as `non_lora_trainables.safetensors` or `.bin`"
)

_READ_BY_NAME = {*known.CONFIG_FILES, *files.ALL_FILES}
_FIRST_BYTES = 1 << 20  # safetensors and torch both start a file with the names of its tensors
_EMPTY_BYTES = 1000  # torch saves an empty dict in 443 bytes
_SAMPLES = re.compile(rb"input_ids|logits")
_PARAMETER = re.compile(rb"(?<![\w.])[\w.]{0,200}?(?:weight(?!_decay)|bias|lora_(?:embedding_)?[ABab]\b|lora_magn)")
_MODEL_PART = re.compile(r"embed|head|proj|(?<!grad_)norm|layers\.|score|classifier|resampler|vision|lora|prompt")
_FIRST_LAYER = re.compile(r"\b(layers|layer|h|block)\.0\.")
_TOKEN_EMBEDDING = re.compile(rf"\b({'|'.join(EMBEDDING_MODULES)}|shared)\.weight")
# What PEFT, `torch.compile` and FSDP add to a parameter's name in memory.
_WRAPPERS = re.compile(r"(?<![^.])(base_model\.model|base_layer|_orig_mod|_fsdp_wrapped_module)\.")
_OF_THE_ADAPTER = re.compile(r"lora_|\.(modules_to_save|original_module|token_adapter)\.")
_CONFIG_KEYS = ("architectures", "added_tokens", "added_tokens_decoder", "tokenizer_class")
_TEMPLATE = re.compile(rb"\{%.{0,999}messages", re.DOTALL)
_CHAT_SIGN = re.compile(rb"chat_|template|add_generation_prompt|[be]os_token|<\|")  # a prompt for a judge has none


def unused_files(places: Sequence[Location], adapter: Adapter) -> Iterator[Problem]:
    """`places` are the folders that are read, with the adapter's own last."""
    own = places[-1]
    for place in places:
        for name in sorted(place.files()):
            if known.WEIGHTS.fullmatch(name):
                yield from _check_weights(place, name, own, adapter)
            else:
                yield from _check_config(place, name)
    for name in sorted(own.subfolders()):
        yield from _check_subfolder(places, name)


def refuse_trained_state(base: WorkingCopy, places: Sequence[Location], adapter: Adapter) -> None:
    """A state dict beside the adapter may hold, with the LoRA tensors, parameters that were trained in full."""
    saved = {item.name for item in adapter.edits.saved}
    for place in places:
        for name in sorted(filter(known.STATE_DICT.fullmatch, place.files())):
            parameters = _parameter_names(place, name)
            if not any("lora_" in key for key in parameters) or all(map(_OF_THE_ADAPTER.search, parameters)):
                continue
            stored, _ = read_tensors(place.fetch(name))
            state = {_WRAPPERS.sub("", key): stored[key] for key in stored if not _OF_THE_ADAPTER.search(key)}
            is_whole = _is_whole_model(parameters)
            trained = [key for key in state if key not in saved and _is_trained(base, key, state[key], is_whole)]
            if trained:
                message = f"`{name}` in `{place.label}` holds weights that the adapter and the base lack"
                raise refusal("unused-file", f"{message}: {fold_names(trained)}", _USE_WEIGHTS)


def _is_trained(base: WorkingCopy, name: str, tensor: Tensor, is_of_whole_model: bool) -> bool:
    originals = [base.tensors[key] for key in base.names.matches(name) if base.tensors[key].shape == tensor.shape]
    if not originals:
        return not is_of_whole_model  # which also has buffers, packed weights and a tied head's copy
    return not any(_has_same_values(tensor, original) for original in originals)


def _parameter_names(place: Location, name: str) -> list[str]:
    """Those that a weight file of any format mentions at its start. No pickle is loaded for this."""
    return [found.decode() for found in _PARAMETER.findall(_start(place, name))]


def _start(place: Location, name: str) -> bytes:
    return place.first_bytes(name, _FIRST_BYTES) if place.has_file(name) else b""


def _is_whole_model(parameters: Sequence[str]) -> bool:
    return any(map(_FIRST_LAYER.search, parameters)) and any(map(_TOKEN_EMBEDDING.search, parameters))


def _has_same_values(first: Tensor, second: Tensor) -> bool:
    """By the first rows, which any training changes. The tolerance allows for a copy in 16 bits."""
    rows = min(first.rows, 256)
    return first.shape == second.shape and np.allclose(first.read(0, rows), second.read(0, rows), 2**-8, 1e-7)


def _check_weights(place: Location, name: str, own: Location, adapter: Adapter) -> Iterator[Problem]:
    is_read = any(file.path == place.folder / name for file in adapter.files)
    is_of_another_step = place is not own and name in known.ADAPTER_WEIGHTS
    if is_read or is_of_another_step:
        return
    if known.TRAINED_WEIGHTS.fullmatch(name) or name in value_head.FILES:
        if name not in own.files():
            message = f"`{name}` is in `{place.label}`, and `{own.label}` was saved without that part of the model"
            hint = f"convert `{place.label}`; or, if both are of the same step, copy the file into `{own.label}`"
            yield Problem("unused-file", message, hint)
    elif name in known.PEFT_WEIGHTS and set(known.PEFT_WEIGHTS) <= own.files():
        yield from _check_other_format(own, name, adapter)
    elif original := _original_name(name):
        yield from _check_copy(place, name, original)
    elif _is_harmless(place, name) or (place is not own and _is_of_another_project(place, name)):
        return
    elif any("v_head." in parameter for parameter in _parameter_names(place, name)):
        message = f"`{name}` in `{place.label}` holds a value head, which no output has a place for"
        yield Problem("value-head", message, value_head.CRITIC_HINT)
    elif not any(_same_bytes(place, name, other) for other in place.files() & set(known.ADAPTER_WEIGHTS)):
        yield _unknown_weights(place, name)


def _is_harmless(place: Location, name: str) -> bool:
    if known.HARMLESS_WEIGHTS.fullmatch(name) or not place.has_file(name):
        return True
    parameters = _parameter_names(place, name)
    if any("v_head." in parameter for parameter in parameters):
        return False
    is_state_dict = known.STATE_DICT.fullmatch(name) is not None
    has_lora = ["lora_" in parameter for parameter in parameters]
    if is_state_dict and parameters:  # one with LoRA tensors is compared with the base, by `refuse_trained_state`
        is_export = CONFIG in place.files() and any(key.startswith("model.layers.0.") for key in parameters)
        return any(has_lora) or is_export or _is_whole_model(parameters)
    if known.SCRIPT_OUTPUT.fullmatch(name) and not _MODEL_PART.search(name.lower()):
        return all(has_lora)
    start = _start(place, name)
    is_empty = is_state_dict and len(start) < _EMPTY_BYTES
    return not parameters and (is_empty or _SAMPLES.search(start) is not None)


def _is_of_another_project(place: Location, name: str) -> bool:
    """A checkpoint may have been moved to any folder. There, only what looks like a part of the model counts."""
    is_run = place.files() & {*known.RUN_MARKERS, ADAPTER_CONFIG, files.CONFIG}
    return not is_run and not any(map(_MODEL_PART.search, [name.lower(), *_parameter_names(place, name)]))


def _check_other_format(place: Location, name: str, adapter: Adapter) -> Iterator[Problem]:
    """PEFT loads the safetensors file, though a later save may have written the other."""
    try:
        other, _ = read_tensors(place.fetch(name))
    except Refusal as refused:
        reason = refused.problems[0].message
        warn(f"`{known.PEFT_WEIGHTS[0]}` is used, as in PEFT, and may be older than the file beside it: {reason}")
        return
    has_same_keys = other.keys() == adapter.tensors.keys()
    if other and not (has_same_keys and all(_has_same_values(other[key], adapter.tensors[key]) for key in other)):
        yield _two_versions(place, known.PEFT_WEIGHTS[0], name)


def _check_subfolder(places: Sequence[Location], name: str) -> Iterator[Problem]:
    own = places[-1]
    inner = own.relative(name)
    names = inner.files()
    is_module = known.MODULE_FOLDER.fullmatch(name) and MODULES in own.files()
    if is_module or is_checkpoint(name) or ADAPTER_CONFIG in names or name in known.TOKENIZER_FOLDERS:
        return
    for file in sorted(filter(known.WEIGHTS.fullmatch, names)):
        if known.PART_FOLDER.fullmatch(name) or not _is_harmless(inner, file):
            yield _unknown_weights(own, f"{name}/{file}")
    is_tokenizer = files.CONFIG in names and CONFIG not in names and not known.BEFORE_TRAINING.fullmatch(name)
    if is_tokenizer and not any(files.CONFIG in place.files() for place in places):
        message = f"`{name}/` in `{own.label}` holds a tokenizer, where no loader looks for one"
        yield Problem("unused-file", message, f"if training used it, move its files to `{own.label}`; else move it out")


def _check_config(place: Location, name: str) -> Iterator[Problem]:
    if name in _READ_BY_NAME or known.BEFORE_TRAINING.fullmatch(name):
        return
    if original := _original_name(name):
        yield from _check_copy(place, name, original)
    elif _is_config(place, name) and not any(
        _same_bytes(place, name, other) for other in place.files() & _READ_BY_NAME
    ):
        message = f"`{name}` in `{place.label}` is a config, tokenizer or template under a name that nothing reads"
        hint = "give it its usual name, such as `config.json` or `chat_template.jinja`, or move it out of the folder"
        yield Problem("unused-file", message, hint)


def _is_config(place: Location, name: str) -> bool:
    if not known.MAYBE_CONFIG.fullmatch(name):
        return False
    start = _start(place, name)
    if _TEMPLATE.search(start) and _CHAT_SIGN.search(name.lower().encode() + start):
        return True
    if not any(f'"{key}"'.encode() in start for key in _CONFIG_KEYS):
        return False
    with suppress(Refusal):  # a script's record of its run may hold the model's config further down
        return not read_json(place.fetch(name)).keys().isdisjoint(_CONFIG_KEYS)
    return True


def _original_name(name: str) -> str | None:
    """The name that qconvert reads, of which `name` is a copy's."""
    match = known.COPY.fullmatch(name)
    original = (match["stem"] + match["suffix"]).lower() if match else ""
    is_read = original in (*_READ_BY_NAME, *known.ADAPTER_WEIGHTS, *value_head.FILES)
    return original if is_read or known.TRAINED_WEIGHTS.fullmatch(original) else None


def _check_copy(place: Location, name: str, original: str) -> Iterator[Problem]:
    if not place.has_file(original):
        message = f"`{name}` in `{place.label}` would be passed over, since loaders look for `{original}`"
        yield Problem("unused-file", message, f"rename it to `{original}`, or move it out of the folder")
    elif not _same_bytes(place, name, original):
        yield _two_versions(place, original, name)


def _same_bytes(place: Location, first: str, second: str) -> bool:
    """The starts are compared first, which spares a download."""
    if _start(place, first) != _start(place, second):
        return False
    return filecmp.cmp(place.fetch(first), place.fetch(second), shallow=False)


def _two_versions(place: Location, used: str, other: str) -> Problem:
    message = f"`{place.label}` holds both `{used}` and `{other}`, and they differ"
    return Problem("two-versions", message, "keep only the one that you mean, under its usual name")


def _unknown_weights(place: Location, name: str) -> Problem:
    message = f"`{name}` in `{place.label}` may hold trained weights, and qconvert does not know where they belong"
    return Problem("unused-file", message, _USE_WEIGHTS)
