"""A checkpoint while adapters are being merged into it."""

import copy
import re
from collections import defaultdict
from dataclasses import replace

from qconvert.adapters.adapter import Adapter
from qconvert.base.errors import Problem, fold_names, refuse_errors, show_shape
from qconvert.core.checkpoint import Checkpoint, text_config
from qconvert.core.dora import Term
from qconvert.core.tensor import Tensor
from qconvert.models import anatomy
from qconvert.models.names import Names

_KEY_OR_VALUE = re.compile(r"layers\.(\d{1,9})\.self_attn\.[kv]_proj")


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
        self.faults: dict[Problem, list[str]] = defaultdict(list)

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

    def reuses_earlier(self, module: str) -> bool:
        """Gemma's last layers take the keys and values of earlier ones, and never call their own projections."""
        match = _KEY_OR_VALUE.fullmatch(self.names.plain(module))
        return bool(match and 0 < self.count("num_hidden_layers") - int(match[1]) <= self.count("num_kv_shared_layers"))

    def fault(self, name: str, check: str, message: str, hint: str, expected: str = "", found: str = "") -> None:
        self.faults[Problem(check, message, hint, expected=expected, found=found)].append(name)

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
        faults = list(self.faults.items())[:12]
        problems: list[Problem] = []
        for problem, names in faults:
            if problems and problems[-1].hint == problem.hint:
                problems[-1] = replace(problems[-1], hint="")
            problems.append(replace(problem, message=problem.message.replace("{}", fold_names(names), 1)))
        refuse_errors(problems)
