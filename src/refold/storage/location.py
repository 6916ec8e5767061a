"""What every kind of storage offers. Nothing renames, and a file appears whole or not at all."""

from __future__ import annotations

import json
import os
import re
import shutil
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager
from typing import Any, BinaryIO, ClassVar, NamedTuple, Protocol, TypeVar

from refold.errors import MetadataError, UsageError
from refold.utils import limits

T = TypeVar("T")
R = TypeVar("R")
PathLike = str | os.PathLike[str]

_UNFINISHED = re.compile(r"\.[0-9a-f]{8}\.unfinished$")
# A root, a drive, a parent or a null byte, as POSIX or Windows would read them.
_LEADS_OUTSIDE = re.compile(r"^[/\\]|^[^/\\]:|(^|[/\\])\.\.([/\\]|$)|\x00")


def unfinished_name(name: str) -> str:
    """One of its own each time, since several processes may be writing the same file."""
    return f"{name}.{os.urandom(4).hex()}.unfinished"


def final_name(name: str) -> str:
    """What a file that a dead process left unfinished would have been called. Any other name is kept."""
    return _UNFINISHED.sub("", name)


def require_posix(doing: str) -> None:
    if not hasattr(os, "pread"):
        raise UsageError(
            f"{doing} does not run on Windows. Use Linux, macOS or WSL for it. "
            "Loading, saving, applying and inverting a recipe do work here."
        )


class FileInfo(NamedTuple):
    size: int
    modified: float


class Ranges(Protocol):
    """An open file that any number of threads read parts of. A part that passes the end comes back short."""

    info: FileInfo

    def read(self, start: int, length: int) -> bytes: ...

    def read_into(self, start: int, buffer: memoryview) -> int:
        """For large parts. Returns how much of the buffer was filled."""


class Lock(Protocol):
    def is_held(self) -> bool:
        """Ask again before any step that could harm another holder's work."""


class Location(ABC):
    """A file or a folder."""

    is_remote: ClassVar[bool] = False
    """Each request takes tens of milliseconds, so ask seldom, or for several things at once."""
    is_pinned: ClassVar[bool] = False
    """Its address names a version, so the content never changes and need not be read to be told apart."""

    def __truediv__(self, name: str) -> Location:
        """A path below this one. Names often come from metadata, so one that leads outside is refused."""
        if _LEADS_OUTSIDE.search(name):
            raise MetadataError(f"the path {name!r} leaves the dataset's folder. Fix the metadata.", file=self)
        return self._child(name)

    @abstractmethod
    def _child(self, name: str) -> Location: ...

    @property
    @abstractmethod
    def name(self) -> str: ...

    @property
    @abstractmethod
    def parent(self) -> Location: ...

    def resolve(self) -> Location:
        """The one spelling of this place: absolute, with links followed."""
        return self

    def as_source(self) -> Location:
        """The same place, whose files are only read. What is learnt about them may be remembered for a while."""
        return self

    @abstractmethod
    def guarded(self, check: Callable[[], None]) -> Location:
        """The same place. Any file that is written here or below appears only if `check` has just passed."""

    @abstractmethod
    def below(self, folder: Location) -> str | None:
        """The path from `folder` down to here, as both are spelt. None if it does not lie there."""

    def contains(self, other: Location) -> bool:
        """Whether `other` is this place or lies below it, however either is spelt."""
        return other.resolve().below(self.resolve()) is not None

    @abstractmethod
    def exists(self) -> bool: ...

    @abstractmethod
    def is_folder(self) -> bool: ...

    @abstractmethod
    def info(self) -> FileInfo | None:
        """None if nothing is there."""

    @abstractmethod
    def folders(self) -> list[str]:
        """The names of the folders directly inside."""

    @abstractmethod
    def files(self, *, deep: bool = False, hidden: bool = True, links: bool = False) -> dict[str, FileInfo]:
        """The files inside, by their sorted relative paths. Links to folders are entered only with `links`."""

    def each(self, request: Callable[[T], R], items: Iterable[T]) -> Iterator[R]:
        """`map` for a function that mostly waits for this storage."""
        return map(request, items)

    def cached_copy(self) -> Location:
        """The same place on this machine's disk, if this storage keeps copies there. All of it is fetched first."""
        return self

    @abstractmethod
    def open(self) -> BinaryIO:
        """Open for reading and seeking."""

    @abstractmethod
    def read(self, start: int = 0, length: int = -1) -> bytes: ...

    @abstractmethod
    def ranges(self) -> Ranges: ...

    def read_json(self, limit: int = limits.METADATA_BYTES) -> Any:
        info = self.info()
        if info is None:
            raise MetadataError("the file is missing. Restore it, or write it anew.", file=self)
        if info.size > limit:
            raise MetadataError(f"it is past the limit of {limit >> 20} MiB.", file=self)
        try:
            return json.loads(self.read())
        except RecursionError:
            raise MetadataError(
                f"it is nested deeper than the limit of {limits.NESTING_DEPTH} levels.", file=self
            ) from None
        except ValueError as error:
            raise MetadataError(f"it is not valid JSON ({error}). Restore the file.", file=self) from None

    def require_writable(self) -> None:  # noqa: B027
        """Raise if this kind of storage is never written. Whether the user may write shows only in trying."""

    @abstractmethod
    def create(self) -> AbstractContextManager[BinaryIO]:
        """Open for writing. The file takes its place when the block ends well, and until then any old one stays."""

    def write(self, data: bytes) -> None:
        with self.create() as file:
            file.write(data)

    def write_json(self, data: Any) -> None:
        self.write(json.dumps(data, indent=2).encode() + b"\n")

    def copy_to(self, target: Location) -> None:
        with self.open() as source, target.create() as copy:
            shutil.copyfileobj(source, copy, 1 << 20)

    @abstractmethod
    def remove(self) -> None:
        """Remove a file, if it exists."""

    def remove_all(self, names: Iterable[str]) -> None:
        """Remove these files below this folder, in any order."""
        # One by one, since s3fs drops the failures of a bulk delete, and takes its names for globs.
        list(self.each(lambda name: (self / name).remove(), list(names)))

    @abstractmethod
    def prune(self) -> None:
        """Remove this folder and those below it, as far as they are empty."""

    @abstractmethod
    def lock(self) -> AbstractContextManager[Lock]:
        """Try to hold this file against other processes, and remove it afterwards. A dead holder keeps nobody out."""
