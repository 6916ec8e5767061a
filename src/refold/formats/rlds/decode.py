"""A record's lists as lazy columns."""

from __future__ import annotations

import math
import zlib
from collections.abc import Mapping
from functools import cached_property
from typing import Any

import numpy as np

from refold.data.column import Column, Reading, as_slice
from refold.data.field import Field, describe_shape, shape_fits
from refold.data.values import Array, Frames, box, dense, resolve
from refold.errors import DataError, UsageError, located
from refold.formats.rlds import example
from refold.formats.rlds.example import BYTES, FLOATS, LIST_NAMES, Feature
from refold.formats.rlds.layout import Leaf
from refold.media.codecs import EncodedImage
from refold.utils import limits


def _mismatch(found: str) -> DataError:
    return DataError(f"{found}. The record does not match features.json.", cause="mismatch")


class RecordColumn(Column):
    """One leaf of one record. `features` are its lists by suffix, which a writer may copy as they are."""

    def __init__(self, leaf: Leaf, field: Field, features: Mapping[str, Feature]) -> None:
        self.storage = leaf.storage
        self.field = field
        self.features = features
        self.is_constant = not leaf.in_steps
        self.is_absent = leaf.is_optional and not any(feature.body for feature in features.values())
        self.frame_bytes = field.nominal_bytes
        self._stream = next(iter(self.storage.streams))
        self._width = math.prod(side for side in self.storage.shape if side is not None)

    def count(self) -> int | None:
        """The number of frames, or None where the lists cannot tell. It checks them against the schema."""
        storage = self.storage
        if storage.form == "opaque" or self.is_absent:
            return None
        for suffix, kind in storage.suffixes.items():
            if suffix not in self.features:
                raise _mismatch("the record lacks this field")
            if self.features[suffix].kind not in (kind, None) and self.features[suffix].body:
                found = LIST_NAMES[self.features[suffix].kind or kind]
                raise _mismatch(f"it is stored as a {found} list, not as {LIST_NAMES[kind]}")
        count = self._item_count
        for offsets in reversed(self._offsets):
            if count is not None and (offsets[-1] != count or (np.diff(offsets) < 0).any()):
                raise _mismatch(f"its row lengths add up to {offsets[-1]}, but it has {count} rows")
            count = len(offsets) - 1
        if self.is_constant and count not in (1, None):
            raise _mismatch(f"it has {count} values, but an episode has one")
        return None if self.is_constant else count

    @cached_property
    def _values(self) -> Feature:
        return self.features[self.storage.values_suffix(self._stream)]

    @cached_property
    def blobs(self) -> list[memoryview]:
        return example.values_of(self._values)

    @cached_property
    def _packed(self) -> Array:
        return example.packed(self._values)

    @cached_property
    def _item_count(self) -> int | None:
        storage, kind = self.storage, self.storage.streams[self._stream]
        if storage.form != "plain":
            return len(self.blobs)
        if kind == BYTES:
            count: float = len(self.blobs)
        else:
            count = len(self._packed) / 4 if kind == FLOATS else example.count_varints(self._packed)
        if count % self._width if self._width else count:
            raise _mismatch(f"its {count:.0f} values do not make rows of {describe_shape(storage.shape)}")
        return 1 if None in storage.shape else int(count // self._width) if self._width else None

    @cached_property
    def _offsets(self) -> list[Array]:
        """For each sequence but the steps, outermost first: where each of its lists starts."""
        lengths = [self._ints(suffix) for suffix in self.storage.lengths_suffixes(self._stream)]
        if self.is_constant and self.storage.lists:
            lengths.insert(0, np.array([len(lengths[0]) if lengths else self._item_count or 0]))
        return [np.concatenate([[0], np.cumsum(counts)]) for counts in lengths]

    def _ints(self, suffix: str) -> Array:
        return example.decode_varints(example.packed(self.features[suffix]))

    def read(self, frames: Frames, reading: Reading) -> Array:
        with located(field=self.field.key):
            if self.storage.form == "opaque":
                raise UsageError("refold can copy this kind of TFDS feature, but cannot decode it. Drop the field.")
            if self.is_absent:
                return box([None] * len(frames))
            rows = np.zeros(1, np.int64) if self.is_constant else frames
            values = box(self._nested(0, row) for row in rows.tolist()) if self._offsets else self._items(rows)
            return np.broadcast_to(values, (len(frames), *values.shape[1:])) if self.is_constant else values

    def _nested(self, level: int, row: int) -> Any:
        rows = np.arange(*self._offsets[level][row : row + 2])
        innermost = level == len(self._offsets) - 1
        values = self._items(rows) if innermost else box(self._nested(level + 1, inner) for inner in rows.tolist())
        stacked = dense(values, self.field.replace(shape=self.field.shape[level + 1 :]))
        return [resolve(value) for value in values] if stacked is None else stacked

    def _items(self, rows: Frames) -> Array:
        form, dtype, shape = self.storage[:3]
        if form == "plain":
            return self._plain_items(rows)
        numbers = rows.tolist()
        if form == "image":
            item = self.field.replace(shape=shape) if self.storage.lists else self.field
            per_frame = not self.is_constant and not self.storage.lists
            blobs = ((self.blobs[row], row if per_frame else None) for row in numbers)
            return box(EncodedImage(blob, item, frame) if len(blob) else None for blob, frame in blobs)
        tensors = box(self._tensor(row) for row in numbers)
        stacked = (
            None if None in shape or self.field.is_picture else dense(tensors, Field("", dtype=dtype, shape=shape))
        )
        return tensors if stacked is None else stacked

    def _plain_items(self, rows: Frames) -> Array:
        dtype, shape = self.storage.dtype, [-1 if side is None else side for side in self.storage.shape]
        whole = -1 in shape
        if dtype == "string":
            width = len(self.blobs) if whole else self._width
            texts = (
                [str(b, "utf-8", "surrogateescape") for b in self.blobs[r * width : (r + 1) * width]] for r in rows
            )
            return box(box(row).reshape(shape).tolist() if shape else row[0] for row in texts)
        if not self._width:
            return np.zeros((len(rows), *np.clip(shape, 0, None)), dtype)
        run = as_slice(rows)
        if self.storage.streams[""] == FLOATS:
            values = self._packed.view("<f4")
            values = values if whole else values.reshape(-1, self._width)[rows if run is None else run]
        elif whole:
            values = example.decode_varints(self._packed)
        else:
            starts = self._varint_starts
            spans = [(run.start, run.stop)] if run else [(row, row + 1) for row in rows]
            values = example.decode_varints(np.concatenate([self._packed[starts[a] : starts[b]] for a, b in spans]))
        with np.errstate(over="ignore"):
            values = values.astype(dtype, copy=False)
        return box([values.reshape(shape)]) if whole else values.reshape(len(rows), *shape)

    @cached_property
    def _varint_starts(self) -> Array:
        return example.varint_offsets(self._packed, self._width)

    @cached_property
    def _shapes(self) -> Array:
        shapes = self._ints(self.storage.values_suffix("/shape"))
        if len(shapes) != len(self.blobs) * len(self.storage.shape) or (shapes < 0).any():
            raise _mismatch("its stored shapes do not match its values")
        return shapes.reshape(-1, len(self.storage.shape))

    def _tensor(self, row: int) -> Array:
        form, dtype, shape = self.storage[:3]
        with located(frame=None if self.is_constant or self.storage.lists else row):
            shape = tuple(self._shapes[row].tolist()) if self.storage.has_shape_stream else shape
            data: bytes | memoryview = self.blobs[row]
            row_bytes = math.prod(side for side in shape if side is not None) * np.dtype(dtype).itemsize
            if form == "zlib":
                data = _inflate(data, limits.RECORD_BYTES if None in shape else min(row_bytes, limits.RECORD_BYTES))
            found = tuple(len(data) // max(1, row_bytes) if side is None else side for side in shape)
            if math.prod(found) * np.dtype(dtype).itemsize != len(data) or not shape_fits(found, self.storage.shape):
                raise _mismatch(f"its {len(data)} bytes are not {dtype} {describe_shape(shape)}")
            return np.frombuffer(data, dtype).reshape(found)


def _inflate(data: bytes | memoryview, most: int) -> bytes:
    inflater = zlib.decompressobj()
    try:
        inflated = inflater.decompress(data, most + 1)
    except zlib.error as error:
        raise DataError(f"its zlib data is corrupt ({error}).") from None
    if len(inflated) > most:
        raise _mismatch(f"its zlib data inflates past the {most} bytes of its declared shape")
    if not inflater.eof:
        raise DataError("its zlib data is cut short.")
    return inflated
