"""Each dimension of a field over a whole dataset, in bounded memory, and what only that shows."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from refold.check.block import BlockResult
from refold.check.findings import Finding, Fix, runs
from refold.check.scales import LARGEST_NORMALISED, normalised_reach
from refold.data.field import Field, dimension_name
from refold.data.values import Array
from refold.errors import listing
from refold.statistics import Moments

_SAMPLE = 8192
_EXTREMES = 64
_LEAST_FRAMES = 10
_GAP = 10
"""An outlier lies this many times further from all other values than those spread."""


class Profile:
    """Exact moments, and an even sample of the frames."""

    def __init__(self, field: Field, width: int) -> None:
        self.field = field
        self.moments = Moments.of(np.empty((0, width)))
        self._parts = [np.empty((0, width))]
        self._held, self._share = 0, 1.0
        self._rng = np.random.default_rng(0)

    def add(self, matrix: Array) -> None:
        matrix = np.where(np.isfinite(matrix), matrix, np.nan)
        self.moments = self.moments.merge(Moments.of(matrix))
        if len(kept := matrix[self._rng.random(len(matrix)) < self._share]):
            self._parts.append(kept)
            self._held += len(kept)
        while self._held > 2 * _SAMPLE:
            self._parts = [np.concatenate(self._parts)[self._rng.random(self._held) < 0.5]]
            self._held, self._share = len(self._parts[0]), self._share / 2

    def sample(self, dim: int) -> Array:
        self._parts = [np.concatenate(self._parts)] if len(self._parts) > 1 else self._parts
        values = self._parts[0][:, dim]
        return np.asarray(values[~np.isnan(values)])


def constant_dimensions(profile: Profile, left_alone: Array | bool) -> Iterator[Finding]:
    """`left_alone` are the dimensions that the recipe's scaling already passes over."""
    field, moments = profile.field, profile.moments
    constant = (moments.min == moments.max) & (moments.n >= _LEAST_FRAMES)
    # A matrix, such as a pose, has constant entries by its nature.
    if len(field.shape) > 1 or not constant.any():
        return
    dims = np.flatnonzero(constant).tolist()
    frames = f"in all {int(moments.n.max()):,} frames"
    if constant.all():
        values = listing((f"{value:g}" for value in moments.min), 8)
        message = f"It is {values} {frames}, so it tells a model nothing."
        fix = None if field.role == "action" else Fix.of({"drop": {"keys": [field.key]}})
    else:
        which = f"Dimension {dimension_name(field, dims[0])} is {moments.min[dims[0]]:g}"
        if len(dims) > 1:
            which = f"Dimensions {listing(runs(dims), 24)} each keep one value"
        message = f"{which} {frames}, which leaves no scale to normalise by."
        fix = Fix.of({"normalize": {"keys": [field.key], "skip": dims}}, "transforms")
    yield Finding(
        "constant-dimension",
        message,
        field=field.key,
        fix=fix,
        is_expected=not (constant & ~np.asarray(left_alone)).any(),
    )


class Extremes:
    """For both ends of each dimension, the episodes that reach furthest. Lower ends are held negated."""

    def __init__(self, splits: list[str]) -> None:
        self._splits = splits
        self._parts: list[Array] = []
        """Each is (4, candidates, ends): the value, split, episode and frame."""
        self._held = 0

    def add(self, matrix: Array, result: BlockResult) -> None:
        ends = np.nan_to_num(np.concatenate([matrix, -matrix], axis=1), nan=-np.inf, posinf=-np.inf, neginf=-np.inf)
        frames = np.argsort(-ends, axis=0)[:_EXTREMES] if result.is_table else ends.argmax(axis=0)[None]
        values = np.take_along_axis(ends, frames, 0)
        split = np.full_like(values, self._splits.index(result.span.split))
        self._parts.append(np.stack([values, split, *result.locate(frames)]))
        self._held += len(frames)
        if self._held > 4 * _EXTREMES:
            self._furthest()

    def _furthest(self) -> Array:
        held = np.concatenate(self._parts, axis=1)
        order = np.argsort(-held[0], axis=0, kind="stable")[:_EXTREMES]
        self._parts, self._held = [np.take_along_axis(held, order[None], 1)], len(order)
        return self._parts[0]

    def outliers(self, profile: Profile, episodes: int) -> Iterator[Finding]:
        field, width = profile.field, len(profile.moments.n)
        furthest = self._furthest()
        worst: dict[tuple[int, int], tuple[float, Finding]] = {}
        for end in range(2 * width):
            dim, sign = end % width, 1 if end < width else -1
            sample, reach = sign * profile.sample(dim), furthest[0, :, end]
            if len(sample) < 2 * _LEAST_FRAMES or (edge := _edge_of_the_rest(sample, reach)) is None:
                continue
            beyond = furthest[:, reach > edge, end].T
            # What many episodes do for long, such as closing a gripper, is no accident.
            if np.mean(sample > edge) > 0.01 and (len(beyond) > max(2, episodes / 10) or 2 * len(beyond) > episodes):
                continue
            rest = sign * sample[sample <= edge]
            low, high = np.quantile(sample, [0.01, 0.99])
            size = normalised_reach(low, high, sample.min(), reach.max())
            advice = "; `method: quantile` resists it"
            if size > LARGEST_NORMALISED:
                advice = f", and its quantiles would scale it to {size:,.0f} unless it is clipped"
            for value, split, episode, frame in beyond:
                what = f"Dimension {dimension_name(field, dim)}" if field.shape else "It"
                message = (
                    f"{what} reaches {sign * value:.4g}, while nearly all values lie between "
                    f"{np.quantile(rest, 0.01):.5g} and {np.quantile(rest, 0.99):.5g}. It would dominate "
                    f"normalisation by range or deviation{advice}."
                )
                place = self._splits[int(split)], int(episode), field.key, None if frame < 0 else int(frame)
                finding = Finding("outlier", message, *place, can_filter=len(beyond) < _EXTREMES)
                size = (value - edge) / (np.ptp(rest) or 1)
                if size > worst.get((int(split), int(episode)), (0,))[0]:
                    worst[int(split), int(episode)] = size, finding
        yield from (worst[place][1] for place in sorted(worst))


def _edge_of_the_rest(sample: Array, reach: Array) -> float | None:
    """The value after which a wide gap comes, in the top quarter. A long tail without a gap is no outlier."""
    low, start = np.quantile(sample, [0.05, 0.75], method="lower")
    values = np.unique(np.concatenate([sample[sample >= start], reach[reach >= start]]))
    spread = values[:-1] - low
    # Where the rest hardly vary, any event would look far off. So a value within 1 of them never counts.
    is_far = (np.diff(values) > _GAP * np.where(spread > 0, spread, 10)) & (values[1:] - low > 1)
    return float(values[is_far.argmax()]) if is_far.any() else None
