"""One schema for several datasets, and where they cannot agree."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from refold.data.column import Column, each_array
from refold.data.dataset import Conflict, Dataset
from refold.data.episode import Episode
from refold.data.field import Field, order_of
from refold.data.parts import forms_differ, in_order
from refold.data.schema import Schema
from refold.data.values import Array
from refold.errors import DataError, UsageError, listing, warn


class Reconciled:
    """The schema has the fields of all. Classes are united and numbers widened; the rest are `conflicts`."""

    def __init__(self, parts: Sequence[Dataset]) -> None:
        names = [part.reader.name for part in parts]
        self._names = names if len(set(names)) == len(names) else [str(part.reader.location) for part in parts]
        self._changes: list[dict[str, Callable[[Array], Array]]] = [{} for _ in parts]
        self.conflicts: dict[str, Conflict] = {}
        keys = {key: None for part in parts for key in part.schema}
        fields = [self._unite(key, [part.schema.get(key) for part in parts]) for key in keys]
        rates = [part.schema.fps for part in parts]
        if len(set(rates) - {None}) > 1:
            each = self._each([f"{rate:g} fps" if rate else "none" for rate in rates])
            others = "".join(f"\n  - {key}: {conflict.reason}" for key, conflict in self.conflicts.items())
            message = f"the sources differ in their frame rate: {each}. Run `subsample` on the faster first."
            raise UsageError(f"{message} They also differ in these fields:{others}" if others else message)
        self.schema = Schema(fields, None if None in rates else rates[0])

    def columns(self, part: int, episode: Episode) -> Mapping[str, Column]:
        changed = {key: each_array(episode.columns[key], change) for key, change in self._changes[part].items()}
        return {**episode.columns, **changed} if changed else episode.columns

    def _each(self, values: Sequence[Any]) -> str:
        return listing(f"{value} in {name}" for value, name in zip(values, self._names, strict=True))

    def _unite(self, key: str, fields: Sequence[Any]) -> Field:
        first: Field = next(filter(None, fields))
        if None in fields:
            lacking = [name for name, field in zip(self._names, fields, strict=True) if field is None]
            self.conflicts[key] = Conflict(f"it is missing from {listing(lacking)}")
            return first
        described = self._each([field.describe() for field in fields])
        if not first.is_picture:  # An encoding of numbers is there to keep them exact.
            first = first.replace(encoding=next((field.encoding for field in fields if field.encoding), None))
        dtypes = {field.dtype for field in fields}
        if len(dtypes) > 1 and not first.is_picture and len({dtype.rstrip("0123456789") for dtype in dtypes}) == 1:
            first = first.replace(dtype=np.result_type(*dtypes).name)
            warn(f"{key!r} is {described}. All become {first.dtype}.")
            for changes in self._changes:
                changes[key] = partial(np.asarray, dtype=first.dtype)
            fields = [field.replace(dtype=first.dtype) for field in fields]
        shapes = {field.with_size(None).shape if first.is_picture else field.shape for field in fields}
        if len(shapes) > 1 or len({field.dtype for field in fields}) > 1:
            self.conflicts[key] = Conflict(f"it is {described}")
        elif len({field.shape for field in fields}) > 1:
            self.conflicts[key] = Conflict(f"it is {described} (`resize` would fix that)", is_of_size=True)
            return first.with_size(None)
        elif len(units := {field.unit for field in fields} - {None}) > 1:
            self.conflicts[key] = Conflict(f"its unit is {' or '.join(sorted(units))}")
        elif len({field.channels_flipped for field in fields}) > 1:
            self.conflicts[key] = Conflict(f"its channels are {self._each([_order(field) for field in fields])}")
        elif len({field.names for field in fields} - {None}) > 1:
            if all(field.kind == "category" and field.names for field in fields):
                return self._unite_classes(first, fields)
            self._match_dimensions(key, fields)
        names = next((field.names for field in fields if field.names), None)
        parts = [in_order(field.parts, order_of(field.dimension_names, names)) for field in fields]
        if forms_differ(parts):
            told = self._each([" and ".join(part.describe() for part in field.parts) or "none" for field in fields])
            self.conflicts.setdefault(key, Conflict(f"its parts are {told} (`convert_rotation` would fix that)"))
        return first.replace(names=names, parts=max(parts, key=lambda own: (any(p.form for p in own), bool(own))))

    def _match_dimensions(self, key: str, fields: Sequence[Field]) -> None:
        wanted = next(field.names for field in fields if field.names)
        told = f"its dimensions are {self._each([field.names for field in fields])}"
        for changes, field in zip(self._changes, fields, strict=True):
            if order := order_of(field.dimension_names, wanted):
                changes[key] = partial(_reordered, order, field.dtype)
            elif field.names not in (None, wanted):
                pairs = zip(field.names or (), wanted, strict=False)
                if not field.dimension_names or any(own != other and own in wanted for own, other in pairs):
                    self.conflicts[key] = Conflict(told)
                    return
        warn(f"{key!r}: {told}. All get the first's: by name where they are the same names, and else by position.")

    def _unite_classes(self, first: Field, fields: Sequence[Field]) -> Field:
        names = list(first.names or ())
        known = set(names)
        names += {name: None for field in fields for name in field.names or () if name not in known}
        numbers = {name: number for number, name in enumerate(names)}
        for changes, field in list(zip(self._changes, fields, strict=True))[1:]:
            changes[first.key] = partial(_renumber, np.array([numbers[n] for n in field.names or ()], first.dtype))
        return first.replace(names=tuple(names))


def _order(field: Field) -> str:
    return "flipped" if field.channels_flipped else "not flipped"


def _reordered(order: Sequence[int], dtype: str, values: Array) -> Array:
    return np.take(np.asarray(values, dtype), order, axis=-1)


def _renumber(numbers: Array, values: Array) -> Array:
    if np.any(values >= len(numbers)):
        raise DataError(f"it has the class {np.max(values)}, but only {len(numbers)} names.")
    return np.where(values < 0, values, numbers.take(values, mode="clip")).astype(numbers.dtype)
