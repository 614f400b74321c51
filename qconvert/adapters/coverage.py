"""Whether an adapter holds every update that its config calls for.

One stage of a pipeline holds only its own layers. A deeper model of the same width takes every update, and is still
the wrong base. Configs name modules as the model in memory does, so each missing module is named after a bound one.
"""

import re
from collections.abc import Mapping

from qconvert.adapters.adapter import Adapter
from qconvert.adapters.edits import GATHER_SHARDS
from qconvert.adapters.working_copy import WorkingCopy
from qconvert.base.errors import fold_names
from qconvert.base.warning import warn
from qconvert.models import anatomy

_NUMBER = re.compile(r"(?<=\.)\d{1,9}(?=\.)")  # of a layer or an expert


def check_coverage(model: WorkingCopy, adapter: Adapter, bound: Mapping[str, str]) -> None:
    """`bound` gives the adapter's module for each tensor that it updates."""
    config = adapter.lora_config

    def is_wanted(module: str) -> bool:
        return config.targets(module, model.count("num_hidden_layers")) and not model.reuses_earlier(module)

    kinds = {_kind(name) for name in bound}
    examples: dict[str, str] = {}  # for each kind of tensor, a bound one that shows that the config is understood
    for name, module in bound.items():
        if _kind(name) not in examples and _NUMBER.search(name) and is_wanted(module):
            examples[_kind(name)] = name
    stacks = {_stack(name): _stack(bound[name]) for name in examples.values()}

    message = f"`{adapter.label}` has no update for {{}}, which its config targets"
    keys = "`num_layers`" if config.from_mlx else "`layers_to_transform` or `exclude_modules`"
    hint = f"{model.base_hint(adapter)}; if it is one rank's part, {GATHER_SHARDS}; if you removed them, set {keys}"
    never_trained = set(anatomy.draft_layer_names(model.config, model.tensors))
    absent = []
    for name, tensor in model.tensors.items():
        if name in bound or name in never_trained or len(tensor.shape) < 2:
            continue
        if example := examples.get(_kind(name)):
            if is_wanted(_renumbered(bound[example], name)):
                model.fault(name, "adapter-layers", message, hint)
        elif _kind(name) not in kinds and _stack(name) in stacks and "expert" not in name:
            module = name.replace(_stack(name), stacks[_stack(name)], 1).removesuffix(".weight")
            if config.names_module(module) and is_wanted(module):
                absent.append(module)
    if absent:  # no refusal: the model in memory may fuse or rename these, and PEFT then passes over them
        warn(message.replace("{}", fold_names(absent), 1))


def _kind(name: str) -> str:
    return _NUMBER.sub("N", name)


def _stack(name: str) -> str:
    """What comes before the layer's number."""
    return _NUMBER.split(name)[0]


def _renumbered(module: str, like: str) -> str:
    numbers = iter(_NUMBER.findall(like))
    return _NUMBER.sub(lambda own: next(numbers, own[0]), f"{module}.").removesuffix(".")
