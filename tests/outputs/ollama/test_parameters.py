import pytest

from qconvert.base.errors import Refusal
from qconvert.outputs.ollama import parameters


def settled(generation, stops=(), own=None):
    return parameters.for_api(parameters.settle(generation, stops, parameters.parse(own)))


@pytest.mark.parametrize(
    ("generation", "want"),
    [
        ({}, {}),
        ({"do_sample": True, "top_k": 64, "top_p": 0.95}, {"temperature": 1, "top_k": 64, "top_p": 0.95}),
        ({"do_sample": False, "temperature": 0.6}, {"temperature": 0}),
        ({"temperature": 0.15, "top_k": None, "min_p": "x"}, {"temperature": 0.15}),
        ({"top_k": 1_000_000.0, "top_p": float("nan")}, {"top_k": 1_000_000}),
        ({"repetition_penalty": 1.05}, {"repeat_penalty": 1.05}),
    ],
)
def test_sampling_follows_the_generation_config(generation, want):
    assert settled(generation) == {"repeat_penalty": 1} | want


def test_the_users_values_replace_the_models_and_stops_add_up():
    own = ["Temperature=0.2", "num-ctx = 8192", "stop= a=b ", "stop=<e>", "use_mmap=False"]
    want = {"temperature": 0.2, "repeat_penalty": 1, "num_ctx": 8192, "stop": ["<e>", " a=b "], "use_mmap": False}
    assert settled({"temperature": 0.7}, ["<e>"], own) == want
    assert settled({}, own={"stop": ["a", "b"], "seed": 3}) == {"repeat_penalty": 1, "stop": ["a", "b"], "seed": 3}


@pytest.mark.parametrize(
    ("given", "says"),
    [
        ("temprature=1", "did you mean `temperature=VALUE`"),
        ("num_ctx=8k", "expected a whole number"),
        ("top_p=nan", "expected a number"),
        ("temperature=1\nFROM x", "expected a number"),
        ("stop", "`stop=VALUE`"),
    ],
)
def test_what_ollama_would_reject_is_refused(given, says):
    with pytest.raises(Refusal) as refused:
        parameters.parse([given])
    assert says in str(refused.value)
