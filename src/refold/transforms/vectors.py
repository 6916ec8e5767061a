"""Join fields into one vector, cut one into fields, and pad one to a model's width."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from functools import partial, reduce
from itertools import accumulate

import numpy as np
from pydantic import FiniteFloat, StrictInt

from refold.data.errors import DataError, UsageError
from refold.data.field import Field, Shape, mask_key
from refold.data.schema import Schema
from refold.data.values import Array, box, dense, elements, lead_shape, resolve
from refold.transforms.base import Transform, require_unused, transform
from refold.transforms.cast import convert
from refold.transforms.dimensions import STATE_ITS_SHAPE, as_vectors, pick_numbers, positions, restore, width_of
from refold.transforms.ops import Compute, Move, Part, Undo, scratch
from refold.transforms.options import Keys, option

_KINDS = ("array", "category", "tokens")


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
        parts = pick_numbers(schema, self.keys, _KINDS)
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
        dtypes = [part.dtype for part in parts]
        floats = [dtype for dtype in dtypes if "float" in dtype]
        dtype = np.result_type(*(floats or (["float64"] if self.allow_missing else dtypes))).name
        names = [name for part in parts for name in ((part.names or ()) if part.shape else [part.key])]
        joined = Field(
            self.into,
            "tokens" if all(part.kind == "tokens" for part in parts) and not self.allow_missing else "array",
            dtype,
            (*shapes[0][:-1], ends[-1]),
            window=parts[0].window,
            ahead=parts[0].ahead,
            names=tuple(names) if len(names) == ends[-1] and any(part.names for part in parts) else None,
        )
        yield Compute(joined, parts, partial(self._join_columns, parts, shapes, dtype), takes="columns")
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
            cut = partial(_cut, slice(*ends[number : number + 2]), len(joined.shape), parts[number])
            if self.allow_missing and "float" not in parts[number].dtype:
                cell = partial(_cut_unless_missing, slice(*ends[number : number + 2]), parts[number])
                yield Undo(Compute(parts[number], [joined], cell))
            else:
                yield Undo(Compute(parts[number], [joined], cut, takes="arrays"))

    def _join_columns(self, parts: Sequence[Field], shapes: Sequence[Shape], dtype: str, *columns: Array) -> Array:
        stacked = [array for array in map(dense, columns, parts) if array is not None]
        if len(stacked) == len(parts):
            return _join(parts, shapes, dtype, *stacked)
        rows = zip(*map(elements, columns, parts), strict=True)
        return box((self._join_row(parts, shapes, dtype, row) for row in rows), lead_shape(columns[0], parts[0]))

    def _join_row(
        self, parts: Sequence[Field], shapes: Sequence[Shape], dtype: str, row: Sequence[Array | None]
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
                np.full([side or 0 for side in shape], np.nan, dtype)
                if cell is None
                else _join([part], [shape], dtype, resolve(cell))
                for part, shape, cell in zip(parts, shapes, row, strict=True)
            ],
            axis=-1,
        )

    def _shape(self, part: Field) -> tuple[int, ...]:
        if part.is_ragged:
            raise UsageError(f"the width of {part.key!r} is not known. {STATE_ITS_SHAPE.format(part.key)}")
        shape = tuple(side or 0 for side in part.shape)
        return (math.prod(shape),) if self.flatten or not shape else shape


def _join(parts: Sequence[Field], shapes: Sequence[Shape], dtype: str, *values: Array) -> Array:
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


@transform("slice")
class Slice(Transform):
    """Cut a vector into fields.

    The inverse joins them, exactly. Dimensions that no part takes come back as `apply` saw them, or as `fill`.

    Example:
        slice: {key: action, into: {action/arm: [0, 6], action/gripper: 6}}
    """

    key: str = option(about="The vector.")
    into: Mapping[str, StrictInt | tuple[int | None, int | None]] = option(
        about="Each new field with its [start, stop], as in Python, or with one dimension for a single number.",
        min_length=1,
    )
    keep: bool = option(False, "Keep the vector too.")
    fill: FiniteFloat | None = option(None, "What the inverse puts in dimensions that no part takes.")

    def bind(self, schema: Schema) -> Iterable[Part]:
        whole = pick_numbers(schema, [schema[self.key].key], _KINDS)[0]
        if not whole.shape:
            raise UsageError(f"{whole.key!r} is a single number, and the step takes a vector. Use `rename`.")
        width = width_of(whole) or self._implied_width()
        whole = whole.replace(shape=(*whole.shape[:-1], width))
        places = {key: self._place(key, whole, width) for key in self.into}
        parts = [_part(whole, key, place) for key, place in places.items()]
        left = np.ones(width, bool)
        for part in parts:
            require_unused(schema if self.keep else schema.without([whole.key]), part.key)
            left[places[part.key]] = False
        rest = scratch(f"the rest of {whole.key}", (*whole.shape[:-1], None), whole.dtype)
        remembered = [rest] if left.any() and self.fill is None and not self.keep else []
        if remembered:
            yield Compute(rest, [whole], partial(_take, left, width), takes="arrays")
        for part in sorted(parts, key=lambda part: part.key == whole.key):
            yield Compute(part, [whole], partial(_take, places[part.key], width), takes="arrays")
        mask = schema.get(mask_key(whole.key)) if whole.window else None
        masks = [(mask.key, mask.replace(key=mask_key(key))) for key in places] if mask else []
        gone = [] if self.keep or whole.key in places else [whole.key, *(old for old, _ in masks[:1])]
        yield Move(masks, drop=gone)
        if not (self.keep and left.any()):
            join = partial(_put_together, whole, [*places.values(), *[left] * len(remembered)], self.fill or 0)
            yield Undo(Move(drop=[key for key in places if key != whole.key]))
            lost = left.any() and not remembered
            undo = Compute(whole, [*parts, *remembered], join, takes="arrays")
            yield Undo(undo, math.inf if lost else 0, after_storage=not remembered)

    def _implied_width(self) -> int:
        """For a target that `apply` has not seen: the parts are taken to reach its end."""
        spans = [(place, place + 1) if isinstance(place, int) else place for place in self.into.values()]
        if any(stop is None or min(start or 0, stop) < 0 for start, stop in spans):
            raise UsageError(f"the width of {self.key!r} is not known. {STATE_ITS_SHAPE.format(self.key)}")
        return max(stop or 0 for _, stop in spans)

    def _place(self, key: str, whole: Field, width: int) -> int | slice:
        place = self.into[key]
        if isinstance(place, int):
            return positions((place,), whole, width)[0]
        if any(abs(end or 0) > width for end in place) or not range(width)[slice(*place)]:
            raise UsageError(f"{whole.key!r} has {width} dimensions, so {key!r} cannot be {list(place)}. Mend `into`.")
        return slice(*place)


def _part(whole: Field, key: str, place: int | slice) -> Field:
    if isinstance(place, int):
        return Field(
            key, whole.kind, whole.dtype, whole.shape[:-1], window=whole.window, ahead=whole.ahead, unit=whole.unit
        )
    width = len(range(width_of(whole) or 0)[place])
    names = whole.names[place] if whole.names and whole.kind != "category" else whole.names
    return _part(whole, key, 0).replace(shape=(*whole.shape[:-1], width), names=names)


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

    def bind(self, schema: Schema) -> Iterable[Part]:
        for field in pick_numbers(schema, self.keys, ("array", "tokens")):
            if (width_of(field) or 0) > self.width:
                raise UsageError(f"{field.key!r} is {field.describe()}, wider than {self.width}. Raise `width`.")
            if "float" not in field.dtype and restore(np.array([self.value]), field) != self.value:
                raise UsageError(f"{field.key!r} is {field.dtype}, which cannot hold {self.value}. Change `value`.")
            padded = field.replace(shape=(*field.shape[:-1], self.width), names=None)
            if self.add_mask:
                real = Field(f"{field.key}_dim_mask", dtype="bool", shape=padded.shape, window=field.window)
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
            raise UsageError(f"its width before padding is not known. {STATE_ITS_SHAPE.format(field.key)}")
        if padded.shape[-1] != self.width:
            raise DataError(f"it has the length {padded.shape[-1]}, but the step gives {self.width}. Pass that.")
        return restore(padded[..., :width] if field.shape else padded[..., 0], field)
