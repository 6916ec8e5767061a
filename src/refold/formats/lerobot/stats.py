"""Statistics in LeRobot's shapes. Those of numbers are exact, and those of pictures come from a sample."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa

from refold.data.field import Field
from refold.data.values import Array, Frames
from refold.formats.base import ParallelMap
from refold.formats.lerobot.arrow import from_arrow, parquet, stacked
from refold.formats.lerobot.convert import is_picture
from refold.formats.lerobot.metadata import Json
from refold.statistics import LEAST_PIXEL_DEVIATION, Statistics
from refold.storage import Location

MOMENTS = ("min", "max", "mean", "std")
QUANTILES = {"q01": 0.01, "q10": 0.1, "q50": 0.5, "q90": 0.9, "q99": 0.99}
NAMES = (*MOMENTS, *QUANTILES)

_FRACTIONS = np.array(list(QUANTILES.values()))
_SAMPLED_FRAMES = 32
_SAMPLED_SIDE = 128
_FIELDS_AT_ONCE = 8
_FILES_AT_ONCE = 16
_BATCH_BYTES = 8 << 20


def width_of(field: Field) -> int:
    """LeRobot pools all axes but the last."""
    return (field.shape[-1] or 0) if field.shape else 1


def _rows(values: Array, field: Field) -> Array:
    """One for each run along the last axis. What is absent is NaN."""
    array = stacked(values, field)
    if array is None:
        array = np.array([np.full(field.fixed_shape, np.nan) if cell is None else cell for cell in values], np.float64)
    return array.reshape(-1, width_of(field))


def _finite(rows: Array) -> Array:
    """With NaN for what is infinite."""
    return rows if rows.dtype.kind != "f" or np.isfinite(rows).all() else np.where(np.isfinite(rows), rows, np.nan)


def summarise(fields: Sequence[Field], values: Mapping[str, Array]) -> dict[str, Array]:
    """For each field, a row for each of `NAMES`. Fields of equal length go through one sort."""
    by_length: dict[int, dict[str, Array]] = {}
    for field in fields:
        rows = _rows(values[field.key], field)
        by_length.setdefault(len(rows), {})[field.key] = rows
    summaries = {}
    for group in by_length.values():
        columns = np.concatenate([rows.T for rows in group.values()], dtype=np.float64)
        summary, start = _summary(_finite(columns)), 0
        for key, rows in group.items():
            summaries[key], start = summary[:, start : start + rows.shape[1]], start + rows.shape[1]
    return summaries


def _summary(lanes: Array) -> Array:
    lanes.sort()
    if np.isnan(lanes[:, -1]).any():
        lanes[np.isnan(lanes[:, 0])] = 0  # These have no value at all, which numpy would warn of.
        with np.errstate(all="ignore"):
            moments = [function(lanes, axis=1) for function in (np.nanmin, np.nanmax, np.nanmean, np.nanstd)]
            return np.asarray(np.nan_to_num(np.vstack([*moments, np.nanquantile(lanes, _FRACTIONS, axis=1)])))
    position = _FRACTIONS * (lanes.shape[1] - 1)
    low, high = lanes[:, np.floor(position).astype(int)], lanes[:, np.ceil(position).astype(int)]
    quantiles = low + (high - low) * (position % 1)
    return np.vstack([lanes[:, 0], lanes[:, -1], lanes.mean(axis=1), lanes.std(axis=1), quantiles.T])


def pool_numbers(
    files: Sequence[Location], fields: Sequence[Field], count: int, parallel_map: ParallelMap
) -> dict[str, Json]:
    """Over every frame that was written. Quantiles cannot be merged from episodes, so the files are read back."""
    pooled: dict[str, Json] = {}
    for start in range(0, len(fields), _FIELDS_AT_ONCE):
        group = fields[start : start + _FIELDS_AT_ONCE]
        pools = [(field, Statistics((width_of(field),), field.dtype)) for field in group]
        for batches in _rounds(files, group, parallel_map):
            parallel_map(partial(_add, batches), pools)
        results = parallel_map(lambda item: as_json(_result(item[1]), count), pools)
        pooled.update(zip((field.key for field in group), results, strict=True))
    return pooled


def _rounds(files: Sequence[Location], fields: Sequence[Field], parallel_map: ParallelMap) -> Iterator[list[Any]]:
    rows = max(1, _BATCH_BYTES // sum(field.nominal_bytes for field in fields))
    batches, filled = [], 0
    for batch in _batches(files, [field.key for field in fields], rows, parallel_map):
        batches.append(batch)
        if (filled := filled + len(batch)) >= rows:
            yield batches
            batches, filled = [], 0
    if batches:
        yield batches


def _batches(files: Sequence[Location], keys: Sequence[str], rows: int, parallel_map: ParallelMap) -> Iterator[Any]:
    """In order. v2.1 has a file for each episode, so workers read short files side by side."""

    def whole_if_short(file: Location) -> list[Any] | None:
        with parquet(file) as opened:
            is_short = opened.metadata.num_rows * _FILES_AT_ONCE <= 2 * rows
            return list(opened.iter_batches(rows, columns=keys, use_threads=False)) if is_short else None

    for start in range(0, len(files), _FILES_AT_ONCE):
        some = files[start : start + _FILES_AT_ONCE]
        for file, whole in zip(some, parallel_map(whole_if_short, some), strict=True):
            if whole is not None:
                yield from whole
                continue
            with parquet(file) as opened:
                yield from opened.iter_batches(rows, columns=keys, use_threads=False)


def _add(batches: Sequence[Any], item: tuple[Field, Statistics]) -> None:
    field, pool = item
    column = pa.concat_arrays([batch.column(field.key) for batch in batches])
    pool.add(_finite(_rows(from_arrow(column, field), field)))


def _result(pool: Statistics) -> Array:
    moments = pool.moments()
    rows = np.vstack([moments.min, moments.max, moments.mean, moments.std, pool.quantiles(_FRACTIONS)])
    return np.where(moments.n > 0, rows, 0)


def as_json(rows: Array, count: int) -> Json:
    return {**dict(zip(NAMES, rows.tolist(), strict=False)), "count": [count]}


def sampled_frames(length: int, most: int = _SAMPLED_FRAMES) -> Frames:
    count = min(length, most)
    return np.asarray((2 * np.arange(count) + 1) * length // (2 * count))


def sampled_pixels(picture: Array) -> Array:
    """Evenly spaced ones, with the channels first."""
    step = math.ceil(max(picture.shape[:2]) / _SAMPLED_SIDE)
    pixels = np.atleast_3d(picture)[::step, ::step].transpose(2, 0, 1)
    return np.array(pixels, order="C").reshape(len(pixels), -1)


class PixelTally:
    """One camera's pixels, weighted so that every frame counts alike. They are divided by `scale`."""

    def __init__(self, field: Field, scale: float = 1, saved: Iterable[Json] = ()) -> None:
        self._scale = scale
        self._channels = field.channels or 1
        self._moments: list[Array] = []
        self._lengths: list[int] = []
        self._histograms: list[tuple[Array, Array]] = [(np.zeros(0), np.zeros(0))] * self._channels
        for part in saved:
            self.add_moments(np.array(part["moments"]), part["length"])
            for channel, (values, weights) in enumerate(part["histograms"]):
                self._count(channel, np.array(values), np.array(weights))

    @property
    def is_empty(self) -> bool:
        return not any(len(values) for values, _ in self._histograms)

    def add_moments(self, rows: Array, length: int) -> Array:
        """Takes a row for each of the first `NAMES`, and returns them in LeRobot's shape."""
        self._moments.append(rows[: len(MOMENTS)])
        self._lengths.append(length)
        return rows[:, :, None, None]

    def add_sample(self, sample: Sequence[Array], frames: int) -> Array:
        """Count the pixels, which stand for so many frames, towards the quantiles. Returns their `NAMES`."""
        rows = np.zeros((len(NAMES), self._channels))
        for channel, pixels in enumerate(np.concatenate(sample, axis=1) if sample else ()):
            values: Array
            if pixels.dtype == np.uint8:
                counts = np.bincount(pixels)
                values, counts = np.flatnonzero(counts), counts[counts > 0]
            else:
                values, counts = np.unique(pixels[np.isfinite(pixels)], return_counts=True)
            if len(values):
                values = values.astype(np.float64) / self._scale
                mean = np.average(values, weights=counts)
                variance = np.average((values - mean) ** 2, weights=counts)
                rows[:, channel] = values[0], values[-1], mean, math.sqrt(variance), *_quantiles(values, counts)
                few = values if pixels.dtype == np.uint8 else _coarse(values)
                self._count(channel, few, counts * (frames / counts.sum()))
        return rows

    def _count(self, channel: int, values: Array, weights: Array) -> None:
        earlier_values, earlier_weights = self._histograms[channel]
        values, positions = np.unique(np.concatenate([earlier_values, values]), return_inverse=True)
        self._histograms[channel] = values, np.bincount(positions, np.concatenate([earlier_weights, weights]))

    def _pooled(self) -> Array:
        (low, high, means, stds), lengths = np.stack(self._moments, axis=1), self._lengths
        mean = np.average(means, axis=0, weights=lengths)
        variance = np.average(stds**2 + (means - mean) ** 2, axis=0, weights=lengths)
        return np.stack([low.min(axis=0), high.max(axis=0), mean, np.sqrt(variance)])

    def save(self) -> Json:
        histograms = [[values.tolist(), weights.tolist()] for values, weights in self._histograms]
        return {"moments": self._pooled().tolist(), "length": sum(self._lengths), "histograms": histograms}

    def quantiles(self) -> Array:
        return np.stack([_quantiles(*histogram) for histogram in self._histograms], axis=1)

    def result(self) -> Json:
        moments, quantiles = self._pooled(), self.quantiles()
        rows = np.vstack([moments, quantiles.clip(moments[0], moments[1])])
        return as_json(rows[:, :, None, None], sum(self._lengths))


