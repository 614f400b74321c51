"""A GGUF in the making. A family states each tensor's name and shape once, as it takes it from the checkpoint."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, TypeAlias

from qconvert import views
from qconvert.errors import Problem, fold_names, show_shape
from qconvert.families.config import Config
from qconvert.tensor import Tensor

Shape: TypeAlias = tuple[int, ...]
Change: TypeAlias = Callable[[Tensor], Tensor]


@dataclass(frozen=True)
class Draft:
    """Names are relative to two prefixes. The drafts that `under` gives all fill the same collections."""

    sources: Mapping[str, Tensor]
    source_prefix: str = ""
    target_prefix: str = ""
    tensors: dict[str, Tensor] = field(default_factory=dict)
    metadata: dict[str, Any] = field(default_factory=dict)  # without the architecture's prefix
    notes: list[str] = field(default_factory=list)
    expected: dict[str, Shape] = field(default_factory=dict)  # by full name in the checkpoint
    unused: set[str] = field(default_factory=set)  # weights that the model never computes with
    copies: dict[str, Tensor] = field(default_factory=dict)  # weights left out, and what each must equal

    def under(self, source: str, target: str = "") -> "Draft":
        return replace(self, source_prefix=self.source_prefix + source, target_prefix=self.target_prefix + target)

    def locate(self, prefixes: Iterable[str], *landmarks: str) -> "Draft":
        """The draft under whichever prefix holds one of `landmarks`, or else under the first."""
        candidates = [self.under(prefix) for prefix in prefixes]
        return next((draft for draft in candidates if any(map(draft.has, landmarks))), candidates[0])

    def has(self, name: str) -> bool:
        return self.source_prefix + name in self.sources

    def pick(self, *names: str) -> str:
        """Whichever spelling the checkpoint has, or else the first."""
        return next(filter(self.has, names), names[0])

    def take(self, name: str, shape: Shape) -> Tensor:
        """A missing or misshapen tensor gives a stand-in, so that `problems` can report them all together."""
        self.expected[self.source_prefix + name] = shape
        tensor = self.sources.get(self.source_prefix + name)
        return tensor if tensor is not None and tensor.shape == shape else views.zeros(shape)

    def put(self, name: str, tensor: Tensor) -> None:
        self.tensors[self.target_prefix + name] = tensor

    def move(self, source: str, target: str, shape: Shape, change: Change | None = None) -> None:
        tensor = self.take(source, shape)
        self.put(target, change(tensor) if change else tensor)

    def module(self, source: str, target: str, shape: Shape, change: Change | None = None, bias: bool = False) -> None:
        self.move(f"{source}.weight", f"{target}.weight", shape, change)
        if bias:
            self.move(f"{source}.bias", f"{target}.bias", shape[:1], change)

    def skip(self, *names: str) -> None:
        self.unused.update(self.source_prefix + name for name in names if self.has(name))

    def problems(self, extra: list[str]) -> list[Problem]:
        """How the checkpoint disagrees with its config. `extra` names the tensors that have no place."""
        misshapen: dict[tuple[Shape, Shape], list[str]] = defaultdict(list)
        for name, shape in self.expected.items():
            if name in self.sources and self.sources[name].shape != shape:
                misshapen[shape, self.sources[name].shape].append(name)
        hint = "check that `config.json` and the weights come from the same model"
        problems = [
            Problem(
                "tensor-shape",
                f"the shape of {fold_names(names)} disagrees with `config.json`",
                hint,
                expected=show_shape(expected),
                found=show_shape(found),
            )
            for (expected, found), names in misshapen.items()
        ]
        if missing := [name for name in self.expected if name not in self.sources]:
            problems.append(Problem("missing-tensor", f"the checkpoint lacks {fold_names(missing)}", hint))
        if extra:
            message = f"the model that `config.json` describes has no place for {fold_names(extra)}"
            problems.append(Problem("extra-tensor", message, hint))
        return problems


@dataclass(frozen=True)
class Family:
    name: str  # for people
    architecture: str  # llama.cpp's name
    defaults: Mapping[str, Any]  # of the language model's config class in transformers
    build: Callable[[Config, Draft], None]  # given the language model's config
    projector: Callable[[Config, Draft, int], None] | None = None  # given the whole config and the text's width
