"""huggingface_hub's real client, against a small hub on a loopback port."""

import hashlib
import json
import shutil
import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import unquote, urlsplit

import numpy as np
import pytest
from huggingface_hub import constants, file_download
from safetensors.numpy import load_file

import qconvert
from qconvert.commands.inputs import Inputs, default_output, open_model
from qconvert.errors import Refusal, refusal
from tests.support.folders import SHARDS, UP, WEIGHTS, update_of, write_adapter, write_base
from tests.support.references import GOLDEN


def commit_of(folder):
    return hashlib.sha1(str(folder).encode()).hexdigest()


class Handler(BaseHTTPRequestHandler):
    """Serves the folders `owner/name/revision` under `server.root`, and lists whole downloads in `server.sent`."""

    def do_GET(self):
        parts = unquote(urlsplit(self.path).path).removeprefix("/api/models").strip("/").split("/")
        repo, revision, name = self.server.root.joinpath(*parts[:2]), [*parts[3:], "main"][0], "/".join(parts[4:])
        folder = next((path for path in repo.glob("*") if revision in (path.name, commit_of(path))), None)
        if self.server.is_down:
            return self.reply(503)
        if folder is None:
            return self.reply(404, {"X-Error-Code": "RevisionNotFound" if repo.exists() else "RepoNotFound"})
        if self.path.startswith("/api/"):
            files = [{"rfilename": path.relative_to(folder).as_posix()} for path in folder.rglob("*.*")]
            return self.reply(200, {}, json.dumps({"id": "x", "sha": commit_of(folder), "siblings": files}).encode())
        if repo.name == "gated":
            return self.reply(401, {"X-Error-Code": "GatedRepo"})
        if not (folder / name).is_file():
            return self.reply(404, {"X-Error-Code": "EntryNotFound"})
        content = (folder / name).read_bytes()
        headers = {"X-Repo-Commit": commit_of(folder), "ETag": f'"{hashlib.sha256(content).hexdigest()}"'}
        if self.headers["Range"] and self.server.endless:
            return self.send_endlessly(content)
        if span := self.headers["Range"]:
            return self.reply(206, headers, content[: int(span.removeprefix("bytes=0-")) + 1])
        if self.command == "GET":
            self.server.sent.append(name)
        return self.reply(200, headers, content)

    do_HEAD = do_GET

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


@pytest.fixture
def hub(tmp_path, monkeypatch):
    server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    server.root, server.sent, server.is_down, server.endless = tmp_path / "hub", [], False, 0
    endpoint = f"http://127.0.0.1:{server.server_port}"
    settings = {
        "ENDPOINT": endpoint,
        "HUGGINGFACE_CO_URL_TEMPLATE": endpoint + "/{repo_id}/resolve/{revision}/{filename}",
        "HF_HUB_CACHE": str(tmp_path / "cache"),
        "HF_HUB_OFFLINE": False,
        "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
        "HF_HUB_DISABLE_TELEMETRY": True,
    }
    for name, value in settings.items():
        monkeypatch.setattr(constants, name, value)
        monkeypatch.setattr(file_download, name, value, raising=False)  # old releases keep copies
    monkeypatch.chdir(tmp_path)
    write_base(server.root / "org/base/main", sharded=True)
    threading.Thread(target=server.serve_forever, args=(0.01,)).start()
    yield server
    server.shutdown()
    server.server_close()


def weights_sent(hub):
    return [name for name in hub.sent if name in SHARDS]


def test_only_the_files_needed_and_each_once(hub):
    unneeded = ["pytorch_model.bin", "consolidated.safetensors", "original/params.json", "trainer_state.json", "a.py"]
    for name in [*unneeded, "tokenizer.json", "chat_template.jinja"]:
        (path := hub.root / "org/base/main" / name).parent.mkdir(exist_ok=True)
        path.write_text(name)
    write_adapter(hub.root / "me/lora/main", "org/base", 2)
    for _ in range(2):
        checkpoint = open_model("me/lora", Inputs())
        assert update_of(checkpoint) == 2
    assert (checkpoint.label, default_output(checkpoint, "-merged")) == ("org/base", Path("lora-merged"))
    sides = [
        "adapter_config.json",
        "chat_template.jinja",
        "config.json",
        "model.safetensors.index.json",
        "tokenizer.json",
    ]
    assert sorted(hub.sent) == sorted([*sides, "adapter_model.safetensors", SHARDS[0]])


def test_code_comes_only_with_a_custom_architecture(hub):
    (write_base(hub.root / "org/custom/main", auto_map={"AutoModel": "modeling.Custom"}) / "modeling.py").write_text(
        "0"
    )
    assert (open_model("org/custom", Inputs()).folder / "modeling.py").exists()


