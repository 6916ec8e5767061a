"""The parts of states and actions, as GR00T's modality.json lists them."""

from __future__ import annotations

from dataclasses import replace

from refold.data.field import Field
from refold.data.parts import COMPONENTS, Form, VectorPart, overlap
from refold.data.schema import Schema
from refold.errors import warn
from refold.formats.lerobot.metadata import Json

WHOLE_VECTORS = {"state": "observation.state", "action": "action"}
# Its Euler angles are not here: GR00T's releases read them as intrinsic radians, and as extrinsic degrees.
_FORMS: dict[str, Form] = {
    "quaternion": "quat_wxyz",
    "axis_angle": "rotvec",
    "rotation_6d": "rot6d_rows",
    "matrix": "matrix",
}


def with_parts(schema: Schema, modality: Json) -> Schema:
    for section, usual in WHOLE_VECTORS.items():
        entries = modality.get(section)
        for name, entry in entries.items() if isinstance(entries, dict) else ():
            field = schema.get(entry.get("original_key") or usual) if isinstance(entry, dict) else None
            if field is None or field.kind != "array" or not field.is_numeric or len(field.shape) != 1:
                continue
            start, stop = entry.get("start"), entry.get("end")
            if not (type(start) is type(stop) is int and 0 <= start < stop <= (field.shape[0] or stop)):
                warn(
                    f"modality.json's {section}.{name} is no run of the dimensions of {field.key!r}, so it is no part."
                )
                continue
            part, others = VectorPart(name, (start, stop)), [other for other in field.parts if other.name != name]
            form = _FORMS.get(str(entry.get("rotation_type")))
            if form and len(COMPONENTS[form]) == stop - start and not any(o.form and overlap(o, part) for o in others):
                part = replace(part, rotation=form)
            schema = schema.with_fields([field.replace(parts=[*others, part])])
    return schema


def with_rotation_type(entry: Json, field: Field) -> Json:
    """The entry with the form that its dimensions have in this field, or with none if GR00T has no word for that."""
    stated = str(entry.get("rotation_type"))
    part = next((part for part in field.parts if part.form and part.span[1] == entry.get("end")), None)
    if part is None or not entry.get("rotation_type") or (stated.startswith("euler") and "euler" in str(part.form)):
        return entry
    if word := next((word for word, form in _FORMS.items() if form == part.form), None):
        return {**entry, "rotation_type": word}
    return {name: value for name, value in entry.items() if name != "rotation_type"}
