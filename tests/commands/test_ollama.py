"""The `ollama` command, against a real `ollama serve`. Every test has OLLAMA_HOST set to a server of its own."""

import base64
import io
import json
import shlex
import shutil
import socket
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from tokenizers import Tokenizer

import qconvert
from qconvert.base.errors import Refusal
from qconvert.core import views
from qconvert.core.plan import Entry
from qconvert.formats.gguf_reader import read_gguf
from qconvert.formats.gguf_writer import weight_file
from qconvert.formats.sentencepiece_file import USER_DEFINED
from qconvert.outputs.ollama import modelfile
from tests.outputs.ollama import templates
from tests.support import converter, ollama, tiny
from tests.support.ggufs import write_floats
from tests.support.references import GOLDEN, run_llama
from tests.support.spoil import edit_gguf
from tests.support.tiny_tokenizers import CHATML_CHAT

BASE, ADAPTER = GOLDEN / "tiny" / "base", GOLDEN / "tiny" / "adapter"
QUESTION = [{"role": "user", "content": "When does the ferry leave?"}]
SHORT = tiny.PROMPT[:17]  # within the tiny models' sliding window, which Ollama makes one token wider


@pytest.fixture(scope="module")
def server():
    with ollama.serve() as running:
        yield running


@pytest.fixture(autouse=True)
def nobody_listens(monkeypatch):
    """A port that is ours and refuses connections."""
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))
        monkeypatch.setenv("OLLAMA_HOST", f"127.0.0.1:{held.getsockname()[1]}")
        yield


@pytest.fixture
def mock(monkeypatch):
    """A stand-in for releases that cannot be installed. It answers from `answers` and keeps what it is sent."""

    class Handler(BaseHTTPRequestHandler):
        def answer(self):
            name = self.path.split("/")[2]
            host.received[name] = self.rfile.read(int(self.headers["Content-Length"]))
            status, body = (404, "") if self.command == "HEAD" else host.answers[name]
            self.send_response(status)
            self.end_headers()
            self.wfile.write(body.encode())

        do_GET = do_HEAD = do_POST = answer

    with HTTPServer(("127.0.0.1", 0), Handler) as host:
        host.received = {}
        host.answers = {"version": (200, '{"version": "0.33.0"}'), "blobs": (201, ""), "show": (404, "")}
        host.answers["create"] = (200, '{"status": "success"}')
        monkeypatch.setenv("OLLAMA_HOST", f"127.0.0.1:{host.server_port}")
        threading.Thread(target=host.serve_forever, args=(0.01,)).start()
        yield host
        host.shutdown()


def bundle(folder, model=BASE, **options):
    """The report, and the Modelfile's commands."""
    report = qconvert.ollama(model, output=folder / "bundle", **options)
    return report, modelfile.read(folder / "bundle" / "Modelfile")


def says(report, text):
    return any(text in note for note in report.notes)


@pytest.mark.parametrize("kind", tiny.KINDS)
def test_every_familys_bundle_loads_and_generates(kind, server, tmp_path):
    model = tiny.model(kind)
    report, _ = bundle(tmp_path, model.nf4, adapters=[model.adapter])
    assert qconvert.verify(report.output).ok
    reply = server.chat(server.create("family", report.output), QUESTION, {"num_predict": 4})
    assert reply["done"] and reply["eval_count"] >= 1


