import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from peft.utils.other import get_pattern_key

from qconvert.adapters import patterns
from qconvert.adapters.patterns import Patterns
from qconvert.base.errors import Refusal

NAMES = st.lists(st.sampled_from(["a", "b", "a_b", "1", "11"]), min_size=1, max_size=4).map(".".join)
KEYS = st.tuples(st.sampled_from(["", "^", ".*", "(a|b)."]), NAMES, st.sampled_from(["", "$", r"\d", "."])).map("".join)


@settings(max_examples=400)
@given(st.lists(KEYS, max_size=5), NAMES)
def test_the_same_key_wins_as_in_peft(keys, name):
    values = {key: position for position, key in enumerate(keys)}
    assert Patterns("rank_pattern", values).get(name, -1) == values.get(get_pattern_key(values, name), -1)


def test_a_key_for_each_of_many_modules():
    values = {f"model.layers.{index // 300}.mlp.experts.{index % 300}.up_proj": index for index in range(15_000)}
    table = Patterns("rank_pattern", values)
    assert all(table.get(name, -1) == index for name, index in values.items())


def test_endless_backtracking_is_refused(monkeypatch):
    monkeypatch.setattr(patterns, "SECONDS", 0.05)
    with pytest.raises(Refusal, match="takes too long"):
        Patterns("alpha_pattern", {r"(\w|\w\w|.)*(?<=x)": 1}).get("model.layers.10.self_attn.q_proj" * 3, 0)


@pytest.mark.parametrize("key", ["((a{999}){999}){999}", "a|" * 5000, "(" * 900 + ")" * 900])
def test_huge_expressions_are_refused(key):
    with pytest.raises(Refusal, match="alpha_pattern"):
        Patterns("alpha_pattern", {key: 1})
