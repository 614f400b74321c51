"""A checkpoint while adapters are being merged into it."""

import copy
from collections import defaultdict

from qconvert.adapters.adapter import Adapter
from qconvert.base.errors import Problem, Refusal, fold_names, show_shape
from qconvert.core.checkpoint import Checkpoint, text_config
from qconvert.core.dora import Term
from qconvert.core.tensor import Tensor
from qconvert.models import anatomy
from qconvert.models.names import Names


class WorkingCopy:
    def __init__(self, checkpoint: Checkpoint) -> None:
        self.label = checkpoint.label
        self.config = copy.deepcopy(checkpoint.config)
        self.text_config = text_config(self.config)
        self.model_type = str(self.config.get("model_type"))
        self.set_tensors(dict(checkpoint.tensors))
        self.terms: dict[str, list[Term]] = defaultdict(list)
        self.notes: list[str] = []
        # The names that share a fault, under a problem whose message has `{}` for them.
        self._faults: dict[Problem, list[str]] = defaultdict(list)

    def set_tensors(self, tensors: dict[str, Tensor]) -> None:
        self.tensors = tensors
        self.names = Names(tensors, self.model_type)

    def add_tensor(self, name: str, tensor: Tensor) -> None:
        self.tensors[name] = tensor
        self.names.add(name)

    @property
    def architecture(self) -> str:
        return anatomy.class_name(self.config)

    def count(self, key: str) -> int:
        return anatomy.stated_count(self.config, key)

    def set_option(self, key: str, value: object) -> None:
        """Loaders differ in where they look, so a top-level copy is kept in step."""
        self.text_config[key] = value
        if key in self.config:
            self.config[key] = value

    def find(self, name: str) -> str | None:
        """The base's name for `name`, if it has one. Several are a fault."""
        matches = self.names.matches(name)
        if len(matches) > 1:
            message = "the base has more than one place for {}: " + fold_names(matches)
            self.fault(name, "adapter-ambiguous", message, "use the checkpoint that the adapter was trained on")
        return matches[0] if matches else None

    def fault(self, name: str, check: str, message: str, hint: str, expected: str = "", found: str = "") -> None:
        self._faults[Problem(check, message, hint, expected=expected, found=found)].append(name)

    def unmatched(self, name: str, adapter: Adapter) -> None:
        self.fault(name, "adapter-unmatched", "the base has no place for the adapter's {}", self.base_hint(adapter))

    def misshapen(self, name: str, needed: tuple[int, ...], adapter: Adapter, has: tuple[int, ...] = ()) -> None:
        shapes = f"{show_shape(needed)} by the adapter", f"{show_shape(has or self.tensors[name].shape)} in the base"
        self.fault(name, "adapter-shape", "the adapter does not fit {}", self.base_hint(adapter), *shapes)

    def base_hint(self, adapter: Adapter) -> str:
        named = f"names `{adapter.base}` as its base" if adapter.base else "does not name its base"
        return f"`{adapter.label}` {named}, and `{self.label}` was used: give the one it was trained on with `--base`"

    def refuse_faults(self) -> None:
        """All together. A hint that the next problem repeats is left to that one."""
        faults = list(self._faults.items())[:12]
        following = [problem.hint for problem, _ in faults[1:]] + [""]
        problems = [
            Problem(
                problem.check,
                problem.message.replace("{}", fold_names(names), 1),
                "" if problem.hint == next_hint else problem.hint,
                expected=problem.expected,
                found=problem.found,
            )
            for (problem, names), next_hint in zip(faults, following, strict=False)
        ]
        if problems:
            raise Refusal(*problems)
