"""Bring a dataset to any frame rate."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np
from pydantic import model_validator

from refold.clock import Align, Placement, as_fraction
from refold.data.column import ArrayColumn
from refold.data.episode import Episode
from refold.data.field import Field
from refold.data.roles import is_bookkeeping
from refold.data.schema import Schema
from refold.data.values import Array, Frames, dense
from refold.errors import DataError, UsageError, listing
from refold.transforms.base import Transform, transform
from refold.transforms.ops import Note, Part, StepContext, blame
from refold.transforms.options import Keys, option
from refold.transforms.time.timeline import Cut, outcomes_in
from refold.transforms.vector.poses import how_to_declare, suggested_parts

_MOST_TIMES_AS_MANY = 1000


def _placement(length: int, before: float, after: float) -> Placement:
    """Both clocks count in the largest unit that divides both periods."""
    ratio = as_fraction(after) / as_fraction(before)
    count = math.floor((length - 1) * ratio) + 1 if length else 0
    return Placement.of(np.arange(length) * ratio.numerator, np.arange(count) * ratio.denominator)


@dataclass(frozen=True, kw_only=True)
class Resampling(Cut):
    source_fps: float
    align: Align
    interpolated: Sequence[Field]

    def run(self, episode: Episode, context: StepContext) -> Episode | None:
        if not len(episode):
            return episode
        placement = _placement(len(episode), self.source_fps, self.fps or 0)
        taken = episode.take(placement.picked("hold" if self.align == "linear" else self.align))
        columns = dict(taken.columns)
        for key, field in episode.schema.items() if self.align == "linear" else ():
            if field.is_picture or field.camera:
                columns[key] = episode.columns[key].take(placement.picked("nearest"))
        for field in self.interpolated:
            with blame(context.label, field=field.key):
                columns[field.key] = ArrayColumn(placement.interpolate(_numbers(episode, field), field.parts))
        return self.renumbered(taken.with_columns(columns))


def _numbers(episode: Episode, field: Field) -> Array:
    values = dense(episode.read([field.key], np.arange(len(episode)))[field.key], field)
    if values is None:
        raise DataError("some frames have no value, so it cannot be interpolated. Name the others under `keys`.")
    return values


@transform("resample")
class Resample(Transform):
    """Bring every episode to another frame rate, from its first frame on. It has no inverse.

    `hold` takes the latest frame, which is what a robot would see. `linear` interpolates floats, and declared
    rotations as rotations. Pictures then take the nearest frame, and all else is held. Values are never summed, so
    make actions absolute first if each is the motion of one step.

    Example:
        resample: {fps: 20, align: linear}
    """

    fps: float = option(about="The rate to arrive at.", ge=0.001, le=100_000)
    align: Align = option("hold", "Which frames stand for a time between two.")
    keys: Keys | None = option(None, "With `linear`: the fields to interpolate. By default, all floats that measure.")

    @model_validator(mode="after")
    def _keys_are_interpolated(self) -> Resample:
        if self.keys and self.align != "linear":
            raise ValueError("`keys` names the fields to interpolate, so it needs `align: linear`")
        return self

    @property
    def is_idempotent(self) -> bool:
        return True

    def bind(self, schema: Schema) -> Iterable[Part]:
        if not (rate := schema.fps):
            raise UsageError("the source records no frame rate. State it with --fps.")
        if self.fps > rate * _MOST_TIMES_AS_MANY:
            raise UsageError(f"{self.fps:g} fps is past the limit of {_MOST_TIMES_AS_MANY} times {rate:g} fps.")
        fields = self._interpolated(schema) if self.align == "linear" else []
        if self.fps < rate and (ends := outcomes_in(schema)):
            yield Note(f"{listing(ends)}: a value that only a skipped frame has, as the last often does, is lost.")
        shapes = [field.shape for field in schema.with_role("state")]
        if self.fps != rate and (unlike := [f.key for f in schema.with_role("action") if f.shape not in shapes]):
            yield Note(
                f"if {listing(unlike)} is the motion of one step, it is wrong at another rate. Make it absolute first."
            )
        if self.align == "linear" and not self.keys:
            others = (f for f in schema.values() if f not in fields and not f.per_episode and not is_bookkeeping(f))
            if held := [field.key for field in others if field.is_numeric and not (field.is_picture or field.camera)]:
                yield Note(f"{listing(held)} cannot be interpolated, so the latest value is held.")

        def kept(episode: Episode) -> Frames:
            return _placement(len(episode), rate, self.fps).before

        yield Resampling(kept, fps=self.fps, source_fps=rate, align=self.align, interpolated=fields)

    def _interpolated(self, schema: Schema) -> list[Field]:
        if self.keys:
            fields = schema.match(self.keys)
        else:
            measured = (
                f for f in schema.values() if f.role in ("action", "state") or not (f.role or is_bookkeeping(f))
            )
            fields = [field for field in measured if _is_continuous(field)]
        for field in fields:
            remedy = "Use `align: hold`, or name the fields to interpolate under `keys`."
            if not _is_continuous(field):
                raise UsageError(f"{field.key!r} is {field.describe()}, which has nothing between two values. {remedy}")
            if not self.keys and "delta" in " ".join([field.key, *(field.names or ())]).lower():
                raise UsageError(f"by its name {field.key!r} holds deltas, which cannot be interpolated. {remedy}")
            if any(part.normalized == "rotation" for part in field.parts):
                raise UsageError(f"the rotation in {field.key!r} is normalised. Resample before `normalize`.")
            if not (self.keys or field.parts) and "quat" in field.key.lower():
                raise UsageError(
                    f"by its name {field.key!r} is a quaternion. Declare its `parts` under `fields:`. {remedy}"
                )
            if any(suggested_parts(field)):
                raise UsageError(
                    f"{field.key!r} may hold a rotation, which is not interpolated number by number. "
                    f"{how_to_declare(field)}"
                )
        return fields


def _is_continuous(field: Field) -> bool:
    is_plain = field.kind == "array" and not (field.per_episode or field.is_ragged or field.camera)
    return is_plain and field.dtype.startswith("float")


def refuse_interpolated_deltas(ops: Iterable[object], deltas: Iterable[str], made_by: str) -> None:
    for op in ops:
        if isinstance(op, Resampling) and (keys := {field.key for field in op.interpolated}.intersection(deltas)):
            raise UsageError(
                f"{made_by} made {listing(sorted(keys))} relative to each frame's state, and such deltas cannot be "
                "interpolated. Resample before `delta`."
            )
