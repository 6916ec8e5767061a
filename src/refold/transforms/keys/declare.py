"""Say what fields mean. A recipe's `fields:` section is this step, run first."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any, Literal

from pydantic import NonNegativeInt, StrictInt, model_serializer

from refold.data.field import Field, Kind, Role, Shape, describe_shape, shape_fits
from refold.data.kinds import INTRINSICS_SHAPES, attach_cameras, attach_rows
from refold.data.parts import Form, VectorPart, overlap
from refold.data.roles import can_have
from refold.data.schema import Schema
from refold.errors import UsageError, located
from refold.transforms.base import Transform, transform
from refold.transforms.ops import Move, Part
from refold.transforms.options import AnyDtype, Options, option

_CAN_BE_NULL = ("role", "camera", "rows")


class PartSpec(Options):
    """What a recipe may say about a run of a vector's dimensions."""

    span: StrictInt | tuple[StrictInt | None, StrictInt | None]
    pose: Form | None = None
    rotation: Form | None = None
    unit: Literal["radians", "degrees"] | None = None

    def part(self, name: str, width: int | None) -> VectorPart:
        start, stop = (self.span, self.span + 1 or None) if isinstance(self.span, int) else self.span
        if width is None and (stop is None or min(start or 0, stop) < 0):
            raise UsageError(f"its width is not known, so count the span of {name!r} from 0, or state its `shape`.")
        if width is not None and max(abs(start or 0), abs(stop or 0)) > width:
            raise UsageError(
                f"it has {width} dimensions, so the part {name!r} cannot be {[start, stop]}. Fix its span."
            )
        span = slice(start, stop).indices(width or stop or 0)[:2]
        return VectorPart(name, span, self.pose, self.rotation, "degrees" if self.unit == "degrees" else None)


class FieldSpec(Options):
    """What a recipe may say about a field. What it leaves out stays as it was."""

    kind: Kind | None = None
    role: Role | None = None
    camera: str | None = None
    rows: str | None = None
    origin: Literal["center", "corner"] | None = None
    unit: str | None = None
    names: tuple[str, ...] | None = None
    channels_first: bool | None = None
    shape: tuple[NonNegativeInt | None, ...] | None = None
    dtype: AnyDtype | None = None
    parts: Mapping[str, PartSpec] | None = None

    def __hash__(self) -> int:
        return hash(tuple(tuple(sorted(own)) if isinstance(own, dict) else own for own in vars(self).values()))

    @model_serializer
    def stated(self) -> dict[str, Any]:
        """`camera: null` detaches a field, so there null differs from saying nothing."""
        given = {name: getattr(self, name) for name in type(self).model_fields if name in self.model_fields_set}
        if self.parts:
            given["parts"] = {name: part.model_dump(exclude_none=True) for name, part in self.parts.items()}
        return {name: value for name, value in given.items() if value is not None or name in _CAN_BE_NULL}


@transform("declare")
class Declare(Transform):
    """Say what fields mean from here on, as `fields:` does for the source.

    Example:
        declare: {fields: {observation/depth: {kind: depth, camera: observation/image, unit: mm}}}
    """

    fields: Mapping[str, FieldSpec] = option(about="Name or glob to what is true of it.")

    def bind(self, schema: Schema) -> Iterable[Part]:
        declared = declare(schema, self.fields)
        yield Move([(key, field) for key, field in declared.items() if field.to_dict() != schema[key].to_dict()])


def declare(schema: Schema, specs: Mapping[str, FieldSpec]) -> Schema:
    """Apply a recipe's statements, and tie the fields whose kind changed to their cameras."""
    before = schema
    # A role that is stated is taken from the fields that had it.
    roles = {spec.role for spec in specs.values() if spec.role}
    schema = schema.with_fields(field.replace(role=None) for field in schema.values() if field.role in roles)
    placed: set[str] = set()  # The fields whose camera is not to be guessed.
    for pattern, spec in specs.items():
        stated = spec.stated()
        for field in schema.match([pattern]):
            with located(field=field.key):
                schema = schema.with_fields([_restated(field, stated)])
            if "camera" in stated:
                placed.add(field.key)
    changed = {key for key in schema if schema[key].kind != before[key].kind}
    if not any(schema[key].kind == "image" for key in changed):
        placed |= set(schema) - changed
    for field in schema.values():
        if field.camera in changed and field.key not in placed and not schema[field.camera].is_picture:
            schema = schema.with_fields([field.replace(camera=None)])
    schema = attach_cameras(schema, settled=placed)
    if any(schema[key].kind == "boxes" for key in changed) and not any(spec.rows for spec in specs.values()):
        schema = attach_rows(schema)
    for field in schema.values():
        if field != before[field.key]:
            with located(field=field.key):
                _check_links(field, schema)
    return schema


