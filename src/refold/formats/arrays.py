"""From the values that users give for an episode to fields and columns."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from fnmatch import fnmatchcase
from typing import Any

import numpy as np

from refold.data.column import ArrayColumn, Column, Reading, as_slice
from refold.data.episode import Episode
from refold.data.field import EPISODE_PREFIX, Field, describe_shape, shape_fits
from refold.data.kinds import attach_cameras, attach_rows, infer_kind
from refold.data.schema import Schema
from refold.data.values import Array, Frames, box
from refold.errors import DataError, RefoldError, UsageError, describe_exception, located
from refold.media.codecs import EncodedImage, image_size, sniff_format
from refold.transforms.keys.declare import Declare, declare
from refold.transforms.options import parse_options

# What a cached column counts as at least, so that neither tiny episodes nor open files pile up.
_COLUMN_BYTES, _OPEN_FILE_BYTES = 16 << 10, 512 << 10


@contextmanager
def as_data_error(**place: Any) -> Iterator[None]:
    """Whatever a user's sequence or array raises is a fault of that episode, so it is named and can be skipped."""
    with located(**place):
        try:
            yield
        except Exception as error:
            # An OSError with a number is failing storage. h5py raises one without for a damaged file.
            if isinstance(error, RefoldError | MemoryError | Warning) or getattr(error, "errno", None):
                raise
            raise DataError(f"it cannot be read. {describe_exception(error)}", cause="undecodable") from error


def flatten(episode: Any) -> dict[str, Any]:
    """Each value as an array, a lazy array, a string, JPEG bytes, None, or a list of these."""
    if not hasattr(episode, "keys"):
        raise UsageError(f"an episode is a dict of arrays, not a {type(episode).__name__}. Give a list of such dicts.")
    values = {}
    for key, value in _leaves(episode, ""):
        with located(field=key):
            if key in values:
                raise DataError("it is given twice, once within a dict. Remove one.")
            values[key] = _plain(value, may_be_lazy=not key.startswith(EPISODE_PREFIX))
    return values


def _leaves(group: Any, prefix: str) -> Iterator[tuple[str, Any]]:
    for name in group.keys():  # noqa: SIM118 (h5py's and Zarr's groups, and data frames)
        value, key = group[name], f"{prefix}{name}"
        yield from (
            _leaves(value, f"{key}/") if hasattr(value, "keys") and not hasattr(value, "dtype") else [(key, value)]
        )


def _plain(value: Any, may_be_lazy: bool = False) -> Any:
    if isinstance(value, bytes) and sniff_format(value) != "jpeg":
        try:
            return value.decode()
        except UnicodeDecodeError:
            raise DataError("its bytes are neither UTF-8 text nor JPEG. Decode them into an array.") from None
    if value is None or isinstance(value, str | bytes):
        return str(value) if isinstance(value, str) else value
    if isinstance(value, list | tuple):
        items = [_plain(item) for item in value]
        # Pictures stay apart, since stacking would copy them all.
        is_even = all(isinstance(item, np.ndarray) and item.shape == items[0].shape for item in items)
        return np.array(items) if items and is_even and items[0].ndim < 3 else items
    dtype = getattr(value, "dtype", None)
    if may_be_lazy and isinstance(dtype, np.dtype) and dtype.kind in "biuf" and not hasattr(value, "iloc"):
        is_tensor = hasattr(value, "numpy") or not hasattr(value, "__getitem__")
        if getattr(value, "shape", ()) and not is_tensor:
            return value
    for method in ("detach", "cpu", "numpy"):
        value = getattr(value, method)() if hasattr(value, method) else value
    array = np.asarray(value)
    if array.dtype.kind in "biuf":
        return array
    if array.dtype.kind not in "SUOT" or (array.dtype.kind == "O" and not array.ndim and array.item() is value):
        raise DataError(f"it holds a {dtype or type(value).__name__}, which is neither numbers nor text. Convert it.")
    return _plain(array.tolist())


def _layout(element: Any) -> tuple[str, tuple[int, ...]]:
    """The dtype and the shape of one element."""
    if isinstance(element, list):
        inner = {_layout(item) for item in element} or {("string", ())}
        if len(inner) > 1:
            raise DataError("the items within one frame differ in shape or type. Pad them, or give each its own key.")
        dtype, shape = inner.pop()
        return dtype, (len(element), *shape)
    if isinstance(element, bytes):
        return "uint8", (*image_size(element), 3)
    return (element.dtype.name, element.shape) if hasattr(element, "dtype") else ("string", ())


def _has_frames(key: str, value: Any) -> bool:
    return not key.startswith(EPISODE_PREFIX) and (isinstance(value, list) or bool(getattr(value, "shape", ())))


def infer_schema(values: Mapping[str, Any], fields: Mapping[str, Any]) -> Schema:
    specs = parse_options(Declare, {"fields": fields}).fields
    found, without_role = [], []
    for key, value in values.items():
        own = (spec.stated() for pattern, spec in specs.items() if key == pattern or fnmatchcase(key, pattern))
        stated = {name: given for spec in own for name, given in spec.items()}
        is_dense = _has_frames(key, value) and not isinstance(value, list)
        first = next((item for item in value if item is not None), None) if isinstance(value, list) else None
        element = first if _has_frames(key, value) else value
        with located(field=key):
            dtype, shape = (value.dtype.name, value.shape[1:]) if is_dense else _layout(element)
        is_camera = dtype == "uint8" and shape[2:] == (3,)
        dtype, shape = stated.get("dtype", dtype), stated.get("shape", shape)
        kind = "image" if is_camera else infer_kind(key, dtype, shape)
        found.append(Field(key, kind, dtype, shape, "jpeg" if isinstance(element, bytes) else None))
        without_role += [key] if stated.get("role", "") is None else []
    schema = declare(attach_rows(attach_cameras(Schema(found))), specs)
    return schema.with_fields(schema.without(without_role).with_guessed_roles().values())


