"""A batch that workers fill in, each sample straight into its place."""

from __future__ import annotations

from collections.abc import Mapping
from itertools import product
from typing import Any

import numpy as np

from refold.data.column import ArrayColumn
from refold.data.episode import Episode
from refold.data.schema import Schema
from refold.data.values import Array, box, elements, is_boxed, lead_shape, resolve
from refold.media.warp import resolve_together
from refold.recipe.collate import collate


class Batch:
    def __init__(self, schema: Schema, size: int) -> None:
        self._schema = schema
        self._size = size
        self._values: dict[str, Array] = {}
        self._absent: list[tuple[str, tuple[int, ...]]] = []
        for key, field in schema.items():
            if field.is_numeric and not field.is_ragged:
                self._values[key] = np.empty((size, *field.window, *field.fixed_shape), field.dtype)
            else:
                self._values[key] = np.empty((size, *field.window), object)

    def put(self, rows: Array, values: Mapping[str, Array], picked: Array | slice) -> None:
        """Samples `picked` of `values` become `rows`. Threads may put different rows at once."""
        for key, target in self._values.items():
            given = values[key][picked]
            if not is_boxed(given) and not is_boxed(target):
                target[rows] = given
                continue
            field = self._schema[key]
            if not is_boxed(given):
                given = box(elements(given, field), lead_shape(given, field))
            if not field.is_numeric:
                target[rows] = given
                continue
            resolve_together(given.flat)
            for place, cell in zip(product(rows.tolist(), *map(range, given.shape[1:])), given.flat, strict=True):
                if is_boxed(target):
                    target[place] = None if cell is None else np.array(resolve(cell))
                elif cell is None:
                    self._absent.append((key, place))
                else:
                    target[place] = resolve(cell)

    def values(self) -> dict[str, Array]:
        """Only once every row is in."""
        for key, place in self._absent:
            if not is_boxed(dense := self._values[key]):
                self._values[key] = box(elements(dense, self._schema[key]), lead_shape(dense, self._schema[key]))
            self._values[key][place] = None
        return self._values

    def episode(self) -> Episode:
        return Episode(self._schema, {key: ArrayColumn(values) for key, values in self.values().items()}, self._size)

    def collated(self) -> dict[str, Any]:
        return collate(self.values(), self._schema, is_owned=True)
