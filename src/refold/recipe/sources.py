"""Fit and plan a recipe for what training reads: one dataset, or each source of a mixture."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from typing import Any, ClassVar, NamedTuple

from refold.data.dataset import Dataset
from refold.data.schema import Schema
from refold.errors import UsageError, warn
from refold.recipe.applied import Baked, Parse, as_written, check_states, find_baked
from refold.recipe.fit import fit_steps, robot_input, stored_state
from refold.recipe.mixture import Mixture, Source
from refold.recipe.plan import Plan, make_plan
from refold.recipe.scanning import Scanner
from refold.recipe.steps import Fit, Listed, basis_of
from refold.transforms.base import Transform
from refold.transforms.ops import Part
from refold.utils.fingerprint import fingerprint


def sources_of(data: Dataset | Mixture) -> Mapping[str, Source]:
    if isinstance(data, Mixture):
        return data.sources
    if not isinstance(data, Dataset):
        raise UsageError(f"expected a dataset from `refold.open`, or a Mixture, but got {type(data).__name__}.")
    return {data.reader.name: Source(data, 1)}


class Route(NamedTuple):
    """All steps from one source to the model, and how many of them its data has been through."""

    source: Source
    steps: Sequence[Listed]
    baked: Baked

    @classmethod
    def of(cls, source: Source, steps: Sequence[Listed], parse: Parse) -> Route:
        whole = [*source.steps, *steps]
        return cls(source, whole, find_baked(whole, len(source.steps), source.dataset, parse))

    @property
    def prepared(self) -> str | None:
        own = [step.transform.identity() for step in self.source.steps]
        return fingerprint(own) if own else None

    def fit(self, passes: Scanner | None) -> Fit:
        """Without `passes` nothing is learnt, so all state must come from the rewrite."""
        done, baked = self.steps[: self.baked.steps], self.baked
        if passes is None:
            fit = Fit(Schema(), baked.states)
            fit = fit._replace(schema=robot_input(self.plan(fit._replace(prepared=self.prepared))))
        else:
            fit = fit_steps(self._left(baked.states), passes)
        states = {**{step.chain: baked.states[step.chain] for step in done if step.chain in baked.states}, **fit.states}
        schema = fit.schema
        if baked.input is not None and any(step.section == "transforms" for step in done):
            repairs = [*(step for step in done if step.section != "transforms"), *self.source.blanks]
            schema = make_plan(repairs, baked.input, partial(stored_state, Fit(schema, states))).schema.portable()
        stand_ins = {key: value for key, value in self.source.stand_ins.items() if key in schema}
        basis = basis_of(self.steps[len(self.source.steps) :])
        return fit._replace(basis=basis, schema=schema, states=states, prepared=self.prepared, stand_ins=stand_ins)

    def plan(self, fit: Fit) -> Plan:
        if fit.states and fit.prepared != self.prepared:
            raise UsageError("the recipe was fitted with other `prepare` steps for this source. Fit it again.")
        check_states(self.steps, self.baked, fit)
        left = self._left(fit.states)
        for step in (step for step in left if step.transform.step_name == "split"):
            warn(f"{step.label}: only `refold run` sets episodes aside. Here, all of the dataset's are used.")
        return make_plan(left, self.source.dataset.schema, partial(stored_state, fit))

    def _left(self, states: Mapping[str, Mapping[str, Any]]) -> Sequence[Listed]:
        done, later = self.steps[: self.baked.steps], max(self.baked.steps, len(self.source.steps))
        left = [*self.steps[len(done) : later], *self.source.blanks, *self.steps[later:]]
        if not done or self.baked.input is None:
            return left
        written = make_plan(done, self.baked.input, partial(stored_state, Fit(Schema(), states))).schema
        return [Listed(_Given(op=as_written(written, self.source.dataset)), "prepare", "the rewrite", ""), *left]


class _Given(Transform):
    step_name: ClassVar[str] = "given"
    op: Any

    def bind(self, schema: Schema) -> Iterable[Part]:
        yield self.op
