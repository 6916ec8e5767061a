"""Withhold a line that would mend one fault and break the user's recipe, as by dropping what a step names."""

from __future__ import annotations

import dataclasses
from typing import Any

import yaml

from refold.check.findings import Fix
from refold.data.schema import Schema
from refold.errors import RefoldError
from refold.recipe.fit import stored_state
from refold.recipe.plan import Plan, make_plan
from refold.recipe.recipe import Recipe
from refold.recipe.steps import Fit, Listed, parse_steps
from refold.transforms.base import FittedTransform


def fits_recipe(fix: Fix, recipe: Recipe, fit: Fit | None, schema: Schema) -> bool:
    """Whether the amended recipe still plans. The steps keep their state, so no data is read."""
    originals = {id(step.transform): step for step in recipe.steps}

    def state_of(step: Listed, earlier: Plan) -> Any:
        return stored_state(fit, originals[id(step.transform)], earlier)

    try:
        (new,) = parse_steps("transforms", [yaml.safe_load(fix.line)])
        if isinstance(new, FittedTransform) and new.needs_data:
            return True
        sections: dict[str, Any] = {}
        for section in ("prepare", "transforms"):
            own = (step for step in recipe.steps if step.section == section)
            steps = [new if step.label == fix.where else step.transform for step in own]
            sections[section] = (*steps, new) if fix.where == section else tuple(steps)
        make_plan(dataclasses.replace(recipe, **sections).steps, schema, state_of)
    except RefoldError:
        return False
    return True
