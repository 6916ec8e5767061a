"""Values in the plain forms that the check works on. A lane is one dimension of a field, over many frames."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from refold.data.episode import Episode
from refold.data.field import Field
from refold.data.values import Array, dense, is_boxed, resolve


def read_all(episode: Episode, key: str) -> Array:
    return episode.read([key], np.arange(len(episode)))[key]


def as_lanes(values: Array, field: Field) -> Array:
    """A fresh float64 row for each element, with NaN for one that is absent."""
    width = math.prod(field.fixed_shape)
    stacked = dense(values, field)
    if stacked is not None:
        return np.array(stacked, np.float64).reshape(-1, width)
    absent = np.full(width, np.nan)
    return np.array([absent if cell is None else np.ravel(resolve(cell)) for cell in values.flat], np.float64)


def read_lanes(episode: Episode, field: Field) -> Array:
    return as_lanes(read_all(episode, field.key), field)


def leaves(cell: Any) -> Iterator[Any]:
    """The strings or arrays in an element, however they are nested."""
    cell = resolve(cell)
    if isinstance(cell, list | tuple) or (isinstance(cell, np.ndarray) and is_boxed(cell)):
        for item in cell.flat if isinstance(cell, np.ndarray) else cell:
            yield from leaves(item)
    elif cell is not None:
        yield cell


def lane_name(field: Field, lane: int) -> str | None:
    """What the dataset calls this dimension, if anything."""
    if field.names and field.kind != "category" and field.shape == (len(field.names),):
        return field.names[lane]
    return None


def dimension_name(field: Field, lane: int) -> str:
    """Such as `6` or `6 (gripper)`."""
    name = lane_name(field, lane)
    return str(lane) if name is None else f"{lane} ({name})"