def checked(values: Mapping[str, Any], schema: Schema) -> tuple[dict[str, Any], int]:
    """The values as `column_of` takes them, and the number of frames."""
    for key in sorted(values.keys() ^ schema.keys()):
        fault = "it is missing, and the first episode has it" if key in schema else "the first episode lacks it"
        raise DataError(f"{fault}. Give every episode the same keys.", field=key)
    lengths = {key: len(v) if isinstance(v, list) else v.shape[0] for key, v in values.items() if _has_frames(key, v)}
    if not lengths:
        raise DataError("no value has frames. Give at least one array whose first axis is the frames.")
    length = Counter(lengths.values()).most_common(1)[0][0]
    for key in (key for key in lengths if lengths[key] != length):
        other = next(other for other in lengths if lengths[other] == length)
        raise DataError(
            f"it has {lengths[key]} frames, and {other!r} has {length}. Give them one length. "
            f"If it is not per frame, call it 'episode/{key}'.",
            cause="mismatch",
            field=key,
        )
    result = {}
    for key, value in values.items():
        field = schema[key]
        with located(field=key):
            if key not in lengths:
                result[key] = _element(value, field) if field.per_episode else [_element(value, field)] * length
            elif isinstance(value, list):
                result[key] = [_element(item, field, frame) for frame, item in enumerate(value)]
            else:
                _check_layout(value.dtype.name, value.shape[1:], field)
                result[key] = _cast(value, field) if isinstance(value, np.ndarray) else _Sliced(value, field)
    return result, length


def _element(value: Any, field: Field, frame: int | None = None) -> Any:
    with located(frame=frame):
        if value is None and (field.is_picture or not field.is_numeric):
            return None
        if value is None:
            raise DataError("it is None. Give numbers, with NaN where there are none.")
        if isinstance(value, list) and not value and field.is_numeric:
            value = np.empty((0, *field.fixed_shape[1:]), field.dtype)
        _check_layout(*_layout(value), field)
        if isinstance(value, bytes):
            return EncodedImage(value, field, frame)
        return _cast(np.asarray(value), field) if field.is_numeric else value


def _check_layout(dtype: str, shape: tuple[int, ...], field: Field) -> None:
    if (dtype != "string") != field.is_numeric:
        raise DataError(f"it holds {dtype}, but should hold {field.dtype}. Give it one type throughout.")
    if not shape_fits(shape, field.shape):
        loose = [a if a == b else None for a, b in zip(shape, field.shape, strict=False)]
        remedy = f", or say that it varies: fields={{{field.key!r}: {{'shape': {loose}}}}}"
        raise DataError(
            f"its shape is {describe_shape(shape)}, but should be {describe_shape(field.shape)}. "
            f"Give it one shape throughout{remedy if len(shape) == len(field.shape) else ''}."
        )


def _cast(values: Array, field: Field) -> Array:
    if values.dtype == field.dtype:
        return values
    with np.errstate(all="ignore"):
        cast = values.astype(field.dtype)
        if all(np.array_equal(each, values, equal_nan=True) for each in (cast, cast.astype(values.dtype))):
            return cast
    raise DataError(
        f"it holds {values.dtype.name} values that {field.dtype} cannot. Give it one dtype throughout, "
        f"or state one that holds all: fields={{{field.key!r}: {{'dtype': {values.dtype.name!r}}}}}. "
        "To round the values, use the step `cast`."
    )


class _Sliced(Column):
    """An array that stays in its file, of which only the frames that are asked for are read."""

    def __init__(self, array: Any, field: Field) -> None:
        self._array, self._field, self.frame_bytes = array, field, field.nominal_bytes

    def read(self, frames: Frames, reading: Reading) -> Array:
        run = as_slice(frames)
        runs = [slice(frame, frame + 1) for frame in frames.tolist()] if run is None else [run]
        with as_data_error(field=self._field.key):
            parts = [np.asarray(self._array[run]) for run in runs]
            values = _cast(parts[0] if len(parts) == 1 else np.concatenate(parts), self._field)
        return box(values) if _is_boxed(self._field) else values


def _is_boxed(field: Field) -> bool:
    return not field.is_numeric or field.is_ragged or field.is_picture


def column_of(given: Any, field: Field) -> Column:
    """`given` is the elements, frames first, or the one value of an episode-level field."""
    if isinstance(given, Column):
        return given
    elements = [given] if field.per_episode else given
    if _is_boxed(field):
        values = box(elements)
    else:
        values = np.asarray(elements, field.dtype).reshape(len(elements), *field.fixed_shape)
    column = ArrayColumn(values, is_constant=field.per_episode)
    column.frame_bytes = field.nominal_bytes
    return column


def held_bytes(episode: Episode) -> int:
    """About how much it costs to keep the episode open."""
    held = [column for column in episode.columns.values() if not isinstance(column, _Sliced)]
    sizes = (_COLUMN_BYTES + column.frame_bytes * (1 if column.is_constant else len(episode)) for column in held)
    return sum(sizes) + _OPEN_FILE_BYTES * (len(held) < len(episode.columns))
