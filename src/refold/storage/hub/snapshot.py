"""The files of one commit. A glance at a large file fetches the blocks that it needs, and more than that the file."""

from __future__ import annotations

import errno
import os
import threading
from bisect import bisect_left
from contextlib import suppress
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from refold.storage.disk import OnDisk
from refold.storage.hub.address import Address
from refold.storage.hub.client import TIMEOUT_SECONDS, call, library
from refold.storage.hub.repository import Files, Repository
from refold.storage.location import Location
from refold.utils.fingerprint import fingerprint

_BLOCK_BYTES = 1 << 20
# Enough for a video's index, or a table's footer and first rows. No more, since the Hub counts requests.
_MOST_BLOCKS = 4


class Snapshot:
    def __init__(self, repository: Repository, commit: str, files: Files) -> None:
        self.repository, self.commit, self.files = repository, commit, files
        self._paths = sorted(files)
        self._fetched: dict[str, Location] = {}
        self._locks: dict[tuple[int, str], Any] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return Snapshot, (self.repository, self.commit, self.files)  # Another machine has a cache of its own.

    def address(self, path: str) -> str:
        return str(Address(self.repository.kind, self.repository.name, self.commit, path))

    def span_below(self, folder: str) -> range:
        if not folder:
            return range(len(self._paths))
        return range(bisect_left(self._paths, f"{folder}/"), bisect_left(self._paths, f"{folder}0"))  # 0 follows /.

    def paths_below(self, folder: str) -> list[str]:
        span = self.span_below(folder)
        return self._paths[span.start : span.stop]

    @cached_property
    def is_in_cache(self) -> bool:
        """Whether all data had been fetched when this was first asked. No reader wants the card or Git's own files."""
        data = (path for path in self._paths if not path.endswith(".md") and "/." not in f"/{path}")
        return all(map(self.cached, data))

    def cached(self, path: str) -> Location | None:
        """The whole file, if it has been fetched."""
        if path not in self._fetched:
            if path not in self.files:
                raise FileNotFoundError(errno.ENOENT, "there is no such file", self.address(path))
            if (file := self.repository.snapshot_folder(self.commit) / path).exists():
                self._fetched[path] = file
        return self._fetched.get(path)

    def whole(self, path: str) -> Location:
        with self._lock(path):
            if file := self.cached(path):
                return file
            name, kind = self.repository.name, self.repository.kind
            download = partial(library().hf_hub_download, name, path, repo_type=kind, revision=self.commit)
            file = self._fetched[path] = OnDisk(Path(call(download, self.address(path))))
            blocks = self._blocks_of(path)
            with suppress(OSError):
                blocks.remove_all(blocks.files())
                blocks.prune()
            return file

    def is_small(self, path: str) -> bool:
        return path not in self.files or self.files[path].size <= _MOST_BLOCKS * _BLOCK_BYTES

    def read(self, path: str, start: int, length: int) -> bytes:
        if file := self._fetched.get(path):
            return file.read(start, length)
        with self._lock(path):
            if not self.is_small(path) and not self.cached(path):
                size = self.files[path].size
                data = self._read_blocks(path, start, size if length < 0 else min(size, start + length))
                if data is not None:
                    return data
            file = self.whole(path)
        return file.read(start, length)

    def _read_blocks(self, path: str, start: int, stop: int) -> bytes | None:
        """None if the whole file is the better thing to fetch."""
        if stop <= start:
            return b""
        folder, wanted = self._blocks_of(path), range(start // _BLOCK_BYTES, -(-stop // _BLOCK_BYTES))
        if len({*filter(str.isdecimal, folder.files()), *map(str, wanted[: _MOST_BLOCKS + 1])}) > _MOST_BLOCKS:
            return None
        blocks = []
        for number in wanted:
            try:
                blocks.append((folder / str(number)).read())
            except FileNotFoundError:
                block = call(partial(self._fetch_block, path, number), self.address(path))
                if block is None:
                    return None
                with suppress(OSError):  # A cache that is shared may be only for reading.
                    (folder / str(number)).write(block)
                blocks.append(block)
        return b"".join(blocks)[start % _BLOCK_BYTES :][: stop - start]

    def _fetch_block(self, path: str, number: int) -> bytes | None:
        """None if the server does not give just that part."""
        hub, start = library(), number * _BLOCK_BYTES
        stop = min(start + _BLOCK_BYTES, self.files[path].size)
        url = hub.hf_hub_url(self.repository.name, path, repo_type=self.repository.kind, revision=self.commit)
        headers = {**hub.utils.build_hf_headers(), "Range": f"bytes={start}-{stop - 1}", "Accept-Encoding": "identity"}
        response = hub.get_session().get(url, headers=headers, timeout=TIMEOUT_SECONDS)
        hub.utils.hf_raise_for_status(response)
        return bytes(response.content) if len(response.content) == stop - start else None

    def _blocks_of(self, path: str) -> Location:
        return self.repository.own_folder(self.commit) / "blocks" / fingerprint(path)

    def _lock(self, path: str) -> Any:
        """Each process has its own, since after a fork one may be held by a thread that is gone."""
        return self._locks.setdefault((os.getpid(), path), threading.RLock())
