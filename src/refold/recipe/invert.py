"""Run a plan backwards on a policy's outputs."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np

from refold.data.column import ArrayColumn, Column, Reading, Slot
from refold.data.episode import Episode
from refold.data.field import SCRATCH_PREFIX, Field, describe_shape, dimension_name, mask_key, shape_fits
from refold.data.values import Array, box, dense, lead_shape, unbox
from refold.errors import DataError, UsageError, listing, located
from refold.recipe.observe import flatten, to_array
from refold.recipe.plan import Plan, Step, later_steps
from refold.recipe.trace import Trace
from refold.transforms.ops import Compute, Move

_wired: WeakKeyDictionary[Plan, dict[tuple[str, ...], Mapping[str, Column]]] = WeakKeyDictionary()


def invert_outputs(plan: Plan, outputs: Mapping[str, Any], trace: Trace) -> dict[str, Any]:
    given = dict(flatten(outputs))
    if trace.batch_size is not None:
        for key, value in given.items():
            count = len(value) if isinstance(value, list | tuple) or np.ndim(value) else 0
            if count != trace.batch_size:
                raise DataError(f"it has {count} samples, but the trace has {trace.batch_size}.", field=key)
        if any(_is_list_of_arrays(value) for value in given.values()):
            return _sample_by_sample(plan, given, trace)

    # The masks that collation added are in no schema, and no step has touched them.
    masks = [key for key in given if key not in plan.schema and key.removesuffix("_mask") in plan.schema]
    result = {key: given[key] for key in masks}
    columns: dict[str, Column] = {SCRATCH_PREFIX + name: ArrayColumn(array) for name, array in trace.arrays.items()}
    all_finite = True
    for key, value in given.items():
        if key in masks:
            continue
        array = _checked(value, plan.schema[key], batched=trace.batch_size is not None)
        if key in plan.stepwise:
            steps = plan.whole_windows.get(key) or lead_shape(array, plan.schema[key])[1:]
            _require_one_step(steps, key, *plan.stepwise[key])
        if key in plan.whole_windows and mask_key(key) in result:
            array = _without_padding(array, result.pop(mask_key(key)), key)
        all_finite = all_finite and (array.dtype.kind != "f" or bool(np.isfinite(array).all()))
        columns[key] = ArrayColumn(array)
    frames, reading = np.arange(1 if trace.batch_size is None else trace.batch_size), Reading(given=columns)
    for key, column in _inverse(plan, columns, len(frames)).items():
        values, field = reading.get(column, frames), plan.input.get(key) or Field(key)
        # Checked last, since padding may hold anything. A value that no step computed is passed on as it came.
        if not all_finite and not isinstance(column, ArrayColumn | Slot):
            _require_finite(values, field)
        restored = unbox(values, field)
        result[key] = restored[0] if trace.batch_size is None else restored
    return result


def _inverse(plan: Plan, given: Mapping[str, Column], length: int) -> Mapping[str, Column]:
    """The columns that undo the plan. Those that go frame by frame are wired once, to slots for these keys."""
    keys, wired = tuple(given), _wired.setdefault(plan, {})
    if keys in wired:
        return wired[keys]
    by_frame = all(isinstance(undo.op, Compute | Move) for step in plan.steps for undo in step.undos)
    episode = Episode(plan.schema, {key: Slot(key) for key in keys} if by_frame else given, length)
    for step in reversed(plan.steps):
        episode = undo_step(step, episode)
    columns = {key: column for key, column in episode.columns.items() if not key.startswith(SCRATCH_PREFIX)}
    return wired.setdefault(keys, columns) if by_frame else columns


def _without_padding(rows: Array, mask: Any, key: str) -> Array:
    """Rows of varying length as they were before a batch padded them."""
    real, width = to_array(mask).astype(bool), rows.shape[-1]
    if real.size != rows.size:
        raise DataError(f"{mask_key(key)!r} has another shape. Pass the two as the batch has them.", field=key)
    pairs = zip(rows.reshape(-1, width), real.reshape(-1, width), strict=True)
    return box((row[kept] for row, kept in pairs), rows.shape[:-1])


def _require_one_step(window: tuple[int, ...], key: str, label: str, own_axes: int) -> None:
    if later_steps(window, own_axes) > 1:
        raise UsageError(
            f"it comes before the window on {key!r}, so each step of the chunk is relative to a frame of its "
            "own, and the trace holds one. Pass one step, with the trace of its frame, or move this after `window`.",
            step=label,
        )


def _require_finite(values: Array, field: Field) -> None:
    numbers = dense(values, field) if field.kind == "array" else None
    if numbers is not None and numbers.dtype.kind == "f" and (bad := ~np.isfinite(numbers)).any():
        place = f"dimension {dimension_name(field, int(np.argwhere(bad)[0][-1]))}" if field.shape else "it"
        raise DataError(f"{place} is {numbers[bad][0]}, which is no command. Discard this output.", field=field.key)


def _is_list_of_arrays(value: Any) -> bool:
    if not isinstance(value, list | tuple) or any(isinstance(item, str) for item in value):
        return False
    return any(np.ndim(item) and not isinstance(item, list) for item in value) or len(set(map(np.shape, value))) > 1


def _sample_by_sample(plan: Plan, given: Mapping[str, Any], trace: Trace) -> dict[str, Any]:
    samples = []
    for sample in range(trace.batch_size or 0):
        with located(sample=sample):
            samples.append(invert_outputs(plan, {key: value[sample] for key, value in given.items()}, trace[sample]))
    return {key: [sample[key] for sample in samples] for key in samples[0]}


def _checked(value: Any, field: Field, *, batched: bool) -> Array:
    with located(field=field.key):
        if field.kind == "tokens" and not batched and isinstance(value, list) and len(set(map(np.shape, value))) > 1:
            return box(map(to_array, value))[None]  # Generated rows end where they end.
        array = to_array(value)
        array = array if batched else array[None]
        if not field.is_numeric:
            return array
        if array.shape[1:] == (0,) and len(field.shape) > 1:
            array = array.reshape(len(array), 0, *field.fixed_shape[1:])
        # A model predicts any number of boxes, points or tokens, perhaps with a score beside each.
        expected = (None,) * len(field.shape) if field.kind in ("boxes", "points", "tokens") else field.shape
        least = {"boxes": 4, "points": 2}.get(field.kind, 0)
        element = array.shape[max(1, array.ndim - len(expected)) :]
        if array.dtype == object or not shape_fits(element, expected) or array.shape[-1] < least:
            found = array.shape if batched else array.shape[1:]
            raise DataError(
                f"it is {describe_shape(found)}, but the recipe gives {field.describe()}. "
                "Pass that, with any further axes in front."
            )
        return array


def undo_step(step: Step, episode: Episode) -> Episode:
    if step.undo_reads is not None and step.undo_reads.isdisjoint(episode.columns):
        return episode
    remembered = {key: episode.columns[name] for key, name in step.trace_keys.items() if name in episode.columns}
    episode = episode.with_columns({**episode.columns, **remembered})
    context = step.context._replace(checks_output=False)
    for undo in reversed(step.undos):
        if isinstance(undo.op, Compute):
            reads = [field.key for field in undo.op.reads]
            missing = [key for key in reads if key not in episode.columns]
            given = [key for key in reads if key not in missing and key not in step.trace_keys]
            if not given:
                continue
            if missing:
                lacking = listing(repr(key.removeprefix(SCRATCH_PREFIX)) for key in missing)
                remedy = (
                    "Pass the trace of an `apply` that saw it" if missing[0] in step.trace_keys else "Pass that too"
                )
                raise UsageError(f"undoing {given[0]!r} needs {lacking} as well. {remedy}.", step=step.label)
        result = undo.op.run(episode, context)
        assert result is not None
        episode = result
    return episode.with_columns({key: c for key, c in episode.columns.items() if key not in step.trace_keys})
