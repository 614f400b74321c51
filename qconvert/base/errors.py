"""What can be wrong: one record for refusals and for `verify`'s findings."""

import re
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

_LAYER_NUMBER = re.compile(r"(?<=\.)\d{1,9}(?=\.|$)")


@dataclass(frozen=True)
class Problem:
    """One fault. Texts are lowercase phrases with no final period, and names stand in backticks."""

    check: str  # a stable name, such as `adapter-shape`
    message: str
    hint: str = ""  # the next step
    severity: Literal["error", "warning"] = "error"
    expected: str = ""
    found: str = ""
    symptom: str = ""  # the error that the user would meet downstream

    def __str__(self) -> str:
        lines = [f"{self.severity}[{self.check}]: {self.message}"]
        if self.expected or self.found:
            sides = (("expected", self.expected), ("found", self.found))
            lines.append("  " + ", ".join(f"{label} {text}" for label, text in sides if text))
        if self.symptom:
            lines.append(f"  downstream: {self.symptom}")
        if self.hint:
            lines += ["", f"hint: {self.hint}"]
        return "\n".join(lines)


class Refusal(Exception):
    """The job cannot be done right. Nothing has been published."""

    def __init__(self, *problems: Problem) -> None:
        super().__init__(*problems)
        self.problems = problems

    def __str__(self) -> str:
        return "\n\n".join(map(str, self.problems))


def refusal(check: str, message: str, hint: str = "", *, expected: str = "", found: str = "") -> Refusal:
    """A refusal with a single cause, to be raised."""
    return Refusal(Problem(check, message, hint, expected=expected, found=found))


def refuse_errors(problems: Iterable[Problem]) -> None:
    """Raise all the errors among `problems` together."""
    if errors := [problem for problem in problems if problem.severity == "error"]:
        raise Refusal(*errors)


def errors_first(problems: Iterable[Problem]) -> list[Problem]:
    return sorted(problems, key=lambda problem: problem.severity != "error")


def fold_names(names: Iterable[str], limit: int = 4) -> str:
    """Tensor names on one line, with layer numbers folded: `model.layers.{0..27}.mlp.up_proj`."""
    groups: dict[tuple[str, ...], list[list[str]]] = defaultdict(list)
    for name in names:
        groups[tuple(_LAYER_NUMBER.split(name))].append(_LAYER_NUMBER.findall(name))
    folded = []
    for pieces, numbers in groups.items():
        spans = [_spans(map(int, column)) for column in zip(*numbers, strict=True)]
        folded.append("`" + "".join(piece + span for piece, span in zip(pieces, [*spans, ""], strict=True)) + "`")
    return ", ".join(folded[:limit]) + (f" and {len(folded) - limit} more" if len(folded) > limit else "")


def _spans(numbers: Iterable[int]) -> str:
    present = set(numbers)
    firsts = sorted(n for n in present if n - 1 not in present)
    lasts = sorted(n for n in present if n + 1 not in present)
    text = ",".join(str(a) if a == b else f"{a}..{b}" for a, b in zip(firsts, lasts, strict=True))
    return text if len(present) == 1 else f"{{{text}}}"


def show_shape(shape: Iterable[int]) -> str:
    return " x ".join(map(str, shape)) or "a scalar"
