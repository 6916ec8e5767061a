"""Quaternions that are not of unit length, that change sign from one frame to the next, or that nothing declares."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from refold.check.block import BlockResult
from refold.check.findings import Finding, Fix
from refold.data.field import Field
from refold.data.parts import VectorPart
from refold.data.schema import Schema
from refold.data.values import Array
from refold.errors import counted
from refold.transforms.vector.poses import how_to_declare, suggested_parts

_TOLERANCE = 0.005
"""Above what float16, or three decimals in a text file, do to a length."""


def check_quaternions(schema: Schema, result: BlockResult) -> None:
    for key, matrix in result.numbers.items():
        for part in filter(_is_quaternion, schema[key].parts):
            quaternions = matrix.reshape(len(matrix), -1, schema[key].fixed_shape[-1])[..., part.rotation_dims]
            _check(schema[key], part, quaternions, result)


def _check(field: Field, part: VectorPart, quaternions: Array, result: BlockResult) -> None:
    lengths = np.linalg.norm(quaternions, axis=-1)
    errors = np.nan_to_num(np.abs(lengths - 1), posinf=0)  # NaN and infinity have a finding of their own.
    can_convert = (lengths > _TOLERANCE).all()
    step = {"keys": [field.key], "to": part.form}
    if len({other.form for other in field.parts} - {None}) > 1:
        step["parts"] = [other.name for other in field.parts if other.form == part.form]
    if len(off := np.flatnonzero((errors > _TOLERANCE).any(axis=1))):
        message = (
            f"The quaternion of {part.name!r} has a length other than 1 in {len(off):,} of {len(lengths):,} frames, "
            f"at worst {lengths.flat[errors.argmax()]:.4g}. Check that its span is right."
        )
        result.report(
            "quaternion-not-unit", field, message, off, Fix.of({"convert_rotation": step}) if can_convert else None
        )
    flips = np.flatnonzero(((quaternions[1:] * quaternions[:-1]).sum(axis=-1) < 0).any(axis=1)) + 1
    if len(flips) and not result.is_table:
        message = (
            f"The quaternion of {part.name!r} changes sign {counted(len(flips), 'time')}. That is the same rotation, "
            "but a jump for a policy that sees these numbers."
        )
        fix = Fix.of({"convert_rotation": {**step, "continuous": True}}) if can_convert else None
        result.report("quaternion-sign-flip", field, message, flips, fix)


def undeclared_quaternions(schema: Schema) -> Iterator[Finding]:
    for field in schema.values():
        if any(map(_is_quaternion, suggested_parts(field))):
            message = f"It is not checked as a rotation. {how_to_declare(field)}"
            yield Finding("undeclared-quaternion", message, field=field.key)


def _is_quaternion(part: VectorPart) -> bool:
    return part.form in ("quat_xyzw", "quat_wxyz") and part.normalized != "rotation"
