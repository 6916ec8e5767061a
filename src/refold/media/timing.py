"""Match the times of a stream's samples to the times that are wanted.

Times are integers in any one unit, such as ticks or nanoseconds, and a stream's must not fall. Each function gives,
for each wanted time, the position of a sample, or `NONE`.
"""

from __future__ import annotations

import numpy as np

from refold.data.values import Array

NONE = -1


def nearest(times: Array, wanted: Array, tolerance: int | None = None) -> Array:
    """The closest sample, if it is at most `tolerance` away. Of two that are equally close, the earlier."""
    if not len(times):
        return np.full(len(wanted), NONE)
    after = np.minimum(np.searchsorted(times, wanted), len(times) - 1)
    before = np.maximum(after - 1, 0)
    chosen = np.where(wanted - times[before] <= times[after] - wanted, before, after)
    return _within(chosen, np.abs(times[chosen] - wanted), tolerance)


def hold(times: Array, wanted: Array, tolerance: int | None = None) -> Array:
    """The latest sample at or before the wanted time, if it is at most `tolerance` old."""
    if not len(times):
        return np.full(len(wanted), NONE)
    chosen = np.searchsorted(times, wanted, side="right") - 1
    return _within(chosen, wanted - times[chosen], tolerance)


def _within(chosen: Array, distances: Array, tolerance: int | None) -> Array:
    return chosen if tolerance is None else np.where(distances <= tolerance, chosen, NONE)
