"""Fixed changes to numbers: another unit or range, and limits."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import replace
from functools import partial
from typing import Any, Literal

import numpy as np
from pydantic import FiniteFloat, model_validator

from refold.data.field import Field
from refold.data.parts import VectorPart
from refold.data.schema import Schema
from refold.data.values import Array
from refold.errors import UsageError
from refold.transforms.base import transform
from refold.transforms.limits import ComputeWithLimits, Limit, ValueRange
from refold.transforms.ops import Compute, Part, Undo
from refold.transforms.options import option
from refold.transforms.vector.dimensions import OnDimensions, as_vectors, float_field, positions, restore, width_of

Numbers = FiniteFloat | tuple[FiniteFloat, ...]
Unit = Literal["degrees", "radians", "mm", "cm", "m"]
Range = tuple[FiniteFloat, FiniteFloat]

_ANGLES = {"degrees": math.pi / 180, "radians": 1.0}
_LENGTHS = {"mm": 1.0, "cm": 10.0, "m": 1000.0}


class _WithNumbers(OnDimensions):
    def spread(self, name: str, given: Any, otherwise: float, field: Field, width: int) -> Array:
        """An option's value for each dimension, with `otherwise` for those that are not treated."""
        dims = np.flatnonzero(self.treated(field, width)) if self.dims is None else positions(self.dims, field, width)
        if np.ndim(given) and len(given) != len(dims):
            raise UsageError(
                f"`{name}` has {len(given)} numbers, but the step treats {len(dims)} dimensions of {field.key!r}. "
                "Give one for each, or one for all."
            )
        numbers = np.full(width, otherwise, np.float64)
        numbers[dims] = otherwise if given is None else given
        return numbers


@transform("rescale")
class Rescale(_WithNumbers):
    """Replace x by x * scale + offset, or go from one unit or range to another. Nothing is clipped.

    The result is float32, or float64 for a float64 field. The inverse is exact but for rounding.

    Example:
        rescale: {keys: [action], dims: [-1], scale: -1, offset: 1}
    """

    changes_units = True

    scale: Numbers = option(1.0, "The factor, or one for each treated dimension.")
    offset: Numbers = option(0.0, "What is added afterwards, or one for each treated dimension.")
    source: Unit | Range | None = option(
        None, "In place of those two: the unit, or the ends of a range, such as [0, 0.08].", alias="from"
    )
    to: Unit | Range | None = option(None, "The unit, or what the ends of that range become.")
    unit: str | None = option(None, "The field's unit afterwards. By default `to` if all is converted, or else none.")

    @model_validator(mode="after")
    def _options_agree(self) -> Any:
        if (self.source is None) != (self.to is None) or (self.to and (self.scale, self.offset) != (1, 0)):
            raise ValueError("give `from` and `to`, or else `scale` and `offset`")
        scale, offset = self._line()
        if not np.all(scale) or not np.isfinite(scale).all():
            raise ValueError("a scale of 0, or a range whose ends are equal, could not be undone")
        if np.all(np.equal(scale, 1)) and not np.any(offset):
            raise ValueError("it would change nothing. Give a `scale` or an `offset`, or different `from` and `to`")
        return self

    def _line(self) -> tuple[Numbers, Numbers]:
        if self.source is None:
            return self.scale, self.offset
        if isinstance(self.source, tuple) and isinstance(self.to, tuple):
            (low, high), (new_low, new_high) = self.source, self.to
            scale = (new_high - new_low) / (high - low) if high != low else 0.0
            return scale, new_low - low * scale
        for sizes in (_ANGLES, _LENGTHS):
            if self.source in sizes and self.to in sizes:
                return sizes[str(self.source)] / sizes[str(self.to)], 0.0
        raise ValueError("`from` and `to` must both be angles, lengths or ranges")

    def bind(self, schema: Schema) -> Iterable[Part]:
        for field in self.fields(schema):
            width = width_of(field)
            numbers = self._numbers(field, width) if width else None
            parts = [self._part(part, field, numbers[0]) for part in field.parts] if numbers else field.parts
            is_whole = self.treated(field, width).all() if width else self.dims is self.skip is self.mask is None
            converted = self.to if isinstance(self.to, str) else None
            if converted and is_whole and field.unit == converted:
                raise UsageError(f"{field.key!r} is in {converted} already. Remove the step, or correct its `unit`.")
            scaled = float_field(field).replace(unit=self.unit or (converted if is_whole else None), parts=parts)
            yield Compute(scaled, [field], partial(self._forward, field, scaled), takes="arrays")
            yield Undo(Compute(field, [scaled], partial(self._backward, field), takes="arrays"), math.inf)

    def _part(self, part: VectorPart, field: Field, scale: Array) -> VectorPart:
        """With the unit that its angles have afterwards, which later steps on rotations go by."""
        angles = part.rotation_dims or part.dims
        wrong = part.position_dims if self.to in _ANGLES else part.rotation_dims if self.to in _LENGTHS else range(0)
        if (scale[wrong] != 1).any():
            raise UsageError(
                f"not all of the part {part.name!r} of {field.key!r} is in {self.source}. Narrow `dims` down."
            )
        factors = np.abs(scale[angles])
        if not (part.form or part.unit) or (factors == 1).all():
            return part
        if np.allclose(factors, math.pi / 180, rtol=1e-2, atol=0):
            return replace(part, unit=None)
        if not part.unit and np.allclose(factors, 180 / math.pi, rtol=1e-2, atol=0):
            return replace(part, unit="degrees")
        if part.unit or self.to in _ANGLES:
            raise UsageError(
                f"the angles of the part {part.name!r} of {field.key!r} would be neither all in degrees nor all in "
                "radians. Convert them together, or correct the part's `unit`."
            )
        return part

    def _numbers(self, field: Field, width: int) -> tuple[Array, Array]:
        scale, offset = self._line()
        return self.spread("scale", scale, 1, field, width), self.spread("offset", offset, 0, field, width)

    def _forward(self, field: Field, scaled: Field, values: Array) -> Array:
        vectors = as_vectors(values, field)
        scale, offset = self._numbers(field, vectors.shape[-1])
        return restore(vectors * scale + offset, scaled).reshape(np.shape(values))

    def _backward(self, field: Field, values: Array) -> Array:
        vectors = as_vectors(values, field)
        scale, offset = self._numbers(field, vectors.shape[-1])
        return restore((vectors - offset) / scale, field).reshape(np.shape(values))


