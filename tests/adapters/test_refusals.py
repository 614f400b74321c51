"""Each refusal names its cause and remedy, and leaves nothing behind. These start from PEFT's files in golden/."""

import json
import shutil

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from safetensors.numpy import load_file, save_file

from qconvert.adapters import merge_adapters, open_adapter
from qconvert.adapters.record import merged_adapters
from qconvert.base.errors import Refusal
from qconvert.base.warning import ConversionWarning
from qconvert.commands.merge import merge
from qconvert.commands.verify import verify
from qconvert.models.loading import open_checkpoint
from tests.support.references import GOLDEN

CURRENT = GOLDEN / "adapters" / "transformers-5.27.1-peft-0.22.0"
OLD = GOLDEN / "adapters" / "transformers-4.51.3-peft-0.15.2"
V_PROJ = "base_model.model.model.layers.0.self_attn.v_proj"


def variant(folder, source="llama-patterns", tensors=lambda tensors: tensors, stack=CURRENT, **config):
    """A copy of a golden adapter or base, with changes."""
    shutil.copytree(stack / source, folder, dirs_exist_ok=True)
    prefix = "adapter_" if "-" in source else ""
    path = folder / f"{prefix}config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | config))
    path = folder / f"{prefix}model.safetensors"
    save_file({name: np.array(value) for name, value in tensors(load_file(path)).items()}, path, {"format": "pt"})
    return folder


def each(part, change):
    return lambda tensors: {name: change(value) if part in name else value for name, value in tensors.items()}


def without(part):
    return lambda tensors: {name: value for name, value in tensors.items() if part not in name}


def plus(name, *shape):
    return lambda tensors: tensors | {name: np.ones(shape, np.float32)}


def ending_in(last):
    return lambda value: np.append(value.ravel()[:-1], np.float32(last)).reshape(value.shape)


def refused(tmp_path, adapters, base=CURRENT / "llama", **options):
    (out := tmp_path / "out").mkdir()
    with pytest.raises(Refusal) as caught:
        merge(base=base, adapters=adapters, output=out / "merged", threads=1, **options)
    assert not list(out.iterdir())
    assert caught.value.problems[-1].hint
    return str(caught.value)


