"""`--adapter-only`: real llama.cpp with `--lora` gives the logits of PEFT's unmerged forward pass."""

import numpy as np
import pytest
import torch

from qconvert.adapters import open_adapter
from qconvert.base.errors import Refusal
from qconvert.commands.gguf import gguf
from qconvert.core import views
from qconvert.core.checkpoint import Checkpoint
from qconvert.core.lowrank import LowRank, Merged
from qconvert.outputs.gguf.lora_file import lora_tensors
from tests.adapters import lab
from tests.support import tiny
from tests.support.ggufs import package_types
from tests.support.references import llama_logits, relative_error


def error_with_lora(folder, base, adapters, want, **options):
    gguf(base, output=folder / "base.gguf", outtype="f32")
    gguf(base=base, adapters=adapters, output=folder / "lora.gguf", adapter_only=True, **options)
    return relative_error(llama_logits(folder / "base.gguf", tiny.PROMPT, "--lora", folder / "lora.gguf")[1], want)


def train(kind, folder, **options):
    """An adapter on the kind's float model, and PEFT's logits with it."""
    model = tiny.model(kind)
    trained = lab.adapt(lab.load(model.float), folder, saving={"save_embedding_layers": False}, **options)
    return model, lab.logits(trained, {"input_ids": torch.tensor([model.ids])})[0]


# Between them: interleaved heads, stacked and split experts, reordered columns, fused and transposed matrices.
@pytest.mark.parametrize(
    "kind", ["llama", "mixtral", "gemma3", "gemma4-moe", "qwen3-moe", "qwen35-moe", "phi3", "gpt2"]
)
def test_families(tmp_path, kind):
    model = tiny.model(kind)
    assert relative_error(model.base_logits, model.logits) > 0.05
    assert error_with_lora(tmp_path, model.nf4, [model.adapter], model.logits) < 2e-3


@pytest.mark.parametrize(
    "options",
    [
        {"target_modules": "all-linear", "use_rslora": True, "lora_alpha": 2},
        {"target_modules": "all-linear", "rank_pattern": {"k_proj": 7}, "alpha_pattern": {"layers.1.mlp.up_proj": 20}},
        {"target_modules": ["embed_tokens", "lm_head"]},
    ],
    ids=["rslora", "patterns", "embedding-and-head"],
)
def test_scales_and_embeddings(tmp_path, options):
    model, want = train("llama", tmp_path / "adapter", **options)
    assert relative_error(model.float_logits, want) > 0.05
    assert error_with_lora(tmp_path, model.float, [tmp_path / "adapter"], want) < 2e-3


@pytest.mark.parametrize("saved_as", [torch.float32, torch.bfloat16])
def test_saved_copies_of_the_unchanged_head_and_embedding(tmp_path, saved_as):
    model, adapter = tiny.model("llama"), tmp_path / "adapter"
    trained = lab.adapt(lab.load(model.float), adapter, target_modules=["q_proj", "lm_head"])
    copies = ("lm_head.base_layer.weight", "embed_tokens.weight")
    lab.edit_tensors(adapter, lambda saved: saved | {k: t.to(saved_as) for k, t in saved.items() if k.endswith(copies)})
    assert any(key.endswith(copies) for key in open_adapter(adapter, "adapter").tensors)
    want = lab.logits(trained, {"input_ids": torch.tensor([model.ids])})[0]
    assert error_with_lora(tmp_path, model.float, [adapter], want) < 2e-3


def test_weighted_adapters_become_one_file(tmp_path):
    model, _ = train("llama", tmp_path / "second", target_modules=["q_proj", "down_proj"])
    inputs = {"adapters": [model.adapter, tmp_path / "second"], "weights": [0.5, -1]}
    gguf(base=model.float, output=tmp_path / "merged.gguf", outtype="f32", **inputs)
    want = llama_logits(tmp_path / "merged.gguf", tiny.PROMPT)[1]
    assert error_with_lora(tmp_path, model.float, want=want, **inputs) < 1e-4


@pytest.mark.parametrize(("outtype", "types"), [("f16", {"F16"}), ("bf16", {"BF16"}), ("q8_0", {"Q8_0", "F16"})])
def test_smaller_types(tmp_path, outtype, types):
    model = tiny.model("llama")
    assert error_with_lora(tmp_path, model.nf4, [model.adapter], model.logits, outtype=outtype) < 0.02
    assert set(package_types(tmp_path / "lora.gguf").values()) == types


