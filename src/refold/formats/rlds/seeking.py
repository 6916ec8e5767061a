"""Columns that read single frames from a shard through its index, and never the whole record."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from refold.data.column import Column, Reading
from refold.data.field import Field
from refold.data.schema import Schema
from refold.data.values import Array, Frames, box, concatenate
from refold.errors import DataError, located
from refold.formats.rlds import example
from refold.formats.rlds.decode import RecordColumn
from refold.formats.rlds.example import BYTES, FLOATS, Feature
from refold.formats.rlds.index import ABSENT, has_separate_frames, slots
from refold.formats.rlds.layout import Leaf
from refold.media.codecs import EncodedImage
from refold.storage import Ranges


class Seeker:
    """What is the same for every episode of a dataset, worked out once: a shuffled loader opens one per sample."""

    def __init__(self, leaves: Sequence[Leaf], schema: Schema) -> None:
        positions: dict[str, dict[str, int]] = {leaf.key: {} for leaf in leaves}
        for position, (leaf, suffix) in enumerate(slots(leaves)):
            positions[leaf.key][suffix] = position
        self._leaves = [_IndexedLeaf(leaf, schema[leaf.key], positions[leaf.key]) for leaf in leaves]

    def columns(self, file: Ranges, lists: Array, offsets: Array) -> dict[str, Column]:
        entries = lists.tolist()
        return {indexed.field.key: indexed.column(indexed, file, entries, offsets) for indexed in self._leaves}


class _IndexedLeaf:
    def __init__(self, leaf: Leaf, field: Field, positions: Mapping[str, int]) -> None:
        self.leaf, self.field, self.positions = leaf, field, positions
        self.frame_bytes = field.nominal_bytes
        self.column = _FrameColumn if has_separate_frames(leaf) else _WholeColumn
        self.shape = field.fixed_shape


class _IndexedColumn(Column):
    def __init__(self, indexed: _IndexedLeaf, file: Ranges, entries: list[list[int]], offsets: Array) -> None:
        self._indexed, self._file, self._entries, self._offsets = indexed, file, entries, offsets
        self.frame_bytes = indexed.frame_bytes
        self.is_constant = not indexed.leaf.in_steps

    def _bytes(self, start: int, size: int) -> bytes:
        data = self._file.read(start, size)
        if len(data) < size:
            raise DataError("the shard has been cut short since it was indexed. Restore it.")
        return data


class _WholeColumn(_IndexedColumn):
    """An episode-level value, or nested lists."""

    _column: RecordColumn | None = None

    def read(self, frames: Frames, reading: Reading) -> Array:
        if self._column is None:
            lists = ((suffix, self._entries[position]) for suffix, position in self._indexed.positions.items())
            features = {
                suffix: Feature(kind or None, [self._bytes(start, size)] if size else [])
                for suffix, (kind, start, size, _, _) in lists
                if kind != ABSENT
            }
            self._column = RecordColumn(self._indexed.leaf, self._indexed.field, features)
        return self._column.read(frames, reading)


class _FrameColumn(_IndexedColumn):
    def read(self, frames: Frames, reading: Reading) -> Array:
        if not len(frames):
            return box([])
        return concatenate([self._read_run(start, stop) for start, stop in _runs(frames)], self._indexed.field)

    def _read_run(self, first: int, stop: int) -> Array:
        indexed, count = self._indexed, stop - first
        storage, field = indexed.leaf.storage, indexed.field
        kind, _, _, start, step = self._entries[indexed.positions[""]]
        begin, end = (
            (first * step, stop * step) if step >= 0 else self._offsets[[first - step - 1, stop - step - 1]].tolist()
        )
        data = self._bytes(start + begin, end - begin)
        if kind == FLOATS:
            return np.frombuffer(data, "<f4").astype(storage.dtype, copy=False).reshape(count, *indexed.shape)
        if kind != BYTES:
            numbers = np.frombuffer(data, np.uint8)
            numbers = numbers if data.isascii() else example.decode_varints(numbers)
            return numbers.astype(storage.dtype).reshape(count, *indexed.shape)
        feature = Feature(BYTES, [data])
        if storage.form == "image":
            blobs = enumerate(example.values_of(feature), first)
            return box(EncodedImage(blob, field, frame) if len(blob) else None for frame, blob in blobs)
        if storage.dtype == "string" and not storage.shape:
            return box(str(blob, "utf-8", "surrogateescape") for blob in example.values_of(feature))
        with located(frame=first):
            return RecordColumn(indexed.leaf, field, {"": feature}).read(np.arange(count), Reading())


def _runs(frames: Frames) -> Iterator[tuple[int, int]]:
    first, *rest = frames.tolist()
    stop = first + 1
    for frame in rest:
        if frame != stop:
            yield first, stop
            first = frame
        stop = frame + 1
    yield first, stop
