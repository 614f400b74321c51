"""The sandbox must not change what real templates render. They come from llama.cpp's source."""

import pytest
from transformers.utils.chat_template_utils import render_jinja_template

from qconvert.inputs.tokenizer.template import render
from tests.support.references import llama_source

TOOL = {
    "type": "function",
    "function": {
        "name": "tide",
        "description": "The height of the tide",
        "parameters": {"type": "object", "properties": {"port": {"type": "string", "description": "Where"}}},
    },
}
CALL = {"id": "abcdefghi", "type": "function", "function": {"name": "tide", "arguments": {"port": "Merrow"}}}
MESSAGES = [
    {"role": "system", "content": "Be brief. " * 2000},
    {"role": "user", "content": "How high is the tide?"},
    {"role": "assistant", "content": "", "tool_calls": [CALL]},
    {"role": "tool", "name": "tide", "tool_call_id": "abcdefghi", "content": "3 m"},
    {"role": "assistant", "content": "Three metres."},
    {"role": "user", "content": "Thanks"},
]
NAMES = [
    "google-gemma-4-31B-it", "Qwen3.5-4B", "Qwen-Qwen3-0.6B", "meta-llama-Llama-3.1-8B-Instruct",
    "mistralai-Mistral-Nemo-Instruct-2407", "microsoft-Phi-3.5-mini-instruct", "openai-gpt-oss-120b",
]  # fmt: skip


@pytest.mark.parametrize("name", NAMES)
def test_renders_as_transformers_does(name):
    template = (llama_source() / "models" / "templates" / f"{name}.jinja").read_text("utf-8")
    variables = {"bos_token": "<s>", "eos_token": "</s>", "add_generation_prompt": True, "tools": [TOOL]}
    expected = render_jinja_template([MESSAGES], chat_template=template, **variables)[0][0]
    assert render(template, MESSAGES, **variables) == expected
