"""Models on the Hugging Face hub, through huggingface_hub's cache. Weights are downloaded as late as possible."""

import json
import os
import re
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

import huggingface_hub as hub
import numpy as np
from huggingface_hub.utils import build_hf_headers, get_session, hf_raise_for_status  # type: ignore[attr-defined]

from qconvert.base import limits
from qconvert.base.dtypes import Bytes
from qconvert.base.errors import Refusal, refusal
from qconvert.base.warning import warn
from qconvert.core.stored import InputFile
from qconvert.core.unfinished import Span
from qconvert.engine.publish import require_space
from qconvert.formats.json_file import open_input
from qconvert.inputs.hub_files import download_small_files
from qconvert.inputs.hub_requests import Answer, NotTheHub, ask
from qconvert.inputs.location import ADAPTER_CONFIG, CONFIGS

_FIRST_RANGE = 1 << 17  # holds the header of most shards


class _Listing(NamedTuple):
    commit: str
    paths: list[str]  # from the repository's root
    is_whole: bool = True  # or else it has only what another program happened to download


class Repo:
    """One commit of a repository, or a folder in it. Opening it downloads its small files to `folder`.

    `folder` lies in the cache's snapshot of the commit, which is laid out as the repository is. A `file` argument is
    a name within `folder`, or the path that any file of the repository has in the snapshot once it is downloaded.
    """

    def __init__(self, repo_id: str, revision: str | None, subfolder: str = "") -> None:
        self.id = repo_id
        self.revision = revision
        self._prefix = subfolder + "/" if subfolder else ""
        self._pending: dict[Path, HubFile] = {}
        self.notes: list[str] = []
        self._cache = Path(hub.constants.HF_HUB_CACHE, "models--" + repo_id.replace("/", "--")).expanduser().resolve()
        cached = self._cached_listing()
        try:
            listing = self._ask(self._list_files, briefly=cached is not None)
        except Refusal as refused:
            if cached is None:
                raise
            listing = cached
            self._report_fallback(cached, refused)
        self.commit = listing.commit
        self._paths = listing.paths
        self._snapshot = self._cache / "snapshots" / self.commit
        self.folder = self._snapshot / subfolder
        self.names = self.names_under(self.folder)
        config = self._nearest_config()
        if cached is None or cached.commit != self.commit:  # asking by the branch's name records its commit
            self._ask(lambda: hub.hf_hub_download(repo_id, self._prefix + config, revision=revision))
        if listing.is_whole:
            _save_listing(self._snapshot, listing.paths)
        if config in CONFIGS:
            self.fetch_small_files(self.folder, of_training=ADAPTER_CONFIG in self.names)

    def names_under(self, folder: Path) -> set[str]:
        """Of the files at any depth in a folder of the snapshot, whether downloaded yet or not."""
        prefix = "".join(part + "/" for part in folder.relative_to(self._snapshot).parts)
        return {path.removeprefix(prefix) for path in self._paths if path.startswith(prefix)}

    def open(self, file: str | Path) -> InputFile:
        """A safetensors file is not downloaded until more than its header is read."""
        path = self.folder / file
        if path.exists() or path.suffix != ".safetensors":
            return open_input(self.fetch(path))
        if path not in self._pending:
            self._pending[path] = HubFile(self, path)
        return self._pending[path]

    def fetch(self, file: str | Path) -> Path:
        """Download a file, if the cache has room for it and for the others that are open."""
        path = self.folder / file
        if not path.exists():
            sizes = {other: opened.size for other, opened in self._pending.items() if not other.exists()}
            needed = sum(sizes.values()) + (0 if path in sizes else self.size(path))
            require_space(self.folder, needed, f"the download of `{self.id}`")
        return self._download(path)

    def fetch_small_files(self, folder: Path, *, of_training: bool) -> None:
        """The configs, tokenizer files and the like in a folder of the snapshot."""
        names = self.names_under(folder)
        download_small_files(names, lambda name: self._download(folder / name), of_training=of_training)

    def size(self, path: Path) -> int:
        def request() -> int:
            metadata = hub.get_hf_file_metadata(self._url(path), timeout=hub.constants.HF_HUB_ETAG_TIMEOUT)
            if metadata.commit_hash is None:
                raise NotTheHub
            return metadata.size or 0

        return self._ask(request)

    def first_bytes(self, path: Path, count: int) -> bytes:
        return self._ask(partial(_first_bytes, self._url(path), count))

    def _ask(self, request: Callable[[], Answer], *, briefly: bool = False) -> Answer:
        return ask(request, self.id, self.revision, briefly=briefly)

    def _name_on_hub(self, path: Path) -> str:
        return path.relative_to(self._snapshot).as_posix()

    def _url(self, path: Path) -> str:
        return hub.hf_hub_url(self.id, self._name_on_hub(path), revision=self.commit)

    def _download(self, path: Path) -> Path:
        if not path.exists():
            self._ask(lambda: hub.hf_hub_download(self.id, self._name_on_hub(path), revision=self.commit))
        return path

    def _list_files(self) -> _Listing:
        try:
            info = hub.HfApi().model_info(self.id, revision=self.revision, timeout=hub.constants.HF_HUB_ETAG_TIMEOUT)
        except (json.JSONDecodeError, UnicodeError, LookupError, TypeError) as error:
            raise NotTheHub from error
        if not re.fullmatch(r"\w+", str(info.sha or "")):
            raise NotTheHub
        return _Listing(str(info.sha), [file.rfilename for file in info.siblings or ()])

    def _cached_listing(self) -> _Listing | None:
        """The files that the hub last listed for the cached commit, so that one which the cache lacks is missed.

        The cache has `refs/BRANCH`, which holds a commit, and `snapshots/COMMIT/` (huggingface_hub's cache guide).
        """
        commit = self.revision or "main"
        with suppress(OSError, ValueError):
            commit = (self._cache / "refs" / commit).read_text().strip()
        snapshot = self._cache / "snapshots" / commit
        if paths := _load_listing(snapshot):
            return _Listing(commit, paths)
        if not any(os.path.isfile(snapshot / (self._prefix + name)) for name in CONFIGS):
            return None
        paths = [path.relative_to(snapshot).as_posix() for path in snapshot.rglob("*") if path.is_file()]
        return _Listing(commit, paths, is_whole=False)

    def _report_fallback(self, cached: _Listing, refused: Refusal) -> None:
        in_use = f"`{self.id}` is the copy in its cache, of commit {cached.commit[:7]}"
        if hub.constants.HF_HUB_OFFLINE:
            self.notes.append(f"the hub was not asked, so {in_use}")
        else:
            reason = refused.problems[0].message.rpartition(": ")[2]
            warn(f"the hub did not list the model ({reason}), so {in_use}, which may not be the latest")
        # PEFT downloads only the config and the weights.
        if not cached.is_whole and self._prefix + ADAPTER_CONFIG in cached.paths:
            warn(f"another program cached `{self.id}`; if it left out a tokenizer or other files, they are not used")

    def _nearest_config(self) -> str:
        """The folder's own, or else that of a model directly in it, which `locate` may choose as it does on a disk."""
        configs = sorted(map(PurePosixPath, self.names), key=lambda path: (len(path.parts), path))
        config = next((path for path in configs if path.name in CONFIGS), None)
        if config and len(config.parts) <= 2:
            return str(config)
        where = f"{self.id}/{self._prefix}".rstrip("/")
        hint = "give a transformers or PEFT model"
        if config:
            hint = f"name a folder in it, such as `{where}/{config.parent}`"
        raise refusal("config-missing", f"`{where}` has no `config.json` or `adapter_config.json`", hint)


