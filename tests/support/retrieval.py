"""Vectors and scores from a real `llama-server` of the tests' own, and from Ollama."""

import json
import subprocess
import tempfile
import time
import urllib.error
import urllib.request
from contextlib import contextmanager, suppress

import numpy as np

from tests.support.ollama import OPTIONS, free_port
from tests.support.references import llama_program

_DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def unit(vectors):
    vectors = np.asarray(vectors, np.float64)
    return vectors / np.linalg.norm(vectors, axis=-1, keepdims=True)


def llama_vectors(path, texts):
    """A request for each text, so that the later ones meet the server's prompt cache."""
    with _serve(path, "--embeddings") as request:
        return np.array([request("v1/embeddings", input=text)["data"][0]["embedding"] for text in texts])


def llama_scores(path, query, documents):
    with _serve(path, "--reranking") as request:
        results = request("v1/rerank", query=query, documents=documents)["results"]
    return np.array([result["relevance_score"] for result in sorted(results, key=lambda result: result["index"])])


def ollama_vectors(server, name, texts):
    return np.array(server.request("embed", model=name, input=texts, options=OPTIONS)["embeddings"])


@contextmanager
def _serve(path, mode):
    port = free_port()

    def request(route, **body):
        data = json.dumps(body).encode() if body else None
        with _DIRECT.open(f"http://127.0.0.1:{port}/{route}", data, timeout=300) as response:
            return json.load(response)

    exact = ["-fa", "off", "-ctk", "f32", "-ctv", "f32"]  # no half precision inside attention
    small = ["-c", "512", "-t", "1", "-np", "1", "-ngl", "0", "-fit", "off"]
    command = [llama_program("llama-server"), "-m", path, mode, "--host", "127.0.0.1", "--port", str(port)]
    with tempfile.TemporaryFile() as log, subprocess.Popen(command + exact + small, stdout=log, stderr=log) as process:
        try:
            _wait_for(request, process, log)
            yield request
        finally:
            process.kill()


def _wait_for(request, process, log):
    deadline = time.monotonic() + 120
    while process.poll() is None and time.monotonic() < deadline:
        with suppress(urllib.error.URLError, ConnectionError):
            return request("health")
        time.sleep(0.05)
    log.seek(0)
    raise AssertionError(f"llama-server did not start:\n{log.read().decode(errors='replace')[-3000:]}")
