"""Change the unit of depth."""

from __future__ import annotations

import math
from collections.abc import Iterable
from functools import partial
from typing import Any, Literal

import numpy as np
from pydantic import PositiveFloat

from refold.data.field import Field
from refold.data.schema import Schema
from refold.data.values import Array
from refold.errors import DataError, UsageError
from refold.media.codecs import with_fitting_encoding
from refold.media.resample import to_dtype
from refold.transforms.base import Transform, pick, transform
from refold.transforms.ops import Compute, Part, Undo
from refold.transforms.options import Keys, NumericDtype, option

_METRES = {"m": 1.0, "cm": 0.01, "mm": 0.001}
Unit = Literal["m", "cm", "mm"] | PositiveFloat


@transform("convert_depth")
class ConvertDepth(Transform):
    """Change the unit of depth. 0 means no reading: it stays 0, and no real reading is rounded to it.

    In an integer dtype NaN and infinity become 0. The inverse is exact up to the coarser of the two steps.

    Example:
        convert_depth: {from: mm, to: m}
    """

    keys: Keys | None = option(None, "Names or globs. By default, every depth field.")
    source: Unit | None = option(
        None, "The present unit, or its size in metres. By default, the field's.", alias="from"
    )
    to: Unit = option(about="The new unit, or its size in metres.")
    dtype: NumericDtype | None = option(None, "By default float32 for metres, and uint16 otherwise.")

    def bind(self, schema: Schema) -> Iterable[Part]:
        for field in pick(schema, self.keys, ["depth"]):
            stated = None if field.unit is None else _in_metres(field.unit, field)
            source = stated if self.source is None else _in_metres(self.source, field)
            if source is None or stated not in (None, source):
                known = "is not known" if source is None else f"is {field.unit}, not {self.source}"
                raise UsageError(f"the unit of {field.key!r} {known}. Say it once, in `from` or under `fields:`.")
            factor = source / _in_metres(self.to, field)
            dtype = self.dtype or ("float32" if self.to in ("m", 1) else "uint16")
            changed = with_fitting_encoding(field.replace(dtype=dtype, unit=str(self.to)))
            yield Compute(changed, [field], partial(_rescale, factor=factor, dtype=dtype))
            backward = Compute(field, [changed], partial(_rescale, factor=1 / factor, dtype=field.dtype, clip=True))
            yield Undo(backward, _bound(field.dtype, dtype, factor))


def _bound(before: str, after: str, factor: float) -> float:
    """The most that a round trip changes a depth, in its old unit."""
    from_small_integers = before in ("uint8", "uint16", "int16")
    if "float" in after:
        return 0 if from_small_integers and after != "float16" else math.inf
    if from_small_integers:
        return 0 if factor % 1 == 0 else max(1 / factor, 1.0)
    return 1 / factor


def _in_metres(unit: Any, field: Field) -> float:
    try:
        return _METRES.get(unit) or float(unit)
    except ValueError:
        raise UsageError(f"{field.key!r} has the unit {unit!r}. Use m, cm, mm, or a size in metres.") from None


def _rescale(depth: Array, factor: float, dtype: str, clip: bool = False) -> Array:
    scaled = depth.astype(np.float64) * factor
    if "float" in dtype:
        return scaled.astype(dtype)
    scaled[~np.isfinite(scaled)] = 0
    limits = np.iinfo(dtype)
    if not clip and scaled.size and (scaled.max() > limits.max + 0.5 or scaled.min() < limits.min):
        worst = depth.flat[scaled.argmax() if scaled.max() > limits.max else scaled.argmin()]
        raise DataError(f"the depth {worst} is out of range for {dtype} in the new unit. Choose another `dtype`.")
    # A very near reading must not round to "no reading".
    return to_dtype(np.where((scaled > 0) & (scaled < 1), 1, scaled), np.dtype(dtype))
