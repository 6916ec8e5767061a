"""What a recipe cannot undo, and how closely it undoes the rest."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from refold.check.findings import Finding
from refold.check.values import dimension_name
from refold.errors import listing
from refold.recipe.plan import Plan
from refold.recipe.round_trip import RoundTrip
from refold.transforms.ops import Keep


def without_inverse(plan: Plan) -> Iterator[Finding]:
    for step in plan.steps:
        changes = [op for op in step.ops if not isinstance(op, Keep)]
        if step.section == "transforms" and step.inverse == "none" and changes:
            keys = [*dict.fromkeys(key for op in changes for key in op.flows if key in step.after)]
            effect = "cannot bring back what it removes"
            if keys:
                effect = f"leaves {listing(map(repr, keys), 4)} as this step made it"
            message = f"{step.label} has no inverse, so `invert` {effect}."
            yield Finding("no-inverse", message, field=keys[0] if len(keys) == 1 else None)


def round_trip_errors(trips: Sequence[RoundTrip]) -> Iterator[Finding]:
    for field, errors in trips:
        unit = field.unit or "the source's units"
        if errors.any():
            message = f"Through the recipe and back, it is off by at most {errors.max():.3g}, in {unit}."
        else:
            message = "Through the recipe and back, it is unchanged."
        if errors.any() and len(errors) > 1:
            each = listing((f"{error:.2g}" for error in errors), 128)
            message += f" Dimension {dimension_name(field, int(errors.argmax()))} is the worst of [{each}]."
        yield Finding("round-trip-error", message, field=field.key)
