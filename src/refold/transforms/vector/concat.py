"""Join fields into one vector."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from functools import partial, reduce
from itertools import accumulate

import numpy as np

from refold.data.field import Field, mask_key
from refold.data.schema import Schema
from refold.data.values import Array, box, dense, elements, lead_shape, resolve
from refold.errors import DataError, UsageError
from refold.transforms.base import Transform, require_unused, transform
from refold.transforms.meaning import with_dimensions
from refold.transforms.ops import Compute, Move, Part, Undo
from refold.transforms.options import Keys, option
from refold.transforms.vector.cast import convert
from refold.transforms.vector.dimensions import (
    VECTOR_KINDS,
    pick_numbers,
    restore,
    state_its_shape,
    width_of,
)


@transform("concat")
class Concat(Transform):
    """Join fields along their last axis, in the order of `keys`. A single number counts as one dimension.

    The result has the widest float type among them, if there is one. The inverse is exact; it rounds a
    policy's output for an integer or bool part.

    Example:
        concat: {keys: [action, reward], into: action}
    """

    keys: Keys = option(about="Names or globs. A glob takes its fields in the dataset's order.")
    into: str = option(about="The new field. It may be one of `keys`.", min_length=1)
    flatten: bool = option(False, "Turn each matrix into a vector first, row by row.")
    keep: bool = option(False, "Keep the parts too.")
    allow_missing: bool = option(False, "Hold a part that has no value as NaN. Integers are then joined as float64.")

    def bind(self, schema: Schema) -> Iterable[Part]:
        parts = pick_numbers(schema, self.keys, VECTOR_KINDS)
        keys = [part.key for part in parts]
        require_unused(schema.without(keys), self.into)
        shapes = [self._shape(part) for part in parts]
        for part, shape in zip(parts, shapes, strict=True):
            if part.window == parts[0].window and part.ahead != parts[0].ahead:
                raise UsageError(f"{keys[0]!r} and {part.key!r} hold different frames. Join them before `window`.")
            if (part.window, shape[:-1]) != (parts[0].window, shapes[0][:-1]):
                remedy = "Add `flatten: true`." if part.window == parts[0].window else "Join them before `window`."
                raise UsageError(
                    f"{keys[0]!r} is {parts[0].describe()}, but {part.key!r} is {part.describe()}. {remedy}"
                )
        ends = list(accumulate((shape[-1] for shape in shapes), initial=0))
        joined = self._joined(parts, shapes)
        yield Compute(joined, parts, partial(self._join_columns, parts, shapes, joined.dtype), takes="columns")
        masks = [schema[mask_key(key)] for key in keys if joined.window and mask_key(key) in schema]
        if masks:
            both = masks[0].replace(key=mask_key(self.into))
            yield Compute(both, masks, lambda *real: reduce(np.logical_and, real), takes="arrays")
        gone = {*keys, *(mask.key for mask in masks)} - {self.into, mask_key(self.into)}
        yield Move(drop=[] if self.keep else sorted(gone))
        if self.into not in keys:
            yield Undo(Move(drop=[self.into]))
        # Undone in reverse, so the part that takes the vector's place goes last.
        for number in sorted(range(len(parts)), key=lambda number: (keys[number] != self.into, -number)):
            part, dims = parts[number], slice(ends[number], ends[number + 1])
            if self.allow_missing and "float" not in part.dtype:
                yield Undo(Compute(part, [joined], partial(_cut_unless_missing, dims, part)))
            else:
                yield Undo(Compute(part, [joined], partial(_cut, dims, len(joined.shape), part), takes="arrays"))

    def _joined(self, parts: Sequence[Field], shapes: Sequence[tuple[int, ...]]) -> Field:
        dtypes = [part.dtype for part in parts]
        floats = [dtype for dtype in dtypes if "float" in dtype]
        roles = {part.role for part in parts if part.role and (part.key == self.into or self.into not in self.keys)}
        joined = parts[0].derive(
            key=self.into,
            kind="tokens" if all(part.kind == "tokens" for part in parts) and not self.allow_missing else "array",
            dtype=np.result_type(*(floats or (["float64"] if self.allow_missing else dtypes))).name,
            shape=(*shapes[0][:-1], sum(shape[-1] for shape in shapes)),
            role=roles.pop() if len(roles) == 1 else None,
        )
        flat = [part.replace(shape=shape) if part.shape else part for part, shape in zip(parts, shapes, strict=True)]
        return with_dimensions(joined, [(part, range(width_of(part) or 0)) for part in flat])

    def _join_columns(
        self, parts: Sequence[Field], shapes: Sequence[tuple[int, ...]], dtype: str, *columns: Array
    ) -> Array:
        stacked = [array for array in map(dense, columns, parts) if array is not None]
        if len(stacked) == len(parts):
            return _join(parts, shapes, dtype, *stacked)
        rows = zip(*map(elements, columns, parts), strict=True)
        return box((self._join_row(parts, shapes, dtype, row) for row in rows), lead_shape(columns[0], parts[0]))

    def _join_row(
        self, parts: Sequence[Field], shapes: Sequence[tuple[int, ...]], dtype: str, row: Sequence[Array | None]
    ) -> Array | None:
        missing = [part.key for part, cell in zip(parts, row, strict=True) if cell is None]
        if missing and not self.allow_missing:
            if len(missing) == len(parts):
                return None
            raise DataError(
                "it has no value, but the fields joined to it do. Add `allow_missing: true` to hold it as NaN.",
                field=missing[0],
            )
        return np.concatenate(
            [
                np.full(shape, np.nan, dtype) if cell is None else _join([part], [shape], dtype, resolve(cell))
                for part, shape, cell in zip(parts, shapes, row, strict=True)
            ],
            axis=-1,
        )

    def _shape(self, part: Field) -> tuple[int, ...]:
        if part.is_ragged:
            raise UsageError(f"the width of {part.key!r} is not known. {state_its_shape(part.key)}")
        return (math.prod(part.fixed_shape),) if self.flatten or not part.shape else part.fixed_shape


def _join(parts: Sequence[Field], shapes: Sequence[tuple[int, ...]], dtype: str, *values: Array) -> Array:
    pieces = []
    for part, shape, given in zip(parts, shapes, map(np.asarray, values), strict=True):
        try:
            piece = given if part.dtype == dtype else convert(given, dtype)
        except DataError:
            raise DataError(f"it has integers that {dtype} would round. Cast it to float64.", field=part.key) from None
        pieces.append(piece.reshape(given.shape[: given.ndim - len(part.shape)] + shape))
    return np.concatenate(pieces, axis=-1)


def _cut(dims: slice, rank: int, part: Field, joined: Array) -> Array:
    return restore(joined[..., dims], part).reshape(joined.shape[: joined.ndim - rank] + part.shape)


def _cut_unless_missing(dims: slice, part: Field, joined: Array) -> Array | None:
    return None if np.isnan(joined[..., dims]).all() else _cut(dims, joined.ndim, part, joined)
