"""Each fault as transformers, PEFT and bitsandbytes really produce it, and `--run`, which uses them."""

import shutil

import peft
import pytest
import torch
import transformers
from safetensors import SafetensorError
from safetensors.torch import save_file

import qconvert
from tests.support import tiny
from tests.support.spoil import ADAPTER, BASE, INPUTS, copy, edit_json, found, only_finding


def load(folder, **options):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, device_map="cpu", **options)


def adapted(base, scale=1.0):
    model = peft.PeftModel.from_pretrained(load(base), ADAPTER)
    for layer in model.modules():
        if isinstance(layer, peft.tuners.lora.LoraLayer):
            layer.set_scale("default", scale)
    return model


def save(model, folder, **options):
    model.save_pretrained(folder, save_original_format=False, **options)  # which a packed model cannot be put back in
    for name in ("tokenizer.json", "tokenizer_config.json", "chat_template.jinja"):
        shutil.copyfile(BASE / name, folder / name)
    return folder


def save_state(model, folder, keep=lambda name: True):
    """As scripts do that write the state dict themselves."""
    state = {name: tensor.clone() for name, tensor in model.state_dict().items() if keep(name)}
    save_file(state, folder / "model.safetensors", {"format": "pt"})
    return folder


@pytest.fixture(scope="module")
def unpacked(tmp_path_factory):
    folder = tmp_path_factory.mktemp("unpacked") / "base"
    qconvert.dequantize(BASE, output=folder)
    return folder


@pytest.mark.filterwarnings("ignore:Merge lora module")
def test_merge_and_unload_leaves_it_packed_and_wipes_the_update(tmp_path):
    trained = INPUTS | {"weights": [0.035]}  # the size of a real fine-tune's update
    folder = save(adapted(BASE, 0.035).merge_and_unload(), tmp_path / "merged")
    finding = only_finding(folder)
    assert (finding.check, finding.found) == ("still-packed", "nf4")
    assert "if this folder came from `merge_and_unload`" in finding.hint and "qconvert dequantize" in finding.hint
    assert found(folder, **trained) == ["still-packed", "wiped-by-repacking"]

    qconvert.dequantize(folder, output=tmp_path / "floats")
    qconvert.gguf(folder, output=tmp_path / "model.gguf")
    for later in ("floats", "model.gguf"):
        report = qconvert.verify(tmp_path / later, **trained)
        assert [finding.check for finding in report.findings] == ["wiped-by-repacking"]
        assert report.update_kept < 0.1


@pytest.mark.filterwarnings("ignore:Merge lora module")
def test_repacking_a_large_update_is_not_taken_for_the_sibling(tmp_path):
    qconvert.dequantize(save(adapted(BASE).merge_and_unload(), tmp_path / "merged"), output=tmp_path / "floats")
    assert found(tmp_path / "floats", **INPUTS) == ["wiped-by-repacking"]


def test_the_plain_packed_base_is_not_merged():
    assert found(BASE, **INPUTS) == ["still-packed", "not-merged"]


def test_pefts_merge_of_a_float_base_is_proved(unpacked, tmp_path):
    report = qconvert.verify(save(adapted(unpacked).merge_and_unload(), tmp_path), **INPUTS)
    assert (report.findings, report.merge.verdict, report.merge.tensors) == ([], "merged", 14)


def test_merging_into_the_merged_model(unpacked, tmp_path):
    once = save(adapted(unpacked).merge_and_unload(), tmp_path / "once")
    assert found(save(adapted(once).merge_and_unload(), tmp_path / "twice"), **INPUTS) == ["merged-twice"]


def test_unload_in_place_of_merge(unpacked, tmp_path):
    assert found(save(adapted(unpacked).unload(), tmp_path), **INPUTS) == ["not-merged"]


