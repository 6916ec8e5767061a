"""The geometry of the report's plots. Each is drawn in a box of 100 by 100, which the page stretches."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from refold.check.monitors import RangeMonitor, percent
from refold.check.profiles import Profile
from refold.check.values import evenly_spaced
from refold.data.field import Field
from refold.data.values import Array, Frames

_BINS = 36
_MOST_LINES = 16
_MOST_POINTS = 400
_MOST_HISTOGRAMS = 64


class Line(NamedTuple):
    name: str
    path: str
    values: list[str]
    """At each of the slider's stops."""


class Plot(NamedTuple):
    key: str
    low: str
    high: str
    lines: list[Line]
    left_out: int


class Histogram(NamedTuple):
    name: str
    path: str
    low: str
    high: str
    limits: list[float]
    about: str


def number(value: float) -> str:
    return f"{value:.0f}" if 1000 <= abs(value) < 1e7 else f"{value:.3g}"


def _across(values: Array, low: float, high: float) -> Array:
    """From 0 at `low` to 100 at `high`. Halving first keeps the widest range of floats from overflowing."""
    return np.asarray((values / 2 - low / 2) / (high / 2 - low / 2) * 100 if high > low else values * 0 + 50)


def plot(field: Field, matrix: Array, stops: Frames) -> Plot:
    most_moving = np.sort(np.argsort(-np.nan_to_num(np.ptp(matrix, axis=0)), kind="stable")[:_MOST_LINES])
    shown = matrix[:, most_moving]
    finite = shown[np.isfinite(shown)]
    low, high = (finite.min(), finite.max()) if finite.size else (0, 0)
    evenly = evenly_spaced(len(matrix), _MOST_POINTS)
    lines = []
    for dim, values in zip(most_moving.tolist(), shown.T, strict=True):
        frames = np.unique([*evenly, values.argmin(), values.argmax()])  # Thinning must not hide a spike.
        frames = frames[np.isfinite(values[frames])]
        points = zip(_across(frames, 0, len(matrix) - 1), 96 - 0.92 * _across(values[frames], low, high), strict=True)
        path = " ".join(f"{x:.2f},{y:.1f}" for x, y in points)
        lines.append(Line(_name(field, dim), path, [number(value) for value in values[stops]]))
    return Plot(field.key, number(low), number(high), lines, matrix.shape[1] - len(lines))


def _name(field: Field, dim: int) -> str:
    return field.dimension_names[dim] if field.dimension_names and len(field.shape) < 2 else f"[{dim}]"


def histograms(profile: Profile, monitor: RangeMonitor | None = None) -> Iterator[Histogram]:
    moments = profile.moments
    for dim in np.flatnonzero(moments.min < moments.max)[:_MOST_HISTOGRAMS].tolist():
        ends = monitor.ends[:, dim] if monitor else np.zeros(0)
        ends = ends[np.isfinite(ends)]
        low, high = min([moments.min[dim], *ends]), max([moments.max[dim], *ends])
        # The sample may lack the extremes, which set the axis.
        positions = _across(np.append(profile.sample(dim), [moments.min[dim], moments.max[dim]]), low, high)
        counts = np.histogram(positions.clip(0, 100), _BINS, (0, 100))[0]
        heights = np.maximum(94 * counts / counts.max(), 3)
        width = 100 / _BINS
        path = "".join(
            f"M{i * width:.1f} 100v-{heights[i]:.0f}h{width * 0.82:.1f}V100z" for i in np.flatnonzero(counts)
        )
        about = f"{number(moments.mean[dim])} ± {number(moments.std[dim])}"
        if monitor and monitor.clipped[dim]:
            about = f"{percent(monitor.clipped[dim] / moments.n[dim])} clipped"
        name = _name(profile.field, dim) if profile.field.shape else profile.field.key
        yield Histogram(name, path, number(low), number(high), _across(ends, low, high).round(1).tolist(), about)
