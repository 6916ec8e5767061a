"""What the three kinds of bag file have in common.

All are read from the front, with no index, since a killed recorder leaves none. That pass also gives each message an
address, at which a picture is read again when it is wanted.
"""

from __future__ import annotations

import bz2
import io
import os
import shutil
import tempfile
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import lz4.frame
import zstandard

from refold.errors import DataError, warn
from refold.formats.recorded.base import RESTORE
from refold.storage import Location
from refold.storage.disk import OnDisk
from refold.utils import limits
from refold.utils.lru import SizedCache
from refold.utils.progress import size_text

ZSTD_MAGIC = b"\x28\xb5\x2f\xfd"
_CHUNKS: SizedCache[bytes] = SizedCache(64 << 20, len)
_STEP_BYTES = 1 << 20


class Channel(NamedTuple):
    topic: str
    type: str
    encoding: str
    """Of the messages: `cdr`, `ros1`, `json` or `protobuf`."""
    language: str
    """Of the definition."""
    definition: bytes


class Chunk(NamedTuple):
    start: int
    length: int
    compression: str
    size: int
    """Once it is decompressed."""


Address = tuple[Chunk | None, int, int]
"""A message's start and length, within a compressed chunk or else within the file."""
Message = tuple[Channel, int, memoryview | bytes, Address]
"""With the time at which it was logged."""


def corrupt(what: object) -> DataError:
    return DataError(f"it is cut short or corrupt: {what}. {RESTORE}", cause="undecodable")


def require_size(size: int) -> None:
    if size > limits.RECORD_BYTES:
        raise corrupt(f"a record claims {size:,} bytes, which is past the limit of {limits.RECORD_BYTES >> 30} GiB")


def inflate(data: Any, compression: str, size: int, *, is_cut: bool = False) -> bytes:
    """At most `size` bytes. Of data that is cut short, as much as can be had."""
    opened: dict[str, Callable[[Any], Any]] = {
        "zstd": lambda file: zstandard.ZstdDecompressor().stream_reader(file, read_across_frames=True),
        "lz4": lz4.frame.LZ4FrameFile,
        "bz2": bz2.BZ2File,
    }
    if compression not in opened:
        raise corrupt(f"a chunk has the unknown compression {compression[:20]!r}")
    parts, left, stream = [], size, opened[compression](io.BytesIO(data))
    try:
        # In steps, so that memory follows what there is and not what is claimed.
        while left and (part := stream.read1(min(left, 1 << 14 if is_cut else _STEP_BYTES << 3))):
            parts.append(part)
            left -= len(part)
    except (zstandard.ZstdError, RuntimeError, OSError, EOFError) as error:
        if not is_cut:
            raise corrupt(error) from None
    return b"".join(parts)


class Container(ABC):
    held: object = None
    """Keeps a copy of the file from being removed."""

    def __init__(self, file: Location, origin: Location) -> None:
        """`file` is where it is read, which may be a copy of `origin`."""
        self.file, self.origin = file, origin
        self.channels: dict[int, Channel] = {}
        self.metadata: dict[str, dict[str, str]] = {}
        self.attachments: list[str] = []
        self._identity = (str(origin), origin.info())

    @abstractmethod
    def messages(self, is_wanted: Callable[[Channel], bool], *, with_data: bool = True) -> Iterator[Message]:
        """In the file's order. It fills in the attributes as it goes."""

    def fetch(self, address: Address) -> Any:
        chunk, start, length = address
        if chunk is None:
            return self.file.read(start, length)

        def inflated() -> bytes:
            return inflate(self.file.read(chunk.start, chunk.length), chunk.compression, chunk.size, is_cut=True)

        return memoryview(_CHUNKS.get((self._identity, chunk), inflated))[start : start + length]

    def warn_of_loss(self, lost: int, messages: int) -> None:
        if not messages:
            raise corrupt("it ends before its first message")
        tail = f"Its last {size_text(lost)} hold no whole message, and are lost, as is" if lost else "Lost is only"
        warn(
            f"{self.origin} has no end, so its recorder was killed or the file was cut. Its {messages:,} whole "
            f"messages are read. {tail} whatever was never written."
        )


class TemporaryFolder:
    """It lasts as long as anything refers to it."""

    def __init__(self) -> None:
        self.folder = OnDisk(Path(tempfile.mkdtemp(prefix="refold-")))
        weakref.finalize(self, _remove, self.folder.path, os.getpid())

    def copy(self, file: Location, *, is_compressed: bool = False) -> OnDisk:
        copy = OnDisk(self.folder.path / file.name.removesuffix(".zstd"))
        room = shutil.disk_usage(self.folder.path).free // 2
        with file.open() as source, copy.path.open("wb") as target:
            stream: Any = (
                zstandard.ZstdDecompressor().stream_reader(source, read_across_frames=True) if is_compressed else source
            )
            try:
                while part := stream.read(_STEP_BYTES):
                    if target.tell() > room:
                        raise DataError("a copy of it takes over half of the free space. Set TMPDIR to a larger disk.")
                    target.write(part)
            except zstandard.ZstdError as error:
                raise corrupt(error) from None
        return copy


def _remove(path: Path, owner: int) -> None:
    if os.getpid() == owner:  # A forked worker shares it with its parent.
        shutil.rmtree(path, ignore_errors=True)
