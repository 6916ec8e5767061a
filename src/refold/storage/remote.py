"""Files behind a URL: a bucket, or whatever else fsspec reaches."""

from __future__ import annotations

import errno
import io
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass, replace
from datetime import datetime
from typing import Any, BinaryIO, ClassVar, NamedTuple, TypeVar, cast

from refold.errors import UsageError
from refold.storage.clients import Client
from refold.storage.fetching import REQUESTS_AT_ONCE, Fetcher, Stream
from refold.storage.lease import Lease
from refold.storage.location import FileInfo, Location, Lock, Ranges, require_posix
from refold.utils.prefetch import prefetch_map

T = TypeVar("T")
R = TypeVar("R")

_CACHE_SECONDS = 60
_TIME_KEYS = ("LastModified", "mtime", "last_modified", "created")
# Consoles and Hadoop store such empty objects to stand for folders.
_PLACEHOLDERS = ("/", "_$folder$")


class _Entry(NamedTuple):
    info: FileInfo
    is_folder: bool = False


class _Cache:
    """What is known about one source's files. It expires, so that a file which changes is noticed."""

    def __init__(self) -> None:
        self.reads: dict[tuple[str, int], int] = {}
        self._entries: dict[Any, Any] = {}
        self._since = time.monotonic()

    def __reduce__(self) -> tuple[Any, ...]:
        return _Cache, ()

    @property
    def entries(self) -> dict[Any, Any]:
        if time.monotonic() - self._since > _CACHE_SECONDS:
            self._entries, self._since = {}, time.monotonic()
        return self._entries


