"""What a path really is, opened as far as its faults allow."""

import os
import re
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path

from qconvert.adapters import Adapter, is_adapter, open_adapter_at
from qconvert.adapters.contents import adapters_within, survey
from qconvert.adapters.health import refuse_implausible
from qconvert.base.errors import Problem, Refusal, fold_names, refusal, refuse_errors
from qconvert.base.units import show_count
from qconvert.core.checkpoint import Checkpoint
from qconvert.core.stored import Stored
from qconvert.core.tensor import Tensor
from qconvert.formats.gguf_reader import Gguf, is_gguf, read_gguf
from qconvert.formats.json_file import open_input
from qconvert.inputs.folder import CONFIG, has_weights, is_model, read_config, read_weights
from qconvert.inputs.location import Location, Source, locate
from qconvert.models import loading
from qconvert.outputs.gguf import guard as gguf_guard
from qconvert.outputs.gguf.keys import ARCHITECTURE
from qconvert.outputs.hf.guard import adapter_beside
from qconvert.outputs.ollama import guard as bundle_guard
from qconvert.verification.reports import Kind

_LATER_PART = re.compile(r"-(?!00001)[0-9]{5}-of-[0-9]{5}\.gguf$")
_KINDS = {
    "model": "a Hugging Face model folder",
    "adapter": "an adapter",
    "gguf": "a GGUF",
    "bundle": "an Ollama bundle",
}
_GGUF_ROLES = {
    "model": "a GGUF", "vocabulary": "a GGUF with only the vocabulary", "projector": "a GGUF projector (mmproj)",
    "adapter": "a GGUF LoRA adapter", "imatrix": "an importance matrix",
}  # fmt: skip


@dataclass
class Subject:
    """At most one of `model`, `adapter` and `gguf` is set: none if the faults leave no whole thing to look at."""

    label: str
    kind: Kind
    problems: list[Problem] = field(default_factory=list)  # met while opening it, and then by each check
    skipped: list[str] = field(default_factory=list)  # checks that could not be made, each with its reason
    stored: dict[str, Stored] = field(default_factory=dict)  # whatever could be read, as it lies in the files
    model: Checkpoint | None = None
    adapter: Adapter | None = None
    gguf: Gguf | None = None
    bundle: bundle_guard.Bundle | None = None
    projectors: list["Subject"] = field(default_factory=list)  # of a bundle

    @contextmanager
    def catching(self) -> Iterator[None]:
        """A refusal ends the block, and its causes join `problems`."""
        try:
            yield
        except Refusal as refused:
            self.problems += refused.problems

    def fail(self, check: str, message: str, hint: str, *, expected: str = "", found: str = "") -> None:
        self.problems.append(Problem(check, message, hint, expected=expected, found=found))

    @property
    def ok(self) -> bool:
        return all(problem.severity != "error" for problem in self.problems)

    @property
    def role(self) -> str | None:
        return gguf_guard.role(self.gguf) if self.gguf else None

    @property
    def stop_strings(self) -> list[str]:
        return self.bundle.values("PARAMETER", "stop") if self.bundle else []

    @property
    def tensors(self) -> Mapping[str, Tensor]:
        return self.whole.tensors if self.whole else {}

    @property
    def whole(self) -> Checkpoint | Adapter | Gguf | None:
        return self.model or self.adapter or self.gguf

    def require_whole(self) -> Checkpoint | Adapter | Gguf:
        if self.whole:
            return self.whole
        refuse_errors(self.problems)
        hint = "give the GGUF itself: `ollama show --modelfile NAME` prints its path"
        raise refusal("no-weights", f"`{self.label}` holds no weights, only the name of a model in Ollama", hint)

    @property
    def family(self) -> str | None:
        if self.gguf:
            family = self.gguf.metadata.get(ARCHITECTURE)
        else:
            family = self.model.config.get("model_type") if self.model else None
        return family if isinstance(family, str) else None

    def parameters(self) -> Counter[str]:
        """By dtype or packing, largest first."""
        counts: Counter[str] = Counter()
        for name, tensor in self.tensors.items():
            if not name.startswith("rope_"):  # a GGUF keeps its RoPE factors as tensors
                counts[tensor.stored_as] += tensor.size
        return Counter(dict(counts.most_common()))

    def describe(self) -> str:
        within = "an Ollama bundle of " if self.bundle else ""
        if not self.whole:
            if self.bundle and self.bundle.named_models:
                return f"{within}Ollama's model `{self.bundle.named_models[0]}`"
            return f"{_KINDS[self.kind]} whose weights cannot be used as they are"
        counts = self.parameters()
        size = f"{show_count(counts.total())} parameters in {', '.join(counts)}" if counts else "no tensors"
        if self.adapter:
            base = f" for `{self.adapter.base}`" if self.adapter.base else ""
            return f"a LoRA adapter{base}, not a whole model: {size}"
        if self.gguf:
            parts = f" in {len(self.gguf.files)} parts" if len(self.gguf.files) > 1 else ""
            noun = _GGUF_ROLES[gguf_guard.role(self.gguf)] + parts
        else:
            is_packed = any(tensor.packing for tensor in self.tensors.values())
            noun = "a packed Hugging Face model" if is_packed else "a Hugging Face model"
        family = f" (`{self.family}`)" if self.family else ""
        return f"{within}{noun}{family}: {size}"


