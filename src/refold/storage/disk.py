"""Files that the operating system reaches by a path."""

from __future__ import annotations

import os
import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

from refold.storage.location import FileInfo, Location, Lock, Ranges, require_posix, unfinished_name


@dataclass(frozen=True)
class OnDisk(Location):
    path: Path
    _check: Callable[[], None] | None = field(default=None, compare=False, repr=False)

    def __str__(self) -> str:
        return str(self.path)

    def __reduce__(self) -> tuple[Any, ...]:
        # Another process has another working folder.
        return OnDisk, (self.path.absolute(), self._check)

    def _child(self, name: str) -> Location:
        return OnDisk(self.path / name, self._check)

    @property
    def name(self) -> str:
        return self.path.name

    @property
    def parent(self) -> Location:
        return OnDisk(self.path.parent)

    def resolve(self) -> Location:
        return OnDisk(self.path.resolve())

    def guarded(self, check: Callable[[], None]) -> Location:
        return OnDisk(self.path, check)

    def below(self, folder: Location) -> str | None:
        if isinstance(folder, OnDisk) and self.path.is_relative_to(folder.path):
            return self.path.relative_to(folder.path).as_posix()
        return None

    def contains(self, other: Location) -> bool:
        if not isinstance(other, OnDisk) or not self.exists():
            return super().contains(other)
        inner = other.path.resolve()
        return any(path.exists() and path.samefile(self.path) for path in (inner, *inner.parents))

    def exists(self) -> bool:
        return self.path.exists()

    def is_folder(self) -> bool:
        return self.path.is_dir()

    def info(self) -> FileInfo | None:
        try:
            status = self.path.stat()
        except (FileNotFoundError, NotADirectoryError):
            return None
        return FileInfo(status.st_size, status.st_mtime)

    def folders(self) -> list[str]:
        return sorted(entry.name for entry in self._entries() if entry.is_dir())

    def files(self, *, deep: bool = False, hidden: bool = True, links: bool = False) -> dict[str, FileInfo]:
        found = {}
        for entry in self._entries():
            if not hidden and entry.name.startswith("."):
                continue
            if entry.is_file():
                with suppress(FileNotFoundError):  # Removed since it was listed.
                    status = entry.stat()
                    found[entry.name] = FileInfo(status.st_size, status.st_mtime)
            elif deep and entry.is_dir(follow_symlinks=links) and not _leads_back(entry):
                inner = OnDisk(Path(entry.path)).files(deep=True, hidden=hidden, links=links)
                found.update((f"{entry.name}/{name}", info) for name, info in inner.items())
        return dict(sorted(found.items()))

    def _entries(self) -> Iterator[os.DirEntry[str]]:
        with suppress(FileNotFoundError, NotADirectoryError), os.scandir(self.path) as entries:
            yield from entries

    def open(self) -> BinaryIO:
        return self.path.open("rb")

    def read(self, start: int = 0, length: int = -1) -> bytes:
        if length < 0:
            return self.path.read_bytes()[start:]
        require_posix("reading a dataset")
        # The video loader calls this for every sample, and a buffered file would cost more than the read.
        descriptor = os.open(self.path, os.O_RDONLY)
        try:
            return os.pread(descriptor, length, start)
        finally:
            os.close(descriptor)

    def ranges(self) -> Ranges:
        require_posix("reading a dataset")
        return _Descriptor(self.path)

    @contextmanager
    def create(self) -> Iterator[BinaryIO]:
        self.path.parent.mkdir(parents=True, exist_ok=True)
        unfinished = self.path.with_name(unfinished_name(self.name))
        try:
            with unfinished.open("wb") as file:
                yield file
            if self._check:
                self._check()
            unfinished.replace(self.path)
        except BaseException:
            with suppress(OSError):
                unfinished.unlink()
            raise

    def remove(self) -> None:
        self.path.unlink(missing_ok=True)

    def prune(self) -> None:
        for folder, _, _ in os.walk(self.path, topdown=False):
            with suppress(OSError):
                Path(folder).rmdir()

    @contextmanager
    def lock(self) -> Iterator[Lock]:
        require_posix("writing a dataset")
        import fcntl

        with ExitStack() as held:
            try:
                self.path.parent.mkdir(parents=True, exist_ok=True)
                file = held.enter_context(self.path.open("ab"))
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                # A holder removes the file as it ends, and a lock on a removed file keeps nobody out.
                is_ours = os.path.samestat(os.fstat(file.fileno()), self.path.stat())
            except (BlockingIOError, FileNotFoundError, FileExistsError):
                is_ours = False
            if is_ours:
                held.callback(self.remove)
            yield _SystemLock(is_ours)


class _SystemLock(NamedTuple):
    """The system keeps it for as long as the process lives."""

    is_ours: bool

    def is_held(self) -> bool:
        return self.is_ours


class _Descriptor:
    """It closes when its last user lets go."""

    def __init__(self, path: Path) -> None:
        self._descriptor = os.open(path, os.O_RDONLY)
        weakref.finalize(self, os.close, self._descriptor)
        status = os.fstat(self._descriptor)
        self.info = FileInfo(status.st_size, status.st_mtime)

    def read(self, start: int, length: int) -> bytes:
        return os.pread(self._descriptor, length, start)

    def read_into(self, start: int, buffer: memoryview) -> int:
        filled = 0
        # Linux gives a little under 2 GiB at a time.
        while filled < len(buffer) and (count := os.preadv(self._descriptor, [buffer[filled:]], start + filled)):
            filled += count
        return filled


def _leads_back(entry: os.DirEntry[str]) -> bool:
    path = Path(entry.path)
    return entry.is_symlink() and any(path.samefile(above) for above in path.absolute().parents)
