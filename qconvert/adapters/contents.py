"""What training left beside an adapter's tensors.

The rule: every weight, config, tokenizer or template file in the adapter's folder, or in the run's folder above it,
is used, or is known to be harmless, or stops the run by name. `trainers/files.py` has the names.
"""

import filecmp
import os
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from qconvert.adapters import peft
from qconvert.adapters.adapter import Adapter
from qconvert.adapters.edits import Saved
from qconvert.adapters.lora_config import LoraConfig
from qconvert.adapters.record import KEY as MERGE_RECORD
from qconvert.adapters.trainers import files as known
from qconvert.base.errors import Problem, Refusal, fold_names, refusal, refuse_errors
from qconvert.base.warning import warn
from qconvert.core.stored import Stored
from qconvert.formats.json_file import read_json
from qconvert.inputs import value_head
from qconvert.inputs.folder import read_tensors
from qconvert.inputs.location import Location, is_checkpoint, run_folder
from qconvert.inputs.tokenizer import files
from qconvert.models.names import EMBEDDING_MODULES

_TOKENIZER_FILES = (*files.VOCABULARY_FILES, *files.VOCABULARY_PARTS, *files.CONFIG_FILES, *files.TEMPLATE_FILES)
_READ_BY_NAME = {*known.SETTINGS_FILES, *_TOKENIZER_FILES}
_FIRST_BYTES = 1 << 20  # safetensors and torch both start a file with the names of its tensors
_EMPTY_BYTES = 1000  # torch saves an empty dict in 443 bytes
_SAMPLES = re.compile(rb"input_ids|logits")
_PARAMETERS = re.compile(rb"weight|bias|lora_")
_FIRST_LAYER = re.compile(rb"\b(layers|layer|h|block)\.0\.")
_TOKEN_EMBEDDING = re.compile(rf"\b({'|'.join(EMBEDDING_MODULES)}|shared)\.weight".encode())


@dataclass(frozen=True)
class Contents:
    places: tuple[Location, ...]  # the adapter's own folder is last, and wins
    trained_files: tuple[str, ...]  # in the adapter's own folder
    value_head: Path | None

    def find(self, name: str) -> Path | None:
        return files.find_latest([place.folder for place in self.places], [name]).get(name)


def survey(adapter: Adapter) -> Contents:
    """Refuses with every file that would otherwise be passed over."""
    own = adapter.place or Location(adapter.label, adapter.folder)
    places = (*_places_around(own), own)
    problems = list(_parts_in_subfolders(own))
    for place in places:
        for name in sorted(place.files()):
            if known.WEIGHTS.fullmatch(name):
                problems += _check_weights(place, name, own, adapter)
            else:
                problems += _check_settings(place, name)
    refuse_errors(problems[:12])
    names = sorted(own.files())
    head = next((own.fetch(name) for name in names if name in value_head.FILES), None)
    return Contents(places, tuple(filter(known.TRAINED_WEIGHTS.fullmatch, names)), head)


def with_trained_weights(adapter: Adapter, contents: Contents) -> Adapter:
    """The adapter, holding also the tensors that were trained in full and saved beside it."""
    for name in contents.trained_files:
        path = contents.places[-1].fetch(name)
        stored, _ = read_tensors(path)
        edits = replace(adapter.edits, saved=[*adapter.edits.saved, *_saved_tensors(path, stored, adapter)])
        opened = {tensor.file for tensor in stored.values()}
        adapter = replace(adapter, edits=edits, files=(*adapter.files, *opened))
    return adapter


def adapters_within(place: Location, metadata: Mapping[str, str]) -> Iterator[Problem]:
    """A whole model may be the untouched base of an adapter in its subfolder. verl's model merger writes one so."""
    if MERGE_RECORD in metadata:
        return
    for name in sorted(place.subfolders()):
        inner = place.relative(name)
        if name in known.RELEASED_ADAPTERS or "adapter_config.json" not in inner.files():
            continue
        # A model above checkpoints is their merge, unless training saved into the base's own folder.
        if not is_checkpoint(name) or _names_as_base(inner, place):
            message = f"`{place.label}` has an adapter in `{name}/`, which its weights may not include"
            hint = (
                f"merge it with `--base {place.label} --adapter {inner.label}`; "
                f"if the weights do include it, give only `--base {place.label}`"
            )
            yield Problem("adapter-in-subfolder", message, hint, "error" if name == known.VERL_ADAPTER else "warning")


