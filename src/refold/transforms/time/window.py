"""Steps that give a frame its past and its future. Only the frames that a sample needs are decoded."""

from __future__ import annotations

from collections.abc import Iterable
from functools import partial
from typing import Any, Literal

import numpy as np
from pydantic import model_validator

from refold.data.column import ArrayColumn, Column, Reading
from refold.data.episode import Episode
from refold.data.field import GOAL_PREFIX, Field, mask_key
from refold.data.schema import Schema
from refold.data.values import Array, Frames, box, dense, resolve
from refold.errors import UsageError
from refold.transforms.across_frames import FromColumns, OtherFrames
from refold.transforms.base import Transform, require_numbers, transform
from refold.transforms.ops import Compute, Part, scratch
from refold.transforms.options import Keys, option
from refold.transforms.vector.dimensions import OnDimensions, width_of

_LONGEST = 100_000


@transform("window")
class Window(OnDimensions):
    """Put frames t-history to t+future-1 on a new first axis, and mark the real ones in `KEY_mask`.

    A second window on a key puts its axis before the first's. `invert` leaves the axes as they are.

    Example:
        window: {keys: [action], future: 16}
    """

    history: int = option(0, "How many frames before the present one.", ge=0, le=_LONGEST)
    future: int = option(1, "How many frames from the present one on.", ge=0, le=_LONGEST)
    stride: int = option(1, "The distance between two frames of the window.", ge=1, le=_LONGEST)
    pad: Literal["repeat", "zero"] = option(
        "repeat", "What stands outside the episode: its edge, or 0 in the dimensions that `mask` chooses."
    )
    real_after_end: int = option(0, "How many positions past the end still count as real.", ge=0)

    @model_validator(mode="after")
    def _holds_a_frame(self) -> Window:
        if not self.history + self.future:
            raise ValueError("the window is empty. Give it a `history` or a `future`")
        if self.pad != "zero" and (self.mask, self.dims, self.skip) != (None, None, None):
            raise ValueError("choosing dimensions has a use only with `pad: zero`")
        return self

    def bind(self, schema: Schema) -> Iterable[Part]:
        offsets = np.arange(-self.history, self.future) * self.stride
        across = partial(FromColumns, scope="window", back=self.history * self.stride, looks_ahead=self.future > 1)
        matched = schema.match(self.keys)
        # A mask goes with its field.
        masks = {mask_key(field.key) for field in matched if _mask_of(schema, field)}
        for field in (field for field in matched if field.key not in masks):
            if field.per_episode:
                raise UsageError(f"{field.key!r} has one value an episode, so no frames. Leave it out of `keys`.")
            earlier = _mask_of(schema, field)
            if earlier is None and mask_key(field.key) in schema:
                raise UsageError(
                    f"the name {mask_key(field.key)!r} is needed for the window's mask. Rename that field."
                )
            mask = earlier or Field(mask_key(field.key), dtype="bool", window=field.window)
            window = (len(offsets), *field.window)
            real = partial(_RealPositions, offsets, self.real_after_end, mask, earlier is not None)
            yield across(mask.replace(window=(len(offsets), *mask.window)), [earlier or field], real)
            ahead = (self.future - 1, *field.ahead) if self.future != 1 or field.ahead else ()
            windowed = field.replace(window=window, ahead=ahead)
            yield across(windowed, [field], partial(_Windowed, offsets, field, self._zeroed(field)))

    def _zeroed(self, field: Field) -> Any:
        """Which dimensions are 0 outside the episode: all, none, or those of a mask."""
        if self.pad == "repeat":
            return None
        require_numbers(field)
        width = width_of(field)
        chosen = None if width is None else self.chosen(field, width)
        if chosen is None:
            return True
        return chosen if field.shape else chosen[0]


def _mask_of(schema: Schema, field: Field) -> Field | None:
    mask: Field | None = schema.get(mask_key(field.key))
    return mask if mask and (mask.kind, mask.dtype) == ("array", "bool") else None


def _gather(column: Column, frames: Array, reading: Reading) -> Array:
    """The values of frames in any shape. Each frame is worked out once."""
    if isinstance(column, ArrayColumn) and not column.is_constant:
        return column.values.take(frames, axis=0)
    first, stop = int(frames.min()), int(frames.max()) + 1
    # For small values the whole run costs no more than a choice of them, and needs no sorting.
    if column.frame_bytes * (stop - first) < 1 << 14:
        values: Array = reading.get(column, np.arange(first, stop))[frames - first]
        return values
    distinct, positions = np.unique(frames, return_inverse=True)
    return reading.get(column, distinct)[positions.reshape(frames.shape)]