@dataclass(frozen=True, eq=False, repr=False)
class Remote(Location):
    is_remote: ClassVar[bool] = True

    _client: Client
    _path: str
    _cache: _Cache | None = None
    _check: Callable[[], None] | None = None

    @classmethod
    def at(cls, url: str, anonymous: bool) -> Remote:
        client = Client(url, anonymous)
        client.check_access()
        return cls(client, client.path)

    def __str__(self) -> str:
        return self._client.url_of(self._path)

    __repr__ = __str__

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Remote) and str(self) == str(other)

    def __hash__(self) -> int:
        return hash(str(self))

    def _at(self, path: str) -> Remote:
        return Remote(self._client, path, self._cache, self._check)

    def _child(self, name: str) -> Remote:
        parts = [part for part in name.split("/") if part not in ("", ".")]
        return self._at("/".join([self._path, *parts] if self._path else parts))

    @property
    def name(self) -> str:
        return self._path.rpartition("/")[2]

    @property
    def parent(self) -> Location:
        # Above a bucket are only other buckets.
        return self._at(self._path.rpartition("/")[0] or ("" if self._client.has_folders else self._path))

    def as_source(self) -> Remote:
        return replace(self, _cache=self._cache or _Cache())

    def guarded(self, check: Callable[[], None]) -> Remote:
        return replace(self, _check=check)

    def below(self, folder: Location) -> str | None:
        if not isinstance(folder, Remote) or self._at(folder._path) != folder:
            return None
        inside = f"{self._path}/".startswith(f"{folder._path}/") or not folder._path
        return self._path[len(folder._path) :].lstrip("/") or "." if inside else None

    def _call(self, method: str, **options: Any) -> Any:
        return self._client.call(method, self._path, self._path, **options)

    @property
    def _entries(self) -> dict[Any, Any]:
        return self._cache.entries if self._cache else {}

    def _cached(self, key: Any, ask: Callable[[], T]) -> T:
        entries = self._entries
        if key not in entries:
            entries[key] = ask()
        return cast(T, entries[key])

    def _entry(self) -> _Entry | None:
        def ask() -> _Entry | None:
            try:
                return _parse(self._call("info"))
            except FileNotFoundError:
                return None

        return self._cached(self._path, ask)

    def exists(self) -> bool:
        return self._entry() is not None

    def is_folder(self) -> bool:
        entry = self._entry()
        return entry is not None and entry.is_folder

    def info(self) -> FileInfo | None:
        entry = self._entry()
        return entry and entry.info

    def _listing(self, deep: bool) -> dict[str, _Entry]:
        def ask() -> dict[str, _Entry]:
            if deep and not self._client.lists_deep:
                return dict(sorted(self._walk()))
            listed = self._call("find", detail=True).values() if deep else self._call("ls", detail=True)
            found, known = {}, self._entries
            for details in listed:
                path = details["name"].rstrip("/") if details["type"] == "directory" else details["name"]
                name = self._at(path).below(self) if not path.endswith(_PLACEHOLDERS) else None
                # A web server's index gives no sizes.
                if name not in (None, ".") and (entry := _parse(details) or self._at(path)._entry()):
                    found[str(name)] = known[path] = entry
            return dict(sorted(found.items()))

        with suppress(FileNotFoundError):
            if self.is_folder():
                return self._cached((self._path, deep), ask)
        return {}

    def _walk(self) -> Iterator[tuple[str, _Entry]]:
        for name, entry in self._listing(False).items():
            yield name, entry
            if entry.is_folder:
                yield from ((f"{name}/{inner}", found) for inner, found in self._child(name)._walk())

    def folders(self) -> list[str]:
        return [name for name, entry in self._listing(False).items() if entry.is_folder]

    def files(self, *, deep: bool = False, hidden: bool = True, links: bool = False) -> dict[str, FileInfo]:
        files = ((name, entry.info) for name, entry in self._listing(deep).items() if not entry.is_folder)
        return {name: info for name, info in files if hidden or "/." not in f"/{name}"}

    def each(self, request: Callable[[T], R], items: Iterable[T]) -> Iterator[R]:
        return prefetch_map(request, items, REQUESTS_AT_ONCE)

    def _fetcher(self) -> Fetcher:
        cache = self._cache or _Cache()
        info = self.info()
        if info is None:
            raise FileNotFoundError(errno.ENOENT, "there is no such file", str(self))
        return Fetcher(self._client, self._path, info, cache, cache.reads)

    def open(self) -> BinaryIO:
        return io.BufferedReader(Stream(self._fetcher()))

    def read(self, start: int = 0, length: int = -1) -> bytes:
        if not self._cache and (start, length) == (0, -1):
            return bytes(self._call("cat_file"))
        fetcher = self._fetcher()
        return fetcher.read(start, fetcher.info.size if length < 0 else length)

    def ranges(self) -> Ranges:
        return self._fetcher()

    @contextmanager
    def create(self) -> Iterator[BinaryIO]:
        # fsspec's own files would publish the part that was written when an error closes them.
        with tempfile.TemporaryFile(prefix="refold-") as scratch:  # Nameless, so that a killed process leaves none.
            with open(scratch.fileno(), "wb", closefd=False) as file:
                yield file
            scratch.seek(0)
            self._prepare_upload()
            local = f"/dev/fd/{scratch.fileno()}"
            self._client.call("put_file", self._path, local, self._path, **self._client.upload_options)

    def write(self, data: bytes) -> None:
        self._prepare_upload()
        self._client.call("pipe_file", self._path, self._path, data)

    def require_writable(self) -> None:
        if self._client.is_read_only:
            raise UsageError("web servers and archives are only read. Write to a folder or a bucket.", file=self)

    def _prepare_upload(self) -> None:
        self.require_writable()
        if self._check:
            self._check()
        if self._client.has_folders:
            cast(Remote, self.parent)._call("makedirs", exist_ok=True)

    def remove(self) -> None:
        with suppress(FileNotFoundError):
            self._call("rm_file")

    def prune(self) -> None:
        if self._client.has_folders:
            for name in self.folders():
                (self / name).prune()
            with suppress(OSError):
                self._call("rmdir")

    def lock(self) -> AbstractContextManager[Lock]:
        require_posix("writing a dataset")  # Its files are uploaded from /dev/fd.
        return Lease(self)


def _parse(details: Mapping[str, Any]) -> _Entry | None:
    if details["type"] == "directory":
        return _Entry(FileInfo(0, 0), is_folder=True)
    if details.get("size") is None:
        return None
    moment = next(filter(None, map(details.get, _TIME_KEYS)), 0)
    # In whole seconds, since S3 is no more precise when it is asked about one file.
    return _Entry(FileInfo(details["size"], int(moment.timestamp() if isinstance(moment, datetime) else moment)))
