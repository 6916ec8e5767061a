"""The monotone maps that spread a float column over its codes. They agree with scikit-learn's."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from refold.data.values import Array

Quantiles = Callable[[Array], Array]

_MOST_QUANTILES = 100
_TINY = float(np.finfo(np.float64).eps)


@dataclass(frozen=True)
class Quantile:
    """Evenly spaced quantiles go to evenly spaced points of [0, 1]. Values past the ends clamp."""

    quantiles: list[float]

    @classmethod
    def fit(cls, count: int, quantiles: Quantiles) -> Quantile:
        # By way of percent, as scikit-learn does, since a last bit decides whether two quantiles tie.
        fractions = np.linspace(0, 1, min(_MOST_QUANTILES, count)) * 100 / 100
        return cls(np.maximum.accumulate(quantiles(fractions)).tolist())

    @cached_property
    def corners(self) -> Array:
        """The scaled values at which the slope changes."""
        return np.linspace(0, 1, len(self.quantiles))

    def scale(self, values: Array) -> Array:
        """`numpy.interp` from both sides, averaged, with one search that has no branches to mispredict."""
        knots, ranks = np.array(self.quantiles), self.corners
        if knots[0] == knots[-1]:
            return np.asarray(values > knots[0], np.float64)
        values = np.clip(values, knots[0], knots[-1])
        below, padded = np.zeros(len(values), np.intp), np.append(knots[:-1], np.full(len(knots), np.inf))
        for bit in reversed(range((len(knots) - 1).bit_length())):
            below += (padded[1 << bit :].take(below) <= values) * (1 << bit)
        with np.errstate(all="ignore"):
            slopes = (np.diff(ranks) / np.diff(knots)).take(below)
            from_below = slopes * (values - knots.take(below)) + ranks.take(below)
            scaled = 0.5 * (from_below - (slopes * (knots[1:].take(below) - values) - ranks[1:].take(below)))
        # A value on a run of tied quantiles gets the middle of the run.
        middles = 0.5 * (ranks + ranks[knots.searchsorted(knots)])
        middles[knots == knots[0]] = 0
        on_knot = np.flatnonzero(values == knots.take(below))
        scaled[on_knot] = middles.take(below[on_knot])
        scaled[values == knots[-1]] = 1
        return np.asarray(scaled)

    def unscale(self, scaled: Array) -> Array:
        knots = np.array(self.quantiles)
        places = np.clip(scaled, 0, 1) * (len(knots) - 1)
        below = places.astype(np.intp)
        return np.asarray(knots.take(below) + (places - below) * np.diff(knots, append=knots[-1]).take(below))


@dataclass(frozen=True)
class Robust:
    """Linear: the median goes to 0, and the interquartile range becomes 1."""

    median: float
    iqr: float

    @classmethod
    def fit(cls, quantiles: Quantiles) -> Robust:
        low, median, high = quantiles(np.array([0.25, 0.5, 0.75])).tolist()
        return cls(median, high - low if high - low > 10 * _TINY * abs(median) else 1.0)

    def scale(self, values: Array) -> Array:
        return (values - self.median) / self.iqr

    def unscale(self, scaled: Array) -> Array:
        return scaled * self.iqr + self.median


@dataclass(frozen=True)
class YeoJohnson:
    """The power transform that makes the column most nearly normal, then standardised."""

    power: float
    mean: float
    std: float
    origin: float = 0.0
    """The signed `log1p` that the transform is measured from. Standardising cancels it, but a narrow column far
    from zero would lose most of its digits without one."""

    @classmethod
    def fit(cls, distinct: Array, counts: Array) -> YeoJohnson:
        logs, weights = _signed_log(distinct), counts / counts.sum()
        nearest = float(logs[np.abs(logs).argmin()])
        origin = nearest if abs(nearest) > 10 * (logs[-1] - logs[0]) else 0.0
        if logs[0] == logs[-1]:
            return cls(1.0, 0.0, 1.0, origin)
        logs = logs - origin
        mean_log = float((weights * logs).sum())

        def moments(power: float) -> tuple[float, float]:
            transformed = cls(power, 0, 1, origin)._power_transform(logs)
            mean = float((weights * transformed).sum())
            return mean, float((weights * (transformed - mean) ** 2).sum())

        def negative_log_likelihood(power: float) -> float:
            variance = moments(power)[1]
            return math.log(variance) / 2 - power * mean_log if 0 < variance < math.inf else math.inf

        power = _minimise(negative_log_likelihood, *_usable_powers(float(logs[0]), float(logs[-1])))
        mean, variance = moments(power)
        return cls(power, mean, math.sqrt(variance) or 1.0, origin)

    def scale(self, values: Array) -> Array:
        return (self._power_transform(_signed_log(values) - self.origin) - self.mean) / self.std

    def unscale(self, scaled: Array) -> Array:
        transformed = scaled * self.std + self.mean
        powers = self._powers(transformed)
        logs = np.where(powers == 0, transformed, np.log1p(transformed * powers) / powers) + self.origin
        return np.asarray(np.copysign(np.expm1(np.abs(logs)), logs))

    def _power_transform(self, logs: Array) -> Array:
        powers = self._powers(logs)
        transformed = np.expm1(logs * powers) / powers
        return np.asarray(np.where(powers == 0, logs, transformed) if self.power in (0, 2) else transformed)

    def _powers(self, signed: Array) -> Array:
        return np.where((self.origin or signed) >= 0, self.power, self.power - 2)


Scaler = Quantile | Robust | YeoJohnson
SCALERS: dict[str, type[Scaler]] = {"quantile": Quantile, "robust": Robust, "yeo-johnson": YeoJohnson}


def _signed_log(values: Array) -> Array:
    return np.asarray(np.copysign(np.log1p(np.abs(values)), values))


def _usable_powers(lowest_log: float, highest_log: float) -> tuple[float, float]:
    """Past these the transform overflows, or flattens until float64 cannot tell the values apart."""
    flat, steep = 20, 300
    up, down = max(highest_log, 1e-12), max(-lowest_log, 1e-12)
    return max(-flat / up, 2 - steep / down), min(steep / up, 2 + flat / down)


def _minimise(function: Callable[[float], float], low: float, high: float) -> float:
    """Golden-section search. The likelihood has a single peak."""
    share = (math.sqrt(5) - 1) / 2
    left, right = high - share * (high - low), low + share * (high - low)
    at_left, at_right = function(left), function(right)
    while high - low > 1e-9 * max(1, abs(left)):
        if at_left <= at_right:
            high, right, at_right = right, left, at_left
            left = high - share * (high - low)
            at_left = function(left)
        else:
            low, left, at_left = left, right, at_right
            right = low + share * (high - low)
            at_right = function(right)
    return (low + high) / 2
