"""Fitting: each step that learns sees its real input, which is the output of the steps before it."""

from __future__ import annotations

import json
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import Any

from refold.data.dataset import Dataset
from refold.data.errors import UsageError, located
from refold.data.values import Array
from refold.recipe.plan import Plan, make_plan
from refold.recipe.steps import Fit, Listed
from refold.transforms.base import FittedTransform


def fit_steps(steps: Sequence[Listed], dataset: Dataset) -> Fit:
    states: dict[str, dict[str, Any]] = {}

    def learn(step: Listed, earlier: Plan) -> Any:
        assert isinstance(step.transform, FittedTransform)
        learnt = step.transform.fit(earlier.schema, partial(_scan, dataset, earlier))
        # Through JSON at once, so that a saved recipe cannot behave differently from this one.
        states[step.chain] = {"name": step.transform.step_name, "state": json.loads(json.dumps(learnt))}
        return states[step.chain]["state"]

    plan = make_plan(steps, dataset.schema, learn)
    robot_input = next((step.before for step in plan.steps if step.section == "transforms"), plan.schema)
    return Fit(robot_input.portable(), states)


def _scan(dataset: Dataset, plan: Plan, keys: Sequence[str]) -> Iterator[Mapping[str, Array]]:
    spans = [span for span in dataset.spans if span.split == "train"] or dataset.spans
    for span in spans:
        for block in dataset.blocks(span, plan.takes_rows):
            episode = dataset.block(block)
            with located(**episode.place):
                output = plan.run(episode)
                if output is not None:
                    yield from (output.read(keys, frames) for frames in output.chunks(keys))


def stored_state(fit: Fit | None, step: Listed, earlier: Plan) -> Any:
    if fit is not None and step.chain in fit.states:
        return fit.states[step.chain]["state"]
    remedy = "Run `refold fit`, or `recipe.fit(dataset)`."
    if fit is not None and any(state["name"] == step.transform.step_name for state in fit.states.values()):
        raise UsageError(f"its state was fitted before it, or a step before it, was changed. {remedy}")
    raise UsageError(f"it is not fitted. {remedy}")
