"""An output's modality.json: carried over from the source, or made from the fields' roles, parts and names."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from itertools import groupby
from typing import Any

from refold.data.field import Field, last_name
from refold.data.schema import Schema
from refold.formats.lerobot.features import flat_names, notes_of
from refold.formats.lerobot.metadata import Json
from refold.formats.lerobot.modality import WHOLE_VECTORS, with_rotation_type
from refold.media.video import is_video

_PARTS = {"gripper": "gripper", "hand": "hand", "finger": "hand", "thumb": "hand", "waist": "waist", "head": "head"}
_PARTS |= {"neck": "neck", "hip": "leg", "knee": "leg", "ankle": "leg", "leg": "leg"}
_PARTS |= dict.fromkeys(("arm", "shoulder", "elbow", "wrist"), "arm")


def make_modality(schema: Schema) -> Json:
    """Nothing, unless there is a state and an action."""
    if any(key.startswith("annotation.") and "int" in field.dtype for key, field in schema.items()):
        return {}  # The file would declare that those columns number the tasks.
    made: Json = {}
    for section, usual in WHOLE_VECTORS.items():
        own = (field for field in schema.values() if field.role == section and not field.per_episode)
        vectors = [field for field in own if field.is_numeric and len(field.shape) <= 1 and not field.is_ragged]
        if not vectors:
            return {}
        made[section] = {}
        for name, field in _by_short_name(vectors).items():
            spans = (_declared_parts(field) or _parts(field.dimension_names or ())) if len(vectors) == 1 else {}
            for part, (start, end) in (spans or {name: (0, (field.fixed_shape or (1,))[0])}).items():
                key = {} if field.key == usual else {"original_key": field.key}
                made[section][part] = {"start": start, "end": end, **key}
    cameras = _by_short_name([field for field in schema.values() if is_video(field) and field.kind == "image"])
    made["video"] = {name: {"original_key": field.key} for name, field in cameras.items()}
    return {**made, "annotation": {"human.task_description": {"original_key": "task_index"}}}


def is_made(modality: Mapping[str, Any], schema: Schema) -> bool:
    """Whether the file says no more than `make_modality` would. The roles are taken from the file itself."""
    try:
        roles: Json = {
            entry.get("original_key", usual): section
            for section, usual in WHOLE_VECTORS.items()
            for entry in modality[section].values()
        }
    except (KeyError, AttributeError, TypeError):
        return False
    return modality == make_modality(
        schema.with_fields(f.replace(role=roles.get(f.key), parts=()) for f in schema.values())
    )


def _declared_parts(field: Field) -> dict[str, tuple[int, int]]:
    """Nothing, unless they hold each dimension once."""
    parts = sorted(field.parts, key=lambda part: part.span)
    is_tiled = [0, *(part.span[1] for part in parts)] == [*(part.span[0] for part in parts), *field.shape]
    return {part.name: part.span for part in parts} if is_tiled else {}


def _by_short_name(fields: Sequence[Field]) -> dict[str, Field]:
    named = {last_name(field.key): field for field in fields}
    return named if len(named) == len(fields) else {field.key.replace(".", "_"): field for field in fields}


def _parts(names: Sequence[str]) -> dict[str, tuple[int, int]]:
    """Runs of dimensions, called as in GR00T's examples. Nothing, if the names tell of no such runs."""
    words = [re.findall(r"[a-z]+", re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name).lower()) for name in names]
    parts = [next((part for word, part in _PARTS.items() if word in own), None) for own in words]
    if None in parts and "gripper" not in parts:
        return {}
    sides = [next((f"{side}_" for side in ("left", "right") if side in own), "") for own in words]
    labels = (side + (part or "arm") for side, part in zip(sides, parts, strict=True))
    runs = [(label, len(list(run))) for label, run in groupby(labels)]
    spans, start = {}, 0
    for label, length in runs:
        spans["single_arm" if label == "arm" else label], start = (start, start + length), start + length
    return spans if len(spans) == len(runs) else {}


def carry_modality(modality: Mapping[str, Any], source: Schema, schema: Schema) -> tuple[Json, list[str]]:
    """The file for these fields, and the entries that it no longer has."""
    features = {notes_of(field).get("key"): notes_of(field).get("feature", {}) for field in source.values()}
    renamed = {notes_of(field).get("key"): field for field in schema.values()}
    carried: Json = {}
    gone = []
    for section, entries in modality.items():
        if section not in (*WHOLE_VECTORS, "video", "annotation") or not isinstance(entries, dict):
            carried[section] = entries
            continue
        carried[section] = {}
        for name, entry in entries.items():
            entry = dict(entry or {})
            usual = WHOLE_VECTORS.get(section) or (name if section == "video" else f"annotation.{name}")
            old = entry.get("original_key") or usual
            field = schema.get(old)
            field = field if field and notes_of(field).get("key", old) == old else renamed.get(old)
            span = _span(name, entry, features.get(old, {}), field) if field and section in WHOLE_VECTORS else {}
            if field is None or span is None:
                gone.append(f"{section}.{name}")
            else:
                moved = {**entry, **span, **({"original_key": field.key} if field.key != old else {})}
                carried[section][name] = with_rotation_type(moved, field)
    return carried, gone


def _span(name: str, entry: Json, was: Json, field: Field) -> Json | None:
    """Where the entry's dimensions are now. If they may have moved, only its part or their names can tell."""
    if part := next((part for part in field.parts if part.name == name), None):
        return {"start": part.span[0], "end": part.span[1]}
    old_names, names = flat_names(was.get("names")), field.names or ()
    is_reordered = names != old_names and sorted(names) == sorted(old_names)
    if list(was.get("shape") or (1,)) == list(field.shape or (1,)) and not is_reordered:
        return {}
    wanted = old_names[entry.get("start") : entry.get("end")]
    starts = [start for start in range(len(names)) if wanted and names[start : start + len(wanted)] == wanted]
    return {"start": starts[0], "end": starts[0] + len(wanted)} if len(starts) == 1 else None
