"""The package as users get it: built from the committed tree, and installed outside the checkout."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.command_line import INPUTS, copy_inputs
from tests.support.references import ROOT, missing

OUTPUTS = {"merge": "merged", "gguf": "model.gguf", "ollama": "bundle"}
PROJECT = (ROOT / "pyproject.toml").read_text("utf-8")
VERSIONS = re.findall(r"Python :: (3\.\d+)", PROJECT)
FLOORS = [
    pin.replace(">=", "==") for pin in re.findall(r'"(\S+)"', re.search(r"(?s)dependencies = \[(.*?)]", PROJECT)[1])
]

LOAD_AND_TRAIN = """
import peft, torch, transformers
tokenizer = transformers.AutoTokenizer.from_pretrained("merged")
model, info = transformers.AutoModelForCausalLM.from_pretrained("merged", output_loading_info=True)
assert not info["missing_keys"] and not info["unexpected_keys"], info
model = peft.get_peft_model(model, peft.LoraConfig(target_modules=["q_proj"]))
ids = torch.tensor([tokenizer.encode("The keeper counts the boats.")])
loss = model(input_ids=ids, labels=ids).loss
loss.backward()
assert loss.isfinite()
"""


def run(*command, cwd=None, **variables):
    environment = {key: value for key, value in os.environ.items() if key not in ("PYTHONPATH", "CI")} | variables
    done = subprocess.run(command, cwd=cwd, env=environment, capture_output=True, encoding="utf-8")
    assert done.returncode == 0, done.stdout[-6000:] + done.stderr[-3000:]
    return done.stdout


def interpreter(version):
    found = [
        *sorted((Path.home() / ".pyenv/versions").glob(f"{version}.*/bin/python")),
        shutil.which(f"python{version}"),
    ]
    return found[0] or missing(f"Python {version} is not installed")


class Environment:
    def __init__(self, folder, python):
        run(python, "-m", "venv", folder)
        self.folder, self.python, self.qconvert = folder, folder / "bin/python", folder / "bin/qconvert"

    def install(self, *requirements):
        run(self.python, "-m", "pip", "install", "--quiet", "--no-compile", *requirements)

    def packages(self):
        listed = json.loads(run(self.python, "-m", "pip", "list", "--format", "json"))
        return {package["name"].lower(): package["version"] for package in listed}

    def convert(self, home, *wrapper, **variables):
        """Write all three outputs, and prove that each holds the adapter."""
        for command, output in OUTPUTS.items():
            run(*wrapper, self.qconvert, command, *INPUTS, "-o", output, "--force", cwd=home, **variables)
            assert (
                json.loads(run(self.qconvert, "verify", output, *INPUTS, "--json", cwd=home))["merge"]["verdict"]
                == "merged"
            )


@pytest.fixture
def environment(tmp_path):
    yield lambda python=sys.executable: Environment(tmp_path / "venv", python)
    shutil.rmtree(tmp_path / "venv", ignore_errors=True)


@pytest.fixture
def home(tmp_path):
    return copy_inputs(tmp_path / "home")


@pytest.fixture(scope="module")
def clone(tmp_path_factory):
    folder = tmp_path_factory.mktemp("clone")
    run("git", "clone", "--quiet", ROOT, folder)
    return folder


@pytest.fixture(scope="module")
def wheel(clone):
    run(sys.executable, "-m", "pip", "wheel", "--quiet", "--no-deps", "--wheel-dir", clone / "dist", clone)
    return next((clone / "dist").glob("*.whl"))


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_the_default_install_writes_all_three_outputs(environment, home, wheel, clone, source):
    installed = environment()
    installed.install(wheel if source == "wheel" else f"git+{clone.as_uri()}")
    assert not installed.packages().keys() & {"torch", "transformers", "protobuf"}
    assert list(installed.folder.glob("lib/*/site-packages/qconvert/py.typed"))
    installed.convert(home)


def test_the_oldest_dependencies_that_we_declare(environment, home, wheel):
    installed = environment(interpreter(VERSIONS[0]))
    installed.install(wheel, *FLOORS)
    installed.convert(home)


def test_a_read_only_install_with_no_home_to_cache_kernels_in(environment, home, wheel):
    installed = environment()
    installed.install(wheel)
    script = 'mount --bind "$0" "$0" && mount -o remount,ro,bind "$0" && exec "$@"'
    read_only = ["unshare", "--map-root-user", "--mount", "sh", "-c", script, installed.folder]
    nowhere = str(installed.folder / "home")
    installed.convert(home, *read_only, HOME=nowhere, XDG_CACHE_HOME=nowhere)


@pytest.mark.parametrize(
    "stack", [("transformers==4.51.3", "peft==0.15.2"), ("transformers>=5,<6", "peft")], ids=["4.51", "5"]
)
def test_a_training_stack_is_left_working(environment, home, wheel, stack):
    installed = environment()
    installed.install("torch==2.13.0")
    installed.install(*stack)
    before = installed.packages()
    installed.install(wheel)
    assert before.items() <= installed.packages().items()
    run(installed.python, "-m", "pip", "check")
    installed.convert(home)
    run(installed.python, "-c", LOAD_AND_TRAIN, cwd=home)


@pytest.mark.parametrize("version", [VERSIONS[0], VERSIONS[-1]])
def test_the_torch_free_tests_pass(environment, clone, tmp_path, version):
    installed = environment(interpreter(version))
    installed.install(f"{clone}[test]")
    arguments = [
        "-m",
        "pytest",
        "-q",
        "--tb=short",
        "-p",
        "tests.support.without_torch",
        "--basetemp",
        tmp_path / "tests",
    ]
    report = run(installed.python, *arguments, cwd=clone, QCONVERT_TEST_CACHE=str(tmp_path / "no references"))
    print(report.splitlines()[-1])
    assert int(re.search(r"(\d+) passed", report)[1]) > 300
