"""Change a field's dtype without wrapping, overflowing or dropping fractions unasked."""

from __future__ import annotations

import math
from collections.abc import Iterable
from functools import partial
from typing import Literal

import numpy as np

from refold.data.field import Field, in_dimension
from refold.data.schema import Schema
from refold.data.values import Array
from refold.errors import DataError
from refold.media.codecs import with_fitting_encoding
from refold.transforms.base import Transform, require_numbers, transform
from refold.transforms.ops import Compute, Note, Part, Undo
from refold.transforms.options import Keys, NumericDtype, option

Rounding = Literal["nearest", "truncate"]


@transform("cast")
class Cast(Transform):
    """Convert numbers to another dtype. A value that would not survive is an error, unless an option settles it.

    Narrowing one float type to another rounds. The inverse casts back, and is exact where nothing was rounded.

    Example:
        cast: {keys: [action], dtype: float64}
    """

    keys: Keys = option(about="Names or globs.")
    dtype: NumericDtype = option(about="Such as `float32`, `uint16` or `bool`.")
    rounding: Rounding | None = option(None, "How to treat a value that lies between two of the new type.")
    clip: bool = option(False, "Bring values past the new type's range to its limits.")

    def bind(self, schema: Schema) -> Iterable[Part]:
        for field in schema.match(self.keys):
            require_numbers(field)
            if field.dtype == self.dtype:
                yield Note(f"{field.key!r} is {self.dtype} already.", about_storage=True)
                continue
            stays_a_category = field.kind != "category" or "int" in self.dtype
            changed = field.replace(dtype=self.dtype, kind=field.kind if stays_a_category else "array")
            changed = with_fitting_encoding(changed)
            forward = partial(convert, dtype=self.dtype, rounding=self.rounding, clip=self.clip, field=field)
            backward = partial(convert, dtype=field.dtype, rounding="nearest", clip=True, field=field)
            narrows_floats = "float" in field.dtype and "float" in self.dtype
            may_round = (self.rounding or self.clip or narrows_floats) and not np.can_cast(field.dtype, self.dtype)
            yield Compute(changed, [field], forward, takes="arrays")
            yield Undo(Compute(field, [changed], backward, takes="arrays"), math.inf if may_round else 0)


def convert(
    values: Array, dtype: str, rounding: Rounding | None = None, clip: bool = False, field: Field | None = None
) -> Array:
    """`values.astype(dtype)`, except that a value which would change is an error unless allowed."""
    values, target = np.asarray(values), np.dtype(dtype)
    from_float = values.dtype.kind == "f"
    fix_range = "Choose a wider dtype, or add `clip: true`."
    fix_fraction = "Add `rounding: nearest` or `rounding: truncate`."

    def refuse(bad: Array, cause: str, remedy: str) -> None:
        if bad.any():
            raise DataError(f"the value {values[bad].flat[0]} {cause} {dtype}{in_dimension(field, bad)}. {remedy}")

    if target.kind == "f":
        largest = float(np.finfo(target).max)
        with np.errstate(over="ignore", invalid="ignore"):
            result = values.astype(target)
            overflowed = np.isinf(result) & np.isfinite(values)
            if not clip:
                refuse(overflowed, "is out of range for", fix_range)
            if not from_float and not rounding:
                refuse((result.astype(values.dtype) != values) & ~overflowed, "would be rounded in", fix_fraction)
        return np.where(overflowed, np.copysign(largest, result), result).astype(target)

    whole = values
    if from_float:
        refuse(np.isnan(values), "cannot be held by", "Keep the field a float.")
        whole = (np.trunc if rounding == "truncate" else np.rint)(values.astype(np.float64))
        if not rounding:
            refuse(whole != values, "would lose its fraction in", fix_fraction)
    low, high = (0, 1) if target.kind == "b" else (int(np.iinfo(target).min), int(np.iinfo(target).max))
    if from_float:
        below, above = whole < float(low), whole >= float(high + 1)  # The largest int64 is no float64.
    else:
        whole = whole.astype(np.uint8) if whole.dtype.kind == "b" else whole
        own = np.iinfo(whole.dtype)
        below = whole < whole.dtype.type(max(low, own.min))
        above = whole > whole.dtype.type(min(high, own.max))
    if not clip:
        refuse(below | above, "is out of range for", fix_range)
    result = np.where(below | above, 0, whole).astype(target)
    result[below], result[above] = low, high
    return result