def _quantiles(values: Array, weights: Array) -> Array:
    if not len(values):
        return np.zeros(len(QUANTILES))
    return np.asarray(values[np.searchsorted(np.cumsum(weights), _FRACTIONS * weights.sum())])


def _coarse(values: Array) -> Array:
    """To 12 bits, which bounds how many there are."""
    fractions, exponents = np.frexp(values)
    return np.asarray(np.ldexp(np.rint(fractions * 4096) / 4096, exponents))


def stated_statistics(stated: Any) -> Array | None:
    """A source's own of an RGB camera, if they can be true: the `MOMENTS`, and the quantiles if it has those too."""
    moments, quantiles = _stated(stated, MOMENTS), _stated(stated, QUANTILES)
    if moments is None:
        return None
    low, high, mean, std = moments
    if (std < LEAST_PIXEL_DEVIATION).any() or (mean < low).any() or (mean > high).any():
        return None
    return moments if quantiles is None else np.vstack([moments, quantiles])


def _stated(stated: Any, names: Collection[str]) -> Array | None:
    try:
        rows = np.array([stated[name] for name in names], np.float64).reshape(len(names), 3)
    except (KeyError, TypeError, ValueError):
        return None
    return rows if ((rows >= 0) & (rows <= 1)).all() else None


def suits_lerobot(field: Field) -> bool:
    """lerobot takes any key with "image" in it for a camera, and refuses to pool statistics of another shape."""
    return "image" not in field.key or (is_picture(field) and field.channels in (1, 3))
