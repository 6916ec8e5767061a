"""The geometry of the overview's histograms. Each is drawn in a box of 100 by 100, which the page stretches."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from refold.check.monitors import RangeMonitor, percent
from refold.check.profiles import Profile
from refold.data.field import Field
from refold.data.values import Array

_BINS = 36


class Histogram(NamedTuple):
    name: str
    path: str
    ticks: list[tuple[float, str]]
    """Each with its place."""
    peak: str
    """The share of the values that the tallest bar stands for."""
    limits: list[float]
    about: str


def number(value: float) -> str:
    return f"{value:.0f}" if 1000 <= abs(value) < 1e7 else f"{value:.3g}"


def _across(values: Array, low: float, high: float) -> Array:
    """From 0 at `low` to 100 at `high`. Halving first keeps the widest range of floats from overflowing."""
    return np.asarray((values / 2 - low / 2) / (high / 2 - low / 2) * 100 if high > low else values * 0 + 50)


def _ticks(low: float, high: float) -> list[tuple[float, str]]:
    """Two to four round numbers, each with the digits that tell it from the next."""
    least = (high / 2 - low / 2) / 1.9
    power = math.floor(math.log10(least)) if least > 1e-300 else -300
    step = next(own for factor in (1, 2, 2.5, 5, 10) if (own := factor * 10.0**power) >= least)
    steps = range(math.ceil(low / step), math.floor(high / step) + 1)[:4] if abs(low / step) < 1e15 else ()
    values = np.array([step * count for count in steps] if len(steps) > 1 else [low, high])
    for digits in range(3, 18):
        labels = [f"{v:,.0f}" if 1000 <= abs(v) < 1e7 and step >= 1 else f"{v:.{digits}g}" for v in values.tolist()]
        if all(abs(float(label.replace(",", "")) - v) <= step / 20 for label, v in zip(labels, values, strict=True)):
            break
    return list(zip(_across(values, low, high).round(1).tolist(), labels, strict=True))


def _name(field: Field, dim: int) -> str:
    return field.dimension_names[dim] if field.dimension_names and len(field.shape) < 2 else f"[{dim}]"


def histograms_of(profile: Profile, monitor: RangeMonitor | None = None) -> Iterator[Histogram]:
    moments = profile.moments
    for dim in np.flatnonzero(moments.min < moments.max).tolist():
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
        yield Histogram(
            name,
            path,
            _ticks(low, high),
            percent(counts.max() / counts.sum()),
            _across(ends, low, high).round(1).tolist(),
            about,
        )
