"""Steps that choose frames. Every field is cut alike, so all streams stay in step."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass
from functools import partial
from typing import Literal

import numpy as np
from pydantic import model_validator

from refold.data.column import ArrayColumn
from refold.data.episode import Episode
from refold.data.field import POSITION, ROLES, Field
from refold.data.schema import Schema
from refold.data.values import Array, Frames, dense
from refold.errors import DataError, UsageError, listing
from refold.transforms.base import Transform, require_numbers, transform
from refold.transforms.ops import Keep, Note, Part, StepContext
from refold.transforms.options import Keys, option

_END_MARKERS = ("done", "dones", "next.done", "is_terminal", "terminated", "truncated")


@dataclass(frozen=True)
class Cut(Keep):
    """Also redoes the fields that only say where in its episode a frame is."""

    fps: float | None = None

    def reshape(self, schema: Schema) -> Schema:
        return Schema(schema.values(), self.fps)

    def run(self, episode: Episode, context: StepContext) -> Episode | None:
        cut = super().run(episode, context)
        return cut if cut is None or cut is episode else self.renumbered(cut)

    def renumbered(self, cut: Episode) -> Episode:
        redone = {
            key: ArrayColumn(values.astype(field.dtype))
            for key, field in cut.schema.items()
            if field.is_numeric and not field.shape and (values := self._positions(field, len(cut))) is not None
        }
        return cut.with_columns({**cut.columns, **redone})

    def _positions(self, field: Field, length: int) -> Array | None:
        if field.key in ("is_first", "is_last"):
            return np.asarray(np.arange(length) == (0 if field.key == "is_first" else length - 1))
        unit = field.native.get(POSITION, {}).get(field.key)
        if unit == "seconds" and self.fps:
            return np.arange(length) / self.fps
        return np.arange(length) if unit == "frames" else None


@transform("trim")
class Trim(Transform):
    """Cut frames from the ends of each episode, by position or because the robot is idle. It has no inverse.

    The range is cut first. An episode with no frame left is dropped. `is_first` and `is_last` move to the new ends.

    Example:
        trim: {idle: [action], threshold: 0.01}
    """

    start: int = option(0, "The first frame to keep. A negative one counts from the end.")
    stop: int | None = option(None, "The frame after the last to keep. A negative one counts from the end.")
    idle: Keys | Literal[True] | None = option(
        None,
        "The fields that show whether the robot moves, as names, globs or the roles `action` and `state`. "
        "`true` takes both roles, or with `rest: zero` the action.",
    )
    threshold: float = option(0.001, "The most that any dimension of an idle frame lies from rest.", ge=0)
    rest: Literal["still", "zero"] = option(
        "still", "`still` is the value at that end of the episode, for positions. `zero` is for velocities and deltas."
    )
    margin: int = option(0, "Idle frames to keep at each end.", ge=0)

    @model_validator(mode="after")
    def _cuts_something(self) -> Trim:
        if self.idle is None and self.model_fields_set & {"threshold", "rest", "margin"}:
            raise ValueError("say which fields show motion with `idle: true` or `idle: [KEY]`")
        if self.idle is None and not self.start and self.stop is None:
            raise ValueError("give `start`, `stop` or `idle`")
        if self.stop is not None and (self.start < 0) == (self.stop < 0) and self.stop <= self.start:
            raise ValueError("`stop` must lie after `start`")
        return self

    def bind(self, schema: Schema) -> Iterable[Part]:
        fields = self.watched(schema)
        for field in fields:
            require_numbers(field)
            if field.per_episode or field.is_ragged or field.is_picture:
                raise UsageError(f"`idle` takes numbers of one shape per frame, but {field.key!r} is not.")
        yield Cut(partial(self._kept, fields), fps=schema.fps)

    def watched(self, schema: Schema) -> list[Field]:
        """The fields that `idle` means."""
        if self.idle is True:
            moving = schema.with_role("action") + (schema.with_role("state") if self.rest == "still" else [])
            return moving or [schema.only("action", "idle: [KEY]")]
        by_role: dict[str, list[str]] = {
            role: [field.key for field in schema.with_role(role)] for role in ROLES if role not in schema
        }
        return schema.match(key for name in self.idle or () for key in by_role.get(name) or [name])

    def _kept(self, fields: list[Field], episode: Episode) -> Frames | bool:
        frames = np.arange(len(episode))[self.start : self.stop]
        if fields and len(frames):
            values = np.concatenate([numbers_in(episode, field, frames) for field in fields], axis=1)
            first, last = (values[0], values[-1]) if self.rest == "still" else (0, 0)
            # A NaN is not known to be idle.
            left, right = (np.flatnonzero(~(np.abs(values - at) <= self.threshold).all(axis=1)) for at in (first, last))
            if not len(left) or not len(right):
                return False
            # A motion runs from the last frame at one rest to the first at the other.
            margin = self.margin + (self.rest == "still")
            frames = frames[max(0, left[0] - margin) : right[-1] + 1 + margin]
        return frames if len(frames) else False


def outcomes_in(schema: Schema) -> list[str]:
    per_frame = (field for field in schema.values() if not field.per_episode)
    return [field.key for field in per_frame if field.role in ("reward", "success") or field.key in _END_MARKERS]


def numbers_in(episode: Episode, field: Field, frames: Frames) -> Array:
    values = dense(episode.read([field.key], frames)[field.key], field)
    if values is None:
        raise DataError("some frames have no value, so it cannot show whether they are idle.", field=field.key)
    return values.reshape(len(frames), -1).astype(np.float64)


@transform("subsample")
class Subsample(Transform):
    """Keep every n-th frame, from the first, which lowers the frame rate. It has no inverse.

    Values are picked and never summed, so make actions absolute first if they are deltas.

    Example:
        subsample: {every: 2}
    """

    every: int | None = option(None, "Keep one frame in this many.", ge=1)
    fps: float | None = option(None, "The rate to arrive at, in place of `every`. It must divide the source's.", gt=0)

    @model_validator(mode="after")
    def _one_way(self) -> Subsample:
        if (self.every is None) == (self.fps is None):
            raise ValueError("give either `every` or `fps`")
        return self

    def bind(self, schema: Schema) -> Iterable[Part]:
        every = self.every or self._every(schema.fps)
        if ends := outcomes_in(schema):
            yield Note(f"{listing(ends)}: a value that only a skipped frame has, as the last often does, is lost.")
        yield Cut(lambda episode: np.arange(0, len(episode), every), fps=schema.fps and schema.fps / every)

    def _every(self, rate: float | None) -> int:
        if rate is None:
            raise UsageError("the source records no frame rate. State it with --fps, or use `every`.")
        ratio = rate / (self.fps or rate)
        if ratio < 0.5 or not math.isclose(ratio, round(ratio), rel_tol=2e-3):
            nearest = sorted({rate / max(1, math.floor(ratio)), rate / math.ceil(ratio)})
            raise UsageError(
                f"{self.fps:g} fps is not {rate:g} fps divided by a whole number, so the frames would be uneven. "
                "`resample` takes any rate. "
                f"Choose {' or '.join(f'{choice:.4g}' for choice in nearest)}."
            )
        return round(ratio)
