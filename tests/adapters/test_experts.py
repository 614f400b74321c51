"""LoRA on experts, fused or apart on either side, in each layout that has been saved."""

import peft
import pytest
import torch
import transformers as tf
from bitsandbytes.functional import dequantize_4bit, quantize_4bit

from qconvert.base.errors import Refusal
from qconvert.core.lowrank import LowRank
from tests.adapters.lab import TEXT, adapt, edit_config, edit_tensors, load, save_base

EXPERTS, RANK = 3, 4
BOTH = ["experts.gate_up_proj", "experts.down_proj"]
# With a hidden size of 32: no square parameter, a square `down_proj`, and a square `gate_up_proj`.
INNER_SIZES = [24, 32, 16]


def qwen(inner=24):
    sizes = {"num_experts": EXPERTS, "num_experts_per_tok": 2, "moe_intermediate_size": inner}
    return tf.Qwen3MoeForCausalLM(tf.Qwen3MoeConfig(**TEXT | sizes))


def mixtral(inner=24):
    return tf.MixtralForCausalLM(tf.MixtralConfig(**TEXT | {"num_local_experts": EXPERTS, "intermediate_size": inner}))


def gpt_oss(inner=24):
    sizes = {"num_local_experts": EXPERTS, "num_experts_per_tok": 2, "intermediate_size": inner}
    return tf.GptOssForCausalLM(tf.GptOssConfig(**TEXT | sizes))


def train(lab, model, fused=False, **options):
    save_base(model, lab.base, save_original_format=not fused)
    return adapt(load(lab.base), lab.adapter, **{"target_modules": [], "target_parameters": BOTH} | options)


def expert_pairs(tensors):
    """Each wrapper's key, and its factors as [experts, rank, x] and [experts, y, rank]."""
    for key in [key for key in tensors if "experts" in key and "lora_A" in key]:
        a, b = tensors.pop(key), tensors.pop(key.replace("lora_A", "lora_B"))
        yield key, a.reshape(EXPERTS, RANK, -1), b.reshape(-1, RANK, EXPERTS).permute(2, 0, 1)


def lay_out(folder, swap=False, b_layout="interleaved"):
    """Writes the same updates with the factors' roles swapped, or with B in another order."""

    def change(tensors):
        for key, a, b in expert_pairs(tensors):
            a, b = (b.mT, a.mT) if swap else (a, b)
            b = b.permute(1, 2, 0) if b_layout == "interleaved" else b.permute(1, 0, 2)
            tensors[key] = a.flatten(0, 1)
            tensors[key.replace("lora_A", "lora_B")] = b if b_layout == "3-D" else b.flatten(1)
        return tensors

    edit_tensors(folder, change)


@pytest.mark.parametrize("inner", INNER_SIZES)
@pytest.mark.parametrize(("make", "fused"), [(qwen, False), (qwen, True), (mixtral, False), (gpt_oss, True)])
def test_both_parameters(lab, make, fused, inner):
    lab.check(train(lab, make(inner), fused, target_modules=["q_proj"]))
    updates = [
        tensor.parts.update for name, tensor in lab.merged().tensors.items() if tensor.parts and "experts" in name
    ]
    assert {(type(update), len(update.shape), update.rank) for update in updates} == {(LowRank, 2 + fused, RANK)}


@pytest.mark.parametrize("targets", [["gate_up_proj"], ["mlp.experts.down_proj"], ["gate.weight", *BOTH]])
def test_other_targets(lab, targets):
    lab.check(train(lab, qwen(), target_parameters=targets))


def test_patterns_match_the_parameter(lab):
    patterns = {"rank_pattern": {"experts.gate_up_proj": 2}, "alpha_pattern": {r"1\.mlp\.experts\.down_proj": 30}}
    lab.check(train(lab, qwen(), use_rslora=True, **patterns))


@pytest.mark.parametrize(("make", "targets"), [(qwen, "all-linear"), (mixtral, ["w1", "w2", "w3", "gate"])])
def test_module_names_that_peft_turns_into_parameters(lab, make, targets):
    lab.check(train(lab, make(), target_modules=targets, target_parameters=None))


@pytest.mark.parametrize("targets", [BOTH, BOTH[1:]], ids=["beside-an-oblong-one", "alone"])
@pytest.mark.parametrize(
    ("make", "version", "swap"),
    [
        (qwen, None, True), (qwen, "0.18.1", True), (qwen, "0.19.0", True), (qwen, "0.19.1", False),
        (gpt_oss, None, False), (gpt_oss, "0.18.1", False), (gpt_oss, "0.19.0", True), (gpt_oss, "0.19.1", False),
    ],
)  # fmt: skip
def test_square_experts_from_earlier_releases(lab, make, version, swap, targets):
    trained = train(lab, make(32), target_parameters=targets)
    lay_out(lab.adapter, swap)
    edit_config(lab.adapter, peft_version=version)
    lab.check(trained)


def test_an_oblong_parameter_outranks_the_version(lab):
    """Under transformers 4, gpt-oss has no flag that would keep a current PEFT from swapping."""
    trained = train(lab, gpt_oss(32))
    lay_out(lab.adapter, swap=True)
    lab.check(trained)


