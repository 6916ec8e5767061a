"""The arrays of HDF5 and Zarr as fields and columns."""

from __future__ import annotations

import json
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterator
from typing import Any

import numpy as np

from refold.data.column import ArrayColumn, Column, Reading, as_slice
from refold.data.field import Field, describe_shape, shape_fits
from refold.data.kinds import infer_kind
from refold.data.values import Array, Frames, box
from refold.errors import DataError, located
from refold.media.codecs import EncodedImage, SwappedImage, check_pixel_limit, sniff_format, sniff_picture
from refold.utils import limits
from refold.utils.lru import SizedCache

_BLOCK_BYTES = 256 << 10
_LARGEST_BLOCK_BYTES = 96 << 20
BLOCKS: SizedCache[Array] = SizedCache(192 << 20, lambda block: max(block.nbytes, _BLOCK_BYTES))
"""Rows that cost as much to read alone as with their neighbours. All readers of a process share it."""


class StoredArray(ABC):
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    """Objects are bytes, strings, or arrays of varying length."""
    rows_together = 1
    """So many are compressed as one."""
    identity: Hashable = None
    """Equal for the same rows of the same file."""

    @abstractmethod
    def read(self, start: int, stop: int) -> Array:
        """These rows, or for an array without axes its value."""

    @property
    def row_bytes(self) -> int:
        return math.prod(self.shape[1:]) * self.dtype.itemsize

    def whole(self) -> Array:
        if math.prod(self.shape) * self.dtype.itemsize > limits.METADATA_BYTES:
            raise DataError(f"it is not per frame, and past the limit of {limits.METADATA_BYTES >> 20} MiB for that.")
        return self.read(0, self.shape[0] if self.shape else 0)


class Value(StoredArray):
    """An attribute, or an entry of a JSON file beside the arrays."""

    def __init__(self, value: Any) -> None:
        is_plain = not isinstance(value, dict | list | None) and not (isinstance(value, int) and abs(value) >> 63)
        self._values = np.asarray(value if is_plain else json.dumps(value, ensure_ascii=False))
        self.shape, self.dtype, self.identity = self._values.shape, self._values.dtype, object()

    def read(self, start: int, stop: int) -> Array:
        return self._values[start:stop] if self.shape else self._values


class Row(StoredArray):
    def __init__(self, array: StoredArray, row: int) -> None:
        self._array, self._row, self.shape, self.dtype = array, row, array.shape[1:], array.dtype

    def read(self, start: int, stop: int) -> Array:
        values = rows_of(self._array, np.array([self._row]))[0, ...]
        return values[start:stop] if self.shape else values


def can_read(dtype: np.dtype[Any]) -> bool:
    return dtype.kind in "SUOV" or (dtype.kind in "biuf" and dtype.itemsize <= 8)


