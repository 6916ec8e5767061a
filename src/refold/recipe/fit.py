"""Fitting: each step that learns sees its real input, which is the output of the steps before it."""

from __future__ import annotations

import json
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import Any, cast

from refold.data.episode import Episode
from refold.data.schema import Schema
from refold.data.values import Array
from refold.errors import UsageError, located, warn
from refold.recipe.plan import Plan, make_plan
from refold.recipe.scanning import Scanner
from refold.recipe.steps import Fit, Listed, States
from refold.transforms.across_frames import samples_among
from refold.transforms.base import FittedTransform, Prepare
from refold.transforms.ops import blame
from refold.transforms.vector.normalize import Normalize
from refold.transforms.vector.statistics_files import Entry


def fit_steps(steps: Sequence[Listed], scanner: Scanner) -> tuple[States, Plan]:
    states: dict[str, dict[str, Any]] = {}
    plan = Plan(scanner.dataset.schema)
    for step in steps:
        if isinstance(step.transform, FittedTransform) and step.transform.needs_data:
            with blame(step.label):
                plan.check(scanner.dataset)
                learnt = step.transform.fit(plan.schema, partial(_scan, scanner, plan))
                # Through JSON at once, so that a saved recipe cannot behave differently from this one.
                states[step.chain] = {"name": step.transform.step_name, "state": json.loads(json.dumps(learnt))}
            if skipped := scanner.skipped:
                warn(f"{step.label}: fitted without {skipped:,} of the episodes, which are bad.", cause="skipped")
        plan = plan.extended(step.fitted(states))
    return states, plan


def robot_input(plan: Plan) -> Schema:
    return next((step.before for step in plan.steps if step.section == "transforms"), plan.schema).portable()


def _scan(
    scanner: Scanner, plan: Plan, keys: Sequence[str], prepare: Prepare | None = None
) -> Iterator[Mapping[str, Array]]:
    return scanner.run(partial(_read, plan, keys, prepare), plan.takes_rows)


def _read(plan: Plan, keys: Sequence[str], prepare: Prepare | None, source: Episode) -> Iterator[Mapping[str, Array]]:
    if (output := plan.run(source)) is not None:
        for frames in filter(len, (samples_among(chunk, output) for chunk in output.chunks(keys))):
            values = output.read(keys, frames)
            yield prepare(values, frames) if prepare else values


def statistics_in(steps: Sequence[Listed], fit: Fit | None) -> dict[str, Entry]:
    """What every `normalize` uses, by key, with the dimensions that it treats as `mask`."""
    found: dict[str, Entry] = {}
    for number, step in enumerate(steps):
        if not isinstance(step.transform, Normalize):
            continue
        with located(step=step.label):
            if fit is None:
                raise UsageError("it is not fitted. Run `refold fit`, or `recipe.fit(dataset)`.")
            normalize = cast(Normalize, step.fitted(fit.states).transform)
            before = [earlier for earlier in steps[:number] if earlier.section == "transforms"]
            for field in normalize.fields(make_plan(before, fit.schema, fit.states).schema):
                if field.key in found:
                    raise UsageError(f"{field.key!r} is normalised twice, so it has no one set of statistics.")
                arrays, treated = normalize.statistics_of(field)
                counted = {name: value for name, value in normalize.entry(field).items() if name == "count"}
                found[field.key] = {**counted, **arrays, "mask": treated}
    return found
