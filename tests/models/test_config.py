"""Configs as transformers 4 and 5 save them, and configs that must be refused."""

import copy
import inspect
import json

import numpy as np
import pytest
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers.models.auto import modeling_auto

from qconvert.base.errors import Refusal
from qconvert.commands.inputs import Inputs, open_model
from qconvert.models import anatomy, description, registry
from qconvert.models.settings import Setting
from qconvert.outputs.gguf import mapping
from tests.models.editing import edited, refused
from tests.support import tiny


def class_default(config, key):
    saved = config.to_dict()
    rope = saved.get("rope_parameters") or {}
    if key == "rope_local_base_freq":
        return rope["sliding_attention"]["rope_theta"]
    if key == "global_head_dim":
        return config.per_layer_config[saved["num_hidden_layers"] - 1].head_dim
    if key == "rope_theta":
        return rope.get("full_attention", rope)[key]
    if key == "sliding_window":
        return type(config).sliding_window
    if key == "rope_parameters" and "type" in rope:
        return {name: value for name, value in rope.items() if name not in ("rope_type", "max_position_embeddings")}
    return saved[key] if key in saved else rope[key] if key in rope else getattr(config, key)


TOWER_TYPES = {
    ("gemma3_text", "vision"): "siglip_vision_model",
    ("qwen3_5_text", "vision"): "qwen3_5_vision",
    ("qwen3_5_moe_text", "vision"): "qwen3_5_moe_vision",
}
NEVER_READ = {
    "gemma4_unified_text": ["vocab_size_per_layer_input"],
    "gemma4_vision": ["vocab_size", "max_position_embeddings"],
}
SETTINGS = {family.model_type: family.settings for family in registry.FAMILIES} | {
    TOWER_TYPES.get((family.model_type, tower.sense), f"{family.wrappers[0]}_{tower.sense}"): tower.settings
    for family in registry.FAMILIES
    for tower in family.towers
}


@pytest.mark.parametrize("model_type", SETTINGS)
def test_defaults_are_those_of_transformers(model_type):
    config = transformers.AutoConfig.for_model(model_type)
    declared = inspect.getmembers_static(SETTINGS[model_type], lambda member: isinstance(member, Setting))
    defaults = {key: setting.default for key, setting in declared if setting.default}
    if "rope_parameters" in defaults or model_type == "gemma4_vision":  # which hold the bases
        defaults.pop("rope_theta", None)
    if model_type.startswith("gemma4_") and model_type.endswith("text"):
        config.allow_global_per_layer_attribute_access = True
    for key in NEVER_READ.get(model_type, ()):
        del defaults[key]
    assert defaults == {key: class_default(config, key) for key in defaults}


@pytest.mark.parametrize("family", registry.FAMILIES, ids=lambda family: family.model_type)
def test_the_class_and_the_tying_are_those_of_transformers(family):
    assert family.causal_lm == modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES[family.model_type]
    for model_type in family.wrappers or [family.model_type]:
        ties = anatomy.ties_head({"model_type": model_type}, is_head_stored=False)
        assert ties == transformers.AutoConfig.for_model(model_type).tie_word_embeddings


def as_transformers_4(text):
    rope = text.pop("rope_parameters")
    if "full_attention" in rope:
        text["rope_local_base_freq"] = rope["sliding_attention"]["rope_theta"]
        text["sliding_window_pattern"] = text.pop("layer_types").index("full_attention") + 1
        rope = rope["full_attention"]
    text |= {key: rope.pop(key) for key in ("rope_theta", "partial_rotary_factor") if key in rope}
    rope["type"] = rope.pop("rope_type")
    text["rope_scaling"] = None if rope["type"] == "default" and len(rope) == 1 else rope


def as_first_gemma4(text):
    changes = text.pop("per_layer_config")["3"]
    text |= {"global_head_dim": changes["head_dim"], "num_global_key_value_heads": changes.get("num_key_value_heads")}


def as_first_phi3(text):
    as_transformers_4(text)
    text["rope_scaling"] = {key: text["rope_scaling"][key] for key in ("long_factor", "short_factor")} | {"type": "su"}


@pytest.mark.parametrize(
    ("kind", "rewrite"),
    [(kind, as_transformers_4) for kind in ("llama", "mixtral", "mistral3", "gemma2", "gemma3", "qwen2", "qwen35")]
    + [("phi4", as_transformers_4), ("phi3", as_first_phi3), ("gemma4", as_first_gemma4)]
    + [("gemma4-ple", as_first_gemma4), ("gemma3", lambda text: text.update(hidden_size=256.0))],
)
def test_older_spellings_give_the_same_model(kind, rewrite):
    checkpoint = open_model(tiny.model(kind).float, Inputs())
    older = edited(checkpoint)
    rewrite(older.text_config)
    want, got = mapping.language_model(checkpoint), mapping.language_model(older)
    assert (got.metadata, got.notes, got.tensors.keys()) == (want.metadata, want.notes, want.tensors.keys())
    for name in want.tensors:
        if name.startswith("rope_"):
            np.testing.assert_array_equal(got.tensors[name].array(), want.tensors[name].array())