def rows_of(array: StoredArray, rows: Frames) -> Array:
    size, together = array.row_bytes, array.rows_together
    if size > limits.RECORD_BYTES:
        raise DataError(f"one frame of it is past the limit of {limits.RECORD_BYTES >> 30} GiB.")
    if not len(rows):
        return np.empty((0, *array.shape[1:]), array.dtype)
    if together == 1 and (size > _BLOCK_BYTES // 16 or array.dtype.hasobject):
        if run := as_slice(rows):
            return array.read(run.start, run.stop)
        return np.concatenate([array.read(row, row + 1) for row in rows.tolist()])
    step = together * max(1, _BLOCK_BYTES // max(1, size * together))
    step = max(1, min(step, _LARGEST_BLOCK_BYTES // max(1, size)))
    values, numbers = np.empty((len(rows), *array.shape[1:]), array.dtype), rows // step
    for number in np.unique(numbers).tolist():
        start, stop = number * step, min((number + 1) * step, array.shape[0])
        block = BLOCKS.get((array.identity, start), lambda: array.read(start, stop))  # noqa: B023
        within = rows[places := np.flatnonzero(numbers == number)] - start
        values[as_slice(places) or places] = block[as_slice(within) or within]
    return values


def _raw(cell: bytes | Array | np.void) -> bytes:
    return cell if isinstance(cell, bytes) else cell.tobytes()


def _as_bytes(cell: Any) -> bytes | None:
    """The file that a cell may hold. Recorders pad it with zeros, in which neither JPEG nor PNG ends."""
    if isinstance(cell, np.ndarray) and (cell.dtype != np.uint8 or cell.ndim != 1):
        return None
    return _raw(cell).rstrip(b"\0") if isinstance(cell, bytes | np.ndarray | np.void) else None


def _text(cell: Any) -> str:
    return _raw(cell).decode(errors="surrogateescape") if isinstance(cell, bytes | np.void) else str(cell)


def field_of(key: str, array: StoredArray, *, per_frame: bool) -> Field:
    shape, dtype = array.shape[per_frame:], array.dtype
    may_be_file = (dtype.kind in "SOV" and not shape) or (dtype == np.uint8 and len(shape) == 1 and shape[0] > 64)
    first = None
    if (may_be_file or dtype.hasobject) and 0 not in array.shape:
        values = rows_of(array, np.zeros(1, np.int64))[0, ...] if per_frame else array.whole()
        first = values if dtype == np.uint8 else values.flat[0]
    data = _as_bytes(first) if may_be_file else None
    if data and sniff_format(data) and (found := sniff_picture(data)):
        return Field(key, infer_kind(key, *found[:2], stored_as_image=True), *found)
    if isinstance(first, np.ndarray) and dtype.hasobject:
        return Field(key, dtype=first.dtype.name, shape=(*shape, None))
    if dtype.kind in "SUOV":
        return Field(key, "text", "string", () if shape == (1,) else shape)
    is_camera = dtype == np.uint8 and len(shape) == 3 and shape[2] == 3 and "depth" not in key.lower()
    kind = infer_kind(key, dtype.name, shape)
    field = Field(key, "image" if is_camera and kind == "array" else kind, dtype.name, shape)
    if field.is_picture:
        check_pixel_limit(field.size or (0, 0))
    return field


def _elements(values: Array, field: Field, is_swapped: bool, frames: list[Any]) -> Array:
    """`values` has a row for each element."""
    if field.encoding or is_swapped:
        files, image = zip(map(_as_bytes, values), frames, strict=True), SwappedImage if is_swapped else EncodedImage
        return box(image(data, field, frame) if data else None for data, frame in files)
    if not field.is_numeric:
        texts = box(map(_text, values.flat), values.shape)
        return box(texts.tolist()) if field.shape else texts.reshape(len(values))
    if values.dtype.hasobject:
        return box(_stacked(row, field) for row in values)
    values = _cast(values, field)
    return box(values) if field.is_ragged or field.is_picture else values


def _stacked(row: Any, field: Field) -> Array:
    try:
        return _cast(np.array(row.tolist(), field.dtype) if row.dtype.hasobject else row, field)
    except ValueError:
        raise DataError("the lists within one frame differ in length. Leave it out with `--read skip=KEY`.") from None


def _cast(values: Array, field: Field) -> Array:
    with np.errstate(all="ignore"):
        cast = values.astype(field.dtype, copy=False)
        if values.dtype.name != field.dtype and not np.array_equal(cast.astype(values.dtype), values, equal_nan=True):
            raise DataError(
                f"it holds {values.dtype.name} values that the other episodes' {field.dtype} cannot. "
                "Pass `--read survey=all` to find a type for all of them.",
                cause="mismatch",
            )
    return cast


def require_layout(array: StoredArray, field: Field, *, is_encoded: bool) -> None:
    shape, kind = array.shape[not field.per_episode :], array.dtype.kind
    if is_encoded:
        fits = (kind in "SOV" and not shape) or (array.dtype == np.uint8 and len(shape) == 1)
    elif not field.is_numeric:
        fits = kind in "SUOV" and (shape_fits(shape, field.shape) or (shape, field.shape) == ((1,), ()))
    else:
        fits = shape_fits((*shape, 0) if kind == "O" else shape, field.shape) and kind in "biufO"
    if not fits:
        raise DataError(
            f"it is {array.dtype.name} {describe_shape(shape)}, but in other episodes {field.describe()}. "
            "Drop it, or leave that episode out.",
            cause="mismatch",
        )


class StoredRows(Column):
    """`open_array` is called when frames are first read, so an array that nobody asks for may be missing."""

    def __init__(
        self, open_array: Callable[[], StoredArray], field: Field, first: int, is_swapped: bool, place: Any
    ) -> None:
        self._open_array, self._field, self._first, self._is_swapped = open_array, field, first, is_swapped
        self._place = located(**place, field=field.key)
        self._array: StoredArray | None = None
        self.frame_bytes, self.is_constant = field.nominal_bytes, field.per_episode

    def read(self, frames: Frames, reading: Reading) -> Array:
        field = self._field
        with self._place:
            if self._array is None:
                array = self._open_array()
                require_layout(array, field, is_encoded=bool(field.encoding) or self._is_swapped)
                self._array = array
            if field.per_episode:
                value = _elements(self._array.whole()[None], field, self._is_swapped, [None])
                return ArrayColumn(value, is_constant=True).read(frames, reading)
            return _elements(rows_of(self._array, frames + self._first), field, self._is_swapped, frames.tolist())


def common_field(fields: Iterator[Field]) -> Field:
    """One that holds them all, as far as they are of one sort. The others fail when they are read."""
    common = next(fields)
    for field in fields:
        if (field.is_numeric, field.encoding is None, len(field.shape)) == (
            common.is_numeric,
            common.encoding is None,
            len(common.shape),
        ):
            shape = [ours if ours == theirs else None for ours, theirs in zip(common.shape, field.shape, strict=True)]
            dtype = np.result_type(common.dtype, field.dtype).name if field.is_numeric else "string"
            # A vector of another width is a fault of its episode, but the sizes of pictures and lists may vary.
            may_vary = field.per_episode or field.is_picture or len(field.shape) > 1
            common = common.replace(dtype=dtype, shape=shape if may_vary else common.shape)
    return common