def test_a_trained_head_that_reverted(tmp_path):
    base = tiny.model("llama").float
    config = peft.LoraConfig(target_modules=["q_proj"], modules_to_save=["lm_head"], init_lora_weights=False)
    torch.manual_seed(0)
    model = peft.get_peft_model(load(base), config)
    head = model.get_output_embeddings()
    head.weight.data += 0.003 * torch.randn_like(head.weight)
    model.save_pretrained(tmp_path / "adapter")
    inputs = {"base": base, "adapters": [tmp_path / "adapter"]}
    merged = model.merge_and_unload()
    assert found(save(merged, tmp_path / "right"), **inputs) == []
    merged.lm_head = load(base).lm_head
    finding = only_finding(save(merged, tmp_path / "reverted"), **inputs)
    assert (finding.check, "`lm_head.weight`" in finding.message) == ("layers-skipped", True)


def test_fused_experts_meet_separate_ones(tmp_path):
    model = tiny.model("qwen3-moe")
    merged = peft.PeftModel.from_pretrained(load(model.float), model.adapter).merge_and_unload()
    report = qconvert.verify(
        save_state(merged, copy(model.float, tmp_path)), base=model.float, adapters=[model.adapter]
    )
    assert (report.findings, report.not_checked, report.merge.tensors) == ([], [], 2 * (4 + 3))


def test_saving_with_the_adapter_attached(unpacked, folder):
    assert found(save(adapted(unpacked).get_base_model(), folder)) == ["adapter-keys"]


def test_saving_the_adapter_over_the_merge(unpacked, folder):
    adapted(unpacked).save_pretrained(folder)
    assert found(folder) == ["adapter-beside-model"]


def test_the_state_of_a_compiled_model(folder):
    finding = only_finding(save_state(torch.compile(load(folder), backend="eager"), folder))
    assert (finding.check, finding.found) == ("wrong-prefix", "`_orig_mod.`")


def test_the_state_of_a_packed_model_without_its_companions(folder):
    save_state(load(BASE), folder, lambda name: name.endswith(".weight"))
    assert found(folder) == ["companions-missing"]


def test_unpacked_weights_beside_their_old_companions(folder):
    state = {name: tensor.clone() for name, tensor in load(folder).state_dict().items()}
    state |= {name: tensor for name, tensor in load(BASE).state_dict().items() if name.endswith(".absmax")}
    save_file(state, folder / "model.safetensors", {"format": "pt"})
    assert found(folder) == ["leftover-companions"]


def test_float_weights_saved_with_the_packed_models_config(folder):
    transformers.AutoConfig.from_pretrained(BASE).save_pretrained(folder)
    assert found(folder) == ["stale-quantization-config"]


def test_cast_weights_under_the_old_config(folder):
    finding = only_finding(save_state(load(folder).half(), folder))
    assert (finding.check, finding.expected, finding.found) == ("wrong-dtype", "bfloat16", "float16")


def test_overflow_in_a_cast_to_float16(folder):
    model = load(folder)
    model.model.layers[1].mlp.down_proj.weight.data[200, 7] = 1e5
    finding = only_finding(save(model.half(), folder))
    assert (finding.check, "`model.layers.1.mlp.down_proj.weight`" in finding.message) == ("not-finite", True)
    assert found(folder, quick=True) == []


def test_a_second_save_into_the_same_folder(folder):
    save(load(copy(folder, folder.parent / "source")), folder, max_shard_size="1MB")
    assert found(folder) == ["stale-shards"]


def test_a_trained_head_under_a_config_that_still_ties_it(folder):
    model = load(folder)
    model.lm_head.weight = torch.nn.Parameter(model.lm_head.weight.data.clone())
    assert found(save_state(model, folder)) == []
    model.lm_head.weight.data[300] += 0.5
    assert found(save_state(model, folder)) == ["tied-heads-differ"]


def test_a_token_added_without_a_resize(folder):
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    tokenizer.add_special_tokens({"pad_token": "[PAD]"})
    tokenizer.save_pretrained(folder)
    finding = only_finding(folder, quick=True)
    assert (finding.check, finding.found, "`[PAD]`" in finding.message) == ("tokens-exceed-rows", "513", True)


def test_transformers_drops_the_draft_layer_and_keeps_its_count(tmp_path):
    source = tiny.model("qwen35").float
    folder = copy(source, tmp_path)
    transformers.AutoModelForImageTextToText.from_pretrained(source).save_pretrained(folder)
    assert found(folder) == ["mtp-without-tensors"]
    qconvert.dequantize(folder, output=tmp_path / "mended")
    assert found(tmp_path / "mended") == []


