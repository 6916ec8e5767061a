"""Which frame of a video each row of an episode gets."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from refold.data.values import Array, Frames
from refold.errors import DataError
from refold.formats.lerobot.metadata import VideoSpan
from refold.media import timing
from refold.media.video.track import Track


class Match(NamedTuple):
    frames: Frames
    """For each row, the frame within half a row's time of it, or `timing.NONE`."""
    held: Frames
    """The same, with the latest frame for rows that have none."""
    available: int
    """The video's frames for this episode."""


def match(track: Track, span: VideoSpan, length: int, fps: float, read_timestamps: Callable[[], Array]) -> Match:
    times, rate = track.times, track.ticks_per_second
    is_full = len(track) == span.file.rows
    if (is_full and len(track) == length) or not length:
        return _one_each(0, length)
    if span.overlaps and (is_full or span.file.others):
        raise DataError(
            "its time in the video overlaps another episode's, so one of them would get the wrong frames. "
            "Fix `file_index`, `from_timestamp` and `to_timestamp` in the table of episodes."
        )
    row_period = rate / fps
    period = int(times[-1] - times[0]) / (len(times) - 1) if len(times) > 1 else row_period
    origin = 0
    if is_full:
        # The table counts a frame for each row, and the file has them, so only the rate it is stamped with can be off.
        if span.file.is_by_rows and abs(period - row_period) * len(times) > row_period and np.ptp(np.diff(times)) <= 1:
            return _one_each(round(span.start * fps), length)
        # It starts with the first of its episodes, whatever its clock says, unless it is that start which is wrong.
        if not span.file.start or abs((span.file.stop - span.file.start) * rate - period * len(times)) < period / 2:
            origin = int(times[0]) - round(span.file.start * rate)
    reach = max(0, (int(min(period, row_period)) - 1) // 2)
    start = origin + round(span.start * rate)
    stop = np.inf if span.stop is None else origin + round(span.stop * rate)
    first, end = np.searchsorted(times, [start - reach, stop - reach]).tolist()
    if end - first == length:
        return _one_each(first, length)
    own, wanted = times[first:end], start + np.rint(read_timestamps() * rate).astype(np.int64)
    if (stuck := np.flatnonzero(np.diff(wanted) <= 0)).size:
        raise DataError(
            f"the video has {end - first} frames for the episode's {length} rows, and they cannot be matched by time, "
            f"since `timestamp` does not rise at row {stuck[0] + 1}. Fix that column.",
            cause="out of step",
        )
    frames = timing.nearest(own, wanted, int(row_period / 2) + 1)
    latest = timing.hold(own, wanted + 1 + int(row_period / 100))  # Time stamps are rounded.
    if len(own):  # An episode may begin between two frames of a slow camera.
        latest[(latest == timing.NONE) & (own[0] - wanted <= period)] = 0
    is_missing = frames == timing.NONE
    held = latest if is_missing.any() and period > 1.1 * row_period else np.where(is_missing, latest, frames)
    in_file = (np.where(chosen == timing.NONE, chosen, first + chosen) for chosen in (frames, held))
    return Match(next(in_file), next(in_file), end - first)


def _one_each(first: int, length: int) -> Match:
    frames = np.arange(first, first + length)
    return Match(frames, frames, length)
