"""What training left beside an adapter's tensors, and in the other folders of its run."""

import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path

from qconvert.adapters import peft
from qconvert.adapters.adapter import Adapter
from qconvert.adapters.edits import Saved
from qconvert.adapters.lora_config import LoraConfig
from qconvert.adapters.record import KEY as MERGE_RECORD
from qconvert.adapters.trainers import files as known
from qconvert.adapters.trainers.records import Recipe, recipes_in
from qconvert.adapters.unused_files import unused_files
from qconvert.base.errors import Problem, fold_names, refusal, refuse_errors
from qconvert.core.stored import Stored
from qconvert.formats.json_file import read_json
from qconvert.inputs import value_head
from qconvert.inputs.folder import CONFIG, is_model, read_tensors
from qconvert.inputs.location import ADAPTER_CONFIG, Location, is_checkpoint, run_folder
from qconvert.inputs.tokenizer import files
from qconvert.models.names import EMBEDDING_MODULES

_MOST_PROBLEMS = 12


@dataclass(frozen=True)
class Contents:
    places: tuple[Location, ...]  # the adapter's own folder is last, and wins
    recipes: list[Recipe]  # of the nearest folder that has any
    trained_files: tuple[str, ...]  # in the adapter's own folder
    value_head: Path | None

    @property
    def new_tokens(self) -> tuple[str, ...]:
        return tuple(text for recipe in self.recipes for text in recipe.new_tokens)

    def find(self, name: str) -> Path | None:
        return files.find_latest([place.folder for place in self.places], [name]).get(name)


def survey(adapter: Adapter) -> Contents:
    """Refuses with every file that would otherwise be passed over."""
    own = adapter.place or Location(adapter.label, adapter.folder)
    places = (*_places_around(own), own)
    refuse_errors(list(unused_files(places, adapter))[:_MOST_PROBLEMS])
    recipes = next(filter(None, (recipes_in(place.folder, adapter) for place in reversed(places))), [])
    names = sorted(own.files())
    head = next((own.fetch(name) for name in names if name in value_head.FILES), None)
    if recipes and all(recipe.is_ppo for recipe in recipes):
        head = None  # LLaMA-Factory saves PPO's critic as it does a reward model's head, but the result is a chat model
    trained_files = tuple(filter(known.TRAINED_WEIGHTS.fullmatch, names))
    contents = Contents(places, recipes, trained_files, head)
    _require_template(contents)
    return contents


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
        if name in known.RELEASED_ADAPTERS or ADAPTER_CONFIG not in inner.files():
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
    problems = [replace(problem, severity="error") for problem in adapters_within(place, metadata)]
    refuse_errors(problems[:_MOST_PROBLEMS])


def _require_template(contents: Contents) -> None:
    """Axolotl saves the template that its recipe names with the tokenizer. Without those files, the base's is wrong."""
    for recipe in contents.recipes:
        if recipe.chat_template and not any(map(contents.find, (files.CONFIG, *files.TEMPLATE_FILES))):
            message = f"`{recipe.path}` trains with the chat template `{recipe.chat_template}`, and no file holds it"
            hint = f"copy the run's tokenizer beside the adapter, or save the template there as `{files.TEMPLATE}`"
            raise refusal("tokenizer-missing", message, hint)


def _names_as_base(adapter: Location, model: Location) -> bool:
    named = read_json(adapter.fetch(ADAPTER_CONFIG)).get("base_model_name_or_path")
    return isinstance(named, str) and os.path.isdir(named) and model.folder.samefile(named)


def _places_around(own: Location) -> list[Location]:
    """The other folders of the same run, the least specific first."""
    parent = own.relative("..")
    above = []
    if run := run_folder(own.folder):
        if known.CHECKPOINTS_FOLDER.fullmatch(run.name):
            above.append(own.at(run.parent))
        above.append(own.at(run))
    if _is_of_same_run(parent, own):
        above.append(parent)
    if own.folder.name == known.VERL_ADAPTER:
        above += [parent, parent.relative(known.VERL_CONFIGS)]
    places: list[Location] = []
    for place in above:
        places += [*map(place.relative, known.TOKENIZER_FOLDERS), place]
    places += map(own.relative, known.TOKENIZER_FOLDERS)
    distinct = {place.folder.resolve(): place for place in places if place.files()}
    for place in distinct.values():
        if place.repo:
            place.repo.fetch_small_files(place.folder, of_training=True)
    return list(distinct.values())


def _is_of_same_run(parent: Location, own: Location) -> bool:
    names = parent.files()
    subfolders = parent.subfolders()
    if own.is_within or names & set(known.RUN_MARKERS) or any(map(is_checkpoint, (parent.folder.name, *subfolders))):
        return True
    # Scripts save `out/adapter/` beside the rest of the model. An adapter with a name of its own is alone.
    if not known.ADAPTER_FOLDER.fullmatch(own.folder.name) or is_model(names):
        return False
    has_parts = names & {CONFIG, *files.ALL_FILES, *value_head.FILES} or subfolders & set(known.TOKENIZER_FOLDERS)
    return bool(has_parts) or any(map(known.TRAINED_WEIGHTS.fullmatch, names))


def _saved_tensors(path: Path, stored: Mapping[str, Stored], adapter: Adapter) -> list[Saved]:
    """These files are filtered from a state dict by name, so they may repeat the adapter's own tensors."""
    repeated = {key for key in stored if ".lora_" in key and key.replace(".default", "") in adapter.tensors}
    tensors = {key: tensor for key, tensor in stored.items() if key not in repeated and ".original_module." not in key}
    if factors := [key for key in tensors if ".lora_" in key]:
        message = f"`{path}` holds LoRA tensors that the adapter lacks: {fold_names(factors)}"
        raise refusal("adapter-unused", message, "use the adapter that was saved with that file")
    # A tied embedding was trained in place, as one tensor with the head. A frozen copy keeps the tie in the same way.
    shared = tuple(f"{module}.weight" for module in (*EMBEDDING_MODULES, "lm_head"))
    saved = peft.read_edits(tensors, LoraConfig()).saved
    return [replace(item, trained=item.trained or not item.name.endswith(shared)) for item in saved]
