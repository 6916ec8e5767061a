"""The folder where refold keeps what it can work out again. All of it may be deleted at any time."""

from __future__ import annotations

import json
import os
import shutil
import weakref
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any, NamedTuple

from refold.errors import RefoldWarning, listing, warn
from refold.storage.location import PathLike

VERSION = 1
"""Of the files' layout. It is part of every entry's name, so those of another version are never read."""
TEMPORARY = "temporary"
"""Begins the name of an entry that lasts only while some process uses it."""
_ABOUT = "about.json"
_WARNINGS = "warnings.jsonl"
_IN_USE = "in-use"


def cache_folder() -> Path:
    usual = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "refold"
    return Path(os.environ.get("REFOLD_CACHE") or usual)


class Entry:
    """A folder of files that appear whole or not at all. Any number of threads and processes may fill it at once."""

    def __init__(self, folder: Path, *, is_durable: bool = True) -> None:
        self.folder, self._is_durable = folder, is_durable

    def create(self, about: Mapping[str, Any]) -> None:
        self.folder.mkdir(parents=True, exist_ok=True)
        if not self.about:
            self.write_json(_ABOUT, {"version": VERSION, **about})
        for file in self.folder.parents[1].glob(f"pictures/{TEMPORARY}-*/{_ABOUT}"):  # A kill leaves them behind.
            _remove_if_unused(file.parent)

    @property
    def about(self) -> dict[str, Any]:
        about = self.read_json(_ABOUT)
        return about if isinstance(about, dict) else {}

    def add_keys(self, keys: Iterable[str]) -> None:
        """For `refold cache` to list."""
        about = self.about
        self.write_json(_ABOUT, {**about, "keys": [*dict.fromkeys([*about.get("keys", ()), *keys])]})

    def remove_after_last_use(self) -> None:
        """It stays while this object lives, or one for the same folder in any process."""
        import fcntl

        with suppress(OSError):  # Whoever fills it will be told.
            self.folder.mkdir(parents=True, exist_ok=True)
            file = (self.folder / _IN_USE).open("a+b")
            weakref.finalize(self, _remove_if_unused, self.folder, file)
            fcntl.flock(file, fcntl.LOCK_SH)

    def keep_warning(self, warning: Warning) -> None:
        """A run that finds the entry does not read the source, and must still hear what is wrong with it."""
        with suppress(OSError), (self.folder / _WARNINGS).open("ab") as file:
            file.write(json.dumps([str(warning), getattr(warning, "cause", None)]).encode() + b"\n")

    def repeat_warnings(self) -> None:
        lines = []
        with suppress(OSError):
            lines = (self.folder / _WARNINGS).read_bytes().splitlines()
        for line in dict.fromkeys(lines):
            with suppress(json.JSONDecodeError):
                message, cause = json.loads(line)
                warn(RefoldWarning(message, cause=cause))

    def has(self, name: str, size: int) -> bool:
        """A file that has been cut short does not count."""
        try:
            return (self.folder / name).stat().st_size == size
        except OSError:
            return False

    def read_json(self, name: str) -> Any:
        with suppress(OSError, ValueError):
            return json.loads((self.folder / name).read_bytes())
        return None

    def write_json(self, name: str, value: Any) -> None:
        with self.lock(name), self.writing(name) as file:
            file.write(json.dumps(value).encode())

    @contextmanager
    def lock(self, name: str, *, wait: bool = True) -> Iterator[bool]:
        """Yields whether it got the lock, which the system lifts if the process dies."""
        import fcntl

        path = self.folder / f"{name}.lock"
        while True:
            with path.open("ab") as file:
                try:
                    fcntl.flock(file, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
                except BlockingIOError:
                    break
                if os.fstat(file.fileno()).st_nlink:  # Otherwise the last holder has removed it meanwhile.
                    try:
                        yield True
                    finally:
                        path.unlink(missing_ok=True)
                    return
        yield False

    @contextmanager
    def writing(self, name: str) -> Iterator[IO[bytes]]:
        """Hold a lock that covers the file. What a killed writer left is written over."""
        unfinished = self.folder / f"{name}.part"
        try:
            with unfinished.open("wb") as file:
                yield file
                file.flush()
                if self._is_durable:  # Or a power cut could leave a file of the right size that holds zeros.
                    os.fsync(file.fileno())
            unfinished.replace(self.folder / name)
        finally:
            unfinished.unlink(missing_ok=True)


def _remove_if_unused(folder: Path, own: IO[bytes] | None = None) -> None:
    import fcntl

    if own:
        own.close()
    with suppress(OSError), (folder / _IN_USE).open("ab") as file:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        shutil.rmtree(folder)


class Kept(NamedTuple):
    paths: Sequence[Path]
    kind: str
    source: str
    what: str

    @property
    def size(self) -> int:
        size = 0
        for file in (file for path in self.paths for file in (path.glob("*") if path.is_dir() else [path])):
            with suppress(FileNotFoundError):  # A loader may be filling it.
                size += file.stat().st_size
        return size

    def remove(self) -> None:
        for path in self.paths:
            if not path.is_dir():
                path.unlink(missing_ok=True)
                continue
            # Under another name, it gets no more files from a loader that is filling it.
            with suppress(FileNotFoundError):
                shutil.rmtree(path.rename(path.with_name(f"{TEMPORARY}-{os.urandom(6).hex()}-{os.urandom(12).hex()}")))


def list_kept(folder: PathLike) -> Iterator[Kept]:
    """Only what refold wrote, since the folder may hold other things too."""
    root = Path(folder)
    for kind in ("columns", "pictures"):
        for file in sorted((root / kind).glob(f"*/{_ABOUT}")):
            if {"source", "what"} <= (about := Entry(file.parent).about).keys():
                yield Kept([file.parent], kind, about["source"], listing(about.get("keys", ())) or about["what"])
    if indexes := list((root / "index").glob(f"{'[0-9a-f]' * 24}.npz")):
        yield Kept(indexes, "index", "", "where the frames of RLDS shards lie")
