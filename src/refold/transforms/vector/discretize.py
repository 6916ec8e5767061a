"""Numbers to the ids of bins, and back to the bins' midpoints."""

from __future__ import annotations

import math
from collections.abc import Iterable
from functools import partial
from typing import Any, Literal

import numpy as np
from pydantic import FiniteFloat, model_validator

from refold.data.field import Field, describe_shape, in_dimension, shape_fits
from refold.data.schema import Schema
from refold.data.values import Array
from refold.errors import DataError, UsageError
from refold.transforms.base import FittedTransform, Scan, transform
from refold.transforms.limits import ComputeWithLimits, IdRanges, Limit, ValueRange
from refold.transforms.ops import Compute, Part, Undo
from refold.transforms.options import Keys, option
from refold.transforms.vector.dimensions import (
    pick_numbers,
    require_finite,
    restore,
    rounding_error,
)
from refold.transforms.vector.pooling import pool, require_fixed_shape, state_of

Outside = Literal["clip", "token", "error"]


@transform("discretize")
class Discretize(FittedTransform):
    """Replace each number by the int64 id of its bin.

    A bin includes its lower edge. The inverse gives the bin's midpoint, so a value within the edges is off by
    at most half a bin. It refuses an id that the step cannot give, and a sequence of another length.

    Example:
        discretize: {keys: [action], bins: 256, first_id: 1000}
    """

    keys: Keys = option(about="Names or globs.")
    bins: int = option(256, "The number of intervals.", ge=1, le=1 << 16)
    method: Literal["uniform", "quantile"] = option("uniform", "Equally wide bins, or equally full ones.")
    range: tuple[FiniteFloat, FiniteFloat] | None = option(
        None, "The outer edges of uniform bins, such as [-1, 1]. By default, each dimension's fitted extremes."
    )
    first_id: int = option(0, "The id of the lowest bin.", ge=0, le=1 << 48)
    descending: bool = option(False, "Count the ids down from `first_id`.")
    below: Outside = option("clip", "For a value under the lowest edge. `token` gives the id before `first_id`.")
    above: Outside = option("clip", "For a value over the top edge. `token` gives it, and that edge, one more id.")

    @model_validator(mode="after")
    def _options_agree(self) -> Any:
        if self.range and self.method == "quantile":
            raise ValueError("quantile bins take their edges from the data, so remove `range`")
        if self.range and not self.range[0] < self.range[1]:
            raise ValueError("`range` takes two rising numbers")
        if self.descending and self.first_id < self._indices[1]:
            raise ValueError(f"counting down would pass 0, so `first_id` must be at least {self._indices[1]}")
        return self

    @property
    def needs_data(self) -> bool:
        return self.range is None

    @property
    def _indices(self) -> tuple[int, int]:
        """The first and the last bin that have an id. -1 and `bins` stand for the values outside the edges."""
        return -1 if self.below == "token" else 0, self.bins if self.above == "token" else self.bins - 1

    def fit(self, schema: Schema, scan: Scan) -> Any:
        fields = pick_numbers(schema, self.keys)
        for field in fields:
            require_fixed_shape(field)
        if self.method == "uniform":
            moments = {key: pooled.moments() for key, pooled in pool(scan, fields, {}, quantiles=()).items()}
            return {key: np.stack([found.min, found.max], -1).tolist() for key, found in moments.items()}
        fractions = np.linspace(0, 1, self.bins + 1)
        pooled = pool(scan, fields, {}, quantiles=[field.key for field in fields])
        return {key: np.moveaxis(found.quantiles(fractions), 0, -1).tolist() for key, found in pooled.items()}

    def bind(self, schema: Schema) -> Iterable[Part]:
        for field in pick_numbers(schema, self.keys):
            edges = self._edges(field)
            tokens = field.derive(kind="tokens", dtype="int64", shape=field.shape, names=field.names)
            limits = partial(self._limits, edges, field)
            yield ComputeWithLimits(tokens, [field], partial(self._encode, edges, field), takes="arrays", limits=limits)
            decode = partial(self._decode, (edges[..., :-1] + edges[..., 1:]) / 2, field)
            bound = np.diff(edges).max(-1) / 2 + rounding_error(np.abs(edges).max(-1), field)
            yield Undo(Compute(field, [tokens], decode, takes="arrays"), bound)

    def _limits(self, edges: Array, field: Field) -> list[Limit]:
        width = math.prod(field.fixed_shape)
        limits = ValueRange(edges[..., 0], edges[..., -1], True, {"range": None} if self.range else None)
        evenly_filled = {"method": "quantile", "range": None} if self.method == "uniform" else None
        return [limits, IdRanges([self.bins] * width, range(width), evenly_filled)]

    def _edges(self, field: Field) -> Array:
        """Along the last axis, for each dimension or for all alike."""
        if self.range:
            return np.linspace(*self.range, self.bins + 1)
        edges = np.array(state_of(self.state, field.key), np.float64)
        if edges.shape != (*(field.shape or (1,)), 2 if self.method == "uniform" else self.bins + 1):
            raise UsageError(
                f"it was fitted to {describe_shape(edges.shape[:-1])}, but {field.key!r} is {field.describe()}. "
                "Fit the recipe again."
            )
        if not np.isfinite(edges).all() or (np.diff(edges) < 0).any():
            raise UsageError(f"the fitted edges of {field.key!r} are damaged. Fit the recipe again.")
        if self.method == "uniform":
            # One dimension at a time, since numpy rounds all of them otherwise if one is constant.
            edges = np.apply_along_axis(lambda ends: np.linspace(ends[0], ends[1], self.bins + 1), -1, edges)
        return edges if field.shape else edges[0]

    def _encode(self, edges: Array, field: Field, values: Array) -> Array:
        values = np.asarray(values, np.float64)
        require_finite(field, np.atleast_1d(values))
        index = np.empty(values.shape, np.int64)
        for dimension in np.ndindex(edges.shape[:-1]):
            own, given = edges[dimension], values[(..., *dimension)]
            for rule, outside in ((self.below, given < own[0]), (self.above, given > own[-1])):
                if rule == "error" and outside.any():
                    bad = np.zeros(values.shape, bool)
                    bad[(..., *dimension)] = outside
                    raise DataError(
                        f"the value {given[outside][0]} lies outside the bins{in_dimension(field, bad)}, "
                        f"from {own[0]} to {own[-1]}. Widen them, or set `below` and `above` to `clip`."
                    )
            found = own.searchsorted(given, "right") - 1
            # A frequent value, such as a closed gripper, is several edges. An empty bin between them decodes to it.
            index[(..., *dimension)] = found - ((found > 0) & (own[found - 1] == given))
        return np.asarray(self.first_id + index.clip(*self._indices) * (-1 if self.descending else 1))

    def _decode(self, midpoints: Array, field: Field, ids: Array) -> Array:
        ids = np.asarray(ids)
        element = ids.shape[ids.ndim - len(field.shape) :]
        if not shape_fits(element, field.shape):
            raise DataError(
                f"the token sequence has the length {describe_shape(element)}, but the step gives "
                f"{describe_shape(field.shape)}. Pass one token for each dimension, with any further axes in front."
            )
        sign = -1 if self.descending else 1
        index = (ids.astype(np.float64) - self.first_id) * sign
        first, last = self._indices
        if (bad := ~((index >= first) & (index <= last) & (index == np.floor(index)))).any():
            low, high = sorted(self.first_id + sign * end for end in (first, last))
            raise DataError(
                f"the token {ids[bad][0]} is outside its range, the whole numbers from {low} to {high}"
                f"{in_dimension(field, bad)}. Limit the model's choice to those ids, and pass them without start or "
                "stop tokens."
            )
        chosen = index.clip(0, self.bins - 1).astype(np.int64)
        return restore(midpoints[(*np.indices(midpoints.shape[:-1], sparse=True), chosen)], field)
