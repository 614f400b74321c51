"""The user's own Ollama, through its HTTP API: the `ollama` program need not be on this machine."""

import hashlib
import http.client
import ipaddress
import json
import os
import re
from collections.abc import Iterable, Iterator
from contextlib import closing
from pathlib import Path
from typing import Any
from urllib.parse import SplitResult, urlsplit

from qconvert.base.errors import Refusal, refusal
from qconvert.outputs.ollama import names, parameters
from qconvert.outputs.ollama.modelfile import Command, values

_DEFAULT_PORT = 11434
_ANSWER_SECONDS = 10
_WORK_SECONDS = 1800
_CHUNK = 1 << 20


def address(setting: str) -> SplitResult:
    """OLLAMA_HOST as Ollama reads it (envconfig/config.go): scheme, host and port are each optional."""
    setting = setting.strip().strip("\"'").strip()
    scheme, has_scheme, rest = setting.rpartition("://")
    place, slash, path = rest.partition("/")
    try:
        if place.count(":") > 1 and not place.startswith("["):
            place = f"[{ipaddress.IPv6Address(place)}]"
        url = urlsplit(f"{scheme or 'http'}://{place}")
        port = url.port or ({"http": 80, "https": 443}[url.scheme] if has_scheme else _DEFAULT_PORT)
    except (ValueError, KeyError):
        url = None
    if url is None or url.scheme not in ("http", "https") or "@" in place:
        raise refusal("ollama-host", "OLLAMA_HOST is not an address", "set it to HOST:PORT or http://HOST:PORT")
    # A server listens on the unspecified address, but not every system can connect to it.
    host = {None: "127.0.0.1", "0.0.0.0": "127.0.0.1", "::": "::1"}.get(url.hostname, url.hostname) or ""
    return SplitResult(url.scheme, f"[{host}]:{port}" if ":" in host else f"{host}:{port}", slash + path, "", "")


class Server:
    def __init__(self, name: str, force: bool) -> None:
        """Refuses now, before any work, if the model cannot be created as `name`."""
        names.check(name)
        self.url = address(os.environ.get("OLLAMA_HOST", ""))
        hint = "start it with `ollama serve`, set OLLAMA_HOST, or leave out `--create`"
        version = self._request("GET", "version", hint, seconds=_ANSWER_SECONDS).get("version")
        if not (numbers := re.match(r"(\d{1,9})\.(\d{1,9})", str(version))):
            raise self._failure("the answer is not Ollama's", hint)
        self.release = int(numbers[1]), int(numbers[2])
        # `ollama create` would replace a model of that name without a word.
        if not force and self._post("show", {"model": name}, "check that server, or leave out `--create`"):
            hint = "add `--force` to replace it, or choose another name"
            raise refusal("output-exists", f"Ollama already has a model `{name}`", hint)

    def create(self, name: str, folder: Path, commands: list[Command], hint: str) -> None:
        """What `ollama create` does: send each file that the server lacks, then the Modelfile's contents."""
        files = {}
        for path in (folder / source for source in values(commands, "FROM")):
            digest = hashlib.sha256()
            for chunk in _chunks(path):
                digest.update(chunk)
            blob = files[path.name] = f"sha256:{digest.hexdigest()}"
            if not self._request("HEAD", f"blobs/{blob}", hint):
                self._request("POST", f"blobs/{blob}", hint, _chunks(path), path.stat().st_size)
        request = {"model": name, "files": files, "parameters": parameters.for_api(commands), "stream": False}
        request |= {line.keyword.lower(): line.value for line in commands if line.keyword not in ("FROM", "PARAMETER")}
        if self._post("create", request, hint).get("status") != "success":
            raise self._failure("it did not confirm the new model", hint)

    def _post(self, path: str, request: dict[str, Any], hint: str) -> dict[str, Any]:
        body = json.dumps(request).encode()
        return self._request("POST", path, hint, [body], len(body))

    def _request(
        self, method: str, path: str, hint: str, body: Iterable[bytes] = (), size: int = 0, seconds: int = _WORK_SECONDS
    ) -> dict[str, Any]:
        """The answer's JSON object; for a look-up, empty if there is no such thing. No proxy, no redirects."""
        kind = http.client.HTTPSConnection if self.url.scheme == "https" else http.client.HTTPConnection
        target = f"{self.url.path.rstrip('/')}/api/{path}"
        try:
            with closing(kind(self.url.netloc, timeout=seconds)) as connection:
                connection.request(method, target, body, {"Content-Length": str(size)})
                response = connection.getresponse()
                if method == "HEAD" or (path == "show" and response.status in (200, 404)):
                    return {"found": True} if response.status == 200 else {}
                text = response.read(_CHUNK).decode(errors="replace").strip()
            answer = json.loads(text) if text.startswith("{") else {}
        except (OSError, ValueError, http.client.HTTPException) as error:
            raise self._failure(str(error) or type(error).__name__, hint) from None
        if response.status >= 300 or "error" in answer:
            raise self._failure(str(answer.get("error", f"HTTP status {response.status}"))[:500], hint)
        return dict(answer)

    def _failure(self, cause: str, hint: str) -> Refusal:
        return refusal("ollama-server", f"could not use Ollama at {self.url.geturl()}: {cause}", hint)


def _chunks(path: Path) -> Iterator[bytes]:
    with path.open("rb") as file:
        while chunk := file.read(_CHUNK):
            yield chunk
