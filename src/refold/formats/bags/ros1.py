"""The records of a ROS 1 bag."""

from __future__ import annotations

import io
import struct
from collections.abc import Callable, Iterator
from typing import Any, BinaryIO

from refold.formats.bags.container import Channel, Chunk, Container, Message, corrupt, inflate, require_size
from refold.utils import limits

MAGIC = b"#ROSBAG V2.0\n"
_MESSAGE, _BAG_HEADER, _CHUNK, _CONNECTION = b"\2", b"\3", b"\5", b"\7"
_LONGEST_HEADER = 1 << 20


def _fields(data: bytes) -> dict[bytes, bytes]:
    fields, position = {}, 0
    while position < len(data):
        stop = position + 4 + struct.unpack_from("<I", data, position)[0]
        name, _, fields[name] = data[position + 4 : stop].partition(b"=")
        position = stop
    return fields


def _number(field: bytes) -> int:
    return int.from_bytes(field, "little")


def _header(file: BinaryIO, size: int) -> tuple[dict[bytes, bytes], int] | None:
    """A record's fields, and the length of the data that follows. None where no whole header is left."""
    length = _number(file.read(4))
    if not 0 < length <= min(_LONGEST_HEADER, size - file.tell() - 4):
        return None
    return _fields(file.read(length)), _number(file.read(4))


class Ros1File(Container):
    def messages(self, is_wanted: Callable[[Channel], bool], *, with_data: bool = True) -> Iterator[Message]:
        self._is_wanted, self._count, self._index = is_wanted, 0, 0
        with self.file.open() as file:
            size = file.seek(0, 2)
            file.seek(len(MAGIC))
            try:
                lost = yield from self._records(file, size, None)
            except (struct.error, KeyError):
                raise corrupt("a record is not as ROS defines it") from None
        if not self._index or self._index > size:
            self.warn_of_loss(lost, self._count)
        elif size - lost < self._index:
            raise corrupt(f"there is no record at byte {size - lost:,}")

    def _records(self, file: BinaryIO, size: int, chunk: Chunk | None) -> Any:
        """Yields the messages, and returns how many bytes at the end are no whole record."""
        position = file.tell()
        while header := _header(file, size):
            (fields, length), start = header, file.tell()
            opcode, compression = fields[b"op"], fields.get(b"compression", b"").decode(errors="replace")
            if opcode == _CHUNK and chunk is None and compression == "none":
                length = 0  # Its records follow, and are read like any others.
            elif opcode == _CHUNK and chunk is None:
                # A recorder fills in the lengths when it closes the chunk.
                is_cut = not length or start + length > size
                inner = Chunk(
                    start,
                    size - start if is_cut else length,
                    compression,
                    _number(fields[b"size"]) or limits.RECORD_BYTES,
                )
                require_size(max(inner.size, inner.length))
                data = inflate(file.read(inner.length), compression, inner.size, is_cut=is_cut)
                left = yield from self._records(io.BytesIO(data), len(data), inner)
                if is_cut:
                    return left if left < len(data) else inner.length
                if left or len(data) != inner.size:
                    raise corrupt(f"the chunk at byte {position:,} is not filled by its records")
            elif start + length > size:
                break
            elif opcode == _MESSAGE:
                channel, (seconds, nanoseconds) = (
                    self.channels[_number(fields[b"conn"])],
                    struct.unpack("<II", fields[b"time"]),
                )
                self._count += 1
                if self._is_wanted(channel):
                    require_size(length)
                    yield channel, seconds * 10**9 + nanoseconds, file.read(length), (chunk, start, length)
            elif opcode == _CONNECTION:
                about, topic = (
                    _fields(file.read(min(length, limits.METADATA_BYTES))),
                    fields[b"topic"].decode(errors="replace"),
                )
                name, definition = about[b"type"].decode(errors="replace"), about[b"message_definition"]
                self.channels[_number(fields[b"conn"])] = Channel(topic, name, "ros1", "ros1msg", definition)
            elif opcode == _BAG_HEADER:
                self._index = _number(fields[b"index_pos"])
            position = file.seek(start + length)
        return size - position
