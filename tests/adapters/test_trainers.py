"""Adapters laid out as each trainer's source writes them. The truth is the model in PEFT or transformers."""

import json
import warnings

import pytest
import torch
import transformers as tf
from bitsandbytes.functional import dequantize_4bit, quantize_4bit
from safetensors.torch import save_file

from qconvert.adapters import open_adapter
from qconvert.base.errors import Refusal
from qconvert.base.warning import ConversionWarning
from tests.adapters.lab import TEXT, adapt, edit_config, edit_tensors, llama, load, rename, save_base
from tests.adapters.test_experts import BOTH, EXPERTS, gpt_oss, lay_out, mixtral, qwen, train

ATTENTION = ["q_proj", "k_proj", "v_proj", "o_proj"]


def write_adapter(folder, tensors, config, name="adapter_model.safetensors"):
    folder.mkdir()
    save_file({key: tensor.contiguous() for key, tensor in tensors.items()}, folder / name)
    (folder / "adapter_config.json").write_text(json.dumps(config))


@pytest.mark.parametrize(
    ("keys", "old", "new"),
    [
        ({"unsloth_training_method": "lora", "unsloth_load_in_4bit": False}, "", ""),
        (
            {"swift_type": "LORA", "peft_type": None, "lorap_lr_ratio": 16.0, "use_merged_linear": False},
            "base_model.model.",
            "",
        ),
        ({"target_modules": list("all-linear"), "task_type": None}, "", ""),  # verl makes a list of the string
        ({}, "base_model.", "pretrained_model.base_model."),
    ],
    ids=["Unsloth Studio", "ms-swift", "verl", "TRL"],
)
def test_keys_and_prefixes(lab, keys, old, new):
    trained = lab.train(llama(), target_modules=ATTENTION)
    edit_config(lab.adapter, **keys)
    rename(lab.adapter, old, new)
    lab.check(trained)


@pytest.mark.parametrize(
    ("keys", "revision"),
    [({"revision": "unsloth"}, None), ({"revision": "v2"}, "v2"), ({"base_model_commit_hash": "abc"}, "abc")],
)
def test_the_revision_of_the_base(lab, keys, revision):
    lab.train(llama(), target_modules=ATTENTION)
    edit_config(lab.adapter, **keys)
    assert open_adapter(lab.adapter, "adapter").revision == revision


@pytest.mark.parametrize("grouped", [False, True])
def test_unsloth_grouped_only_some_families_experts(lab, grouped):
    olmoe = TEXT | {"num_experts": EXPERTS, "num_experts_per_tok": 2, "num_key_value_heads": 4, "head_dim": 8}
    trained = train(lab, mixtral() if grouped else tf.OlmoeForCausalLM(tf.OlmoeConfig(**olmoe)))
    lay_out(lab.adapter, b_layout="grouped" if grouped else "interleaved")
    edit_config(lab.adapter, auto_mapping={"unsloth_fixed": True})
    lab.check(trained)


def pack_as_unsloth(folder):
    """A linear layer for each expert. The last stays in float, as in a dynamic quantization."""
    unpacked = load(folder)

    def change(tensors):
        packed = {}
        for name, tensor in tensors.items():
            if name.endswith("_proj_bias"):
                packed |= {f"{name.removesuffix('_bias')}s.{n}.bias": row for n, row in enumerate(tensor)}
            elif name.endswith(tuple(BOTH)):
                packed[f"{name}s.{EXPERTS - 1}.weight"] = tensor[-1].T
                for n in range(EXPERTS - 1):
                    key = f"{name}s.{n}.weight"
                    packed[key], state = quantize_4bit(tensor[n].T.contiguous(), quant_type="nf4")
                    packed |= {f"{key}.{part}": value for part, value in state.as_dict(packed=True).items()}
                    unpacked.get_parameter(name).data[n] = dequantize_4bit(packed[key], state).T
            else:
                packed[name.replace("router.", "router.linear.")] = tensor
        return packed

    edit_tensors(folder, change)
    return unpacked


def test_unsloths_gpt_oss_with_lora_on_its_expert_layers(lab):
    model = pack_as_unsloth(save_base(gpt_oss(32), lab.base))
    tensors = {}
    for name, stack in model.named_parameters():
        for n in range(EXPERTS if name.endswith(tuple(BOTH)) else 0):
            a, b = torch.randn(2, stack.shape[1]) / 8, torch.randn(stack.shape[2], 2) / 8
            stack.data[n] += 3 * (b @ a).T
            tensors |= {f"{name}s.{n}.lora_A.weight": a, f"{name}s.{n}.lora_B.weight": b}
    write_adapter(lab.adapter, tensors, {"peft_type": "LORA", "r": 2, "lora_alpha": 6})
    lab.check(model)

    edit_tensors(lab.base, lambda base: {name: tensor for name, tensor in base.items() if "projs.1." not in name})
    with pytest.raises(Refusal, match="expected 3 experts, found 2"):
        lab.merged()


