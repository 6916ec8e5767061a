"""`tf.train.Example` on the wire, as views into the record.

A protobuf library would copy every image in and out while holding the GIL, and would tie refold to a version
that trainers may not have. The message has only three levels, so it is walked here.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from refold.data.values import Array
from refold.errors import DataError
from refold.media.codecs import Bytes

BYTES, FLOATS, INTS = 1, 2, 3
LIST_NAMES = {BYTES: "bytes", FLOATS: "float", INTS: "int64"}
_VARINT, _FIXED64, _SIZED, _FIXED32 = 0, 1, 2, 5
_BLOCK = 1 << 20


class Feature(NamedTuple):
    """One list of an Example. `kind` is None for an empty one that does not say."""

    kind: int | None
    body: Sequence[Bytes]
    """The list message, in pieces."""


def _malformed() -> DataError:
    return DataError("the record is not a tf.train.Example. Check that this is an RLDS shard.")


def _fields(view: memoryview) -> Iterator[tuple[int, memoryview]]:
    """The number and the bytes of each field of a message."""
    position, end = 0, len(view)
    try:
        while position < end:
            tag, start = _read_varint(view, position)
            wire_type = tag & 7
            if wire_type == _SIZED:
                size, start = _read_varint(view, start)
                position = start + size
            elif wire_type == _VARINT:
                position = _read_varint(view, start)[1]
            else:
                position = start + {_FIXED32: 4, _FIXED64: 8}[wire_type]
            if position > end:
                raise _malformed()
            yield tag >> 3, view[start:position]
    except (IndexError, KeyError):
        raise _malformed() from None


def field_ends(view: memoryview) -> list[int]:
    """Where each string of a bytes list ends."""
    ends = [0]
    while ends[-1] < len(view):
        size, start = _read_varint(view, ends[-1] + 1)
        ends.append(start + size)
    return ends[1:]


def _read_varint(view: memoryview, position: int) -> tuple[int, int]:
    value = view[position]
    if value < 0x80:
        return value, position + 1
    value &= 0x7F
    for length in range(1, 10):
        byte = view[position + length]
        value |= (byte & 0x7F) << (7 * length)
        if byte < 0x80:
            return value, position + length + 1
    raise _malformed()


def parse_example(record: memoryview) -> dict[str, Feature]:
    features = {}
    entries = (entry for n, whole in _fields(record) if n == 1 for m, entry in _fields(whole) if m == 1)
    for entry in entries:
        key, feature = "", Feature(None, [])
        for number, content in _fields(entry):
            if number == 1:
                key = str(content, "utf-8", "surrogateescape")
            elif number == 2:
                for kind, body in _fields(content):
                    if kind in LIST_NAMES:
                        feature = Feature(kind, [*feature.body, body] if kind == feature.kind else [body])
        features[key] = feature
    return features


def values_of(feature: Feature) -> list[memoryview]:
    """The strings of a bytes list, or the runs of packed numbers of another."""
    return [value for body in feature.body for number, value in _fields(memoryview(body)) if number == 1]


def packed(feature: Feature) -> Array:
    """The bytes of a list of numbers. Unpacked lists, which protobuf also allows, give the same."""
    runs = values_of(feature)
    return np.frombuffer(runs[0] if len(runs) == 1 else b"".join(runs), np.uint8)


def count_varints(data: Array) -> int:
    if len(data) and data[-1] >= 0x80:
        raise _malformed()
    return sum(int(np.count_nonzero(data[start : start + _BLOCK] < 0x80)) for start in range(0, len(data), _BLOCK))


def varint_offsets(data: Array, every: int) -> Array:
    """Where each group of `every` varints starts, and where the last ends. Memory stays small."""
    offsets, counted = [np.zeros(1, np.int64)], 0
    for start in range(0, len(data), _BLOCK):
        ends = np.flatnonzero(data[start : start + _BLOCK] < 0x80)
        offsets.append(ends[(every - 1 - counted) % every :: every] + start + 1)
        counted += len(ends)
    return np.concatenate(offsets)


def decode_varints(data: Array) -> Array:
    ends = np.flatnonzero(data < 0x80)
    # From each number's last byte backwards, since that one is the most significant.
    values = data[ends].astype(np.uint64)
    if len(ends) < len(data):
        lengths = np.diff(ends, prepend=-1)
        if lengths.max(initial=0) > 10:
            raise _malformed()
        for back in range(1, lengths.max(initial=0)):
            longer = (values << np.uint64(7)) | (data.take(ends - back, mode="clip") & 0x7F)
            values = np.where(lengths > back, longer, values)
    return values.view(np.int64)


def encode_varints(numbers: Array) -> bytes:
    values = np.asarray(numbers).astype(np.int64).ravel().view(np.uint64)
    longest = max(1, -(-int(values.max(initial=0)).bit_length() // 7))
    groups = np.empty((len(values), longest), np.uint8)
    used = np.empty(groups.shape, bool)
    for position in range(longest):
        used[:, position] = True if position == 0 else values != 0
        rest = values >> np.uint64(7)
        groups[:, position] = (values.astype(np.uint8) & 0x7F) | ((rest != 0).view(np.uint8) << 7)
        values = rest
    return groups[used].tobytes()


def sized(number: int, pieces: Sequence[Bytes]) -> list[Bytes]:
    """The pieces as one length-delimited field."""
    size = sum(len(piece) for piece in pieces)
    prefix = bytearray([number << 3 | _SIZED])
    while size >= 0x80:
        prefix.append(size & 0x7F | 0x80)
        size >>= 7
    prefix.append(size)
    return [bytes(prefix), *pieces]


def make_feature(kind: int, values: Sequence[Bytes]) -> Feature:
    """From strings, or from runs of packed numbers."""
    if kind == BYTES:
        return Feature(kind, [piece for value in values for piece in sized(1, [value])])
    return Feature(kind, sized(1, values) if any(len(run) for run in values) else [])


def serialize_example(features: Mapping[str, Feature]) -> list[Bytes]:
    """The record in pieces, with its keys sorted so that equal episodes give equal bytes."""
    entries: list[Bytes] = []
    for key, (kind, body) in sorted(features.items()):
        name = sized(1, [key.encode(errors="surrogateescape")])
        entries += sized(1, name + sized(2, [] if kind is None else sized(kind, body)))
    return sized(1, entries)