@transform("clip")
class Clip(_WithNumbers):
    """Limit values to a range. `refold check` says how many are clipped.

    The inverse cannot bring back what was cut off. It passes a command on as it is, unless `clip_inverse` is set.

    Example:
        clip: {keys: [action], dims: [-1], min: 0, max: 1}
    """

    min: Numbers | None = option(None, "The least value, or one for each treated dimension.")
    max: Numbers | None = option(None, "The greatest value, or one for each treated dimension.")
    clip_inverse: bool = option(False, "Also limit the commands that `invert` gives.")

    @model_validator(mode="after")
    def _has_a_limit(self) -> Any:
        if self.min is None and self.max is None:
            raise ValueError("give `min`, `max` or both")
        return self

    @property
    def is_idempotent(self) -> bool:
        return True

    def bind(self, schema: Schema) -> Iterable[Part]:
        for field in self.fields(schema):
            if width := width_of(field):
                self._ends(field, width)
            clip = partial(self._clip, field)
            yield ComputeWithLimits(field, [field], clip, takes="arrays", limits=partial(self._limits, field))
            backward = clip if self.clip_inverse else partial(restore, field=field)
            yield Undo(Compute(field, [field], backward, takes="arrays"), math.inf)

    def _ends(self, field: Field, width: int) -> tuple[Array, Array]:
        low, high = (
            self.spread("min", self.min, -np.inf, field, width),
            self.spread("max", self.max, np.inf, field, width),
        )
        if "float" not in field.dtype:
            low, high = np.ceil(low), np.floor(high)
        if (low > high).any():
            raise UsageError(f"no value of {field.key!r} lies between `min` and `max`. Lower one, or raise the other.")
        return low, high

    def _limits(self, field: Field) -> list[Limit]:
        if not (width := width_of(field)):
            return []
        low, high = self._ends(field, width)
        return [ValueRange(np.where(np.isinf(low), np.nan, low), np.where(np.isinf(high), np.nan, high), True)]

    def _clip(self, field: Field, values: Array) -> Array:
        vectors = as_vectors(values, field)
        clipped = vectors.clip(*self._ends(field, vectors.shape[-1]))
        # Through float64, a large integer would change even where it is not clipped.
        kept = (clipped == vectors) & (vectors.dtype == field.dtype)
        result = restore(clipped, field)
        np.copyto(result, vectors, "unsafe", where=kept)
        return result.reshape(np.shape(values))
