"""What real Ollama and llama.cpp make of plain GGUFs, long contexts, end tokens, thinking tags and ADAPTER lines."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from tokenizers import Tokenizer
from transformers import AutoModelForCausalLM

import qconvert
from qconvert.base.warning import ConversionWarning
from qconvert.core import views
from qconvert.core.plan import Entry
from qconvert.formats.gguf_reader import read_gguf
from qconvert.formats.gguf_writer import weight_file
from qconvert.formats.sentencepiece_file import CONTROL, NORMAL
from qconvert.outputs.ollama import modelfile, stops
from tests.outputs.ollama import templates
from tests.support import ollama, tiny
from tests.support.ggufs import write_floats
from tests.support.references import run_llama
from tests.support.retrieval import _serve

QUESTION = [{"role": "user", "content": "When?"}]


@pytest.fixture(scope="module")
def server():
    with ollama.serve() as running:
        yield running


def plain(kind, folder):
    return Path(qconvert.gguf(tiny.model(kind).float, output=folder / f"{kind}.gguf", outtype="f32").output)


def by_hand(folder, *lines):
    (folder / "Modelfile").write_text("\n".join(lines) + "\n")
    return folder


def ids_of(kind, text):
    return Tokenizer.from_file(str(tiny.model(kind).float / "tokenizer.json")).encode(text).ids


def reconfigured(kind, folder, **changes):
    """A tiny model with another config, and transformers' logits for the usual prompt."""
    source = shutil.copytree(tiny.model(kind).float, folder / "source")
    config = json.loads((source / "config.json").read_text())
    (source / "config.json").write_text(json.dumps(config | changes))
    model = AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)
    with torch.no_grad():
        return source, model(torch.tensor([ids_of(kind, tiny.PROMPT)])).logits[0].numpy()


def parrot(folder, word, token_type, changes):
    """A Qwen3 GGUF that says only `word`, with no list of stop tokens, as from llama.cpp's converter."""
    model = read_gguf(plain("qwen3", folder))
    tokens, types = list(model.metadata["tokenizer.ggml.tokens"]), list(model.metadata["tokenizer.ggml.token_type"])
    index = tokens.index(word) if word in tokens else 0
    tokens[index], types[index] = word, token_type
    arrays = {n: np.full(t.shape, n.startswith(("token", "output_norm")), "f") for n, t in model.tensors.items()}
    arrays["output.weight"] = np.zeros_like(arrays["token_embd.weight"])
    arrays["output.weight"][index] = 1
    metadata = {**model.metadata.encoded, "tokenizer.ggml.tokens": tokens, **changes}
    metadata["tokenizer.ggml.token_type"] = np.array(types, np.int32)
    del metadata[stops.STOP_IDS]
    entries = [Entry(name, views.constant(array), "F32") for name, array in arrays.items()]
    return write_floats(folder, [weight_file("parrot.gguf", entries, metadata)])


def completion(path):
    """Three tokens from llama-server, by the route that Ollama takes from 0.30."""
    with _serve(path, "--jinja") as request:
        return request("completion", prompt="a", n_predict=3, temperature=0)


def test_a_plain_gguf_of_ministral3_predicts_as_trained_in_ollama(server, tmp_path):
    name = server.create("plain", by_hand(tmp_path, f"FROM {plain('mistral3', tmp_path)}"))
    length = len(ids_of("mistral3", tiny.PROMPT))
    assert server.distances(name, tiny.PROMPT, length, tiny.model("mistral3").float_logits)[0] < 0.02


def test_a_plain_gguf_of_gemma3_has_the_trained_tokens_in_both_programs(server, tmp_path):
    path, text = plain("gemma3", tmp_path), "One.\n\nTwo.\n\n\n    x\t\ty"
    name = server.create("plain", by_hand(tmp_path, f"FROM {path}"))
    answer = server.request("generate", model=name, prompt=text, raw=True, stream=False, options={"num_predict": 1})
    assert answer["prompt_eval_count"] == len(ids_of("gemma3", text))
    assert str(ids_of("gemma3", text)) in run_llama("llama-tokenize", "-m", path, "-p", text, "--ids")
    assert not qconvert.diff(tiny.model("gemma3").float, path).settings


def test_a_sliding_window_is_warned_of_and_does_not_cut_the_context(server, tmp_path):
    source, logits = reconfigured("mistral", tmp_path, sliding_window=24)
    with pytest.warns(ConversionWarning, match="first 24 tokens.*`-c 24`"):
        path = qconvert.gguf(source, output=tmp_path / "model.gguf", outtype="f32").output
    with pytest.warns(ConversionWarning, match="first 24 tokens.*num_ctx=24"):
        name = server.create("window", qconvert.ollama(path, output=tmp_path / "bundle").output)
    short, long = ids_of("mistral", tiny.PROMPT[:17]), ids_of("mistral", tiny.PROMPT)
    assert short == long[: len(short)] and len(short) <= 24 < len(long)
    assert server.distances(name, tiny.PROMPT[:17], len(short), logits)[0] < 0.02
    assert server.distances(name, tiny.PROMPT, len(long), tiny.model("mistral").float_logits)[0] < 0.02


def longrope_llama(folder, original):
    config = json.loads((tiny.model("llama").float / "config.json").read_text())
    pairs = config["head_dim"] // 2
    rope = {"rope_type": "longrope", "rope_theta": 1e4, "original_max_position_embeddings": original}
    rope |= {"short_factor": [1.5] * pairs, "long_factor": [9.0] * pairs}
    return reconfigured("llama", folder, rope_parameters=rope, max_position_embeddings=8192)