WITHOUT_A_BASE = [
    ({"tensors": lambda _: {}}, "adapter-empty", "holds no tensors"),
    ({"tensors": lambda _: {"lm_head.weight": np.ones((2, 2), "f")}}, "adapter-empty", "no LoRA tensors"),
    ({"tensors": each("lora_B", np.zeros_like)}, "adapter-zero", "the result would be the base"),
    ({"tensors": each("lora", lambda value: value.ravel()[:0])}, "adapter-partitioned", "zero_to_fp32.py"),
    ({"tensors": each("lora_A", np.ravel)}, "adapter-partitioned", "FULL_STATE_DICT"),
    ({"tensors": each("lora_A", lambda value: value.astype("u1"))}, "adapter-packed", "packed or integer"),
    ({"tensors": without("0.self_attn.v_proj.lora_B")}, "adapter-incomplete", "v_proj.lora_B`"),
    ({"tensors": each("lora_B", lambda value: value[:, :1])}, "adapter-damaged", "do not fit each other"),
    ({"tensors": plus(f"{V_PROJ}.lora_E", 4, 1)}, "adapter-unused", "lora_E"),
    ({"tensors": plus(f"{V_PROJ}.lora_A.other.weight", 4, 16)}, "adapter-ambiguous", "more than one adapter"),
    ({"source": "llama-dora", "use_dora": False}, "adapter-unused", "lora_magnitude_vector"),
    ({"source": "llama-tokens", "tensors": without("tokens_delta")}, "adapter-incomplete", "trainable_tokens_delta"),
    ({"source": "llama-tokens", "trainable_token_indices": [1]}, "adapter-damaged", "for 1 distinct tokens"),
    (
        {"source": "gemma3-towers", "tensors": each("patch_embedding.lora_B", lambda value: value[:, :1])},
        "adapter-unmergeable",
        "grouped convolution",
    ),
    ({"use_dora": True}, "adapter-incomplete", "lora_magnitude_vector"),
    ({"bias": "some"}, "adapter-config", "`none`, `all` or `lora_only`"),
    ({"trainable_token_indices": [-1]}, "adapter-config", "a list of token ids"),
    ({"use_bdlora": {"nblocks": 3, "target_modules_bd_a": ["v_proj"]}}, "adapter-damaged", "in 3 blocks"),
    ({"source": "llama-dora", "tensors": each("magnitude", lambda value: value[:3])}, "adapter-damaged", "of 3 for"),
    ({"r": 16}, "adapter-rank", "expected 16, found 2"),
    ({"init_lora_weights": "pissa_niter_4"}, "adapter-altered-base", "path_initial_model_for_weight_conversion"),
    ({"init_lora_weights": "OLoRA"}, "adapter-altered-base", "OLoRA altered"),
    ({"init_lora_weights": "loftq"}, "adapter-altered-base", "LoftQ altered"),
    ({"init_lora_weights": "corda"}, "adapter-altered-base", "CorDA altered"),
    ({"init_lora_weights": "astra"}, "adapter-altered-base", "Astra altered"),
    ({"init_lora_weights": "lora_ga"}, "adapter-altered-base", "LoRA-GA altered"),
    ({"init_lora_weights": "novel"}, "adapter-option", "`novel`"),
    ({"kasa_config": {"beta": 0.1}}, "adapter-altered-base", "KaSA"),
    ({"peft_type": "PROMPT_TUNING"}, "adapter-unmergeable", "not a change to the weights"),
    ({"peft_type": "IA3"}, "adapter-kind", "merge_and_unload"),
    ({"alora_invocation_tokens": [3, 4]}, "adapter-unmergeable", "aLoRA"),
    ({"arrow_config": {"top_k": 3}}, "adapter-unmergeable", "Arrow"),
    ({"use_qalora": True}, "adapter-unmergeable", "QA-LoRA"),
    ({"use_qa_lora": True}, "adapter-kind", "swift export"),
    ({"swift_type": "LONGLORA"}, "adapter-kind", "`LONGLORA`"),
    ({"nvfp4_merge_aware": {"scale_mode": "fresh"}}, "adapter-kind", "axolotl merge-lora"),
    ({"lora_alpha": 0, "alpha_pattern": {}}, "adapter-scale", "`lora_alpha` in `adapter_config.json` is 0"),
    ({"lora_alpha": 0, "alpha_pattern": {"q_proj": 2}}, "adapter-scale", "`lora_alpha` in"),
    ({"alpha_pattern": {"v_proj": 0.0}}, "adapter-scale", "`alpha_pattern` in"),
    ({"source": "mixtral-square", "lora_alpha": 0}, "adapter-scale", "`lora_alpha` in"),
    ({"tensors": each("lora", lambda value: value[: len(value) // 2])}, "adapter-partitioned", "one rank's shard"),
    ({"r": 8}, "adapter-rank", "one shard of 4"),
    ({"tensors": each("1.self_attn.v_proj.lora_B", ending_in(np.nan))}, "not-finite", "v_proj.lora_B.weight`"),
    ({"source": "llama-dora", "tensors": each("magnitude", ending_in(np.inf))}, "not-finite", "infinity"),
    ({"use_new_scaling": True}, "adapter-option", "`use_new_scaling`"),
    ({"lora_alpha": None}, "adapter-config", "`lora_alpha` in `adapter_config.json` is missing"),
    ({"lora_alpha": float("nan")}, "adapter-config", "found NaN"),
    ({"use_rslora": "false"}, "adapter-config", 'expected true or false, found "false"'),
    ({"lora_B_layout": "mixed"}, "adapter-config", "`rank_major` or `grouped_by_expert`"),
    ({"layer_replication": [[0, 1 << 30]]}, "adapter-config", "at most 4096 layers"),
    ({"alpha_pattern": {"q_proj(": 1}}, "adapter-config", "not a regular expression"),
]


@pytest.mark.parametrize(("changes", "check", "text"), WITHOUT_A_BASE)
def test_refused_before_the_base_is_opened(tmp_path, changes, check, text):
    adapter = variant(tmp_path / "adapter", **changes)
    with pytest.raises(Refusal, match=check):
        open_adapter(adapter, "adapter")
    message = refused(tmp_path, [adapter])
    assert f"[{check}]" in message
    assert text in message
    assert check in [problem.check for problem in verify(adapter).findings]


@pytest.mark.parametrize(
    ("lost", "text"),
    [("adapter_config.json", "holds an adapter's scale"), ("adapter_model.safetensors", "no `adapter_model.safe")],
)
def test_a_lost_file(tmp_path, lost, text):
    (variant(tmp_path / "adapter") / lost).unlink()
    assert text in refused(tmp_path, [tmp_path / "adapter"])


@pytest.mark.parametrize(
    ("changes", "text"),
    [
        ({"fine_tune_type": "full"}, "mlx_lm.fuse"),
        ({"lora_parameters": {"scale": 0}}, "`scale` in `adapter_config.json` is 0"),
        ({"unsloth_mlx_lora_module_scales": {"model.embed_tokens": 0}}, "update to `model.embed_tokens` by zero"),
        ({"fine_tune_type": "lora"}, "`model.embed_tokens.m`"),
        ({"lora_parameters": {"rank": 2, "alpha": 4}}, "`scale` in `adapter_config.json` is missing"),
    ],
)
def test_mlx(tmp_path, changes, text):
    path = shutil.copytree(GOLDEN / "adapters/mlx-lm-0.32.2/llama-dora", tmp_path / "adapter") / "adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))
    assert text in refused(tmp_path, [path.parent])


@pytest.mark.parametrize("role", ["embed_tokens.lora_b", "embed_tokens.m"])
def test_mlx_tensors_that_do_not_fit(tmp_path, role):
    path = shutil.copytree(GOLDEN / "adapters/mlx-lm-0.32.2/llama-dora", tmp_path / "adapter") / "adapters.safetensors"
    save_file(each(role, lambda value: value[:1].copy())(load_file(path)), path)
    assert "do not fit each other" in refused(tmp_path, [path.parent])


def with_lora_biases(tensors):
    return tensors | {name.replace("weight", "bias"): b[:, 0] for name, b in tensors.items() if "lora_B" in name}


WITH_THE_BASE = [
    ({"tensors": lambda t: {k.replace("self_attn", "attention"): v for k, v in t.items()}}, "unmatched", "{0..1}"),
    ({"tensors": plus("base_model.model.v_head.weight", 1, 16)}, "unmatched", "`v_head.weight`"),
    ({"tensors": plus("base_model.model.model.norm.weight", 9)}, "shape", "expected 9 by the adapter, found 16"),
    ({"tensors": without("layers.1.")}, "layers", "no update for `model.layers.1.self_attn.q_proj.weight`"),
    ({"tensors": with_lora_biases, "lora_bias": True}, "unmergeable", "the model has none there"),
    ({"modules_to_save": ["lm_head"]}, "incomplete", "lists `lm_head` in `modules_to_save`"),
    ({"source": "llama-tokens", "tensors": each("delta", lambda value: value[:, :9])}, "shape", "64 x 9 by"),
    ({"task_type": "SEQ_CLS"}, "head", "neither it nor the base holds the classifier"),
    ({"layer_replication": [[0, 3]]}, "shape", "repeats layer 2"),
    (
        {"tensors": lambda t: t | {k.replace("model.layers", "model.language_model.layers"): v for k, v in t.items()}},
        "ambiguous",
        "two updates",
    ),
]


@pytest.mark.parametrize(("changes", "check", "text"), WITH_THE_BASE)
def test_refused_with_the_base(tmp_path, changes, check, text):
    message = refused(tmp_path, [variant(tmp_path / "adapter", **changes)])
    assert f"[adapter-{check}]" in message
    assert text in message


@pytest.mark.parametrize("name", ["model.embed_tokens.weight", "model.layers.0.self_attn.v_proj.weight"])
def test_a_base_with_a_scalar_for_a_matrix(tmp_path, name):
    base = variant(tmp_path / "base", "llama", plus(name))
    assert "found a scalar" in refused(tmp_path, [CURRENT / "llama-dora"], base)


@pytest.mark.parametrize(
    ("base", "adapter", "text"),
    [
        ({"auto_map": {}}, {"fan_in_fan_out": True}, "nothing shows whether the model stores"),
        ({"layer_types": ["sliding", "full"]}, {"layer_replication": [[0, 2]]}, "layers that are all alike"),
        (
            {},
            {
                "tensors": plus("base_model.model.score.weight", 3, 9),
                "task_type": "SEQ_CLS",
                "modules_to_save": ["score"],
            },
            "expected 9 by the adapter, found 16",
        ),
        ({"model_type": "gemma3_text"}, {"source": "llama-dora", "stack": OLD}, "when it trained DoRA"),
        ({}, {"source": "mixtral-square"}, "no place for the adapter's `model.layers.0.mlp.experts`"),
        ({}, {"source": "mixtral-experts", "stack": OLD}, "experts.{0..2}.gate_proj`"),
    ],
)
def test_refused_with_this_base(tmp_path, base, adapter, text):
    base = variant(tmp_path / "base", "llama", **base)
    assert text in refused(tmp_path, [variant(tmp_path / "adapter", **adapter)], base)


def test_adapters_with_different_stacks_of_layers(tmp_path):
    repeating = variant(tmp_path / "adapter", layer_replication=[[0, 2], [0, 2]])
    assert "differ in `layer_replication`" in refused(tmp_path, [repeating, CURRENT / "llama-dora"])


def test_a_tensor_parallel_shard_is_not_taken_for_the_wrong_base(tmp_path):
    adapter = variant(tmp_path / "adapter", tensors=each("lora_B", lambda value: value[: len(value) // 2]))
    message = refused(tmp_path, [adapter])
    assert "[adapter-partitioned]: the adapter looks like one rank's shard of 2" in message
    assert "adapter-shape" not in message


def test_a_base_with_twice_the_values_is_not_taken_for_a_shard(tmp_path):
    adapter = variant(tmp_path / "adapter", tensors=each("v_proj.lora_B", lambda value: value[: len(value) // 2]))
    assert "[adapter-shape]" in refused(tmp_path, [adapter])


@pytest.mark.parametrize(
    ("base", "source", "factor", "scale", "named"),
    [
        ("llama", "llama-patterns", "1.self_attn.v_proj.lora_B", 1e3, "1.self_attn.v_"),
        ("llama", "llama-patterns", "lora", 1e30, "v_proj"),
        ("mixtral", "mixtral-square", "lora_B", 1e3, "experts"),
    ],
)
def test_a_diverged_adapter(tmp_path, base, source, factor, scale, named):
    adapter = variant(tmp_path / "adapter", source, each(factor, lambda value: value * scale))
    [finding] = verify(adapter).findings
    assert (finding.check, named in finding.message) == ("adapter-diverged", True)
    message = refused(tmp_path, [adapter], CURRENT / base)
    assert "[adapter-diverged]" in message and named in message


@pytest.mark.parametrize(("ratio", "diverged"), [(5, False), (20, True)])
def test_an_update_that_dwarfs_the_weights(tmp_path, ratio, diverged):
    """With the weights of a real model's size, which the adapter alone does not show to be too small for it."""
    base = variant(tmp_path / "base", "llama", each("v_proj", lambda value: value * (0.02 / value.std())))
    tensors = load_file(CURRENT / "llama-patterns" / "adapter_model.safetensors")
    a, b = (tensors[f"{V_PROJ}.lora_{factor}.weight"] for factor in "AB")
    alpha = float(ratio * 0.02 * len(a) / np.sqrt(np.mean((b @ a) ** 2)))
    adapter = variant(tmp_path / "adapter", alpha_pattern={"0.self_attn.v_proj": alpha})
    assert verify(adapter).ok
    findings = [problem for problem in verify(adapter, base=base).findings if problem.severity == "error"]
    assert [problem.check for problem in findings] == ["adapter-diverged"] * diverged
    if diverged:
        assert "`model.layers.0.self_attn.v_proj.weight` is over 10 times" in refused(tmp_path, [adapter], base)


def test_the_wrong_base(tmp_path):
    wider = each("v_proj.lora_A", lambda value: np.tile(value, 2))
    message = refused(tmp_path, [variant(tmp_path / "adapter", tensors=wider, base_model_name_or_path="org/wide")])
    assert "does not fit `model.layers.{0..1}.self_attn.v_proj.weight`" in message
    assert "expected 8 x 32 by the adapter, found 8 x 16 in the base" in message
    assert "names `org/wide` as its base" in message


@pytest.mark.parametrize(
    "changes",
    [
        {"source": "llama-tokens", "trainable_token_indices": [5, 66]},
        {"source": "llama-dora", "tensors": each("lora_embedding_A", lambda value: np.tile(value, 2))},
        {
            "source": "llama-grown",
            "modules_to_save": ["lm_head"],
            "tensors": lambda t: without("embed")(without("original")(t)),
        },
    ],
)
def test_rows_that_were_never_saved(tmp_path, changes):
    message = refused(tmp_path, [variant(tmp_path / "adapter", **changes)])
    assert "[new-tokens-unsaved]" in message
    assert "save_embedding_layers=True" in message


def test_new_tokens_that_only_the_tokenizer_shows(tmp_path):
    base, adapter = variant(tmp_path / "base", "gemma3"), variant(tmp_path / "adapter", "gemma3-towers")
    added = {"64": {"content": "<image>"}}
    (base / "tokenizer_config.json").write_text(json.dumps({"added_tokens_decoder": added}))
    shutil.copy(base / "tokenizer_config.json", adapter)
    merge_adapters(open_checkpoint(base, "base"), [open_adapter(adapter, "adapter")])
    added["65"] = {"content": "<tool>"}
    (adapter / "tokenizer_config.json").write_text(json.dumps({"added_tokens_decoder": added}))
    assert "added `<tool>` to the tokenizer, but their rows were never saved" in refused(tmp_path, [adapter], base)


def test_single_tokens_that_an_early_peft_trained_without_gemmas_scale(tmp_path):
    adapter = variant(tmp_path / "adapter", "llama-tokens", stack=OLD)
    assert "embedding scale" in refused(tmp_path, [adapter], OLD / "gemma3")


@pytest.mark.parametrize(("source", "text"), [("llama-grown", "different values"), ("llama-tokens", "the same rows")])
def test_adapters_that_replace_the_same_thing(tmp_path, source, text):
    other = variant(tmp_path / "other", source, each("", lambda value: value * 2))
    assert text in refused(tmp_path, [CURRENT / source, other])


@pytest.mark.parametrize("weights", [[1.0, 2.0], [float("inf")]])
def test_bad_weights(tmp_path, weights):
    assert "weight" in refused(tmp_path, [CURRENT / "llama-patterns"], weights=weights)


def test_the_record_refuses_a_second_merge_and_allows_another_adapter(tmp_path):
    first, once, twice = CURRENT / "llama-patterns", tmp_path / "once", tmp_path / "twice"
    merge(base=CURRENT / "llama", adapters=[first], weights=[0.5], output=once, threads=1)
    merge(base=once, adapters=[CURRENT / "llama-tokens"], output=twice, threads=1)
    metadata = open_checkpoint(twice, "twice").metadata
    record = [(entry["name"], entry["base"], entry["weight"]) for entry in merged_adapters(metadata)]
    assert record == [("llama-patterns", "llama", 0.5), ("llama-tokens", "once", 1)]
    assert "is already merged into" in refused(tmp_path, [variant(tmp_path / "renamed")], twice)


def test_one_adapter_given_twice(tmp_path):
    assert "give it once" in refused(tmp_path, [CURRENT / "llama-patterns", variant(tmp_path / "copy")])


def test_zero_updates_among_others_get_a_warning(tmp_path):
    adapter = open_adapter(variant(tmp_path / "adapter", tensors=each("q_proj.lora_B", np.zeros_like)), "adapter")
    base = open_checkpoint(CURRENT / "llama", "base")
    with pytest.warns(ConversionWarning, match=r"`model\.layers\.\{0\.\.1\}\.self_attn\.q_proj` unchanged"):
        merged = merge_adapters(base, [adapter])
    assert {name.split(".")[-2] for name in base.tensors if merged.tensors[name] is not base.tensors[name]} == {
        "v_proj"
    }


@pytest.mark.parametrize(
    "rewrite",
    [
        lambda text: b"\xef\xbb\xbf" + text.replace("\n", "\r\n").encode(),
        lambda text: text.encode("utf-16"),
        lambda text: text.replace('"LORA"', '"lora"').replace('"r": 2', '"r": 2.0').replace("{}", "null").encode(),
        lambda text: text.replace(
            '"r":', '"loraplus_lr_ratio": 16, "note": "v2", "a_future_option": null, "r":'
        ).encode(),
    ],
)
def test_configs_as_users_save_them(tmp_path, rewrite):
    path = shutil.copytree(CURRENT / "llama-patterns", tmp_path / "adapter") / "adapter_config.json"
    path.write_bytes(rewrite(path.read_text()))
    base = open_checkpoint(CURRENT / "llama", "base")
    got, want = (merge_adapters(base, [open_adapter(f, "a")]) for f in (path.parent, CURRENT / "llama-patterns"))
    assert all(np.array_equal(tensor.array(), got.tensors[name].array()) for name, tensor in want.tensors.items())


SOURCES = sorted(path.parent.name for path in CURRENT.glob("*/adapter_config.json"))
KEYS = sorted(json.loads((CURRENT / "llama-dora" / "adapter_config.json").read_text()))
WORDS = st.sampled_from(["", "v_proj", "lm_head", "experts.down_proj", "nblocks", "target_modules_bd_a", "SEQ_CLS"])
JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.integers(0, 4) | st.floats() | st.text(max_size=4) | WORDS,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(WORDS, inner, max_size=3),
    max_leaves=4,
)


def _merges_or_refuses(folder, source):
    """Whatever is accepted has to be readable too."""
    try:
        base = open_checkpoint(CURRENT / source.partition("-")[0], "base")
        merged = merge_adapters(base, [open_adapter(folder, "adapter")])
    except Refusal as refusal:
        assert refusal.problems[-1].hint
    else:
        assert all(tensor.array().shape == tensor.shape for tensor in merged.tensors.values())


@given(st.sampled_from(SOURCES), st.sampled_from(KEYS), JSON)
def test_any_json_value_merges_or_is_refused(tmp_path_factory, source, key, value):
    _merges_or_refuses(variant(tmp_path_factory.mktemp("adapter"), source, **{key: value}), source)


@given(st.sampled_from(SOURCES), st.integers(0, 40), st.lists(st.sampled_from([0, 1, 2, 3, 6, 16, 64]), max_size=3))
def test_any_shape_merges_or_is_refused(tmp_path_factory, source, index, shape):
    def misshape(tensors):
        return plus(sorted(tensors)[index % len(tensors)], *shape)(tensors)

    _merges_or_refuses(variant(tmp_path_factory.mktemp("adapter"), source, misshape), source)
