"""What training leaves beside the LoRA tensors is used, or is harmless, or stops the run by name."""

import json
import shutil
import warnings

import pytest
import torch
import transformers as tf
from safetensors.torch import load_file, save_file

from qconvert import Refusal, gguf, merge, verify
from qconvert.base.warning import ConversionWarning
from tests.adapters.lab import (
    adapt,
    edit_config,
    gemma3,
    llama,
    load,
    load_whole,
    logits,
    picture,
    read_config,
    save_base,
)  # fmt: skip
from tests.support import tiny, tiny_tokenizers
from tests.support.hub import serving_hub
from tests.support.references import llama_logits, relative_error, run_llama

TARGETS = {"target_modules": ["q_proj", "v_proj"]}
LINEAR = {"rope_type": "linear", "factor": 4.0, "rope_theta": 1e4}
YARN = LINEAR | {"rope_type": "yarn", "original_max_position_embeddings": 64}
AXOLOTL = """base_model: base
adapter: lora
overrides_of_model_config: {max_position_embeddings: 256, rope_scaling: {type: linear, factor: 4.0}}
"""
FACTORY = "stage: sft\nfinetuning_type: lora\nrope_scaling: linear\ncutoff_len: 256\n"
PROMPT = "The keeper counts 27 boats at the quay, and writes in her book"


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """A base with a tokenizer and a context of 64, and an adapter for it."""
    folder = tmp_path_factory.mktemp("source")
    (folder / "base").mkdir()
    core, ids = tiny_tokenizers.write("qwen2", folder / "base")
    sizes = {"vocab_size": core.get_vocab_size(), "max_position_embeddings": 64, "bos_token_id": None, "head_dim": 8}
    save_base(llama(**sizes | ids), folder / "base")
    return folder, adapt(load(folder / "base"), folder / "adapter", **TARGETS)


@pytest.fixture
def trained(source, lab):
    shutil.copytree(source[0], lab.folder, dirs_exist_ok=True)
    return source[1]


def tokenizer_of(folder):
    return tf.AutoTokenizer.from_pretrained(folder)


def train_with(lab, **settings):
    return adapt(load(lab.base, **settings), lab.adapter, **TARGETS)


def refused(lab, adapter=None, command=merge):
    with pytest.raises(Refusal) as caught:
        command(base=lab.base, adapters=adapter or lab.adapter, output=lab.output, dry_run=True)
    return str(caught.value)


def findings(path, adapter):
    return [found.check for found in verify(path, adapters=[adapter]).findings if found.severity == "error"]


def as_checkpoint(lab):
    step = lab.folder / "run" / "checkpoint-40"
    shutil.copytree(lab.adapter, step)
    return step


def test_an_ordinary_run_needs_no_flag(lab, trained, recwarn):
    step = as_checkpoint(lab)
    shutil.copytree(lab.adapter, step / "ref")
    shutil.copytree(lab.adapter, step.parent, dirs_exist_ok=True)
    names = (
        "optimizer.pt optimizer.bin scheduler.pt scaler.pt rng_state_3.pth training_args.bin random_states_0.pkl "
        "pytorch_model_fsdp.bin recipe_state.pt adapter_model.pt 0000100_adapters.safetensors trainer_state.json "
        "all_results.json ds_config.json tokens_state.json model-f16.gguf ._adapter_model.safetensors config.json.bak"
    )
    for folder in (step, step.parent):
        for name in names.split():
            (folder / name).write_text("{}")
    (step.parent / "config.json").write_text('{"learning_rate": 0.001, "hidden_size": 7}')
    shutil.copy(lab.base / "model.safetensors", step.parent)
    shutil.copy(step / "adapter_model.safetensors", step / "adapter_model (1).safetensors")
    torch.save(load_file(step / "adapter_model.safetensors"), step / "adapter_model.bin")
    lab.check(trained, adapters=[step])
    assert not [given for given in recwarn if given.category is ConversionWarning]


