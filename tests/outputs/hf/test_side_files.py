import json
import shutil

import pytest
from safetensors import safe_open

import qconvert
from tests.support import folders, tiny_tokenizers
from tests.support.spoil import edit_weights
from tests.support.trees import snapshot
from tests.support.vocabularies import edit_json

SECRET = "hf_" + "abcDEF0123" * 4
TRAINED = "{% for m in messages %}{{ m.content }}<start_of_image>{% endfor %}"


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tokenizer")
    tiny_tokenizers.write("gemma3", folder)
    return folder


@pytest.fixture
def base(tokenizer, tmp_path):
    folder = shutil.copytree(tokenizer, tmp_path / "base")
    edit_json(folder / "generation_config.json", eos_token_id=1, temperature=0.5)
    return folders.write_base(folder, model_type="invented", architectures=["InventedForCausalLM"], eos_token_id=1)


@pytest.fixture
def adapter(base):
    return folders.write_adapter(base.with_name("adapter"), base)


def merged(adapter):
    qconvert.merge(adapter, output=adapter.with_name("out"))
    return adapter.with_name("out")


def read(path):
    return json.loads(path.read_text("utf-8"))


def copy_tokenizer(base, adapter):
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copy(base / name, adapter)


def test_only_known_files_are_carried(base, adapter):
    strays = ["token", ".env", "optimizer.pt", "train.py", "README.md", "trainer_state.json", "hf_quant_config.json"]
    for folder in (base, adapter):
        (folder / ".git").mkdir()
        for name in [
            *strays,
            ".git/config",
            "consolidated.safetensors",
            "qconvert.update",
            "._preprocessor_config.json",
        ]:
            (folder / name).write_text(SECRET)
    (base / "LICENSE").write_text("terms")
    edit_json(base / "preprocessor_config.json", size=1)
    out = merged(adapter)
    assert set(snapshot(out)) == {
        "LICENSE", "chat_template.jinja", "config.json", "generation_config.json", "model.safetensors",
        "preprocessor_config.json", "qconvert.update", "tokenizer.json", "tokenizer.model", "tokenizer_config.json",
    }  # fmt: skip
    assert SECRET.encode() not in (out / "qconvert.update").read_bytes()  # the merge's own, not an input's
    for name in ("tokenizer.json", "tokenizer.model", "chat_template.jinja"):
        assert (out / name).read_bytes() == (base / name).read_bytes()


def test_no_secret_or_local_path_is_written(base, adapter, tmp_path):
    labels = {"0": "/people/person/spouse"}
    nested = {"_name_or_path": str(base), "tower": r"C:\Users\me\tower"}
    edit_json(base / "config.json", _name_or_path=str(base), vision_config=nested, id2label=labels)
    edit_json(
        base / "tokenizer_config.json", token=SECRET, hf_token=SECRET, tokenizer_file=str(base / "tokenizer.json")
    )
    edit_json(base / "generation_config.json", use_auth_token=SECRET)
    edit_json(base / "preprocessor_config.json", cache_dir=str(tmp_path), source=f"https://me:{SECRET}@example.com")
    out = merged(adapter)
    for path in out.iterdir():
        assert not any(text.encode() in path.read_bytes() for text in (SECRET, str(tmp_path), "Users")), path
    assert read(out / "config.json")["id2label"] == labels


def test_a_link_to_a_private_file_is_refused(base, adapter, tmp_path):
    (tmp_path / "token").write_text(SECRET)
    (base / "LICENSE").symlink_to(tmp_path / "token")
    with pytest.raises(qconvert.Refusal, match="foreign-link"):
        merged(adapter)


def test_links_into_the_hub_cache_become_files(base, adapter, tmp_path):
    (tmp_path / "blobs").mkdir()
    blob = (base / "tokenizer.json").rename(tmp_path / "blobs" / "0123abcd")
    (base / "tokenizer.json").symlink_to(blob)
    assert snapshot(merged(adapter))["tokenizer.json"] == snapshot(tmp_path / "blobs")["0123abcd"]


def test_the_config_describes_the_float_weights_at_every_depth(base, adapter):
    stale = {"quantization_config": {"load_in_4bit": True}, "torch_dtype": "float16"}
    text = stale | {"mtp_num_hidden_layers": 1}
    others = {"thinker_config": {"parts": [stale]}, "transformers.js_config": {"dtype": "q4"}}
    edit_json(base / "config.json", **stale, text_config=text, **others)
    config = read(merged(adapter) / "config.json")
    described = {"dtype": "float32", "torch_dtype": "float32"}
    assert "quantization_config" not in json.dumps(config)
    assert config["text_config"] == described | {"mtp_num_hidden_layers": 0}
    assert config["thinker_config"] == {"parts": [described]}
    assert config.items() >= (described | {"transformers.js_config": {"dtype": "q4"}}).items()


def test_stop_ids_agree_and_include_the_turn_end(base, adapter):
    out = merged(adapter)
    ids = {token["content"]: token["id"] for token in read(out / "tokenizer.json")["added_tokens"]}
    stops = [ids["<end_of_turn>"], ids["<eos>"]]
    assert read(out / "generation_config.json") == {"eos_token_id": stops, "temperature": 0.5}
    assert read(out / "config.json")["eos_token_id"] == stops


def test_a_classifier_keeps_its_one_eos(base, adapter):
    edit_json(base / "config.json", architectures=["InventedForSequenceClassification"])
    edit_weights(base, lambda arrays: arrays.update({"score.weight": arrays[folders.UP][:2]}))
    assert read(merged(adapter) / "config.json")["eos_token_id"] == 1


