"""Write a vector's rotations in another form."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, Literal

import numpy as np
from pydantic import model_validator

from refold import rotations
from refold.data.field import Field
from refold.data.parts import COMPONENTS, FORMS_WITH_ANGLES, Form, VectorPart
from refold.data.schema import Schema
from refold.data.values import Array
from refold.errors import DataError, UsageError, suggest
from refold.transforms.across_frames import Carried
from refold.transforms.base import Transform, transform
from refold.transforms.ops import Compute, Part, Undo
from refold.transforms.options import Keys, option
from refold.transforms.vector.dimensions import float_field, pick_numbers, restore
from refold.transforms.vector.poses import Poses, blocks, how_to_declare, in_pairs, require_not_normalized

_SIGNED: tuple[Form, ...] = ("quat_xyzw", "quat_wxyz", "rotvec")


@transform("convert_rotation")
class ConvertRotation(Transform):
    """Write the rotations that a vector's parts declare in another form. Its other dimensions stay as they are.

    The inverse turns a policy's output into the nearest valid rotation, and refuses one that means nothing. It
    gives the same rotation but for rounding, though a quaternion may change its sign and an angle by a whole turn.

    Example:
        convert_rotation: {keys: [action], to: rot6d_rows}
    """

    keys: Keys = option(about="Names or globs. A glob passes over fields that declare no rotation.")
    to: Form = option(about="The new form.")
    parts: Keys | None = option(None, "The parts to convert. By default, every pose and rotation.")
    unit: Literal["radians", "degrees"] = option("radians", "Of the new form's angles.")
    continuous: bool = option(
        False,
        "Write each frame's quaternion, rotation vector or angles as near as can be to those of the frame before.",
    )
    unfolded: bool = option(False, "A rotation vector keeps its quaternion's sign and reaches 2 pi, as LIBERO's does.")

    @model_validator(mode="after")
    def _options_have_a_use(self) -> Any:
        if self.unit == "degrees" and self.to not in FORMS_WITH_ANGLES:
            raise ValueError(f"{self.to} holds no angles, so remove `unit`")
        if self.continuous and self.to not in (*_SIGNED, *FORMS_WITH_ANGLES):
            raise ValueError(f"{self.to} never jumps, so remove `continuous`")
        return self

    def bind(self, schema: Schema) -> Iterable[Part]:
        fields = pick_numbers(schema, self.keys)
        rotating = [field for field in fields if field.key in self.keys or any(part.form for part in field.parts)]
        for field in rotating or fields:
            old = self._chosen(field)
            converted = self._converted(field, old)
            by_name = {part.name: part for part in converted.parts}
            new = [by_name[part.name] for part in old]
            yield Compute(converted, [field], _Conversion(old, new, converted, self.unfolded), takes="arrays")
            if self.continuous:
                smooth = partial(_continuous, [Poses([part]) for part in new])
                yield Carried(converted, [converted], smooth, looks_ahead=False)
            back = Compute(field, [converted], _Conversion(new, old, field, self.unfolded), takes="arrays")
            yield Undo(back, np.inf)  # The rotation comes back, but perhaps not in the same numbers.

    def _chosen(self, field: Field) -> list[VectorPart]:
        found = {part.name: part for part in field.parts if part.form}
        if not found:
            raise UsageError(f"{field.key!r} declares no rotation. {how_to_declare(field)}")
        for name in self.parts or ():
            if name not in found:
                raise UsageError(f"{field.key!r} has no pose or rotation called {name!r}. {suggest(name, found)}")
        chosen = [part for name, part in found.items() if name in (self.parts or found)]
        for part in chosen:
            if part.normalized == "rotation":
                require_not_normalized(field, part)
            if self.unfolded and not {"rotvec"} <= {part.form, self.to} <= {*_SIGNED}:
                raise UsageError("`unfolded` is for going between quaternions and `rotvec`. Remove it.")
        return chosen

    def _converted(self, field: Field, chosen: Sequence[VectorPart]) -> Field:
        components = COMPONENTS[self.to]

        def moved(edge: int) -> int:
            return edge + sum(len(components) - len(part.rotation_dims) for part in chosen if part.span[1] <= edge)

        def parts() -> Iterator[VectorPart]:
            for part in field.parts:
                span = moved(part.span[0]), moved(part.span[1])
                if part in chosen:
                    pose, rotation = (self.to, None) if part.pose else (None, self.to)
                    unit: Any = "degrees" if self.unit == "degrees" else None
                    yield replace(part, span=span, pose=pose, rotation=rotation, unit=unit)
                elif not any(edge in other.rotation_dims[1:] for edge in part.span for other in chosen):
                    yield replace(part, span=span)

        names = list(field.dimension_names or ())
        for part in reversed(chosen):
            if names and part.form != self.to:
                names[part.rotation_dims.start : part.span[1]] = [f"{part.name}.{name}" for name in components]
        shape = (*field.shape[:-1], field.shape[-1] and moved(field.shape[-1]))
        return float_field(field).replace(shape=shape, names=names or None, parts=list(parts()))


class _Conversion:
    """Turns vectors that have the parts `old` into the field `output`, which has `new` in their place."""

    def __init__(self, old: Sequence[VectorPart], new: Sequence[VectorPart], output: Field, unfolded: bool) -> None:
        self._pairs, self._output, self._unfolded = in_pairs(zip(old, new, strict=True)), output, unfolded
        self._width, self._growth = old[-1].span[1], new[-1].span[1] - old[-1].span[1]
        self._kept = [runs for runs in zip(_around(old), _around(new), strict=True) if runs[0].start != runs[0].stop]
        self._dtype = output.dtype if output.dtype == "float32" else "float64"

    def __call__(self, vectors: Array) -> Array:
        if vectors.shape[-1] < self._width:
            raise DataError(f"it has {vectors.shape[-1]} dimensions, but its parts take {self._width}. Pass them all.")
        result = np.empty((*vectors.shape[:-1], vectors.shape[-1] + self._growth), self._dtype)
        for block in blocks(vectors):
            given = np.ascontiguousarray(vectors[block].T, np.float64)
            converted = np.empty((result.shape[-1], *given.shape[1:]))
            for old, new in self._pairs:
                new.write(converted, rotations.from_quaternions(old.read(given), new.form, unfolded=self._unfolded))
            for source, target in self._kept:
                converted[target] = given[source]
            result[block] = converted.T
        return result if self._dtype == self._output.dtype else restore(result, self._output)


def _around(parts: Sequence[VectorPart]) -> list[slice]:
    """The runs of dimensions before, between and after the rotations."""
    starts, stops = [0, *(part.span[1] for part in parts)], [*(part.rotation_dims.start for part in parts), None]
    return list(map(slice, starts, stops))


def _continuous(groups: Sequence[Poses], vectors: Array) -> Array:
    result = np.array(vectors)
    for poses in groups:
        poses.write(result.T, rotations.continuous(poses.numbers(result.T), poses.form))
    return result
