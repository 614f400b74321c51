"""An update that would go in twice. The adapters are really trained, from one seed, on a small model."""

import json
import shutil
from pathlib import Path

import numpy as np
import peft
import pytest
import torch
import transformers
from safetensors.numpy import load_file, save_file

import qconvert
from qconvert.adapters.update_file import recall_update
from qconvert.base.errors import Refusal
from qconvert.base.warning import ConversionWarning
from qconvert.commands.inputs import Inputs, open_model
from tests.support.references import GOLDEN

pytestmark = pytest.mark.filterwarnings("error::qconvert.ConversionWarning", "ignore:.*no tokenizer files")

QUERY = "model.layers.0.self_attn.q_proj.weight"
RELEASED = GOLDEN / "released-4384088"


def train(model, task, steps, shared_tokens=0):
    """The first `shared_tokens` of each row are task 1's, as a chat format is shared between data sets."""
    ids, shared = (torch.randint(96, (4, 16), generator=torch.Generator().manual_seed(seed)) for seed in (task, 1))
    ids[:, :shared_tokens] = shared[:, :shared_tokens]
    optimizer = torch.optim.Adam([weight for weight in model.parameters() if weight.requires_grad], 1e-3)
    with torch.enable_grad():
        for _ in range(steps):
            model(ids, labels=ids).loss.backward()
            optimizer.step()
            optimizer.zero_grad()


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    root = tmp_path_factory.mktemp("trained")
    sizes = transformers.LlamaConfig(
        vocab_size=96, hidden_size=64, intermediate_size=128, num_hidden_layers=2, num_attention_heads=2
    )
    torch.manual_seed(0)
    transformers.LlamaForCausalLM(sizes).save_pretrained(root / "base")

    def start():
        torch.manual_seed(42)
        base = transformers.AutoModelForCausalLM.from_pretrained(root / "base")
        return peft.get_peft_model(base, peft.LoraConfig(r=4, target_modules="all-linear"))

    model = start()
    for name, task, steps in (("early", 1, 3), ("sft", 1, 27), ("dpo", 2, 15)):
        train(model, task, steps)
        model.save_pretrained(root / name)
    model.merge_and_unload().save_pretrained(root / "by-peft")
    model = start()
    train(model, 3, 30)
    model.save_pretrained(root / "stranger")
    model = start()
    train(model, 4, 30, shared_tokens=15)
    model.save_pretrained(root / "cousin")
    model = peft.PeftModel.from_pretrained(start().unload(), root / "sft")
    model.merge_and_unload().save_pretrained(root / "sft-by-peft")
    return root


@pytest.fixture(autouse=True)
def folders(trained, tmp_path, monkeypatch):
    shutil.copytree(trained, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)


def update(*adapters, **inputs):
    base = open_model("base", Inputs()).tensors[QUERY].array()
    return open_model(None, Inputs(adapters=adapters, **inputs)).tensors[QUERY].array() - base


