"""A plan as tables, for a notebook and for the report."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from refold.data.field import Field
from refold.errors import listing
from refold.recipe.plan import Plan
from refold.viewer.notebook import table


class FieldRow(NamedTuple):
    key: str
    before: str
    """Empty for a field that the recipe adds, as `after` is for one that it removes."""
    after: str
    changed_by: str


def field_rows(plan: Plan) -> Iterator[FieldRow]:
    for key in {**plan.input, **plan.schema}:
        lineage = plan.lineage.get(key)
        step = (lineage.computed_by or lineage.named_by) if lineage else ""
        before, after = _describe(plan.input.get(key)), _describe(plan.schema.get(key))
        yield FieldRow(key, before, after, step if after else "removed")


def _describe(field: Field | None) -> str:
    parts = (field.describe(), field.encoding, field.role and f"· {field.role}") if field else ()
    return " ".join(filter(None, parts))


def step_rows(plan: Plan) -> Iterator[tuple[str, str, str, str]]:
    """The label, what it writes, its scope and its inverse."""
    for step in plan.steps:
        written = dict.fromkeys(key for op in step.ops for key in op.flows if key in step.after)
        yield step.label, listing(written, 6), f"{step.scope}, random" if step.is_random else step.scope, step.inverse


def plan_html(plan: Plan) -> str:
    steps = table("Steps", ("step", "writes", "scope", "inverse"), step_rows(plan))
    fields = table("Fields", ("key", "before", "after", "by"), field_rows(plan))
    return steps + fields + (table("Warnings", (), ([text] for text in plan.warnings)) if plan.warnings else "")
