"""What is learnt from a chat template. test_prompts.py holds the result against real Ollama."""

import re

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from qconvert.base.errors import Refusal
from qconvert.base.warning import ConversionWarning
from qconvert.models import conversation
from qconvert.models.conversation import TOOLS, Conversation, Jinja, scripted
from qconvert.outputs.ollama import chat
from qconvert.outputs.ollama.derive import derive
from tests.outputs.ollama import templates
from tests.support.tiny_tokenizers import CHATML_CHAT, GEMMA4_CHAT, LLAMA3_CHAT

TOKENS = {"bos_token": "<bos>", "eos_token": "<eos>"}
MARKERS = ["<bos>", "<eos>", "<|im_start|>", "<|im_end|>", "<turn|>", "\n"]


def chosen(template, architecture="llama", adds_bos=True, think=None):
    vocabulary = chat.PromptTokens(TOKENS, adds_bos, MARKERS)
    return chat.choose(
        {"default": templates.text_of(template)}, chat.BundleOptions(think=think), vocabulary, architecture
    )


def looping(turn):
    return "{% for turn in messages %}" + turn + "{% endfor %}"


# A chat is rounds of a question, any tool calls with their results, and a reply; the last may stop early.
ROUND = st.lists(st.sampled_from(["ct", "Ct", "bt", "Bt", "ptt"]), max_size=2).map(lambda calls: "u" + "".join(calls))
SCRIPTS = st.tuples(st.sampled_from(["", "s"]), st.lists(st.tuples(ROUND, st.sampled_from("rR")), max_size=3), ROUND)


@pytest.mark.parametrize(
    "name",
    [
        "Qwen-Qwen3-0.6B", "Qwen-Qwen2.5-7B-Instruct", "meta-llama-Llama-3.3-70B-Instruct", "ibm-granite-granite-4.0",
        "unsloth-mistral-Devstral-Small-2507", "mistralai-Mistral-Nemo-Instruct-2407",
    ],
)  # fmt: skip
def test_a_prompt_format_holds_for_conversations_that_it_was_not_learnt_from(name):
    jinja = Jinja({"default": templates.text_of(name)}, TOKENS)
    form, compared = derive(jinja, toggles_thinking=True), []

    @given(SCRIPTS, st.booleans())
    @example(("", [], "uctbt"), False)  # text and a call, after a tool's result
    def compare(parts, think):
        script = parts[0] + "".join(map("".join, parts[1])) + parts[2]
        messages = scripted(script, lambda number, field: f"{field[:2]}{number:07}")
        talk = Conversation(messages, TOOLS[:1] if "t" in script else (), think)
        if (want := Jinja(jinja.templates, TOKENS)(talk)) is not None:
            compared.append(script)
            assert form(talk) == want

    compare()
    assert len(compared) > 10


def test_a_family_is_known_by_its_behaviour_and_not_by_its_text():
    released = templates.text_of("Qwen3.5-4B")
    reworded = "{# mine #}" + released.replace("render_content", "shown").replace("multi_step_tool", "looking")
    assert chosen(reworded).commands[0].value == "qwen3.5"
    for old, new in (
        ("'<|im_start|>assistant\\n' }}\n    {%- if enable", "'<|im_start|>bot\\n' }}{%- if enable"),
        ("ONLY", "only"),
    ):
        assert old in released
        assert chosen(released.replace(old, new)).commands[0].keyword == "TEMPLATE"


def test_gemma4_gets_the_renderer_that_matches_its_template():
    small = GEMMA4_CHAT.replace("<|channel>thought\\n<channel|>", "")
    assert [chosen(text, "gemma4").commands[0].value for text in (GEMMA4_CHAT, small)] == [
        "gemma4-large",
        "gemma4-small",
    ]


def test_gemma4_without_tools_in_its_template_gets_no_alarm():
    assert not [note for note in chosen(GEMMA4_CHAT, "gemma4").notes if "tool" in note or "forces" in note]


def test_gemma4_with_another_template_is_told_what_ollama_sends_instead():
    with pytest.warns(ConversionWarning, match="Ollama forces its `gemma4-small` renderer"):
        notes = chosen(CHATML_CHAT, "gemma4").notes
    assert 'with a first question and thinking off, Ollama writes "<bos><|turn>user' in notes[0]


def test_what_a_layout_cannot_follow_is_shown_on_both_sides():
    numbered = looping("{{ '[' ~ loop.index ~ '] ' ~ turn.content ~ '<eos>' }}")
    assert any("with a longer chat, Ollama writes" in note and "[4]" in note for note in chosen(numbered).notes)
    shouting = looping("{{ turn.role ~ ': ' ~ turn.content | upper ~ '<eos>' }}")
    with pytest.warns(ConversionWarning, match='writes "user text" where the chat template writes "USER TEXT"'):
        chosen(shouting)


def test_a_template_that_takes_only_parts_gives_the_same_bundle():
    in_parts = CHATML_CHAT.replace("turn.content", "turn.content[0]['text']")
    assert in_parts != CHATML_CHAT and chosen(in_parts) == chosen(CHATML_CHAT)


