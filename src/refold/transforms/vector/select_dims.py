"""Pick a vector's dimensions, or put them in another order."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from functools import partial

import numpy as np
from pydantic import FiniteFloat

from refold.data.field import Field
from refold.data.schema import Schema
from refold.data.values import Array
from refold.errors import DataError, UsageError
from refold.transforms.base import Transform, transform
from refold.transforms.meaning import with_dimensions
from refold.transforms.ops import Compute, Part, Undo, scratch
from refold.transforms.options import Keys, option
from refold.transforms.vector.dimensions import Dims, pick_numbers, positions, restore, state_its_shape, width_of


@transform("select_dims")
class SelectDims(Transform):
    """Keep these dimensions of a vector, in this order.

    The inverse puts them back in their places, exactly. The others come back as `apply` saw them, or as `fill`.

    Example:
        select_dims: {keys: [observation/state], dims: [1, 0]}
    """

    keys: Keys = option(about="Names or globs.")
    dims: Dims = option(about="The numbers or names of dimensions, or the names of parts.", min_length=1)
    fill: FiniteFloat | None = option(None, "What the inverse puts in the dimensions that are left out.")

    def bind(self, schema: Schema) -> Iterable[Part]:
        for field in pick_numbers(schema, self.keys):
            if not field.shape:
                raise UsageError(f"{field.key!r} is a single number, and the step takes a vector. Leave it out.")
            if (width := width_of(field)) is None:
                raise UsageError(f"the width of {field.key!r} is not known. {state_its_shape(field.key)}")
            dims = positions(self.dims, field, width)
            if len(set(dims)) < len(dims):
                raise UsageError(f"`dims` has a dimension of {field.key!r} twice. List each once.")
            left = sorted({*range(width)} - {*dims})
            remembered = []
            if left and self.fill is None:
                remembered = [scratch(f"the rest of {field.key}", (*field.shape[:-1], len(left)), field.dtype)]
                yield Compute(remembered[0], [field], partial(np.take, indices=left, axis=-1), takes="arrays")
            yield (picked := picking(field, dims))
            put_back = partial(_put_back, field, dims, left, self.fill or 0)
            undo = Compute(field, [picked.field, *remembered], put_back, takes="arrays")
            yield Undo(undo, math.inf if left and not remembered else 0, after_storage=not remembered)


def picking(field: Field, dims: Sequence[int]) -> Compute:
    picked = with_dimensions(field.replace(shape=(*field.shape[:-1], len(dims))), [(field, dims)])
    return Compute(picked, [field], partial(np.take, indices=dims, axis=-1), takes="arrays")


def _put_back(field: Field, dims: list[int], left: list[int], fill: float, picked: Array, *rest: Array) -> Array:
    whole = np.empty((*picked.shape[:-1], len(dims) + len(left)), field.dtype)
    whole[..., dims] = restore(picked, field)
    try:
        whole[..., left] = rest[0] if rest else restore(np.array(fill), field)
    except ValueError:
        raise DataError("it has another number of steps than `apply` saw. Pass as many, or set `fill`.") from None
    return whole
