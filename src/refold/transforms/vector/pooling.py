"""Gather the statistics that a step on numbers is fitted to."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from refold.data.field import Field, mask_key
from refold.data.values import Array, dense, resolve
from refold.errors import DataError, UsageError, listing, located
from refold.statistics import Statistics
from refold.transforms.base import Scan
from refold.transforms.vector.dimensions import as_vectors, require_finite


def pool(
    scan: Scan,
    fields: Sequence[Field],
    treated: Mapping[str, Array],
    *,
    quantiles: Sequence[str],
    per_step: bool = False,
    skip_padding: bool = False,
) -> dict[str, Statistics]:
    """Each field's statistics, in one pass. `quantiles` are the keys that need them."""
    pooled = {}
    for field in fields:
        steps = field.window[-1:] if per_step else ()
        shape = (*steps, *(field.fixed_shape or (1,)))
        pooled[field.key] = Statistics(shape, field.dtype, quantiles=field.key in quantiles)
    masks = {field.key: mask_key(field.key) for field in fields if skip_padding and field.window}

    def prepare(values: Mapping[str, Array], frames: Array) -> Mapping[str, Array]:
        prepared = {}
        for field in fields:
            vectors, real = _vectors_and_presence(values[field.key], field)
            if field.key in masks:
                real = real & values[masks[field.key]]
            real = real.reshape(real.shape + (1,) * (vectors.ndim - real.ndim))
            finite = np.isfinite(vectors)
            if not (finite.all() and real.all()):
                with located(field=field.key):
                    require_finite(field, vectors, real & treated.get(field.key, True), frames)
                vectors = np.where(finite & real, vectors, np.nan)
            prepared[field.key] = vectors
        return prepared

    for values in scan([*pooled, *masks.values()], prepare):
        for key, statistics in pooled.items():
            statistics.add(values[key])
    for key, statistics in pooled.items():
        if ((statistics.moments().n == 0) & treated.get(key, True)).any():
            cause = "some step of its window is always padding" if per_step and key in masks else "no frame has a value"
            raise DataError(f"there is nothing to fit: {cause}. Check the split and the steps before.", field=key)
    return pooled


def state_of(state: Mapping[str, Any], key: str) -> Any:
    """One field's part of a step's fitted state."""
    if key not in state:
        raise UsageError(f"it was fitted to {listing(state)}, not to {key!r}. Fit the recipe again.")
    return state[key]


def require_fixed_shape(field: Field) -> None:
    if field.is_ragged:
        raise UsageError(f"{field.key!r} is {field.describe()}, and statistics need a fixed shape. Leave it out.")


def _vectors_and_presence(values: Array, field: Field) -> tuple[Array, Array]:
    stacked = dense(values, field)
    if stacked is not None:
        return as_vectors(stacked, field), np.array(True)
    present = np.array([cell is not None for cell in values.flat]).reshape(values.shape)
    stacked = np.zeros(values.shape + field.fixed_shape, field.dtype)
    if present.any():
        stacked[present] = [resolve(cell) for cell in values[present]]
    return as_vectors(stacked, field), present
