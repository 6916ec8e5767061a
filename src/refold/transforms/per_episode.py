"""Values that someone has given to single episodes, as a table of labels or the viewer's edits do."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from refold.data.column import ArrayColumn, Column
from refold.data.episode import Episode
from refold.data.field import CONVERTED, Field, mask_key
from refold.data.schema import Schema
from refold.data.values import box
from refold.errors import UsageError
from refold.transforms.ops import Scope, StepContext, Write, blame

SUCCESS = "episode/success"
Given = Callable[[Episode], Any]
"""An episode's value, or None if it was given none."""


@dataclass(frozen=True)
class PerEpisode(Write):
    """An episode that is given no value keeps the one that it has, and without one gets `blank`."""

    given: Given
    blank: Any
    scope: Scope = "episode"
    runs_on_robot = False
    robot_provides = True

    def make_column(self, episode: Episode, context: StepContext) -> Column:
        with blame(context.label):
            value = self.given(episode)
        if value is None and self.reads:
            return episode.columns[self.field.key]
        value, field = self.blank if value is None else value, self.field
        values = np.full((1, *field.fixed_shape), value, field.dtype) if field.is_numeric else box([value])
        return ArrayColumn(values, is_constant=True)


def instruction_in(schema: Schema) -> Field:
    texts = [field for field in schema.with_role("instruction") if field.dtype == "string" and not field.shape]
    return as_edited(texts[0]) if texts else Field("language_instruction", "text", "string", role="instruction")


def as_edited(task: Field) -> Field:
    """A task that a conversion had filled in now says something, so it must survive the way back."""
    was_filled_in = CONVERTED in task.native and task.native[CONVERTED]["key"] is None
    return task.replace(native={}) if was_filled_in else task


def success_in(schema: Schema) -> Field:
    own = [field for field in schema.with_role("success") if field.per_episode]
    return own[0] if own else schema.get(SUCCESS) or Field(SUCCESS, dtype="bool", role="success")


def set_per_episode(schema: Schema, field: Field, given: Given, *, is_complete: bool) -> Iterator[PerEpisode]:
    """A new number that some episodes may lack gets `KEY_mask`, which is false for those."""
    old, mask = schema.get(field.key), Field(mask_key(field.key), dtype="bool")
    if old and (old.is_numeric != field.is_numeric or old.fixed_shape not in ((), (1,))):
        raise UsageError(f"{field.key!r} is {old.describe()} already. Drop it first, or choose another name.")
    if field.is_numeric and (mask.key in schema or not (old or is_complete)):
        yield PerEpisode(mask, [mask] if mask.key in schema else [], partial(_has_value, given), False)
    yield PerEpisode(field, [old] if old else [], given, 0 if field.is_numeric else "")


def _has_value(given: Given, episode: Episode) -> bool | None:
    return given(episode) is not None or None
