"""The tensors that a config calls for, each with its name and shape, found among those that a checkpoint stores."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TypeAlias

from qconvert.base.errors import Problem, fold_names, show_shape
from qconvert.core import views
from qconvert.core.tensor import Tensor

Shape: TypeAlias = tuple[int, ...]

SAME_MODEL = "check that `config.json` and the weights come from the same model"


@dataclass(frozen=True)
class Schema:
    """A tensor has a name, as the checkpoint spells it, and a key, which is the same in every checkpoint.

    Both are given relative to a prefix. The schemas that `under` gives all fill the same collections.
    """

    stored: Mapping[str, Tensor]
    needs_head: bool = False  # it generates text, and its embedding does not serve
    name_prefix: str = ""
    key_prefix: str = ""
    tensors: dict[str, Tensor] = field(default_factory=dict)  # by key
    shapes: dict[str, Shape] = field(default_factory=dict)  # by name
    unused: set[str] = field(default_factory=set)  # the names of weights that the model never computes with

    def under(self, module: str) -> "Schema":
        return replace(self, name_prefix=f"{self.name_prefix}{module}.", key_prefix=f"{self.key_prefix}{module}.")

    def layers(self, count: int, module: str = "layers") -> Iterator["Schema"]:
        return (self.under(f"{module}.{index}") for index in range(count))

    def locate(self, prefixes: Sequence[str], *landmarks: str, key: str = "") -> "Schema":
        """The schema under whichever prefix holds one of `landmarks`, or else under the first. Keys get `key`."""
        found = (prefix for prefix in prefixes if any(self.has(prefix + landmark) for landmark in landmarks))
        prefix = next(found, prefixes[0])
        return replace(self, name_prefix=self.name_prefix + prefix, key_prefix=self.key_prefix + key)

    def has(self, name: str) -> bool:
        return self.name_prefix + name in self.stored

    def pick(self, *names: str) -> str:
        """Whichever spelling the checkpoint has, or else the first."""
        return next(filter(self.has, names), names[0])

    def expect(self, name: str, shape: Shape) -> Tensor:
        """A missing or misshapen tensor gives a stand-in, so that `problems` can report them all together."""
        self.shapes[self.name_prefix + name] = shape
        tensor = self.stored.get(self.name_prefix + name)
        return tensor if tensor is not None and tensor.shape == shape else views.zeros(shape)

    def put(self, key: str, tensor: Tensor) -> None:
        self.tensors[self.key_prefix + key] = tensor

    def parameter(self, name: str, *shape: int) -> None:
        self.put(name, self.expect(name, shape))

    def module(self, name: str, *shape: int, bias: bool = False) -> None:
        self.parameter(f"{name}.weight", *shape)
        if bias:
            self.parameter(f"{name}.bias", shape[0])

    def ignore(self, *names: str) -> None:
        self.unused.update(self.name_prefix + name for name in names)

    def problems(self, extra: Sequence[str]) -> list[Problem]:
        """How the checkpoint disagrees with its config. `extra` names the tensors that have no place."""
        misshapen: dict[tuple[Shape, Shape], list[str]] = defaultdict(list)
        for name, shape in self.shapes.items():
            if name in self.stored and self.stored[name].shape != shape:
                misshapen[shape, self.stored[name].shape].append(name)
        problems = []
        for (expected, found), names in misshapen.items():
            message = f"the shape of {fold_names(names)} disagrees with `config.json`"
            problems.append(
                Problem("tensor-shape", message, SAME_MODEL, "error", show_shape(expected), show_shape(found))
            )
        if missing := [name for name in self.shapes if name not in self.stored]:
            problems.append(lacking(missing))
        if extra:
            message = f"the model that `config.json` describes has no place for {fold_names(extra)}"
            problems.append(Problem("extra-tensor", message, SAME_MODEL))
        return problems


def lacking(names: Sequence[str]) -> Problem:
    return Problem("missing-tensor", f"the checkpoint lacks {fold_names(names)}", SAME_MODEL)
