"""All file access goes through `Location`. It offers only what a bucket offers too: callers cannot rename."""

from __future__ import annotations

import fcntl
import json
import os
import re
import shutil
import weakref
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

from refold.data import limits
from refold.data.errors import MetadataError, UsageError

PathLike = str | os.PathLike[str]
_UNFINISHED = re.compile(r"\.[0-9a-f]{8}\.unfinished$")
# A root, a drive, a parent or a null byte, as POSIX or Windows would read them.
_LEADS_OUTSIDE = re.compile(r"^[/\\]|^[^/\\]:|(^|[/\\])\.\.([/\\]|$)|\x00")


def final_name(name: str) -> str:
    """What a file that `Location.write` left unfinished would have been called. Any other name is kept."""
    return _UNFINISHED.sub("", name)


class FileInfo(NamedTuple):
    size: int
    modified: float


def _leads_back(entry: os.DirEntry[str]) -> bool:
    path = Path(entry.path)
    return entry.is_symlink() and any(path.samefile(above) for above in path.absolute().parents)


class Ranges:
    """An open file that any number of threads read parts of. It closes when the last of them lets go."""

    def __init__(self, path: Path) -> None:
        self._descriptor = os.open(path, os.O_RDONLY)
        weakref.finalize(self, os.close, self._descriptor)
        status = os.fstat(self._descriptor)
        self.info = FileInfo(status.st_size, status.st_mtime)

    def read(self, start: int, length: int) -> bytes:
        return os.pread(self._descriptor, length, start)


@dataclass(frozen=True)
class Location:
    """A file or a folder."""

    path: Path

    @staticmethod
    def of(where: PathLike | Location) -> Location:
        if isinstance(where, Location):
            return where
        if "://" in os.fspath(where):
            raise UsageError(f"{where} is a URL, and refold reads local folders only. Download it first.")
        return Location(Path(where).expanduser())

    def __str__(self) -> str:
        return str(self.path)

    def __truediv__(self, name: str) -> Location:
        """A path below this one. Names often come from metadata, so one that leads outside is refused."""
        if _LEADS_OUTSIDE.search(name):
            raise MetadataError(f"the path {name!r} leaves the dataset's folder. Mend the metadata.", file=self)
        return Location(self.path / name)

    @property
    def name(self) -> str:
        return self.path.name

    @property
    def parent(self) -> Location:
        return Location(self.path.parent)

    def resolve(self) -> Location:
        """The one spelling of this place: absolute, with links followed."""
        return Location(self.path.resolve())

    def contains(self, other: Location) -> bool:
        """Whether `other` is this place or lies below it, however either is spelt."""
        inner = other.path.resolve()
        if not self.exists():
            return inner.is_relative_to(self.path.resolve())
        return any(path.exists() and path.samefile(self.path) for path in (inner, *inner.parents))

    def exists(self) -> bool:
        return self.path.exists()

    def is_folder(self) -> bool:
        return self.path.is_dir()

    def info(self) -> FileInfo | None:
        """None if there is no such file."""
        try:
            status = self.path.stat()
        except (FileNotFoundError, NotADirectoryError):
            return None
        return FileInfo(status.st_size, status.st_mtime)

    def folders(self) -> list[str]:
        """The names of the folders directly inside."""
        return sorted(path.name for path in self.path.iterdir() if path.is_dir()) if self.is_folder() else []

    def files(self, *, deep: bool = False, hidden: bool = True, links: bool = False) -> dict[str, FileInfo]:
        """The files inside, by their sorted relative paths. Links to folders are entered only with `links`."""
        found = {}
        for entry in list(os.scandir(self.path)) if self.is_folder() else []:
            if not hidden and entry.name.startswith("."):
                continue
            if entry.is_file():
                with suppress(FileNotFoundError):  # Removed since it was listed.
                    status = entry.stat()
                    found[entry.name] = FileInfo(status.st_size, status.st_mtime)
            elif deep and entry.is_dir(follow_symlinks=links) and not _leads_back(entry):
                inner = Location(Path(entry.path)).files(deep=True, hidden=hidden, links=links)
                found.update((f"{entry.name}/{name}", info) for name, info in inner.items())
        return dict(sorted(found.items()))

    def open(self) -> BinaryIO:
        """Open for reading and seeking."""
        return self.path.open("rb")

    def read(self, start: int = 0, length: int = -1) -> bytes:
        with self.open() as file:
            file.seek(start)
            return file.read(length)

    def ranges(self) -> Ranges:
        return Ranges(self.path)

    def read_json(self, limit: int = limits.METADATA_BYTES) -> Any:
        info = self.info()
        if info is None:
            raise MetadataError("the file is missing. Copy or download the dataset again.", file=self)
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

    def create(self) -> BinaryIO:
        """Open for writing. A crash leaves part of the file, so something else must say that it is whole."""
        self.path.parent.mkdir(parents=True, exist_ok=True)
        # A fresh file, so that other names of a linked one keep their content.
        self.path.unlink(missing_ok=True)
        return self.path.open("wb")

    def write(self, data: bytes | Location) -> None:
        """Write these bytes, or a copy of that file. It appears whole or not at all."""
        # A name of its own, since every rank of a training run may be saving the same file.
        unfinished = Location(self.path.with_name(f"{self.name}.{os.urandom(4).hex()}.unfinished"))
        try:
            if isinstance(data, Location):
                data.copy_to(unfinished)
            else:
                with unfinished.create() as file:
                    file.write(data)
            unfinished.path.replace(self.path)
        except BaseException:
            with suppress(OSError):
                unfinished.remove()
            raise

    def write_json(self, data: Any) -> None:
        self.write(json.dumps(data, indent=2).encode() + b"\n")

    def copy_to(self, target: Location) -> None:
        with self.open() as source, target.create() as copy:
            shutil.copyfileobj(source, copy, 1 << 20)

    def remove(self) -> None:
        """Remove a file, if it exists."""
        self.path.unlink(missing_ok=True)

    def prune(self) -> None:
        """Remove this folder and those below it, as far as they are empty."""
        for folder, _, _ in os.walk(self.path, topdown=False):
            with suppress(OSError):
                Path(folder).rmdir()

    @contextmanager
    def lock(self) -> Iterator[bool]:
        """Try to hold this file against other processes. The system lets go when the holder dies."""
        with ExitStack() as held:
            try:
                self.path.parent.mkdir(parents=True, exist_ok=True)
                file = held.enter_context(self.path.open("ab"))
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                # A holder removes the file as it ends, and a lock on a removed file keeps nobody out.
                is_held = os.path.samestat(os.fstat(file.fileno()), self.path.stat())
            except (BlockingIOError, FileNotFoundError, FileExistsError):
                is_held = False
            yield is_held
