import inspect
import json
import os
import sys
import warnings
from pathlib import Path

import click
import pytest

import qconvert
from qconvert.base.warning import warn
from qconvert.cli import commands
from qconvert.commands import merge
from tests.support.command_line import copy_inputs, fork, forks, invoke

FUNCTIONS = ["merge", "dequantize", "gguf", "ollama", "verify", "inspect", "diff"]


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    monkeypatch.chdir(copy_inputs(tmp_path))


@pytest.mark.parametrize("name", FUNCTIONS)
def test_parameters_are_named_typed_and_those_of_the_command(name):
    parameters = inspect.signature(getattr(qconvert, name)).parameters
    assert all(p.kind != p.VAR_KEYWORD and p.annotation is not p.empty for p in parameters.values())
    flags = {option.name for option in commands.qconvert.commands[name].params}
    assert flags - {"as_json", "quiet"} == parameters.keys() - {"progress"}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_every_flag_is_a_keyword(name):
    """An unknown keyword is the first thing to be noticed, so those before it were accepted."""
    options = [option for option in commands.qconvert.commands[name].params if isinstance(option, click.Option)]
    spellings = [flag for option in options for flag in option.opts + option.secondary_opts if flag.startswith("--")]
    for flag in spellings:
        with pytest.raises(TypeError, match="no parameter `last`"):
            getattr(qconvert, name)(**{flag[2:].replace("-", "_"): False, "last": 1})


@pytest.mark.parametrize("spelling", ["adapter", "lora", "adapters"])
def test_an_adapter_arrives_under_each_spelling(spelling):
    report = qconvert.gguf(base="base", outfile="out.gguf", outtype="f32", weight=0.5, **{spelling: Path("adapter")})
    assert (report.output, report.adapters) == ("out.gguf", ["adapter"])
    assert qconvert.verify("out.gguf", base="base", weight=0.5, **{spelling: "adapter"}).ok
    whole = qconvert.verify("out.gguf", base="base", **{spelling: "adapter"})
    assert not whole.ok and whole.update_kept == pytest.approx(0.5, abs=1e-3)


@pytest.mark.parametrize("declined", [True, False])
def test_a_negative_flag_is_turned_round(declined):
    qconvert.merge("adapter", base="base", output="out", no_keep_update=declined)
    assert Path("out/qconvert.update").exists() != declined


def test_one_text_is_one_item_and_not_its_letters():
    report = qconvert.gguf("base", dry_run=True, tensor_type="ffn_up=q4_0")
    assert {tensor.type for tensor in report.tensors if "ffn_up" in tensor.name} == {"Q4_0"}


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"dryrun": True}, "did you mean `dry_run`"),
        ({"quantization_method": "q4_k_m"}, "no parameter `quantization_method`"),
        ({"no_force": True}, "no parameter `no_force`"),
        ({"adapter": "adapter", "adapters": ["adapter"]}, "twice"),
        ({"force": "false"}, "True or False"),
        ({"adapter": "adapter", "weight": "0.5"}, "`weights` cannot be of type str"),
        ({"adapters": {"adapter": 0.5}}, "`adapters` cannot be of type dict"),
        ({"progress": True}, "ProgressBar"),
        ({"pre_tokenizer": ["qwen2"]}, "`pre_tokenizer` cannot be of type list"),
        ({"output": 3}, "`output` cannot be of type int"),
    ],
)
def test_a_slip_raises_and_writes_nothing(keywords, message):
    with pytest.raises(TypeError, match=message):
        qconvert.gguf("base", **keywords)
    assert sorted(os.listdir()) == ["adapter", "base"]


@pytest.mark.parametrize("threads", [-1, 0, 1.5, "2", 1 << 20])
@pytest.mark.parametrize("name", ["merge", "gguf", "ollama", "verify"])
def test_a_bad_thread_count_is_refused(name, threads):
    with pytest.raises(qconvert.Refusal, match="number of threads"):
        getattr(qconvert, name)("base", threads=threads)


@pytest.mark.parametrize("kind", [str, Path])
def test_a_tilde_is_the_home_folder(kind, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("USERPROFILE", str(tmp_path))
    (tmp_path / "elsewhere").mkdir()
    monkeypatch.chdir("elsewhere")
    qconvert.gguf(base=kind("~/base"), adapter=kind("~/adapter"), output=kind("~/out.gguf"))
    assert (tmp_path / "out.gguf").is_file() and not os.listdir()
    assert qconvert.verify(kind("~/out.gguf"), quick=True).ok


@forks
def test_arguments_stay_as_typed_on_windows(monkeypatch):
    monkeypatch.setenv("NAME", "expanded")

    def pretend():
        click.core.os = type(sys)("os")
        vars(click.core.os).update(vars(os), name="nt")

    run = fork("gguf", "base", "-o", "$NAME.gguf", "--dry-run", "-q", before=pretend)
    assert run.out == "$NAME.gguf\n"


@pytest.fixture
def worried(monkeypatch):
    """`merge` meets the same worry twice."""
    open_model = merge.open_model

    def open_with_worry(*arguments):
        warn("look at this")
        warn("look at this")
        return open_model(*arguments)

    monkeypatch.setattr(merge, "open_model", open_with_worry)


def test_a_warning_reaches_python_once_and_the_report(worried):
    with pytest.warns(qconvert.ConversionWarning) as caught:
        report = qconvert.merge("adapter", base="base", dry_run=True)
    assert [str(warning.message) for warning in caught] == report.warnings == ["look at this"]


def test_a_warning_made_an_error_stops_the_job(worried):
    with warnings.catch_warnings(), pytest.raises(qconvert.ConversionWarning):
        warnings.simplefilter("error", qconvert.ConversionWarning)
        qconvert.merge("adapter", base="base", output="out")
    assert not Path("out").exists()


def test_a_warning_shows_when_quiet_and_in_json(worried):
    quiet = invoke("merge", "adapter", "--base", "base", "-o", "out", "--dry-run", "-q")
    assert (quiet.status, quiet.out, quiet.err) == (0, "out\n", "warning: look at this\n")
    as_json = invoke("merge", "adapter", "--base", "base", "--dry-run", "--json")
    assert json.loads(as_json.out)["warnings"] == ["look at this"]