def refuse_adapters_within(place: Location, metadata: Mapping[str, str]) -> None:
    if problems := [replace(problem, severity="error") for problem in adapters_within(place, metadata)]:
        raise Refusal(*problems[:12])


def _names_as_base(adapter: Location, model: Location) -> bool:
    named = read_json(adapter.fetch("adapter_config.json")).get("base_model_name_or_path")
    return isinstance(named, str) and os.path.isdir(named) and model.folder.samefile(named)


def _places_around(own: Location) -> list[Location]:
    """The other folders of the same run, the least specific first."""
    parent = own.relative("..")
    above = []
    if run := run_folder(own.folder):
        above.append(own.at(run))
    if own.is_within or is_checkpoint(parent.folder.name) or parent.files() & set(known.RUN_MARKERS):
        above.append(parent)
    if own.folder.name == known.VERL_ADAPTER:
        above += [parent, parent.relative(known.VERL_SETTINGS)]
    places = [inner for place in (*above, own) for inner in (*map(place.relative, known.TOKENIZER_FOLDERS), place)]
    distinct = {place.folder.resolve(): place for place in places[:-1] if place.files()}
    for place in distinct.values():
        if place.repo:
            place.repo.fetch_side_files(place.folder, of_training=True)
    return list(distinct.values())


def _check_weights(place: Location, name: str, own: Location, adapter: Adapter) -> Iterator[Problem]:
    is_read = any(file.path == place.folder / name for file in adapter.files)
    if is_read or known.HARMLESS_WEIGHTS.fullmatch(name) or known.MODEL_SHARD.fullmatch(name):
        return
    if place is not own and name in known.ADAPTER_WEIGHTS:  # of another step
        return
    if known.TRAINED_WEIGHTS.fullmatch(name) or name in value_head.FILES:
        if name not in own.files():
            message = f"`{name}` is in `{place.label}`, and `{own.label}` was saved without that part of the model"
            hint = f"convert `{place.label}`; or, if both are of the same step, copy the file into `{own.label}`"
            yield Problem("unused-file", message, hint)
    elif known.MODEL_WEIGHTS.fullmatch(name):
        yield from _check_model_weights(place, name)
    elif name in known.PEFT_WEIGHTS and set(known.PEFT_WEIGHTS) <= own.files():
        yield from _check_other_format(own, name, adapter)
    elif original := _original_name(name):
        yield from _check_copy(place, name, original)
    elif not _holds_samples(place.first_bytes(name, _FIRST_BYTES)):
        yield _unknown_weights(place, name)


def _holds_samples(start: bytes) -> bool:
    """A model's inputs or outputs, and none of its parameters."""
    return _SAMPLES.search(start) is not None and _PARAMETERS.search(start) is None


def _check_model_weights(place: Location, name: str) -> Iterator[Problem]:
    start = place.first_bytes(name, _FIRST_BYTES)
    has_config = "config.json" in place.files() and b"model.layers.0." in start
    is_whole = has_config or (_FIRST_LAYER.search(start) and _TOKEN_EMBEDDING.search(start))
    if b"v_head." in start:
        message = f"`{name}` in `{place.label}` holds a value head, which no output has a place for"
        yield Problem("value-head", message, value_head.CRITIC_HINT)
    elif not (is_whole or b".lora_A." in start or (len(start) < _EMPTY_BYTES and b"weight" not in start)):
        yield _unknown_weights(place, name)


def _check_other_format(place: Location, name: str, adapter: Adapter) -> Iterator[Problem]:
    """PEFT loads the safetensors file, though a later save may have written the other."""
    try:
        other, _ = read_tensors(place.fetch(name))
    except Refusal as refused:
        reason = refused.problems[0].message
        warn(f"`{known.PEFT_WEIGHTS[0]}` is used, as in PEFT, and may be older than the file beside it: {reason}")
        return
    is_same = other.keys() == adapter.tensors.keys() and all(
        # Each training step changes the last row. The tolerance allows for a copy in 16 bits.
        tensor.shape == adapter.tensors[key].shape
        and np.allclose(tensor.read(tensor.rows - 1), adapter.tensors[key].read(tensor.rows - 1), 2**-8, 1e-7)
        for key, tensor in other.items()
    )
    if other and not is_same:
        yield _two_versions(place, known.PEFT_WEIGHTS[0], name)


