"""Adapters whose names are not the checkpoint's."""

import numpy as np
import peft
import pytest
import torch
import transformers as tf
from safetensors.torch import load_file, save_file

from qconvert.adapters import merge_adapters, open_adapter
from qconvert.base.errors import Refusal
from qconvert.commands.merge import merge
from qconvert.models.loading import open_checkpoint
from tests.adapters.lab import (
    TEXT,
    VISION,
    VOCABULARY,
    adapt,
    edit_tensors,
    gemma3,
    llama,
    load,
    load_whole,
    logits,
    picture,
    rename,
    save_base,
)
from tests.support import tiny
from tests.support.references import relative_error


def gemma4(**text):
    text = TEXT | text | {
        "num_hidden_layers": 4, "layer_types": ["sliding_attention", "full_attention"] * 2, "global_head_dim": 16,
        "hidden_size_per_layer_input": 8, "vocab_size_per_layer_input": VOCABULARY, "tie_word_embeddings": True,
    }  # fmt: skip
    vision = VISION | {"num_key_value_heads": 2, "head_dim": 16, "position_embedding_size": 16}
    audio = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "output_proj_dims": 16}
    return tf.Gemma4ForConditionalGeneration(
        tf.Gemma4Config(text_config=text, vision_config=vision, audio_config=audio)
    )


@pytest.mark.parametrize("released", [False, True])
@pytest.mark.parametrize("stack", ["4.51", "5.5", "5.27"])
def test_gemma3_across_releases(lab, stack, released):
    trained = lab.train(gemma3(), target_modules=["q_proj", "down_proj", "fc1"])
    if released:
        rename(lab.base, "vision_tower.", "vision_tower.vision_model.")
    if stack != "5.27":
        rename(lab.adapter, "vision_tower.", "vision_tower.vision_model.")
    if stack == "4.51":
        rename(lab.adapter, "model.model.language_model.", "model.language_model.model.")
        rename(lab.adapter, "model.model.vision_tower.", "model.vision_tower.")
    lab.check(trained, picture())


def test_a_text_only_class_on_a_multimodal_checkpoint(lab):
    whole = load(save_base(gemma3(), lab.base))
    text = tf.Gemma3ForCausalLM(whole.config.text_config)
    text.model, text.lm_head = whole.model.language_model, whole.lm_head
    lab.check(adapt(text, lab.adapter, target_modules=["q_proj", "v_proj"], modules_to_save=["lm_head"]))
    assert not any(tensor.parts for name, tensor in lab.merged().tensors.items() if "vision" in name)


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("base_model.", "_orig_mod.base_model."),
        ("base_model.model.", "base_model.model._orig_mod."),
        ("base_model.", "module.base_model."),
        ("base_model.model.", "base_model.model.base_model.model."),
        ("base_model.model.", ""),
        (".self_attn.", "._fsdp_wrapped_module._checkpoint_wrapped_module.self_attn."),
    ],
)
def test_wrappers(lab, old, new):
    trained = lab.train(llama(), alpha_pattern={"^model.layers.0.self_attn.v_proj": 20})
    rename(lab.adapter, old, new)
    lab.check(trained)


def test_a_raw_state_dict(lab):
    trained = lab.train(llama(tie_word_embeddings=True), use_dora=True, modules_to_save=["lm_head"])
    state = {name: tensor.clone() for name, tensor in trained.state_dict().items()}
    save_file(state, lab.adapter / "adapter_model.safetensors")
    lab.check(trained)


def test_a_pickled_adapter(lab):
    lab.check(lab.train(llama(), saving={"safe_serialization": False}))


@pytest.mark.parametrize("with_linear", [True, False])
def test_gemma4_towers(lab, with_linear):
    trained = lab.train(gemma4(), target_modules=r".*tower.*\.linear")
    if not with_linear:
        rename(lab.adapter, ".linear.lora", ".lora")
    merged = lab.merged().tensors
    layers = {n: m for n, m in trained.base_model.model.named_modules() if isinstance(m, peft.tuners.lora.LoraLayer)}
    assert {name.split(".")[1] for name in layers} == {"vision_tower", "audio_tower"}
    assert {name for name, tensor in merged.items() if tensor.parts} == {f"{name}.weight" for name in layers}
    for name, layer in layers.items():
        with torch.no_grad():
            want = layer(torch.eye(layer.in_features)).T.numpy()
        assert relative_error(merged[f"{name}.weight"].array(), want) < 1e-6


