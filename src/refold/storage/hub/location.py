"""A file or a folder of one commit on the Hub."""

from __future__ import annotations

import io
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, BinaryIO, ClassVar, NoReturn, TypeVar

from refold.errors import UsageError
from refold.storage.hub.snapshot import Snapshot
from refold.storage.location import FileInfo, Location, Lock, Ranges
from refold.utils.prefetch import prefetch_map

T = TypeVar("T")
R = TypeVar("R")

_DOWNLOADS_AT_ONCE = 8  # As in the client's own download of a repository.


@dataclass(frozen=True, eq=False, repr=False)
class OnHub(Location):
    is_pinned: ClassVar[bool] = True

    _snapshot: Snapshot
    _path: str

    def __str__(self) -> str:
        return self._snapshot.address(self._path)

    __repr__ = __str__

    def __eq__(self, other: object) -> bool:
        return isinstance(other, OnHub) and self._identity == other._identity

    def __hash__(self) -> int:
        return hash(self._identity)

    @property
    def _identity(self) -> tuple[object, ...]:
        return self._snapshot.repository, self._snapshot.commit, self._path

    @property
    def is_remote(self) -> bool:  # type: ignore[override]
        return not self._snapshot.is_in_cache

    def _child(self, name: str) -> OnHub:
        parts = [part for part in f"{self._path}/{name}".split("/") if part not in ("", ".")]
        return OnHub(self._snapshot, "/".join(parts))

    @property
    def name(self) -> str:
        return (self._path or self._snapshot.repository.name).rpartition("/")[2]

    @property
    def parent(self) -> Location:
        return OnHub(self._snapshot, self._path.rpartition("/")[0])

    def guarded(self, check: Callable[[], None]) -> Location:
        return self

    def below(self, folder: Location) -> str | None:
        if not isinstance(folder, OnHub) or OnHub(self._snapshot, folder._path) != folder:
            return None
        inside = f"{self._path}/".startswith(f"{folder._path}/") or not folder._path
        return self._path[len(folder._path) :].lstrip("/") or "." if inside else None

    def exists(self) -> bool:
        return self.info() is not None

    def is_folder(self) -> bool:
        return not self._path or bool(self._snapshot.span_below(self._path))

    def info(self) -> FileInfo | None:
        return self._snapshot.files.get(self._path) or (FileInfo(0, 0) if self.is_folder() else None)

    def folders(self) -> list[str]:
        return sorted({name.partition("/")[0] for name in self.files(deep=True) if "/" in name})

    def files(self, *, deep: bool = False, hidden: bool = True, links: bool = False) -> dict[str, FileInfo]:
        skipped = len(self._path) + bool(self._path)
        files = ((path[skipped:], self._snapshot.files[path]) for path in self._snapshot.paths_below(self._path))
        return {name: info for name, info in files if (deep or "/" not in name) and (hidden or "/." not in f"/{name}")}

    def each(self, request: Callable[[T], R], items: Iterable[T]) -> Iterator[R]:
        return prefetch_map(request, items, _DOWNLOADS_AT_ONCE if self.is_remote else 0)

    def cached_copy(self) -> Location:
        if not self.is_folder():
            return self._snapshot.whole(self._path)
        list(self.each(self._snapshot.whole, self._snapshot.paths_below(self._path)))
        return self._snapshot.repository.snapshot_folder(self._snapshot.commit) / self._path

    def _is_read_whole(self) -> bool:
        return bool(self._snapshot.cached(self._path)) or self._snapshot.is_small(self._path)

    def open(self) -> BinaryIO:
        return self.cached_copy().open() if self._is_read_whole() else io.BufferedReader(_Stream(self.ranges()))

    def read(self, start: int = 0, length: int = -1) -> bytes:
        return self._snapshot.read(self._path, start, length)

    def ranges(self) -> Ranges:
        return _Parts(self._snapshot, self._path)

    def require_writable(self) -> NoReturn:
        raise UsageError("the Hub is only read. Write to a folder, and upload that.", file=self)

    def create(self) -> AbstractContextManager[BinaryIO]:
        self.require_writable()

    def remove(self) -> None:
        self.require_writable()

    def prune(self) -> None:
        self.require_writable()

    def lock(self) -> AbstractContextManager[Lock]:
        self.require_writable()


class _Parts:
    """Once the whole file is in the cache, it is read from there."""

    def __init__(self, snapshot: Snapshot, path: str) -> None:
        self._snapshot, self._path = snapshot, path
        self._whole: Ranges | None = None
        self._on_disk()
        self.info = snapshot.files[path]

    def _on_disk(self) -> Ranges | None:
        if self._whole is None and (file := self._snapshot.cached(self._path)):
            self._whole = file.ranges()
        return self._whole

    def read(self, start: int, length: int) -> bytes:
        whole = self._on_disk()
        return whole.read(start, length) if whole else self._snapshot.read(self._path, start, length)

    def read_into(self, start: int, buffer: memoryview) -> int:
        if whole := self._on_disk():
            return whole.read_into(start, buffer)
        data = self.read(start, len(buffer))
        buffer[: len(data)] = data
        return len(data)


class _Stream(io.RawIOBase):
    def __init__(self, parts: Ranges) -> None:
        self._parts, self._position = parts, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._parts.info.size)[whence]
        return self._position

    def readinto(self, buffer: Any) -> int:
        count = self._parts.read_into(self._position, memoryview(buffer))
        self._position += count
        return count

    def readall(self) -> bytes:
        data = self._parts.read(self._position, max(0, self._parts.info.size - self._position))
        self._position += len(data)
        return data