def _check_settings(place: Location, name: str) -> Iterator[Problem]:
    if name in _READ_BY_NAME or known.BACKUP.fullmatch(name):
        return
    if original := _original_name(name):
        yield from _check_copy(place, name, original)
    elif _holds_other_settings(place, name):
        message = f"`{name}` in `{place.label}` is a config, tokenizer or template under a name that nothing reads"
        hint = "give it its usual name, such as `config.json` or `chat_template.jinja`, or move it out of the folder"
        yield Problem("unused-file", message, hint)


def _holds_other_settings(place: Location, name: str) -> bool:
    if not known.MAYBE_SETTINGS.fullmatch(name):
        return False
    if not known.SETTINGS_CONTENT.search(place.first_bytes(name, _FIRST_BYTES)):
        return False
    return not any(_same_bytes(place, name, other) for other in place.files() & _READ_BY_NAME)


def _original_name(name: str) -> str | None:
    """The name that qconvert reads, of which `name` is a copy's."""
    match = known.COPY.fullmatch(name)
    original = (match["stem"] + match["suffix"]).lower() if match else ""
    is_read = original in (*_READ_BY_NAME, *known.ADAPTER_WEIGHTS, *value_head.FILES)
    return original if is_read or known.TRAINED_WEIGHTS.fullmatch(original) else None


def _check_copy(place: Location, name: str, original: str) -> Iterator[Problem]:
    if original not in place.files() and not (place.folder / original).exists():
        message = f"`{name}` in `{place.label}` would be passed over, since loaders look for `{original}`"
        yield Problem("unused-file", message, f"rename it to `{original}`, or move it out of the folder")
    elif not _same_bytes(place, name, original):
        yield _two_versions(place, original, name)


def _same_bytes(place: Location, first: str, second: str) -> bool:
    return filecmp.cmp(place.fetch(first), place.fetch(second), shallow=False)


def _parts_in_subfolders(own: Location) -> Iterator[Problem]:
    for folder in sorted(filter(known.PART_FOLDER.fullmatch, own.subfolders())):
        names = own.relative(folder).files()
        is_listed = folder[0].isdigit() and "modules.json" in own.files()
        if not is_listed and "adapter_config.json" not in names:
            yield from (_unknown_weights(own, f"{folder}/{name}") for name in filter(known.WEIGHTS.fullmatch, names))


def _two_versions(place: Location, used: str, other: str) -> Problem:
    message = f"`{place.label}` holds both `{used}` and `{other}`, and they differ"
    return Problem("two-versions", message, "keep only the one that you mean, under its usual name")


def _unknown_weights(place: Location, name: str) -> Problem:
    message = f"`{name}` in `{place.label}` may hold trained weights, and qconvert does not know where they belong"
    hint = (
        "if the model does not need them, move the file out of the folder; if they are tensors of the model, "
        "under its names, put them beside the adapter as `non_lora_trainables.safetensors` or `.bin`"
    )
    return Problem("unused-file", message, hint)


def _saved_tensors(path: Path, stored: Mapping[str, Stored], adapter: Adapter) -> list[Saved]:
    """These files are filtered from a state dict by name, so they may repeat the adapter's own tensors."""
    tensors = {
        key: tensor
        for key, tensor in stored.items()
        if ".original_module." not in key and not (".lora_" in key and key.replace(".default", "") in adapter.tensors)
    }
    if factors := [key for key in tensors if ".lora_" in key]:
        message = f"`{path}` holds LoRA tensors that the adapter lacks: {fold_names(factors)}"
        raise refusal("adapter-unused", message, "use the adapter that was saved with that file")
    # A tied embedding was trained in place, as one tensor with the head. A frozen copy keeps the tie in the same way.
    shared = tuple(f"{module}.weight" for module in (*EMBEDDING_MODULES, "lm_head"))
    saved = peft.read_edits(tensors, LoraConfig({})).saved
    return [replace(item, trained=item.trained or not item.name.endswith(shared)) for item in saved]
