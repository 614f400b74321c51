"""Asking the hub: which failures pass and are tried again, and the refusal for those that stay."""

import logging
import re
import time
import traceback
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from email.utils import parsedate_to_datetime
from typing import Any, TypeVar

from huggingface_hub import constants, errors

from qconvert.base.errors import Refusal, refusal

Answer = TypeVar("Answer")

_BACK_OFF = (1, 2, 4, 8)  # seconds before each further try
_RETRY_SECONDS = 20  # no try starts later than this after the first, the waits that the hub asks for aside
_ASKED_SECONDS = 330  # of such waits, in all: the hub counts requests in windows of five minutes
_BRIEF_SECONDS = 4  # for everything, when the cache can stand in

# By name, since huggingface_hub is built on requests (0.x), httpx (1.x) or httpx2 (2.x).
_DROPPED = {
    "TimeoutException", "ReadError", "WriteError", "RemoteProtocolError",
    "Timeout", "ChunkedEncodingError", "ProtocolError", "ConnectionResetError",
}  # fmt: skip
_UNREACHABLE = {"ConnectError", "NewConnectionError"}
_RATE_LIMIT = re.compile(r"\br\s*=\s*0\s*;\s*t\s*=\s*([0-9]{1,9})")  # `"api";r=0;t=55`: none left, for 55 seconds
_LOGIN = "log in with `hf auth login`, or set `HF_TOKEN`"


class NotTheHub(Exception):
    """Something else answered, such as a proxy with its own page."""


def ask(request: Callable[[], Answer], repo_id: str, revision: str | None, *, briefly: bool = False) -> Answer:
    """The result of a call to huggingface_hub, which itself retries only some requests, and more in later versions.

    Every exception counts as the hub's failure: hf_xet raises RuntimeError, and a foreign answer whatever parsing it
    runs into.
    """
    deadline = time.monotonic() + (_BRIEF_SECONDS if briefly else _RETRY_SECONDS)
    allowance = 0.0 if briefly else _ASKED_SECONDS
    retries = 0
    while True:
        try:
            return request()
        except Exception as error:
            if retries >= _retries_for(error):
                raise _explain(error, repo_id, revision) from error
            asked = _asked_wait(error)
            if asked <= allowance:
                allowance -= asked
                deadline += asked
            wait = max(asked, _BACK_OFF[retries])
            # A long download may fail past the deadline, and still gets a second try.
            is_second_try = not (retries or briefly) and wait <= _ASKED_SECONDS
            if time.monotonic() + wait > deadline and not is_second_try:
                raise _explain(error, repo_id, revision) from error
            logging.getLogger("qconvert").info(f"the hub failed ({_reason(error)}); trying again in {wait:.0f} s")
        time.sleep(wait)
        retries += 1


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    """The error and those behind it: a failed download is often reported as a file that the cache lacks."""
    while error is not None:
        yield error
        error = error.__cause__ or (None if error.__suppress_context__ else error.__context__)


def _response(error: Exception) -> Any:
    responses = (getattr(cause, "response", None) for cause in _causes(error))
    return next((response for response in responses if response is not None), None)


def _status(error: Exception) -> int:
    return getattr(_response(error), "status_code", None) or 0


def _retries_for(error: Exception) -> int:
    kinds = {kind.__name__ for cause in _causes(error) for kind in type(cause).__mro__}
    if _status(error) in (408, 429) or _status(error) >= 500 or kinds & _DROPPED:
        return len(_BACK_OFF)
    # With no network, a mistyped folder should not take long to report.
    return 1 if kinds & _UNREACHABLE else 0


def _asked_wait(error: Exception) -> float:
    """In seconds, from `Retry-After` (RFC 9110: a number or a date) or the hub's own `RateLimit`. Zero for neither."""
    headers: Mapping[str, str] = getattr(_response(error), "headers", {})
    after = headers.get("Retry-After", "").strip()
    if re.fullmatch(r"[0-9]{1,9}", after):
        return int(after)
    with suppress(ValueError, OverflowError):
        return max(0, parsedate_to_datetime(after).timestamp() - time.time())
    limit = _RATE_LIMIT.search(headers.get("RateLimit", ""))
    return int(limit[1]) if limit else 0


def _is_from_xet(error: Exception) -> bool:
    return any(frame.f_code.co_name == "xet_get" for frame, _ in traceback.walk_tb(error.__traceback__))


def _is_foreign(error: Exception) -> bool:
    return any(isinstance(cause, NotTheHub | errors.FileMetadataError) for cause in _causes(error))


def _reason(error: Exception) -> str:
    """The error's own text is left out: it may quote a signed address."""
    if status := _status(error):
        return f"HTTP {status}"
    texts = (getattr(cause, "strerror", None) for cause in _causes(error))
    return next((text for text in texts if isinstance(text, str)), type(error).__name__)


def _explain(error: Exception, repo_id: str, revision: str | None) -> Refusal:
    if isinstance(error, errors.GatedRepoError):
        hint = f"accept its terms at {constants.ENDPOINT}/{repo_id}, then {_LOGIN}"
        return refusal("hub-gated", f"`{repo_id}` is a gated repository", hint)
    if isinstance(error, errors.RepositoryNotFoundError | errors.HFValidationError):
        message = f"`{repo_id}` is neither a folder here nor a repository that the hub shows you"
        return refusal("not-found", message, f"check the name; if the repository is private, {_LOGIN}")
    if isinstance(error, errors.RevisionNotFoundError):
        message = f"`{repo_id}` has no revision `{revision}`"
        return refusal("hub-revision", message, "give a branch, a tag or a commit after the `@`")
    if constants.HF_HUB_OFFLINE:
        message = f"`{repo_id}` is neither a folder here nor whole in the hub's cache, and offline mode is on"
        return refusal("not-found", message, "check the name, or unset `HF_HUB_OFFLINE`")
    if _is_from_xet(error):
        message = f"downloading `{repo_id}` from the hub's Xet storage failed: {_reason(error)}"
        hint = "check the network and the disk and run again, or set `HF_HUB_DISABLE_XET=1` to download over plain HTTP"
        return refusal("hub-xet", message, hint)
    failed = f"`{repo_id}` is not a folder here, and fetching it from the hub failed"
    if _is_foreign(error):
        hint = "sign in to the network if it has a login page, and check `HTTPS_PROXY` and `HF_ENDPOINT`"
        return refusal("hub-failed", f"{failed}: the answer is not the hub's, and may be a proxy's page", hint)
    return refusal("hub-failed", f"{failed}: {_reason(error)}", _next_step(error))


def _next_step(error: Exception) -> str:
    status = _status(error)
    if status in (401, 403):
        return f"check the name and {_LOGIN}"
    asked = _asked_wait(error)
    when = f"in {asked:.0f} s" if asked else "later"
    if status == 429:
        return f"run again {when}; for a higher rate limit, {_LOGIN}"
    return f"run again {when}" if status >= 500 else "check the name, the network and the disk"
