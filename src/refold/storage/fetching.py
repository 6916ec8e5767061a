"""Reading parts of a remote file: exactly what is asked for, or in blocks ahead of a reader that keeps going."""

from __future__ import annotations

import errno
import functools
import os
import threading
from collections.abc import Hashable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from fsspec.spec import AbstractBufferedFile

from refold.storage.clients import Client
from refold.storage.location import FileInfo
from refold.utils.lru import SizedCache
from refold.utils.prefetch import prefetch_map

REQUESTS_AT_ONCE = 16

_BLOCK_BYTES = 1 << 20
_BLOCKS_AHEAD = 2
_BLOCKS_FOR_ALL = 16
_BLOCKS_A_THREAD = 4
_LARGE_BYTES = 2 << 20
_PART_BYTES = 8 << 20
_PARTS_AT_ONCE = 4
# A shuffled loader makes two reads in a row for a key frame and its follower, and then moves on.
_READS_IN_A_ROW = 3
_REMEMBERED_READS = 4096


class _Block:
    def __init__(self, fetcher: Fetcher, number: int) -> None:
        self._fetcher, self._start = fetcher, number * _BLOCK_BYTES
        self.size: int = min(_BLOCK_BYTES, fetcher.info.size - self._start)
        self._data: bytes | None = None
        self._lock = threading.Lock()
        self._is_wanted = False

    def data(self) -> bytes:
        with self._lock:
            if self._data is None:
                self._data = self._fetcher.fetch(self._start, self._start + self.size)
            return self._data

    def fetch_soon(self) -> None:
        """If that fails, whoever needs the block tries again and is told."""
        if not self._is_wanted and self._data is None:
            self._is_wanted = True
            _background(os.getpid()).submit(self.data)


@functools.cache
def _background(process: int) -> ThreadPoolExecutor:
    return ThreadPoolExecutor(REQUESTS_AT_ONCE, thread_name_prefix="refold-prefetch")


_BLOCKS = SizedCache[_Block](0, lambda block: block.size + 1024)


class Fetcher:
    """Those with the same `owner` share blocks. `reads` counts, by where they ended, reads that followed each other."""

    def __init__(
        self, client: Client, path: str, info: FileInfo, owner: Hashable, reads: dict[tuple[str, int], int]
    ) -> None:
        self.info = info
        self._client, self.path, self._reads = client, path, reads
        self._key = (os.getpid(), owner, path, info)

    def fetch(self, start: int, stop: int) -> bytes:
        data = bytes(self._client.call("cat_file", self.path, self.path, start=start, end=stop))
        if len(data) != stop - start:
            message = "it has changed while it was read. Run the same command again"
            if len(data) == self.info.size:
                message = "its server gives no byte ranges. Download the dataset first"
            raise OSError(errno.EIO, message, self._client.url_of(self.path))
        return data

    def read(self, start: int, length: int, *, in_blocks: bool = False) -> bytes:
        stop = min(start + length, self.info.size)
        if stop <= start:
            return b""
        if stop - start > _LARGE_BYTES:
            return b"".join(self._parts(start, stop))
        is_running = self._count(start, stop) >= _READS_IN_A_ROW
        if not (in_blocks or is_running):
            return self.fetch(start, stop)
        first, after = start // _BLOCK_BYTES, -(-stop // _BLOCK_BYTES)
        horizon = min(after + _BLOCKS_AHEAD * is_running, -(-self.info.size // _BLOCK_BYTES))
        _BLOCKS.most_bytes = (_BLOCKS_FOR_ALL + _BLOCKS_A_THREAD * threading.active_count()) * _BLOCK_BYTES
        blocks = [_BLOCKS.get((self._key, n), partial(_Block, self, n)) for n in range(first, horizon)]
        for block in blocks[1:]:
            block.fetch_soon()
        data = b"".join([block.data() for block in blocks[: after - first]])
        return data[start - first * _BLOCK_BYTES : stop - first * _BLOCK_BYTES]

    def read_into(self, start: int, buffer: memoryview) -> int:
        stop, filled = min(start + len(buffer), self.info.size), 0
        for part in self._parts(start, stop) if stop - start > _LARGE_BYTES else [self.read(start, len(buffer))]:
            buffer[filled : filled + len(part)] = part
            filled += len(part)
        return filled

    def _parts(self, start: int, stop: int) -> Iterator[bytes]:
        """One connection to a bucket gives about 100 MB a second, and several give several times that."""
        starts = range(start, stop, _PART_BYTES)
        threads = _PARTS_AT_ONCE if len(starts) > 1 else 0
        return prefetch_map(lambda first: self.fetch(first, min(stop, first + _PART_BYTES)), starts, threads)

    def _count(self, start: int, stop: int) -> int:
        count = self._reads.pop((self.path, start), 0) + 1
        if len(self._reads) > _REMEMBERED_READS:
            self._reads.clear()
        self._reads[self.path, stop] = count
        return count


class Stream(AbstractBufferedFile):  # type: ignore[misc]
    """A file object, for the libraries that want one. They make many small reads, so these go through blocks."""

    def __init__(self, fetcher: Fetcher) -> None:
        self._fetcher = fetcher
        super().__init__(None, fetcher.path, cache_type="none", size=fetcher.info.size)

    def _fetch_range(self, start: int, end: int) -> bytes:
        return self._fetcher.read(start, end - start, in_blocks=True)