def test_a_multimodal_checkpoint_under_its_text_config(tmp_path):
    folder = copy(tiny.model("gemma3").float, tmp_path)
    config = transformers.AutoConfig.from_pretrained(folder).text_config
    config.architectures = ["Gemma3ForCausalLM"]
    config.save_pretrained(folder)
    assert found(folder) == ["wrong-prefix"]
    assert load(folder, output_loading_info=True)[1]["missing_keys"]


@pytest.mark.parametrize("check", ["truncated", "lfs-pointer"])
def test_findings_quote_the_error_of_safetensors(folder, check):
    weights = folder / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-9] if check == "truncated" else b"version https://git-lfs.github.com\n")
    with pytest.raises(SafetensorError) as raised:
        load(folder)
    finding = only_finding(folder)
    assert (finding.check, finding.symptom) == (check, str(raised.value))


def test_run_passes_a_merge_and_fails_the_base(healthy, unpacked, capfd):
    merged = qconvert.verify(healthy / "folder", run=True, **INPUTS)
    assert (merged.findings, merged.not_checked) == ([], [])
    assert 0 < merged.logits_error < 0.03
    unmerged = qconvert.verify(unpacked, run=True, **INPUTS)
    assert [finding.check for finding in unmerged.findings] == ["not-merged", "logits-differ"]
    assert unmerged.logits_error > 0.1
    assert capfd.readouterr() == ("", "")


def test_run_follows_weights_and_a_simulated_base(tmp_path):
    model = tiny.model("llama")
    inputs = {"base": model.float, "adapters": [model.adapter], "weights": [0.5], "simulate_nf4": True}
    qconvert.merge(output=tmp_path / "merged", **inputs)
    report = qconvert.verify(tmp_path / "merged", run=True, **inputs)
    assert (report.findings, report.logits_error < 0.03) == ([], True)


def test_run_alone_reports_what_transformers_cannot_load(folder):
    assert "give `--adapter`" in qconvert.verify(folder, run=True).not_checked[0]
    edit_json(folder / "config.json", hidden_act="unheard-of")
    assert found(folder, run=True) == ["load-failed"]


KINDS = {
    "dora": {"target_modules": "all-linear", "use_dora": True},
    "tied-embedding": {"target_modules": ["embed_tokens", "v_proj"]},
    "saved-modules": {"target_modules": ["q_proj"], "modules_to_save": ["embed_tokens", "lm_head", "norm"]},
    "grown-vocabulary": {"target_modules": ["q_proj"], "modules_to_save": ["embed_tokens", "lm_head"]},
    "tokens": {"target_modules": ["q_proj"], "trainable_token_indices": [3, 506]},
}


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("kind", KINDS)
def test_our_merge_of_each_kind_of_adapter_is_proved_and_its_base_is_not(unpacked, kind, tmp_path):
    torch.manual_seed(0)
    model = load(unpacked, dtype=torch.float32)
    if kind == "grown-vocabulary":
        model.resize_token_embeddings(520, mean_resizing=False)
        tokenizer = transformers.AutoTokenizer.from_pretrained(BASE)
        tokenizer.add_tokens([f"<new{number}>" for number in range(520 - len(tokenizer))])
        tokenizer.save_pretrained(tmp_path / "adapter")
    model = peft.get_peft_model(model, peft.LoraConfig(**KINDS[kind]))
    for weight in (weight for weight in model.parameters() if weight.requires_grad):
        weight.data += 0.003 * torch.randn_like(weight)
    model.save_pretrained(tmp_path / "adapter")
    inputs = {"base": BASE, "adapters": [tmp_path / "adapter"]}
    qconvert.merge(output=tmp_path / "out" / "folder", **inputs)
    qconvert.gguf(output=tmp_path / "out", outtype=["q8_0", "q4_k_m"], **inputs)
    for path in (tmp_path / "out").iterdir():
        assert found(path, **inputs) == [], path.name
    assert found(unpacked, **inputs)[0] == "not-merged"
