"""Models on the Hugging Face hub, through huggingface_hub's cache. Weights are downloaded as late as possible."""

import re
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path, PurePosixPath
from typing import Any

import huggingface_hub as hub
import numpy as np
from huggingface_hub import errors
from huggingface_hub.utils import build_hf_headers, get_session, hf_raise_for_status  # type: ignore[attr-defined]

from qconvert import limits
from qconvert.dtypes import Bytes
from qconvert.errors import Refusal, refusal
from qconvert.formats.json_file import open_input
from qconvert.formats.stored import InputFile
from qconvert.publish import require_space

# The error of whichever HTTP client this version of huggingface_hub is built on; not all of them are OSErrors.
_FAILURES = (OSError, errors.HTTPError, errors.HFValidationError)  # type: ignore[attr-defined]
_CONFIGS = ("adapter_config.json", "config.json")
_SIDE_FILE = re.compile(
    r"(?!trainer_state|.*_results\.json)[^/]+\.(json|jinja|txt|model|tiktoken|spm|codes)"
    r"|additional_chat_templates/[^/]+\.jinja|tokenizer\.model\.v[0-9]\w*|(LICEN[SC]E|NOTICE|USE_POLICY)(\.md)?"
    r"|[0-9]_\w+/(config\.json|model\.safetensors)"  # sentence-transformers' small modules
)
_FIRST_RANGE = 1 << 17  # holds the header of most shards


class Repo:
    """One commit of a repository, or a folder in it. Opening it downloads its small files to `folder`."""

    def __init__(self, repo_id: str, revision: str | None, subfolder: str = "") -> None:
        self.id, self.revision = repo_id, revision
        self._prefix = subfolder + "/" if subfolder else ""
        self._pending: list[HubFile] = []
        self.notes: list[str] = []
        self.names: set[str] = set()  # the files in `folder` on the hub; empty if only the cache can be used
        with self.explained():
            try:
                info = hub.HfApi().model_info(repo_id, revision=revision, timeout=hub.constants.HF_HUB_ETAG_TIMEOUT)
            except _FAILURES as error:
                self.folder = self._cached_folder(error)
                return
        self.commit = info.sha
        paths = (file.rfilename for file in info.siblings or ())
        self.names = {path.removeprefix(self._prefix) for path in paths if path.startswith(self._prefix)}
        config = next((name for name in _CONFIGS if name in self.names), None)
        if config is None:
            raise self._no_model()
        with self.explained():  # asking by the branch's name records its commit, for use offline
            hub.hf_hub_download(repo_id, self._prefix + config, revision=revision)
        self.folder = self.download(config).parent
        sides = [self.download(name) for name in sorted(filter(_SIDE_FILE.fullmatch, self.names))]
        # A custom architecture's code is copied to a merged folder. It is never run.
        if any(b'"auto_map"' in path.read_bytes() for path in sides if path.name.endswith("config.json")):
            for name in sorted(filter(re.compile(r"\w+\.py").fullmatch, self.names)):
                self.download(name)

    def download(self, name: str) -> Path:
        with self.explained():
            return Path(hub.hf_hub_download(self.id, self._prefix + name, revision=self.commit))

    def open(self, name: str) -> InputFile:
        """One of `names`. A safetensors file is not downloaded until more than its header is read."""
        if not (self.folder / name).exists() and name.endswith(".safetensors"):
            self._pending.append(file := HubFile(self, name))
            return file
        return open_input(self.fetch(name))

    def fetch(self, name: str) -> Path:
        """Download a weight file, if the cache has room for it and for the others that are open."""
        if (self.folder / name).exists():
            return self.folder / name
        sizes = {file.name: file.size for file in self._pending if not file.path.exists()}
        needed = sum(sizes.values()) + (0 if name in sizes else self.size(name))
        require_space(self.folder, needed, f"the download of `{self.id}`")
        return self.download(name)

    def size(self, name: str) -> int:
        with self.explained():
            return hub.get_hf_file_metadata(self._url(name)).size or 0

    def first_bytes(self, name: str, count: int) -> bytes:
        """Streamed, since a mirror that ignores `Range` sends the whole file."""
        data, timeout = bytearray(), hub.constants.HF_HUB_DOWNLOAD_TIMEOUT
        with self.explained():
            session: Any = get_session()
            is_httpx = callable(session.stream)  # huggingface_hub 0.x is built on requests
            get = partial(session.stream, "GET") if is_httpx else partial(session.get, stream=True)
            headers = {**build_hf_headers(), "Range": f"bytes=0-{count - 1}", "Accept-Encoding": "identity"}
            with get(self._url(name), headers=headers, timeout=timeout) as response:
                hf_raise_for_status(response)
                for chunk in (response.iter_bytes if is_httpx else response.iter_content)(_FIRST_RANGE):
                    data += chunk
                    if len(data) >= count:
                        break
        return bytes(data[:count])

    @contextmanager
    def explained(self) -> Iterator[None]:
        """Turn the hub's failures into refusals. Their texts are left out: they may quote a signed address."""
        login = "log in with `hf auth login`, or set `HF_TOKEN`"
        try:
            yield
        except errors.GatedRepoError as error:
            hint = f"accept its terms at {hub.constants.ENDPOINT}/{self.id}, then {login}"
            raise refusal("hub-gated", f"`{self.id}` is a gated repository", hint) from error
        except (errors.RepositoryNotFoundError, errors.HFValidationError) as error:
            message = f"`{self.id}` is neither a folder here nor a repository that the hub shows you"
            raise refusal("not-found", message, f"check the name; if the repository is private, {login}") from error
        except errors.RevisionNotFoundError as error:
            message = f"`{self.id}` has no revision `{self.revision}`"
            raise refusal("hub-revision", message, "give a branch, a tag or a commit after the `@`") from error
        except errors.OfflineModeIsEnabled as error:
            message = f"`{self.id}` is neither a folder here nor in the hub's cache, and offline mode is on"
            raise refusal("not-found", message, "check the name, or unset `HF_HUB_OFFLINE`") from error
        except _FAILURES as error:
            status = getattr(getattr(error, "response", None), "status_code", None)
            reason = f"HTTP {status}" if status else getattr(error, "strerror", None) or type(error).__name__
            message = f"`{self.id}` is not a folder here, and fetching it from the hub failed: {reason}"
            hint = f"check the name and {login}" if status in (401, 403) else "check the name, the network and the disk"
            raise refusal("hub-failed", message, hint) from error

    def _url(self, name: str) -> str:
        return hub.hf_hub_url(self.id, self._prefix + name, revision=self.commit)

    def _cached_folder(self, failure: Exception) -> Path:
        for name in _CONFIGS:
            if isinstance(
                path := hub.try_to_load_from_cache(self.id, self._prefix + name, revision=self.revision), str
            ):
                self.notes.append(f"the hub was not asked or did not answer, so `{self.id}` is the copy in its cache")
                return Path(path).parent
        raise failure

    def _no_model(self) -> Refusal:
        inner = sorted({str(path.parent) for path in map(PurePosixPath, self.names) if path.name in _CONFIGS})
        where = self.id + "/" + self._prefix
        hint = f"name a folder in it, such as `{where}{inner[-1]}`" if inner else "give a transformers or PEFT model"
        return refusal("config-missing", f"`{where[:-1]}` has no `config.json` or `adapter_config.json`", hint)