@pytest.mark.parametrize("saved_as", ["chat_template.jinja", "tokenizer_config.json"])
def test_no_copy_of_the_bases_template_shadows_the_trained_one(saved_as, base, adapter):
    for name in ("chat_template.json", "tokenizer_config.json", "processor_config.json"):
        edit_json(base / name, chat_template=tiny_tokenizers.GEMMA_CHAT)
    if saved_as.endswith(".jinja"):
        (adapter / saved_as).write_text(TRAINED)
    else:
        copy_tokenizer(base, adapter)
        edit_json(adapter / saved_as, chat_template=TRAINED)
    out = merged(adapter)
    copies = {read(path).get("chat_template", TRAINED) for path in out.glob("*.json")}
    assert copies | {(out / "chat_template.jinja").read_text()} == {TRAINED}


def test_a_processor_keeps_its_own_template_if_training_changed_none(base, adapter):
    copy_tokenizer(base, adapter)
    (base / "chat_template.jinja").rename(adapter / "chat_template.jinja")
    edit_json(base / "tokenizer_config.json", chat_template=tiny_tokenizers.GEMMA_CHAT)
    edit_json(base / "chat_template.json", chat_template="for images")
    out = merged(adapter)
    assert read(out / "chat_template.json")["chat_template"] == "for images"
    assert read(out / "tokenizer_config.json")["chat_template"] == tiny_tokenizers.GEMMA_CHAT


def test_ollamas_importer_finds_the_template_and_the_bos_flag(base, adapter):
    edit_json(base / "tokenizer_config.json", add_bos_token=...)
    settings = read(merged(adapter) / "tokenizer_config.json")
    assert (settings["chat_template"], settings["add_bos_token"]) == (tiny_tokenizers.GEMMA_CHAT, True)


def test_the_bases_sentencepiece_file_joins_a_tokenizer_that_agrees(base, adapter):
    copy_tokenizer(base, adapter)
    edit_json(adapter / "tokenizer_config.json", added_tokens_decoder=...)
    out = merged(adapter)
    assert (out / "tokenizer.model").read_bytes() == (base / "tokenizer.model").read_bytes()
    assert read(out / "tokenizer_config.json").items() >= read(base / "tokenizer_config.json").items()


def test_the_bases_sentencepiece_file_is_left_if_a_token_was_renamed(base, adapter):
    for name in ("tokenizer.json", "tokenizer_config.json"):
        (adapter / name).write_bytes((base / name).read_bytes().replace(b"<eos>", b"<|im_end|>"))
    assert not (merged(adapter) / "tokenizer.model").exists()


def test_a_newer_tokenizer_on_an_older_base_uses_spellings_that_both_know(base, adapter):
    edit_json(base / "config.json", transformers_version="4.51.3")
    copy_tokenizer(base, adapter)
    edit_json(adapter / "tokenizer_config.json", tokenizer_class="TokenizersBackend", extra_special_tokens=["<mask>"])
    settings = read(merged(adapter) / "tokenizer_config.json")
    assert (settings["tokenizer_class"], settings["additional_special_tokens"]) == (
        "PreTrainedTokenizerFast",
        ["<mask>"],
    )
    assert "extra_special_tokens" not in settings


def test_the_adapters_image_settings_are_not_shadowed(base, adapter):
    edit_json(base / "processor_config.json", image_processor={"size": 1}, image_seq_length=9)
    edit_json(adapter / "preprocessor_config.json", size=2)
    out = merged(adapter)
    assert read(out / "preprocessor_config.json") == {"size": 2}
    assert read(out / "processor_config.json") == {"image_processor": {"size": 2}, "image_seq_length": 9}


def test_custom_code_is_copied_and_not_run(base, adapter):
    edit_json(base / "config.json", auto_map={"AutoModel": "modeling_x.Model", "AutoConfig": "org/repo--other.Config"})
    for name in ("modeling_x", "layers", "other"):
        (base / f"{name}.py").write_text("from .layers import Layer\nraise SystemExit\n")
    assert {path.name for path in merged(adapter).glob("*.py")} == {"modeling_x.py", "layers.py"}


def test_an_embedding_model_keeps_its_pooling(base, adapter):
    (base / "modules.json").write_text('[{"path": "1_Pooling", "type": "sentence_transformers.models.Pooling"}]')
    folders.write_json(base / "1_Pooling" / "config.json", {"pooling_mode_cls_token": True})
    assert snapshot(merged(adapter)).items() >= {
        (k, v) for k, v in snapshot(base).items() if k[0] == "1" or "modules" in k
    }


def test_byte_order_marks_are_dropped(base, adapter):
    clean = {path.name: read(path) for path in merged(adapter).glob("*.json")}
    shutil.rmtree(base.with_name("out"))
    for path in [*base.glob("*.json"), base / "chat_template.jinja"]:
        path.write_text(path.read_text("utf-8"), "utf-8-sig", newline="\r\n")
    out = merged(adapter)
    assert {path.name: read(path) for path in out.glob("*.json")} == clean
    assert (out / "chat_template.jinja").read_bytes() == tiny_tokenizers.GEMMA_CHAT.encode()


def test_the_merge_is_recorded_and_survives_dequantize(adapter, tmp_path):
    qconvert.dequantize(merged(adapter), output=tmp_path / "again", max_shard_size="300KB")
    with safe_open(tmp_path / "again" / folders.SHARDS[1], "np") as file:
        assert "adapter" in file.metadata()["qconvert.merged"]
    with pytest.raises(qconvert.Refusal, match="already"):
        qconvert.merge(base=tmp_path / "again", adapters=[adapter], output=tmp_path / "twice")


def test_a_list_of_modules_loses_its_byte_order_mark(adapter):
    modules = [{"type": "sentence_transformers.models.Transformer", "path": ""}]
    (adapter / "modules.json").write_text(json.dumps(modules), "utf-8-sig")
    assert read(merged(adapter) / "modules.json") == modules
