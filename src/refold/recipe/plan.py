"""A recipe bound to a schema: every check done, every output field known, no data read."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Literal

import numpy as np

from refold.data.dataset import Dataset
from refold.data.episode import Episode
from refold.data.field import SCRATCH_PREFIX
from refold.data.schema import Schema
from refold.errors import UsageError, located, warn
from refold.recipe.portable import PortableStep
from refold.recipe.steps import Listed, States
from refold.transforms.across_frames import IS_SAMPLE, AcrossFrames
from refold.transforms.base import Transform
from refold.transforms.meaning import settle_meaning, window_masks_aside
from refold.transforms.ops import Compute, Keep, Move, Note, Op, Scope, StepContext, Undo, blame
from refold.transforms.time.resample import refuse_interpolated_deltas

_SCOPES: tuple[Scope, ...] = ("frame", "episode", "window", "batch")
_ROBOTS_PART = {
    "action": "undo it on each command that `invert` gives",
    "state": "do the same to each state before `apply`",
}
_KEEP_VALUES = ("action_from_state", "cast", "concat", "pad_dims", "matching dimensions")


@dataclass(frozen=True, eq=False)
class Step:
    """One transform, bound to its input."""

    context: StepContext
    section: str
    before: Schema
    after: Schema
    ops: Sequence[Op]
    undos: Sequence[Undo] = ()
    notes: Sequence[Note] = ()

    @property
    def label(self) -> str:
        return self.context.label

    @property
    def name(self) -> str:
        return self.context.random_name.partition("/")[0]

    @cached_property
    def scope(self) -> Scope:
        return max((op.scope for op in self.ops), key=_SCOPES.index, default="frame")

    @property
    def is_random(self) -> bool:
        return any(op.is_random for op in self.ops)

    @property
    def can_be_stored(self) -> bool:
        return not self.is_random and self.scope in ("episode", "frame")

    @property
    def inverse(self) -> Literal["exact", "bounded", "none"]:
        if not self.undos:
            return "none"
        return "bounded" if any(np.any(undo.bound) for undo in self.undos) else "exact"

    @property
    def per_frame_deltas(self) -> list[str]:
        """The keys whose every frame it makes relative to that frame's own state."""
        return [key for undo in self.undos if undo.one_frame for key in undo.op.flows if not self.after[key].window]

    @cached_property
    def trace_keys(self) -> dict[str, str]:
        """The scratch fields that the inverse reads, each with its name outside this step."""
        read = {key for undo in self.undos for keys in undo.op.flows.values() for key in keys}
        written = [key for op in self.ops for key in op.flows if key.startswith(SCRATCH_PREFIX)]
        return {key: f"{SCRATCH_PREFIX}{self.context.position}:{key[1:]}" for key in written if key in read}

    @cached_property
    def _kept(self) -> frozenset[str]:
        """The keys that outlive the step."""
        return frozenset([*self.after, *self.trace_keys, IS_SAMPLE.key])

    @cached_property
    def undo_reads(self) -> frozenset[str] | None:
        """The outputs without which the inverse has nothing to do. None if it may have all the same."""
        if not all(isinstance(undo.op, Compute) for undo in self.undos):
            return None
        reads = (key for undo in self.undos for keys in undo.op.flows.values() for key in keys)
        return frozenset(reads).difference(self.trace_keys)

    def rederive(self, key: str) -> Op | None:
        """The operation that gives a scratch field, if it could as well run on this step's output."""
        op = next(op for op in self.ops if key in op.flows)
        written = {key for op in self.ops for key in op.flows}
        return op if all(read in self.after and read not in written for read in op.flows[key]) else None

    def must_store(self, key: str) -> bool:
        """Whether a rewrite has to save this scratch field for its output to be inverted."""
        undos = (undo for undo in self.undos if undo.after_storage)
        return not self.rederive(key) and any(key in reads for undo in undos for reads in undo.op.flows.values())

    def run(self, episode: Episode, *, on_robot: bool = False) -> Episode | None:
        earlier = episode.columns
        for position, op in enumerate(self.ops):
            if on_robot and not op.runs_on_robot:
                gone = () if op.robot_provides else op.flows
                episode = episode.with_columns({k: c for k, c in episode.columns.items() if k not in gone})
                continue
            if position and isinstance(op, Keep):  # It may read what the step has just written.
                schema = functools.reduce(lambda schema, op: op.reshape(schema), self.ops[:position], self.before)
                episode = episode.with_columns(episode.columns, schema)
            result = op.run(episode, self.context)
            if result is None:
                return None
            episode = result
        traced, kept = self.trace_keys, self._kept
        columns = {
            traced.get(key, key): column
            for key, column in episode.columns.items()
            if key in kept or (key in earlier and key.startswith(SCRATCH_PREFIX))
        }
        return episode.with_columns(columns, self.after)