class HubFile(InputFile):
    """A safetensors file of which only the header is here. Reading anything else downloads it."""

    def __init__(self, repo: Repo, name: str) -> None:
        self.name, self.path, self.size = name, repo.folder / name, repo.size(name)
        self.modified = time.time_ns()
        self._repo, self._local, self._lock = repo, False, threading.Lock()
        self._start = repo.first_bytes(name, _FIRST_RANGE)
        if _FIRST_RANGE < (end := 8 + int.from_bytes(self._start[:8], "little")) <= 8 + limits.HEADER_BYTES:
            self._start = repo.first_bytes(name, end)

    def bytes_to_fetch(self, beside: Path) -> int:
        nearest = next(path for path in beside.absolute().parents if path.exists())
        return self.size if not self._local and nearest.stat().st_dev == self._repo.folder.stat().st_dev else 0

    def fetch(self) -> None:
        with self._lock:
            if self._local:
                return
            whole = InputFile(self._repo.fetch(self.name))
            if whole.size != self.size or whole.read(0, len(self._start)) != self._start:
                message = f"`{self.name}` of `{self._repo.id}` arrived different from what the hub announced"
                raise refusal("input-changed", message, f"delete `{self.path.resolve()}`, then run again")
            self._whole, self._local = whole, True

    def read_into(self, offset: int, out: Bytes) -> None:
        if offset + out.size <= len(self._start):
            out[:] = np.frombuffer(self._start, np.uint8, out.size, offset)
        else:
            self.fetch()
            self._whole.read_into(offset, out)

    def check_unchanged(self) -> None:
        if self._local:
            self._whole.check_unchanged()
