"""Decide where among a recipe's columns the picture cache goes, so that batches are the same with it and without."""

from __future__ import annotations

import copy
import dataclasses
import functools
from collections.abc import Callable, Iterator, Mapping

import numpy as np

from refold.data.column import Column
from refold.data.field import Field
from refold.loader.episodes import ByEpisode
from refold.transforms.across_frames import OtherFrames
from refold.transforms.ops import Computed

Cache = Callable[[Column, Field], Column]


def ancestry(column: Column) -> Iterator[Column]:
    """The column, and all that it is computed from, each once."""
    seen, waiting = {column}, [column]
    while waiting:
        yield (each := waiting.pop())
        waiting += [source for source in dict.fromkeys(each.inputs) if source not in seen]
        seen.update(each.inputs)


def with_cached_pictures(columns: Mapping[str, Column], cache: Cache) -> dict[str, Column]:
    """The same columns, with `cache` around the last picture on the way to each that is the same for every sample."""

    @functools.cache
    def cached(column: Column, may_be_fused: bool) -> Column:
        field = _field_of(column)
        if field and _is_worth_keeping(column, field) and not (may_be_fused and _may_be_pending(column)):
            return cache(column, field)
        # A geometric step that is not random joins its map to one that is pending, and stored pixels have none.
        fuses = column.takes_lazy if isinstance(column, Computed) else may_be_fused
        return _with_inputs(column, [cached(each, fuses) for each in column.inputs])

    @functools.cache
    def windows_last(column: Column) -> Column:
        """Resizing a window of pictures gives the window of the resized pictures, and those can be kept by frame."""
        column = _with_inputs(column, [windows_last(each) for each in column.inputs])
        return _below_window(column) or column

    return {key: cached(windows_last(column), False) for key, column in columns.items()}


def _below_window(column: Column) -> Column | None:
    if not isinstance(column, Computed) or not column.op.field.is_picture or not column.inputs or column.is_random:
        return None
    window, *others = column.inputs
    is_per_picture = column.op.takes in ("elements", "lazy") and not column.op.added_axes
    if not (isinstance(window, OtherFrames) and window.only_picks and is_per_picture):
        return None
    if not all(other.is_constant for other in others):
        return None
    plain = [field.replace(window=(), ahead=()) for field in (column.op.field, *column.op.reads)]
    op = dataclasses.replace(column.op, field=plain[0], reads=plain[1:])
    moved = Computed(op, [window.inputs[0], *others], column.context)
    return _with_inputs(window, [_below_window(moved) or moved, *window.inputs[1:]])


def _may_be_pending(column: Column) -> bool:
    return column.takes_lazy if isinstance(column, Computed) else isinstance(column, ByEpisode) and column.has_steps


def _with_inputs(column: Column, inputs: list[Column]) -> Column:
    if inputs == list(column.inputs):
        return column
    changed = copy.copy(column)
    changed.inputs = inputs
    if isinstance(changed, Computed):  # Cached pictures are small, so more samples share the cost of each call.
        changed.frame_bytes = max([changed.op.field.nominal_bytes, *(each.frame_bytes for each in inputs)])
    return changed


def _field_of(column: Column) -> Field | None:
    return column.op.field if isinstance(column, Computed) else column.field if isinstance(column, ByEpisode) else None


def _is_worth_keeping(column: Column, field: Field) -> bool:
    if not field.is_picture or not field.is_numeric or field.is_ragged or field.window or column.is_constant:
        return False
    earlier = list(ancestry(column))
    pictures = [each for each in map(_field_of, earlier) if each and each.is_picture and each.is_numeric]
    is_smallest = all(np.dtype(each.dtype).itemsize >= np.dtype(field.dtype).itemsize for each in pictures)
    return is_smallest and not any(each.is_random or isinstance(each, OtherFrames) for each in earlier)