def test_sparse_config_takes_the_class_defaults_and_says_so():
    checkpoint = open_model(tiny.model("gemma3", head_dim=256, query_pre_attn_scalar=256).float, Inputs())
    sparse = edited(checkpoint, rope_scaling={"rope_type": "linear", "factor": 8.0})
    for key in ("head_dim", "query_pre_attn_scalar", "rope_parameters", "layer_types", "rms_norm_eps"):
        del sparse.text_config[key]
    model = mapping.language_model(sparse)
    assert model.metadata == mapping.language_model(checkpoint).metadata
    [note] = model.notes
    assert "`text_config.head_dim` = 256" in note
    assert "`text_config.rope_theta` = 1000000.0" in note


@pytest.mark.parametrize(("kind", "window"), [("mistral", 1024), ("phi3", 2047), ("qwen2", 512)])
def test_a_sliding_window_is_stated_and_leaves_the_context_length_alone(kind, window):
    changes = {"sliding_window": window, "use_sliding_window": True, "max_window_layers": 1, "layer_types": None}
    model = mapping.language_model(edited(open_model(tiny.model(kind).float, Inputs()), **changes))
    assert model.metadata[f"{model.architecture}.context_length"] > window
    assert model.metadata[f"{model.architecture}.attention.sliding_window"] == window


@pytest.mark.parametrize(
    "config",
    [
        {"model_type": "falcon"},
        {"model_type": "llava", "text_config": {"model_type": "falcon"}},
        {"model_type": "mistral3", "text_config": {"model_type": "mistral4"}},
        {"model_type": "llama", "architectures": ["LoopedLlamaForCausalLM"], "auto_map": {"AutoModel": "a.B"}},
    ],
)
def test_other_families_get_the_route_that_works(config):
    [problem] = refused(mapping.check_config, config)
    assert problem.check == "unsupported-family"
    assert "qconvert merge" in problem.hint
    assert "convert_hf_to_gguf.py" in problem.hint


def test_a_copy_of_the_standard_code_is_no_obstacle():
    config = {"model_type": "phi3", "architectures": ["Phi3ForCausalLM"], "auto_map": {"AutoModel": "a.B"}}
    assert mapping.check_config(config).architecture.name == "phi3"


YARN = {"rope_type": "yarn", "factor": 4.0}


@pytest.mark.parametrize(
    ("check", "model_type", "key", "value"),
    [
        ("unsupported-config", "llama", "hidden_act", "gelu"),
        ("unsupported-config", "llama", "rope_scaling", {"type": "novel", "factor": 2.0}),
        ("unsupported-config", "llama", "rope_scaling", YARN | {"beta_fast": 16}),
        ("unsupported-config", "llama", "rope_scaling", YARN | {"truncate": False}),
        ("unsupported-config", "llama", "partial_rotary_factor", 0.5),
        ("unsupported-config", "qwen2", "rope_scaling", {"rope_type": "llama3"}),
        ("unsupported-config", "qwen2", "head_dim", 64),
        ("unsupported-config", "qwen3", "attention_bias", True),
        ("unsupported-config", "qwen3_moe", "norm_topk_prob", False),
        ("unsupported-config", "qwen3_5_text", "linear_value_head_dim", 64),
        ("unsupported-config", "gemma2", "attn_logit_softcapping", None),
        ("unsupported-config", "gemma3_text", "use_bidirectional_attention", True),
        ("unsupported-config", "gemma3_text", "layer_types", ["full_attention"] + ["sliding_attention"] * 25),
        ("unsupported-config", "gemma4_text", "num_kv_shared_layers", 1),
        ("unsupported-config", "gemma4_text", "per_layer_config", {"29": {"head_dim": 512}}),
        ("unsupported-config", "gemma4_text", "vocab_size_per_layer_input", 1000),
        ("unsupported-config", "gpt2", "scale_attn_by_inverse_layer_idx", True),
        ("bad-config", "llama", "num_hidden_layers", 10**9),
        ("bad-config", "llama", "num_key_value_heads", 5),
        ("bad-config", "llama", "rms_norm_eps", "1e-5"),
        ("bad-config", "llama", "rope_scaling", {"type": "linear"}),
        ("bad-config", "phi3", "rope_scaling", {"type": "longrope", "short_factor": [1], "long_factor": [1]}),
    ],
)
def test_settings_are_refused_by_name_from_the_config_alone(check, model_type, key, value):
    [problem] = refused(mapping.check_config, {"model_type": model_type, key: value})
    assert problem.check == check
    assert key in problem.message


def places(value):
    for key, item in value.items():
        yield value, key
        if isinstance(item, dict):
            yield from places(item)


ODD_VALUES = [None, True, 0, -1, 1, 3, 0.5, 1e-30, 1e30, 10**400, float("nan"), "", "yarn", [], [1], [[]], {}, {"a": 1}]


@settings(max_examples=400)
@given(st.sampled_from(sorted(tiny.KINDS)), st.data())
def test_a_damaged_config_is_refused_or_harmless(kind, data):
    config = json.loads((tiny.model(kind).float / "config.json").read_bytes())
    level, key = data.draw(st.sampled_from(list(places(config))))
    level[key] = copy.deepcopy(data.draw(st.sampled_from(ODD_VALUES)))
    description.tensor_problems(config, {})
    try:
        assert mapping.check_config(config) in registry.FAMILIES
    except Refusal as refusal:
        assert refusal.problems[0].hint
