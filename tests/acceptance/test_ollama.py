"""Bundles in real Ollama: every family's predictions, and every chat template that llama.cpp's source carries."""

from dataclasses import replace
from datetime import date

import pytest
from tokenizers import Tokenizer

import qconvert
from qconvert.base.errors import Refusal
from qconvert.formats.gguf_reader import read_gguf
from qconvert.models.conversation import Jinja
from qconvert.outputs.ollama import chat, modelfile
from qconvert.outputs.ollama.differences import situations
from qconvert.outputs.ollama.modelfile import Command
from qconvert.outputs.ollama.thinking import with_switch
from tests.support import ollama, tiny
from tests.support.references import GOLDEN, llama_source

SHORT = tiny.PROMPT[:17]  # within the tiny models' sliding window, which Ollama makes one token wider
TOKENS = {"bos_token": "<bos>", "eos_token": "<eos>"}


@pytest.fixture(scope="module")
def server():
    with ollama.serve() as running:
        yield running


@pytest.mark.parametrize("kind", tiny.KINDS)
def test_an_f32_bundle_predicts_as_the_trained_model(kind, server, tmp_path):
    model = tiny.model(kind)
    qconvert.ollama(model.nf4, adapters=[model.adapter], outtype="f32", output=tmp_path / "bundle")
    tokenizer = Tokenizer.from_file(str(model.float / "tokenizer.json"))
    plain = tokenizer.encode(SHORT)
    assert plain.ids == model.ids[: len(plain)]
    # The bundle's flags are those of a chat, so a raw prompt brings what they leave out.
    flags = read_gguf(tmp_path / "bundle" / "model.gguf").metadata
    bos = plain.tokens[0] if plain.special_tokens_mask[0] and not flags["tokenizer.ggml.add_bos_token"] else ""
    space = " " if "▁The" in plain.tokens and not flags["tokenizer.ggml.add_space_prefix"] else ""
    name = server.create("family", tmp_path / "bundle")
    merged, unmerged = server.distances(name, bos + space + SHORT, len(plain), model.logits, model.base_logits)
    print(f"{kind}: {merged:.4f} from the trained model, {unmerged:.4f} from its base")
    assert merged < min(0.02, unmerged / 3)


def test_ollama_differs_from_a_released_template_only_if_the_user_is_told(server, tmp_path):
    qconvert.ollama(GOLDEN / "tiny" / "base", output=tmp_path / "bundle")
    exact, told, refused = [], [], []
    for path in sorted((llama_source() / "models" / "templates").glob("*.jinja")):
        templates = {"default": path.read_text("utf-8")}
        try:
            chosen = chat.choose(templates, chat.BundleOptions(), chat.PromptTokens(TOKENS, False, []), "llama")
        except Refusal:
            refused.append(path.stem)
            continue
        text = modelfile.write([Command("FROM", "./model.gguf"), *chosen.commands])
        (tmp_path / "bundle" / "Modelfile").write_text(text, "utf-8")
        abilities = server.request("show", model=server.create("released", tmp_path / "bundle"))["capabilities"]
        differing = []
        for situation in situations((True, False) if "thinking" in abilities else (None,)):
            talk = replace(situation.conversation, today=date.today())
            want = with_switch(Jinja(templates, TOKENS))(talk)
            if want is not None and (not talk.tools or "tools" in abilities):
                messages = ollama.messages([message.for_jinja() for message in talk.messages])
                got = server.prompt("released", messages, tools=talk.tools, think=talk.think, truncate=False)
                differing += [situation.name] * (got != want)
        assert bool(differing) == any("Ollama writes" in note for note in chosen.notes), (path.stem, differing)
        (told if differing else exact).append(path.stem + "*" * ("tools" in abilities))
    print(f"exact (* with tools): {len(exact)} {exact}\ndiffering: {len(told)} {told}\nrefused: {refused}")
    assert len(exact) >= 50
