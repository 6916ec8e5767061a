"""The records of an MCAP file."""

from __future__ import annotations

import struct
import zlib
from collections.abc import Callable, Iterator
from typing import Any

from refold.formats.bags.container import Channel, Chunk, Container, Message, corrupt, inflate, require_size

MAGIC = b"\x89MCAP0\r\n"
_FOOTER, _SCHEMA, _CHANNEL, _MESSAGE, _CHUNK, _ATTACHMENT, _METADATA = 2, 3, 4, 5, 6, 9, 12
_RECORD, _MESSAGE_HEAD, _CHUNK_HEAD = struct.Struct("<BQ"), struct.Struct("<H4xq8x"), struct.Struct("<16xQI")
_NAME_BYTES = 4096


class _Cursor:
    def __init__(self, data: Any, position: int = 0) -> None:
        self.data, self.position = data, position

    def number(self, form: str) -> int:
        (number,) = struct.unpack_from(form, self.data, self.position)
        self.position += struct.calcsize(form)
        return int(number)

    def run(self) -> bytes:
        length = self.number("<I")
        self.position += length
        return bytes(self.data[self.position - length : self.position])

    def text(self) -> str:
        return self.run().decode(errors="replace")


class McapFile(Container):
    def messages(self, is_wanted: Callable[[Channel], bool], *, with_data: bool = True) -> Iterator[Message]:
        self._is_wanted, self._count, self._lost = is_wanted, 0, 0
        self._schemas: dict[int, tuple[str, str, bytes]] = {0: ("", "", b"")}
        self._wanted: set[int] = set()
        try:
            yield from self._of_file()
        except (struct.error, KeyError):
            raise corrupt("a record is not as MCAP defines it") from None

    def _of_file(self) -> Iterator[Message]:
        with self.file.open() as file:
            size = file.seek(0, 2)
            file.seek(max(0, size - len(MAGIC)))
            is_closed = size > 2 * len(MAGIC) and file.read() == MAGIC
            position = file.seek(len(MAGIC))
            while position + _RECORD.size <= size:
                opcode, length = _RECORD.unpack(file.read(_RECORD.size))
                start = position + _RECORD.size
                is_cut = start + length > size
                if opcode == _FOOTER and is_closed and not is_cut:
                    return
                if not opcode or (is_cut and (is_closed or opcode != _CHUNK)):
                    break
                if opcode <= _CHUNK or opcode in (_METADATA, _ATTACHMENT):
                    require_size(wanted := min(length, size - start, _NAME_BYTES if opcode == _ATTACHMENT else length))
                    body = memoryview(file.read(wanted))
                    try:
                        yield from (
                            self._of_chunk(body, start, is_cut)
                            if opcode == _CHUNK
                            else self._of_record(opcode, body, None, start)
                        )
                    except struct.error:
                        if not is_cut:
                            raise
                        break
                position = file.seek(min(size, start + length))
        if is_closed:
            raise corrupt(f"there is no record at byte {position:,}")
        self.warn_of_loss(self._lost + size - position, self._count)

    def _of_chunk(self, body: memoryview, start: int, is_cut: bool) -> Iterator[Message]:
        size, checksum = _CHUNK_HEAD.unpack_from(body)
        cursor = _Cursor(body, _CHUNK_HEAD.size)
        compression, length = cursor.text(), cursor.number("<Q")
        data, start = body[cursor.position :][:length], start + cursor.position
        chunk = None
        if compression:
            require_size(size)
            chunk, start = Chunk(start, len(data), compression, size), 0
            data = memoryview(inflate(data, compression, size, is_cut=is_cut))
        if not is_cut and (len(data) != size or (checksum and zlib.crc32(data) != checksum)):
            error = corrupt("a chunk does not match its checksum")
            error.cause = "checksum"
            raise error
        position = 0
        while position + _RECORD.size <= len(data):
            opcode, length = _RECORD.unpack_from(data, position)
            if not opcode or (stop := position + _RECORD.size + length) > len(data):
                break
            yield from self._of_record(opcode, data[stop - length : stop], chunk, start + stop - length)
            position = stop
        if position < len(data) and not is_cut:
            raise corrupt("a chunk is not filled by its records")
        self._lost += len(data) - position if position else len(body) * is_cut

    def _of_record(self, opcode: int, body: memoryview, chunk: Chunk | None, start: int) -> Iterator[Message]:
        if opcode == _MESSAGE:
            number, time = _MESSAGE_HEAD.unpack_from(body)
            channel, skipped = self.channels[number], _MESSAGE_HEAD.size
            self._count += 1
            if number in self._wanted:
                yield channel, time, body[skipped:], (chunk, start + skipped, len(body) - skipped)
            return
        cursor = _Cursor(body)
        if opcode == _SCHEMA:
            number = cursor.number("<H")
            self._schemas[number] = cursor.text(), cursor.text(), cursor.run()
        elif opcode == _CHANNEL:
            number, (name, language, definition) = cursor.number("<H"), self._schemas[cursor.number("<H")]
            self.channels[number] = Channel(cursor.text(), name, cursor.text(), language, definition)
            self._wanted.update([number] * self._is_wanted(self.channels[number]))
        elif opcode == _METADATA:
            entries, pairs = self.metadata.setdefault(cursor.text(), {}), _Cursor(cursor.run())
            while pairs.position < len(pairs.data):
                name = pairs.text()
                entries[name] = pairs.text()
        elif opcode == _ATTACHMENT:
            self.attachments.append(_Cursor(body, 16).text())
