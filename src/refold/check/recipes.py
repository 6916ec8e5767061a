"""Checks of a recipe as a whole: what it cannot undo, how closely it undoes the rest, and whether a fix breaks it."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any

import yaml

from refold.check.findings import Finding, Fix
from refold.data.field import dimension_name
from refold.data.schema import Schema
from refold.errors import RefoldError, listing
from refold.recipe.plan import Plan, make_plan
from refold.recipe.recipe import Recipe
from refold.recipe.round_trip import RoundTrip
from refold.recipe.steps import Fit, parse_steps
from refold.transforms.base import FittedTransform


def without_inverse(plan: Plan) -> Iterator[Finding]:
    for step in plan.steps:
        changes = [op for op in step.ops if op.runs_on_robot]
        if step.section == "transforms" and step.inverse == "none" and changes:
            keys = [*dict.fromkeys(key for op in changes for key in op.flows if key in step.after)]
            effect = "cannot bring back what it removes"
            if keys:
                effect = f"leaves {listing(map(repr, keys), 4)} as this step made it"
            message = f"{step.label} has no inverse, so `invert` {effect}."
            yield Finding("no-inverse", message, field=keys[0] if len(keys) == 1 else None)


def round_trip_errors(trips: Sequence[RoundTrip]) -> Iterator[Finding]:
    for trip in trips:
        field, errors = trip
        unit = field.unit or "the source's units"
        if trip.poses:
            each = "; ".join(f"{part.name!r} is off by at most {trip.describe(part)}" for part in trip.poses)
            others = errors[trip.outside_poses()]
            rest = f" The other dimensions are off by at most {others.max():.3g}, in {unit}." if len(others) else ""
            message = f"Through the recipe and back, {each}.{rest}"
        elif errors.any():
            message = f"Through the recipe and back, it is off by at most {errors.max():.3g}, in {unit}."
        else:
            message = "Through the recipe and back, it is unchanged."
        if errors.any() and len(errors) > 1 and not trip.poses:
            each = listing((f"{error:.2g}" for error in errors), 128)
            message += f" Dimension {dimension_name(field, int(errors.argmax()))} is the worst of [{each}]."
        yield Finding("round-trip-error", message, field=field.key)


def still_plans(fix: Fix, recipe: Recipe, fit: Fit | None, schema: Schema) -> bool:
    """False if the fix breaks the recipe, as by dropping what a step names. No data is read."""
    try:
        (new,) = parse_steps("transforms", [yaml.safe_load(fix.line)])
        if isinstance(new, FittedTransform) and new.needs_data:
            return True
        sections: dict[str, Any] = {}
        for section in ("prepare", "transforms"):
            own = (step for step in recipe.steps if step.section == section)
            steps = [new if step.label == fix.where else step.transform for step in own]
            sections[section] = (*steps, new) if fix.where == section else tuple(steps)
        # Each step keeps the state that it has, though a step before it changes.
        chains = {id(step.transform): step.chain for step in recipe.steps}
        fixed = dataclasses.replace(recipe, **sections).steps
        kept = (step._replace(chain=chains.get(id(step.transform), "")) for step in fixed)
        make_plan(kept, schema, fit.states if fit else {})
    except RefoldError:
        return False
    return True
