"""How far numbers move when a recipe runs forwards and then backwards, over the data that it was fitted to."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from refold.data.column import Reading
from refold.data.episode import Episode
from refold.data.field import Field
from refold.data.parts import FORMS_WITH_ANGLES, VectorPart
from refold.data.values import Array, dense, elements, resolve
from refold.errors import DataError
from refold.recipe.invert import undo_step
from refold.recipe.plan import Plan, Step
from refold.recipe.scanning import Scanner
from refold.rotations import angle_between
from refold.transforms.across_frames import samples_among
from refold.transforms.ops import Compute
from refold.transforms.vector.poses import Poses


class RoundTrip(NamedTuple):
    field: Field
    """As the source or the robot has it."""
    errors: Array
    """The worst for each dimension, in the field's own units. Those of a rotation all have its angle, in degrees."""

    @property
    def poses(self) -> list[VectorPart]:
        return _poses(self.field)

    def describe(self, part: VectorPart) -> str:
        """Such as `2e-08 m and 1.5e-06 degrees`."""
        angle = f"{self.errors[part.rotation_dims[0]]:.3g} degrees"
        unit = self.field.unit or "in the position's unit"
        return f"{self.errors[part.position_dims].max():.3g} {unit} and {angle}" if part.pose else angle

    def outside_poses(self) -> list[int]:
        return [dim for dim in range(len(self.errors)) if not any(dim in part.dims for part in self.poses)]


def round_trips(plan: Plan, scanner: Scanner) -> list[RoundTrip]:
    """For each field of numbers that `transforms` change, and that comes back."""
    start = next((i for i, step in enumerate(plan.steps) if step.section == "transforms"), len(plan.steps))
    steps = plan.steps[start:]
    # A target that a step makes is the robot's command, whatever the source has under its key.
    targets = [(step, key) for step in steps for op in step.ops if not op.runs_on_robot for key in op.flows]
    made = {key: step.after[key] for step, key in targets if key in step.after}
    fields = list(filter(_holds_numbers, {**steps[0].before, **made}.values())) if steps else []
    written = {key for step in steps for undo in step.undos for key in undo.op.flows}
    if not any(field.key in written for field in fields):
        return []
    # What is meant to stay is no error. The steps on either side are measured apart, and their errors add up.
    cuts = [i for i, step in enumerate(steps) if _changes_numbers_for_good(step)]
    stretches = [(a + 1, b) for a, b in pairwise([-1, *cuts, len(steps)]) if a + 1 < b]

    worst: dict[str, dict[int, Array]] = {}
    for stretch, key, errors in scanner.run(partial(_measure, plan, start, stretches, fields), plan.takes_rows):
        known = worst.setdefault(key, {})
        known[stretch] = np.fmax(known.get(stretch, 0), errors)
    return [RoundTrip(field, np.sum([*worst[field.key].values()], 0)) for field in fields if field.key in worst]


def _measure(
    plan: Plan, start: int, stretches: Sequence[tuple[int, int]], fields: Sequence[Field], source: Episode
) -> Iterator[tuple[int, str, Array]]:
    stages = [source]
    for step in plan.steps:
        if (output := step.run(stages[-1])) is None:
            return
        stages.append(output)
    for first, last in stretches:
        before, after = (_unwound(stages[start + end], plan.steps[start : start + end]) for end in (first, last))
        yield from ((first, key, errors) for key, errors in _differences(before, after, fields))


def _holds_numbers(field: Field) -> bool:
    return field.is_numeric and field.kind in ("array", "category")


def _changes_numbers_for_good(step: Step) -> bool:
    computed = [step.before.get(op.field.key) for op in step.ops if isinstance(op, Compute)]
    return step.scope in ("episode", "window") or (not step.undos and any(map(_holds_numbers, filter(None, computed))))


def _unwound(episode: Episode, steps: Sequence[Step]) -> Episode:
    for step in reversed(steps):
        episode = undo_step(step, episode)
    return episode


def _differences(before: Episode, after: Episode, fields: Sequence[Field]) -> Iterator[tuple[str, Array]]:
    both = [field for field in fields if field.key in before.columns and field.key in after.columns]
    changed = {field.key: field for field in both if before.columns[field.key] is not after.columns[field.key]}
    for frames in filter(len, (samples_among(chunk, after) for chunk in after.chunks(changed))) if changed else ():
        reading = Reading()
        given, restored = (episode.read(changed, frames, reading) for episode in (before, after))
        yield from ((key, errors) for key in changed for errors in _errors(given, restored, changed[key]))


def _errors(given: Mapping[str, Array], restored: Mapping[str, Array], field: Field) -> Iterator[Array]:
    values = given[field.key], restored[field.key]
    pairs = [[dense(each, field) for each in values]]
    if any(each is None for each in pairs[0]):
        pairs = [list(map(resolve, pair)) for pair in zip(*(elements(each, field) for each in values), strict=False)]
    for first, second in pairs:
        if first is not None and second is not None and np.shape(first) == np.shape(second) and np.size(first):
            error = np.abs(np.subtract(first, second, dtype=np.float64))
            worst = np.fmax.reduce(error.reshape(-1, (field.shape[-1] or 1) if field.shape else 1), axis=0)
            for part in _poses(field):
                worst[part.rotation_dims] = _worst_angle(Poses([part]), first, second)
            yield worst


def _poses(field: Field) -> list[VectorPart]:
    return [part for part in field.parts if part.form and not part.normalized and field.shape[-1]]


def _worst_angle(poses: Poses, first: Array, second: Array) -> float:
    """In degrees. Where the source has zeros or NaN for a rotation, it does not count. One that is lost is infinite."""
    given, restored = (np.reshape(each, (-1, np.shape(each)[-1])).T for each in (first, second))
    numbers = poses.numbers(given)[:, 0]
    real = np.isfinite(numbers).all(axis=0) & (numbers.any(axis=0) | (poses.form in FORMS_WITH_ANGLES))
    try:
        angles = angle_between(poses.read(given[:, real]), poses.read(restored[:, real])) if real.any() else 0.0
    except DataError:
        return math.inf
    return math.degrees(np.max(angles))
