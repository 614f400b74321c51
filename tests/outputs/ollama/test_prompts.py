"""The prompt that real Ollama renders for a bundle, and its length in tokens, against `apply_chat_template`."""

import json
import shutil

import pytest
from transformers import AutoTokenizer

import qconvert
from qconvert.formats.gguf_reader import read_gguf
from tests.outputs.ollama import templates
from tests.support import ollama, tiny


@pytest.fixture(scope="module")
def server():
    with ollama.serve() as running:
        yield running


def turns(*texts):
    return [{"role": ("user", "assistant")[index % 2], "content": text} for index, text in enumerate(texts)]


def calling(*cities, **fields):
    """An assistant's calls, then their results."""
    ids = [f"call{city:x<5.5}" for city in cities]
    arguments = [{"city": city, "days": 2} for city in cities]
    calls = [
        {"id": name, "type": "function", "function": {"name": "forecast", "arguments": given}}
        for name, given in zip(ids, arguments, strict=True)
    ]
    results = [{"role": "tool", "content": '{"sky": "grey"}', "name": "forecast", "tool_call_id": name} for name in ids]
    return [{"role": "assistant", "content": "", "tool_calls": calls, **fields}, *results]


def tool(name, description, properties, **required):
    parameters = {"type": "object", "properties": properties, **required}
    return {"type": "function", "function": {"name": name, "description": description, "parameters": parameters}}


SYSTEM = [{"role": "system", "content": "You keep the lighthouse.\nBe brief."}]
QUESTION = turns("When does the ferry leave?")
CHAT = turns(
    "Hello!",
    "How can I help?",
    "What is the island called?",
    "Merrow.\n\n\nIt lies:\n    north",
    "And how many sheep? Café 🐑",
)
CHATS = [QUESTION, CHAT, SYSTEM + QUESTION, SYSTEM + CHAT, turns("  padded\n", "\tand so ", "\nis this\n\n")]

_FORECAST = {"city": {"type": "string", "description": "A town, {or}: a port."}, "days": {"type": "integer"}}
PLAIN_TOOLS = [tool("forecast", 'The "weather".', _FORECAST), tool("clock", "The time.", {})]
_ROUTE = {
    "to": {"type": "string", "description": "<é> & \\"},
    "stops": {"type": "array", "items": {"type": "string"}},
    "by": {"type": "string", "enum": ["sea", "rail"]},
}
RICH_TOOLS = [*PLAIN_TOOLS, tool("route", "Plan a trip.", _ROUTE, required=["to", "stops"])]
TOOL_USES = [
    QUESTION,
    SYSTEM + CHAT,
    SYSTEM + QUESTION + calling("Oslo"),
    QUESTION + calling("Oslo") + calling("Lima"),
    QUESTION + calling("Oslo") + turns("", "Grey.", "Thanks.")[1:],
]
PARALLEL = [QUESTION + calling("Oslo", "Lima")]
THOUGHTS = [[*QUESTION, {"role": "assistant", "content": "Noon.", "reasoning_content": "Twelve."}, *QUESTION]]
THOUGHTFUL_CALL = [QUESTION + calling("Oslo", reasoning_content="I should look it up.\n")]
BOTH = (True, False)


def chats(think=(None,), conversations=CHATS):
    return [(messages, None, mode) for messages in conversations for mode in think]


def tool_uses(tools, more=(), think=(None,)):
    return [(messages, tools, mode) for messages in (*TOOL_USES, *more) for mode in think]


