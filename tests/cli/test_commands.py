import ast
import inspect
import json
import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

import qconvert
from qconvert.cli import commands
from tests.support.command_line import INPUTS, OUTPUTS, invoke, spawn
from tests.support.references import ROOT
from tests.support.trees import snapshot

COMMANDS = ["merge", "dequantize", "gguf", "ollama", "verify", "inspect", "diff"]


@pytest.mark.parametrize("name", COMMANDS)
def test_every_keyword_has_a_flag_and_every_flag_a_keyword(name):
    flags = {parameter.name for parameter in commands.qconvert.commands[name].params} - {"as_json", "quiet"}
    function = set(inspect.signature(getattr(qconvert, name)).parameters)
    assert flags == function - {"progress"}
    assert ("progress" in function) == ("threads" in flags)


@pytest.mark.parametrize("name", [None, *COMMANDS])
def test_the_examples_in_help_parse(name):
    examples = re.findall(r"^ +qconvert (.*)", invoke(*filter(None, [name, "--help"])).out, re.MULTILINE)
    assert len(examples) >= 2
    for command, *arguments in map(shlex.split, examples):
        commands.qconvert.commands[command].make_context(command, arguments)


def test_the_manual_names_every_flag():
    manual = (ROOT / "docs" / "cli.md").read_text("utf-8")
    flags = {flag for command in commands.qconvert.commands.values() for p in command.params for flag in p.opts}
    assert [flag for flag in flags if flag.startswith("-") and not re.search(rf"`{flag}[` ]", manual)] == []


def test_help_imports_nothing_heavy():
    run = spawn("gguf", "--help", PYTHONPROFILEIMPORTTIME="1")
    imported = set(re.findall(r"\| +(\w+)", run.err))
    assert run.status == 0 and "click" in imported
    assert not imported & {"numpy", "numba", "gguf", "jinja2", "huggingface_hub", "torch", "logging"}


def test_the_lazy_api_is_the_typed_one():
    tree = ast.parse(Path(qconvert.__file__).read_text("utf-8"))
    imports = [node for node in ast.walk(tree) if isinstance(node, ast.ImportFrom) and "qconvert" in node.module]
    typed = {alias.name: node.module for node in imports for alias in node.names if alias.name != "VERSION"}
    assert {name: getattr(qconvert, name).__module__ for name in qconvert.__all__} == typed
    assert set(typed) < set(dir(qconvert)) and not hasattr(qconvert, "convert")


def test_the_api_prints_nothing(home, capfd):
    report = qconvert.gguf("adapter", base="base", output="a.gguf")
    assert qconvert.verify(report.output).ok
    with pytest.raises(qconvert.Refusal):
        qconvert.merge("./nowhere")
    assert capfd.readouterr() == ("", "")


@pytest.mark.parametrize("command", OUTPUTS)
def test_each_output_is_summed_up_and_verifies(home, command):
    run = invoke(command, *INPUTS, "-o", OUTPUTS[command])
    assert run.status == 0 and run.out.startswith(f"wrote `{OUTPUTS[command]}`: ")
    assert re.search(r"^  base +base\n  adapter +adapter$", run.out, re.MULTILINE)
    kept = re.search(r"update kept +(\S+) (.*)", run.out)
    assert 0.95 < float(kept[1]) < 1.05
    assert ("quantizing still adds its own error" in kept[2]) == (command != "merge")
    run = invoke("verify", OUTPUTS[command], *INPUTS)
    assert run.status == 0 and "merged, over 14 tensors" in run.out and run.out.endswith("\nok: no fault found\n")


def test_a_dry_run_prints_the_plan_that_a_run_then_writes(home):
    before = snapshot(home)
    assert invoke("gguf", *INPUTS, "--dry-run").out.startswith("would write `")
    plan = json.loads(invoke("gguf", *INPUTS, "--outtype", "Q4_K", "--dry-run", "--json").out)
    assert snapshot(home) == before
    assert {"name", "type", "shape", "bytes"} <= plan["tensors"][0].keys()
    run = invoke("gguf", *INPUTS, "--outtype", "q4_k_m", "--quiet")
    assert (run.out, run.err) == (plan["output"] + "\n", "")
    assert os.path.getsize(plan["output"]) == plan["bytes"]


