"""Between Arrow arrays and the values of columns."""

from __future__ import annotations

import json
import math
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from refold.data.field import Field, Shape, describe_shape
from refold.data.values import Array, box, dense, resolve
from refold.errors import DataError, MetadataError
from refold.media.video.track import RESTORE
from refold.storage import Location

IMAGE = pa.struct([("bytes", pa.binary()), ("path", pa.string())])
_SMALL_FILE_BYTES = 256 << 10
# Parquet's text must be UTF-8, and that of RLDS need not be. Stray bytes travel as the last private-use characters.
_ESCAPE = {0xDC00 + byte: 0x10FE00 + byte for byte in range(128, 256)}
_UNESCAPE = {private: stray for stray, private in _ESCAPE.items()}


@contextmanager
def parquet(file: Location, footer: Any = None, error: type[DataError] = DataError) -> Iterator[Any]:
    remedy = "Restore it." if error is MetadataError else RESTORE
    if (info := file.info()) is None:
        raise error(f"the file is missing. {remedy}", file=file)
    with file.open() as opened:
        # Arrow takes the GIL for each read from a Python file, which in a small file costs more than the reading.
        source, buffer = (pa.BufferReader(opened.read()), 0) if info.size <= _SMALL_FILE_BYTES else (opened, 1 << 20)
        try:
            yield pq.ParquetFile(
                source, metadata=footer, buffer_size=buffer, pre_buffer=False, page_checksum_verification=True
            )
        except (pa.ArrowException, OSError, UnicodeDecodeError) as cause:
            if getattr(cause, "errno", None):
                raise
            reason = " ".join(str(cause).split()).rstrip(".")
            message = f"the Parquet file is corrupt ({reason}). {remedy}"
            raise error(message, cause="checksum" if "CRC" in reason else None, file=file) from None


def whole(table: Any, rows: int) -> Any:
    """For use within `parquet`. A damaged page may give fewer rows than the footer counts, or text that is none."""
    if len(table) != rows:
        raise pa.ArrowInvalid(f"its pages hold {len(table)} rows of {rows}")
    table.validate(full=True)
    return table


def unescaped(value: Any) -> Any:
    if isinstance(value, list):
        return [unescaped(item) for item in value]
    return value.translate(_UNESCAPE) if isinstance(value, str) and not value.isascii() else value


def _escaped(value: Any) -> Any:
    if isinstance(value, list):
        return [_escaped(item) for item in value]
    return value.translate(_ESCAPE) if isinstance(value, str) and not value.isascii() else value


def _stored(array: Any) -> Any:
    """Without the extension type, which Arrow knows once Hugging Face's `datasets` has been imported."""
    return array.storage if isinstance(array.type, pa.BaseExtensionType) else array


def _is_list(kind: Any) -> bool:
    return bool(pa.types.is_list(kind) or pa.types.is_large_list(kind) or pa.types.is_fixed_size_list(kind))


def layout_of(array: Any) -> tuple[str, Shape]:
    """The dtype and shape that these rows have."""
    array, shape = _stored(array), []
    while _is_list(array.type):
        array, lengths = _items(array)
        shape.append(int(lengths[0]) if len(lengths) and (lengths == lengths[0]).all() else None)
    kind = array.type.value_type if pa.types.is_dictionary(array.type) else array.type
    if pa.types.is_string(kind) or pa.types.is_large_string(kind):
        return "string", tuple(shape)
    if pa.types.is_boolean(kind):
        return "bool", tuple(shape)
    if pa.types.is_floating(kind) or pa.types.is_integer(kind):
        family = "float" if pa.types.is_floating(kind) else "int" if pa.types.is_signed_integer(kind) else "uint"
        return f"{family}{kind.bit_width}", tuple(shape)
    return "opaque", ()


def _items(lists: Any) -> tuple[Any, Array]:
    """The items of all lists, and the length of each list that is not null."""
    lists = lists.drop_null() if lists.null_count else lists
    if pa.types.is_fixed_size_list(lists.type):
        size = lists.type.list_size
        return lists.values.slice(lists.offset * size, len(lists) * size), np.full(len(lists), size)
    offsets = lists.offsets.to_numpy() if len(lists) else np.zeros(1, int)
    return lists.values.slice(int(offsets[0]), int(offsets[-1] - offsets[0])), np.diff(offsets)


