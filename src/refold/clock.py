"""Put samples that were taken at their own times on a steady clock. Times are integers, so none is rounded."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from fractions import Fraction
from typing import Literal, NamedTuple

import numpy as np

from refold import rotations
from refold.data.parts import VectorPart
from refold.data.values import Array, Frames

Align = Literal["hold", "nearest", "linear"]
SECOND = 10**9


@functools.cache
def as_fraction(rate: float) -> Fraction:
    """Such as 30000/1001."""
    return Fraction(rate).limit_denominator(10_000)


def count_ticks(start: int, stop: int, fps: float) -> int:
    rate = as_fraction(fps)
    return (stop - start + 1) * rate.numerator // (SECOND * rate.denominator) + 1


def ticks(start: int, stop: int, fps: float) -> Frames:
    """The nanoseconds of the frames from `start` up to `stop`.

    They are rounded up, so that a stream at this very rate is never taken to be a nanosecond late.
    """
    rate, frames = as_fraction(fps), np.arange(count_ticks(start, stop, fps))
    whole, rest = divmod(SECOND * rate.denominator, rate.numerator)
    return np.asarray(np.minimum(start + frames * whole - (-frames * rest // rate.numerator), stop))


class Placement(NamedTuple):
    """Where each frame lies among a stream's samples."""

    before: Frames
    """The latest sample that is not after it."""
    after: Frames
    share: Array
    """How far it is on the way from the one to the other."""

    @classmethod
    def of(cls, times: Frames, frames: Frames) -> Placement:
        """`times` ascend. A frame outside them takes the sample at that end."""
        before = (times.searchsorted(frames, side="right") - 1).clip(0)
        after = np.minimum(before + 1, len(times) - 1)
        gaps = times[after] - times[before]
        return cls(before, after, np.where(gaps > 0, (frames - times[before]) / gaps.clip(1), 0).clip(0, 1))

    def picked(self, align: Align) -> Frames:
        """The one sample that stands for each frame. In a tie it is the earlier."""
        return self.before if align == "hold" else np.where(self.share > 0.5, self.after, self.before)

    def interpolate(self, values: Array, parts: Sequence[VectorPart] = ()) -> Array:
        """`values` has a row for each sample. A rotation goes the short way round, at a steady speed."""
        result, between = values[self.before], np.flatnonzero(self.share)
        first, second = (values[samples[between]].astype(np.float64) for samples in (self.before, self.after))
        share = self.share[between].reshape(-1, *(1,) * (values.ndim - 1))
        with np.errstate(invalid="ignore"):
            mixed = np.where(first == second, first, first + (second - first) * share)
        for part in (part for part in parts if part.form and len(between)):
            dims = slice(part.rotation_dims.start, part.rotation_dims.stop)
            mixed[..., dims] = _turned(first[..., dims].T, second[..., dims].T, share[..., 0].T, part).T
        result[between] = mixed
        return result


def _turned(first: Array, second: Array, share: Array, part: VectorPart) -> Array:
    assert part.form
    unit = np.pi / 180 if part.unit else 1
    start, end = (rotations.to_quaternions(values * unit, part.form) for values in (first, second))
    turn = rotations.from_quaternions(rotations.multiply(rotations.inverse(start), end), "rotvec")
    turned = rotations.multiply(start, rotations.to_quaternions(turn * share, "rotvec"))
    written = rotations.from_quaternions(turned, part.form, unfolded=True)
    if part.form.startswith("euler"):  # Each angle stays beside the one before, whichever turn that was written in.
        written = written - 2 * np.pi * np.rint((written - first * unit) / (2 * np.pi))
    return np.asarray(written / unit)
