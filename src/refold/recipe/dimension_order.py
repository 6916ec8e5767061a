"""Match the dimensions of vectors by name, between a fit and a dataset, and between the sources of a mixture."""

from __future__ import annotations

import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, ClassVar

from refold.data.field import order_of
from refold.data.parts import forms_differ, parts_to_dict
from refold.data.schema import Schema
from refold.errors import UsageError, listing, warn
from refold.recipe.plan import Plan
from refold.recipe.steps import Listed
from refold.transforms.base import FittedTransform, Transform
from refold.transforms.ops import Note, Part
from refold.transforms.vector.select_dims import picking

Names = Mapping[str, tuple[str, ...]]


def names_in(schema: Schema) -> dict[str, tuple[str, ...]]:
    return {key: field.dimension_names for key, field in schema.items() if field.dimension_names}


def reordering(schema: Schema, like: Sequence[Schema], whose: str) -> list[Listed]:
    """The step that gives the vectors of `schema` the order that they first have in `like`, where it is another."""
    first = {key: other[key] for other in reversed(like) for key in names_in(other)}
    fields = [first[key] for key, own in names_in(schema).items() if key in first and order_of(own, first[key].names)]
    names = {field.key: field.names or () for field in fields}
    # Dimensions of the same names, in the same order, make the same parts.
    parts = {field.key: parts_to_dict(field.parts) for field in fields if field.parts}
    return (
        [Listed(Reorder(names=names, whose=whose, parts=parts), "prepare", "matching dimensions", "")] if names else []
    )


class Reorder(Transform):
    step_name: ClassVar[str] = "matching dimensions"
    names: Names
    whose: str
    parts: Mapping[str, Mapping[str, Any]] = {}

    def bind(self, schema: Schema) -> Iterable[Part]:
        for key, names in self.names.items():
            if key in schema and (order := order_of(schema[key].dimension_names, names)):
                op = picking(schema[key], order)
                yield replace(op, field=op.field.replace(parts=self.parts.get(key) or op.field.parts))
                yield Note(
                    f"{key!r} is put in the order of {self.whose}: {listing(names)}. "
                    "`apply` takes that order too, and `invert` gives it. To state the order, use `select_dims`."
                )


def check_fitted_names(plan: Plan, start: int, fitted: Schema) -> None:
    """Refuse statistics that would meet other dimensions than their own. Step `start` met `fitted` in the fit."""
    found = names_in(plan.steps[start].before if start < len(plan.steps) else plan.schema)
    differing = {key: own for key, own in names_in(fitted).items() if found.get(key, own) != own}
    for position, listed in enumerate(plan.listed) if differing else ():
        if isinstance(listed.transform, FittedTransform):
            lineage = Plan(plan.input, plan.steps[min(start, position) : position + 1]).lineage
            reads = {key for each in lineage.values() if each.computed_by == listed.label for key in each.inputs}
            for key in sorted(reads & differing.keys()):
                told = f"it was fitted to {key!r} as {listing(differing[key])}, but here that is {listing(found[key])}."
                if order_of(found[key], differing[key]):
                    line = f"select_dims: {json.dumps({'keys': [key], 'dims': differing[key]}, ensure_ascii=False)}"
                    remedy = f"Fit the recipe to this dataset, or first rewrite that with `{line}`."
                    raise UsageError(f"{told} {remedy}", step=listed.label)
                warn(f"{listed.label}: {told} They are matched by position.")


def check_mixed_names(plans: Mapping[str, Plan], keys: Iterable[str]) -> None:
    """Compare the sources' outputs by the names that each last had, since padding and some steps drop them."""
    for key in keys:
        parts = {source: plan.schema[key].parts for source, plan in plans.items() if key in plan.schema}
        if forms_differ(parts.values()):
            each = (f"{listing(part.describe() for part in own)} in {source!r}" for source, own in parts.items() if own)
            told = f"{key!r} has {'; '.join(each)}."
            # Robots of different builds may share a padded vector, but one part must not be read in two ways.
            rotations = {part for own in parts.values() for part in own if part.form}
            if len({(p.name, p.span) for p in rotations}) < len({(p.name, p.span, p.form, p.unit) for p in rotations}):
                raise UsageError(f"{told} Give them one form with `convert_rotation`.")
            warn(f"{told} Batches hold them by position. `convert_rotation` would give them one form.")
        named = {}
        for source, plan in plans.items():
            schemas = (plan.input, *(step.after for step in plan.steps))
            if names := [own[key].dimension_names for own in schemas if key in own and own[key].dimension_names]:
                named[source] = names[-1] or ()
        if len(set(named.values())) > 1:
            told = f"{key!r} is {'; '.join(f'{listing(names)} in {source!r}' for source, names in named.items())}."
            if any(order_of(ours, theirs) for ours in named.values() for theirs in named.values()):
                raise UsageError(
                    f"{told} Give it one key in the sources' own steps, and fit the recipe to the mixture."
                )
            warn(f"{told} Batches hold them by position.")
