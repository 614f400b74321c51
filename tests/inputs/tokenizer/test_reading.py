import json

import pytest
import tokenizers

from qconvert.base.errors import Refusal
from qconvert.core.checkpoint import Checkpoint
from qconvert.inputs.tokenizer import read_tokenizer
from qconvert.inputs.tokenizer.reading import trained_tokenizer
from tests.support.tiny_tokenizers import CHATML_CHAT, TOKENIZERS
from tests.support.vocabularies import edit_json

ENDS_WITH_PAD = "{% for m in messages %}{{ m.content }} <|video_pad|>{% endfor %}"


def with_adapters(base, *adapters):
    return trained_tokenizer(Checkpoint("base", base, {}, {}, adapter_folders=adapters))


def add_token(folder, text):
    core = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    core.add_special_tokens([text])
    core.save(str(folder / "tokenizer.json"))
    return folder


def checks(tokenizer):
    return [problem.check for problem in tokenizer.conflicts]


@pytest.mark.parametrize("name", TOKENIZERS)
def test_a_healthy_tokenizer_has_its_stops_and_no_conflict(name, trained):
    tokenizer = read_tokenizer(trained(name), {})
    assert set(tokenizer.stops.values()) == set(TOKENIZERS[name][3].split())
    assert tokenizer.add_bos == TOKENIZERS[name][1].get("add_bos_token", False)
    assert tokenizer.count() == tokenizers.Tokenizer.from_file(str(trained(name) / "tokenizer.json")).get_vocab_size()
    assert not tokenizer.conflicts


def test_a_folder_without_tokenizer_files(tmp_path):
    tokenizer = read_tokenizer(tmp_path, {"eos_token_id": 2})
    assert (tokenizer.pipeline, tokenizer.count(), tokenizer.declared_stops) == (None, 0, {"config.json": [2]})


def test_the_turn_end_stops_though_no_config_says_so(saved):
    folder = saved("gemma3")
    edit_json(folder / "generation_config.json", eos_token_id=1)
    tokenizer = read_tokenizer(folder, {"eos_token_id": 400})  # an ordinary token, which transformers would not use
    assert list(tokenizer.stops.values()) == ["<end_of_turn>", "<eos>"]
    assert tokenizer.template_writes_bos


def test_a_processors_template_that_takes_only_parts(saved):
    folder = saved("qwen2")
    (folder / "chat_template.jinja").unlink()
    edit_json(folder / "chat_template.json", chat_template=ENDS_WITH_PAD.replace("m.content", "m.content[0].text"))
    tokenizer = read_tokenizer(folder, {})
    assert tokenizer.stops[tokenizer.turn_end_id] == "<|video_pad|>"


def test_the_adapters_files_win_as_a_set(saved):
    base, adapter = saved("qwen2"), add_token(saved("qwen2", "adapter"), "<new>")
    edit_json(base / "added_tokens.json", stale=900)
    edit_json(base / "chat_template.json", chat_template=CHATML_CHAT)
    (adapter / "chat_template.jinja").unlink()
    (adapter / "generation_config.json").unlink()
    edit_json(adapter / "tokenizer_config.json", chat_template=ENDS_WITH_PAD)
    tokenizer = with_adapters(base, adapter)
    homes = {name: path.parent for name, path in tokenizer.files.items()}
    assert homes == {"tokenizer.json": adapter, "tokenizer_config.json": adapter, "generation_config.json": base}
    assert (tokenizer.chat_template, tokenizer.added[tokenizer.count() - 1].text) == (ENDS_WITH_PAD, "<new>")


def test_an_adapter_with_only_a_template(saved, tmp_path):
    (tmp_path / "chat_template.jinja").write_bytes(b"\xef\xbb\xbfone\r\ntwo")
    tokenizer = with_adapters(saved("qwen2"), tmp_path)
    assert (tokenizer.chat_template, tokenizer.files["tokenizer.json"].parent.name) == ("one\ntwo", "base")


def test_an_adapters_tokenizer_without_a_template_takes_the_bases(saved):
    adapter = saved("qwen2", "adapter")
    (adapter / "chat_template.jinja").unlink()
    tokenizer = with_adapters(saved("qwen2"), adapter)
    assert tokenizer.chat_template == CHATML_CHAT
    assert "the base's is used" in tokenizer.notes[0]


def test_of_several_adapters_the_one_with_every_token_wins(saved):
    base, plain, grown = saved("qwen2"), saved("qwen2", "plain"), add_token(saved("qwen2", "grown"), "<a>")
    assert with_adapters(base, grown, plain).files["tokenizer.json"].parent == grown
    with pytest.raises(Refusal, match="tokenizer-conflict"):
        with_adapters(base, grown, add_token(plain, "<b>"))


def test_the_older_layout(saved):
    folder = saved("phi3")
    (folder / "tokenizer.json").unlink()
    edit_json(folder / "tokenizer_config.json", added_tokens_decoder=..., eos_token=...)
    edit_json(folder / "added_tokens.json", **{"<|endoftext|>": 600, "<|end|>": 603})
    edit_json(folder / "special_tokens_map.json", eos_token={"content": "<|endoftext|>"})
    tokenizer = read_tokenizer(folder, {})
    assert (tokenizer.eos_id, tokenizer.turn_end_id) == (600, 603)


@pytest.mark.parametrize(
    ("change", "check"),
    [
        ({"chat_template": "another"}, "template-conflict"),
        ({"add_bos_token": False}, "bos-conflict"),
        ({"added_tokens_decoder": {"2": {"content": "<|im_end|>"}}}, "token-conflict"),
    ],
)
def test_conflicts_between_files(change, check, saved):
    folder = saved("mistral")
    edit_json(folder / "tokenizer_config.json", **change)
    assert checks(read_tokenizer(folder, {})) == [check]


def test_a_faulty_template_is_reported_and_an_unsafe_one_refused(saved):
    folder = saved("qwen2")
    (folder / "chat_template.jinja").write_text("{% if %}")
    assert checks(read_tokenizer(folder, {})) == ["template-failed"]
    (folder / "chat_template.jinja").write_text("{{ 'x' * 10 ** 12 }}")
    with pytest.raises(Refusal, match="template-unsafe"):
        read_tokenizer(folder, {})


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
@pytest.mark.parametrize("sort_keys", [False, True])
def test_files_saved_by_an_editor(encoding, sort_keys, saved):
    folder = saved("llama3")
    clean = read_tokenizer(folder, {})
    vocabulary = clean.pipeline.vocabulary()
    for path in folder.glob("*.json"):
        text = json.dumps(json.loads(path.read_bytes()), indent=4, sort_keys=sort_keys, ensure_ascii=False)
        path.write_text(text, encoding, newline="\r\n")
    edited = read_tokenizer(folder, {})
    assert (edited.added, edited.stops, edited.add_bos) == (clean.added, clean.stops, True)
    assert (edited.pipeline.steps, edited.pipeline.vocabulary()) == (clean.pipeline.steps, vocabulary)


def test_a_download_that_stopped_in_the_merges_is_refused(saved):
    path = saved("llama3") / "tokenizer.json"
    path.write_bytes(path.read_bytes()[:-100])
    with pytest.raises(Refusal, match="not valid JSON"):
        read_tokenizer(path.parent, {})
