"""The named runs of a vector's dimensions, and how they follow those dimensions into another vector."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any, Literal, get_args

from refold.errors import UsageError, suggest

Form = Literal[
    "quat_xyzw",
    "quat_wxyz",
    "euler_extrinsic_xyz",
    "euler_intrinsic_xyz",
    "rotvec",
    "matrix",
    "rot6d_rows",
    "rot6d_columns",
]
FORMS: tuple[Form, ...] = get_args(Form)
COMPONENTS: Mapping[Form, Sequence[str]] = {
    "quat_xyzw": ("qx", "qy", "qz", "qw"),
    "quat_wxyz": ("qw", "qx", "qy", "qz"),
    "euler_extrinsic_xyz": ("roll", "pitch", "yaw"),
    "euler_intrinsic_xyz": ("roll", "pitch", "yaw"),
    "rotvec": ("rx", "ry", "rz"),
    "matrix": ("r00", "r01", "r02", "r10", "r11", "r12", "r20", "r21", "r22"),
    "rot6d_rows": ("r00", "r01", "r02", "r10", "r11", "r12"),
    "rot6d_columns": ("r00", "r10", "r20", "r01", "r11", "r21"),
}
"""What each number of a form is called."""
FORMS_WITH_ANGLES: tuple[Form, ...] = ("euler_extrinsic_xyz", "euler_intrinsic_xyz", "rotvec")


@dataclass(frozen=True)
class VectorPart:
    """A named run of a vector's dimensions, which may be a pose or a rotation in a stated form."""

    name: str
    span: tuple[int, int]
    """Its first dimension, and the one after its last."""
    pose: Form | None = None
    """It is x, y, z and then a rotation in this form."""
    rotation: Form | None = None
    """It is a rotation in this form, with no position."""
    unit: Literal["degrees"] | None = None
    """Of its angles. None is radians."""
    normalized: Literal["position", "rotation"] | None = None
    """What `normalize` has scaled, and so no longer is what the form says: only the position, or the rotation."""

    def __post_init__(self) -> None:
        start, stop = self.span
        if not 0 <= start < stop:
            raise UsageError(f"the part {self.name!r} has no dimension in [{start}, {stop}]. Its stop is left out.")
        if self.pose and self.rotation:
            raise UsageError(
                f"the part {self.name!r} has both `pose` and `rotation`. Keep `pose` if it has a position."
            )
        if self.form and self.form not in FORMS:
            raise UsageError(f"there is no form {self.form!r}. {suggest(self.form, FORMS)}")
        if self.form and stop - start != (width := len(COMPONENTS[self.form]) + (3 if self.pose else 0)):
            what = f"x, y, z and {self.form}" if self.pose else self.form
            raise UsageError(
                f"the part {self.name!r} has {stop - start} dimensions, but it takes {width} to hold {what}. "
                "Correct its form or its span, whose stop is left out. `pose` has a position, and `rotation` has none."
            )
        if self.unit and self.form and self.form not in FORMS_WITH_ANGLES:
            raise UsageError(f"the part {self.name!r} is {self.form}, which holds no angles. Remove its `unit`.")

    @property
    def form(self) -> Form | None:
        return self.pose or self.rotation

    @property
    def dims(self) -> range:
        return range(*self.span)

    @property
    def position_dims(self) -> range:
        return self.dims[: 3 if self.pose else 0]

    @property
    def rotation_dims(self) -> range:
        return self.dims[len(self.position_dims) :] if self.form else range(0)

    def describe(self) -> str:
        """Such as `tool [0, 7) pose quat_xyzw`."""
        note = f", with its {self.normalized} normalised" if self.normalized else ""
        form = f" {'pose' if self.pose else 'rotation'} {self.form}" if self.form else ""
        return f"{self.name} [{self.span[0]}, {self.span[1]}){form}{' in degrees' if self.unit else ''}{note}"


Parts = tuple[VectorPart, ...]


def as_parts(given: Iterable[VectorPart] | Mapping[str, Mapping[str, Any]]) -> Parts:
    """In the order of their dimensions, from parts or from what `parts_to_dict` gave."""
    if isinstance(given, Mapping):
        given = [VectorPart(name, **{**own, "span": tuple(own["span"])}) for name, own in given.items()]
    parts = tuple(sorted(given, key=lambda part: (part.span, part.name)))
    for first, second in pairwise(part for part in parts if part.form):
        if overlap(first, second):
            raise UsageError(f"the parts {first.name!r} and {second.name!r} share dimensions. Correct their spans.")
    return parts


def parts_to_dict(parts: Parts) -> dict[str, dict[str, Any]]:
    """As `fields:` spells them."""
    return {
        part.name: {name: value for name, value in vars(part).items() if value and name != "name"}
        | {"span": list(part.span)}
        for part in parts
    }


def overlap(first: VectorPart, second: VectorPart) -> bool:
    return first.span[0] < second.span[1] and second.span[0] < first.span[1]


def forms_differ(each: Iterable[Parts]) -> bool:
    """Whether these vectors hold rotations in other forms or places. One that declares none may hold any."""
    rotations = {tuple((part.rotation_dims, part.form, part.unit) for part in own if part.form) for own in each}
    return len(rotations - {()}) > 1


def in_order(parts: Parts, order: Sequence[int] | None) -> Parts:
    """The parts of the vector that takes these dimensions in this order, or all as they are."""
    return as_parts(follow(parts, {dim: place for place, dim in enumerate(order)})) if order else parts


def follow(parts: Parts, places: Mapping[int, int]) -> Iterator[VectorPart]:
    """The parts whose dimensions are still side by side and in order, given the new place of each that is left.

    Of a pose, the rotation or the position may be left alone.
    """

    def span_of(dims: range) -> tuple[int, int] | None:
        start = places.get(dims[0], -1)
        is_whole = start >= 0 and all(places.get(dim) == start + step for step, dim in enumerate(dims))
        return (start, start + len(dims)) if is_whole else None

    for part in parts:
        if span := span_of(part.dims):
            yield replace(part, span=span)
        elif part.pose and (span := span_of(part.rotation_dims)):
            normalized = None if part.normalized == "position" else part.normalized
            yield replace(part, span=span, pose=None, rotation=part.pose, normalized=normalized)
        elif part.pose and (span := span_of(part.position_dims)) and places.keys().isdisjoint(part.rotation_dims):
            yield VectorPart(part.name, span)
