"""The truth is the `tokenizers` library on one side and `llama-tokenize` on the other."""

import json
import re
import subprocess

import pytest
import tokenizers
from hypothesis import given
from hypothesis import strategies as st

from qconvert.base.errors import Refusal
from qconvert.inputs.tokenizer import read_tokenizer
from qconvert.inputs.tokenizer.template import render
from qconvert.outputs.gguf.tokenizer_keys import gguf_metadata, gguf_name, gguf_notes
from tests.support.references import llama_program
from tests.support.tiny_tokenizers import CHATML_CHAT, TEXT, TOKENIZERS
from tests.support.vocabularies import edit_json, llama_ids, write_vocabulary

SAMPLE = TEXT + "IT'S 1234567 McDonald's/path\r\n\n\t  ключ 鍵 🦙 !!\n"
CHAT = [
    {"role": "user", "content": "Where is the ferry?"},
    {"role": "assistant", "content": "At the quay."},
    {"role": "user", "content": "Thanks"},
]
CONTROL, USER_DEFINED, UNUSED = 3, 4, 5


def library(folder):
    return tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))


def fields(folder, model_type="llama", spare_rows=0, **options):
    tokenizer = read_tokenizer(folder, {"model_type": model_type})
    metadata = gguf_metadata(tokenizer, tokenizer.count() + spare_rows, **options)
    return {key.removeprefix("tokenizer.").removeprefix("ggml."): value for key, value in metadata.items()}


def edit_tokenizer_json(folder, change):
    content = json.loads((folder / "tokenizer.json").read_bytes())
    change(content)
    (folder / "tokenizer.json").write_text(json.dumps(content))


@pytest.mark.parametrize("name", TOKENIZERS)
def test_plain_text_gets_the_same_ids(name, saved):
    folder = saved(name)
    assert llama_ids(write_vocabulary(folder, name), SAMPLE) == library(folder).encode(SAMPLE).ids


@pytest.mark.parametrize("name", [name for name in TOKENIZERS if name != "gpt2"])
def test_a_chat_gets_the_same_ids(name, saved):
    folder = saved(name)
    tokenizer = read_tokenizer(folder, {})
    prompt = render(tokenizer.chat_template, CHAT, add_generation_prompt=True, **tokenizer.special_tokens)
    path = write_vocabulary(folder, name, chat=True)
    # As llama.cpp's chat code does: it adds the BOS itself, so it takes the template's off.
    sent = prompt.removeprefix(tokenizer.special_tokens["bos_token"]) if tokenizer.add_bos else prompt
    assert llama_ids(path, sent) == library(folder).encode(prompt, add_special_tokens=False).ids


@pytest.mark.parametrize("name", ["gemma3", "mistral", "phi3"])
@pytest.mark.parametrize("absent", ["tokenizer.json", "tokenizer.model"])
def test_either_sentencepiece_file_is_enough(name, absent, saved):
    folder = saved(name)
    expected = library(folder).encode(SAMPLE).ids
    (folder / absent).unlink()
    assert llama_ids(write_vocabulary(folder, name), SAMPLE) == expected


def test_a_tokenizer_model_of_another_vocabulary_is_not_used(saved):
    folder = saved("mistral")
    (folder / "tokenizer.model").write_bytes((saved("gemma3", "other") / "tokenizer.model").read_bytes())
    assert llama_ids(write_vocabulary(folder), SAMPLE) == library(folder).encode(SAMPLE).ids


def test_vocab_json_and_merges_txt_are_enough(saved):
    folder = saved("qwen2")
    core = library(folder)
    core.model.save(str(folder))
    (folder / "merges.txt").write_bytes((folder / "merges.txt").read_bytes().replace(b"\n", b"\r\n"))
    (folder / "tokenizer.json").unlink()
    assert llama_ids(write_vocabulary(folder), SAMPLE + "<think>") == core.encode(SAMPLE + "<think>").ids


def test_both_spellings_of_merges_are_the_same(saved):
    folder = saved("llama3")
    as_pairs = fields(folder)["merges"]
    edit_tokenizer_json(folder, lambda t: t["model"].update(merges=[f"{a} {b}" for a, b in t["model"]["merges"]]))
    assert fields(folder)["merges"] == as_pairs


