"""What becomes of roles, names, parts and masks in a step. The plan applies this to every step, so none has to."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace

from refold.data.field import Field, last_name, mask_key
from refold.data.parts import VectorPart, follow
from refold.data.roles import USUAL_KEYS, can_have, guess_roles, with_usual_key
from refold.data.schema import Schema
from refold.transforms.base import require_unused
from refold.transforms.ops import Compute, Move, Op, Undo


def settle_meaning(before: Schema, after: Schema, ops: Sequence[Op]) -> Schema:
    """A step's output, with the roles and names that its operations imply."""
    after = after.with_fields(_written(before, after, ops))
    moved = {field.key for op in ops if isinstance(op, Move) for key, field in op.moves if key != field.key}
    named = {key for key in after if key in moved or key not in before}
    for role in USUAL_KEYS:  # A field that is given a role's usual key becomes the one.
        rivals = [field for field in after.values() if field.key in named or field.role == role]
        if (one := with_usual_key(role, rivals)) and one.key in named:
            after = after.with_fields([*(f.replace(role=None) for f in after.with_role(role)), one.replace(role=role)])
    # A role that no field has goes to a new key that suggests it, or from a dropped field to the next in line.
    dropped = {field.role for field in before.values() if field.key not in after}
    heirs = {key for role in dropped if role for key in USUAL_KEYS.get(role, ())}
    heirs |= {key for key, field in after.items() if field.kind == "text" and "instruction" in dropped}
    return after.with_fields(guess_roles([f for f in after.values() if f.role or f.key in named or f.key in heirs]))


def _written(before: Schema, after: Schema, ops: Sequence[Op]) -> Iterator[Field]:
    for op in ops:
        for key, reads in op.flows.items():
            if key not in after or (field := after[key]) is (old := before.get(key)):
                continue
            role = field.role or (old.role if old and not isinstance(op, Move) else None)
            is_copy = not old and any(read in before and read in after and after[read].role == role for read in reads)
            if role and (is_copy or not can_have(role, field)):
                role = None
            # Names cannot be counted against a width that varies, so there they last as long as the shape does.
            is_unchanged = field.is_ragged and all(before.get(read, field).shape == field.shape for read in reads)
            fit = field.kind not in ("array", "tokens") or field.dimension_names or is_unchanged
            names = field.names if fit else None
            parts = field.parts if field.kind in ("array", "tokens") and field.is_numeric else ()
            yield field.replace(role=role, names=names, parts=parts, ahead=field.ahead[: len(field.window)])


def window_masks_aside(before: Schema, ops: Sequence[Op]) -> Iterator[Move | Undo]:
    """Once a window has become one element, `KEY_mask` is for that. The window's becomes `KEY_window_mask`."""
    written = {key for op in ops for key in op.flows}
    for field in (op.field for op in ops if isinstance(op, Compute) and op.added_axes < 0):
        mask = before.get(mask_key(field.key))
        if mask and len(mask.window) > len(field.window) and mask.key not in written:
            aside = mask.replace(key=f"{field.key}_window_mask")
            require_unused(before, aside.key)
            yield Move([(mask.key, aside)], drop=[mask.key])
            yield Undo(Move([(aside.key, mask)], drop=[aside.key]))


def with_dimensions(vector: Field, runs: Sequence[tuple[Field | None, Sequence[int]]]) -> Field:
    """`vector`, made of these runs of other fields' dimensions, with what is known of each. None is padding.

    Slicing, joining and padding all come here. If any dimension has a name, the others get one such as `arm.0`.
    """
    vector = vector.replace(parts=_parts(runs) if vector.shape else ())
    if not any(source and source.dimension_names for source, _ in runs):
        return vector.replace(names=None)
    return vector.replace(names=[_name(source, dim) for source, dims in runs for dim in dims])


def _parts(runs: Sequence[tuple[Field | None, Sequence[int]]]) -> list[VectorPart]:
    """Parts of one name from several fields are told apart by those fields' keys, as in `left.tool`."""
    places: dict[Field, dict[int, int]] = {}
    start = 0
    for source, dims in runs:
        if source and source.parts:
            places[source] = {dim: start + step for step, dim in enumerate(dims)} | places.get(source, {})
        start += len(dims)
    found = [(source.key, part) for source, own in places.items() for part in follow(source.parts, own)]
    names = Counter(part.name for _, part in found)
    short = last_name if len({last_name(source.key) for source in places}) == len(places) else str
    return [replace(part, name=f"{short(key)}.{part.name}") if names[part.name] > 1 else part for key, part in found]


def _name(source: Field | None, dim: int) -> str:
    if source is None:
        return f"pad.{dim}"
    if source.dimension_names:
        return source.dimension_names[dim]
    return f"{source.key}.{dim}" if source.shape else source.key
