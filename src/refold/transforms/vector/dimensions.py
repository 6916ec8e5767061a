"""What the steps on vectors of numbers share: choosing fields and dimensions, and keeping their dtypes."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
from pydantic import StrictInt, StrictStr, model_validator

from refold.data.field import Field, Kind, dimension_name, mask_key
from refold.data.schema import Schema
from refold.data.values import Array
from refold.errors import DataError, UsageError, listing, suggest, warn
from refold.media.codecs import with_fitting_encoding
from refold.transforms.base import Transform, pick, require_numbers
from refold.transforms.options import Keys, option
from refold.transforms.vector.cast import convert

Dims = tuple[StrictInt | StrictStr, ...]
"""Positions on the last axis: numbers, which count from the end if negative, or names of dimensions or parts."""

VECTOR_KINDS: tuple[Kind, ...] = ("array", "category", "tokens")


def state_its_shape(key: str) -> str:
    """The remedy for a field whose width is not known."""
    return f"Fit the recipe to a dataset, or state it, as in `fields: {{{key}: {{shape: [7]}}}}`."


def pick_numbers(schema: Schema, keys: Sequence[str], kinds: Sequence[Kind] = ("array",)) -> list[Field]:
    """As `pick`, and a glob also passes over the masks of other fields."""
    masks = {mask_key(key) for key in schema} - set(keys)
    fields = [field for field in pick(schema, keys, kinds) if field.key not in masks]
    if not fields:
        raise UsageError(f"{listing(keys)} matches only masks. Name the fields themselves.")
    for field in fields:
        require_numbers(field)
    return fields


def width_of(field: Field) -> int | None:
    """The length of the last axis. A single number is a vector of one."""
    return field.shape[-1] if field.shape else 1


def as_vectors(values: Array, field: Field) -> Array:
    return np.asarray(values) if field.shape else np.asarray(values)[..., None]


def float_field(field: Field) -> Field:
    """The field as float32, unless it is float64."""
    return with_fitting_encoding(field.replace(dtype="float64" if field.dtype == "float64" else "float32"))


def restore(values: Array, field: Field) -> Array:
    """Computed numbers in the field's own dtype. An integer takes the nearest value that it can hold."""
    if "float" in field.dtype:
        with suppress(FloatingPointError), np.errstate(over="raise"):  # Only an overflow needs `convert`, to name it.
            return np.asarray(values).astype(field.dtype)
    return convert(values, field.dtype, "nearest", clip="float" not in field.dtype, field=field)


def rounding_error(magnitude: Array, field: Field) -> Array:
    """The most that `restore` and the arithmetic before it add to an error."""
    if "float" not in field.dtype:
        return np.full_like(magnitude, 0.5)
    limits = np.finfo(field.dtype)
    return np.asarray(magnitude * (float(limits.eps) + 4 * np.finfo(float).eps) + float(limits.smallest_subnormal))


def positions(dims: Dims, field: Field, width: int) -> list[int]:
    """A part's name stands for all its dimensions, unless a dimension has that name too.

    `poses` stands for all parts that have a form, and `rotations` for those less their positions.
    """
    found = []
    runs: dict[str, Sequence[int]] = {part.name: part.dims for part in field.parts}
    if formed := [part for part in field.parts if part.form]:
        runs.setdefault("poses", [dim for part in formed for dim in part.dims])
        runs.setdefault("rotations", [dim for part in formed for dim in part.rotation_dims])
    parts: dict[int | str, Sequence[int | str]] = {
        name: run for name, run in runs.items() if name not in (field.names or ())
    }
    for dim in (each for given in dims for each in parts.get(given, [given])):
        if isinstance(dim, str):
            if dim not in (field.names or ()):
                known = [*map(str, parts), *(field.names or ())]
                hint = suggest(dim, known) if known else "It has no names, so give a number."
                raise UsageError(f"{field.key!r} has no dimension {dim!r}. {hint}")
            places = [place for place, name in enumerate(field.names or ()) if name == dim]
            if len(places) > 1:  # Fitted recipes rely on the first being taken, so this is no error.
                warn(
                    f"{field.key!r} has {len(places)} dimensions called {dim!r}, and only the first is taken. "
                    f"Give their numbers in place of the name: {listing(places)}."
                )
            dim = places[0]
        if not -width <= dim < width:
            raise UsageError(f"{field.key!r} has no dimension {dim}. Choose from 0 to {width - 1}.")
        found.append(dim % width)
    return found


def flags(given: Sequence[bool] | Dims, field: Field, width: int) -> Array:
    """One bool for each dimension, from as many bools or from the positions of those that are true."""
    if not given or not all(isinstance(flag, bool) for flag in given):
        return np.isin(np.arange(width), positions(tuple(given), field, width))
    if len(given) != width:
        raise UsageError(
            f"the mask has {len(given)} entries, but {field.key!r} has {width} dimensions. "
            "Give one for each, and a step of its own to a field of another width."
        )
    return np.array(given)


class OnDimensions(Transform):
    """A step that treats some dimensions of each field, and leaves the others as they are."""

    keys: Keys = option(about="Names or globs.")
    mask: tuple[bool, ...] | Mapping[str, tuple[bool, ...]] | None = option(
        None, "True for each dimension to treat, or such a list by key. By default, all."
    )
    dims: Dims | None = option(None, "In place of `mask`: the numbers or names of those to treat. -1 is the last.")
    skip: Dims | None = option(None, "In place of `mask`: the numbers or names of those to leave.")

    @model_validator(mode="after")
    def _one_way_to_choose(self) -> Any:
        if sum(given is not None for given in (self.mask, self.dims, self.skip)) > 1:
            raise ValueError("give only one of `mask`, `dims` and `skip`")
        return self

    def fields(self, schema: Schema) -> list[Field]:
        fields = pick_numbers(schema, self.keys)
        keys = [field.key for field in fields]
        for key in self.mask if isinstance(self.mask, Mapping) else ():
            if key not in keys:
                raise UsageError(f"`mask` names {key!r}, which is not among `keys`. {suggest(key, keys)}")
        for field in fields:
            if width := width_of(field):
                self.chosen(field, width)
        return fields

    def chosen(self, field: Field, width: int) -> Array | None:
        """The dimensions to treat, or None if the options do not say."""
        mask = self.mask.get(field.key) if isinstance(self.mask, Mapping) else self.mask
        given = next((given for given in (mask, self.dims, self.skip) if given is not None), None)
        if given is None:
            return None
        named = flags(given, field, width)
        return named if self.skip is None else ~named

    def treated(self, field: Field, width: int) -> Array:
        chosen = self.chosen(field, width)
        return np.ones(width, bool) if chosen is None else chosen


def require_finite(field: Field, vectors: Array, treated: Array | bool = True, frames: Array | None = None) -> None:
    """`frames` numbers the first axis, for the message."""
    finite = np.isfinite(vectors)
    if not finite.all() and (bad := ~finite & treated).any():
        at = np.argwhere(bad)[0]
        raise DataError(
            f"dimension {dimension_name(field, int(at[-1]))} is {vectors[tuple(at)]}, which cannot be coded. "
            "Fix the value where it is made, or leave its episode out.",
            frame=None if frames is None else int(frames[at[0]]),
        )