def from_arrow(array: Any, field: Field) -> Array:
    array = _stored(array)
    if not field.is_numeric or field.is_ragged or array.null_count:
        return box(element_of(value, field) for value in array.to_pylist())
    items, shape = array, []
    while _is_list(items.type) and not items.null_count:
        items, lengths = _items(items)
        shape.append(int(lengths[0]) if len(lengths) and (lengths == lengths[0]).all() else -1)
    if len(array) and (items.null_count or tuple(shape) not in (field.shape, field.shape or (1,))):
        raise DataError(f"some rows are not {describe_shape(field.shape)}, as the first is. Fix the file.")
    return _cast(items.to_numpy(zero_copy_only=False), field).reshape(len(array), *field.fixed_shape)


def element_of(value: Any, field: Field) -> Any:
    """One element, from Python's lists and numbers."""
    if not field.shape and isinstance(value, list) and len(value) == 1 and field.dtype != "opaque":
        (value,) = value
    if value is None or not field.is_numeric:
        return unescaped(value)
    try:
        values = np.array(value, field.dtype)
    except (ValueError, TypeError, OverflowError):
        raise DataError(f"a value is not {field.describe()}. Fix the file.") from None
    return values if values.size else values.reshape(field.fixed_shape)


def _cast(values: Array, field: Field) -> Array:
    if values.dtype == field.dtype:
        return values
    if values.dtype == object or not np.array_equal(values.astype(field.dtype), values, equal_nan=True):
        raise DataError(f"it holds {values.dtype} here, which the first file's {field.dtype} cannot hold. Fix one.")
    return values.astype(field.dtype)


def arrow_type(dtype: str, shape: Shape) -> Any:
    kind = pa.string() if dtype == "string" else pa.from_numpy_dtype(np.dtype(dtype))
    if len(shape) == 1 and shape[0]:
        return pa.list_(kind, shape[0])
    for _ in shape:
        kind = pa.list_(kind)
    return kind


def numbers_to_arrow(values: Array, kind: Any) -> Any:
    """Rows of one shape, as lists of the same nesting or as single values."""
    if not _is_list(kind):
        flat = np.ascontiguousarray(values).reshape(-1)
        data = np.packbits(flat, bitorder="little") if flat.dtype == bool else flat
        return pa.Array.from_buffers(kind, len(flat), [None, pa.py_buffer(data)])
    items = numbers_to_arrow(values.reshape(math.prod(values.shape[:2]), *values.shape[2:]), kind.value_type)
    offsets = [pa.py_buffer(np.arange(len(values) + 1, dtype=np.int32) * np.int32(values.shape[1]))]
    own = [] if pa.types.is_fixed_size_list(kind) else offsets
    return pa.Array.from_buffers(kind, len(values), [None, *own], children=[items])


def plain(element: Any, field: Field) -> Any:
    """One element as Python's lists and numbers."""
    element = resolve(element)
    if isinstance(element, np.ndarray | np.generic):
        return (element if field.shape else element.reshape(())).tolist()
    return element[0] if isinstance(element, list) and not field.shape else element


def list_to_arrow(values: Iterable[Any], kind: Any) -> Any:
    return pa.array([_escaped(value) for value in values], kind)


def stacked(values: Array, field: Field) -> Array | None:
    """The dense form in the field's own dtype and shape, unless an element is absent or no number."""
    array = dense(values, field)
    return None if array is None else np.asarray(array, field.dtype).reshape(len(values), *field.fixed_shape)


def hub_feature(field: Field) -> dict[str, Any]:
    """How Hugging Face's `datasets` declares the column. lerobot 0.3 finds its images by this."""
    value = {"dtype": field.dtype, "_type": "Value"}
    if len(field.shape) == 1:
        return {"feature": value, "length": field.shape[0], "_type": "Sequence"}
    return {"shape": field.shape, "dtype": field.dtype, "_type": f"Array{len(field.shape)}D"} if field.shape else value


def column_declaration(field: Field) -> Any:
    tags = None
    if len(field.shape) > 1:
        tags = {
            "ARROW:extension:name": f"datasets.features.features.Array{len(field.shape)}DExtensionType",
            "ARROW:extension:metadata": json.dumps([field.shape, field.dtype]),
        }
    return pa.field(field.key, arrow_type(field.dtype, field.shape), metadata=tags)
