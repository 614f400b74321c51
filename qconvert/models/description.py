"""A checkpoint as its family describes it, and how its tensors disagree with that."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from qconvert.base.errors import Problem, Refusal
from qconvert.core.tensor import Tensor
from qconvert.models import anatomy, generic, registry
from qconvert.models.family import Family, Tower
from qconvert.models.schema import SAME_MODEL, Schema, lacking
from qconvert.models.settings import Settings

_TASK_ENDING = re.compile(r"(Text)?(For[A-Z]\w*|LMHeadModel|Model)$")


@dataclass(frozen=True)
class Description:
    family: Family[Any]
    config: Settings  # the whole of it
    settings: Any  # the language model's, of the family's own class
    schema: Schema  # the language model's

    def towers(self) -> list[tuple[Tower[Any], Settings, Schema]]:
        """Those that the family knows and the config has. Their schemas count towards `problems` from now on."""
        towers = []
        for tower in self.family.towers:
            if self.config.values.get(f"{tower.sense}_config") is not None:
                settings = self.config.section(f"{tower.sense}_config", tower.settings)
                schema = Schema(self.schema.stored)
                tower.schema(settings, schema, self.settings.hidden_size)
                self.schema.shapes.update(schema.shapes)
                towers.append((tower, settings, schema))
        return towers

    def left_over(self) -> list[str]:
        """The stored tensors that no schema has so far, though the model may compute with them."""
        placed = self.schema.shapes.keys() | self.schema.unused
        rest = [name for name in self.schema.stored if name not in placed and not anatomy.is_never_used(name)]
        drafting = set(anatomy.draft_layer_names(self.config.values, rest))
        return [name for name in rest if name not in drafting]


def describe(family: Family[Any], config: Mapping[str, Any], tensors: Mapping[str, Tensor]) -> Description:
    """Refuses a config whose values are not valid."""
    whole = Settings(config)
    is_nested = config.get("text_config") is not None
    settings = whole.section("text_config", family.settings) if is_nested else whole.view(family.settings)
    has_head = anatomy.generates_text(config) or not anatomy.class_name(config)
    schema = Schema(tensors, needs_head=has_head and not anatomy.ties_head(config, is_head_stored=False))
    family.schema(settings, schema)
    return Description(family, whole, settings, schema)


def has_own_code(config: Mapping[str, Any]) -> bool:
    """Whether the class may be something else than transformers' class for its `model_type`."""
    stem = _TASK_ENDING.sub("", anatomy.class_name(config)).replace("_", "").lower()
    standard = str(config.get("model_type")).removesuffix("_text").replace("_", "")
    return bool(config.get("auto_map")) and stem not in ("", standard)


def tensor_problems(config: Mapping[str, Any], tensors: Mapping[str, Tensor]) -> tuple[list[Problem], bool]:
    """The missing, extra and misshapen among unpacked tensors, and whether a family stated every name and shape."""
    family = None if has_own_code(config) else registry.find_family(config)
    if family is None:
        return _generic_problems(config, tensors), False
    try:
        description = describe(family, config, tensors)
        knows_towers = bool(description.towers())
    except Refusal:  # beyond our limits, perhaps; transformers may still load it
        return _generic_problems(config, tensors), False
    rest = description.left_over()
    unknown_towers = {name: tensors[name] for name in rest if not knows_towers and anatomy.is_in_tower(name)}
    may_be_extra = rest if anatomy.generates_text(config) else []  # other classes have heads of their own
    problems = description.schema.problems([name for name in may_be_extra if name not in unknown_towers])
    if missing := generic.missing_matrices(config, unknown_towers) + generic.missing_classifier(config, tensors):
        problems.append(lacking(missing))
    return problems, True


def _generic_problems(config: Mapping[str, Any], tensors: Mapping[str, Tensor]) -> list[Problem]:
    problems = []
    rules = (generic.missing_ends, generic.missing_classifier, generic.missing_matrices)
    if missing := [name for rule in rules for name in rule(config, tensors)]:
        problems.append(lacking(missing))
    embedding = tensors.get("model.embed_tokens.weight")
    rows = anatomy.stated_count(config, "vocab_size")
    if embedding and rows and embedding.rows != rows:  # some families add rows of their own
        message = "the shape of `model.embed_tokens.weight` disagrees with `config.json`"
        problems.append(Problem("tensor-shape", message, SAME_MODEL, "warning", f"{rows} rows", str(embedding.rows)))
    return problems
