"""What a recipe clips in one episode, in the units that the robot has."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from refold.check.monitors import RangeMonitor, monitors_of
from refold.check.values import is_low_dim, read_matrix
from refold.data.column import ArrayColumn
from refold.data.episode import Episode
from refold.data.field import Field
from refold.data.values import Array
from refold.errors import RefoldError
from refold.recipe.invert import undo_step
from refold.recipe.plan import Plan


class Clipped(NamedTuple):
    field: Field
    step: str
    amounts: Array
    """For each of the step's frames and each dimension, the most that is cut off anywhere in its window."""
    before: Episode
    is_in_source_units: bool


def clipped_in(source: Episode, plan: Plan) -> Iterator[Clipped]:
    for monitor in monitors_of(plan):
        if not isinstance(monitor, RangeMonitor) or not monitor.limits.clips:
            continue
        earlier, field = Plan(plan.input, plan.steps[: monitor.number]), monitor.field
        if not (before := earlier.run(source)):
            return
        values = read_matrix(before, field).reshape(len(before), *field.window, *(field.fixed_shape or (1,)))
        kept = np.where(
            monitor.outside(values), np.fmin(np.fmax(values, monitor.limits.low), monitor.limits.high), values
        )
        if np.array_equal(kept, values, equal_nan=True):
            continue
        # Both go back through the steps before this one, and what is left between them is what the robot loses.
        whole, cut = (_undone(earlier, before, field, own) for own in (values, kept))
        found = [(plan.input[key], whole[key] - cut[key]) for key in whole.keys() & cut.keys()]
        found = [(own, amounts) for own, amounts in found if np.nan_to_num(amounts).any()]
        for own, amounts in found or [(field, values - kept)]:
            steps = np.nan_to_num(amounts).reshape(len(before), -1, int(np.prod(own.fixed_shape)))
            largest = np.take_along_axis(steps, np.abs(steps).argmax(axis=1)[:, None], axis=1)[:, 0]
            yield Clipped(own, monitor.step.label, largest, before, bool(found))


def _undone(plan: Plan, episode: Episode, field: Field, values: Array) -> dict[str, Array]:
    """The source's fields that `field` is made of. Empty if a step on the way cannot be undone."""
    lineage = plan.lineage.get(field.key)
    steps = [step for step in plan.steps if any(field.key in op.flows for op in step.ops) and step.scope == "frame"]
    if any(step.inverse == "none" and step.name not in ("select", "declare", "clip") for step in steps):
        return {}
    column = ArrayColumn(values.reshape(len(episode), *field.window, *field.fixed_shape).astype(field.dtype))
    episode = episode.with_columns({**episode.columns, field.key: column})
    try:
        for step in reversed(plan.steps):
            episode = undo_step(step, episode)
        keys = [key for key in (lineage.inputs if lineage else [field.key]) if key in episode.columns]
        return {key: read_matrix(episode, plan.input[key]) for key in keys if is_low_dim(plan.input[key])}
    except (RefoldError, ValueError):
        return {}
