"""fsspec's clients: how each is set up, and how its failures are told."""

from __future__ import annotations

import errno
import functools
import logging
import os
import posixpath
import re
import threading
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from typing import Any, NamedTuple

import fsspec
from fsspec.archive import AbstractArchiveFileSystem

from refold.errors import UsageError, require
from refold.storage.access import access_environment, plain_url, without_secrets
from refold.storage.web import WebServer

_FIRST_ANSWER_SECONDS = 8
_LAST_ANSWER_SECONDS = 600
_SHORT_REQUESTS = ("info", "cat_file", "rm_file")
_CHANGES = {"put_file": "writing", "pipe_file": "writing", "makedirs": "writing", "rm_file": "deleting"}
_REQUESTER_PAYS = "requester pays"  # As Google and gcsfs word it.
_CONNECTIONS = 128
_UPLOAD_PART_BYTES = 16 << 20


def _s3_options(anonymous: bool) -> dict[str, Any]:
    # botocore doubles its random wait each time, so 9 attempts bridge about two minutes, where its default bridges 8 s.
    # Its newer modes ration retries among all threads, and so give up at once on a large machine.
    retries = {"mode": "legacy", "total_max_attempts": 9}
    config: dict[str, Any] = {"max_pool_connections": _CONNECTIONS, "read_timeout": 60}
    config |= {} if {"AWS_MAX_ATTEMPTS", "AWS_RETRY_MODE"} & os.environ.keys() else {"retries": retries}
    config |= fsspec.config.conf.get("s3", {}).get("config_kwargs", {})
    return {"config_kwargs": config, **({"anon": True} if anonymous else {})}


class _Service(NamedTuple):
    module: str
    extra: str
    options: Callable[[bool], dict[str, Any]]
    credentials: str
    requester_pays: tuple[str, str]
    """fsspec's variable for a bucket whose reader is billed, and what to set it to."""
    upload: Mapping[str, Any] = {}


_SERVICES = {
    "s3": _Service(
        "s3fs",
        "s3",
        _s3_options,
        "AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or AWS_PROFILE",
        ("FSSPEC_S3_REQUESTER_PAYS", "true"),
        {"chunksize": _UPLOAD_PART_BYTES, "max_concurrency": 4},
    ),
    "gs": _Service(
        "gcsfs",
        "gcs",
        lambda anonymous: {"token": "anon"} if anonymous else {},
        "GOOGLE_APPLICATION_CREDENTIALS, or `gcloud auth application-default login`",
        ("FSSPEC_GS_REQUESTER_PAYS", "YOUR-PROJECT-ID"),
    ),
}
_PROFILE_VARIABLES = ("AWS_PROFILE", "GOOGLE_APPLICATION_CREDENTIALS")
_ALIASES = {"s3a": "s3", "gcs": "gs"}


@functools.lru_cache(16)
def _bucket_client(scheme: str, anonymous: bool, process: int, environment: tuple[Any, ...]) -> Any:
    """Not from fsspec's own cache, which would go on with a key that the user has since corrected."""
    service = _SERVICES[scheme]
    require(service.module, service.extra)
    options = service.options(anonymous)
    # fsspec reads its variables as it is imported, which is too early for a notebook or a Ray worker.
    if payer := os.environ.get(service.requester_pays[0]):
        options["requester_pays"] = {"true": True, "1": True, "false": False, "0": False}.get(payer.lower(), payer)
    client = fsspec.filesystem(scheme, skip_instance_cache=True, use_listings_cache=False, **options)
    if scheme == "s3":
        client.retries = 3  # So many times it repeats all of botocore's attempts, if a reply breaks off.
    # gcsfs would print a traceback beside our message.
    logging.getLogger(service.module).addHandler(logging.NullHandler())
    return client


