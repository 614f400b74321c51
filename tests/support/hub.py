"""A small hub on a loopback port, with Xet storage and faults on request, for huggingface_hub's real client.

The routes and headers follow huggingface_hub's file_download.py and utils/_xet.py. The Xet side follows the protocol's
specification (huggingface.co/docs/xet): a file is one xorb of uncompressed chunks.
"""

import hashlib
import json
import threading
import time
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

from huggingface_hub import constants, file_download

CHUNK = 1 << 16
DROP, PAGE = "a dropped connection", "a proxy's page"


@dataclass
class Fault:
    """The answer to requests whose `METHOD PATH RANGE` holds every one of `words`."""

    words: tuple[str, ...]
    answer: int | str  # a status, DROP or PAGE
    headers: dict = field(default_factory=dict)
    times: float = float("inf")


def commit_of(folder):
    return hashlib.sha1(str(folder).encode()).hexdigest()


def chunks_of(content):
    """Each behind 8 bytes: version 0, the stored size in 3 bytes, compression 0, the plain size in 3 bytes."""
    pieces = [content[start : start + CHUNK] for start in range(0, len(content), CHUNK)]
    return [2 * (b"\0" + len(piece).to_bytes(3, "little")) + piece for piece in pieces]


class Handler(BaseHTTPRequestHandler):
    """Serves the folders `owner/name/revision` under `server.root`, and lists whole downloads in `server.sent`."""

    def do_GET(self):
        request = f"{self.command} {self.path} {self.headers['Range']}"
        for fault in self.server.faults:
            if fault.times and all(word in request for word in fault.words):
                fault.times -= 1
                return self.fail(fault)
        if self.path.startswith("/xet/"):
            return self.serve_xet()
        parts = unquote(urlsplit(self.path).path).removeprefix("/api/models").strip("/").split("/")
        repo, revision, name = self.server.root.joinpath(*parts[:2]), [*parts[3:], "main"][0], "/".join(parts[4:])
        folder = next((path for path in repo.glob("*") if revision in (path.name, commit_of(path))), None)
        if folder is None:
            return self.reply(404, {"X-Error-Code": "RevisionNotFound" if repo.exists() else "RepoNotFound"})
        if self.path.startswith("/api/"):
            files = [{"rfilename": path.relative_to(folder).as_posix()} for path in folder.rglob("*") if path.is_file()]
            return self.reply_json({"id": "x", "sha": commit_of(folder), "siblings": files})
        if repo.name == "gated":
            return self.reply(401, {"X-Error-Code": "GatedRepo"})
        if not (folder / name).is_file():
            return self.reply(404, {"X-Error-Code": "EntryNotFound"})
        return self.serve_file(folder, name)

    do_HEAD = do_GET

    def serve_file(self, folder, name):
        content = (folder / name).read_bytes()
        digest = hashlib.sha256(content).hexdigest()
        headers = {"X-Repo-Commit": commit_of(folder), "ETag": f'"{digest}"'}
        if name in self.server.in_xet:
            self.server.xorbs[digest[::-1]] = name, content
            headers |= {"X-Xet-Hash": digest[::-1], "X-Xet-Refresh-Route": f"{self.server.url}/xet/token"}
        if self.headers["Range"] and self.server.endless:
            return self.send_endlessly(content)
        if span := self.headers["Range"]:
            return self.reply(206, headers, content[: int(span.removeprefix("bytes=0-")) + 1])
        if self.command == "GET":
            self.server.sent.append(name)
        return self.reply(200, headers, content)

    def serve_xet(self):
        route, _, xet_hash = self.path.rpartition("/")
        if self.path == "/xet/token":
            access = {"Cas-Url": f"{self.server.url}/xet", "Access-Token": "t", "Token-Expiration": 2**32}
            body = {"casUrl": access["Cas-Url"], "accessToken": "t", "exp": access["Token-Expiration"]}
            return self.reply_json(body, {f"X-Xet-{key}": value for key, value in access.items()})
        if route not in ("/xet/v1/reconstructions", "/xet/xorbs"):  # hf_xet falls back from later versions
            return self.reply(404)
        name, content = self.server.xorbs[xet_hash]
        chunks = chunks_of(content)
        xorb = b"".join(chunks)
        if route == "/xet/xorbs":
            self.server.sent.append(f"xet:{name}")
            return self.reply(206, {"Content-Range": f"bytes 0-{len(xorb) - 1}/{len(xorb)}"}, xorb)
        if not (self.headers["Range"] or "bytes=0-").startswith("bytes=0-"):
            return self.reply(416)
        span = {"start": 0, "end": len(chunks)}
        term = {"hash": xet_hash, "unpacked_length": len(content), "range": span}
        url = f"{self.server.url}/xet/xorbs/{xet_hash}"
        source = {"range": span, "url": url, "url_range": {"start": 0, "end": len(xorb) - 1}}
        return self.reply_json({"offset_into_first_range": 0, "terms": [term], "fetch_info": {xet_hash: [source]}})

    def fail(self, fault):
        if fault.answer == PAGE:
            self.reply(200, {"Content-Type": "text/html"}, b"<html>Sign in to use this network</html>")
        elif fault.answer != DROP:
            self.reply(fault.answer, fault.headers)

    def reply_json(self, value, headers=()):
        self.reply(200, {"Content-Type": "application/json", **dict(headers)}, json.dumps(value).encode())

    def reply(self, status, headers=(), content=b""):
        self.send_response(status)
        for header in {**dict(headers), "Content-Length": len(content)}.items():
            self.send_header(*header)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(content)

    def send_endlessly(self, content):
        """As a mirror that ignores `Range` would send a large shard. Counts the megabytes that were taken."""
        self.send_response(200)
        self.end_headers()
        with suppress(ConnectionError):
            self.wfile.write(content)
            for _ in range(256):
                self.wfile.write(bytes(1 << 20))
                self.server.endless += 1

    def log_message(self, *arguments):
        pass


@contextmanager
def serving_hub(folder, monkeypatch):
    """The hub, with this process and those that it starts pointed at it. Waits are listed in `waits`, not waited."""
    server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    server.url = f"http://127.0.0.1:{server.server_port}"
    server.root, server.cache = folder / "hub", folder / "cache"
    server.sent, server.faults, server.waits, server.endless = [], [], [], 0
    server.in_xet, server.xorbs = set(), {}
    settings = {
        "HF_HUB_CACHE": str(server.cache),
        "HF_HUB_OFFLINE": False,
        "HF_HUB_DISABLE_XET": False,
        "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
        "HF_HUB_DISABLE_TELEMETRY": True,
    }
    for name, value in (settings | {"HF_ENDPOINT": server.url, "HF_XET_CACHE": folder / "xet"}).items():
        monkeypatch.setenv(name, str(value))
    template = server.url + "/{repo_id}/resolve/{revision}/{filename}"
    for name, value in (settings | {"ENDPOINT": server.url, "HUGGINGFACE_CO_URL_TEMPLATE": template}).items():
        monkeypatch.setattr(constants, name, value, raising=False)
        monkeypatch.setattr(file_download, name, value, raising=False)  # old releases keep copies
    monkeypatch.setattr(time, "sleep", server.waits.append)
    monkeypatch.chdir(folder)
    threading.Thread(target=server.serve_forever, args=(0.01,)).start()
    try:
        yield server
    finally:
        server.shutdown()
        server.server_close()
