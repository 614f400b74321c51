"""The layouts that checkpoints come in, and tensors that disagree with the config."""

from dataclasses import replace

import numpy as np
import pytest
import transformers

from qconvert.commands.inputs import Inputs, open_model
from qconvert.core import views
from qconvert.core.lowrank import Merged
from qconvert.models.description import tensor_problems
from qconvert.outputs.gguf import mapping
from tests.models.editing import edited, refused
from tests.support import tiny


def opened(kind, **text_config):
    return edited(open_model(tiny.model(kind).float, Inputs()), **text_config)


def assert_same(checkpoint, other):
    want, got = mapping.language_model(checkpoint).tensors, mapping.language_model(other).tensors
    assert got.keys() == want.keys()
    for name in want:
        np.testing.assert_array_equal(got[name].array(), want[name].array(), err_msg=name)


@pytest.mark.parametrize("kind", tiny.KINDS)
def test_what_transformers_saves_has_no_problem(kind):
    checkpoint = opened(kind)
    assert tensor_problems(checkpoint.config, checkpoint.tensors)[0] == []


def test_all_disagreements_are_reported_together():
    checkpoint = opened("llama", intermediate_size=768)
    del checkpoint.tensors["model.layers.2.self_attn.k_proj.weight"], checkpoint.tensors["lm_head.weight"]
    checkpoint.tensors["model.layers.0.self_attn.q_proj.bias"] = views.zeros((256,))
    problems = refused(mapping.language_model, checkpoint)
    assert list(problems) == tensor_problems(checkpoint.config, checkpoint.tensors)[0]
    up, down, missing, extra = problems
    assert (up.check, up.expected, up.found) == ("tensor-shape", "768 x 256", "512 x 256")
    assert "`model.layers.{0..3}.mlp.down_proj.weight`" in down.message
    assert missing.check == "missing-tensor"
    assert "`lm_head.weight`, `model.layers.2.self_attn.k_proj.weight`" in missing.message
    assert (extra.check, "q_proj.bias" in extra.message) == ("extra-tensor", True)


def test_layers_beyond_the_config_are_fatal():
    [problem] = refused(mapping.language_model, opened("llama", num_hidden_layers=3))
    assert (problem.check, "model.layers.3." in problem.message) == ("extra-tensor", True)


def test_a_missing_expert_is_named():
    checkpoint = opened("mixtral")
    del checkpoint.tensors["model.layers.1.block_sparse_moe.experts.5.w2.weight"]
    [problem] = refused(mapping.language_model, checkpoint)
    assert "experts.5.w2.weight" in problem.message


@pytest.mark.parametrize(
    "changes", [{"model_type": "falcon"}, {"architectures": ["LlamaModel"]}, {"hidden_act": "relu"}]
)
def test_a_missing_matrix_is_found_where_no_gguf_can_be_written(changes):
    checkpoint = opened("llama", **changes)
    assert tensor_problems(checkpoint.config, checkpoint.tensors)[0] == []
    del checkpoint.tensors["model.layers.1.mlp.down_proj.weight"]
    [problem], _ = tensor_problems(checkpoint.config, checkpoint.tensors)
    assert problem.message == "the checkpoint lacks `model.layers.1.mlp.down_proj.weight`"


@pytest.mark.parametrize(
    ("kind", "old", "new"),
    [
        ("gemma3", "language_model.model.", "model.language_model."),
        ("gemma4", "model.language_model.", "model."),
        ("qwen35", "model.language_model.", "model."),
        ("qwen3", "model.", ""),
        ("gpt2", "transformer.", ""),
        ("qwen3", "model.embed_tokens.", "lm_head."),
    ],
)
def test_other_names_for_the_same_weights(kind, old, new):
    checkpoint = opened(kind)
    renamed = {name.replace(old, new, 1): tensor for name, tensor in checkpoint.tensors.items()}
    assert renamed.keys() != checkpoint.tensors.keys()
    assert_same(checkpoint, replace(checkpoint, tensors=renamed))


@pytest.mark.parametrize("kind", ["mixtral", "qwen3-moe", "qwen35-moe"])
def test_experts_as_transformers_holds_them_in_memory(kind, tmp_path):
    folder = tiny.model(kind).float
    model = getattr(transformers, tiny.KINDS[kind].model_class).from_pretrained(folder)
    model.save_pretrained(tmp_path, save_original_format=False)
    fused, split = open_model(tmp_path, Inputs()), open_model(folder, Inputs())
    assert any(name.endswith("gate_up_proj") for name in fused.tensors.keys() - split.tensors.keys())
    assert_same(split, fused)


def test_gemma2_takes_a_stored_head_only_if_it_is_the_embedding():
    checkpoint = opened("gemma2")
    embedding = checkpoint.tensors["lm_head.weight"] = checkpoint.tensors["model.embed_tokens.weight"]
    assert_same(opened("gemma2"), checkpoint)
    values = embedding.array()
    values[-1, -1] += 1
    checkpoint.tensors["lm_head.weight"] = views.constant(values)
    assert [problem.check for problem in refused(mapping.language_model, checkpoint)] == ["untied-head"]


@pytest.mark.parametrize(
    ("kind", "name", "shape"),
    [
        ("gemma4-ple", "model.language_model.layers.3.self_attn.k_proj.weight", (256, 256)),
        ("gemma4", "model.language_model.layers.1.self_attn.v_proj.weight", (128, 256)),
        ("gemma3", "vision_tower.vision_model.head.mlp.fc1.weight", (128, 64)),
        ("llama", "model.layers.0.self_attn.rotary_emb.inv_freq", (32,)),
        ("gpt2", "transformer.h.0.attn.bias", (1, 1, 8, 8)),
    ],
)
def test_unused_weights_are_left_out_and_their_updates_reported(kind, name, shape):
    checkpoint = opened(kind)
    checkpoint.tensors[name] = views.zeros(shape)
    assert_same(opened(kind), checkpoint)
    assert mapping.language_model(checkpoint).notes == []
    checkpoint.tensors[name] = Merged(views.zeros(shape), views.constant(np.ones(shape)))
    [note] = mapping.language_model(checkpoint).notes
    assert f"`{name}`: the model never uses" in note
    assert mapping.tower_updates(checkpoint) == []


def test_the_draft_layer_is_left_out():
    checkpoint = opened("qwen35")
    without = {name: tensor for name, tensor in checkpoint.tensors.items() if not name.startswith("mtp.")}
    assert len(without) < len(checkpoint.tensors)
    assert_same(checkpoint, replace(checkpoint, tensors=without))
    assert "mtp" in mapping.language_model(checkpoint).notes[0]


@pytest.mark.parametrize("kind", ["llama", "mixtral", "gemma4-moe", "qwen35-moe", "gpt2"])
def test_every_matrix_keeps_its_base_and_update(kind):
    model = tiny.model(kind)
    base = mapping.language_model(open_model(model.nf4, Inputs())).tensors
    changed = 0
    for name, tensor in mapping.language_model(open_model(model.adapter, Inputs())).tensors.items():
        if not np.array_equal(tensor.array(), base[name].array()):
            np.testing.assert_array_equal(tensor.parts.base.array(), base[name].array())
            np.testing.assert_allclose(tensor.parts.update.array(), tensor.array() - base[name].array(), atol=1e-6)
            changed += 1
    assert changed >= 8
