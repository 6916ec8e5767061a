"""Fit and plan a recipe for what training reads: one dataset, or each source of a mixture."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, ClassVar

from refold.data.dataset import Dataset
from refold.data.schema import Schema
from refold.errors import UsageError, warn
from refold.recipe.applied_prefix import AppliedPrefix, warn_of_missed
from refold.recipe.dimension_order import Reorder, check_fitted_names, reordering
from refold.recipe.fit import fit_steps, robot_input
from refold.recipe.history import History
from refold.recipe.mixture import Mixture, Source
from refold.recipe.plan import Plan, make_plan
from refold.recipe.scanning import Scanner
from refold.recipe.steps import Fit, Listed, basis_of
from refold.transforms.base import DatasetStep, FittedTransform, Transform
from refold.transforms.ops import Part
from refold.utils.fingerprint import fingerprint


def sources_of(data: Dataset | Mixture) -> Mapping[str, Source]:
    if isinstance(data, Mixture):
        return data.sources
    if not isinstance(data, Dataset):
        raise UsageError(f"expected a dataset from `refold.open`, or a Mixture, but got {type(data).__name__}.")
    return {data.reader.name: Source(data, 1)}


class SourceSteps:
    """The steps from one source to the model, split into those that its data has been through and the rest."""

    def __init__(self, source: Source, steps: Sequence[Listed]) -> None:
        self.source, self._recipe_steps = source, steps
        self._identity = fingerprint([step.transform.identity() for step in source.steps]) if source.steps else None
        whole = [*source.steps, *steps]
        self._prefix = prefix = AppliedPrefix.find(
            History.of(source.dataset) if whole else History(), whole, len(source.steps)
        )
        self._done, later = whole[: prefix.count], max(prefix.count, len(source.steps))
        self._left = [*whole[prefix.count : later], *source.alignment, *whole[later:]]
        if prefix.done:
            conversion = prefix.history.undo_conversion(prefix.stage, prefix.done.schema, source.dataset.schema)
            self._left.insert(0, Listed(_OneOp(op=conversion), "prepare", "the rewrite", ""))
        self._served = [step for step in self._done if step.section == "transforms"]
        if self._served and any(isinstance(step.transform, Reorder) for step in source.alignment):
            raise UsageError(
                "it was rewritten in another order of dimensions than the first source has. Use the original."
            )

    def fit(self, scanner: Scanner | None) -> Fit:
        """Without `scanner` nothing is learnt, so all state must come from the rewrite."""
        known = self._prefix.states
        if scanner is None:
            states, plan = known, make_plan(self._left, self.source.dataset.schema, known)
        else:
            learnt, plan = fit_steps(self._left, scanner)
            states = {**{step.chain: known[step.chain] for step in self._done if step.chain in known}, **learnt}
        missed = self._prefix.check_rest(plan) if self._recipe_steps else []
        warn_of_missed(missed if scanner else ())
        schema = robot_input(plan)
        if self._prefix.done and self._served:
            repairs = [*(step for step in self._done if step.section != "transforms"), *self.source.alignment]
            schema = make_plan(repairs, self._prefix.done.input, states).schema.portable()
        stand_ins = {key: value for key, value in self.source.stand_ins.items() if key in schema}
        episodes = scanner.episodes or None if scanner else None
        return Fit(schema, states, episodes, self._identity, stand_ins, basis_of(self._recipe_steps), missed)

    def plan(self, fit: Fit) -> Plan:
        """Of the steps that are left to do."""
        if fit.states and fit.prepared != self._identity:
            raise UsageError("the recipe was fitted with other `prepare` steps for this source. Fit it again.")
        self._prefix.check_states(fit)
        left, stored = self._left, self.source.dataset.schema
        for step in (step for step in left if isinstance(step.transform, DatasetStep)):
            warn(f"{step.label}: only `refold run` sets episodes aside. Here, all of the dataset's are used.")
        start = next((i for i, step in enumerate(left) if step.section == "transforms"), len(left))
        fitted = make_plan(self._served, fit.schema, fit.states).schema
        if not any(isinstance(step.transform, FittedTransform) for step in left[:start]):
            added = reordering(make_plan(left[:start], stored, fit.states).schema, [fitted], "the fit")
            left, start = [*left[:start], *added, *left[start:]], start + len(added)
        plan = make_plan(left, stored, fit.states)
        check_fitted_names(plan, start, fitted)
        rates = fitted.fps, (plan.steps[start].before if left[start:] else plan.schema).fps
        if None not in rates and rates[0] != rates[1] and any(step.scope == "window" for step in plan.steps):
            warn(
                "the recipe's windows were fitted at {:g} fps, and this dataset has {:g}. Fit it again.".format(*rates)
            )
        warn_of_missed((self._recipe_steps and self._prefix.check_rest(plan)) or fit.missed)
        return plan


class _OneOp(Transform):
    """Puts an operation that the history has worked out at the start of a plan."""

    step_name: ClassVar[str] = "given"
    op: Any

    def identity(self) -> Any:
        return {self.step_name: [(key, field.to_dict(), field.key) for key, field in self.op.moves]}

    def bind(self, schema: Schema) -> Iterable[Part]:
        yield self.op
