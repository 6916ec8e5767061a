"""Start no sample where the robot pauses, and keep those frames for the windows of other samples."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from functools import cached_property, partial
from typing import Literal

import numpy as np
from pydantic import FiniteFloat

from refold.data.column import Reading
from refold.data.episode import Episode
from refold.data.field import Field
from refold.data.schema import Schema
from refold.data.values import Array, Frames
from refold.errors import UsageError
from refold.transforms.across_frames import IS_SAMPLE, FromColumns, OtherFrames
from refold.transforms.base import Transform, transform
from refold.transforms.ops import Part
from refold.transforms.options import Keys, option
from refold.transforms.time.timeline import numbers_in
from refold.transforms.vector.dimensions import pick_numbers

_CHUNK_BYTES = 4 << 20


class _ChooseSamples(FromColumns):
    runs_on_robot = False


@transform("skip_pauses")
class SkipPauses(Transform):
    """Start no sample in a pause. No frame is cut, so the windows of other samples still reach into it.

    Later steps are fitted to the samples that are left. A rewrite leaves this step to the loader, and the robot
    ignores it.

    Example:
        skip_pauses: {keys: [action], min_pause: 7}
    """

    keys: Keys = option(about="The fields that show whether the robot moves, as names or globs.")
    threshold: FiniteFloat = option(0.001, "The most that any dimension of an idle frame lies from rest.", ge=0)
    rest: Literal["still", "zero"] = option(
        "still", "`still` is the value in the frame before, for positions. `zero` is for velocities and deltas."
    )
    min_pause: int = option(7, "So many idle frames in a row are a pause.", ge=1, le=1 << 32)
    min_motion: int = option(1, "A stretch between pauses is skipped too if it has fewer frames.", ge=1, le=1 << 32)
    skip_last: int = option(0, "Samples to skip at the end of each stretch, whose chunks are idle.", ge=0, le=1 << 32)

    def bind(self, schema: Schema) -> Iterable[Part]:
        fields = pick_numbers(schema, self.keys)
        for field in fields:
            if field.per_episode:
                raise UsageError(f"{field.key!r} has one value an episode, so no motion. Leave it out of `keys`.")
            if field.window:
                raise UsageError(f"{field.key!r} has a window. Move this step before that.")
        yield _ChooseSamples(IS_SAMPLE, fields, partial(_OutsidePauses, self, fields), scope="window")


class _OutsidePauses(OtherFrames):
    """Worked out at once for all frames, which in a loader are those of all episodes."""

    def __init__(self, step: SkipPauses, fields: Sequence[Field], episode: Episode) -> None:
        super().__init__(episode)
        self._step, self._fields, self._episode = step, fields, episode
        self._earlier = episode.columns.get(IS_SAMPLE.key)
        self.inputs = [*(episode.columns[field.key] for field in fields), *filter(None, [self._earlier])]
        self.frame_bytes = 1

    def read(self, frames: Frames, reading: Reading) -> Array:
        chosen: Array = self._is_sample[frames]
        return chosen if self._earlier is None else chosen & reading.get(self._earlier, frames)

    @cached_property
    def _is_sample(self) -> Array:
        starts, stops = self._runs(self._is_idle())
        is_pause = stops - starts >= self._step.min_pause
        starts, stops = self._runs(~self._covered(starts[is_pause], stops[is_pause]))
        is_kept = stops - starts >= max(self._step.min_motion, self._step.skip_last + 1)
        return self._covered(starts[is_kept], stops[is_kept] - self._step.skip_last)

    def _is_idle(self) -> Array:
        length, is_still = len(self._episode), self._step.rest == "still"
        is_idle = np.ones(length, bool)
        for field, column in zip(self._fields, self.inputs, strict=False):
            size = max(1, _CHUNK_BYTES // max(1, column.frame_bytes))
            for start in range(0, length, size):
                frames = np.arange(start - is_still, min(start + size, length)).clip(0)
                values = numbers_in(self._episode, field, frames)
                distances = np.abs(np.diff(values, axis=0) if is_still else values)
                is_idle[start : start + size] &= (distances <= self._step.threshold).all(axis=1)  # Not for a NaN.
        if is_still:
            is_idle[self._starts[self._starts < length]] = False
        return is_idle

    def _runs(self, flags: Array) -> tuple[Frames, Frames]:
        """Where each run of true frames starts and stops. None goes from one episode into the next."""
        edges = np.union1d(np.flatnonzero(flags[1:] != flags[:-1]) + 1, self._starts)
        is_true = flags[edges[:-1]]
        return edges[:-1][is_true], edges[1:][is_true]

    def _covered(self, starts: Frames, stops: Frames) -> Array:
        edges = np.concatenate([[0], np.column_stack([starts, stops]).ravel(), [len(self._episode)]])
        return np.repeat(np.arange(len(edges) - 1) % 2 == 1, np.diff(edges))
