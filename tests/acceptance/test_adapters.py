"""Adapters on downloaded models, and merged folders in the stack that wrote their bases."""

import json
import subprocess
import sys
import sysconfig
import venv

import pytest
import torch
import transformers as tf
from huggingface_hub import snapshot_download

from qconvert.commands.merge import merge
from tests.adapters.lab import adapt, load_whole, logits
from tests.support.references import CACHE, GOLDEN, relative_error

OLD = GOLDEN / "adapters" / "transformers-4.51.3-peft-0.15.2"
IDS = torch.tensor([[13959, 1566, 12, 2968, 10, 37, 629, 19, 1627, 5, 1]])
LOAD_IN_OLD_STACK = """
import json, sys, torch, transformers as tf
from safetensors.torch import load_file
assert tf.__version__ == "4.51.3"
results = {}
for folder, expected in zip(sys.argv[1::2], sys.argv[2::2]):
    model_class = getattr(tf, tf.AutoConfig.from_pretrained(folder).architectures[0])
    model, report = model_class.from_pretrained(folder, output_loading_info=True, attn_implementation="eager")
    inputs = load_file(expected)
    want = inputs.pop("logits")
    error = (model(**inputs).logits - want).norm() / want.norm()
    results[folder] = [sum(report.values(), []), error.item()]
print(json.dumps(results))
"""


@pytest.mark.parametrize(
    ("repository", "model_class", "options"),
    [
        ("google/flan-t5-small", "T5ForConditionalGeneration", {"target_modules": "all-linear"}),
        ("google/flan-t5-small", "T5ForConditionalGeneration", {"target_modules": ["v", "lm_head"], "use_dora": True}),
        ("openai-community/gpt2", "GPT2LMHeadModel", {"target_modules": ["c_attn", "c_proj", "wte"]}),
        ("openai-community/gpt2", "GPT2ForSequenceClassification", {"task_type": "SEQ_CLS"}),
        ("google-bert/bert-base-uncased", "BertForSequenceClassification", {"task_type": "SEQ_CLS", "bias": "all"}),
    ],
)
def test_downloaded_model(tmp_path, repository, model_class, options):
    base = snapshot_download(repository, allow_patterns=["config.json", "model.safetensors"])
    trained = adapt(getattr(tf, model_class).from_pretrained(base, dtype=torch.float32), tmp_path / "a", **options)
    merge(base=base, adapters=[tmp_path / "a"], output=tmp_path / "merged", dtype="f32")
    inputs = {"input_ids": IDS} | ({"decoder_input_ids": IDS[:, :5]} if "t5" in repository else {})
    want = logits(trained, inputs)
    error = relative_error(logits(load_whole(tmp_path / "merged"), inputs), want)
    print(f"{repository} {options}: {error:.1e}")
    assert error < 1e-4
    with trained.disable_adapter():
        assert relative_error(logits(trained, inputs), want) > 1e-2


def old_python():
    """transformers 4.51 in an environment of its own, which borrows torch from this one."""
    home = CACHE / "transformers-4.51"
    python = home / ("Scripts" if sys.platform == "win32" else "bin") / "python"
    link = sysconfig.get_path("purelib", vars={"base": home}) + "/borrowed.pth"
    if not (home / "complete").exists():
        venv.create(home, clear=True, with_pip=True)
        subprocess.run([python, "-m", "pip", "install", "-q", "--no-compile", "transformers==4.51.3"], check=True)
        with open(link, "w", encoding="utf-8") as file:
            file.write(sysconfig.get_path("purelib"))
        (home / "complete").touch()
    return python


def test_merged_folders_load_in_the_older_stack(tmp_path):
    adapters, arguments = sorted(path.parent for path in OLD.glob("*/adapter_config.json")), []
    for adapter in adapters:
        base = OLD / adapter.name.partition("-")[0]
        merge(base=base, adapters=[adapter], output=tmp_path / adapter.name, dtype="f32")
        arguments += [tmp_path / adapter.name, adapter / "expected.safetensors"]
    done = subprocess.run([old_python(), "-c", LOAD_IN_OLD_STACK, *arguments], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    results = json.loads(done.stdout.splitlines()[-1])
    print(f"worst of {len(results)}: {max(error for _, error in results.values()):.1e}")
    assert len(results) == len(adapters) > 0
    assert {folder: result for folder, result in results.items() if result[0] or not result[1] < 1e-4} == {}
