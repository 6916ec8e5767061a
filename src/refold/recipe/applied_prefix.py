"""Which of a recipe's first steps a dataset has been through already, and what else it has been through."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field

from refold.errors import UsageError, listing, warn
from refold.recipe.history import AppliedStep, History, repeats_in
from refold.recipe.plan import Plan, Step, make_plan
from refold.recipe.steps import Fit, Listed, States
from refold.transforms.keys.renaming import Drop, Select
from refold.transforms.time.timeline import Trim


@dataclass(frozen=True)
class AppliedPrefix:
    """The first steps of a recipe, as far as a dataset has been through them."""

    history: History
    done: Plan | None = None
    """The recipe's first steps, bound to the data as it was before them."""
    stage: int = 0
    """The rewrite that applied the first of them."""
    matched: Sequence[tuple[Listed, AppliedStep]] = ()
    states: States = field(default_factory=dict)
    """For those steps, and for any later ones that the rewrite's recipe shares."""

    @property
    def count(self) -> int:
        return len(self.done.steps) if self.done else 0

    @classmethod
    def find(cls, history: History, steps: Sequence[Listed], own: int) -> AppliedPrefix:
        """The longest run of first steps that equals what was applied, from the start of some rewrite on.

        The first `own` steps are a mixture's for this source, which the later ones' chains know nothing of.
        """
        history.warn_of_gaps()
        best = cls(history)
        for number in reversed(range(len(history.stages))):
            applied = [step for step in history.steps if step.stage >= number]
            try:
                found = cls._from(history, number, steps, own, _pair(steps, applied, past_selections=True))
            except UsageError:  # The selection names keys that only the stored data has, or changes a later step.
                found = cls._from(history, number, steps, own, _pair(steps, applied, past_selections=False))
            is_same_recipe = bool(found.states) and len(found.matched) == len(applied) and not best.states
            does_more = len(found.matched) > len(best.matched)
            if is_same_recipe or (does_more and any(step.section != "fields" for step, _ in found.matched)):
                best = found if len(found.matched) >= len(best.matched) else best
        return best

    @classmethod
    def _from(
        cls, history: History, number: int, steps: Sequence[Listed], own: int, pairs: list[tuple[Listed, AppliedStep]]
    ) -> AppliedPrefix:
        stage = history.stages[number]
        count = next((i + 1 for i, step in enumerate(steps) if pairs and step is pairs[-1][0]), 0)
        states = {step.chain: stage.states[step.chain] for step in steps if step.chain in stage.states and count >= own}
        for ours, theirs in pairs:
            if theirs.state is not None:
                states[ours.chain] = {"name": ours.transform.step_name, "state": theirs.state}
        done = make_plan(steps[:count], stage.plan.input, states)
        if len(pairs) < count:
            _require_same_inputs(done, make_plan((ours for ours, _ in pairs), stage.plan.input, states))
        return cls(history, done if count else None, number, pairs, states)

    def check_states(self, fit: Fit) -> None:
        for step, applied in self.matched:
            if applied.state is not None and fit.states.get(step.chain) != self.states[step.chain]:
                raise UsageError(
                    "the dataset has been through this step with other fitted state, so `invert` would be wrong. "
                    "Use the fitted recipe of the rewrite, or fit this one to the rewritten dataset.",
                    step=step.label,
                )

    def check_rest(self, left: Plan) -> list[str]:
        """Refuse what would run twice, or could not be undone. Returns the steps that a robot would miss."""
        self.history.refuse_interpolation(left)
        missed, is_later = [], False
        for applied in self.history.steps:
            if any(applied is theirs for _, theirs in self.matched):
                is_later = True
                continue
            told = f"{self.history.name} went through {applied.label} of another recipe in a rewrite"
            repeats, outputs = repeats_in(left, applied)
            for ours, theirs in self.matched:
                if applied.is_repeated_by(ours, theirs.bound, shared := applied.keys & theirs.keys):
                    repeats.append((ours.label, shared))
            remedy = "Start the recipe with the rewrite's steps, or use its source."
            for label, keys in repeats:
                twice = f"{listing(sorted(keys)) or 'its episodes'} would get it twice"
                raise UsageError(f"{told}, which this one would not undo, so {twice}. {remedy}", step=label)
            changes_units = applied.listed.transform.changes_units
            if outputs and is_later and changes_units:
                raise UsageError(f"{told}, after this one's first steps, which this one would not undo. {remedy}")
            # What `prepare` has repaired is right on the robot from the start.
            if outputs and (changes_units or applied.listed.section == "transforms"):
                missed.append(f"{applied.bound.name} of {listing(sorted(applied.keys), 4)}")
        return list(dict.fromkeys(missed))


def warn_of_missed(missed: Sequence[str]) -> None:
    if missed:
        warn(
            f"the training data was rewritten with {'; '.join(missed)}. This recipe's `apply` and `invert` will not "
            "do the same on a robot, unless it starts with the rewrite's steps."
        )


def _require_same_inputs(selected: Plan, applied: Plan) -> None:
    """A glob or a role may have given a step fields that the recipe's selection keeps from it."""
    theirs = {step.label: step for step in applied.steps}
    for listed, ours in zip(selected.listed, selected.steps, strict=True):
        if ours.label in theirs and not _inputs(listed, ours) <= _inputs(listed, theirs[ours.label]):
            raise UsageError("the rewrite gave it fields that this recipe leaves out before it.", step=ours.label)


def _inputs(listed: Listed, step: Step) -> set[tuple[str, ...]]:
    """The keys that are read together, for each result of a step."""
    if isinstance(listed.transform, Trim):
        return {tuple(field.key for field in listed.transform.watched(step.before))}
    return {(key, *reads) for op in step.ops for key, reads in op.flows.items()}


def _pair(
    steps: Sequence[Listed], applied: Sequence[AppliedStep], past_selections: bool
) -> list[tuple[Listed, AppliedStep]]:
    """Leaving fields out mostly gives the same before a step as after it, so it need not have been applied."""
    pairs: list[tuple[Listed, AppliedStep]] = []
    for step in steps:
        theirs = applied[len(pairs)] if len(pairs) < len(applied) else None
        if theirs and theirs.is_intact and theirs.is_same_as(step):
            pairs.append((step, theirs))
        elif not (past_selections and isinstance(step.transform, Select | Drop)):
            break
    return pairs