@pytest.mark.parametrize(
    "name",
    [
        "adapter_model (1).safetensors", "adapter_model(2).safetensors", "adapter_model.safetensors.1",
        "adapter_config (2).json", "adapter_config - Copy.json", "tokenizer (1).json", "tokenizer_config copy.json",
        "chat_template.jinja.txt", "my_template.jinja", "model_config.json", "resampler.pt", "model.safetensors",
        "joint_head.safetensors", "mm_projector/model.safetensors", "2_Dense/model.safetensors", "../head.bin",
        "../non_lora_trainables.bin", "../value_head.safetensors", "new_embeddings.npy", "model_head.pkl",
        "head.pth.tar", "embeddings/embed_tokens.pt", "classifier/pytorch_model.bin", "training_state.pt",
        "extra_weights/norms.safetensors",
    ],
)  # fmt: skip
def test_a_file_that_would_be_passed_over(lab, trained, name):
    step = as_checkpoint(lab)
    (step / name).parent.mkdir(exist_ok=True)
    (step / name).write_text('{"architectures": ["weight"], "text": "{% for m in messages %}"}')
    assert f"`{name.removeprefix('../')}`" in refused(lab, step)
    assert not verify(step).ok


def test_two_formats_of_the_adapter_that_differ(lab, trained):
    tensors = load_file(lab.adapter / "adapter_model.safetensors")
    torch.save({key: 1.02 * value for key, value in tensors.items()}, lab.adapter / "adapter_model.bin")
    assert "both `adapter_model.safetensors` and `adapter_model.bin`" in refused(lab)


def test_files_of_scripts_and_other_programs(lab, trained):
    step = as_checkpoint(lab)
    config = read_config(lab.base)
    for name in ("eval_results.pt", "test_preds.pt", "train_indices.pt", "grad_norms.pt", "rng.pt", "args.bin"):
        torch.save({"step": 3, "weight_decay": 0.1, "values": torch.zeros(3)}, step / name)
    torch.save({"model.0.conv.weight": torch.ones(3)}, step.parent / "detector.pt")
    shutil.copy(step / "adapter_model.safetensors", step / "adapter_model_backup.safetensors")
    shutil.copy(lab.base / "model.safetensors", step / "model.safetensors-00001-of-00001.safetensors")
    shutil.copytree(lab.base, step / "merged")
    (step / "latest.pt").symlink_to("gone.pt")
    texts = {
        "ggml-adapter-model.bin": "algg layers.0.attention.wq.weight.loraA",
        "base_model_config.json": json.dumps(config),
        "training_config.json": json.dumps({"lr": 0.1, "model": config}),
        "config.json": json.dumps({"lr": 0.1, "model_type": "llama", "max_position_embeddings": 16}),
        "judge_prompt.j2": "Rate this: {% for m in messages %}{{ m }}{% endfor %}",
        "args.json": json.dumps({"rope_scaling": "none", "max_model_len": 8192}),
        "../args.json": "Namespace(lr=0.1)",
        "modules.json": '["q_proj", "v_proj"]',
        "vocab.json": '{"yes": 0, "no": 1}',
        "env.yml": "# caf\xe9\nname: x",
        "two.yaml": "model_name_or_path: base\n---\ncutoff_len: {{ n }}",
        "other_model.yaml": FACTORY + "model_name_or_path: org/other\ndo_train: true",
        "predict.yaml": FACTORY + "model_name_or_path: base\ndo_predict: true",
        "../training_args.yaml": "stage: sft\ncutoff_len: 2048\nrope_scaling: false",
    }
    for name, text in texts.items():
        (step / name).write_text(text, encoding="cp1252")
    assert lab.check(trained, adapters=[step])["max_position_embeddings"] == 64
    assert tokenizer_of(lab.output).encode(PROMPT) == tokenizer_of(lab.base).encode(PROMPT)


@pytest.mark.parametrize("name", ["final", "epoch_0", "checkpoint-500-best", "checkpoints/checkpoint-5"])
def test_the_run_above_any_name(lab, trained, name):
    model = train_with(lab, rope_parameters=dict(LINEAR))
    run = as_checkpoint(lab).parent
    model.config.save_pretrained(run)
    lab.check(model, adapters=[shutil.copytree(lab.adapter, run / name)])