@dataclass(frozen=True, eq=False)
class Plan:
    """A recipe bound to a schema, with every check done and no data read. Get one from `Recipe.plan`."""

    input: Schema
    """The fields that it takes."""
    steps: Sequence[Step] = ()
    """Each step, with its `label` and the schemas `before` and `after` it."""
    listed: Sequence[Listed] = ()
    """What the steps were bound from, with any fitted state."""

    def __reduce__(self) -> tuple[Any, ...]:
        assert len(self.listed) == len(self.steps), "only the plan of a recipe can be made anew"
        return _planned_anew, ([PortableStep.of(step) for step in self.listed], self.input)

    def extended(self, entry: Listed) -> Plan:
        """This plan with one more step, which has its fitted state if it needs any."""
        name = entry.transform.step_name
        repeats = sum(e.section == "transforms" and e.transform.step_name == name for e in (*self.listed, entry))
        context = StepContext(entry.label, f"{name}/{repeats}", position=len(self.steps))
        try:
            with blame(entry.label):
                step = _bind(entry.transform, context, entry.section, self.schema)
        except UsageError as error:
            # A remedy under `fields:` must use the source's key, and the step knows only the present one.
            for key, lineage in self.lineage.items():
                if lineage.computed_by is None:
                    error.message = error.message.replace(f"`fields: {{{key}:", f"`fields: {{{min(lineage.inputs)}:")
            raise
        with located(step=entry.label):
            _check_order(step, self)
        return Plan(self.input, (*self.steps, step), (*self.listed, entry))

    @property
    def schema(self) -> Schema:
        """The fields that it gives."""
        return self.steps[-1].after if self.steps else self.input

    @property
    def warnings(self) -> list[str]:
        """What the user should know about these steps on this input."""
        return [note.text for note in self.notes()]

    def warn(self, *, about_storage: bool = True) -> None:
        for note in self.notes(about_storage=about_storage):
            warn(note.text, cause=note.cause)

    def notes(self, *, about_storage: bool = True) -> Iterator[Note]:
        for step in self.steps:
            for note in step.notes:
                if about_storage or not note.about_storage:
                    yield replace(note, text=f"{step.label}: {note.text}")
        yield from self._left_to_the_robot()
        for key, (label, _) in self.stepwise.items():
            yield Note(
                f"{label}: it comes before the window on {key!r}, so each step of a chunk is relative to its own "
                "frame, and `invert` takes one step at a time. For chunks relative to the present frame, move it "
                "after `window`."
            )

    def _left_to_the_robot(self) -> Iterator[Note]:
        """A step of `prepare` that changes an action or a state is missing on the robot, where nothing would fail."""
        steps = [step for step in self.steps if step.section != "transforms"]
        changed: dict[str, list[str]] = {}
        for step in steps:
            for op in step.ops:
                own = [] if isinstance(op, Move) or step.name in _KEEP_VALUES else [step.label]
                flows = op.flows.items()
                changed |= {
                    key: [*(label for r in reads for label in changed.get(r, ())), *own] for key, reads in flows
                }
        for key, field in steps[-1].after.items() if steps else ():
            if field.role in _ROBOTS_PART and (labels := ", ".join(dict.fromkeys(changed.get(key, ())))):
                yield Note(
                    f"{labels}: it changes the values of the {field.role} {key!r}, and `prepare` never runs on the "
                    f"robot. Unless it only repairs the recordings, the robot must {_ROBOTS_PART[field.role]}. "
                    "Move it to `transforms` to have that done for you."
                )

    @cached_property
    def stepwise(self) -> Mapping[str, tuple[str, int]]:
        """The outputs that `invert` takes one step at a time, since a window follows a `one_frame` inverse.

        Each has the label of the step with that inverse, and the number of time axes that it saw.
        """
        bound: dict[str, tuple[str, int]] = {}
        for step in self.steps:
            for op in step.ops:
                fed = {key: bound[read] for key, reads in op.flows.items() for read in reads if read in bound}
                bound = {key: origin for key, origin in bound.items() if key not in op.flows} | fed
            for key in (key for undo in step.undos if undo.one_frame for key in undo.op.flows):
                bound.setdefault(key, (step.label, len(step.after[key].window)))
        return {
            key: bound[key]
            for key, field in self.schema.items()
            if key in bound and field.dtype != "bool"
            if later_steps(self.whole_windows.get(key, field.window), bound[key][1]) > 1
        }

    @cached_property
    def whole_windows(self) -> Mapping[str, tuple[int, ...]]:
        """The keys whose elements were each made of a whole window, with the time axes that they had then."""
        found: dict[str, tuple[int, ...]] = {}
        for op in (op for step in self.steps for op in step.ops):
            found |= {key: found[read] for key, reads in op.flows.items() for read in reads if read in found}
            if isinstance(op, Compute) and op.added_axes < 0:
                found[op.field.key] = max((field.window for field in op.reads), key=len)
        return found

    def __repr__(self) -> str:
        return f"<Plan of {', '.join(step.label for step in self.steps) or 'no steps'}>"

    def _repr_html_(self) -> str:
        from refold.viewer.plan_tables import plan_html

        return plan_html(self)

    def check(self, dataset: Dataset) -> None:
        """Refuse a dataset that some step does not fit, for reasons that its schema does not show."""
        for step in self.steps:
            with located(step=step.label):
                for op in step.ops:
                    op.check(dataset)

    def run(self, episode: Episode, *, on_robot: bool = False) -> Episode | None:
        """The episode with lazy output columns, or None if a step drops it."""
        for step in self.steps:
            result = step.run(episode, on_robot=on_robot)
            if result is None:
                return None
            episode = result
        return episode

    @cached_property
    def takes_rows(self) -> bool:
        """Whether a block of a table's rows, run as one episode, gives what each row would."""
        return all(op.takes_rows for step in self.steps for op in step.ops)

    def across_frames(self, given: Iterable[str]) -> Sequence[tuple[Step, AcrossFrames]]:
        """The operations that look at other frames, of those that would run with only these keys given."""
        keys = frozenset(given)
        if keys not in self._across_frames:  # A robot asks at every frame.
            self._across_frames[keys] = tuple(self._find_across_frames(keys))
        return self._across_frames[keys]

    @cached_property
    def _across_frames(self) -> dict[frozenset[str], Sequence[tuple[Step, AcrossFrames]]]:
        return {}

    def _find_across_frames(self, given: Iterable[str]) -> Iterator[tuple[Step, AcrossFrames]]:
        present = set(given)
        for step in self.steps:
            for op in step.ops:
                fed = {key for key, reads in op.flows.items() if op.runs_on_robot and present.issuperset(reads)}
                if fed and isinstance(op, AcrossFrames):
                    yield step, op
                present = (present - set(op.flows)) | fed

    def storable_prefix(self) -> Plan:
        """The steps before the first that is random, or that needs a window or a batch."""
        count = next((i for i, step in enumerate(self.steps) if not step.can_be_stored), len(self.steps))
        return Plan(self.input, self.steps[:count], self.listed[:count])

    @cached_property
    def trace_keys(self) -> list[str]:
        """The names of the values that the steps remember for their inverse."""
        return [key for step in self.steps for key in step.trace_keys.values()]

    @cached_property
    def stored_trace_keys(self) -> list[str]:
        """What a stored output cannot be inverted without, such as the sizes that unequal images had."""
        return [name for step in self.steps for key, name in step.trace_keys.items() if step.must_store(key)]

    @cached_property
    def lineage(self) -> Mapping[str, Lineage]:
        """Where each output that some step names comes from."""
        known: dict[str, Lineage] = {}
        for step in self.steps:
            if step.section == "fields":
                continue
            for op in step.ops:
                flowed = {}
                for key, reads in op.flows.items():
                    sources = [known.get(read) or Lineage(frozenset([read]), None, step.label) for read in reads]
                    computed_by = sources[0].computed_by if isinstance(op, Move) else step.label
                    inputs = frozenset(key for source in sources for key in source.inputs)
                    flowed[key] = Lineage(inputs, computed_by, step.label)
                known.update(flowed)
        return {key: lineage for key, lineage in known.items() if key in self.schema}