class Client:
    """The way to one URL's storage. A failure is always an OSError, so that it is never taken for bad data."""

    def __init__(self, url: str, anonymous: bool) -> None:
        scheme, _, rest = url.partition("://")
        self._scheme = scheme = _ALIASES.get(scheme.lower(), scheme.lower())
        self._url, self._anonymous = f"{scheme}://{rest}", anonymous
        self._service = _SERVICES.get(scheme)
        if self._service and (not rest.strip("/") or ("@" in rest and ":" in rest.partition("/")[0])):
            raise UsageError(
                f"write the address as {scheme}://BUCKET/FOLDER. Credentials go in {self._service.credentials}."
            )
        self._connect()

    def _connect(self) -> None:
        self._process = os.getpid()
        self._before, self._after = f"{self._scheme}://", ""
        if self._service:
            environment = (*access_environment().items(), *map(os.environ.get, _PROFILE_VARIABLES))
            self._fs = _bucket_client(self._scheme, self._anonymous, self._process, environment)
            self.path = _tidy(self._url.partition("://")[2])
        else:
            try:
                self._connect_to_other()
            except Exception as error:  # An unknown protocol, a missing package, or a client that connects at once.
                raise UsageError(f"{plain_url(self._url)} cannot be opened: {_cause(error)}.") from None
        self.has_folders = not self._fs.async_impl
        """The asynchronous clients are those of object stores. The others may not be safe for threads, either."""
        self._lock = threading.Lock() if self.has_folders else nullcontext()

    def _connect_to_other(self) -> None:
        if self._scheme in ("http", "https"):
            self._fs = WebServer(self._url)
            self.path = _tidy(self._fs.path)
            return
        self._fs, path = fsspec.core.url_to_fs(self._url, use_listings_cache=False)
        if around := re.fullmatch(rf"(.*?){re.escape(path.rstrip('/'))}/*(::.*|)", self._url):
            self._before, self._after = around.groups()
        self.path = (posixpath.normpath(path) if {".", ".."} & set(path.split("/")) else path).rstrip("/")

    @property
    def is_read_only(self) -> bool:
        return isinstance(self._fs, WebServer | AbstractArchiveFileSystem)

    @property
    def lists_deep(self) -> bool:
        """Whether it has a listing of all levels of its own. fsspec's leaves out the folders that it fails to list."""
        finder = next((kind for kind in type(self._fs).__mro__ if {"find", "_find"} & vars(kind).keys()), None)
        return finder is not None and finder.__module__ not in ("fsspec.spec", "fsspec.asyn")

    def __reduce__(self) -> tuple[Any, ...]:
        return Client, (self._url, self._anonymous)

    @property
    def upload_options(self) -> Mapping[str, Any]:
        return self._service.upload if self._service else {}

    def url_of(self, path: str) -> str:
        return plain_url(f"{self._before}{path}{self._after}")

    def call(self, method: str, path: str, *arguments: Any, **options: Any) -> Any:
        """A method of the file system. `path` is for the message if it fails."""
        try:
            return self._call(method, *arguments, **options)
        except (FileNotFoundError, NotADirectoryError):
            raise FileNotFoundError(errno.ENOENT, "there is no such file", self.url_of(path)) from None
        except Exception as error:  # The clients' errors share no base.
            if _is_about_credentials(error):
                message = self._refusal(error) if self._anonymous else _denial(method, error)
                raise PermissionError(errno.EACCES, message, self.url_of(path)) from None
            message = f"the storage fails ({_cause(error)}). Run the same command again once it works"
            raise OSError(errno.EIO, message, self.url_of(path)) from None

    def _call(self, method: str, *arguments: Any, **options: Any) -> Any:
        if self._process != os.getpid():  # A forked child has none of the client's threads.
            self._connect()
        if method in _SHORT_REQUESTS and not self.has_folders:  # Retries within retries could otherwise take hours.
            options.setdefault("timeout", _LAST_ANSWER_SECONDS)
        with self._lock:
            return getattr(self._fs, method)(*arguments, **options)

    def _refusal(self, error: Exception) -> str:
        if not self._service:
            return f"access is refused ({_cause(error)}). Check the credentials"
        pay = "set {}={}, and you are billed for the requests".format(*self._service.requester_pays)
        if _REQUESTER_PAYS in str(error):
            return f"this is a requester-pays bucket. Give credentials, {pay}"
        # S3 refuses an unpaid request just as it does a wrong key.
        hint = f". For a requester-pays bucket, {pay}" if self._scheme == "s3" and not self._fs.requester_pays else ""
        if self._anonymous:
            return f"anonymous access is refused ({_cause(error)}). Leave out --anonymous, and give credentials{hint}"
        return (
            f"access is refused ({_cause(error)}). Check {self._service.credentials}. "
            f"If this is a public source, pass --anonymous{hint}"
        )

    def check_access(self) -> None:
        """The first request, which is not waited for as later ones are: a failure now is likely the user's typing."""
        try:
            if not self._finds(self.path) and self._service and self._lacks_bucket():
                raise UsageError("there is no such bucket. Check its name, or create it.", file=self.url_of(self.path))
        except UsageError:
            raise
        except Exception as error:
            endpoint = os.environ.get("AWS_ENDPOINT_URL_S3") or os.environ.get("AWS_ENDPOINT_URL")
            where = f" at {plain_url(endpoint)}" if endpoint and self._scheme == "s3" else ""
            lacks_scheme = where and "://" not in where
            remedy = (
                "Start the endpoint with https:// or http://" if lacks_scheme else "Check the address and the network"
            )
            unreachable = f"the storage{where} cannot be used ({_cause(error)}). {remedy}"
            message = self._refusal(error) if _is_about_credentials(error) else unreachable
            raise UsageError(f"{message}.", file=self.url_of(self.path)) from None

    def _finds(self, path: str) -> bool:
        try:
            self._call("info", path, **({} if self.has_folders else {"timeout": _FIRST_ANSWER_SECONDS}))
        except (FileNotFoundError, NotADirectoryError):
            return False
        return True

    def _lacks_bucket(self) -> bool:
        try:
            return not self._finds(self.path.partition("/")[0])
        except OSError:  # A key may be good for some of a bucket only.
            return False


def _tidy(path: str) -> str:
    """The one spelling of a path below a bucket or a host. Some servers resolve its dots, and others store them."""
    top, _, rest = path.lstrip("/").partition("/")
    return top + posixpath.normpath(f"/{rest.lstrip('/')}").rstrip("/")


def _denial(method: str, error: Exception) -> str:
    """After the first request has passed, so the credentials are known to the server."""
    if change := _CHANGES.get(method):
        return f"{change} is refused ({_cause(error)}). Use credentials that may write and delete here"
    return f"reading is refused ({_cause(error)}). Check that the credentials still hold, and that it is not archived"


def _is_about_credentials(error: Exception) -> bool:
    status = getattr(error, "code", None) or getattr(error, "status", None)
    named = re.search("Credential|Profile|Token|SSO|Refresh|Authentication", type(error).__name__)
    said = "Forbidden" in str(error) or _REQUESTER_PAYS in str(error)
    return isinstance(error, PermissionError) or status in (401, 403) or bool(named) or said


def _cause(error: Exception) -> str:
    if isinstance(error, fsspec.FSTimeoutError):
        return "no answer in time"
    text = without_secrets(str(getattr(error, "strerror", None) or error).strip().partition("\n")[0])
    return text.rstrip(".")[:300] or type(error).__name__
