"""What the steps on poses share: reading and writing a vector's rotations, and saying how to declare them."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import groupby, product

import numpy as np

from refold import rotations
from refold.data.field import Field
from refold.data.parts import COMPONENTS, FORMS, Form, VectorPart
from refold.data.values import Array
from refold.errors import DataError, UsageError, listing

_BLOCK_NUMBERS = 1 << 14
_QUATERNION = r"(r|(q|quat\w*?|ori\w*?|rot\w*?)[_./]?)"
_NAMES: Mapping[Form, str] = {
    "quat_xyzw": _QUATERNION + r"x \S*y \S*z \S*w",
    "quat_wxyz": _QUATERNION + r"w \S*x \S*y \S*z",
    "euler_extrinsic_xyz": r"roll \S*pitch \S*yaw",
    "rotvec": r"(r|w|(axis_angle|rotvec)[_./]?)[x1] \S*[y2] \S*[z3]",
}


class Poses:
    """Parts of one form and unit, such as two arms, which are worked on together.

    Its methods take vectors transposed, with the dimensions first. What they give has the parts on its second axis.
    """

    def __init__(self, parts: Sequence[VectorPart]) -> None:
        assert parts[0].form
        self.parts, self.form, self._in_degrees = parts, parts[0].form, parts[0].unit == "degrees"
        self.positions = np.array([part.position_dims for part in parts], int).T.copy()
        self.rotations = np.array([part.rotation_dims for part in parts], int).T.copy()

    def read(self, dimensions: Array, whose: str = "the part") -> Array:
        """Their rotations, as quaternions."""
        try:
            return rotations.to_quaternions(self.numbers(dimensions), self.form)
        except DataError as error:
            for part in self.parts if len(self.parts) > 1 else ():  # To find the one at fault.
                Poses([part]).read(dimensions, whose)
            raise DataError(f"in {whose} {self.parts[0].name!r}, {error}") from None

    def numbers(self, dimensions: Array) -> Array:
        """Their rotations in their own form, in radians."""
        values = np.asarray(dimensions.take(self.rotations, 0), np.float64)
        return np.radians(values) if self._in_degrees else values

    def write(self, dimensions: Array, numbers: Array) -> None:
        dimensions[self.rotations] = np.degrees(numbers) if self._in_degrees else numbers


def blocks(vectors: Array) -> list[slice]:
    """Runs of the first axis whose intermediate results stay in the cache, and need no fresh pages."""
    if vectors.ndim < 2 or vectors.size <= _BLOCK_NUMBERS:
        return [slice(None)] if vectors.size else []
    step = max(1, _BLOCK_NUMBERS * len(vectors) // vectors.size)
    return [slice(start, start + step) for start in range(0, len(vectors), step)]


def in_pairs(pairs: Iterable[tuple[VectorPart, VectorPart]]) -> list[tuple[Poses, Poses]]:
    """Gather neighbouring pairs of parts that are alike on both sides."""
    groups = groupby(pairs, lambda pair: [(part.pose, part.rotation, part.unit) for part in pair])
    return [(Poses(ours), Poses(theirs)) for ours, theirs in (zip(*group, strict=True) for _, group in groups)]


def normalized_parts(field: Field, treated: Array) -> list[VectorPart]:
    """The field's parts once these dimensions are scaled."""

    def marked(part: VectorPart) -> VectorPart:
        if treated[slice(part.rotation_dims.start, part.rotation_dims.stop)].any():
            return replace(part, normalized="rotation")
        is_moved = part.pose and treated[slice(*part.span)].any()
        return replace(part, normalized=part.normalized or "position") if is_moved else part

    return list(map(marked, field.parts))


def require_not_normalized(field: Field, part: VectorPart) -> None:
    if part.normalized:
        raise UsageError(
            f"the {part.normalized} of {part.name!r} in {field.key!r} has been normalised, so its numbers no longer "
            "mean one. Move this step before `normalize`."
        )


def suggested_parts(field: Field) -> Iterator[VectorPart]:
    """The rotations that the names of its dimensions suggest, beyond those that it declares. No step acts on these."""
    names = [name.lower().replace(" ", "_") for name in field.dimension_names or ()]
    declared = {dim for part in field.parts for dim in part.rotation_dims}
    count = stop = 0
    for start, (form, pattern) in product(range(len(names)), _NAMES.items()):
        run = names[start : start + len(COMPONENTS[form])]
        if start < stop or start in declared or not re.fullmatch(rf"(\S*[^a-z ])?{pattern}", " ".join(run)):
            continue
        has_position = [name[-1:] for name in names[max(stop, start - 3) : start]] == ["x", "y", "z"]
        if has_position or len(run) == 4:  # Roll, pitch and yaw alone are as often three joints.
            count, stop = count + 1, start + len(run)
            name = "tool" if count == 1 else f"tool_{count}"
            yield (
                VectorPart(name, (start - 3, stop), form)
                if has_position
                else VectorPart(name, (start, stop), None, form)
            )


def how_to_declare(field: Field) -> str:
    """The remedy for a field that declares no rotation, with the line to add."""
    found = list(suggested_parts(field))
    lines = (
        f"{part.name}: {{span: {list(part.span)}, {'pose' if part.pose else 'rotation'}: {part.form}}}"
        for part in found
    )
    line = f"`fields: {{{field.key}: {{parts: {{{', '.join(lines) or 'tool: {span: [START, STOP], pose: FORM}'}}}}}}}`"
    if not found:
        return f"Say where it is and in which form, as in {line}. The forms are {', '.join(FORMS)}."
    names = listing((field.names or ())[dim] for dim in found[0].rotation_dims)
    return f"The names {names} suggest {found[0].form}, but a form is never guessed. If that is right, add {line}."