MAC = {"peft_type": "LORA", "fine_tune_type": "lora", "lora_parameters": {"rank": 2, "scale": 1.5}}
EARLY = {"lora_layers": 2, "lora_parameters": {"rank": 2, "alpha": 6, "scale": 0.5}}


def mlx_adapter(lab, model, scales, config, whole=()):
    tensors = {}
    for layer, scale in enumerate(scales):
        module = f"model.layers.{layer}.self_attn.v_proj"
        a, b = torch.randn(32, 2) / 8, torch.randn(2, 32) / 8
        model.get_submodule(module).weight.data += scale * (a @ b).T
        tensors |= {f"{module}.lora_a": a, f"{module}.lora_b": b}
    tensors |= {name: model.get_parameter(name).data.mul_(1.2) for name in whole}
    write_adapter(lab.adapter, tensors, config, "adapters.safetensors")


@pytest.mark.parametrize(
    ("config", "scales", "whole"),
    [
        (MAC, [1.5, 1.5], []),
        (MAC | {"unsloth_mlx_lora_module_scales": {"model.layers.1.self_attn.v_proj": 4}}, [1.5, 4], []),
        (MAC, [1.5, 1.5], ["model.embed_tokens.weight", "model.norm.weight"]),
        (EARLY, [1.5, 1.5], []),
        (EARLY | {"num_layers": 2}, [0.5, 0.5], []),
    ],
)
def test_mlx(lab, config, scales, whole):
    model = load(save_base(llama(tie_word_embeddings=True), lab.base))
    mlx_adapter(lab, model, scales, config | {"base_model_name_or_path": "org/base"}, whole)
    assert open_adapter(lab.adapter, "adapter").base == "org/base"
    assert lab.check(model)["tie_word_embeddings"]


def test_mlx_from_the_releases_that_changed_the_scale(lab):
    model = load(save_base(llama(), lab.base))
    mlx_adapter(lab, model, [0.5, 0.5], EARLY | {"use_dora": False})
    with pytest.warns(ConversionWarning, match=r"set `scale` to 1\.5"):
        lab.check(model)


def as_torchtune(lab, change):
    """`change` takes a tensor of `q_proj` or `k_proj` as [heads, rows of a head, ...]."""

    def export(tensors):
        for key, tensor in tensors.items():
            if "lora_A" not in key and ("q_proj" in key or "k_proj" in key):
                tensors[key] = change(key, tensor.unflatten(0, (-1, 16))).flatten(0, 1)
        return tensors

    edit_tensors(lab.adapter, export)
    config = {"r": 4, "lora_alpha": 6, "target_modules": ATTENTION, "peft_type": "LORA"}
    (lab.adapter / "adapter_config.json").write_text(json.dumps(config))


@pytest.mark.parametrize("repaired", [False, True])
def test_torchtune_leaves_magnitudes_in_its_own_order(lab, repaired):
    trained = lab.train(llama(), target_modules=ATTENTION, use_dora=True)

    def pair_neighbours(key, heads):
        return heads if repaired or "lora_B" in key else torch.stack(heads.chunk(2, 1), 2).flatten(1)

    as_torchtune(lab, pair_neighbours)
    lab.check(trained)


def test_torchtune_reorders_what_it_trained_in_transformers_order(lab):
    trained = lab.train(tf.Qwen2ForCausalLM(tf.Qwen2Config(**TEXT)), target_modules=ATTENTION, use_dora=True)
    as_torchtune(lab, lambda key, heads: torch.cat([heads[:, ::2], heads[:, 1::2]], 1) if "lora_B" in key else heads)
    (lab.adapter / "adapter_model.pt").touch()
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*torchtune", ConversionWarning)
        lab.check(trained)


def test_a_config_written_by_hand_is_read_as_peft_reads_it(lab):
    trained = lab.train(tf.Qwen2ForCausalLM(tf.Qwen2Config(**TEXT)), target_modules=ATTENTION)
    as_torchtune(lab, lambda key, heads: heads)
    with pytest.warns(ConversionWarning, match="torchtune"):
        lab.check(trained)


@pytest.mark.parametrize(
    ("tied", "name"), [(False, "unembed_tokens"), (True, "unembed_tokens"), (True, "embed_tokens")]
)
def test_tinkers_head(lab, tied, name):
    base = load(save_base(llama(tie_word_embeddings=tied), lab.base))
    trained = adapt(base, lab.adapter, target_modules=["v_proj", "lm_head"], saving={"save_embedding_layers": False})
    rename(lab.adapter, "lm_head", f"model.{name}")
    assert not lab.check(trained)["tie_word_embeddings"]


