"""Which fields share a pixel grid, and whether each can follow it."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from itertools import pairwise
from typing import NamedTuple

from refold.data.field import Field, describe_shape
from refold.data.schema import Schema
from refold.errors import UsageError
from refold.transforms.keys.declare import unmet_need


class Camera(NamedTuple):
    picture: Field
    followers: Sequence[Field]


class Stray(NamedTuple):
    """A field that cannot follow a camera."""

    field: Field
    cause: str
    remedy: str


def cameras_of(schema: Schema, pictures: Sequence[Field]) -> list[Camera]:
    """Group the chosen pictures with all that is attached to them. A chosen one may itself be attached."""
    chosen = {picture.key for picture in pictures}
    leaders = {field.key: _leader(schema, field, chosen) for field in schema.values()}
    return [
        Camera(picture, [f for f in schema.values() if leaders[f.key] == picture.key and f.key != picture.key])
        for picture in pictures
        if leaders[picture.key] == picture.key
    ]


def _leader(schema: Schema, field: Field, chosen: set[str]) -> str | None:
    chain = [field.key]
    while field.camera is not None and field.camera not in chain:
        field = schema[field.camera]
        chain.append(field.key)
    return next((key for key in reversed(chain) if key in chosen), None)


def strays(schema: Schema, cameras: Sequence[Camera]) -> Iterable[Stray]:
    """The fields that would be left stale if these cameras moved."""
    for picture, followers in cameras:
        for field in followers:
            if field.is_picture and picture.size and field.size and field.size != picture.size:
                yield Stray(
                    field,
                    f"it is {describe_shape(field.size)}, but its camera {picture.key!r} is "
                    f"{describe_shape(picture.size)}",
                    f"If it has a pixel grid of its own, add `fields: {{{field.key}: {{camera: null}}}}`.",
                )
            elif need := unmet_need(field):
                yield Stray(field, f"kind {field.kind} needs {need}", _leave_alone(field))
            elif field.kind == "array" and len(field.shape) not in (2, 3):
                remedy = f"Give its kind, or add `fields: {{{field.key}: {{camera: null}}}}`."
                yield Stray(field, f"it is {field.describe()}, which is no picture", remedy)
    for field in schema.values():
        if cameras and field.camera is None and field.kind in ("intrinsics", "boxes", "points"):
            line = f"`fields: {{{field.key}: {{camera: {cameras[0].picture.key}}}}}`"
            yield Stray(
                field,
                f"it holds {field.kind}, but nothing says of which camera",
                f"Add {line} with the right camera. {_leave_alone(field)}",
            )


def looks_attached(field: Field, picture: Field) -> bool:
    """Whether a plain array has the picture's grid, or is named like boxes whose layout cannot be guessed."""
    if field.kind != "array" or field.camera is not None:
        return False
    on_the_grid = picture.size in [*pairwise(field.shape)] and min(picture.size or (0,)) > 4
    return on_the_grid or ("bbox" in field.key.lower() and field.shape[-1:] == (4,))


def check_followers(schema: Schema, cameras: Sequence[Camera]) -> None:
    for field, cause, remedy in strays(schema, cameras):
        raise UsageError(f"{field.key!r} cannot follow a camera: {cause}. {remedy}")


def _leave_alone(field: Field) -> str:
    return f"To leave it as it is, add `fields: {{{field.key}: {{kind: array}}}}`."
