"""The first release's `delta` paired dimensions by position. What it fitted or rewrote keeps that meaning."""

from __future__ import annotations

from collections.abc import Sequence

from refold.data.schema import Schema
from refold.errors import UsageError, warn
from refold.recipe.plan import make_plan
from refold.recipe.steps import Listed, Sections, States, list_steps
from refold.transforms.base import Transform
from refold.transforms.vector.delta import Delta


def as_first_released(steps: Sequence[Listed], schema: Schema, states: States) -> list[Listed]:
    ran = list(steps)
    for number, step in enumerate(ran):
        if isinstance(step.transform, Delta):
            delta = step.transform.as_first_released(make_plan(ran[:number], schema, states).schema)
            if delta is not step.transform:
                option = f", as with `state_dims: {list(delta.state_dims)}`" if delta.state_dims else ""
                ran[number] = step._replace(transform=delta, label=f"{step.label[:-1]} by position{option})")
    return ran


def pairs_by_name(recipe: Sections) -> bool:
    """Whether the first release would run this fitted recipe in another way."""
    return any(ran != list(recipe.transforms) for ran in _transforms_by_position(recipe))


def migrated(recipe: Sections) -> Sections:
    """A recipe that the first release fitted, with `state_dims` spelt out wherever names would change the pairs."""
    if not pairs_by_name(recipe):
        return recipe
    first, *others = _transforms_by_position(recipe)
    if any(other != first for other in others) or any(
        step.identity() != step.to_dict() for step in first if isinstance(step, Delta)
    ):
        raise UsageError(
            "it was fitted when `delta` paired dimensions by position, and their names now say otherwise. "
            "Give each key a `delta` with `state_dims`, and fit it again."
        )
    warn("this recipe's `delta` was fitted by position, against the dimensions' names, and keeps that. Check it.")
    old, new = (list_steps(recipe.fields, recipe.prepare, own) for own in (recipe.transforms, first))
    chains = {before.chain: after.chain for before, after in zip(old, new, strict=True)}
    fits = {
        source: fit._replace(states={chains.get(chain, chain): state for chain, state in fit.states.items()})
        for source, fit in recipe.fits.items()
    }
    return recipe._replace(transforms=tuple(first), fits=fits)


def _transforms_by_position(recipe: Sections) -> list[list[Transform]]:
    """For each source."""
    named = [fit for fit in recipe.fits.values() if any(field.dimension_names for field in fit.schema.values())]
    if not named or not any(isinstance(step, Delta) for step in recipe.transforms):
        return []
    steps = [step for step in list_steps(*recipe[:3]) if step.section == "transforms"]
    try:
        return [[step.transform for step in as_first_released(steps, fit.schema, fit.states)] for fit in named]
    except UsageError:  # It was edited since the fit, which planning will say.
        return []