def _restated(field: Field, stated: Mapping[str, Any]) -> Field:
    shape = stated.get("shape", field.shape)
    known = tuple(side if side is not None else other for side, other in zip(field.shape, shape, strict=False))
    if stated.get("dtype", field.dtype) != field.dtype:
        raise UsageError(f"it holds {field.dtype}, not {stated['dtype']}. To convert it, use the step `cast`.")
    if len(shape) != len(field.shape) or not shape_fits(known, shape):
        raise UsageError(f"its shape is {describe_shape(field.shape)}, not {describe_shape(shape)}.")
    if stated.get("kind", field.kind) != field.kind:
        field = field.replace(camera=None)
    field = field.replace(**{name: value for name, value in stated.items() if name not in ("shape", "parts")})
    if need := unmet_need(field):
        raise UsageError(
            f"kind {field.kind} needs {need}, but it is {field.dtype} {describe_shape(field.shape)}. "
            f"To leave it alone, write `fields: {{{field.key}: {{kind: array}}}}`."
        )
    if stated.get("role") and not can_have(stated["role"], field):
        need = "one text" if field.role == "instruction" else "plain numbers for each frame"
        raise UsageError(f"the {field.role} must be {need}, but this is {field.describe()}. Choose another field.")
    (width,) = {"points": field.shape[-2:-1] or (None,)}.get(field.kind, field.shape[-1:] or (1,))
    if (
        stated.get("names")
        and field.kind in ("array", "tokens", "points")
        and width not in (None, len(stated["names"]))
    ):
        raise UsageError(
            f"it has {len(stated['names'])} names, but is {field.describe()}. Give {width}, "
            "or add `kind: category` if they are the names of classes."
        )
    return _with_parts(field, stated["parts"], shape) if "parts" in stated else field


def _with_parts(field: Field, specs: Mapping[str, Any], shape: Shape) -> Field:
    """Stated parts take the place of those that share a name or a dimension with them. Stating none removes all."""
    if specs and not (field.is_numeric and field.shape and field.kind in ("array", "tokens")):
        raise UsageError(f"only a vector of numbers has parts, but this is {field.describe()}. Remove `parts`.")
    parts = [PartSpec(**spec).part(name, field.shape[-1] or shape[-1]) for name, spec in specs.items()]
    kept = [old for old in field.parts if old.name not in specs and not any(overlap(old, new) for new in parts)]
    return field.replace(parts=parts and parts + kept)


def unmet_need(field: Field) -> str | None:
    """What the field lacks to be of its kind, if anything."""
    last = field.shape[-1] if field.shape else None
    if field.kind == "text":
        return None if field.dtype == "string" else "strings"
    if field.kind in ("array", "category"):
        return None
    if not field.is_numeric:
        return "numbers"
    if field.is_picture and len(field.shape) not in (2, 3):
        return "the shape (height, width) or (height, width, channels)"
    if field.kind == "intrinsics" and field.shape[-2:] not in INTRINSICS_SHAPES:
        return "a 3x3 or 3x4 matrix"
    if field.kind == "boxes" and (last or 0) < 4:
        return "x1, y1, x2, y2 on its last axis"
    if field.kind == "points" and last not in (2, 3):
        return "x, y, and at most one more value, on its last axis"
    return None


def _check_links(field: Field, schema: Schema) -> None:
    if field.rows is not None:
        schema.match([field.rows])
    seen = [field.key]
    while field.camera is not None and field.camera != field.key:
        field = schema[field.camera]
        if not field.is_picture and field.kind != "text":  # A path, until `load_image` reads it.
            raise UsageError(f"its camera {field.key!r} is {field.describe()}. A camera must be a picture.")
        if field.key in seen:
            raise UsageError(f"it and {seen[-1]!r} are each other's camera. Keep one of the two lines.")
        seen.append(field.key)