def _listing_file(snapshot: Path) -> Path:
    """Beside `snapshots`, so that it is copied and deleted with the rest of the repository's cache."""
    return snapshot.parent.parent / ".qconvert" / f"{snapshot.name}.json"


def _save_listing(snapshot: Path, paths: list[str]) -> None:
    if _load_listing(snapshot) != paths:
        with suppress(OSError):  # a shared cache may be read-only
            _listing_file(snapshot).parent.mkdir(exist_ok=True)
            _listing_file(snapshot).write_text(json.dumps(paths))


def _load_listing(snapshot: Path) -> list[str]:
    try:
        return [str(path) for path in json.loads(_listing_file(snapshot).read_bytes())]
    except (OSError, ValueError, TypeError):
        return []


def _first_bytes(url: str, count: int) -> bytes:
    """Streamed, since a mirror that ignores `Range` sends the whole file."""
    session: Any = get_session()
    is_httpx = callable(session.stream)  # huggingface_hub 0.x is built on requests
    get = partial(session.stream, "GET") if is_httpx else partial(session.get, stream=True)
    headers = {**build_hf_headers(), "Range": f"bytes=0-{count - 1}", "Accept-Encoding": "identity"}
    data = bytearray()
    with get(url, headers=headers, timeout=hub.constants.HF_HUB_DOWNLOAD_TIMEOUT) as response:
        hf_raise_for_status(response)
        if response.headers.get("Content-Type", "").startswith("text/html"):
            raise NotTheHub
        for chunk in (response.iter_bytes if is_httpx else response.iter_content)(_FIRST_RANGE):
            data += chunk
            if len(data) >= count:
                break
    return bytes(data[:count])


class HubFile(InputFile):
    """A safetensors file of which only the header is here. Reading anything else downloads it."""

    def __init__(self, repo: Repo, path: Path) -> None:
        self.path = path
        self.size = repo.size(path)
        self.modified = time.time_ns()
        self._repo = repo
        self._whole: InputFile | None = None  # once it is downloaded
        self._lock = threading.Lock()
        self._spans: Sequence[Span] = ()
        self._start = repo.first_bytes(path, _FIRST_RANGE)
        header_end = 8 + int.from_bytes(self._start[:8], "little")
        if _FIRST_RANGE < header_end <= 8 + limits.HEADER_BYTES:
            self._start = repo.first_bytes(path, header_end)

    def bytes_to_fetch(self, beside: Path) -> int:
        nearest = next(path for path in beside.absolute().parents if path.exists())
        return self.size if not self._whole and nearest.stat().st_dev == self._repo.folder.stat().st_dev else 0

    def fetch(self) -> None:
        self._downloaded()

    def _downloaded(self) -> InputFile:
        with self._lock:
            if not self._whole:
                whole = InputFile(self._repo.fetch(self.path))
                if whole.size != self.size or whole.read(0, len(self._start)) != self._start:
                    message = f"`{self.path.name}` of `{self._repo.id}` arrived different from what the hub announced"
                    raise refusal("input-changed", message, f"delete `{self.path.resolve()}`, then run again")
                whole.watch(self._spans)
                self._whole = whole
            return self._whole

    def read_into(self, offset: int, out: Bytes) -> None:
        if offset + out.size <= len(self._start):
            out[:] = np.frombuffer(self._start, np.uint8, out.size, offset)
        else:
            self._downloaded().read_into(offset, out)

    def watch(self, spans: Sequence[Span]) -> None:
        self._spans = spans

    def check_finished(self) -> None:
        if self._whole:
            self._whole.check_finished()

    def check_unchanged(self) -> None:
        if self._whole:
            self._whole.check_unchanged()
