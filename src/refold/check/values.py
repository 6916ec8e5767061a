"""Values in the plain forms that the check works on. Numbers are a matrix of frames by dimensions."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from refold.data.column import Column, Reading
from refold.data.episode import Episode
from refold.data.field import Field, Role
from refold.data.roles import is_bookkeeping
from refold.data.schema import Schema
from refold.data.values import Array, Frames, at_present, dense, is_boxed, resolve

_MOST_DIMENSIONS = 128


def is_low_dim(field: Field) -> bool:
    """A few numbers of a fixed shape, each of which deserves statistics of its own."""
    is_plain = field.is_numeric and not (field.is_ragged or field.is_picture or "complex" in field.dtype)
    return is_plain and 0 < math.prod(field.fixed_shape) <= _MOST_DIMENSIONS


def is_measurement(field: Field) -> bool:
    return field.kind == "array" and field.dtype != "bool" and is_low_dim(field) and not is_bookkeeping(field)


def time_series(schema: Schema, role: Role) -> list[Field]:
    """The fields with this role that can be plotted over time."""
    return [field for field in schema.with_role(role) if is_measurement(field) and not field.per_episode]


def evenly_spaced(length: int, count: int) -> Frames:
    """Up to `count` positions, from the first to the last."""
    return np.linspace(0, length - 1, min(count, length)).round().astype(np.int64)


def channels_last(pixels: Array, field: Field) -> Array:
    return np.moveaxis(pixels, 0, -1) if field.channels_first and pixels.ndim == 3 else np.atleast_3d(pixels)


def read_all(episode: Episode, key: str) -> Array:
    return episode.read([key], np.arange(len(episode)))[key]


def without_windows(episode: Episode) -> Episode:
    """A link's frames have chunks. Each row of one is some frame's own, so the present rows are all the data."""
    windowed = [field for field in episode.schema.values() if field.window]
    if not windowed:
        return episode
    columns = {field.key: _Present(episode.columns[field.key], field) for field in windowed}
    schema = episode.schema.with_fields(field.replace(window=(), ahead=()) for field in windowed)
    return episode.with_columns({**episode.columns, **columns}, schema)


class _Present(Column):
    def __init__(self, column: Column, field: Field) -> None:
        self._column, self._field, self.frame_bytes = column, field, column.frame_bytes

    def read(self, frames: Frames, reading: Reading) -> Array:
        return at_present(self._column.read(frames, reading), self._field)


def as_matrix(values: Array, field: Field) -> Array:
    """A fresh float64 row for each element, with NaN for one that is absent."""
    width = math.prod(field.fixed_shape)
    stacked = dense(values, field)
    if stacked is not None:
        return np.array(stacked, np.float64).reshape(-1, width)
    absent = np.full(width, np.nan)
    return np.array([absent if cell is None else np.ravel(resolve(cell)) for cell in values.flat], np.float64)


def read_matrix(episode: Episode, field: Field) -> Array:
    return as_matrix(read_all(episode, field.key), field)


def leaves(cell: Any) -> Iterator[Any]:
    """The strings or arrays in an element, however they are nested."""
    cell = resolve(cell)
    if isinstance(cell, list | tuple) or (isinstance(cell, np.ndarray) and is_boxed(cell)):
        for item in cell.flat if isinstance(cell, np.ndarray) else cell:
            yield from leaves(item)
    elif cell is not None:
        yield cell
