"""A real `ollama serve` of the tests' own: a free loopback port, its own home and its own models."""

import json
import os
import signal
import socket
import subprocess
import tempfile
import time
import urllib.error
import urllib.request
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from tests.support.references import ollama_program

_DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))
# The same for every request, since another thread count reloads the model.
OPTIONS = {"num_thread": 1, "temperature": 0}


class OllamaError(Exception):
    pass


@dataclass(frozen=True)
class Server:
    host: str  # for OLLAMA_HOST
    environment: dict

    def request(self, path, **body):
        data = json.dumps(body).encode() if body else None
        try:
            with _DIRECT.open(f"http://{self.host}/api/{path}", data, timeout=300) as response:
                return json.load(response)
        except urllib.error.HTTPError as error:
            raise OllamaError(error.read().decode()) from None

    def create(self, name, folder, modelfile="Modelfile"):
        """Register a bundle as a user does, with Ollama's own command."""
        command = [ollama_program(), "create", name, "-f", Path(folder) / modelfile]
        done = subprocess.run(command, env=self.environment, capture_output=True, errors="replace", timeout=300)
        if done.returncode:
            raise OllamaError(done.stderr[-2000:])
        return name

    def chat(self, name, messages, options=(), **fields):
        options = OPTIONS | dict(options)
        return self.request("chat", model=name, messages=messages, stream=False, options=options, **fields)

    def prompt(self, name, messages, **fields):
        """The text that Ollama gives its tokenizer, which may still add a BOS."""
        return self.chat(name, messages, _debug_render_only=True, **fields)["_debug_info"]["rendered_template"]

    def token_count(self, name, messages, **fields):
        return self.chat(name, messages, {"num_predict": 1}, **fields)["prompt_eval_count"]

    def distances(self, name, prompt, length, *references):
        """How far the five best log-probabilities after a raw prompt of `length` tokens are from each set of logits."""
        fields = {"prompt": prompt, "raw": True, "stream": False, "logprobs": True, "top_logprobs": 5}
        # Ollama gives none with a token that is only part of a character, so draw until it is another.
        draws = ({"num_predict": 1, "temperature": 5, "seed": seed} for seed in range(1, 50))
        answers = (self.request("generate", model=name, options=OPTIONS | draw, **fields) for draw in draws)
        answer = next(answer for answer in answers if "logprobs" in answer)
        assert answer["prompt_eval_count"] == length
        got = [entry["logprob"] for entry in answer["logprobs"][0]["top_logprobs"]]
        rows = [np.sort(logits[length - 1])[::-1] for logits in references]
        return [float(np.abs(got - (row[:5] - np.logaddexp.reduce(row))).max()) for row in rows]


def messages(conversation):
    """Messages as transformers takes them, under Ollama's names."""
    names = {"reasoning_content": "thinking", "name": "tool_name"}
    return [{names.get(key, key): value for key, value in message.items()} for message in conversation]


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


@contextmanager
def serve():
    program, host = ollama_program(), f"127.0.0.1:{free_port()}"
    with tempfile.TemporaryDirectory(prefix="ollama-") as home, open(Path(home) / "log", "wb") as log:
        environment = {
            "PATH": os.environ["PATH"],
            "HOME": home,
            "OLLAMA_HOST": host,
            "OLLAMA_MODELS": str(Path(home) / "models"),
            "OLLAMA_MAX_LOADED_MODELS": "1",
            "OLLAMA_CONTEXT_LENGTH": "4096",
            "OLLAMA_NO_CLOUD": "1",
        }
        # In a session of its own, so that the runners that it starts end with it.
        process = subprocess.Popen([program, "serve"], env=environment, stdout=log, stderr=log, start_new_session=True)
        try:
            server = Server(host, environment)
            _wait_for(server, process, Path(log.name))
            yield server
        finally:
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()


def _wait_for(server, process, log):
    deadline = time.monotonic() + 120
    while process.poll() is None and time.monotonic() < deadline:
        if b"Listening on" in log.read_bytes():
            return server.request("version")
        time.sleep(0.05)
    raise OllamaError(f"`ollama serve` did not start:\n{log.read_text(errors='replace')[-3000:]}")
