"""Calls of the Hub's client: how long they wait when the Hub limits requests, and how their failures are told."""

from __future__ import annotations

import errno
import functools
import re
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from contextvars import ContextVar
from email.utils import parsedate_to_datetime
from typing import Any, TypeVar

from refold.errors import require, warn
from refold.storage.access import plain_url

T = TypeVar("T")

TIMEOUT_SECONDS = 30
_TOO_MANY_REQUESTS = 429
_LONGEST_WAIT_SECONDS = 330  # The Hub counts requests in windows of five minutes.
_ATTEMPTS = 5
_QUIET_WAIT_SECONDS = 5
_is_our_call = ContextVar("is_our_call", default=False)


class HubError(OSError):
    """Never a DataError, so that a failed request is not taken for bad data."""

    status: int | None = None
    code: str | None = None
    """The Hub's own name for what went wrong, such as RevisionNotFound."""


class _RateLimited(Exception):
    def __init__(self, response: Any) -> None:
        self.response = response


@functools.cache
def library() -> Any:
    require("huggingface_hub.file_download", "lerobot")  # This also loads the modules `constants` and `utils`.
    return require("huggingface_hub", "lerobot")


def call(request: Callable[[], T], place: object) -> T:
    attempt, waited = 0, 0.0
    while True:
        attempt += 1
        try:
            return _without_the_clients_waiting(request)
        except Exception as error:  # Its errors depend on which HTTP library its release uses.
            if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EACCES, errno.EROFS):
                raise
            responses = (getattr(cause, "response", None) for cause in _causes(error))
            response = next((response for response in responses if response is not None), None)
            if response is None or response.status_code != _TOO_MANY_REQUESTS:
                raise _failure(_explain(error, response), response, place) from None
        seconds = _seconds_asked(response.headers, otherwise=2**attempt)
        waited += seconds
        if attempt == _ATTEMPTS or waited > _LONGEST_WAIT_SECONDS:
            message = (
                f"the Hub limits how many requests you may make (429), and asks for a wait of {seconds:.0f} s. "
                "Run it again later, since what was fetched is kept. With HF_TOKEN set, the limit is higher"
            )
            raise _failure(message, response, place)
        if seconds > _QUIET_WAIT_SECONDS:
            warn("the Hub limits how many requests you may make, so refold waits for it, for up to five minutes.")
        time.sleep(seconds)


def _without_the_clients_waiting(request: Callable[[], T]) -> T:
    """Newer releases sleep for as long as the Hub asks, even for hours, and have no option against it."""
    hooks = getattr(library().get_session(), "event_hooks", None)
    if hooks is not None and _raise_if_limited not in hooks["response"]:
        hooks["response"].append(_raise_if_limited)
    token = _is_our_call.set(True)
    try:
        return request()
    finally:
        _is_our_call.reset(token)


def _raise_if_limited(response: Any) -> None:
    if response.status_code == _TOO_MANY_REQUESTS and _is_our_call.get():
        raise _RateLimited(response)


def _seconds_asked(headers: Mapping[str, str], otherwise: float) -> float:
    after = headers.get("Retry-After", "").strip()
    if after.isdecimal():
        return float(after)
    with suppress(ValueError):
        return max(1, parsedate_to_datetime(after).timestamp() - time.time())
    # Such as `"api";r=0;t=55`: no requests remain, and the window ends in a little over 55 s.
    window = re.search(r"\br=0\s*;\s*t=(\d+)", headers.get("RateLimit", ""))
    return float(window[1]) + 1 if window else otherwise


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = error.__cause__


def _explain(error: Exception, response: Any) -> str:
    if library().constants.HF_HUB_OFFLINE:
        return "it is not in the Hub's cache, and HF_HUB_OFFLINE is set. Unset that, and run it again"
    if response is not None and response.status_code in (401, 403):
        return "the Hub does not let you read it. Set HF_TOKEN, and if it is gated, accept its terms on its page"
    cause = plain_url(str([*_causes(error)][-1])).strip().partition("\n")[0].rstrip(".")
    return f"it cannot be fetched ({cause}). Check the connection and run it again"


def _failure(message: str, response: Any, place: object) -> HubError:
    error = HubError(errno.EIO, message, str(place))
    if response is not None:
        error.status, error.code = response.status_code, response.headers.get("X-Error-Code")
    return error
