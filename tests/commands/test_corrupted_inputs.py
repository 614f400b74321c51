"""A short, seeded run of each fuzz target. `scripts/acceptance` runs them under atheris."""

from contextlib import suppress
from functools import cache
from random import Random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from qconvert.base.errors import Refusal
from scripts.fuzz.mutate import mutate_json
from scripts.fuzz.targets import TARGETS

# Each replaces a few bytes somewhere, or with a long reach cuts the file short.
EDITS = st.lists(st.tuples(st.floats(0, 1), st.sampled_from([0, 1, 1, 4, 10**6]), st.binary(max_size=4)), max_size=3)


@cache
def seeds(name):
    return TARGETS[name].seeds()


@pytest.mark.parametrize("name", TARGETS)
def test_a_seed_is_accepted(name, tmp_path):
    """Otherwise the fuzzer would only ever reach the first check."""
    accepted = 0
    for seed in seeds(name):
        with suppress(Refusal):
            TARGETS[name].parse(seed, tmp_path)
            accepted += 1
    assert accepted >= (1 if name in ("gguf", "modelfile") else len(seeds(name)))


@pytest.mark.parametrize("name", TARGETS)
def test_a_corrupted_input_is_read_or_refused(name, tmp_path):
    @settings(max_examples=100)
    @given(st.sampled_from(seeds(name)), EDITS, st.integers())
    def check(data, edits, number):
        if TARGETS[name].is_json and number % 4:
            data, edits = mutate_json(data, Random(number), ["shape", "dtype", "type"]) or data, []
        for place, length, text in edits:
            start = int(place * len(data))
            data = data[:start] + text + data[start + length :]
        try:
            TARGETS[name].parse(data, tmp_path)
        except Refusal as refused:
            assert all(problem.check and problem.message for problem in refused.problems)

    check()