def test_added_tokens_do_not_change_the_rules(saved):
    folder = saved("qwen35")
    core = library(folder)
    core.add_tokens(["Hello", "   ", "🦙", "clé"])
    core.save(str(folder / "tokenizer.json"))
    assert fields(folder)["pre"] == "qwen35"
    assert llama_ids(write_vocabulary(folder), SAMPLE + "clé") == core.encode(SAMPLE + "clé").ids


def test_digits_before_the_byte_level_step_are_smollm(saved):
    folder = saved("gpt2")
    core, steps = library(folder), tokenizers.pre_tokenizers
    core.pre_tokenizer = steps.Sequence([steps.Digits(individual_digits=True), steps.ByteLevel(False)])
    core.save(str(folder / "tokenizer.json"))
    assert fields(folder)["pre"] == "smollm"
    assert llama_ids(write_vocabulary(folder), SAMPLE) == core.encode(SAMPLE).ids


def test_phi4_keeps_the_matches_of_llama3s_pattern(saved):
    def as_phi4(content):
        content["pre_tokenizer"]["pretokenizers"][0] |= {"behavior": "Removed", "invert": True}
        content["model"]["ignore_merges"] = False

    folder = saved("llama3")
    edit_tokenizer_json(folder, as_phi4)
    assert fields(folder)["pre"] == "dbrx"
    assert llama_ids(write_vocabulary(folder), SAMPLE) == library(folder).encode(SAMPLE).ids


@pytest.mark.parametrize(
    "change",
    [
        lambda t: t["pre_tokenizer"]["pretokenizers"][0].update(pattern={"Regex": r"\w+|\W+"}),
        lambda t: t["pre_tokenizer"]["pretokenizers"][1].update(add_prefix_space=True),
        lambda t: t["model"].update(ignore_merges=True),
        lambda t: t.update(normalizer={"type": "Lowercase"}),
    ],
)
def test_unknown_rules_need_the_override(change, saved):
    folder = saved("qwen2")
    edit_tokenizer_json(folder, change)
    with pytest.raises(Refusal, match=r"(?s)unknown-pre-tokenizer.*--pre-tokenizer"):
        fields(folder)
    assert fields(folder, pre="falcon")["pre"] == "falcon"


def test_other_algorithms_are_refused(saved):
    folder = saved("gemma3")
    edit_tokenizer_json(folder, lambda t: t.update(model={"type": "Unigram", "vocab": [["a", 0.0]]}))
    with pytest.raises(Refusal, match=r"(?s)unsupported-tokenizer.*found Unigram"):
        fields(folder)


def test_no_tokenizer_is_refused(tmp_path):
    with pytest.raises(Refusal, match="tokenizer-missing"):
        gguf_metadata(read_tokenizer(tmp_path, {}), 10)


def test_token_types_and_padding(saved):
    found = fields(saved("qwen3"), spare_rows=2)
    types = dict(zip(found["tokens"], found["token_type"], strict=True))
    count = len(types)
    assert [types[token] for token in ("<|im_end|>", "<think>", f"[PAD{count - 1}]")] == [CONTROL, USER_DEFINED, UNUSED]


def test_gemma4_shows_the_markers_that_parsers_read(saved):
    found = fields(saved("gemma4"), "gemma4")
    types = dict(zip(found["tokens"], found["token_type"], strict=True))
    assert (found["model"], types["<|channel>"], types["<|turn>"]) == ("gemma4", USER_DEFINED, CONTROL)


def test_a_token_without_a_row_is_dropped_only_if_unused(saved):
    tokenizer = read_tokenizer(saved("gemma3"), {})
    rows = tokenizer.count() - 1
    assert len(gguf_metadata(tokenizer, rows)["tokenizer.ggml.tokens"]) == rows
    assert "<image_soft_token>" in "".join(gguf_notes(tokenizer, rows))
    with pytest.raises(Refusal, match="tokens-without-rows"):
        gguf_metadata(tokenizer, rows - 1)
    with pytest.raises(Refusal, match=r"no rows for `<\|user\|>`"):
        fields(edit_template(saved("phi3", "phi"), "<|user|>{{ messages[-1].content }}"), spare_rows=-1)