def open_subject(source: Source) -> Subject:
    """Refuses only a name that stands for nothing. Faults in what it stands for become `problems`."""
    label = os.fspath(source)
    path = Path(os.path.expanduser(label))
    if os.path.isfile(path) and (path.suffix.lower() == ".gguf" or is_gguf(path)):
        return open_gguf(path, label)
    if os.path.isfile(path) and "modelfile" in path.name.lower():
        return open_bundle(path, label)
    if os.path.isdir(path):
        names = sorted(file.name for file in path.glob("*"))
        has_own = has_weights(names) or is_adapter(path)
        # A folder with weights of its own is a bundle only if its Modelfile is about them.
        found = bundle_guard.find(path)
        if found and (not has_own or any(map(path.samefile, bundle_guard.read_bundle(found).sources))):
            return open_bundle(found, label)
        ggufs = [name for name in names if name.lower().endswith(".gguf") and not _LATER_PART.search(name)]
        if ggufs and not has_own:
            models = [name for name in ggufs if "mmproj" not in name.lower()] or ggufs
            if len(models) > 1:
                message = f"`{label}` holds several GGUF models: {fold_names(models)}"
                raise refusal("ambiguous-input", message, f"name one, such as `{path / models[0]}`")
            return open_gguf(path / models[0])
    place = locate(source)
    if is_adapter(place.folder) and not is_model(place.files()):
        return _open_adapter(place)
    if CONFIG not in place.files() and not has_weights(place.files()):
        hint = "give a model's or adapter's folder, a GGUF file, or a folder with a Modelfile"
        raise refusal("not-a-model", f"`{label}` holds no model, adapter, GGUF or Modelfile", hint)
    subject = open_folder(place)
    if subject.model:
        subject.problems += adapters_within(place, subject.model.metadata)
    return subject


def open_folder(place: Location | Path) -> Subject:
    place = Location(str(place), place) if isinstance(place, Path) else place
    weights = read_weights(place.folder, place.repo)
    subject = Subject(place.label, "model", list(weights.problems), stored=weights.stored)
    with subject.catching():
        config = read_config(place.folder, place.label)
        if weights.errors:
            return subject
        tensors, problems = loading.unpack(weights, config)
        subject.problems += problems
        if not problems:
            subject.model = Checkpoint(place.label, place.folder, config, tensors, weights.metadata, weights.files)
            subject.problems += adapter_beside(place.folder)
    return subject


def open_gguf(path: Path, label: str = "") -> Subject:
    subject = Subject(label or str(path), "gguf")
    with subject.catching():
        open_input(path)  # names a Git LFS pointer as one
        subject.gguf = read_gguf(path)
        subject.stored = dict(subject.gguf.tensors)
    return subject


def open_bundle(path: Path, label: str) -> Subject:
    bundle = bundle_guard.read_bundle(path)
    parts = [open_folder(source) if source.is_dir() else open_gguf(source) for source in bundle.sources[:8]]
    parts.sort(key=lambda part: part.role not in (None, "model"))
    model, *projectors = parts or [Subject(label, "bundle")]
    model.problems += bundle.problems
    return replace(model, label=label, kind="bundle", bundle=bundle, projectors=projectors)


def _open_adapter(place: Location) -> Subject:
    subject = Subject(place.label, "adapter")
    with subject.catching():
        adapter = open_adapter_at(place)
        subject.adapter = adapter
        subject.stored = {name: tensor for name, tensor in adapter.tensors.items() if isinstance(tensor, Stored)}
        refuse_implausible(adapter.edits, adapter.lora_config)
        survey(adapter)
    return subject