class _Windowed(OtherFrames):
    def __init__(self, offsets: Array, field: Field, zeroed: Any, episode: Episode) -> None:
        super().__init__(episode)
        self._offsets, self._zeroed, self.only_picks = offsets, zeroed, zeroed is None
        self.inputs = [episode.columns[field.key]]
        self.frame_bytes = max(self.inputs[0].frame_bytes, field.nominal_bytes) * len(offsets)

    def read(self, frames: Frames, reading: Reading) -> Array:
        wanted = frames[:, None] + self._offsets
        if not len(frames):
            return np.empty(wanted.shape, object)
        first, stop = self.bounds(frames[:, None])
        nearest = np.minimum(np.maximum(wanted, first), stop - 1)
        values = _gather(self.inputs[0], nearest, reading)
        if self._zeroed is None or not (outside := nearest != wanted).any():
            return values
        if values.dtype != object:
            values[outside] = np.where(self._zeroed, values.dtype.type(0), values[outside])
            return values
        cells = values[outside]
        values[outside] = box((self._blank(resolve(cell)) for cell in cells.flat), cells.shape)
        return values

    def _blank(self, element: Array | None) -> Array | None:
        return None if element is None else np.where(self._zeroed, element.dtype.type(0), element)


class _RealPositions(OtherFrames):
    """A window's mask: which positions lie within the episode, and were real in any earlier mask."""

    def __init__(self, offsets: Array, real_after_end: int, mask: Field, has_earlier: bool, episode: Episode) -> None:
        super().__init__(episode)
        self._offsets, self._real_after_end, self._mask = offsets, real_after_end, mask
        self.inputs = [episode.columns[mask.key]] if has_earlier else []
        self.frame_bytes = len(offsets) * mask.nominal_bytes

    def read(self, frames: Frames, reading: Reading) -> Array:
        wanted = frames[:, None] + self._offsets
        first, stop = self.bounds(frames[:, None])
        real: Array = (wanted >= first) & (wanted < stop + self._real_after_end)
        if not self.inputs or not len(frames):
            shape = real.shape + self._mask.window
            return np.broadcast_to(real.reshape(real.shape + (1,) * len(self._mask.window)), shape)
        earlier = _gather(self.inputs[0], wanted.clip(first, stop - 1), reading)
        stacked = None if self._mask.is_ragged else dense(earlier, self._mask)
        earlier = earlier if stacked is None else stacked
        # Boxed rows of varying length are ANDed cell by cell, which numpy does for object arrays too.
        both: Array = earlier & real.reshape(real.shape + (1,) * (earlier.ndim - real.ndim))
        return both


@transform("goal_frame")
class GoalFrame(Transform):
    """Add `goal/KEY`: these fields as they are at one later frame of the episode. It has no inverse.

    In training the frame is chosen at random from those that follow, and in evaluation mode it is the last. On the
    robot, pass `goal/KEY` in the observation. A goal image shares its camera's geometry and random parameters.

    Example:
        goal_frame: {keys: [observation/image]}
    """

    keys: Keys = option(about="Names or globs.")
    within: int | None = option(None, "The most frames that the goal may lie ahead.", ge=1)

    def bind(self, schema: Schema) -> Iterable[Part]:
        share = scratch("share")
        yield Compute(share, [], lambda rng: 1.0 if rng is None else rng.random(), draws="goal")
        for field in schema.match(self.keys):
            key = GOAL_PREFIX + field.key
            if not field.key.startswith(GOAL_PREFIX) and key not in schema:
                goal = field.replace(key=key, camera=field.camera or (field.key if field.is_picture else None))
                column = partial(_Goal, field, share, self.within)
                yield FromColumns(goal, [field, share], column, scope="window", looks_ahead=True)


class _Goal(OtherFrames):
    only_picks = True

    def __init__(self, field: Field, share: Field, within: int | None, episode: Episode) -> None:
        super().__init__(episode)
        self._within = within or len(episode)
        self.inputs = [episode.columns[field.key], episode.columns[share.key]]
        self.frame_bytes = self.inputs[0].frame_bytes

    def read(self, frames: Frames, reading: Reading) -> Array:
        ahead = np.minimum(self.bounds(frames)[1] - 1 - frames, self._within)
        shares = reading.get(self.inputs[1], frames).astype(np.float64)
        return reading.get(self.inputs[0], frames + np.minimum(1 + (shares * ahead).astype(np.int64), ahead))
