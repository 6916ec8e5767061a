"""TFRecord framing: a length, its checksum, the payload, its checksum. There is no header and no index."""

from __future__ import annotations

import struct
import threading
from collections.abc import Sequence
from typing import BinaryIO

import numpy as np
from fastcrc import crc32

from refold.data import limits
from refold.data.errors import DataError, MetadataError
from refold.data.storage import Location
from refold.media.codecs import Bytes

_HEADER = struct.Struct("<QI")
_FOOTER = struct.Struct("<I")
FRAMING_BYTES = _HEADER.size + _FOOTER.size
RESTORE = "Copy or download this shard again."


def masked_crc(pieces: Sequence[Bytes]) -> int:
    crc = 0
    for piece in pieces:
        crc = crc32.iscsi(piece, crc)
    return (((crc >> 15) | (crc << 17)) + 0xA282EAD8) & 0xFFFFFFFF


def check_record_size(size: int) -> None:
    if size >= limits.RECORD_BYTES:
        raise DataError(
            f"a record of {size} bytes is past the limit of {limits.RECORD_BYTES >> 30} GiB. "
            "Store the episode in smaller pictures, or in parts."
        )


def write_record(file: BinaryIO, pieces: Sequence[Bytes]) -> int:
    """Write the pieces as one record without joining them. Returns the size of the payload."""
    size = sum(len(piece) for piece in pieces)
    check_record_size(size)
    file.write(_HEADER.pack(size, masked_crc([size.to_bytes(8, "little")])))
    file.writelines(pieces)
    file.write(_FOOTER.pack(masked_crc(pieces)))
    return size


class TFRecordShard:
    """Random access to records. Their offsets are found by hopping from header to header, as far as needed."""

    def __init__(self, file: Location, size: int, count: int) -> None:
        self._file = file
        self._size = size
        self._count = count
        self._offsets = [0]
        self._lock = threading.Lock()

    def read(self, index: int) -> memoryview:
        with self._file.open() as file:
            with self._lock:
                while len(self._offsets) < index + 2:
                    self._offsets.append(self._end_of_next_record(file))
            start, stop = self._offsets[index : index + 2]
            if index == self._count - 1 and stop < self._size:
                raise MetadataError(
                    f"the shard goes on past the {self._count} episodes that dataset_info.json gives it. "
                    "Mend its `shardLengths`, or restore the shard.",
                    cause="mismatch",
                )
            file.seek(start + _HEADER.size)
            # numpy asks for huge pages, which makes a fresh buffer of this size several times cheaper to fill.
            record = np.empty(stop - start - _HEADER.size, np.uint8).data
            record = record[: file.readinto(record)].toreadonly()  # type: ignore[attr-defined]
        payload = record[: -_FOOTER.size]
        if _FOOTER.pack(masked_crc([payload])) != record[-_FOOTER.size :]:
            raise DataError(f"the record's checksum is wrong, so its bytes are damaged. {RESTORE}", cause="checksum")
        return payload

    def payload_offset(self, index: int) -> int | None:
        """Of a record that has been read."""
        return self._offsets[index] + _HEADER.size

    def _end_of_next_record(self, file: BinaryIO) -> int:
        start, whole = self._offsets[-1], len(self._offsets) - 1
        file.seek(start)
        header = file.read(_HEADER.size)
        if len(header) == _HEADER.size:
            size, crc = _HEADER.unpack(header)
            if crc != masked_crc([header[:8]]):
                reason = "it is a Git LFS pointer" if header.startswith(b"version http") else "it is damaged"
                raise DataError(
                    f"the length checksum at byte {start} of the shard is wrong: {reason}. {RESTORE}", cause="checksum"
                )
            check_record_size(size)
            if start + FRAMING_BYTES + size <= self._size:
                return int(start + FRAMING_BYTES + size)
        raise DataError(f"the shard is truncated: it holds {whole} whole episodes of {self._count}. {RESTORE}")