def edit_template(folder, template):
    (folder / "chat_template.jinja").write_text(template)
    return folder


def test_llama_cpp_stops_at_an_invented_turn_end(saved):
    folder = saved("llama3")
    edit_template(folder, "{% for m in messages %}{{ m.content }}<|reserved_special_token_1|>\n{% endfor %}")
    extra = library(folder).token_to_id("<|reserved_special_token_2|>")
    edit_json(folder / "generation_config.json", eos_token_id=extra)
    command = [llama_program("llama-tokenize"), "-m", write_vocabulary(folder), "-p", "x"]
    log = subprocess.run(command, capture_output=True, errors="replace", check=True).stderr
    stops = set(re.findall(r"EOG token += \d+ '(.*)'", log))
    assert {"<|reserved_special_token_1|>", "<|reserved_special_token_2|>", "<|eot_id|>"} <= stops
    assert "<|reserved_special_token_0|>" not in stops


def test_bos_flags(saved):
    assert fields(saved("qwen3", "qwen"))["add_bos_token"] is False  # Ollama takes a missing flag for true
    assert fields(saved("gemma4", "gemma"), "gemma4")["add_bos_token"] is False  # its renderer writes one
    silent = edit_template(saved("llama3"), CHATML_CHAT)
    assert [fields(silent, chat=chat)["add_bos_token"] for chat in (False, True)] == [True, False]


def test_an_eos_added_for_training_does_not_end_prompts(saved):
    folder = saved("mistral")
    core = library(folder)
    core.post_processor = tokenizers.processors.TemplateProcessing("<s> $A </s>", None, [("<s>", 1), ("</s>", 2)])
    core.save(str(folder / "tokenizer.json"))
    assert llama_ids(write_vocabulary(folder), "The quay") == core.encode("The quay").ids[:-1]


def test_white_space_after_markers_follows_the_tokenizer_not_the_name(saved):
    prompt = "<|user|>\nHello<|end|>\n<|assistant|>"
    folder = saved("phi3")
    edit_tokenizer_json(folder, lambda t: t["pre_tokenizer"].update(prepend_scheme="always"))
    kept = library(folder).encode(prompt).ids
    assert llama_ids(write_vocabulary(folder, name="My-Phi-3-tune"), prompt) == kept
    edit_tokenizer_json(folder, lambda t: [token.update(rstrip=True) for token in t["added_tokens"][4:]])
    assert llama_ids(write_vocabulary(folder, name="tune"), prompt) == library(folder).encode(prompt).ids != kept
    assert gguf_name(read_tokenizer(folder, {}), "phi3-tune") == "phi3-tune"


def test_templates_are_embedded_with_the_variables_that_llama_cpp_lacks(saved):
    folder = saved("qwen2")
    assert fields(folder)["chat_template"] == CHATML_CHAT
    (folder / "additional_chat_templates").mkdir()
    (folder / "additional_chat_templates" / "tool-use.jinja").write_text("\n{{ bos_token }}{{ pad_token }}")
    found = fields(folder)
    assert found["chat_templates"] == ["tool_use"]
    assert render(found["chat_template.tool_use"], [], bos_token="wrong") == "\n<|endoftext|>"


JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=3),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=3), inner, max_size=3),
    max_leaves=4,
)


@pytest.mark.parametrize("file", ["tokenizer.json", "tokenizer_config.json", "generation_config.json"])
@pytest.mark.parametrize("name", ["llama3", "gemma3"])
def test_a_damaged_file_gives_a_whole_table_or_a_refusal(name, file, saved):
    path = saved(name) / file
    original = path.read_bytes()

    @given(st.data(), JSON)
    def check(data, value):
        content = node = json.loads(original)
        while True:
            key = data.draw(st.sampled_from(list(node)[:12] if isinstance(node, dict) else range(min(len(node), 3))))
            if not (isinstance(node[key], dict | list) and node[key] and data.draw(st.integers(0, 3))):
                break
            node = node[key]
        node[key] = value
        path.write_text(json.dumps(content))
        try:
            tokens = gguf_metadata(read_tokenizer(path.parent, {}), 700)["tokenizer.ggml.tokens"]
        except Refusal as refused:
            assert refused.problems[0].hint
        else:
            assert len(set(tokens)) == 700

    check()
