"""Mixtures of experts, where training and the checkpoint may each keep experts fused or apart.

Fused, `gate_up_proj` is [experts, 2·inner, hidden] with the gate's rows first and `down_proj` is
[experts, hidden, inner]; some models store both transposed. Apart, they are `experts.N.gate_proj.weight` and so on.
"""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from qconvert.adapters.adapter import Adapter
from qconvert.adapters.edits import Lora, ParameterLora, misfit, show_pair
from qconvert.adapters.trainers import unsloth
from qconvert.adapters.working_copy import WorkingCopy
from qconvert.base import limits
from qconvert.base.dtypes import Floats
from qconvert.base.errors import refusal
from qconvert.base.memory import recent
from qconvert.core.lowrank import LowRank, product, stack
from qconvert.models import registry
from qconvert.models.family import Trait
from qconvert.models.names import ends_with

_HALVES = ("gate_proj", "up_proj")
_ONE_EXPERT = re.compile(r"(.*experts)\.(?:(\d{1,6})\.(\w+)|(\w+_proj)s\.(\d{1,6}))")  # the second is Unsloth's gpt-oss
_RELEASE = re.compile(r"(\d{1,4})\.(\d{1,4})\.(\d{1,4})(\.dev)?")


@dataclass(frozen=True)
class Place:
    """Where the base keeps one parameter of a module."""

    shape: tuple[int, ...]  # of the parameter
    names: Sequence[Sequence[str]]  # for each expert, its tensor or its two halves; or one whole tensor
    whole: bool

    def spread(self, lora: Lora) -> Iterator[tuple[str, Lora]]:
        """Each tensor's name, and its part of the update."""
        for index, names in enumerate(self.names):
            factors = lora.factors if self.whole else lora.factors.expert(index)
            parts = map(factors.take_rows, np.arange(factors.rows).reshape(2, -1)) if len(names) == 2 else [factors]
            for name, part in zip(names, parts, strict=True):
                yield name, replace(lora, factors=part)


def find_place(model: WorkingCopy, module: str, parameter: str) -> Place | None:
    if name := model.find(f"{module}.{parameter}") or model.find(f"{module}.{parameter}.weight"):
        return Place(model.tensors[name].shape, [[name]], whole=True)
    pieces = _HALVES if parameter == "gate_up_proj" else (parameter,)
    experts: list[list[str]] = []
    while all(found := [model.find(f"{module}.{len(experts)}.{piece}.weight") for piece in pieces]):
        experts.append([str(name) for name in found])
    if not experts:
        return None
    first = model.tensors[experts[0][0]]
    return Place((len(experts), len(pieces) * first.rows, first.width), experts, whole=False)


def bind_parameters(model: WorkingCopy, adapter: Adapter) -> Iterator[tuple[str, Lora]]:
    """For PEFT's `target_parameters`: each tensor's name and its update."""
    config = adapter.lora_config
    family = str(model.text_config.get("model_type", model.model_type))
    modules: dict[str, list[ParameterLora]] = defaultdict(list)
    for lora in adapter.edits.parameter_loras:
        if len(lora.a.shape) != 2 or len(lora.b.shape) > 3 or lora.b.size != lora.b.shape[0] * lora.a.rows:
            raise misfit(lora.module, show_pair(lora.a, lora.b))
        modules[lora.module].append(lora)
    for module, loras in modules.items():
        pairs = _pair_up(model, adapter, module, loras)
        # PEFT lays out all of a module's factors alike, so an oblong parameter shows the way of a square one.
        oblong = [(lora, place.shape) for lora, _, place in pairs if len(place.shape) == 3]
        shown = {shape[2] == lora.a.width for lora, shape in oblong if shape[1] != shape[2]}
        if registry.has_trait(model.config, Trait.EXPERTS_TURNED_IF_OBLONG):
            shown = set()
        for lora, parameter, place in pairs:
            if len(place.shape) == 2:
                factors = product(lora.b, lora.a)
            else:
                grouped = len(lora.b.shape) == 3 or unsloth.is_grouped(config.b_layouts, parameter, family)
                factors = _stacked(lora, place.shape[0], grouped)
                is_direct = factors.shape == place.shape
                if place.shape[1] == place.shape[2]:
                    is_direct = min(shown) if shown else _is_direct(model, config.peft_version)
                factors = factors if is_direct else factors.transposed()
            limits.require_within(factors.rank, limits.RANK, f"the rank of `{module}`")
            scale = config.scale(f"{module}.{parameter}", factors.rank, lora.zero)
            yield from place.spread(Lora(f"{module}.{parameter}", factors.scaled(scale), lora.zero))


def _pair_up(
    model: WorkingCopy, adapter: Adapter, module: str, loras: list[ParameterLora]
) -> list[tuple[ParameterLora, str, Place]]:
    """Wrappers nest in the order in which the module registers its parameters, down projections last."""
    parameters = {target.rpartition(".")[2]: None for target in adapter.lora_config.target_parameters}
    places = {
        parameter: place
        for parameter in sorted(parameters, key=lambda name: (name.startswith("down"), name))
        if any(ends_with(f"{module}.{parameter}", target) for target in adapter.lora_config.target_parameters)
        and (place := find_place(model, module, parameter))
    }
    pairs = []
    for lora in sorted(loras, key=lambda lora: -lora.depth):
        if not places:
            model.unmatched(module, adapter)
            break
        # Over bitsandbytes' own wrappers the order is alphabetical instead, which the shapes give away.
        fitting = [parameter for parameter, place in places.items() if _fits(lora, place.shape)]
        parameter = next(iter(fitting or places))
        place = places.pop(parameter)
        if fitting:
            pairs.append((lora, parameter, place))
        else:
            experts = lora.a.rows // max(1, int(adapter.lora_config.rank(f"{module}.{parameter}")))
            needed = (experts, lora.b.shape[0], lora.a.width)[-max(2, len(place.shape)) :]
            model.misshapen(f"{module}.{parameter}", needed, adapter, place.shape)
    return pairs