def test_a_command_downloads_only_once_it_will_write(hub, tmp_path, monkeypatch):
    monkeypatch.setattr("qconvert.formats.hub._FIRST_RANGE", 100)
    shutil.copytree(GOLDEN / "packings" / "gptq-v2", repo := hub.root / "org/whole/main")
    shutil.copytree(GOLDEN / "packings" / "tokenizer", repo, dirs_exist_ok=True)
    inputs = {"base": "org/whole", "adapters": [GOLDEN / "packings" / "adapter"]}
    assert qconvert.gguf(dry_run=True, **inputs).tensors
    with pytest.raises(Refusal, match="output-"):
        qconvert.merge(output=hub.root, **inputs)
    assert "model.safetensors" not in hub.sent
    qconvert.merge(output="from hub", **inputs)
    qconvert.merge(output="from folder", **inputs | {"base": repo})
    merged = [load_file(tmp_path / name / "model.safetensors") for name in ("from hub", "from folder")]
    assert "model.safetensors" in hub.sent
    np.testing.assert_equal(*merged)


def test_revisions_and_folders(hub, tmp_path):
    write_base(hub.root / "org/base/v2", {UP: WEIGHTS[UP] + 10})
    write_adapter(hub.root / "me/lora/v1/checkpoint-5", "org/base", 5)
    assert update_of(open_model("org/base@v2", Inputs())) == 10
    assert update_of(open_model(write_adapter(tmp_path / "pinned", "org/base", revision="v2"), Inputs())) == 11
    assert update_of(open_model("me/lora/checkpoint-5@v1", Inputs())) == 5
    with pytest.raises(Refusal, match="such as `me/lora/checkpoint-5`"):
        open_model("me/lora@v1", Inputs())


def test_a_long_header(hub):
    write_base(hub.root / "org/many/main", {f"tensor.{n}": np.float32([n]) for n in range(4000)})
    tensors = open_model("org/many", Inputs()).tensors
    assert "model.safetensors" not in hub.sent
    assert tensors["tensor.3999"].array().tolist() == [3999]


def test_a_mirror_that_ignores_ranges_is_not_read_to_the_end(hub):
    hub.endless = 1
    assert UP in open_model("org/base", Inputs()).tensors
    assert hub.endless < 100


@pytest.mark.parametrize("setting", ["offline", "down"])
def test_the_cache_serves_without_the_hub(hub, monkeypatch, setting):
    for file in open_model("org/base", Inputs()).files:
        file.fetch()
    hub.is_down = True
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", setting == "offline")
    checkpoint = open_model("org/base", Inputs())
    assert update_of(checkpoint) == 0
    assert "the copy in its cache" in checkpoint.notes[0]
    with pytest.raises(Refusal, match="HF_HUB_OFFLINE" if setting == "offline" else "HTTP 503"):
        open_model("org/other", Inputs())


def test_refusals_come_before_the_weights(hub, tmp_path):
    def precheck(config):
        raise refusal("family", config["model_type"])

    write_base(hub.root / "org/hqq/main", sharded=True, quantization_config={"quant_method": "hqq"})
    with pytest.raises(Refusal, match="llama"):
        open_model("org/base", Inputs(), precheck)
    with pytest.raises(Refusal, match="`hqq`"):
        open_model("org/hqq", Inputs())
    with pytest.raises(Refusal, match="512 x 128"):
        open_model(write_adapter(tmp_path / "narrow", "org/base", width=64), Inputs())
    assert weights_sent(hub) == []


def test_room_is_needed_for_every_shard(hub, tmp_path, monkeypatch):
    sizes = [(hub.root / "org/base/main" / shard).stat().st_size for shard in SHARDS]
    files = open_model("org/base", Inputs()).files
    assert [file.bytes_to_fetch(tmp_path / "new" / "output") for file in files] == sizes
    usage = shutil.disk_usage(tmp_path)._replace(free=sum(sizes) - 1)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: usage)
    with pytest.raises(Refusal, match=r"not enough space.*org/base"):
        files[0].fetch()
    assert weights_sent(hub) == []


def test_a_file_that_differs_from_its_header(hub):
    checkpoint = open_model("org/base", Inputs())
    write_base(hub.root / "org/base/main", {name: -values for name, values in WEIGHTS.items()}, sharded=True)
    with pytest.raises(Refusal, match="arrived different"):
        checkpoint.tensors[UP].array()


@pytest.mark.parametrize(
    ("base", "words"),
    [
        ("org/gated", "(?s)gated.*accept its terms.*--base"),
        ("org/gone", "(?s)org/gone.*--base"),
        ("org/base@v9", "`v9`"),
    ],
)
def test_remedies(hub, tmp_path, base, words):
    write_base(hub.root / "org/gated/main")
    with pytest.raises(Refusal, match=words):
        open_model(write_adapter(tmp_path / "lora", base), Inputs())


def test_a_local_folder_or_a_given_base_asks_no_hub(hub, tmp_path):
    write_base(tmp_path / "org/base", {UP: WEIGHTS[UP] + 3})
    assert update_of(open_model(write_adapter(tmp_path / "lora", "org/gated"), Inputs(base="org/base"))) == 4
    assert hub.sent == []
