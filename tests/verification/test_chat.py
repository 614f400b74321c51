import json

import pytest

import qconvert
from qconvert.formats.gguf_reader import read_gguf
from tests.support import tiny
from tests.support.references import run_llama
from tests.support.spoil import copy, edit_gguf, edit_json, found, only_finding

BOS = "{{ bos_token }}"


def edit_template(folder, change):
    path = folder / "chat_template.jinja"
    edit_json(folder / "tokenizer_config.json", chat_template=None)
    path.write_text(change(path.read_text()))
    return folder


def edit_tokenizer(folder, change):
    tokenizer = json.loads((folder / "tokenizer.json").read_bytes())
    change(tokenizer)
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    return folder


def test_a_turn_end_that_stops_nothing(folder, tmp_path):
    edit_json(folder / "generation_config.json", eos_token_id=501)
    finding = only_finding(folder)
    assert (finding.check, finding.found, "add 506" in finding.hint) == ("turn-end-not-stop", "`<|end_of_text|>`", True)
    qconvert.dequantize(folder, output=tmp_path / "mended")
    assert found(tmp_path / "mended") == []


def test_a_template_with_two_bos(folder):
    assert found(edit_template(folder, lambda text: BOS + text)) == ["double-bos"]


def test_a_post_processor_with_two_bos(folder):
    edit_tokenizer(folder, lambda tokenizer: (parts := tokenizer["post_processor"]["single"]).insert(0, parts[0]))
    assert found(folder) == ["double-bos"]


def test_a_missing_bos_is_a_fault_for_gemma_and_a_doubt_for_others(folder, tmp_path):
    finding = only_finding(edit_template(folder, lambda text: text.replace(BOS, "")))
    assert (finding.check, finding.severity) == ("missing-bos", "warning")
    gemma = edit_template(
        copy(tiny.model("gemma3-text").float, tmp_path / "gemma"), lambda t: t.replace("bos_token", "''")
    )
    finding = only_finding(gemma)
    assert (finding.check, finding.severity) == ("missing-bos", "error")


def test_conflicting_templates(folder):
    edit_json(folder / "tokenizer_config.json", chat_template="{{ messages[0].content }}")
    assert found(folder) == ["template-conflict"]


def test_a_template_that_does_not_run(folder):
    assert found(edit_template(folder, lambda text: text + "{% endif %}")) == ["template-failed"]


def test_another_familys_markers(folder):
    finding = only_finding(edit_template(folder, lambda text: text.replace("start_header_id", "im_start")))
    assert (finding.check, "`<|im_start|>`" in finding.message) == ("marker-not-control", True)


def test_markers_that_are_not_special(folder):
    edit_tokenizer(folder, lambda tokenizer: tokenizer["added_tokens"][3].update(special=False))
    assert found(folder) == ["marker-not-control"]


def test_ordinary_tokens_beyond_the_rows_need_a_full_check(folder):
    edit_tokenizer(folder, lambda tokenizer: tokenizer["model"]["vocab"].update(quay=600))
    assert (found(folder, quick=True), found(folder)) == ([], ["tokens-exceed-rows"])


def test_text_only_gemma_3_lists_an_image_token(folder):
    token = {"id": 512, "content": "<image_soft_token>", "special": True}
    assert found(edit_tokenizer(folder, lambda tokenizer: tokenizer["added_tokens"].append(token))) == []


@pytest.fixture
def edited(healthy, tmp_path):
    return lambda **keys: edit_gguf(
        healthy / "model.gguf",
        tmp_path / "edited.gguf",
        {f"tokenizer.{k.replace('__', '.')}": v for k, v in keys.items()},
    )


def test_a_gguf_whose_turn_end_stops_nothing(healthy, edited):
    template = read_gguf(healthy / "model.gguf").metadata["tokenizer.chat_template"]
    assert found(edited(chat_template=template.replace("<|eot_id|>", "<|python_tag|>"))) == ["turn-end-not-stop"]


def test_a_gguf_whose_turn_end_llama_cpp_knows_by_its_text(edited):
    assert found(edited(ggml__eos_token_id=501, ggml__eot_token_id=None, ggml__eos_token_ids=None)) == []


def test_a_gguf_whose_markers_are_normal_tokens(healthy, edited):
    types = list(read_gguf(healthy / "model.gguf").metadata["tokenizer.ggml.token_type"])
    types[503] = 1
    path = edited(ggml__token_type=types)
    assert found(path) == ["marker-not-control"]
    assert "503" not in run_llama("llama-tokenize", "-m", path, "--ids", "-p", "<|start_header_id|>")