def _fits(lora: ParameterLora, shape: tuple[int, ...]) -> bool:
    sides = (lora.b.shape[0], lora.a.width)
    if len(shape) == 3:
        return shape[0] > 0 and lora.a.rows % shape[0] == 0 and shape[1:] in (sides, sides[::-1])
    return shape == sides and len(lora.b.shape) == 2


def _stacked(lora: ParameterLora, experts: int, grouped: bool) -> LowRank:
    """A is [experts·rank, x], expert by expert. B is [y, rank·experts], interleaved, or else grouped as A is."""
    a, b = lora.a, lora.b
    rank = a.rows // experts
    rows = b.shape[0]

    def left(index: int) -> Floats:
        values = recent(b, b.array)
        return values.reshape(rows, experts, rank)[:, index].copy() if grouped else values[:, index::experts].copy()

    return LowRank((experts, rows, a.width), rank, left, lambda index: a.read(index * rank, (index + 1) * rank))


def _is_direct(model: WorkingCopy, version: str) -> bool:
    """Whether B·A is a square expert's update as stored, or its transpose. That changed twice in PEFT."""
    if not version:
        return False
    match = _RELEASE.match(version)
    release = tuple(map(int, match.group(1, 2, 3))) if match else ()
    if not match or (match[4] and (0, 18, 1) < release <= (0, 19, 1)):
        message = f"PEFT `{version[:80]}` may have stored the updates of square experts either way round"
        hint = "set `peft_version` in `adapter_config.json` to the release it behaved like: 0.18.1, 0.19.0 or 0.19.1"
        raise refusal("adapter-ambiguous", message, hint)
    input_first = registry.has_trait(model.config, Trait.EXPERTS_FLAGGED_INPUT_FIRST)
    return input_first if release == (0, 19, 0) else release > (0, 19, 0) and not input_first


class Regrouping:
    """LoRA on experts that the base keeps under other names: single ones that it fuses, or stacks of them."""

    def __init__(self, model: WorkingCopy, adapter: Adapter) -> None:
        self._model = model
        self._adapter = adapter
        self._singles: dict[tuple[str, str], dict[int, LowRank]] = defaultdict(dict)
        self._stacks: dict[tuple[str, str], LowRank] = {}

    def accept(self, module: str, factors: LowRank) -> bool:
        if len(factors.shape) == 3:
            owner, _, projection = module.rpartition(".")
            self._stacks[owner, self._plain(projection)] = factors
        elif match := _ONE_EXPERT.fullmatch(module):
            self._singles[match[1], self._plain(match[3] or match[4])][int(match[2] or match[5])] = factors
        else:
            return False
        return True

    def bind(self) -> Iterator[tuple[str, Lora]]:
        for owner, projection in (*self._singles, *self._stacks):
            module = f"{owner}.{projection}"
            singles = self._singles.get((owner, projection), {})
            place, half = self._find(owner, projection)
            if not place or len(place.shape) != 3 or (singles and (not place.whole or max(singles) >= place.shape[0])):
                for name in [f"{owner}.{index}.{projection}" for index in singles] or [module]:
                    self._model.unmatched(name, self._adapter)
                continue
            if len({factors.shape for factors in singles.values()}) > 1:
                raise misfit(module, "experts of different shapes")
            factors = stack(singles, place.shape[0]) if singles else self._stacks[owner, projection]
            factors = factors if half is None else self._as_half(factors, half)
            may_turn = factors.shape != place.shape or registry.has_trait(self._model.config, Trait.EXPERTS_INPUT_FIRST)
            if place.whole and may_turn and factors.transposed().shape == place.shape:
                factors = factors.transposed()
            if factors.shape == place.shape:
                yield from place.spread(Lora(module, factors, zero=False))
            else:
                self._model.misshapen(module, factors.shape, self._adapter, place.shape)

    def _plain(self, projection: str) -> str:
        return self._model.names.plain(f"experts.{projection}").removeprefix("experts.")

    def _find(self, owner: str, projection: str) -> tuple[Place | None, int | None]:
        """The projection's place, and which half of that it is, if it is one."""
        if (place := find_place(self._model, owner, projection)) or projection not in _HALVES:
            return place, None
        if place := find_place(self._model, owner, "gate_up_proj"):
            return place, _HALVES.index(projection)
        if (owner, projection) in self._stacks and (owner, "up_proj") not in self._stacks:
            return find_place(self._model, owner, "up_proj"), None  # Tinker's `w1`, where experts have no gate
        return None, None

    def _as_half(self, factors: LowRank, half: int) -> LowRank:
        rows = factors.shape[-2]
        interleaved = registry.has_trait(self._model.config, Trait.EXPERTS_INTERLEAVED)
        where = slice(half, None, 2) if interleaved else slice(half * rows, (half + 1) * rows)
        return factors.placed(where, 2 * rows)
