"""Changing a JSON text so that it stays JSON. Random bytes would seldom get past the C parser to our own code."""

import json
from collections.abc import Iterator
from random import Random
from typing import Any

_ODD = (
    None, True, False, 0, 1, -1, 2, 3, 7, 32, 255, 2**31, 2**32, 2**63, 2**64, 10**400, 0.0, 0.5, -0.5, 1e300,
    float("inf"), float("nan"), "", "a", "0", "1e-5", "..", "../a", "/", "\0", "\x1b[2J", "\ud800", "é", "(", "{{",
    "a" * 300, [], [[]], [None], [0], [-1], [1, 2], [""], ["a"], [{}], {}, {"a": None}, {"a": 1}, {"a": {}},
)  # fmt: skip
_FIRST_ITEMS = 4  # of a long list or a vocabulary, which would otherwise take nearly every mutation


def _slots(value: Any) -> Iterator[tuple[Any, Any]]:
    """Each container in `value` with each of its keys."""
    if isinstance(value, dict | list):
        keys = list(value) if isinstance(value, dict) else list(range(len(value)))
        is_long = len(keys) > (64 if isinstance(value, dict) else _FIRST_ITEMS)
        for key in keys[:_FIRST_ITEMS] if is_long else keys:
            yield value, key
            yield from _slots(value[key])


def mutate_json(data: bytes, random: Random, words: list[str]) -> bytes | None:
    """`words` are used as keys and as values. None if `data` holds no JSON with something to change."""
    try:
        document = json.loads(data)
        slots = list(_slots(document))
    except (ValueError, RecursionError):
        return None
    if not slots:
        return None
    container, key = random.choice(slots)
    value, (other, other_key) = container[key], random.choice(slots)
    near = [value + 1, value - 1, value * 2, value // 2, -value] if type(value) is int else words
    fresh = json.loads(json.dumps(random.choice(random.choice([_ODD, _ODD, near, words, [other[other_key], [value]]]))))
    action = random.randrange(7)
    if action == 0:
        del container[key]
    elif action == 6 and isinstance(value, list):
        value.reverse()  # a shape of the same size
    elif action > 2:
        container[key] = fresh
    elif isinstance(container, list):
        container.insert(key, fresh)
    else:
        container[random.choice(words)] = fresh
    return json.dumps(document).encode()
