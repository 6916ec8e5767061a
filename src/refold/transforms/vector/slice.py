"""Cut a vector into fields."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from functools import partial

import numpy as np
from pydantic import FiniteFloat, StrictInt, StrictStr

from refold.data.field import Field, mask_key
from refold.data.schema import Schema
from refold.data.values import Array
from refold.errors import DataError, UsageError
from refold.transforms.base import Transform, require_unused, transform
from refold.transforms.meaning import with_dimensions
from refold.transforms.ops import Compute, Move, Part, Undo, scratch
from refold.transforms.options import option
from refold.transforms.vector.dimensions import (
    VECTOR_KINDS,
    pick_numbers,
    positions,
    restore,
    state_its_shape,
    width_of,
)


@transform("slice")
class Slice(Transform):
    """Cut a vector into fields.

    The inverse joins them, exactly. Dimensions that no part takes come back as `apply` saw them, or as `fill`.

    Example:
        slice: {key: action, into: {action/arm: [0, 6], action/gripper: 6}}
    """

    key: str = option(about="The vector.")
    into: Mapping[str, StrictInt | StrictStr | tuple[int | None, int | None]] = option(
        about="Each new field with its [start, stop], as in Python, a part's name, or a single dimension.",
        min_length=1,
    )
    keep: bool = option(False, "Keep the vector too.")
    fill: FiniteFloat | None = option(None, "What the inverse puts in dimensions that no part takes.")

    def bind(self, schema: Schema) -> Iterable[Part]:
        whole = pick_numbers(schema, [schema[self.key].key], VECTOR_KINDS)[0]
        if not whole.shape:
            raise UsageError(f"{whole.key!r} is a single number, and the step takes a vector. Use `rename`.")
        width = width_of(whole) or self._implied_width(whole)
        whole = whole.replace(shape=(*whole.shape[:-1], width))
        places = {key: self._place(key, whole, width) for key in self.into}
        parts = [_part(whole, key, place) for key, place in places.items()]
        left = np.ones(width, bool)  # The dimensions that no part takes.
        for part in parts:
            require_unused(schema if self.keep else schema.without([whole.key]), part.key)
            left[places[part.key]] = False
        rest = scratch(f"the rest of {whole.key}", (*whole.shape[:-1], None), whole.dtype)
        remembered = [rest] if left.any() and self.fill is None and not self.keep else []
        if remembered:
            yield Compute(rest, [whole], partial(_take, left, width), takes="arrays")
        for part in sorted(parts, key=lambda part: part.key == whole.key):  # One that replaces the vector goes last.
            yield Compute(part, [whole], partial(_take, places[part.key], width), takes="arrays")
        mask = schema.get(mask_key(whole.key)) if whole.window else None
        masks = [(mask.key, mask.replace(key=mask_key(key))) for key in places] if mask else []
        gone = [whole.key, mask.key] if mask else [whole.key]
        yield Move(masks, drop=[] if self.keep or whole.key in places else gone)
        if not (self.keep and left.any()):
            filled = [*places.values(), left] if remembered else [*places.values()]
            join = partial(_put_together, whole, filled, self.fill or 0)
            yield Undo(Move(drop=[key for key in places if key != whole.key]))
            lost = left.any() and not remembered
            undo = Compute(whole, [*parts, *remembered], join, takes="arrays")
            yield Undo(undo, math.inf if lost else 0, after_storage=not remembered)

    def _implied_width(self, whole: Field) -> int:
        """For a target that `apply` has not seen: the parts are taken to reach its end."""
        places = [place for place in self.into.values() if not isinstance(place, str)]
        spans = [(place, place + 1) if isinstance(place, int) else place for place in places]
        spans += [part.span for part in whole.parts]
        if not spans or any(stop is None or min(start or 0, stop) < 0 for start, stop in spans):
            raise UsageError(f"the width of {self.key!r} is not known. {state_its_shape(self.key)}")
        return max(stop or 0 for _, stop in spans)

    def _place(self, key: str, whole: Field, width: int) -> int | slice:
        place = self.into[key]
        if isinstance(place, int | str):
            dims = positions((place,), whole, width)
            return dims[0] if isinstance(place, int) or place in (whole.names or ()) else slice(dims[0], dims[-1] + 1)
        if any(abs(end or 0) > width for end in place) or not range(width)[slice(*place)]:
            raise UsageError(f"{whole.key!r} has {width} dimensions, so {key!r} cannot be {list(place)}. Fix `into`.")
        return slice(*place)


def _part(whole: Field, key: str, place: int | slice) -> Field:
    dims = range(place, place + 1) if isinstance(place, int) else range(width_of(whole) or 0)[place]
    shape = whole.shape[:-1] if isinstance(place, int) else (*whole.shape[:-1], len(dims))
    part = whole.derive(key=key, kind=whole.kind, dtype=whole.dtype, shape=shape, unit=whole.unit)
    if whole.kind == "category":
        return part.replace(names=whole.names)
    return part if shape and isinstance(place, int) else with_dimensions(part, [(whole, dims)])


def _take(place: int | slice | Array, width: int, values: Array) -> Array:
    if values.shape[-1] != width:
        raise DataError(f"the vector has {values.shape[-1]} dimensions, but the step cuts one of {width}. Pass that.")
    return values[..., place]


def _put_together(whole: Field, places: Sequence[int | slice | Array], fill: float, *values: Array) -> Array:
    width = width_of(whole) or 0
    pieces = [
        np.asarray(piece)[..., None] if isinstance(at, int) else piece for at, piece in zip(places, values, strict=True)
    ]
    try:
        joined = np.full((*np.broadcast_shapes(*(piece.shape[:-1] for piece in pieces)), width), fill, whole.dtype)
    except ValueError:
        raise DataError("its parts differ in their number of steps. Pass as many of each, or set `fill`.") from None
    for place, piece in zip(places, pieces, strict=True):
        dims = np.atleast_1d(np.arange(width)[place])
        if piece.shape[-1] != len(dims):
            raise DataError(f"a part has the length {piece.shape[-1]}, but the step gives {len(dims)}. Pass that.")
        joined[..., dims] = restore(piece, whole)
    return joined