# name: (the tiny model, the template if not that model's own, the Modelfile's keyword, the cases)
FAMILIES = {
    "llama-3.1": ("llama", "meta-llama-Llama-3.1-8B-Instruct", "TEMPLATE", chats() + tool_uses(RICH_TOOLS)),
    "llama-3.2": ("llama", "meta-llama-Llama-3.2-3B-Instruct", "TEMPLATE", chats()),
    "chatml": ("qwen2", None, "TEMPLATE", chats()),
    "qwen2.5": ("qwen2", "Qwen-Qwen2.5-7B-Instruct", "TEMPLATE", chats() + tool_uses(RICH_TOOLS, PARALLEL)),
    "qwen3": (
        "qwen3", "Qwen-Qwen3-0.6B", "TEMPLATE",
        chats((None, *BOTH), CHATS + THOUGHTS) + tool_uses(RICH_TOOLS, PARALLEL + THOUGHTFUL_CALL, BOTH),
    ),
    "qwen3.5": (
        "qwen35", "Qwen3.5-4B", "RENDERER qwen3.5",
        chats((None, *BOTH), CHATS + THOUGHTS) + tool_uses(PLAIN_TOOLS, PARALLEL + THOUGHTFUL_CALL, (True,))
        + [(SYSTEM + CHAT, PLAIN_TOOLS, False)],
    ),
    "gemma3": ("gemma3", templates.GEMMA3, "TEMPLATE", chats()),
    "gemma4": (
        "gemma4", "google-gemma-4-31B-it", "RENDERER gemma4-large",
        chats(BOTH, CHATS + THOUGHTS) + tool_uses(RICH_TOOLS, PARALLEL + THOUGHTFUL_CALL, BOTH),
    ),
    "mistral-7b": ("mistral", None, "TEMPLATE", chats()),
    "mistral-nemo": (
        "mistral3", "mistralai-Mistral-Nemo-Instruct-2407", "TEMPLATE", chats() + tool_uses(RICH_TOOLS[1:], PARALLEL),
    ),
    "mistral-small": (
        "mistral3", "Mistral-Small-3.2-24B-Instruct-2506", "TEMPLATE", chats() + tool_uses(RICH_TOOLS, PARALLEL),
    ),
    "phi-3.5": ("phi3", "microsoft-Phi-3.5-mini-instruct", "TEMPLATE", chats()),
    "phi-4": ("phi4", None, "TEMPLATE", chats()),
    "logbook": ("llama", templates.LOGBOOK, "TEMPLATE", chats()),
    "radio": (
        "qwen3", templates.RADIO, "TEMPLATE",
        chats(BOTH, CHATS + THOUGHTS) + tool_uses(RICH_TOOLS, PARALLEL + THOUGHTFUL_CALL, BOTH),
    ),
}  # fmt: skip


class Bundle:
    """A tiny model with a chat template, in Ollama and in transformers."""

    def __init__(self, server, folder, kind, template, think=None):
        source = shutil.copytree(tiny.model(kind).float, folder / "source")
        if template:
            (source / "chat_template.jinja").write_text(templates.text_of(template), "utf-8")
        self.report = qconvert.ollama(source, output=folder / "bundle", think=think)
        self.modelfile = (folder / "bundle" / "Modelfile").read_text("utf-8")
        self.server, self.name = server, server.create("prompts", folder / "bundle")
        self.tokenizer = AutoTokenizer.from_pretrained(source)

    def trained(self, messages, tools=None, think=None, **options):
        toggle = {} if think is None else {"enable_thinking": think}
        options = {"add_generation_prompt": True, "tokenize": False} | toggle | options
        return self.tokenizer.apply_chat_template(messages, tools, **options)

    def served(self, messages, tools=None, think=None):
        return self.server.prompt(self.name, ollama.messages(messages), tools=tools, think=think)

    def says(self, text):
        return any(text in note for note in self.report.notes)


@pytest.mark.parametrize("family", FAMILIES)
def test_prompt_and_token_count_equal_apply_chat_template(family, server, tmp_path):
    kind, template, keyword, cases = FAMILIES[family]
    bundle = Bundle(server, tmp_path, kind, template, think=True if family == "gemma4" else None)
    assert f"\n{keyword}" in bundle.modelfile
    counted = set()
    for messages, tools, think in cases:
        want, got = bundle.trained(messages, tools, think), bundle.served(messages, tools, think)
        # A BOS that Ollama's tokenizer adds is not in the text, but is in the count.
        assert got in (want, want.removeprefix(bundle.tokenizer.bos_token or ""))
        if not tools or think not in counted:  # a long prompt takes time to evaluate
            counted |= {think} if tools else set()
            count = server.token_count(bundle.name, ollama.messages(messages), tools=tools, think=think)
            assert count == len(bundle.trained(messages, tools, think, tokenize=True)["input_ids"]), want
    # Nemo's template writes a description's quotes unescaped, which is not JSON.
    assert bundle.says("Ollama writes") == (family in ("qwen3.5", "mistral-nemo"))


