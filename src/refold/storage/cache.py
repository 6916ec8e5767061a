"""The folder where refold keeps what it can work out again. All of it may be deleted at any time."""

from __future__ import annotations

import json
import os
import shutil
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any, NamedTuple

from refold.storage.location import PathLike

VERSION = 1
"""Of the files' layout. It is part of every entry's name, so those of another version are never read."""
_ABOUT = "about.json"


def cache_folder() -> Path:
    usual = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "refold"
    return Path(os.environ.get("REFOLD_CACHE") or usual)


class Entry:
    """A folder of files that appear whole or not at all. Any number of threads and processes may fill it at once."""

    def __init__(self, folder: Path, *, is_durable: bool = True) -> None:
        self.folder, self._is_durable = folder, is_durable

    def create(self, about: Mapping[str, Any]) -> None:
        self.folder.mkdir(parents=True, exist_ok=True)
        if self.read_json(_ABOUT) is None:
            self.write_json(_ABOUT, {"version": VERSION, **about})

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


class Kept(NamedTuple):
    paths: Sequence[Path]
    kind: str
    source: str
    what: str

    @property
    def size(self) -> int:
        return sum(file.stat().st_size for path in self.paths for file in (path.iterdir() if path.is_dir() else [path]))

    def remove(self) -> None:
        for path in self.paths:
            shutil.rmtree(path) if path.is_dir() else path.unlink()


def list_kept(folder: PathLike) -> Iterator[Kept]:
    """Only what refold wrote, since the folder may hold other things too."""
    root = Path(folder)
    for kind in ("columns", "pictures"):
        for file in sorted((root / kind).glob(f"*/{_ABOUT}")):
            if isinstance(about := Entry(file.parent).read_json(_ABOUT), dict) and {"source", "what"} <= about.keys():
                yield Kept([file.parent], kind, about["source"], about["what"])
    if indexes := list((root / "index").glob(f"{'[0-9a-f]' * 24}.npz")):
        yield Kept(indexes, "index", "", "where the frames of RLDS shards lie")