@pytest.mark.parametrize(
    ("typed", "passed"),
    [
        ("", {}),
        ("--no-keep-update --pure", {"keep_update": False, "pure": True}),
        (
            "m --lora a --adapter b --outfile o -t 3",
            {"model": "m", "adapters": ("a", "b"), "output": "o", "threads": 3},
        ),
        ("--weight -0.5 --weight 2", {"weights": (-0.5, 2.0)}),
    ],
)
def test_only_what_was_typed_reaches_the_function(monkeypatch, typed, passed):
    calls = []
    monkeypatch.setattr("qconvert.commands.gguf.gguf", lambda progress, **given: calls.append(given))
    assert invoke("gguf", "--json", *typed.split()).status == 0
    assert calls == [passed]


def test_a_fault_is_status_1_and_a_result(home):
    run = invoke("verify", "base")
    assert (run.status, run.err) == (1, "") and "error[still-packed]" in run.out and "\nfailed: " in run.out
    report = json.loads(invoke("verify", "base", "--json").out)
    assert (report["ok"], report["update_kept"]) == (False, None)
    assert {"check", "severity", "message", "hint"} <= report["findings"][0].keys()


def test_a_difference_is_status_1(home):
    assert invoke("merge", *INPUTS, "-o", "out").status == 0
    same, different = invoke("diff", "out", "out"), invoke("diff", "base", "out")
    assert same.status == 0 and same.out.startswith("`out` and `out` are the same")
    assert different.status == 1 and re.search(
        r"`model.layers.0.mlp.up_proj.weight` \(.*\): relative RMS", different.out
    )


def test_inspect_shows_a_model_and_an_adapter(home):
    model, adapter = invoke("inspect", "base", "--context", "1000").out, invoke("inspect", "adapter").out
    assert re.search(r"family +llama", model) and "q4_k_m" in model and "with 1,000 tokens" in model
    assert re.search(r"rank +\d", adapter) and "up_proj" in adapter


def test_a_refusal_is_status_2_and_a_diagnostic(home):
    run = invoke("gguf", *INPUTS, "--outtype", "q9")
    assert (run.status, run.out) == (2, "") and run.err.startswith("error[outtype]: `q9`") and "\n\nhint: " in run.err
    assert json.loads(invoke("gguf", *INPUTS, "--outtype", "q9", "--json").out)["findings"][0]["check"] == "outtype"
    assert invoke("merge", "--threads", "0").status == 2


@pytest.mark.parametrize("command", COMMANDS)
@pytest.mark.parametrize("path", ["./nowhere", "./" + "x" * 300, "base/config.json/x", "empty", "notes.txt"])
def test_a_bad_path_gets_a_message(home, command, path):
    (home / "empty").mkdir()
    (home / "notes.txt").write_text("hello")
    run = invoke(command, *[path] * (1 + (command == "diff")))
    assert run.status in ((1, 2) if command == "verify" else (2,)) and "error[" in run.out + run.err


def test_names_in_a_model_cannot_drive_the_terminal(home):
    path = home / "adapter" / "adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"base_model_name_or_path": "./\x1b[2J\x9b\nok: fine"}))
    for command in ("inspect", "merge"):
        run = invoke(command, "adapter")
        assert "\\x1b[2J\\x9b\\nok" in run.out + run.err
        assert all(line.isprintable() for line in (run.out + run.err).split("\n"))


@pytest.mark.parametrize("command", OUTPUTS)
def test_odd_paths_in_a_c_locale(home, command):
    for name in ("base", "adapter"):
        (home / name).rename(home / f"mon {name} [é] 模型")
    inputs = ["mon adapter [é] 模型", "--base", "mon base [é] 模型"]
    run = spawn(command, *inputs, LC_ALL="C", PYTHONUTF8="0", PYTHONCOERCECLOCALE="0")
    assert run.status == 0, run.err
    (output,) = (path.name for path in home.iterdir() if path.name not in inputs)
    assert output.startswith(inputs[0]) and invoke("verify", output, "--adapter", *inputs).status == 0


def test_a_closed_pipe_is_no_failure(home):
    command = [sys.executable, "-m", "qconvert", "inspect", "base", "--json"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        process.stdout.close()
        assert (process.stderr.read(), process.wait()) == (b"", 0)


@pytest.mark.parametrize(
    ("words", "expected"),
    [("gg", ["plain,gguf"]), ("gguf --outtype Q5_K", ["plain,q5_k_m", "plain,q5_k_s"]), ("merge --base x", ["file,x"])],
)
def test_completion(words, expected):
    assert "_QCONVERT_COMPLETE=zsh_complete" in invoke("completion", "zsh").out
    run = spawn(_QCONVERT_COMPLETE="bash_complete", COMP_WORDS=f"qconvert {words}", COMP_CWORD=str(len(words.split())))
    assert run.out.split() == expected
