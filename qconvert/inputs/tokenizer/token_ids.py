"""Token ids in configs. Scripts and editors also write them as `505.0` or `"505"`."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

from qconvert.base.errors import Problem, refusal

_ID_KEY = re.compile(r"\w+_token_(id|ids|index)|(begin_)?suppress_tokens")
_WHOLE_NUMBER = re.compile(r"\s*(-?[0-9]{1,18})(\.0*)?\s*")


def token_ids(value: object) -> list[int]:
    """The ids in a config's `eos_token_id`, which is one id, a list, or null. A negative id stands for none."""
    return [index for index in map(_as_id, _listed(value)) if index is not None and index >= 0]


def check_stop_ids(value: object, file: str) -> Iterator[Problem]:
    """Refuses what is no id at all, since generation would not stop there."""
    stated = [item for item in _listed(value) if item is not None]
    if unusable := [item for item in stated if _as_id(item) is None]:
        message = f"`eos_token_id` in `{file}` holds {str(unusable[0])[:60]!r}, which is not a token's id"
        raise refusal("bad-token-id", message, "write the token's id there, as a whole number")
    if any(type(item) is not int for item in stated):
        message = f"`eos_token_id` in `{file}` is not written in whole numbers"
        yield Problem("bad-token-id", message, f"write it as {token_ids(value)}, which every loader reads")


def with_whole_ids(config: Mapping[str, Any]) -> dict[str, Any]:
    """A copy, with every id as an integer."""
    result = dict(config)
    for key, value in config.items():
        if isinstance(value, dict) and key.endswith("_config"):
            result[key] = with_whole_ids(value)
        elif _ID_KEY.fullmatch(key) and None not in (ids := list(map(_as_id, _listed(value)))):
            result[key] = ids if isinstance(value, list) else ids[0]
    return result


def _listed(value: object) -> list[object]:
    return value if isinstance(value, list) else [value]


def _as_id(value: object) -> int | None:
    match = isinstance(value, int | float | str) and _WHOLE_NUMBER.fullmatch(str(value))
    return int(match[1]) if match else None
