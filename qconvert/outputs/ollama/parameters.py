"""A Modelfile's PARAMETER lines: the model's sampling defaults, and the user's own."""

import difflib
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, TypeAlias

from qconvert.base.errors import refusal
from qconvert.outputs.ollama.modelfile import Command

# `KEY=VALUE` strings, or a mapping whose `stop` may be a list.
Parameters: TypeAlias = Mapping[str, str | float | Sequence[str]] | Sequence[str]

# The options that both Ollama 0.24 and later releases know (api/types.go), with the values that Go parses.
_WHOLE = ("a whole number", r"[+-]?[0-9]{1,18}")
_NUMBER = ("a number", r"[+-]?([0-9]{1,18}\.?[0-9]*|\.[0-9]+)([eE](-[0-9]{1,3}|\+?[01]?[0-9]))?")
_KINDS = {
    **dict.fromkeys(("num_ctx", "num_batch", "num_gpu", "main_gpu", "num_thread", "num_keep", "num_predict"), _WHOLE),
    **dict.fromkeys(("seed", "top_k", "repeat_last_n"), _WHOLE),
    **dict.fromkeys(("temperature", "top_p", "min_p", "typical_p"), _NUMBER),
    **dict.fromkeys(("repeat_penalty", "presence_penalty", "frequency_penalty"), _NUMBER),
    "use_mmap": ("`true` or `false`", r"(?i:true|false|[01])"),
    "stop": ("some text", r"(?s).+"),
}
_SAMPLING = ("temperature", "top_k", "top_p", "min_p", "typical_p", "presence_penalty", "frequency_penalty")
_WHEN_SAMPLING = {"temperature": 1.0, "top_k": 50, "top_p": 1.0}  # transformers' defaults, which are not Ollama's


def parse(given: Parameters | None) -> list[Command]:
    """The user's parameters, refused now if `ollama create` would reject them later."""
    if isinstance(given, Mapping):
        listed = {key: value if isinstance(value, list | tuple) else [value] for key, value in given.items()}
        pairs = [(key, str(value)) for key, values in listed.items() for value in values]
    else:
        texts = [given] if isinstance(given, str) else given or []
        pairs = [text.partition("=")[::2] for text in texts]
    return [_checked(key.strip().lower().replace("-", "_"), value) for key, value in pairs]


def _checked(key: str, value: str) -> Command:
    if key not in _KINDS:
        near = difflib.get_close_matches(key, _KINDS, n=1)
        hint = f"did you mean `{near[0]}=VALUE`?" if near else "give KEY=VALUE with one of " + ", ".join(sorted(_KINDS))
        raise refusal("ollama-parameter", f"Ollama has no parameter `{key}`", hint)
    kind, pattern = _KINDS[key]
    value = value if key == "stop" else value.strip().lower()
    if not re.fullmatch(pattern, value):
        message = f"the parameter `{key}` has no valid value"
        raise refusal("ollama-parameter", message, f"give it as `{key}=VALUE`", expected=kind, found=f"`{value}`")
    return Command("PARAMETER", value, key)


def settle(generation: Mapping[str, Any], stops: Iterable[str], own: list[Command]) -> list[Command]:
    """The user's values replace the model's; the user's stop strings join the model's."""
    stated = {key: value for key, value in generation.items() if type(value) in (int, float) and abs(value) < 1e9}
    values = dict(_WHEN_SAMPLING) if generation.get("do_sample") else {}
    values |= {key: stated[key] for key in _SAMPLING if key in stated}
    if generation.get("do_sample") is False:
        values = {"temperature": 0}
    # Ollama 0.24 penalizes repeats by 1.1 unless told otherwise, which transformers does not.
    values["repeat_penalty"] = stated.get("repetition_penalty", 1)
    texts = {key: str(int(value)) if _KINDS[key] is _WHOLE else f"{value:g}" for key, value in values.items()}
    return distinct(parse(texts) + [Command("PARAMETER", stop, "stop") for stop in stops] + own)


def distinct(commands: Iterable[Command]) -> list[Command]:
    """The last value of each parameter, and each stop string once."""
    return list({(c.name, c.value if c.name == "stop" else ""): c for c in commands}.values())


def for_api(commands: Iterable[Command]) -> dict[str, Any]:
    """The parameters among `commands`, typed as `/api/create` takes them."""
    typed: dict[str, Any] = {}
    for command in (command for command in commands if command.keyword == "PARAMETER"):
        if command.name == "stop":
            typed.setdefault("stop", []).append(command.value)
        elif command.name == "use_mmap":
            typed[command.name] = command.value in ("true", "1")
        else:
            typed[command.name] = (int if _KINDS[command.name] is _WHOLE else float)(command.value)
    return typed
