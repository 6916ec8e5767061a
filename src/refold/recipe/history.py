"""What stored data has been through. Rewriting, inverting, merging, fitting, loading and serving all ask here."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from refold.data.column import Column, Slot
from refold.data.dataset import Dataset
from refold.data.episode import Episode
from refold.data.history import Json, Rewrite
from refold.data.schema import Schema
from refold.errors import RefoldError, UsageError, listing, located, warn
from refold.recipe.migration import as_first_released
from refold.recipe.plan import Plan, Step, make_plan
from refold.recipe.steps import Listed, States, list_steps, parse_recipe
from refold.recipe.stored_inverse import StoredInverse, UndoConversion, computed_keys, visible
from refold.transforms.keys.choose import Choose
from refold.transforms.ops import Keep, Move
from refold.transforms.time.resample import refuse_interpolated_deltas


@dataclass(frozen=True, eq=False)
class Stage:
    """One rewrite, with the plan of what it applied."""

    position: int | None
    """Among the entries of `refold.json`. None if it cannot be inverted: it has been, or a merge has hidden it."""
    rewrite: Rewrite
    plan: Plan
    states: States
    """All that its recipe had learnt, for the steps that it left to the loader too."""


@dataclass(frozen=True, eq=False)
class AppliedStep:
    """A step whose effect is still in the data."""

    listed: Listed
    bound: Step
    stage: int
    keys: frozenset[str]
    """The fields whose values it changed, as they are called now."""
    is_intact: bool = True
    """It holds in full and for every episode, so that a recipe need not run it again."""

    @property
    def label(self) -> str:
        return self.listed.label

    @property
    def state(self) -> Any:
        return getattr(self.listed.transform, "state", None)

    def is_same_as(self, other: Listed) -> bool:
        ours, theirs = self.listed.transform, other.transform
        if isinstance(ours, Choose) and isinstance(theirs, Choose):
            return ours.does_the_same(theirs, self.bound.before)
        return bool(ours.identity() == theirs.identity())

    def is_repeated_by(self, other: Listed, bound: Step, shared_keys: frozenset[str]) -> bool:
        """Whether `other` would do once more what this did. `shared_keys` are those that both change."""
        if type(other.transform) is not type(self.listed.transform) or other.transform.is_idempotent:
            return False
        if other.transform.changes_units:
            return bool(shared_keys)
        return self.is_same_as(other) and (bool(shared_keys) or any(isinstance(op, Keep) for op in bound.ops))


class History:
    """The steps that are in force in a dataset, oldest first: those applied, less those that were inverted since."""

    def __init__(self, entries: Sequence[Json] = (), name: str = "") -> None:
        self.name = name
        self.stages: list[Stage] = []
        self.steps: list[AppliedStep] = []
        self._entries = entries
        self._unreadable: list[tuple[Json, RefoldError]] = []
        """Recipes that cannot be planned here, as for want of a plugin."""
        for position, entry in enumerate(entries):
            rewrite = Rewrite.from_dict(entry)
            try:
                if rewrite.merged:
                    self._add_merge([History(own) for own in rewrite.merged])
                elif rewrite.undid is not None:
                    self._add_inversion(rewrite)
                else:
                    self._add_rewrite(position, rewrite)
            except RefoldError as error:
                self._unreadable.append((rewrite.recipe, error))
                self.stages = [replace(stage, position=None) for stage in self.stages]
                self.steps = [replace(step, is_intact=False) for step in self.steps]
            self._follow(partial(_renamed, rewrite.renamed))

    @classmethod
    def of(cls, dataset: Dataset) -> History:
        return cls(dataset.history, dataset.reader.name)

    def _follow(self, move: Callable[[frozenset[str]], Iterable[str]]) -> None:
        self.steps = [replace(step, keys=frozenset(move(step.keys))) for step in self.steps]

    def _add_rewrite(self, position: int, rewrite: Rewrite) -> None:
        recipe = parse_recipe(rewrite.recipe)
        steps, states = list_steps(*recipe[:3]), next((fit.states for fit in recipe.fits.values()), {})
        schema = Schema.from_dict(rewrite.source["schema"])
        ran = as_first_released(steps, schema, states) if rewrite.is_from_first_release else steps
        plan = make_plan(ran[: rewrite.applied], schema, states)
        if ran != steps:  # What was learnt after a step that now does something else holds for no recipe of today.
            states = {}
        for listed, bound in zip(plan.listed, plan.steps, strict=True):
            self._follow(partial(follow_keys, bound))
            self.steps.append(AppliedStep(listed, bound, len(self.stages), computed_keys(bound)))
        self.stages.append(Stage(position, rewrite, plan, states))

    def _add_inversion(self, rewrite: Rewrite) -> None:
        # It is planned again to see what it did, and never run, so any column will do for a trace.
        number, inverse = self.plan_inverse(Schema.from_dict(rewrite.source["schema"]), lambda key, _: Slot(key))
        for bound, undone, restored in inverse.moves:
            own = [step.bound for step in self.steps if step.stage == number]
            later = own[own.index(undone) :] if undone in own else []
            left = (replace(step, keys=step.keys - restored) if step.bound is undone else step for step in self.steps)
            self.steps = [
                replace(step, is_intact=False) if step.bound in later or step.stage > number else step
                for step in left
                if step.keys or step.bound is not undone
            ]
            self._follow(partial(follow_keys, bound))
        # The data is back under the keys that it had before that rewrite.
        self.stages[number:] = [
            Stage(None, replace(stage.rewrite, renamed={}), stage.plan, {}) for stage in self.stages[number:]
        ]
        self.stages.append(Stage(None, rewrite, Plan(inverse.schema), {}))

    def _add_merge(self, parts: Sequence[History]) -> None:
        agree = all(part._effect() == parts[0]._effect() for part in parts)
        self.stages = [replace(stage, position=None) for stage in parts[0].stages] if agree else []
        every = (replace(step, stage=-1, is_intact=False) for part in parts for step in part.steps)
        self.steps = parts[0].steps if agree else list(every)
        self._unreadable = [each for part in parts for each in part._unreadable]

    def _effect(self) -> Any:
        """Equal for datasets that the same was done to."""
        steps = [(step.listed.transform.identity(), step.state, step.keys, step.is_intact) for step in self.steps]
        return steps, [recipe for recipe, _ in self._unreadable]

    @property
    def has_gaps(self) -> bool:
        return bool(self._unreadable)

    def require_readable(self) -> None:
        for _, error in self._unreadable:
            raise UsageError(f"what was done to {self.name} cannot be worked out here: {error}")

    def per_frame_deltas(self) -> dict[str, str]:
        """The keys whose every frame is relative to its own state, each with the step that made it so.

        `invert` adds one state to a whole chunk, so no trainer may make chunks of these.
        """
        steps = (step for step in self.steps if step.listed.section == "transforms" and step.bound.per_frame_deltas)
        return {key: step.label for step in steps for key in step.keys}

    def refuse_interpolation(self, plan: Plan) -> None:
        for applied in (step for step in self.steps if step.bound.per_frame_deltas):
            keys = applied.keys
            for step in plan.steps:
                with located(step=step.label):
                    refuse_interpolated_deltas(step.ops, keys, f"a rewrite's {applied.bound.name}")
                keys = follow_keys(step, keys)

    def warn_of_gaps(self) -> None:
        for _, error in self._unreadable:
            warn(f"an earlier rewrite of {self.name} cannot be compared with this recipe: {error}")

    def undo_conversion(self, stage: int, written: Schema, stored: Schema) -> UndoConversion:
        """Give `stored` the keys and shapes of `written`, which steps from `stage` on made before a format took it."""
        keys = {key: key for key in written}
        for later in self.stages[stage:]:
            keys = {key: later.rewrite.renamed.get(now, now) for key, now in keys.items()}
        return UndoConversion.between(stored, written, keys)

    def plan_inverse(
        self, schema: Schema, traces: Callable[[str, Episode], Column] | None
    ) -> tuple[int, StoredInverse]:
        """The latest stage that applied anything and has not been undone, with its inverse on data of `schema`."""
        number = max((n for n, s in enumerate(self.stages) if s.plan.steps and s.position is not None), default=None)
        if number is None:
            if self._unreadable:
                raise self._unreadable[-1][1]
            cause = "records no step that is left to undo" if self._entries else "is missing"
            remedy = "Point to an output of `refold run`."
            if any("merged" in entry for entry in self._entries):
                cause, remedy = "tells of a merge of datasets that were made differently", "Invert each before merging."
            raise UsageError(f"there is nothing to invert: refold.json {cause}. {remedy}")
        plan = self.stages[number].plan
        changed_since = {key for step in self.steps if step.stage > number for key in step.keys}
        # Saved traces are those of the last entry alone.
        inverse = StoredInverse(schema, traces if number == len(self.stages) - 1 else None, changed_since)
        conversion = self.undo_conversion(number, plan.schema, schema)
        if conversion.reshapes or self.is_converted_since(number):
            inverse.start_with(conversion)
        for step in reversed(plan.steps):
            inverse.undo(step)
        return number, inverse

    def is_converted_since(self, stage: int) -> bool:
        return any(later.rewrite.renamed for later in self.stages[stage:])

    def warn_of_repeats(self, plan: Plan) -> None:
        """For a rewrite, which applies every step that it is given."""
        self.refuse_interpolation(plan)
        for label in dict.fromkeys(label for step in self.steps for label, _ in repeats_in(plan, step)[0]):
            warn(f"{label}: the source has been through this step already, and gets it a second time.")


def merged_history(parts: Sequence[Dataset]) -> Sequence[Json]:
    """The entries for a merge of these datasets."""
    histories = [History.of(part) for part in parts]
    effects = [history._effect() for history in histories]
    inputs = [[{k: f.shape for k, f in step.bound.before.items()} for step in own.steps] for own in histories]
    if effects[1:] == effects[:-1] and inputs[1:] == inputs[:-1]:
        return parts[0].history
    if effects[1:] != effects[:-1]:
        each = (f"{listing(step.bound.name for step in own.steps) or 'nothing'} in {own.name}" for own in histories)
        keys = sorted({key for own in histories for step in own.steps for key in step.keys})
        risk = f", so {listing(keys)} may not mean the same in all episodes. Merge their sources, and rewrite that"
        warn(f"different recipes, or different fits of one, were applied ({'; '.join(each)}){risk if keys else ''}.")
    return [Rewrite(merged=[list(part.history) for part in parts]).to_dict()]


def repeats_in(plan: Plan, applied: AppliedStep) -> tuple[list[tuple[str, frozenset[str]]], frozenset[str]]:
    """The steps of `plan` that would repeat `applied`, with the keys concerned; and the outputs that it shows in."""
    keys, repeats = applied.keys, []
    for listed, bound in zip(plan.listed, plan.steps, strict=True):
        if applied.is_repeated_by(listed, bound, shared := keys & computed_keys(bound)):
            repeats.append((listed.label, shared))
        keys = follow_keys(bound, keys)
    return repeats, keys


def _renamed(names: Mapping[str, str], keys: Iterable[str]) -> list[str]:
    return [names.get(key, key) for key in keys]


def follow_keys(step: Step, keys: frozenset[str]) -> frozenset[str]:
    """Where the values of these fields are after a step."""
    now = set(keys)
    for op in step.ops:
        flows = op.flows
        # A field that is changed in place stays what it was, whatever else the change reads.
        fed = {key for key, reads in flows.items() if now.intersection([key] if key in reads else reads)}
        now = now.difference(flows, op.drop if isinstance(op, Move) else ()) | fed
    return frozenset(key for key in visible(now) if key in step.after)
