"""Between Arrow's types and arrays, and refold's fields and values."""

from __future__ import annotations

import base64
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from refold.data.field import Field
from refold.data.values import Array, box, dense, is_boxed, resolve
from refold.errors import DataError

NATIVE = "table"


def field_of(name: str, stored: pa.DataType) -> Field:
    """Dates, times and decimals are text, which loses nothing. Other rich types can only be copied."""
    inner, shape = stored, []
    while pa.types.is_list(inner) or pa.types.is_large_list(inner) or pa.types.is_fixed_size_list(inner):
        shape.append(getattr(inner, "list_size", None))
        inner = inner.value_type
    inner = inner.value_type if pa.types.is_dictionary(inner) else inner
    if pa.types.is_integer(inner) or pa.types.is_floating(inner) or pa.types.is_boolean(inner):
        field = Field(name, "array", pa.nulls(0, inner).to_numpy(zero_copy_only=False).dtype.name, tuple(shape))
    elif pa.types.is_null(inner):
        field = Field(name, "array", "float64", tuple(shape))
    elif _is_text(inner) or (_reads_as_text(inner) and not shape):
        field = Field(name, "text", "string", tuple(shape))
    else:
        field = Field(name, "array", "opaque")
    if field.dtype != "opaque" and not shape and (stored == plain_type(field) or pa.types.is_null(stored)):
        return field
    serialised = base64.b64encode(pa.schema([("", stored)]).serialize()).decode()
    return field.replace(native={NATIVE: {"type": serialised}})


def _is_text(stored: pa.DataType) -> bool:
    return str(stored) in ("string", "large_string", "string_view")


def _reads_as_text(stored: pa.DataType) -> bool:
    return any(
        test(stored) for test in (pa.types.is_date, pa.types.is_time, pa.types.is_timestamp, pa.types.is_decimal)
    )


def plain_type(field: Field) -> pa.DataType:
    stored = pa.string() if field.dtype == "string" else pa.from_numpy_dtype(np.dtype(field.dtype))
    for side in reversed(field.shape):
        stored = pa.list_(stored) if side is None else pa.list_(stored, side)
    return stored


def source_type(field: Field) -> pa.DataType | None:
    """The richer type that the field had in a Parquet file, unless a step has made it something else."""
    if "type" not in field.native.get(NATIVE, {}):
        return None
    stored = pa.ipc.read_schema(pa.py_buffer(base64.b64decode(field.native[NATIVE]["type"]))).types[0]
    was = field_of(field.key, stored)
    return stored if (was.dtype, was.shape) == (field.dtype, field.shape) else None


def as_type(array: pa.Array, stored: pa.DataType) -> pa.Array:
    if pa.types.is_time(stored) and array.type == pa.string():  # Arrow parses a time only after a date.
        array = pc.binary_join_element_wise("1970-01-01", array, " ").cast(pa.timestamp(stored.unit))
    if array.type != stored and pa.float16() in (array.type, stored):  # Its text is that of a float32.
        array = array.cast(pa.float32())
    return array if array.type == stored else array.cast(stored)


def to_values(array: pa.ChunkedArray, field: Field, as_nan: bool = True) -> Array:
    """A missing float is NaN, if `as_nan`. Any other missing cell is None, which makes the values boxed."""
    if field.dtype == "opaque" or (field.shape and not field.is_numeric):
        return box(array.to_pylist())
    if field.shape:
        return _nested_values(array, field)
    array = array.cast(plain_type(field))
    if not array.null_count or field.dtype == "string" or (as_nan and "float" in field.dtype):
        return np.asarray(array.to_numpy(zero_copy_only=False))
    cells = np.full(len(array), None)
    cells[array.is_valid().to_numpy(zero_copy_only=False)] = box(array.drop_null().to_numpy(zero_copy_only=False))
    return cells


def _nested_values(array: pa.ChunkedArray, field: Field) -> Array:
    flat, is_whole = array, not field.is_ragged
    for _ in field.shape:
        is_whole = is_whole and not flat.null_count
        flat = pc.list_flatten(flat)
    if flat.null_count and "float" not in field.dtype:
        raise DataError(f"a list has a gap, which {field.dtype} cannot hold. Drop the column.", field=field.key)
    if is_whole:
        return to_values(flat, field.replace(shape=())).reshape(len(array), *field.fixed_shape)
    try:
        return box(None if cell is None else np.array(cell, field.dtype) for cell in array.to_pylist())
    except (ValueError, TypeError):
        raise DataError(
            "a cell's lists differ in length, so it is no array. Drop the column.", field=field.key
        ) from None


def to_arrow(values: Array, field: Field) -> pa.Array:
    """Whole elements, one a row. NaN becomes a missing cell."""
    stored = plain_type(field)
    if field.shape:
        return pa.array([_listed(cell) for cell in values], stored)
    if not is_boxed(values) or not field.is_numeric:
        return pa.array(values if is_boxed(values) else np.ascontiguousarray(values), stored, from_pandas=True)
    return to_columns(values, field)[0]


def to_columns(values: Array, field: Field) -> list[pa.Array]:
    """One array for each of an element's values."""
    single = field.replace(shape=())
    shape = field.fixed_shape
    if not is_boxed(values):
        return [to_arrow(column, single) for column in values.reshape(len(values), -1).T]
    absent = np.array([cell is None for cell in values], bool)
    rows = np.zeros((len(values), *shape), field.dtype if field.is_numeric else object)
    if not absent.all():
        present = values[~absent]
        rows[~absent] = dense(present, field) if field.is_numeric and shape else present.tolist()
    columns = (np.ascontiguousarray(column) for column in rows.reshape(len(values), -1).T)
    return [pa.array(column, plain_type(single), mask=absent | (column != column)) for column in columns]


def _listed(cell: Any) -> Any:
    cell = resolve(cell)
    return cell.tolist() if isinstance(cell, np.ndarray) else cell