def test_a_config_beside_a_scripts_adapter_folder(lab, trained):
    model = train_with(lab, rope_parameters=dict(LINEAR))
    model.config.save_pretrained(lab.folder / "out")
    lab.check(model, adapters=[shutil.copytree(lab.adapter, lab.folder / "out" / "final")])


@pytest.mark.parametrize(("name", "is_whole"), [("pytorch_model.bin", False), ("pytorch_model_fsdp.bin", True)])
def test_a_state_dict_is_compared_with_the_base(lab, trained, name, is_whole):
    model = train_with(lab)
    state = {key: value for key, value in model.state_dict().items() if is_whole or "norm" in key or "lora_" in key}
    torch.save(state, lab.adapter / name)
    lab.check(model)
    state["base_model.model.model.norm.weight"].mul_(1.3)
    torch.save(state, lab.adapter / name)
    shutil.rmtree(lab.output)
    assert "lack: `model.norm.weight`" in refused(lab)
    (lab.adapter / name).rename(lab.adapter / "non_lora_trainables.bin")  # as the hint says
    lab.check(model)


def test_a_tokenizer_where_no_loader_looks(lab, trained):
    tokenizer_of(lab.base).save_pretrained(lab.adapter / "final_tokenizer")
    assert "`final_tokenizer/`" in refused(lab)


def test_a_template_that_only_the_recipe_names(lab, trained):
    (lab.adapter / "run.yml").write_text("base_model: base\nadapter: lora\nchat_template: alpaca")
    assert "the chat template `alpaca`" in refused(lab)
    (lab.adapter / "chat_template.jinja").write_text("{{ messages[0].content }}")
    lab.check(trained)


def test_recipes_that_disagree(lab, trained):
    (lab.adapter / "long.yml").write_text(AXOLOTL)
    (lab.adapter / "short.yml").write_text("base_model: base\nadapter: lora")
    assert "error[context-unknown]" in refused(lab)


def test_a_relative_base_far_above(lab, trained):
    step = shutil.copytree(lab.adapter, lab.folder / "outputs" / "run" / "checkpoint-5")
    edit_config(step, base_model_name_or_path=".\\base")
    merge(step, output=lab.output, dtype="f32")
    inputs = {"input_ids": torch.tensor([[5, 9, 30]])}
    assert relative_error(logits(load_whole(lab.output), inputs), logits(trained, inputs)) < 1e-4


