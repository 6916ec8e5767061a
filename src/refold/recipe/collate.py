"""Make a batch: arrays stack, fields of varying length are padded and get a mask, strings stay lists."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from refold.data.field import Field, describe_shape, mask_key
from refold.data.schema import Schema
from refold.data.values import Array, box, elements, is_boxed, lead_shape, resolve, unbox
from refold.errors import DataError, located
from refold.tokens.rows import real_positions


def collate(values: Mapping[str, Array], schema: Schema, *, is_owned: bool = False) -> dict[str, Any]:
    """`values` have the samples on their first axis. If nothing else holds them, they are not copied."""
    batch: dict[str, Any] = {}
    masks: dict[str, Array] = {}
    for key, column in values.items():
        field = schema[key]
        with located(field=key):
            if field.is_numeric and field.is_ragged and not is_boxed(column):
                column = box(elements(column, field), lead_shape(column, field))
            if field.is_numeric and is_boxed(column):
                batch[key], real = _padded(column, field)
                is_a_mask = key.endswith("_mask") and key.removesuffix("_mask") in values and field.dtype == "bool"
                if real is not None and not is_a_mask:
                    masks[mask_key(key)] = real
            else:
                batch[key] = column if is_owned and field.is_numeric else unbox(column, field)
    for key, real in masks.items():
        earlier = batch.get(key, np.ones(len(real), bool))
        if getattr(earlier, "dtype", None) != np.bool_:
            raise DataError("this name is needed for a padding mask. Rename the field.", field=key)
        rank = max(real.ndim, earlier.ndim)
        real, earlier = (mask.reshape(mask.shape + (1,) * (rank - mask.ndim)) for mask in (real, earlier))
        batch[key] = real & earlier
    return batch


def _padded(column: Array, field: Field) -> tuple[Array, Array | None]:
    """The stacked elements, and which of them, or which of their rows, are real. None if that cannot vary."""
    if field.shape == (None,) and set(map(type, rows := column.ravel().tolist())) == {np.ndarray}:
        return _padded_rows(rows, column.shape, field)
    cells = [resolve(cell) for cell in column.flat]
    shapes = {np.shape(cell) for cell in cells if cell is not None}
    if field.is_picture and len(sizes := {field.replace(shape=shape).size or () for shape in shapes}) > 1:
        raise DataError(
            f"the pictures of this batch differ in size: {', '.join(map(describe_shape, sorted(sizes)))}. "
            "Add a `pad` or `resize` step."
        )
    shape = tuple(map(max, zip(*shapes, strict=True))) if shapes else field.fixed_shape
    has_rows = field.shape[:1] == (None,) and (not field.is_picture or (field.channels_first and len(shape) == 3))
    has_rows = has_rows or (field.is_ragged and not field.is_picture)
    if not has_rows and len(shapes) == 1 and all(cell is not None for cell in cells):
        return np.stack(cells).reshape(column.shape + shape), None
    # The mask reaches as far as the last axis that varies.
    varying = [axis for axis, side in enumerate(field.shape) if side is None]
    mask_rank = 0 if not has_rows else 1 if field.is_picture else varying[-1] + 1
    stacked = np.full((len(cells), *shape), field.fill, field.dtype)
    real = np.zeros((len(cells), *shape[:mask_rank]), bool)
    for position, cell in enumerate(cells):
        if cell is not None:
            sides = zip(np.shape(cell), shape, strict=True)
            region = tuple(slice(n - own, n) if field.fill_side == "left" else slice(own) for own, n in sides)
            stacked[position, ...][region] = cell
            real[position, ...][region[:mask_rank]] = True
    return stacked.reshape(column.shape + shape), real.reshape(column.shape + shape[:mask_rank])


def _padded_rows(rows: list[Array], lead: tuple[int, ...], field: Field) -> tuple[Array, Array]:
    """The same for plain rows, such as tokens, without a step of Python for each."""
    lengths = np.fromiter(map(len, rows), np.int64, len(rows))
    width = int(lengths.max())
    real = real_positions(lengths, width, field.fill_side).reshape(*lead, width)
    stacked = np.full(real.shape, field.fill, field.dtype)
    stacked[real] = np.concatenate(rows)
    return stacked, real
