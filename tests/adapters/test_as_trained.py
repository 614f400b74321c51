"""The base as trained. Records are shaped as each trainer's source writes them; bitsandbytes gives the truth."""

import json
import shutil
import warnings
from functools import cache
from pathlib import Path

import numpy as np
import peft
import pytest
import torch
import transformers
from bitsandbytes.functional import dequantize_4bit, quantize_4bit

import qconvert
from qconvert.adapters import record
from qconvert.base.errors import Refusal
from qconvert.base.warning import ConversionWarning
from qconvert.commands.inputs import Inputs, open_model
from qconvert.core.packing import FOUR_BIT
from tests.support import tiny
from tests.support.folders import DOWN, UP, WEIGHTS, write_adapter, write_base

pytestmark = pytest.mark.filterwarnings("error::qconvert.ConversionWarning", "ignore:.*no tokenizer files")

NF4 = {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True}
SWIFT = {"quant_method": "bnb", "quant_bits": 4, "bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True}
FACTORY = "finetuning_type: lora\nstage: sft\n"
RECIPE = FACTORY + "model_name_or_path: org/base\n"
CARD = "## Training procedure\n\n\nThe following `bitsandbytes` quantization config was used during training:\n"
AXOLOTL = "<details><summary>See axolotl config</summary>\n\naxolotl version: `0.9`\n```yaml\n{}\n```\n"


def config(**settings):
    return {"model_type": "llama", "quantization_config": settings}


@pytest.fixture(autouse=True)
def folders(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_base(tmp_path / "base")


def adapter(files, folder="run", into="run", update=0.1):
    write_adapter(Path(folder), Path("base").resolve(), update)
    for name, content in files.items():
        path = Path(into, name)
        if name == "adapter_config.json":
            content = json.loads(Path(folder, name).read_text()) | content
        path.write_bytes(json.dumps(content).encode() if isinstance(content, dict) else content.encode())
    return folder


@cache
def by_bitsandbytes(name, quant_type, double_quant, dtype):
    values = torch.from_numpy(WEIGHTS[name]).to(dtype)
    if quant_type:
        values = dequantize_4bit(*quantize_4bit(values, quant_type=quant_type, compress_statistics=double_quant))
    return values.float().numpy()


def assert_base(checkpoint, quant_type=None, double_quant=False, dtype=torch.float32):
    for name in (UP, DOWN):
        expected = by_bitsandbytes(name, quant_type, double_quant, dtype)
        np.testing.assert_allclose(checkpoint.unmerged[name].array(), expected, rtol=0, atol=1e-6)


@pytest.mark.parametrize("folder", ["run", "run/checkpoint-40"])
@pytest.mark.parametrize(
    ("files", "base"),
    [
        ({"config.json": config(**NF4) | {"torch_dtype": "float16"}}, ("nf4", True, torch.float16)),
        ({"config.json": config(load_in_4bit=True)}, ("fp4", False)),
        ({"args.json": SWIFT | {"torch_dtype": "bfloat16"}}, ("nf4", True, torch.bfloat16)),
        ({"args.json": SWIFT | {"bnb_4bit_quant_type": "fp4", "bnb_4bit_use_double_quant": False}}, ("fp4", False)),
        ({"adapter_config.json": {"unsloth_training_method": "qlora"}}, ("nf4", True)),
        ({"adapter_config.json": {"unsloth_training_method": "CPT", "unsloth_load_in_4bit": True}}, ("nf4", True)),
        ({"training_args.yaml": FACTORY + "quantization_bit: 4\nbf16: true"}, ("nf4", True, torch.bfloat16)),
        ({"training_args.yaml": "\ufeffquantization_bit: 4\r\ndouble_quantization: false\r\n"}, ("nf4", False)),
        (
            {"llamaboard_config.yaml": "top.quantization_bit: '4'\ntrain.compute_type: fp16"},
            ("nf4", True, torch.float16),
        ),
        ({"README.md": CARD + "- load_in_4bit: True\n- bnb_4bit_quant_type: fp4\n### Framework"}, ("fp4", False)),
        (
            {
                "README.md": (CARD + "- _load_in_4bit: True\n- bnb_4bit_quant_type: nf4\n").replace("\n", "\r\n"),
                "config.json": {"model_type": "llama"},
            },
            ("nf4", False),
        ),
        ({"README.md": AXOLOTL.format("adapter: qlora\nload_in_4bit: true")}, ("nf4", True)),
        ({"qlora.yml": "base_model: org/base\nadapter: qlora\nload_in_4bit: true"}, ("nf4", True)),
        (
            {
                "sft.yaml": FACTORY + "model_name_or_path: org/base\nquantization_bit: 4\nquantization_type: fp4",
                "export.yaml": "model_name_or_path: x\nexport_dir: y",
            },
            ("fp4", True),
        ),
        ({"sft_args.json": {"sft_type": "lora", "quantization_bit": 4, "dtype": "fp16"}}, ("nf4", True, torch.float16)),
        (
            {
                "train.yaml": RECIPE + "do_train: true\nquantization_bit: 4",
                "predict.yaml": RECIPE + "do_predict: true",
            },
            ("nf4", True),
        ),
        ({"sft_args.json": {"sft_type": "lora", "quant_method": None, "quantization_bit": 0}}, ()),
        ({"args.json": SWIFT | {"quant_method": "none"}}, ()),
        ({"config.json": {"model_type": "llama", "use_cache": False}}, ()),
        ({"args.json": SWIFT | {"quant_method": None, "quant_bits": None}}, ()),
        ({"adapter_config.json": {"unsloth_training_method": "lora", "unsloth_load_in_4bit": False}}, ()),
        ({"training_args.yaml": FACTORY}, ()),
        ({"llamaboard_config.yaml": "top.quantization_bit: none"}, ()),
        ({"README.md": AXOLOTL.format("adapter: lora\nload_in_4bit: false")}, ()),
    ],
)
def test_each_trainers_record(files, base, folder):
    checkpoint = open_model(adapter(files, folder), Inputs())
    assert_base(checkpoint, *base)
    assert len([note for note in checkpoint.notes if note.startswith("base:")]) == bool(base)


@pytest.mark.parametrize(
    ("inputs", "base"),
    [
        (Inputs(simulate_nf4=False), ()),
        (Inputs(simulate_nf4=True), ("nf4", True)),
        (Inputs(double_quant=False), ("nf4", False)),
        (Inputs(simulate_fp4=True), ("fp4", True)),
    ],
)
def test_flags_override_the_record(inputs, base):
    assert_base(open_model(adapter({"config.json": config(**NF4)}), inputs), *base)


@pytest.mark.parametrize(
    ("files", "words"),
    [
        ({"args.json": {"quant_method": "hqq", "quant_bits": 4}}, "4-bit hqq"),
        ({"training_args.yaml": "quantization_bit: 3\nquantization_method: hqq"}, "3-bit hqq"),
        ({"config.json": config(quant_method="gptq", bits=4)}, "4-bit gptq"),
        ({"torchtune_config.yaml": "model:\n  _component_: torchtune.models.llama3.qlora_llama3_8b"}, "torchao"),
        ({"README.md": AXOLOTL.format("load_in_4bit: true\nnf4_backend: torchao"), "config.json": config(**NF4)}, "ao"),
        ({"torchtune_config.yaml": "model: [4"}, "not valid YAML"),
    ],
)
def test_what_cannot_be_reproduced_is_refused(files, words):
    with pytest.raises(Refusal, match=f"(?s){words}.*--no-simulate-nf4"):
        open_model(adapter(files), Inputs())
    assert_base(open_model("run", Inputs(simulate_nf4=False)))
    assert_base(open_model("run", Inputs(simulate_nf4=True)), "nf4")


@pytest.mark.parametrize(
    "files",
    [
        {"other.yaml": FACTORY + "model_name_or_path: org/other\ndo_train: true\nquantization_bit: 4"},
        {"predict.yaml": RECIPE + "do_predict: true\nadapter_name_or_path: .\nquantization_bit: 4"},
        {"script.yaml": RECIPE + "do_train: true\nload_in_4bit: true"},
        {"args.json": {"quant_method": None, "load_in_4bit": True}},
        {"args.json": {"quant_method": "none"}},
        {"args.json": "[1, 2]"},
    ],
)
def test_files_of_other_jobs_are_no_record(files):
    assert_unrecorded(adapter(files, "run/checkpoint-40"))


def test_the_config_of_the_base_or_of_an_export_is_no_record():
    assert_unrecorded(adapter({"config.json": Path("base/config.json").read_text()}, "run/checkpoint-40"))
    write_base(Path("run"), quantization_config={"quant_method": "awq", "bits": 4})
    assert_unrecorded("run/checkpoint-40")


def assert_unrecorded(folder):
    checkpoint = open_model(folder, Inputs())
    assert_base(checkpoint)
    assert any("nothing records" in note for note in checkpoint.notes)


def test_8_bit_training_gets_the_16_bit_base_and_a_warning():
    with pytest.warns(ConversionWarning, match="8-bit bitsandbytes"):
        assert_base(
            open_model(adapter({"config.json": config(load_in_8bit=True, bnb_4bit_quant_type="fp4")}), Inputs())
        )


def test_several_adapters():
    adapter({"config.json": config(**NF4)})
    adapter({"args.json": SWIFT}, "same", "same", 0.2)
    adapter({}, "silent", update=0.3)
    adapter({"training_args.yaml": FACTORY}, "plain", "plain", 0.4)
    assert_base(open_model("silent", Inputs(adapters=["run", "same"])), "nf4", True)
    with pytest.raises(Refusal, match=r"nf4 with double quantization, and .*training_args.yaml` 16-bit"):
        open_model("run", Inputs(adapters=["plain"]))


def test_the_note_is_for_what_may_be_qlora():
    def notes(**config):
        write_base(Path("base"), **config)
        return open_model("run", Inputs(adapters=["other"])).notes

    adapter({})
    adapter({}, "other", update=0.2)
    assert ["--simulate-fp4" in note for note in notes()] == [True]
    assert notes(model_type="bert") == ()


@pytest.mark.parametrize(("version", "packing"), [("4.51.3", FOUR_BIT["nf4"]), ("5.1.0", None)])
def test_transformers_4_packed_experts_and_routers(version, packing):
    names = [f"model.layers.0.block_sparse_moe.{name}.weight" for name in ("gate", "experts.0.w1")]
    write_base(Path("base"), WEIGHTS | {name: WEIGHTS[UP].copy() for name in names}, model_type="mixtral")
    files = {"config.json": config(**NF4) | {"transformers_version": version, "model_type": "mixtral"}}
    tensors = open_model(adapter(files), Inputs()).tensors
    assert [tensors[name].packing for name in names] == [packing, packing]


def test_a_merged_folder_is_quantized_only_if_training_loaded_it():
    write_base(Path("base"), model_type="two-matrices")
    qconvert.merge(adapter({"args.json": SWIFT}), output="first", dtype="f32")
    first = open_model("first", Inputs()).tensors[UP].array()
    adapter({"args.json": SWIFT}, "second", "second", 0.2)
    on_original = open_model("second", Inputs(base="first")).tensors[UP]
    np.testing.assert_allclose(on_original.array(), first + 0.2, atol=1e-5)
    write_adapter(Path("second"), "first", 0.2)
    assert open_model("second", Inputs()).tensors[UP].parts.base.stored_as == "nf4"
    shutil.copytree("first", "renamed")
    with pytest.raises(Refusal, match="under another name"):
        open_model("second", Inputs(base="renamed"))


@pytest.mark.parametrize(
    ("stored", "loaded", "settings"),
    [
        (torch.float32, torch.bfloat16, NF4 | {"llm_int8_skip_modules": ["lm_head", "down_proj"]}),
        (torch.bfloat16, torch.float16, {"load_in_4bit": True}),
    ],
)
def test_a_real_qlora_model_and_the_config_that_it_saves(stored, loaded, settings):
    torch.manual_seed(0)
    sizes = transformers.LlamaConfig(
        vocab_size=96, hidden_size=64, intermediate_size=128, num_hidden_layers=2, num_attention_heads=2
    )
    transformers.LlamaForCausalLM(sizes).to(stored).save_pretrained("llama")
    quantization = transformers.BitsAndBytesConfig(**settings)
    load = transformers.AutoModelForCausalLM.from_pretrained
    packed = load("llama", dtype=loaded, quantization_config=quantization, device_map="cpu")
    packed.config.save_pretrained("adapter")
    model = load("llama", dtype=torch.float32)
    model.load_state_dict(packed.dequantize(loaded).state_dict())
    model = peft.get_peft_model(model, peft.LoraConfig(target_modules="all-linear", init_lora_weights=False)).eval()
    model.save_pretrained("adapter")
    qconvert.merge("adapter", output="out", dtype="f32")
    ids = torch.arange(20, 60).view(1, -1)
    with torch.no_grad():
        got, expected = load("out")(ids).logits, model(ids).logits
    assert (got - expected).norm() / expected.norm() < 1e-4


@pytest.mark.parametrize(
    ("command", "is_recorded", "flags"),
    [
        ("merge", True, {}),
        ("merge", True, {"simulate_nf4": False}),
        ("merge", False, {"simulate_fp4": True, "skip_modules": ["lm_head", "q_proj"]}),
        ("gguf", False, {"simulate_nf4": True, "double_quant": True}),
        ("gguf", True, {"simulate_nf4": False}),
        ("ollama", True, {}),
    ],
)
def test_verify_follows_the_choice_in_the_output(command, is_recorded, flags):
    model = tiny.model("llama")
    shutil.copytree(model.adapter, "adapter")
    settings = json.loads(Path("adapter/adapter_config.json").read_text())
    settings["base_model_name_or_path"] = str(model.float)
    Path("adapter/adapter_config.json").write_text(json.dumps(settings))
    if is_recorded:
        shutil.copy(model.nf4 / "config.json", "adapter")
    output = getattr(qconvert, command)("adapter", output="out.gguf" if command == "gguf" else "out", **flags).output
    report = qconvert.verify(output, adapters=["adapter"], quick=True)
    assert (report.merge.verdict, report.findings) == ("merged", [])
    opposite = qconvert.verify(output, adapters=["adapter"], quick=True, simulate_nf4=flags == {"simulate_nf4": False})
    assert opposite.merge.verdict == "sibling-base"


def test_the_flags_of_a_simulated_base():
    checkpoint = open_model(adapter({"config.json": config(**NF4, llm_int8_skip_modules=["down_proj"])}), Inputs())
    flags = ["--simulate-nf4", "--double-quant", "--skip-module=down_proj"]
    assert record.simulation_flags(checkpoint.metadata) == flags


def test_a_relative_base_is_looked_for_beside_the_adapter():
    write_base(Path("project/models/small"), {UP: WEIGHTS[UP] + 7})
    for folder in ("project/lora", "project/run/checkpoint-5"):
        write_adapter(Path(folder), "./models/small", 0.1)
        np.testing.assert_allclose(open_model(folder, Inputs()).tensors[UP].array(), WEIGHTS[UP] + 7.1, atol=1e-5)
    write_base(Path("models/small"))
    with pytest.raises(Refusal, match="base-ambiguous"):
        open_model("project/lora", Inputs())
    shutil.rmtree("models")
    Path("models").symlink_to("project/models")
    assert open_model("project/lora", Inputs()).label == str(Path("models/small"))


@pytest.mark.parametrize(
    ("name", "card", "warns"),
    [
        ("model", "", True),
        ("merged-bnb-4bit", "", True),
        ("Llama-bnb-4bit", "", False),
        ("model", "---\nbase_model_relation: quantized\n---\n", False),
    ],
)
def test_a_folder_that_may_have_been_packed_again(name, card, warns):
    shutil.copytree(tiny.model("llama").nf4, name)
    Path(name, "README.md").write_text(card)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", ConversionWarning)
        open_model(name, Inputs())
    assert ["merge_and_unload" in str(warning.message) for warning in caught] == [True] * warns