def break_file(path, kept):
    """Its first half, filled with zeros up to the share `kept` of its size."""
    content = path.read_bytes()
    path.write_bytes(content[: len(content) // 2].ljust(int(kept * len(content)), b"\0"))


@pytest.mark.parametrize("kept", [0, 0.5, 1], ids=["absent", "truncated", "zeros"])
@pytest.mark.parametrize("name", ["2_Dense/model.safetensors", "2_Dense/pytorch_model.bin"])
def test_a_broken_module(lab, trained, name, kept):
    path = lab.adapter / name
    path.parent.mkdir()
    (path.parent / "config.json").write_text('{"in_features": 32, "out_features": 64}')
    (lab.adapter / "modules.json").write_text('[{"type": "sentence_transformers.models.Dense", "path": "2_Dense"}]')
    if kept:
        (torch.save if path.suffix == ".bin" else save_file)({"linear.weight": torch.randn(64, 32)}, path)
        break_file(path, kept)
    assert "2_Dense" in refused(lab)


@pytest.mark.parametrize("kept", [0.5, 1], ids=["truncated", "zeros"])
def test_a_broken_value_head_or_sentencepiece_file(lab, trained, kept):
    save_file({"v_head.summary.weight": torch.randn(1, 256)}, lab.adapter / "value_head.safetensors")
    break_file(lab.adapter / "value_head.safetensors", kept)
    assert "value_head.safetensors" in refused(lab)
    (lab.adapter / "value_head.safetensors").unlink()
    shutil.copy(tiny.model("mistral").float / "tokenizer.model", lab.base)
    break_file(lab.base / "tokenizer.model", kept)
    assert "tokenizer.model" in refused(lab)


def test_a_trained_tower(lab):
    model = lab.train(gemma3(), target_modules=r".*language_model.*q_proj")
    tower = {name: weight for name, weight in model.named_parameters() if "vision" in name or "projector" in name}
    save_file({name: weight.data.mul_(1.3) for name, weight in tower.items()}, lab.adapter / "vit.safetensors")
    lab.check(model, picture())


@pytest.mark.parametrize("is_tied", [False, True])
def test_embeddings_and_norms_as_longlora_saves_them(lab, is_tied):
    model = lab.train(llama(tie_word_embeddings=is_tied), **TARGETS)
    own = {name: weight for name, weight in model.named_parameters() if "embed" in name or "norm" in name}
    saved = {name.removeprefix("base_model.model."): weight.data.mul_(1.3) for name, weight in own.items()}
    torch.save(saved, lab.adapter / "trainable_params.bin")
    assert lab.check(model)["tie_word_embeddings"] == is_tied


def test_a_value_head(lab, trained):
    head = torch.randn(1, 32)
    save_file({"v_head.summary.weight": head}, lab.adapter / "value_head.safetensors")
    lab.check(trained)
    assert load_file(lab.output / "value_head.safetensors")["v_head.summary.weight"].equal(head)
    assert "error[value-head]" in refused(lab, command=gguf)
    with pytest.raises(Refusal, match="value-head"):
        gguf(lab.output, output=lab.folder / "out.gguf")


def test_sentence_transformers_modules(lab, trained):
    modules = [{"type": "sentence_transformers.models.Dense", "path": "2_Dense"}]
    for folder, value in ((lab.base, 1.0), (lab.adapter, 2.0)):
        (folder / "2_Dense").mkdir()
        (folder / "modules.json").write_text(json.dumps(modules))
        (folder / "config_sentence_transformers.json").write_text(json.dumps({"prompts": {"query": folder.name}}))
        (folder / "2_Dense" / "config.json").write_text('{"in_features": 32, "out_features": 4}')
        save_file({"linear.weight": torch.full((4, 32), value)}, folder / "2_Dense" / "model.safetensors")
    lab.check(trained)
    assert load_file(lab.output / "2_Dense" / "model.safetensors")["linear.weight"].unique().tolist() == [2.0]
    assert read_config(lab.output, "config_sentence_transformers.json")["prompts"] == {"query": "adapter"}
    assert "trained-file-lost" not in findings(lab.output, lab.adapter)
    shutil.copytree(lab.base / "2_Dense", lab.output / "2_Dense", dirs_exist_ok=True)
    assert "trained-file-lost" in findings(lab.output, lab.adapter)


def test_verify_misses_the_trained_config(lab, trained):
    config = train_with(lab, rope_parameters=dict(LINEAR), max_position_embeddings=256).config

    def written(name):
        outputs = lab.folder / name, lab.folder / f"{name}.gguf"
        merge(lab.adapter, output=outputs[0])
        gguf(lab.adapter, output=outputs[1], outtype="f32")
        return outputs

    unscaled = written("unscaled")
    config.save_pretrained(lab.adapter)
    assert [findings(path, lab.adapter) for path in unscaled] == [["trained-config-lost"]] * 2
    assert [findings(path, lab.adapter) for path in written("scaled")] == [[], []]
    with pytest.raises(Refusal, match="rope_parameters"):
        gguf(lab.adapter, output=lab.folder / "lora.gguf", adapter_only=True)


def test_a_value_head_as_trl_saved_it(lab, trained):
    torch.save({"v_head.summary.weight": torch.randn(1, 32)}, lab.adapter / "pytorch_model.bin")
    assert "`pytorch_model.bin`" in refused(lab)


def test_ppo_gives_a_chat_model(lab, trained):
    save_file({"v_head.summary.weight": torch.randn(1, 32)}, lab.adapter / "value_head.safetensors")
    (lab.adapter / "training_args.yaml").write_text("stage: ppo\nfinetuning_type: lora\n")
    lab.check(trained)
    assert not (lab.output / "value_head.safetensors").exists()


@pytest.mark.parametrize("is_older_base", [False, True])
def test_a_saved_config(lab, trained, is_older_base):
    model = train_with(lab, rope_parameters=dict(YARN), max_position_embeddings=256, rms_norm_eps=0.1, use_cache=False)
    step = as_checkpoint(lab)
    model.config.save_pretrained(step.parent)
    if is_older_base:
        edit_config(lab.base, "config.json", without=["rope_parameters"], rope_theta=1e4, rope_scaling=None)
    config = lab.check(model, adapters=[step])
    assert (config["max_position_embeddings"], config["use_cache"]) == (256, True)
    gguf(base=lab.base, adapters=step, output=lab.folder / "out.gguf", outtype="f32")
    prompt = PROMPT + "1" * (-len(tokenizer_of(lab.base).encode(PROMPT)) % 4)  # or llama-results aborts
    ids, got = llama_logits(lab.folder / "out.gguf", prompt)
    assert relative_error(got, logits(model, {"input_ids": torch.tensor([ids])})[0]) < 2e-3


def test_a_saved_config_in_the_older_spelling(lab, trained):
    model = train_with(lab, rope_parameters=dict(LINEAR))
    model.config.save_pretrained(lab.adapter)
    scaling = {"type": "linear", "factor": 4.0}
    edit_config(lab.adapter, "config.json", without=["rope_parameters"], rope_theta=1e4, rope_scaling=scaling)
    lab.check(model)


def test_the_config_of_another_base(lab, trained):
    llama(num_hidden_layers=1, head_dim=8).config.save_pretrained(lab.adapter)
    assert "`num_hidden_layers` differs" in refused(lab)


@pytest.mark.parametrize(
    ("name", "text", "rope"),
    [
        ("args.json", json.dumps({"rope_scaling": YARN | {"rope_theta": None}, "max_model_len": 256}), YARN),
        ("args.json", json.dumps({"rope_scaling": "linear", "max_model_len": 256}), LINEAR),
        ("training_args.yaml", "rope_scaling: yarn\ncutoff_len: 200\n", YARN),
        ("llamaboard_config.yaml", "top.rope_scaling: linear\ntrain.cutoff_len: 256\n", LINEAR),
        ("sft_args.json", json.dumps({"sft_type": "lora", "rope_scaling": "linear", "max_length": 256}), LINEAR),
        ("run.yml", AXOLOTL, LINEAR),
        ("README.md", f"<summary>See axolotl config</summary>\n\n```yaml\n{AXOLOTL}\n```", LINEAR),
        ("sft.yaml", FACTORY + "model_name_or_path: org/Base\ndo_train: true", LINEAR),
    ],
)
def test_scaling_in_the_trainers_own_record(lab, trained, name, text, rope):
    model = train_with(lab, rope_parameters=dict(rope), max_position_embeddings=256)
    step = as_checkpoint(lab)
    (step.parent / name).write_text(text)
    assert lab.check(model, adapters=[step])["max_position_embeddings"] == 256


def test_the_context_that_unsloth_stretched(lab, trained):
    model = train_with(lab, rope_parameters=dict(LINEAR), max_position_embeddings=256)
    shutil.copy(lab.base / "tokenizer_config.json", lab.adapter)
    edit_config(lab.adapter, "tokenizer_config.json", model_max_length=256)
    edit_config(lab.adapter, base_model_name_or_path="unsloth/base")
    assert "`model_max_length`" in refused(lab)
    edit_config(lab.adapter, auto_mapping={"base_model_class": "LlamaForCausalLM", "unsloth_fixed": True})
    with pytest.warns(ConversionWarning, match="scaled linearly"):
        lab.check(model)
    edit_config(lab.base, "tokenizer_config.json", model_max_length=256)  # as Qwen's is released
    with warnings.catch_warnings():
        warnings.simplefilter("error", ConversionWarning)
        assert lab.merged().config["rope_parameters"]["rope_type"] == "default"


def test_a_saved_config_wins_over_unsloths_tokenizer_length(lab, trained):
    for name in ("config.json", "tokenizer_config.json"):
        shutil.copy(lab.base / name, lab.adapter)
    edit_config(lab.adapter, "tokenizer_config.json", model_max_length=256)
    edit_config(lab.adapter, auto_mapping={"base_model_class": "LlamaForCausalLM", "unsloth_fixed": True})
    lab.check(trained)


def test_a_stopped_run_with_its_tokenizer_above_the_checkpoint(lab, trained):
    step = as_checkpoint(lab)
    shutil.copy(step / "adapter_config.json", step.parent)
    tokenizer = tokenizer_of(lab.base)
    tokenizer.chat_template = "{{ messages[0].content }}!"
    tokenizer.save_pretrained(step.parent)
    lab.check(trained, adapters=[step.parent])
    assert tokenizer_of(lab.output).apply_chat_template([{"role": "user", "content": "a"}], tokenize=False) == "a!"
    (step / "chat_template.jinja").write_text("{{ messages[0].content }}?")
    with pytest.warns(ConversionWarning, match="differs from"):
        report = merge(step, base=lab.base, output=lab.folder / "other", dry_run=True)
    assert (report.tokenizer_from, report.template_from) == (str(step.parent), str(step))


@pytest.mark.parametrize(
    ("adapter", "tokenizer", "given"),
    [
        ("run/by-name", "run", "run"),
        ("run/checkpoint-4/by-name", "run/checkpoint-4", "run/checkpoint-4/by-name"),
        ("out/adapter", "out/tokenizer", "out/adapter"),
        ("out/lora", "out", "out/lora"),
        ("actor/lora_adapter", "actor/huggingface", "actor/lora_adapter"),
    ],
)
def test_a_tokenizer_elsewhere_in_the_run(lab, trained, adapter, tokenizer, given):
    shutil.copytree(lab.adapter, lab.folder / adapter)
    tokenizer_of(lab.base).save_pretrained(lab.folder / tokenizer)
    report = merge(lab.folder / given, base=lab.base, output=lab.output, dry_run=True)
    assert report.tokenizer_from == str(lab.folder / tokenizer)


def test_a_classifiers_labels_and_pad_token(lab, trained):
    labels = {0: "calm", 1: "wind", 2: "snow"}
    model = load(lab.base, tf.LlamaForSequenceClassification, id2label=labels, pad_token_id=11)
    model = adapt(model, lab.adapter, task_type="SEQ_CLS", **TARGETS)
    model.config.save_pretrained(lab.adapter)
    lab.check(model)  # the input ends with that pad token, which the classifier skips
    assert load(lab.output).config.id2label == labels


def grow(lab, texts, **options):
    tokenizer = tokenizer_of(lab.base)
    tokenizer.add_special_tokens({"extra_special_tokens": texts})
    model = load(lab.base)
    model.resize_token_embeddings(len(tokenizer), mean_resizing=False, **options)
    return tokenizer, adapt(model, lab.adapter, modules_to_save=["embed_tokens", "lm_head"], **TARGETS)


def test_tokens_that_only_swift_records(lab, trained):
    tokenizer, model = grow(lab, ["<b>", "<a>"], pad_to_multiple_of=128)
    (lab.adapter / "args.json").write_text(json.dumps({"new_special_tokens": ["<b>", "<|im_end|>", "<a>"]}))
    lab.check(model)
    text = "one<a> two<b>"
    assert tokenizer_of(lab.output).encode(text) == tokenizer.encode(text)
    gguf(base=lab.base, adapters=lab.adapter, output=lab.folder / "out.gguf", outtype="f32")
    printed = run_llama("llama-tokenize", "-m", lab.folder / "out.gguf", "-p", text, "--ids", "--log-disable")
    assert json.loads(printed) == tokenizer.encode(text)


def test_trained_rows_need_their_tokens(lab, trained):
    tokenizer, model = grow(lab, ["<a>", "<b>"])
    assert "error[tokenizer-missing]" in refused(lab)
    tokenizer.save_pretrained(lab.adapter / "tokenizer")
    lab.check(model)
    assert tokenizer_of(lab.output).encode("<b>") == [len(tokenizer) - 1]


def test_a_pad_token_with_no_row(lab, trained):
    tokenizer = tokenizer_of(lab.base)
    tokenizer.add_special_tokens({"pad_token": "[PAD]"})
    tokenizer.save_pretrained(lab.adapter)
    shutil.copy(lab.base / "config.json", lab.adapter)
    edit_config(lab.adapter, "config.json", pad_token_id=tokenizer.pad_token_id)
    lab.check(trained)
    batch = tokenizer_of(lab.output)(["a", "a longer text"], padding=True, padding_side="right", return_tensors="pt")
    alone = logits(trained, {"input_ids": batch["input_ids"][:1, :1]})
    assert relative_error(logits(load_whole(lab.output), dict(batch))[:1, :1], alone) < 1e-4
    assert verify(lab.output).ok


@pytest.mark.parametrize("spell", [float, str])
def test_stop_ids_in_other_spellings(lab, trained, spell):
    stops = read_config(lab.base)["eos_token_id"]
    edit_config(
        lab.base, "generation_config.json", eos_token_id=[*map(spell, stops), spell(300)], pad_token_id=spell(7)
    )
    assert "bad-token-id" in [finding.check for finding in verify(lab.base).findings]
    lab.check(trained)
    generation = tf.GenerationConfig.from_pretrained(lab.output)
    assert json.dumps([sorted(generation.eos_token_id), generation.pad_token_id]) == str([sorted([300, *stops]), 7])


@pytest.mark.parametrize("stop", [505.5, True, "<|im_end|>", [[505]]])
def test_a_stop_id_that_is_none(lab, trained, stop):
    edit_config(lab.base, "generation_config.json", eos_token_id=stop)
    assert "error[bad-token-id]" in refused(lab)


def test_a_saved_config_that_counts_unsaved_rows(lab, trained):
    rows = read_config(lab.base)["vocab_size"]
    shutil.copy(lab.base / "config.json", lab.adapter)
    edit_config(lab.adapter, "config.json", vocab_size=rows + 1, pad_token_id=rows)
    lab.check(trained)
    edit_config(lab.adapter, "config.json", vocab_size=rows + 3)
    assert "error[new-tokens-unsaved]" in refused(lab)


def test_part_of_a_tokenizer(lab, trained):
    (lab.adapter / "special_tokens_map.json").write_text('{"eos_token": "<|im_start|>"}')
    assert "special_tokens_map.json` changes the tokens" in refused(lab)


def test_a_run_on_the_hub(lab, trained, monkeypatch):
    model = train_with(lab, rope_parameters=dict(LINEAR))
    step = as_checkpoint(lab)
    norms = {name: weight.data.mul_(1.3) for name, weight in model.named_parameters() if "norm" in name}
    save_file(norms, step / "non_lora_trainables.safetensors")
    (step / "optimizer.pt").write_text("large")
    for part in (model.config, model.peft_config["default"], tokenizer_of(lab.base)):
        part.save_pretrained(step.parent)
    with serving_hub(lab.folder, monkeypatch) as hub:
        shutil.copytree(step.parent, hub.root / "org/run/main")
        lab.check(model, adapters=["org/run"])
        assert merge("org/run", base=lab.base, output=lab.folder / "other", dry_run=True).tokenizer_from == "org/run"
        assert not [name for name in hub.sent if "optimizer" in str(name)]
        (step / "head.bin").write_text("weight")
        shutil.copytree(step, hub.root / "org/headed/main")
        assert "`head.bin` in `org/headed`" in refused(lab, "org/headed")


def test_an_adapter_in_a_subfolder_of_the_model(lab, trained):
    inner = shutil.move(lab.adapter, lab.base / "lora_adapter")
    assert [found.check for found in verify(lab.base).findings if found.severity == "error"] == ["adapter-in-subfolder"]
    with pytest.raises(Refusal, match="lora_adapter"):
        gguf(lab.base, output=lab.folder / "out.gguf")
    lab.check(trained, adapters=[inner])