def test_the_summary_gives_the_two_commands_and_the_way_to_more_context(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    report = qconvert.ollama(shutil.copytree(ADAPTER, "My adapter; v2"), base=BASE)
    create, run = map(shlex.split, report.next_steps)
    assert create == ["ollama", "create", "my-adapter-v2", "-f", "My adapter; v2-ollama/Modelfile"]
    assert run == ["ollama", "run", "my-adapter-v2"]
    assert sorted(path.name for path in (tmp_path / report.output).iterdir()) == ["Modelfile", "model.gguf"]
    assert says(report, "--parameter num_ctx=N") and report.variants[0].name == "q8_0"


@pytest.mark.parametrize(
    "system",
    [
        'Say """ or "so"',
        '"""',
        "{{ .Prompt }} }}",
        "C:\\new\\t\\",
        "One.\nFROM other\nPARAMETER seed 1\n",
        " 🐑 #1\r\n\té",
    ],
)
def test_a_system_prompt_arrives_as_that_text(system, server, tmp_path):
    report, _ = bundle(tmp_path, tiny.model("qwen2").float, system=system)
    prompt = server.prompt(server.create("system", report.output), QUESTION)
    assert prompt.startswith(f"<|im_start|>system\n{system}<|im_end|>\n<|im_start|>user\n")


@pytest.mark.parametrize("system", ['One """\nFROM other', "A family: 👨\u200d👩\u200d👧"])
def test_a_system_prompt_that_would_not_is_refused(system, tmp_path):
    with pytest.raises(Refusal, match="modelfile-text"):
        bundle(tmp_path, system=system)
    assert not list(tmp_path.iterdir())


PARSER_CASES = [
    'system  "two  words" \nparameter stop "a"b"\nPARAMETER stop #x # y',
    'SYSTEM """a "" b""" c\r\n\r\nFROM x\n  """  \n# SYSTEM no',
    'SYSTEM "open\nstill\tx\u200d\xa0y"\nMESSAGE user hello there\nPARAMETER stop ""x"',
    'SYSTEM """"\n"""', 'SYSTEM """never closed', 'SYSTEM "', "SYSTEM", "SYSTEM\nx", "TEMPLAET x", "MESSAGE tool x",
    "PARAMETER top-k 1", "PARAMETER stop", "\ufeffSYSTEM late mark",
]  # fmt: skip


def test_our_parser_agrees_with_ollamas(server, tmp_path):
    report, _ = bundle(tmp_path)
    for case in PARSER_CASES:
        text = f'FROM "./model.gguf"\n{case}'
        (tmp_path / "bundle" / "Other").write_bytes(text.encode())
        try:
            commands = modelfile.parse(text)
        except Refusal:
            with pytest.raises(ollama.OllamaError):
                server.create("parsed", report.output, "Other")
            continue
        shown = server.request("show", model=server.create("parsed", report.output, "Other"))
        assert [shown["system"]] == modelfile.values(commands, "SYSTEM"), case
        for stop in modelfile.values(commands, "PARAMETER", "stop"):
            assert json.dumps(stop) in shown["parameters"], case


def test_create_registers_what_ollamas_own_command_would(server, tmp_path, monkeypatch):
    monkeypatch.setenv("OLLAMA_HOST", server.host)
    parameters = ["num_ctx=2048", "temperature=0.25", "stop=THE END", "use_mmap=false"]
    report, _ = bundle(tmp_path, adapters=[ADAPTER], create="mine:v1", system="Be brief.", parameters=parameters)
    assert report.next_steps == ["ollama run mine:v1"]
    ours, theirs = (server.request("show", model=name) for name in ("mine:v1", server.create("cli", report.output)))
    for key in ("template", "system", "model_info", "details"):
        assert ours[key] == theirs[key]
    assert sorted(ours["parameters"].splitlines()) == sorted(theirs["parameters"].splitlines())
    assert '"THE END"' in ours["parameters"] and "0.25" in ours["parameters"]
    assert server.chat("mine:v1", QUESTION, {"num_predict": 2})["done"]


def test_create_replaces_a_model_only_with_force(server, tmp_path, monkeypatch):
    monkeypatch.setenv("OLLAMA_HOST", server.host)
    bundle(tmp_path / "first", create="taken", system="First.")
    with pytest.raises(Refusal, match="already has a model `Taken:latest`"):
        bundle(tmp_path / "second", create="Taken:latest", system="Second.")
    assert server.request("show", model="taken")["system"] == "First." and not (tmp_path / "second").exists()
    bundle(tmp_path / "second", create="taken", system="Second.", force=True)
    assert server.request("show", model="taken")["system"] == "Second."


@pytest.mark.parametrize(("name", "check"), [("fine", "ollama-server"), ("not fine", "ollama-name")])
def test_create_is_checked_before_the_model_is_opened(name, check, tmp_path):
    with pytest.raises(Refusal, match=check):
        bundle(tmp_path, tmp_path / "missing", create=name)


def test_a_server_that_is_not_ollama_is_sent_nothing(mock, tmp_path):
    mock.answers["version"] = (200, "<html>")
    with pytest.raises(Refusal, match="not Ollama's"):
        bundle(tmp_path, create="mine")
    assert list(mock.received) == ["version"]


def test_a_failed_create_leaves_the_bundle_and_says_how_to_retry(mock, tmp_path):
    mock.answers["create"] = (500, '{"error": "no space left"}')
    with pytest.raises(Refusal, match=r"(?s)no space left.*`ollama create mine -f "):
        bundle(tmp_path, create="mine")
    assert mock.received["blobs"] == (tmp_path / "bundle" / "model.gguf").read_bytes()


def test_a_dry_run_writes_and_creates_nothing(mock, tmp_path):
    report = qconvert.ollama(BASE, output=tmp_path / "bundle", create="mine", dry_run=True)
    assert report.tensors and not list(tmp_path.iterdir()) and list(mock.received) == ["version", "show"]


@pytest.mark.parametrize("kind", ["gemma4", "qwen35"])
def test_a_projector_that_breaks_0_24_is_referenced_only_on_request_or_for_a_later_release(
    kind, server, mock, tmp_path
):
    model = tiny.model(kind)
    inputs = {"model": model.nf4, "adapters": [model.tower_adapter], "force": True}
    report, commands = bundle(tmp_path, **inputs)
    assert modelfile.values(commands, "FROM") == ["./model.gguf"] and (tmp_path / "bundle" / "mmproj.gguf").exists()
    assert any("add the line `FROM ./mmproj.gguf`" in warning for warning in report.warnings)
    assert server.chat(server.create("towers", report.output), QUESTION, {"num_predict": 1})["done"]

    report, commands = bundle(tmp_path, mmproj=True, **inputs)
    assert len(modelfile.values(commands, "FROM")) == 2 and says(report, "needs Ollama 0.30")
    for version, files in (("0.24.0", ["model.gguf"]), ("0.30.0-rc1", ["model.gguf", "mmproj.gguf"])):
        mock.answers["version"] = (200, json.dumps({"version": version}))
        bundle(tmp_path, create="mine", **inputs)
        assert list(json.loads(mock.received["create"])["files"]) == files


def test_gemma3s_projector_takes_an_image(server, tmp_path):
    report, _ = bundle(tmp_path, tiny.model("gemma3").float, mmproj=True)
    Image.new("RGB", (64, 64), "teal").save(picture := io.BytesIO(), "PNG")
    name, showing = (
        server.create("seeing", report.output),
        [QUESTION[0] | {"images": [base64.b64encode(picture.getvalue()).decode()]}],
    )
    assert server.token_count(name, showing) >= server.token_count(name, QUESTION) + 16


@pytest.mark.parametrize("kind", ["mistral3", "phi4"])
def test_scaled_positions_are_as_trained(kind, server, tmp_path):
    model = tiny.model(kind)
    report, _ = bundle(tmp_path, model.float, outtype="f32")
    length = len(Tokenizer.from_file(str(model.float / "tokenizer.json")).encode(tiny.PROMPT))
    assert server.distances(server.create("yarn", report.output), tiny.PROMPT, length, model.float_logits)[0] < 0.02


def test_a_model_without_a_template_continues_its_prompt(server, tmp_path):
    report, _ = bundle(tmp_path, tiny.model("gpt2").float)
    assert server.prompt(server.create("base", report.output), QUESTION) == QUESTION[0]["content"]
    assert says(report, "no chat template")


def test_a_go_template_is_used_as_it_is_even_from_notepad(server, tmp_path):
    (path := tmp_path / "mine.txt").write_bytes("\ufeffQ: {{ .Prompt }}\r\nA:".encode())
    report, _ = bundle(tmp_path, template=path)
    assert server.prompt(server.create("own", report.output), QUESTION) == "Q: When does the ferry leave?\nA:"
    assert "tokenizer.chat_template" not in read_gguf(tmp_path / "bundle" / "model.gguf").metadata
    with pytest.raises(Refusal, match="no place for a system prompt"):
        bundle(tmp_path, template=path, system="Be brief.", force=True)
    with pytest.raises(Refusal, match="ignores TEMPLATE for `gemma4`"):
        bundle(tmp_path, tiny.model("gemma4").float, template=path, force=True)


def test_a_jinja_template_replaces_the_models_in_both_files(server, tmp_path):
    (path := tmp_path / "mine.jinja").write_text(CHATML_CHAT)
    report, commands = bundle(tmp_path, template=path)
    want = "<|im_start|>user\nWhen does the ferry leave?<|im_end|>\n<|im_start|>assistant\n"
    assert server.prompt(name := server.create("own", report.output), QUESTION) == want
    tokenizer = Tokenizer.from_file(str(BASE / "tokenizer.json"))
    assert server.token_count(name, QUESTION) == len(tokenizer.encode(want, add_special_tokens=False))
    assert read_gguf(tmp_path / "bundle" / "model.gguf").metadata["tokenizer.chat_template"] == CHATML_CHAT
    assert "<|im_end|>" in modelfile.values(commands, "PARAMETER", "stop")
    assert (report.tokenizer_from, report.template_from) == (str(BASE), str(path))


_CALL = '{"name": "forecast", "arguments": {"city": "Oslo"}}'


@pytest.mark.parametrize(
    ("template", "output", "thinking"),
    [
        ("Qwen-Qwen3-0.6B", f"<think>\nHm.</think>\n<tool_call>\n{_CALL}\n</tool_call>", "Hm."),
        (templates.RADIO, f"<ponder>Hm.</ponder><use>{_CALL}</use>", "Hm."),
        ("meta-llama-Llama-3.1-8B-Instruct", _CALL.replace("arguments", "parameters"), None),
        ("Mistral-Small-3.2-24B-Instruct-2506", '[TOOL_CALLS]forecast[CALL_ID]a1b2c3d4e[ARGS]{"city": "Oslo"}', None),
    ],
    ids=["qwen3", "radio", "llama", "mistral"],
)
def test_ollama_finds_thinking_and_tool_calls_in_the_output(template, output, thinking, server, tmp_path):
    """The model's only word, token 0, is the whole output."""
    model = read_gguf(Path(qconvert.gguf(BASE, output=tmp_path / "model.gguf").output))
    arrays = {
        name: np.full(t.shape, name.startswith(("token", "output_norm")), "f") for name, t in model.tensors.items()
    }
    arrays["output.weight"] = np.zeros_like(arrays["token_embd.weight"])
    arrays["output.weight"][0] = 1
    arrays.pop("rope_freqs.weight", None)
    metadata = {**model.metadata.encoded, "tokenizer.chat_template": templates.text_of(template)}
    for key, first in (("tokenizer.ggml.tokens", output), ("tokenizer.ggml.token_type", USER_DEFINED)):
        metadata[key] = [first, *model.metadata[key][1:]]
    entries = [Entry(name, views.constant(array), "F32") for name, array in arrays.items()]
    report, _ = bundle(tmp_path, write_floats(tmp_path, [weight_file("parrot.gguf", entries, metadata)]))
    tools = [{"type": "function", "function": {"name": "forecast", "parameters": {"type": "object"}}}]
    messages = [{"role": "system", "content": "Help."}, *QUESTION]
    reply = server.chat(server.create("parrot", report.output), messages, {"num_predict": 1}, tools=tools)["message"]
    assert (reply.get("thinking"), reply["content"].strip()) == (thinking, "")
    assert [(c["function"]["name"], c["function"]["arguments"]) for c in reply["tool_calls"]] == [
        ("forecast", {"city": "Oslo"})
    ]


def raw_tensors(path):
    return {name: bytes(t.byte_range(0, t.rows * t.row_bytes, "test")) for name, t in read_gguf(path).tensors.items()}


def test_a_split_gguf_is_bundled_whole_and_unchanged(tmp_path, monkeypatch):
    whole = qconvert.gguf(BASE, output=tmp_path / "whole.gguf", outtype="q4_k_m").output
    run_llama("llama-gguf-split", "--split-max-tensors", 8, whole, tmp_path / "part")
    report, commands = bundle(tmp_path, next(tmp_path.glob("part-00002-*")), outtype="Q4_K_M")
    assert raw_tensors(tmp_path / "bundle" / "model.gguf") == raw_tensors(tmp_path / "whole.gguf")
    assert report.variants[0].name == "q4_k_m"
    assert commands == bundle(tmp_path, force=True)[1]
    monkeypatch.chdir(tmp_path)
    assert qconvert.ollama(next(tmp_path.glob("part-00001-*")), dry_run=True).output == "part-ollama"


@pytest.mark.parametrize(
    ("options", "cause"), [({"outtype": "q4_0"}, "never quantized again"), ({"adapters": [ADAPTER]}, "`--adapter`")]
)
def test_a_gguf_cannot_be_changed(options, cause, tmp_path):
    with pytest.raises(Refusal, match=cause):
        bundle(tmp_path, qconvert.gguf(BASE, output=tmp_path / "model.gguf").output, **options)


def test_a_gguf_that_is_no_model_is_refused(tmp_path):
    lora = qconvert.gguf(ADAPTER, base=BASE, adapter_only=True, output=tmp_path / "lora.gguf").output
    with pytest.raises(Refusal, match="not a whole language model"):
        bundle(tmp_path, lora)


REPAIRS = {"qwen35": "MTP layer", "gemma4": "add_bos_token", "gemma3": "white space"}


@pytest.fixture(scope="module")
def converted(tmp_path_factory):
    folder = tmp_path_factory.mktemp("converted")
    pre = {"qwen35": "qwen35"}
    converter.convert_all([(tiny.model(kind).float, folder / f"{kind}.gguf", (), pre.get(kind)) for kind in REPAIRS])
    return folder


@pytest.mark.parametrize(("kind", "repair"), REPAIRS.items())
def test_a_gguf_from_llama_cpps_converter_is_repaired_in_the_copy(kind, repair, converted, server, tmp_path):
    source, theirs = tiny.model(kind).float, converted / f"{kind}.gguf"
    before = theirs.read_bytes()
    report, _ = bundle(tmp_path, theirs)
    assert says(report, repair) and theirs.read_bytes() == before
    assert raw_tensors(tmp_path / "bundle" / "model.gguf").items() <= raw_tensors(theirs).items()
    name, messages = server.create("repaired", report.output), [{"role": "user", "content": "One.\n\nTwo."}]
    prompt = server.prompt(name, messages)
    prompt = prompt if kind != "gemma3" else "<bos>" + prompt
    ids = Tokenizer.from_file(str(source / "tokenizer.json")).encode(prompt, add_special_tokens=False)
    assert server.token_count(name, messages) == len(ids)


@pytest.mark.parametrize("kind", ["llama", "gemma3", "gemma3-text"])
def test_ollama_imports_a_merged_folder_by_itself(kind, server, tmp_path):
    model = tiny.model(kind)
    folder = qconvert.merge(model.nf4, adapters=[model.adapter], output=tmp_path / "merged").output
    (tmp_path / "merged" / "Modelfile").write_text("FROM .\n")
    ids = Tokenizer.from_file(str(model.float / "tokenizer.json")).encode(SHORT).ids
    assert ids == model.ids[: len(ids)]
    name = server.create("imported", folder)
    merged, unmerged = server.distances(name, SHORT, len(ids), model.logits, model.base_logits)
    assert merged < min(0.1, unmerged / 3)


def test_a_gguf_with_pooling_is_bundled_for_embedding_and_keeps_its_end_token(server, tmp_path):
    plain = qconvert.gguf(BASE, output=tmp_path / "model.gguf", outtype="f32").output
    pooled = edit_gguf(
        Path(plain), tmp_path / "changed.gguf", {"llama.pooling_type": 3, "tokenizer.ggml.add_eos_token": True}
    )
    report, commands = bundle(tmp_path, pooled)
    assert [command.keyword for command in commands] == ["FROM"] and says(report, "/api/embed")
    answer = server.request("embed", model=server.create("pooled", report.output), input="ferry")
    assert answer["prompt_eval_count"] == len(Tokenizer.from_file(str(BASE / "tokenizer.json")).encode("ferry")) + 1
    with pytest.raises(Refusal, match="takes no system prompt"):
        bundle(tmp_path, pooled, system="Be brief.", force=True)


def test_create_refuses_an_embedding_gguf_only_where_that_release_would_pool_it_wrongly(mock, tmp_path):
    plain = qconvert.gguf(BASE, output=tmp_path / "model.gguf", outtype="f32").output
    by_mean = edit_gguf(Path(plain), tmp_path / "changed.gguf", {"llama.pooling_type": 1})
    assert qconvert.ollama(by_mean, create="vectors", dry_run=True).warnings == []
    mock.answers["version"] = (200, '{"version": "0.24.0"}')
    with pytest.raises(Refusal, match="pools every `llama` model by its last token"):
        qconvert.ollama(by_mean, create="vectors", dry_run=True)
    keys = {f"bert.{key}": 1 for key in ("pooling_type", "block_count", "context_length", "embedding_length")}
    bert = edit_gguf(Path(plain), tmp_path / "changed.gguf", {"general.architecture": "bert", **keys})
    assert qconvert.ollama(bert, create="vectors", dry_run=True).warnings == []


def test_create_converts_any_embedding_model_for_a_release_that_runs_llama_server(mock, tmp_path):
    folder = shutil.copytree(tiny.model("llama").float, tmp_path / "embedder")
    (folder / "Pooling").mkdir()
    (folder / "Pooling" / "config.json").write_text('{"pooling_mode": "mean"}')
    module = {"idx": 0, "name": "0", "path": "Pooling", "type": "sentence_transformers.models.Pooling"}
    (folder / "modules.json").write_text(json.dumps([module]))
    report, _ = bundle(tmp_path, folder, create="vectors")
    assert read_gguf(Path(report.output) / "model.gguf").metadata["llama.pooling_type"] == 1
    assert report.warnings == [] and b'"vectors"' in mock.received["create"]
