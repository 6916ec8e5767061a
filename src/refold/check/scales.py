"""Statistics that would ruin training: a scale so small that normalised values reach the hundreds or thousands."""

from __future__ import annotations

import json
from collections.abc import Iterator, Mapping
from contextlib import suppress

import numpy as np

from refold.check.findings import Finding
from refold.data.dataset import Dataset
from refold.data.field import Field, dimension_name
from refold.data.values import Array
from refold.errors import listing
from refold.statistics import LEAST_PIXEL_DEVIATION, Moments
from refold.transforms.vector.statistics_files import Entry

LARGEST_NORMALISED = 100
_EPSILON = 1e-8  # What lerobot adds to a deviation, and puts in place of an empty range.


def normalised_reach(low: Array, high: Array, least: Array, most: Array) -> Array:
    """The largest size that values from `least` to `most` get, if `low` becomes -1 and `high` 1."""
    centre, radius = (low + high) / 2, np.maximum((high - low) / 2, _EPSILON)
    return np.asarray(np.nan_to_num(np.maximum(most - centre, centre - least) / radius))


def too_large(field: Field, low: Array, high: Array, moments: Moments) -> str | None:
    """The words for what this scale makes of the data, if that is too large. NaN is a dimension that is not scaled."""
    sizes = np.where(moments.max > moments.min, normalised_reach(low, high, moments.min, moments.max), 0)
    dims = np.flatnonzero(sizes > LARGEST_NORMALISED)
    if not len(dims):
        return None
    worst = int(sizes.argmax())
    what = f"dimension {dimension_name(field, worst)}" if field.shape else "it"
    others = listing((dimension_name(field, dim) for dim in dims.tolist() if dim != worst), 8)
    return f"{what} to {sizes[worst]:,.0f}" + (f", and {others} to over {LARGEST_NORMALISED}" if others else "")


def of_numbers(file: str, field: Field, entry: Entry, moments: Moments) -> Iterator[Finding]:
    """A trainer takes whichever of the stored statistics its policy asks for."""
    if field.role not in ("action", "state"):
        return
    stored = {name: values for name, values in _numbers(entry).items() if values.shape == moments.mean.shape}
    treated = stored.get("mask", 1) > 0
    for first, second in (("mean", "std"), ("min", "max"), ("q01", "q99")):
        if first in stored and second in stored:
            low, high = np.where(treated, stored[first], np.nan), stored[second]
            low, high = (low - high, low + high) if second == "std" else (low, high)
            if effect := too_large(field, low, high, moments):
                message = (
                    f"The {first} and {second} in {file} scale {effect}. Normalise it by its true extremes, or clip."
                )
                yield Finding("normalises-too-large", message, field=field.key)
                return


def of_cameras(name: str, dataset: Dataset, entries: Mapping[str, Entry]) -> Iterator[Finding]:
    cameras = [key for key in entries if key in dataset.schema and dataset.schema[key].kind == "image"]
    sets = [entries]
    if cameras and name.endswith(".jsonl"):  # Pooled, the spread of the episodes' means would hide it.
        sets = [json.loads(line)["stats"] for line in dataset.reader.locate(name).read().splitlines() if line.strip()]
    for key in cameras:
        least = np.median([_numbers(own[key]).get("std", np.ones(1)).min(initial=1) for own in sets])
        if least >= LEAST_PIXEL_DEVIATION:
            continue
        message = (
            f"{name} gives its deviation as {least:.2g}, and a policy that normalises pictures divides by "
            "that. Unless the camera is blank, a copy by `refold run` has the right one."
        )
        yield Finding("zero-deviation", message, field=key)


def _numbers(entry: Entry) -> Mapping[str, Array]:
    found = {}
    for name, values in entry.items():
        with suppress(TypeError, ValueError):
            found[name] = np.array(values, np.float64).ravel()
    return found