class Tinker:
    """Draws factors under Tinker's names, and gives the update that they make."""

    def __init__(self):
        self.tensors = {}

    def update(self, module, a_shape, b_shape):
        a, b = torch.randn(a_shape) / 6, torch.randn(b_shape) / 6
        self.tensors |= {f"base_model.model.{module}.lora_A.weight": a, f"base_model.model.{module}.lora_B.weight": b}
        return 2 * b @ a

    def experts(self, module, inner):
        """`w1`, `w2` and `w3`. The factor on the side of the hidden state is shared."""
        gate, up = (self.update(f"{module}.{name}", (1, 2, 32), (EXPERTS, inner, 2)) for name in ("w1", "w3"))
        return gate, self.update(f"{module}.w2", (EXPERTS, 2, inner), (1, 32, 2)), up

    def save(self, folder):
        config = {"peft_type": "LORA", "r": 2, "lora_alpha": 4, "target_modules": "all-linear", "bias": "none"}
        write_adapter(folder, self.tensors, config)


@torch.no_grad()
@pytest.mark.parametrize(("make", "fused"), [(qwen, False), (qwen, True), (mixtral, False)])
def test_tinkers_experts(lab, make, fused):
    model, tinker = load(save_base(make(32), lab.base, save_original_format=not fused)), Tinker()
    for n, layer in enumerate(model.model.layers):
        gate, down, up = tinker.experts(f"model.layers.{n}.mlp.experts", 32)
        layer.mlp.experts.gate_up_proj += torch.cat([gate, up], 1)
        layer.mlp.experts.down_proj += down
    tinker.save(lab.adapter)
    lab.check(model)


@torch.no_grad()
def test_tinkers_gpt_oss(lab):
    model, tinker = load(save_base(gpt_oss(32), lab.base)), Tinker()
    for n, layer in enumerate(model.model.layers):
        gate, down, up = tinker.experts(f"model.layers.{n}.mlp.experts", 32)
        layer.mlp.experts.gate_up_proj[..., ::2] += gate.mT
        layer.mlp.experts.gate_up_proj[..., 1::2] += up.mT
        layer.mlp.experts.down_proj += down.mT
        layer.self_attn.q_proj.weight += tinker.update(f"model.layers.{n}.attn.q_proj", (2, 32), (64, 2))
    tinker.save(lab.adapter)
    lab.check(model)


@torch.no_grad()
def test_tinkers_pieces_of_linear_attention(lab):
    sizes = {"linear_num_key_heads": 2, "linear_num_value_heads": 4, "linear_key_head_dim": 8}
    sizes |= {"linear_value_head_dim": 8, "layer_types": ["linear_attention", "full_attention"]}
    model = load(save_base(tf.Qwen3_5ForCausalLM(tf.Qwen3_5TextConfig(**TEXT | sizes)), lab.base))
    tinker, rows = Tinker(), {"q": 16, "k": 16, "v": 32}
    pieces = [tinker.update(f"model.layers.0.linear_attn.in_proj_{part}", (2, 32), (rows[part], 2)) for part in rows]
    model.model.layers[0].linear_attn.in_proj_qkv.weight += torch.cat(pieces)
    tinker.save(lab.adapter)
    lab.check(model)

    edit_tensors(lab.adapter, lambda tensors: {key: tensor for key, tensor in tensors.items() if "proj_k" not in key})
    with pytest.raises(Refusal, match=r"adapter-unmatched.*in_proj_v"):
        lab.merged()


@torch.no_grad()
def test_tinkers_nemotron(lab):
    sizes = {"layers_block_type": ["mamba", "moe"], "mamba_num_heads": 4, "mamba_head_dim": 8, "n_groups": 1}
    sizes |= {"ssm_state_size": 8, "n_routed_experts": EXPERTS, "moe_intermediate_size": 24, "use_cache": False}
    sizes |= {"moe_shared_expert_intermediate_size": 24}
    model = load(save_base(tf.NemotronHForCausalLM(tf.NemotronHConfig(**TEXT | sizes)), lab.base))
    tinker, (mamba, moe) = Tinker(), (layer.mixer for layer in model.model.layers)
    pieces = [tinker.update(f"model.layers.0.mixer.{part}", (2, 32), (32, 2)) for part in ("gate_proj", "x_proj")]
    mamba.in_proj.weight[:64] += torch.cat(pieces)
    up, down, _ = tinker.experts("model.layers.1.mixer.experts", 24)
    moe.experts.up_proj += up
    moe.experts.down_proj += down
    tinker.tensors |= {key: torch.empty(0) for key in tinker.tensors if ".w3." in key}
    tinker.save(lab.adapter)
    lab.check(model)