def test_text_that_looks_like_a_hole_stays_text():
    result = chosen("QZTEXTZQ QZDATE3ZQ QZNAMEZQ" + CHATML_CHAT)
    assert re.findall(r'"(QZ\w+)"', result.commands[0].value) == ["QZTEXTZQ", "QZDATE3ZQ", "QZNAMEZQ"]


def test_a_go_template_brings_its_own_bos_and_stop():
    own = chat.OwnTemplate("<bos>{{ .Prompt }}<turn|>{{ .Response }}<|im_end|>", is_jinja=False)
    result = chat.choose({}, chat.BundleOptions(own), chat.PromptTokens(TOKENS, True, MARKERS), "llama")
    assert (result.adds_bos, result.stops) == (False, ["<|im_end|>"])


def test_tools_that_are_not_json_are_left_to_later_releases():
    result = chosen("Qwen3-Coder")
    assert ".Tools" not in result.commands[0].value
    assert any("Ollama 0.24 rejects requests with tools" in note for note in result.notes)


@pytest.mark.parametrize(
    ("template", "tags"),
    [
        ("Qwen-Qwen3-0.6B", "<think>{{ .Thinking }}</think>{{ end }}{{ if .ToolCalls }}<tool_call>{{ end }}"),
        (templates.RADIO, "<ponder>{{ .Thinking }}</ponder>{{ end }}{{ if .ToolCalls }}<use>{{ end }}"),
        ("deepseek-ai-DeepSeek-R1-Distill-Llama-8B", "<think>{{ .Thinking }}</think>"),
        ("mistralai-Mistral-Nemo-Instruct-2407", "{{ if .ToolCalls }}[TOOL_CALLS][{{ end }}"),
    ],
)
def test_ollamas_parsers_get_the_templates_own_tags(template, tags):
    assert tags in chosen(template).commands[0].value.splitlines()[0]


def asking(ending):
    return CHATML_CHAT + "{{ " + ending + " if add_generation_prompt else '' }}"


@pytest.mark.parametrize(
    ("template", "think", "thinks"),
    [
        ("ibm-granite-granite-3.3-2B-Instruct", None, False),
        ("ibm-granite-granite-3.3-2B-Instruct", True, True),
        ("mistralai-Ministral-3-14B-Reasoning-2512", None, True),
        ("ByteDance-Seed-OSS", None, True),
        ("deepseek-ai-DeepSeek-R1-Distill-Llama-8B", None, True),
        (asking("'<think>\\n'"), None, True),
        (asking("'<think></think>'"), None, False),
        (CHATML_CHAT, None, False),
        (CHATML_CHAT, True, True),
    ],
    ids=lambda value: str(value)[-30:],
)
def test_a_bundle_thinks_if_its_template_does_by_default_or_the_user_says_so(template, think, thinks):
    assert ("{{ .Thinking }}" in chosen(template, think=think).commands[0].value) == thinks


@pytest.mark.parametrize(("ending", "think"), [("'<think>'", False), ("'<think></think>'", True)])
def test_a_choice_that_the_template_has_no_switch_for_is_refused(ending, think):
    with pytest.raises(Refusal, match="no thinking switch"):
        chosen(asking(ending), think=think)


@pytest.mark.parametrize(
    ("template", "stops"),
    [
        (CHATML_CHAT, ["<|im_end|>"]),
        (templates.LOGBOOK, ["[signed]"]),
        (looping("{{ turn.role ~ ': ' ~ turn.content ~ ' (over)<eos>' }}"), ["(over)", "<eos>"]),
        (looping("{{ '### ' ~ turn.role ~ ':\\n' ~ turn.content ~ '\\n\\n' }}"), ["### user:"]),
        (looping("{{ turn.role[0] ~ ': ' ~ turn.content ~ '\\n' }}"), ["\nu:"]),
    ],
)
def test_a_reply_stops_where_the_template_ends_it(template, stops):
    assert chosen(template).stops == stops


@pytest.mark.parametrize(
    ("template", "tokenizer_adds", "flag", "in_template"),
    [(LLAMA3_CHAT, True, True, False), (LLAMA3_CHAT, False, False, True), (CHATML_CHAT, True, False, False)],
)
def test_the_prompt_has_a_bos_exactly_if_the_template_writes_one(template, tokenizer_adds, flag, in_template):
    result = chosen(template, adds_bos=tokenizer_adds)
    assert (result.adds_bos, "<bos>" in result.commands[0].value) == (flag, in_template)


def test_a_template_that_rejects_system_prompts_gets_them_in_the_first_question():
    result = chosen("google-gemma-2-2b-it")
    assert result.takes_system and any("no system role" in note for note in result.notes)


@pytest.mark.parametrize(
    ("template", "says"),
    [
        ("{{ 'always this' }}", "does not put a user's message"),
        ("{{ raise_exception('needs a tool') }}", "needs a tool"),
    ],
)
def test_a_template_that_cannot_chat_is_refused(template, says):
    with pytest.raises(Refusal, match=says):
        chosen(template)


def test_probing_has_one_time_limit_for_all_its_renderings(monkeypatch):
    monkeypatch.setattr(conversation, "_PROBING_SECONDS", -1)
    with pytest.raises(Refusal, match="template-unsafe"):
        chosen(CHATML_CHAT)