@dataclass(frozen=True)
class Lineage:
    inputs: frozenset[str]
    computed_by: str | None
    """The last step that changed its values, if any did."""
    named_by: str


def later_steps(window: Sequence[int], own_axes: int) -> int:
    """How many steps lie on the time axes that were put before the innermost `own_axes`."""
    return math.prod(window[: max(0, len(window) - own_axes)])


def make_plan(listed: Iterable[Listed], schema: Schema, states: States) -> Plan:
    plan = Plan(schema)
    for entry in listed:
        plan = plan.extended(entry.fitted(states))
    return plan


def _planned_anew(steps: Sequence[PortableStep], schema: Schema) -> Plan:
    return functools.reduce(Plan.extended, (step.restore() for step in steps), Plan(schema))


def _bind(transform: Transform, context: StepContext, section: str, before: Schema) -> Step:
    parts = list(transform.bind(before))
    parts += window_masks_aside(before, [part for part in parts if isinstance(part, Op)])
    ops = [part for part in parts if isinstance(part, Op)]
    after, available = before, set(before)
    for op in ops:
        after.match(key for keys in op.flows.values() for key in keys if key not in available)
        after = op.reshape(after)
        available = {*after, *op.flows, *(key for key in available if key.startswith(SCRATCH_PREFIX))}
    undos = [part for part in parts if isinstance(part, Undo)]
    after = settle_meaning(before, after, ops)
    return Step(context, section, before, after, ops, undos, [part for part in parts if isinstance(part, Note)])


def _check_order(step: Step, earlier: Plan) -> None:
    if step.section == "prepare" and not step.can_be_stored:
        raise UsageError("`prepare` takes no step that is random or needs a window or batch. Move it to `transforms`.")
    for other in earlier.steps:
        refuse_interpolated_deltas(step.ops, other.per_frame_deltas, other.label)
        too_late = (step.scope == "episode" and not other.can_be_stored) or (
            step.scope == "window" and other.scope == "batch"
        )
        if too_late:
            raise UsageError(f"it needs the frames of a whole episode, so move it before {other.label}.")