def test_gemma4_without_values_in_full_attention(lab):
    model = gemma4(attention_k_eq_v=True, num_global_key_value_heads=1)
    lab.check(lab.train(model, target_modules=r".*language_model.*\.[kv]_proj"))


def test_gemma4_with_updates_on_keys_that_later_layers_share(lab):
    trained = lab.train(gemma4(num_kv_shared_layers=2), target_modules=r".*language_model.*\.[qk]_proj")

    def add_dead(tensors):
        live = {name: tensor for name, tensor in tensors.items() if "layers.0.self_attn.k_proj" in name}
        return tensors | {name.replace("layers.0", "layers.2"): tensor for name, tensor in live.items()}

    edit_tensors(lab.adapter, add_dead)
    lab.check(trained)
    assert "never uses `model.language_model.layers.2.self_attn.k_proj`" in lab.merged().notes[0]


@pytest.mark.parametrize("kind", ["qwen35", "qwen35-moe", "gemma4-moe"])
def test_packed_families(kind, tmp_path):
    model = tiny.model(kind)
    merge(base=model.nf4, adapters=[model.adapter], output=tmp_path / "merged", dtype="f32", threads=1)
    got = logits(load_whole(tmp_path / "merged"), {"input_ids": torch.tensor([model.ids])})
    assert relative_error(got[0], model.logits) < 1e-4


def test_untouched_tensors_pass_through(lab):
    lab.train(llama())
    extra = {"mtp.layers.0.self_attn.q_proj.weight": torch.randn(64, 32)}
    edit_tensors(lab.base, lambda tensors: tensors | extra)
    merge(base=lab.base, adapters=[lab.adapter], output=lab.output, threads=1)
    (path,) = lab.output.glob("*.safetensors")
    assert all(np.array_equal(load_file(path)[name], tensor) for name, tensor in extra.items())


def test_a_name_with_two_places_is_refused(lab):
    lab.train(llama())
    edit_tensors(
        lab.base,
        lambda tensors: {f"{outer}{name}": t for name, t in tensors.items() for outer in ("model.", "language_model.")},
    )
    with pytest.raises(Refusal, match=r"more than one place for `model.layers.0.self_attn.q_proj.weight`"):
        lab.merged()


@pytest.mark.parametrize("kind", ["gemma4-unified", "qwen35", "mistral3"])
def test_towers(kind):
    model = tiny.model(kind)
    trained = peft.PeftModel.from_pretrained(load(model.float), model.tower_adapter)
    layers = [layer for layer in trained.modules() if isinstance(layer, peft.tuners.lora.LoraLayer)]
    want = {layer.base_layer.weight[0, :4].detach().numpy().tobytes(): layer for layer in layers}
    merged = merge_adapters(open_checkpoint(model.float, "base"), [open_adapter(model.tower_adapter, "adapter")])
    parts = [tensor.parts for tensor in merged.tensors.values() if tensor.parts]
    assert len(parts) == len(want) > 0
    for part in parts:
        delta = want[part.base.read(0, 1)[0, :4].tobytes()].get_delta_weight("default").detach()
        assert relative_error(part.update.array(), delta) < 1e-5


@pytest.mark.parametrize("dora", [False, True])
def test_qwen2_vl_with_a_convolution_in_three_dimensions(lab, dora):
    text = TEXT | {"head_dim": 8, "rope_parameters": {"rope_type": "default", "mrope_section": [2, 1, 1]}}
    vision = {"depth": 1, "embed_dim": 16, "hidden_size": 32, "num_heads": 2, "patch_size": 2}
    config = tf.Qwen2VLConfig(text_config=text, vision_config=vision, image_token_id=95, vision_start_token_id=93)
    targets = ["patch_embed.proj", "qkv", "v_proj"]
    trained = lab.train(tf.Qwen2VLForConditionalGeneration(config), target_modules=targets, use_dora=dora)
    assert "visual.patch_embed.proj.weight" in lab.merged().tensors
    ids = torch.tensor([[5, 93, 95, 17, 60]])
    image = {"pixel_values": torch.randn(4, 24), "image_grid_thw": torch.tensor([[1, 2, 2]])}
    lab.check(trained, {"input_ids": ids, "mm_token_type_ids": (ids == 95).long(), **image})
