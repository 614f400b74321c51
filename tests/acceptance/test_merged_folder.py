"""Other programs take a merged folder whose tokenizer came from an adapter that transformers 5 saved."""

import json
import shutil
import subprocess

import transformers

import qconvert
from tests.acceptance.test_adapters import old_python
from tests.support import converter, tiny
from tests.support.vocabularies import edit_json, llama_ids

TRAINED = "{{ bos_token }}{% for m in messages %}<start_of_turn>{{ m.role }}<end_of_turn>{% endfor %}"


def merge_with_saved_tokenizer(kind, folder, **base_files):
    base = shutil.copytree(tiny.model(kind).nf4, folder / "base")
    adapter = shutil.copytree(tiny.model(kind).adapter, folder / "adapter")
    for name, changes in base_files.items():
        edit_json(base / f"{name}.json", **changes)
    tokenizer = transformers.AutoTokenizer.from_pretrained(base)
    tokenizer.chat_template = TRAINED
    tokenizer.save_pretrained(adapter)
    qconvert.merge(base=base, adapters=[adapter], output=folder / "out")
    return folder / "out", tokenizer


def test_llama_cpps_converter_keeps_gemma3s_markers_whole(tmp_path):
    out, tokenizer = merge_with_saved_tokenizer("gemma3", tmp_path)
    converter.convert(out, tmp_path / "model.gguf")
    prompt = "<start_of_turn>user\nHello<end_of_turn>"
    assert llama_ids(tmp_path / "model.gguf", prompt) == tokenizer(prompt).input_ids


def test_the_processor_has_the_trained_template(tmp_path):
    markers = {"boi_token": "<start_of_image>", "eoi_token": "<end_of_image>", "image_token": "<image_soft_token>"}
    stale = {"chat_template": "the base's"}
    out, _ = merge_with_saved_tokenizer("gemma3", tmp_path, chat_template=stale, tokenizer_config=markers)
    assert transformers.AutoProcessor.from_pretrained(out).chat_template == TRAINED


def test_transformers_4_loads_the_tokenizer_if_it_saved_the_base(tmp_path):
    older, extra = {"transformers_version": "4.51.3"}, {"additional_special_tokens": ["<|python_tag|>"]}
    out, tokenizer = merge_with_saved_tokenizer("llama", tmp_path, config=older, tokenizer_config=extra)
    script = (
        "import json, sys, transformers; t = transformers.AutoTokenizer.from_pretrained(sys.argv[1]);"
        "print(json.dumps([t(sys.argv[2]).input_ids, t.chat_template]))"
    )
    printed = subprocess.run([old_python(), "-c", script, out, tiny.PROMPT], capture_output=True, check=True).stdout
    assert json.loads(printed) == [tokenizer(tiny.PROMPT).input_ids, TRAINED]
    assert transformers.AutoTokenizer.from_pretrained(out).all_special_tokens == tokenizer.all_special_tokens
