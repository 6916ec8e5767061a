"""What `meta/` says about an output's fields: the features of info.json, and GR00T's modality.json."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from refold.data.field import Field
from refold.data.schema import Schema
from refold.formats.lerobot.convert import is_only_copied, is_picture
from refold.formats.lerobot.features import depth_codes, details_of, flat_names, notes_of
from refold.formats.lerobot.layout import TASK
from refold.formats.lerobot.metadata import Json
from refold.formats.lerobot.modality import WHOLE_VECTORS, with_rotation_type
from refold.media.video import (
    DEFAULT_CODEC,
    DEFAULT_CRF,
    DEFAULT_KEYFRAME_INTERVAL,
    VIDEO_CODECS,
    is_distance,
    is_video,
)
from refold.media.video.encoding import AV1_PRESET, Settings


def plain_rate(fps: float) -> float:
    return int(fps) if fps == int(fps) else fps


def video_settings(field: Field, fps: float) -> Settings:
    """What the user asked for, else how the source says it was encoded, else lerobot's defaults."""
    codec = field.encoding if field.encoding in VIDEO_CODECS else DEFAULT_CODEC
    details = details_of(notes_of(field).get("feature", {}))

    def choose(asked: int | None, name: str, default: int) -> int:
        stated = details.get(name) if details.get("video.codec") == codec else None
        return asked if asked is not None else stated if isinstance(stated, int) and stated > 0 else default

    crf = choose(field.quality, "video.crf", DEFAULT_CRF)
    interval = choose(field.keyframe_interval, "video.g", DEFAULT_KEYFRAME_INTERVAL)
    return Settings(
        "hevc" if is_distance(field) else str(codec), field.size or (0, 0), fps, crf, interval, is_distance(field)
    )


def features_of(schema: Schema, copied: Mapping[str, bool]) -> dict[str, Json]:
    """`copied` says of each video whether any of the source's packets are in it."""
    fields = [field for key, field in schema.items() if key != TASK and not field.per_episode]
    return {field.key: _feature(field, schema.fps or 0, copied.get(field.key, False)) for field in fields}


def _feature(field: Field, fps: float, is_copied: bool) -> Json:
    was: Json = dict(notes_of(field).get("feature", {}))
    if "fps" in was:
        was["fps"] = plain_rate(fps)
    if is_only_copied(field):
        return was
    details = details_of(was)
    rest = {name: value for name, value in was.items() if name not in ("dtype", "shape", "names", "info", "video_info")}
    if not is_picture(field):
        names = None if field.kind == "category" else field.names
        same_size = list(was.get("shape") or (1,)) == list(field.shape or (1,))
        is_as_stated = same_size and names in (None, flat_names(was.get("names"))) and was.get("dtype") != "image"
        fitting = list(names) if names and (field.shape or (1,)) == (len(names),) else None
        stated = was.get("names") if is_as_stated else fitting
        return {"dtype": field.dtype, "shape": list(field.shape or (1,)), "names": stated, **rest}
    feature = {"dtype": "image", "shape": list(field.shape), "names": ["height", "width", "channels"], **rest}
    depth = {"is_depth_map": is_distance(field)}
    unit = {"depth_unit": field.unit} if is_distance(field) and field.unit in ("mm", "m") else {}
    if not is_video(field):
        return {**feature, "info": {**depth, **unit}} if is_distance(field) else feature
    settings = video_settings(field, fps)
    info: Json = {name: value for name, value in details.items() if is_copied and "is_depth" not in name}
    if not is_copied:
        preset = AV1_PRESET if settings.codec == "av1" else None
        info = {"video.g": settings.keyframe_interval, "video.crf": settings.crf, "video.preset": preset}
    if settings.is_depth:
        codes = {name: getattr(depth_codes(was), name) for name in ("depth_min", "depth_max", "shift", "use_log")}
        info.update({f"video.{name}": value for name, value in codes.items()}, **unit)
    info.update(
        {
            "video.height": settings.size[0],
            "video.width": settings.size[1],
            "video.codec": field.encoding if is_copied else settings.codec,
            "video.pix_fmt": info.get("video.pix_fmt", settings.pixel_format),
            "video.fps": plain_rate(fps),
            "video.channels": field.channels,
            "video.is_depth_map": settings.is_depth,  # Releases before 0.6, and GR00T, look for this spelling.
            "has_audio": False,
            **depth,
        }
    )
    return {**feature, "dtype": "video", "info": info}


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
