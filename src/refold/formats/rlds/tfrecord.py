"""TFRecord framing: a length, its checksum, the payload, its checksum. There is no header and no index."""

from __future__ import annotations

import struct
import threading
from collections.abc import Sequence
from contextlib import suppress
from itertools import pairwise
from typing import Any, BinaryIO

import numpy as np
from fastcrc import crc32

from refold.errors import DataError, MetadataError
from refold.media.codecs import Bytes
from refold.storage import Location, Ranges
from refold.utils import limits

_HEADER = struct.Struct("<QI")
_FOOTER = struct.Struct("<I")
FRAMING_BYTES = _HEADER.size + _FOOTER.size
RESTORE = "Restore the shard if you have a sound copy. Otherwise `refold run --skip-bad` keeps the whole episodes."
_MOST_SCANS = 16
_RECORDS_A_SCAN = 16
_SCANNED_BYTES = 1 << 20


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
        self._prefetched: dict[int, bytes] = {}
        """By offset, those that were read before the hop got there."""
        self._lock = threading.Lock()

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_lock": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _lock=threading.Lock())

    def read(self, index: int) -> memoryview:
        file = self._file.ranges()
        start, stop = self._find(file, index)
        if index == self._count - 1 and stop < self._size:
            raise MetadataError(
                f"the shard goes on past the {self._count} episodes that dataset_info.json gives it. "
                "Fix its `shardLengths`, or restore the shard.",
                cause="mismatch",
            )
        # numpy asks for huge pages, which makes a fresh buffer of this size several times cheaper to fill.
        # The next header comes along, which saves a bucket's reader a request.
        buffer = np.empty(stop - start, np.uint8).data
        buffer = buffer[: file.read_into(start + _HEADER.size, buffer)].toreadonly()
        record, following = buffer[: stop - start - _HEADER.size], buffer[stop - start - _HEADER.size :]
        if stop == self._offsets[-1]:
            self._prefetched[stop] = bytes(following)
        payload = record[: -_FOOTER.size]
        if _FOOTER.pack(masked_crc([payload])) != record[-_FOOTER.size :]:
            raise DataError(f"the record's checksum is wrong, so its bytes are damaged. {RESTORE}", cause="checksum")
        return payload

    def payload_offset(self, index: int) -> int | None:
        """Of a record that has been read."""
        return self._offsets[index] + _HEADER.size

    def index_files(self) -> None:
        with suppress(DataError):  # Whoever reads that far will be told.
            self._find(self._file.ranges(), self._count - 1)

    def _find(self, file: Ranges, index: int) -> list[int]:
        with self._lock:
            hops = index + 2 - len(self._offsets)
            if self._file.is_remote and hops >= 2 * _RECORDS_A_SCAN:
                scans = min(_MOST_SCANS, hops // _RECORDS_A_SCAN)
                self._prefetch_headers(file, scans, until=self._size * (index + 1) // self._count)
            while len(self._offsets) < index + 2:
                self._offsets.append(self._end_of_next_record(file))
        return self._offsets[index : index + 2]

    def _prefetch_headers(self, file: Ranges, scans: int, until: int) -> None:
        """Read the headers of several stretches at once, since each hop through a bucket waits for a reply.

        A scan starts at whatever looks like a header. If it is wrong, the true hop just never asks for its finds.
        """

        def follow(stretch: tuple[int, int]) -> None:
            position = _first_header(file, *stretch)
            while position < stretch[1] and _is_header(header := file.read(position, _HEADER.size)):
                self._prefetched[position] = header
                position += FRAMING_BYTES + _HEADER.unpack(header)[0]

        edges = np.linspace(self._offsets[-1], max(until, self._offsets[-1]), scans + 1).astype(np.int64).tolist()
        list(self._file.each(follow, pairwise(edges)))

    def _end_of_next_record(self, file: Ranges) -> int:
        start, whole = self._offsets[-1], len(self._offsets) - 1
        header = self._prefetched.pop(start, None) or file.read(start, _HEADER.size)
        if len(header) == _HEADER.size:
            if not _is_header(header):
                reason = "it is a Git LFS pointer" if header.startswith(b"version http") else "it is damaged"
                raise DataError(
                    f"the length checksum at byte {start} of the shard is wrong: {reason}. {RESTORE}", cause="checksum"
                )
            size, _ = _HEADER.unpack(header)
            check_record_size(size)
            if start + FRAMING_BYTES + size <= self._size:
                return int(start + FRAMING_BYTES + size)
        raise DataError(f"the shard is truncated: it holds {whole} whole episodes of {self._count}. {RESTORE}")


def _is_header(data: bytes) -> bool:
    return len(data) == _HEADER.size and _HEADER.unpack(data)[1] == masked_crc([data[:8]])


def _first_header(file: Ranges, start: int, stop: int) -> int:
    """`stop` if there is none."""
    for position in range(start, stop, _SCANNED_BYTES):
        data = file.read(position, min(_SCANNED_BYTES, stop - position) + _HEADER.size)
        octets = np.frombuffer(data, np.uint8)
        # The upper half of a length is zero, and an Example starts with the tag of its features.
        tags = np.flatnonzero(octets[_HEADER.size :] == 0x0A)
        for found in tags[~(octets[tags[:, None] + np.arange(4, 8)]).any(axis=1)].tolist():
            if _is_header(data[found : found + _HEADER.size]):
                return int(position + found)
    return stop