def test_what_a_go_template_cannot_do_is_reported(server, tmp_path):
    bundle = Bundle(server, tmp_path, "qwen3", "Qwen-Qwen3-0.6B")
    assert bundle.served(QUESTION * 2) == bundle.trained(turns("\n\n".join([QUESTION[0]["content"]] * 2)))
    assert bundle.says("joins neighbouring messages")

    def declaring(*names, **extra):
        return [tool("route", "Plan a trip.", {name: {"type": "string", **extra} for name in names})]

    assert bundle.served(QUESTION, declaring("to", "by", default="sea")) == bundle.trained(
        QUESTION, declaring("by", "to")
    )
    assert bundle.says("optional parameters by name")


def test_what_the_qwen35_renderer_does_differently_is_reported(server, tmp_path):
    bundle = Bundle(server, tmp_path, "qwen35", "Qwen3.5-4B")
    messages = QUESTION + calling("Oslo")
    want = bundle.trained(messages, PLAIN_TOOLS, think=False)
    assert bundle.served(messages, PLAIN_TOOLS, think=False) == want.replace("<think>\n\n</think>\n\n", "", 1)
    assert bundle.says("thinking off, Ollama writes nothing where the chat template writes")

    declared = next(line for line in bundle.served(QUESTION, RICH_TOOLS).splitlines() if '"route"' in line)
    assert json.loads(declared) == RICH_TOOLS[2]
    assert declared.index('"required"') < declared.index('"properties"') and "\\u003c" in declared
    assert bundle.says("`required` before its `properties`")


def rewritten(name, old, new):
    text = templates.text_of(name)
    assert old in text
    return text.replace(old, new)


_SWITCH = "enable_thinking is defined and enable_thinking is false"


@pytest.mark.parametrize(
    ("kind", "template", "switch", "think", "thinks"),
    [
        ("gemma4", "google-gemma-4-31B-it", None, None, False),
        ("gemma4", "google-gemma-4-31B-it", None, True, True),
        ("qwen3", "Qwen-Qwen3-0.6B", None, False, False),
        ("qwen3", "Qwen-Qwen3-0.6B", "false", None, False),  # as Qwen3-Instruct-2507
        ("qwen35", "Qwen3.5-4B", "enable_thinking is not true", None, False),  # as the small Qwen3.5 models
    ],
)
def test_a_plain_request_thinks_as_the_template_or_the_flag_says(
    kind, template, switch, think, thinks, server, tmp_path
):
    bundle = Bundle(server, tmp_path, kind, rewritten(template, _SWITCH, switch) if switch else template, think)
    want = bundle.trained(CHAT, think=think)
    assert bundle.served(CHAT) == want
    assert ("thinking" in server.request("show", model=bundle.name)["capabilities"]) == thinks
    if not thinks:
        reply = server.chat(bundle.name, QUESTION, {"num_predict": 7}, format={"enum": ["noon"]})["message"]
        assert json.loads(reply["content"]) == "noon"
    if "\nTEMPLATE" in bundle.modelfile:  # from 0.30 Ollama may run the GGUF's template instead, with thinking on
        embedded = read_gguf(tmp_path / "bundle" / "model.gguf").metadata["tokenizer.chat_template"]
        assert bundle.trained(CHAT, think=True, chat_template=embedded) == want


def test_what_the_gemma4_renderer_does_differently_is_reported(server, tmp_path):
    bundle = Bundle(server, tmp_path, "gemma4", "google-gemma-4-31B-it")
    tools = [tool("route", "Plan a trip.", {"to": {"type": "string", "nullable": True}})]
    want = bundle.trained(QUESTION, tools, think=False)
    assert bundle.served(QUESTION, tools, think=False) == want.replace("nullable:true,", "") != want
    assert bundle.says("`nullable`")


def test_a_final_reply_is_continued_and_a_cut_chat_keeps_its_system_prompt(server, tmp_path):
    bundle = Bundle(server, tmp_path, "gemma3", templates.GEMMA3)
    begun = turns("Count.", "One, two,")
    assert "<bos>" + bundle.served(begun) == bundle.trained(
        begun, add_generation_prompt=False, continue_final_message=True
    )
    cut = SYSTEM + CHAT[1:]  # the template rejects this, but Ollama makes it when a chat outgrows the context
    assert "<bos>" + bundle.served(cut) == bundle.trained(SYSTEM + turns("") + CHAT[1:])
