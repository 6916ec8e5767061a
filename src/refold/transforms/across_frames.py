"""The operations whose frames depend on other frames of the episode."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from functools import cached_property
from typing import Any

import numpy as np

from refold.data.column import Column, Reading
from refold.data.episode import Episode
from refold.data.field import SCRATCH_PREFIX
from refold.data.values import Array, Frames, box, unbox
from refold.errors import UsageError
from refold.transforms.ops import Scope, StepContext, Write, blame, require_planned, scratch

IS_SAMPLE = scratch("is a sample", dtype="bool")
"""Where an episode has this column, training starts a sample only at its true frames. Later steps pass it on."""


def samples_among(frames: Frames, episode: Episode) -> Frames:
    column = episode.columns.get(IS_SAMPLE.key)
    return frames if column is None else frames[Reading().get(column, frames)]


@dataclass(frozen=True)
class AcrossFrames(Write):
    """Write `field` as `function(*reads)`, where each argument and the result hold a whole episode, frames first.

    It runs on a robot only in `Recipe.stream`, and only with `looks_ahead=False`. There the function gets the
    present frame and the `back` frames before it, or fewer at the start of an episode.
    """

    function: Callable[..., Any]
    _: KW_ONLY
    back: int = 0
    """How many earlier frames one frame needs, which is what a robot must remember."""
    looks_ahead: bool = True
    """Whether a frame may need later ones."""
    scope: Scope = "episode"

    def make_column(self, episode: Episode, context: StepContext) -> Column:
        return _WholeEpisode(self, episode, context)


class Carried(AcrossFrames):
    """Rewrites one field, each frame from its own value and the result for the frame before.

    A stream keeps only its last result, and hands `function` that and the present frame. No later operation of
    the step may read the field.
    """


class FromColumns(AcrossFrames):
    """Here `function` takes the episode and returns a lazy column, so that only the frames in use are decoded."""

    def make_column(self, episode: Episode, context: StepContext) -> Column:
        with blame(context.label, field=self.field.key):
            column: Column = self.function(episode)
            return column


class OtherFrames(Column):
    """A column of `FromColumns`. It takes care to stay within each frame's own episode."""

    only_picks = False
    """Its elements are those of its first input, unchanged."""

    def __init__(self, episode: Episode) -> None:
        self._starts = np.array([0, len(episode)]) if episode.starts is None else episode.starts

    def bounds(self, frames: Frames) -> tuple[Frames, Frames]:
        """For each frame, the first of its episode and the one after the last."""
        after = self._starts.searchsorted(frames, side="right")
        return self._starts[after - 1], self._starts[after]


class _WholeEpisode(Column):
    """Worked out when the first of its frames is read."""

    def __init__(self, op: AcrossFrames, episode: Episode, context: StepContext) -> None:
        self._op, self._episode, self._label = op, episode, context.label
        self.frame_bytes = max([op.field.nominal_bytes, *(episode.columns[f.key].frame_bytes for f in op.reads)])

    @cached_property
    def _values(self) -> Array:
        field, reads, length = self._op.field, self._op.reads, len(self._episode)
        given = self._episode.read([read.key for read in reads], np.arange(length))
        with blame(self._label, field=field.key.removeprefix(SCRATCH_PREFIX)):
            result = self._op.function(*(unbox(given[read.key], read) for read in reads))
            if len(result) != length:
                raise UsageError(f"the step returned {len(result)} frames for {length}. To drop some, use `Keep`.")
            if not field.is_numeric or (field.is_ragged and isinstance(result, list)):
                return box(result)
            values = np.asarray(result, None if isinstance(result, np.ndarray) else field.dtype)
            if not field.key.startswith(SCRATCH_PREFIX):
                require_planned(field, values.shape[1 + len(field.window) :], values.dtype)
            return values

    def read(self, frames: Frames, reading: Reading) -> Array:
        return self._values[frames]
