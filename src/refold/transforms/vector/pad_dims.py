"""Pad a vector to a model's width."""

from __future__ import annotations

from collections.abc import Iterable
from functools import partial

import numpy as np
from pydantic import FiniteFloat

from refold.data.field import Field
from refold.data.schema import Schema
from refold.data.values import Array
from refold.errors import DataError, UsageError
from refold.transforms.base import Transform, require_unused, transform
from refold.transforms.meaning import with_dimensions
from refold.transforms.ops import Compute, Part, Undo
from refold.transforms.options import Keys, option
from refold.transforms.vector.dimensions import (
    as_vectors,
    pick_numbers,
    restore,
    state_its_shape,
    width_of,
)


@transform("pad_dims")
class PadDims(Transform):
    """Pad the last axis to a model's width.

    The inverse cuts the padding off, whatever a policy put there, and is exact.

    Example:
        pad_dims: {keys: [action, observation/state], width: 32}
    """

    keys: Keys = option(about="Names or globs.")
    width: int = option(about="The number of dimensions afterwards.", ge=1, le=1 << 20)
    value: FiniteFloat = option(0.0, "What the new dimensions hold.")
    add_mask: bool = option(False, "Also write `KEY_dim_mask`, which is true for the real dimensions.")

    @property
    def is_idempotent(self) -> bool:
        return True

    def bind(self, schema: Schema) -> Iterable[Part]:
        for field in pick_numbers(schema, self.keys, ("array", "tokens")):
            if (width := width_of(field) or 0) > self.width:
                raise UsageError(f"{field.key!r} is {field.describe()}, wider than {self.width}. Raise `width`.")
            if "float" not in field.dtype and restore(np.array([self.value]), field) != self.value:
                raise UsageError(f"{field.key!r} is {field.dtype}, which cannot hold {self.value}. Change `value`.")
            runs = [(field, range(width)), (None, range(width, self.width))]
            padded = with_dimensions(field.replace(shape=(*field.shape[:-1], self.width)), runs)
            if self.add_mask:
                real = field.derive(key=f"{field.key}_dim_mask", dtype="bool", shape=padded.shape, fill=0)
                require_unused(schema, real.key)
                yield Compute(real, [field], partial(self._mark, field), takes="arrays")
            yield Compute(padded, [field], partial(self._pad, field), takes="arrays")
            yield Undo(Compute(field, [padded], partial(self._trim, field), takes="arrays"))

    def _pad(self, field: Field, values: Array) -> Array:
        vectors = as_vectors(values, field)
        if vectors.shape[-1] > self.width:
            raise DataError(f"it has {vectors.shape[-1]} dimensions, more than {self.width}. Raise `width`.")
        padded = np.full((*vectors.shape[:-1], self.width), self.value, field.dtype)
        padded[..., : vectors.shape[-1]] = vectors
        return padded

    def _mark(self, field: Field, values: Array) -> Array:
        *lead, width = as_vectors(values, field).shape
        return np.broadcast_to(np.arange(self.width) < width, (*lead, self.width))

    def _trim(self, field: Field, padded: Array) -> Array:
        if (width := width_of(field)) is None:
            raise UsageError(f"its width before padding is not known. {state_its_shape(field.key)}")
        if padded.shape[-1] != self.width:
            raise DataError(f"it has the length {padded.shape[-1]}, but the step gives {self.width}. Pass that.")
        return restore(padded[..., :width] if field.shape else padded[..., 0], field)