@pytest.mark.parametrize(
    ("kind", "options", "named"),
    [
        ("llama", {"use_dora": True}, "q_proj"),
        ("llama", {"modules_to_save": ["lm_head"]}, "lm_head"),
        ("llama", {"modules_to_save": ["input_layernorm"]}, "input_layernorm"),
        ("llama", {"trainable_token_indices": [3, 4]}, "embed_tokens"),
        ("qwen2", {"bias": "lora_only"}, "q_proj.bias"),
        ("qwen3", {"target_modules": ["embed_tokens"]}, "lm_head|embedding"),
        ("qwen3", {"target_modules": ["lm_head"]}, "lm_head"),
        ("qwen3", {"target_modules": ["embed_tokens"], "ensure_weight_tying": True}, "lm_head|embedding"),
        ("gemma4-ple", {"target_modules": ["per_layer_model_projection"]}, "per_layer_model_proj"),
        ("gpt2", {"target_modules": ["wpe"]}, "position_embd"),
    ],
)
def test_what_the_file_cannot_carry_is_refused(tmp_path, kind, options, named):
    model, _ = train(kind, tmp_path / "adapter", **{"target_modules": ["q_proj"]} | options)
    with pytest.raises(Refusal, match=rf"error\[adapter-only\].*({named})"):
        gguf(tmp_path / "adapter", base=model.float, output=tmp_path / "lora.gguf", adapter_only=True)
    assert not (tmp_path / "lora.gguf").exists()


def test_a_tower_update_is_refused_unless_dropped(tmp_path):
    model = tiny.model("gemma3")
    adapters = [model.adapter, model.tower_adapter]
    with pytest.raises(Refusal, match="vision_tower"):
        gguf(adapters=adapters, output=tmp_path / "lora.gguf", adapter_only=True)
    with pytest.raises(Refusal, match="changes nothing in the language model"):
        gguf(model.tower_adapter, output=tmp_path / "lora.gguf", adapter_only=True, text_only=True)
    assert error_with_lora(tmp_path, model.nf4, adapters, model.logits, text_only=True) < 2e-3


def test_a_whole_model_is_refused(tmp_path):
    with pytest.raises(Refusal, match="needs an `--adapter`"):
        gguf(tiny.model("llama").float, output=tmp_path / "lora.gguf", adapter_only=True)


@pytest.fixture
def adapted(tmp_path):
    """`a` and `b` have updates of unequal rank, and `c` has none."""
    random = np.random.default_rng(0)
    before = {name: views.constant(random.normal(size=(6, 10))) for name in "abc"}

    def merged(name, rank):
        left, right = random.normal(size=(6, rank)), random.normal(size=(rank, 10))
        return Merged(before[name], LowRank((6, 10), rank, lambda _: left, lambda _: right))

    return Checkpoint("base", tmp_path, {}, before | {"a": merged("a", 2), "b": merged("b", 3)}, unmerged=before)


@pytest.mark.parametrize(
    "view",
    [
        lambda a, b, c: views.stack([c, a, b]),
        lambda a, b, c: views.concat([c, b, a]),
        lambda a, b, c: views.transpose(views.concat([c, b, a])),
        lambda a, b, c: views.transpose(views.stack([c, b, a])),
        lambda a, b, c: views.take_columns(views.take_rows(views.concat([a, b]), [7, 0, 11, 3]), [9, 2, 4]),
    ],
)
def test_factors_follow_any_rearrangement(adapted, view):
    tensors = lora_tensors(adapted, lambda checkpoint: {"x": view(**checkpoint.tensors)})
    want = view(**adapted.tensors).parts.update.array()
    np.testing.assert_allclose(tensors["x.lora_b"].array() @ tensors["x.lora_a"].array(), want, atol=1e-5)


def test_a_rearrangement_that_breaks_up_rows_is_refused(adapted):
    with pytest.raises(Refusal, match="mixed"):
        lora_tensors(adapted, lambda checkpoint: {"x": views.reshape(checkpoint.tensors["a"], (4, 15))})


def test_a_family_that_makes_up_for_llama_cpps_attention_scale(tmp_path):
    model = tiny.model("gemma2", query_pre_attn_scalar=32)
    assert error_with_lora(tmp_path, model.nf4, [model.adapter], model.logits) < 2e-3