def test_longrope_on_llama_runs_short_texts_with_the_short_factors(server, tmp_path):
    source, logits = longrope_llama(tmp_path, 512)
    report = qconvert.gguf(source, output=tmp_path / "model.gguf", outtype="f32")
    assert report.next_steps[0].endswith(" -c 512")
    bundle = qconvert.ollama(report.output, output=tmp_path / "bundle").output
    assert modelfile.values(modelfile.read(Path(bundle) / "Modelfile"), "PARAMETER", "num_ctx") == ["512"]
    assert server.distances(server.create("longrope", bundle), tiny.PROMPT, len(logits), logits)[0] < 0.02
    assert qconvert.verify(bundle).ok


def test_longrope_on_llama_runs_long_texts_with_the_long_factors_if_the_bundle_is_made_for_them(server, tmp_path):
    source, logits = longrope_llama(tmp_path, 32)
    bundle = qconvert.ollama(source, output=tmp_path / "bundle", outtype="f32", parameters={"num_ctx": 2048}).output
    assert len(logits) > 32
    assert server.distances(server.create("longrope", bundle), tiny.PROMPT, len(logits), logits)[0] < 0.02


def test_a_longrope_bundles_gguf_keeps_to_the_lengths_of_its_one_table(tmp_path):
    source, _ = longrope_llama(tmp_path, 512)
    short = Path(qconvert.ollama(source, output=tmp_path / "short").output) / "model.gguf"
    long = Path(qconvert.ollama(source, output=tmp_path / "long", parameters={"num_ctx": 2048}).output) / "model.gguf"
    again = Path(qconvert.ollama(short, output=tmp_path / "again").output)
    assert modelfile.values(modelfile.read(again / "Modelfile"), "PARAMETER", "num_ctx") == ["512"]
    for path, fitting, other in ((short, 512, 513), (long, 513, 512)):
        assert qconvert.ollama(path, parameters={"num_ctx": fitting}, dry_run=True).warnings == []
        with pytest.raises(qconvert.Refusal, match=f"only LongRoPE's table .* `num_ctx` is {other}"):
            qconvert.ollama(path, parameters={"num_ctx": other}, dry_run=True)
    with pytest.warns(ConversionWarning, match="more than 512 tokens"):
        qconvert.ollama(long, dry_run=True)


@pytest.mark.parametrize(("word", "token_type"), [("<|endoftext|>", CONTROL), ("<|eot_id|>", NORMAL)])
def test_a_bundle_of_a_gguf_stops_where_llama_cpp_does(word, token_type, server, tmp_path):
    path = parrot(tmp_path, word, token_type, {})
    assert completion(path)["stop_type"] == "eos"
    bundle = qconvert.ollama(path, output=tmp_path / "bundle").output
    assert server.chat(server.create("ends", bundle), QUESTION, {"num_predict": 3})["done_reason"] == "stop"
    assert not [problem for problem in qconvert.verify(bundle).findings if problem.check == "end-token-not-stop"]

    by_hand(tmp_path, f"FROM {path}", "TEMPLATE {{ .Prompt }}")
    assert server.chat(server.create("endless", tmp_path), QUESTION, {"num_predict": 3})["done_reason"] == "length"
    [found] = [p for p in qconvert.verify(tmp_path / "Modelfile").findings if p.check == "end-token-not-stop"]
    assert word in found.message and found.severity == "error"


@pytest.mark.parametrize("tag", ["[THINK]", "<ponder>"])
def test_thinking_tags_that_were_control_tokens_show_in_llama_cpps_text(tag, tmp_path):
    path = parrot(tmp_path, tag, CONTROL, {"tokenizer.chat_template": templates.RADIO})
    bundle = Path(qconvert.ollama(path, output=tmp_path / "bundle").output)
    assert [completion(file)["content"] for file in (path, bundle / "model.gguf")] == ["", 3 * tag]


@pytest.mark.parametrize(
    ("kind", "form", "severity"),
    [
        ("qwen3", "peft", "error"), ("qwen3", "renamed", "error"), ("qwen3", "file", "error"),
        ("qwen3", "gguf", "error"), ("llama", "peft", "error"), ("llama", "gguf", None),
    ],
)  # fmt: skip
def test_verify_names_an_adapter_line_exactly_if_ollama_cannot_run_it(kind, form, severity, server, tmp_path):
    model = tiny.model(kind)
    adapter = shutil.copytree(model.adapter, tmp_path / "adapter")
    if form == "renamed":
        (adapter / "adapter_model.safetensors").rename(adapter / "model.safetensors")
    elif form == "file":
        adapter /= "adapter_model.safetensors"
    elif form == "gguf":
        adapter = qconvert.gguf(adapter, base=model.float, adapter_only=True, output=tmp_path / "lora.gguf").output
    by_hand(tmp_path, f"FROM {plain(kind, tmp_path)}", f"ADAPTER {adapter}", "TEMPLATE {{ .Prompt }}")
    found = [p for p in qconvert.verify(tmp_path / "Modelfile").findings if f"`ADAPTER {adapter}`" in p.message]
    assert [problem.severity for problem in found] == [severity] * bool(severity)
    if not found:
        assert server.chat(server.create("tuned", tmp_path), QUESTION, {"num_predict": 1})["done"]
        return
    with pytest.raises(ollama.OllamaError, match=found[0].symptom):
        server.chat(server.create("tuned", tmp_path), QUESTION, {"num_predict": 1})