def test_a_square_parameter_from_between_releases_is_refused(lab):
    train(lab, qwen(32), target_parameters=BOTH[1:])
    edit_config(lab.adapter, peft_version="0.19.1.dev0@UNKNOWN")
    with pytest.raises(Refusal, match="either way round"):
        lab.merged()


GROUPED = {"lora_B_layout": "grouped_by_expert"}


@pytest.mark.parametrize(
    ("b_layout", "marks"),
    [
        ("grouped", {"auto_mapping": {"unsloth_fixed": True}}),
        ("grouped", GROUPED),
        ("grouped", {"auto_mapping": GROUPED}),
        ("grouped", {"unsloth_fused_expert_lora": {"parameters": {"gate_up_proj": GROUPED, "down_proj": GROUPED}}}),
        ("3-D", GROUPED),
        ("interleaved", {"auto_mapping": {"unsloth_fixed": True}, "lora_B_layout": "rank_major"}),
    ],
)
def test_unsloths_layouts(lab, b_layout, marks):
    trained = train(lab, qwen())
    lay_out(lab.adapter, b_layout=b_layout)
    edit_config(lab.adapter, **marks)
    lab.check(trained)


def test_wrappers_nested_in_alphabetical_order(lab):
    trained = train(lab, qwen())

    def swap(key):
        return key.replace(".base_layer", "") if "base_layer" in key else key.replace("experts.", "experts.base_layer.")

    edit_tensors(lab.adapter, lambda tensors: {swap(key): tensor for key, tensor in tensors.items()})
    lab.check(trained)


@pytest.mark.parametrize("inner", INNER_SIZES)
@pytest.mark.parametrize("fused", [False, True])
def test_an_adapter_for_single_experts(lab, fused, inner):
    trained = train(lab, qwen(inner), fused)

    def split(tensors):
        for key, a, b in expert_pairs(tensors):
            parts = ("gate_proj", "up_proj") if "base_layer" in key else ("down_proj",)
            for index in range(EXPERTS):
                for part, rows in zip(parts, b[index].chunk(len(parts)), strict=True):
                    module = f"{key.partition('experts')[0]}experts.{index}.{part}"
                    tensors |= {f"{module}.lora_A.weight": a[index], f"{module}.lora_B.weight": rows}
        return tensors

    edit_tensors(lab.adapter, split)
    edit_config(lab.adapter, target_parameters=None, target_modules=["gate_proj", "up_proj", "down_proj"])
    lab.check(trained)
    assert all(type(tensor.parts.update) is LowRank for tensor in lab.merged().tensors.values() if tensor.parts)


def test_unsloths_single_experts_of_gpt_oss(lab):
    trained = train(lab, gpt_oss(32))

    def split(tensors):
        for key, a, b in expert_pairs(tensors):
            module = key.partition("experts")[0] + ("experts.gate_up" if "base_layer" in key else "experts.down")
            for index in range(EXPERTS):
                tensors[f"{module}_projs.{index}.lora_A.weight"] = a[index]
                tensors[f"{module}_projs.{index}.lora_B.weight"] = b[index]
        return tensors

    edit_tensors(lab.adapter, split)
    edit_config(lab.adapter, target_parameters=None)
    lab.check(trained)


def test_packed_stacks(lab):
    train(lab, qwen(), fused=True)
    unpacked = load(lab.base)

    def pack(tensors):
        for name in [name for name in tensors if "experts" in name]:
            tensors[name], state = quantize_4bit(tensors[name], quant_type="nf4", compress_statistics=True)
            tensors |= {f"{name}.{key}": value for key, value in state.as_dict(packed=True).items()}
            unpacked.get_parameter(name).data = dequantize_4bit(tensors[name], state)
        return tensors

    edit_tensors(lab.base, pack)
    lab.check(peft.PeftModel.from_pretrained(unpacked, lab.adapter))


def test_stacks_that_are_transposed_on_disk(lab):
    text = TEXT | {"num_experts": EXPERTS, "num_experts_per_tok": 2, "moe_intermediate_size": 24}
    text["rope_parameters"] = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [4, 2, 2]}
    vision = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 32}
    config = tf.Qwen3VLMoeConfig(text_config=text, vision_config=vision | {"deepstack_visual_indexes": []})
    trained = train(lab, tf.Qwen3VLMoeForConditionalGeneration(config), fused=True)
    edit_tensors(lab.base, lambda tensors: {name: t.mT if "experts" in name else t for name, t in tensors.items()})
    lab.check(trained)


@pytest.mark.parametrize(("changes", "check"), [({"moe_intermediate_size": 16}, "shape"), ({"num_experts": 6}, "rank")])
def test_other_experts_are_refused(lab, changes, check):
    config = train(lab, qwen()).config
    config.update(changes)
    with torch.no_grad():
        save_base(tf.Qwen3MoeForCausalLM(config), lab.base)
    with pytest.raises(Refusal, match=rf"adapter-{check}.*experts\.gate_up_proj"):
        lab.merged()