def name_base(adapter, name):
    path = Path(adapter, "adapter_config.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | {"base_model_name_or_path": name}))


@pytest.mark.parametrize("pair", [("sft", "dpo"), ("dpo", "sft"), ("early", "sft"), ("early", "stranger", "dpo")])
def test_an_adapter_and_its_continuation(pair):
    with pytest.raises(Refusal, match=f"`{pair[0]}` and `{pair[-1]}` share an update"):
        update(*pair)


@pytest.mark.parametrize(
    ("adapters", "weights"),
    [
        (("sft", "stranger"), None),
        (("early", "stranger"), None),
        (("sft", "dpo"), [0.5, 0.5]),
        (("early", "sft", "dpo"), [0.33, 0.33, 0.34]),
        (("sft", "dpo"), [-0.5, 1.5]),
    ],
)
def test_strangers_with_one_seed_and_averages_are_healthy(adapters, weights):
    expected = sum(weight * update(name) for name, weight in zip(adapters, weights or [1, 1], strict=True))
    np.testing.assert_allclose(update(*adapters, weights=weights), expected, atol=1e-7)


@pytest.mark.parametrize("base", [None, "merged", "sft-by-peft"])
def test_a_separate_run_that_learned_much_the_same_gets_a_warning(base):
    qconvert.merge("sft", output="merged")
    adapters = ["cousin"] if base else ["sft", "cousin"]
    with pytest.warns(ConversionWarning, match="harmless in separate runs"):
        both = update(*adapters, base=base)
    np.testing.assert_allclose(both, update("sft") + update("cousin"), atol=1e-7)


def test_an_adapter_that_names_the_merged_folder_was_trained_on_it():
    expected = update("sft") + update("dpo")
    qconvert.merge("sft", output="merged")
    name_base("dpo", "merged")
    np.testing.assert_allclose(update("dpo"), expected, atol=1e-7)


def test_a_16_bit_merge_that_rounded_most_of_the_update_away():
    load = transformers.AutoModelForCausalLM.from_pretrained
    load("base", dtype=torch.bfloat16).save_pretrained("half")
    factors = load_file("sft/adapter_model.safetensors")
    save_file({key: value / 8 for key, value in factors.items()}, "sft/adapter_model.safetensors")
    name_base("sft", "half")
    peft.PeftModel.from_pretrained(load("half"), "sft").merge_and_unload().save_pretrained("rounded")
    with pytest.raises(Refusal, match="by the update of `sft`"):
        update("sft", base="rounded")


def test_equal_factors_on_different_modules_are_healthy():
    factors = {key: value for key, value in load_file("sft/adapter_model.safetensors").items() if "q_proj" in key}
    for module in ("q_proj", "o_proj"):
        config = peft.LoraConfig(r=4, target_modules=[module], base_model_name_or_path="base")
        config.save_pretrained(module)
        renamed = {key.replace("q_proj", module): value for key, value in factors.items()}
        save_file(renamed, f"{module}/adapter_model.safetensors")
    np.testing.assert_array_equal(update("q_proj", "o_proj"), update("sft"))


def test_weights_that_were_given_get_a_warning():
    with pytest.warns(ConversionWarning, match="goes in 1.5 times"):
        update("early", "sft", "dpo", weights=[0.5] * 3)


@pytest.mark.parametrize("later", ["run", "run/checkpoint-900"])
def test_checkpoints_of_one_run_however_far_apart(later):
    shutil.copytree("stranger", later)
    shutil.copytree("early", "run/checkpoint-1")
    with pytest.raises(Refusal, match="checkpoints of the same run"):
        update("run/checkpoint-1", later)


def test_a_later_checkpoint_on_a_folder_with_the_earlier_one():
    qconvert.merge("sft", output="merged")
    for adapter in ("dpo", "stranger"):
        name_base(adapter, "/gone")
    with pytest.raises(Refusal, match="`merged` has `sft` merged in, whose update `dpo` continues"):
        update("dpo", base="merged")
    np.testing.assert_allclose(
        update("stranger", base="merged"), update("sft") + update("stranger", base="base"), atol=1e-7
    )


@pytest.mark.parametrize("adapter", ["dpo", "sft"])
def test_a_merge_by_another_tool_beside_the_original(adapter):
    with pytest.raises(Refusal, match=r"`by-peft` differs from .* by the update of"):
        update(adapter, base="by-peft")
    np.testing.assert_allclose(update("stranger", base="by-peft"), update("dpo") + update("stranger"), atol=1e-7)


@pytest.mark.parametrize(
    ("base", "adapter"),
    [
        ("epoch_0", "epoch_0"),
        ("epoch_0", "sft"),
        ("dpo/merged", "dpo"),
        ("dpo/final_merged_checkpoint", "dpo"),
        ("run/merged", "run/checkpoint-5"),
        ("dpo-merged", "dpo"),
    ],
)
def test_a_merge_by_another_tool_with_no_original(base, adapter):
    for folder in ("epoch_0", "run/checkpoint-5"):
        shutil.copytree("dpo", folder)
    shutil.copytree("by-peft", base, dirs_exist_ok=True)
    name_base(adapter, None)
    with pytest.raises(Refusal, match="already merged in"):
        update(adapter, base=base)


def test_the_comparison_with_the_named_base_gives_no_warnings_of_its_own():
    expected = update("sft")
    shutil.copytree("base", "short")
    config = json.loads(Path("short/config.json").read_text())
    Path("short/config.json").write_text(json.dumps(config | {"max_position_embeddings": 64}))
    Path("sft/tokenizer_config.json").write_text(json.dumps({"model_max_length": 128}))
    name_base("sft", "short")
    with pytest.warns(ConversionWarning, match="RoPE"):
        update("sft")
    np.testing.assert_array_equal(update("sft", base="base"), expected)


def test_an_adapter_saved_into_its_own_base_is_healthy():
    expected = update("sft")
    for source in ("base", "sft"):
        shutil.copytree(source, "both", dirs_exist_ok=True)
    np.testing.assert_array_equal(update("both", base="both"), expected)
    name_base("both", "both")
    np.testing.assert_array_equal(update("both", base="both"), expected)


def test_a_folder_of_the_released_version_opens_whole():
    base, adapter = GOLDEN / "tiny" / "base", GOLDEN / "tiny" / "adapter"
    recalled = recall_update(open_model(RELEASED, Inputs()))
    assert (recalled.notes, sum(bool(tensor.parts) for tensor in recalled.tensors.values())) == ((), 14)
    assert qconvert.verify(RELEASED, base=base, adapters=[adapter]).merge.verdict == "merged"
    with pytest.raises(Refusal, match="already merged into"):
        open_model(RELEASED, Inputs(adapters=[adapter]))
