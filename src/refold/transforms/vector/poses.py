"""What the steps on poses share: reading and writing a vector's rotations, and saying how to declare them."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby

import numpy as np

from refold import rotations
from refold.data.field import Field
from refold.data.parts import FORMS, VectorPart
from refold.data.values import Array
from refold.errors import DataError, listing

_NAMES = {
    "quat_xyzw": r"(q|quat\w*?|ori\w*?|rot\w*?)[_./]?x \S*y \S*z \S*w",
    "quat_wxyz": r"(q|quat\w*?|ori\w*?|rot\w*?)[_./]?w \S*x \S*y \S*z",
    "euler_extrinsic_xyz": r"roll \S*pitch \S*yaw",
    "rotvec": r"(r|w|axis_angle|rotvec)[_./]?[x1] \S*[y2] \S*[z3]",
}


class Poses:
    """Parts of one form and unit, such as two arms, which are worked on together.

    Its methods take vectors transposed, with the dimensions first. What they give has the parts on its second axis.
    """

    def __init__(self, parts: Sequence[VectorPart]) -> None:
        assert parts[0].form
        self.parts, self.form, self._in_degrees = parts, parts[0].form, parts[0].unit == "degrees"
        self.positions = np.array([part.position_dims for part in parts], int).T
        self.rotations = np.array([part.rotation_dims for part in parts], int).T

    def read(self, dimensions: Array, whose: str = "the part") -> Array:
        """Their rotations, as quaternions."""
        if len(dimensions) < (stop := max(part.span[1] for part in self.parts)):
            raise DataError(f"it has {len(dimensions)} dimensions, but its parts take {stop}. Pass them all.")
        try:
            return rotations.to_quaternions(self.numbers(dimensions), self.form)
        except DataError as error:
            for part in self.parts if len(self.parts) > 1 else ():  # To find the one at fault.
                Poses([part]).read(dimensions, whose)
            raise DataError(f"in {whose} {self.parts[0].name!r}, {error}") from None

    def numbers(self, dimensions: Array) -> Array:
        """Their rotations in their own form, in radians."""
        values = np.asarray(dimensions[self.rotations], np.float64)
        return np.radians(values) if self._in_degrees else values

    def write(self, dimensions: Array, numbers: Array) -> None:
        dimensions[self.rotations] = np.degrees(numbers) if self._in_degrees else numbers


def in_pairs(pairs: Iterable[tuple[VectorPart, VectorPart]]) -> list[tuple[Poses, Poses]]:
    """Gather neighbouring pairs of parts that are alike on both sides."""
    groups = groupby(pairs, lambda pair: [(part.pose, part.rotation, part.unit) for part in pair])
    return [(Poses(ours), Poses(theirs)) for ours, theirs in (zip(*group, strict=True) for _, group in groups)]


def suggested_parts(field: Field) -> Iterator[VectorPart]:
    """The rotations that the names of its dimensions suggest, beyond those that it declares. No step acts on these."""
    names = [name.lower().replace(" ", "_") for name in field.dimension_names or ()]
    declared = {dim for part in field.parts for dim in part.rotation_dims}
    count = start = 0
    while start < len(names):
        stop = start + 1
        for form, pattern in _NAMES.items():
            end = start + (4 if form.startswith("quat") else 3)
            if start not in declared and re.fullmatch(rf"(\S*[^a-z ])?{pattern}", " ".join(names[start:end])):
                count, stop = count + 1, end
                has_position = [name[-1:] for name in names[max(0, start - 3) : start]] == ["x", "y", "z"]
                stated = {"span": (start - 3 * has_position, stop), "pose" if has_position else "rotation": form}
                yield VectorPart("tool" if count == 1 else f"tool_{count}", **stated)  # type: ignore[arg-type]
                break
        start = stop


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
