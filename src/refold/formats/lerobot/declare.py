"""What info.json says about an output's fields. What the source said stays, word for word, while it is true.

lerobot merges only datasets whose features are equal.
"""

from __future__ import annotations

from collections.abc import Mapping

from refold.data.field import Field
from refold.data.schema import Schema
from refold.formats.lerobot.convert import is_only_copied, is_picture
from refold.formats.lerobot.features import declared_picture, depth_codes, details_of, flat_names, is_depth, notes_of
from refold.formats.lerobot.layout import TASK
from refold.formats.lerobot.metadata import Json
from refold.media.video import (
    DEFAULT_CODEC,
    DEFAULT_CRF,
    DEFAULT_KEYFRAME_INTERVAL,
    VIDEO_CODECS,
    is_distance,
    is_video,
)
from refold.media.video.encoding import AV1_PRESET, Settings

_PICTURES = ("image", "video")
_DETAILS = ("info", "video_info")
_OF_ENCODER = tuple(f"video.{name}" for name in ("g", "crf", "preset", "fast_decode", "extra_options", "video_backend"))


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


def statistics_divisor(field: Field) -> float:
    """From a picture's values to those of its statistics. Depth video is read in mm, whichever unit it declares."""
    return 255 if field.dtype == "uint8" else 1000 if (field.unit, _depth_unit(field)) == ("mm", "m") else 1


def _depth_unit(field: Field) -> str | None:
    was = notes_of(field).get("feature", {})
    stays_video = is_video(field) and was.get("dtype") == "video" and field.unit == "mm"
    unit = details_of(was).get("depth_unit") if stays_video else field.unit
    return unit if is_distance(field) and unit in ("mm", "m") else None


def features_of(schema: Schema, copied: Mapping[str, bool], is_v3: bool) -> dict[str, Json]:
    """`copied` says of each video whether any of the source's packets are in it."""
    features = {}
    for key, field in schema.items():
        if key == TASK or field.per_episode:
            continue
        was: Json = dict(notes_of(field).get("feature", {}))
        if "fps" in was:
            was["fps"] = plain_rate(schema.fps or 0)
        if is_only_copied(field):
            features[key] = was
        elif is_video(field):
            features[key] = _video(field, was, schema.fps or 0, copied[key], is_v3)
        else:
            features[key] = _image(field, was) if is_picture(field) else _array(field, was)
    return features


def _without_details(feature: Json) -> Json:
    return {name: value for name, value in feature.items() if name not in _DETAILS}


def _array(field: Field, was: Json) -> Json:
    shape, names = list(field.shape or (1,)), None if field.kind == "category" else field.names
    if was.get("dtype") in _PICTURES:
        was = _without_details(was)
    elif was and list(was.get("shape") or (1,)) == shape and names in (None, flat_names(was.get("names"))):
        return {**was, "dtype": field.dtype, "shape": shape}
    fitting = list(names) if names and shape == [len(names)] else None
    return {**was, "dtype": field.dtype, "shape": shape, "names": fitting}


def _picture(field: Field, was: Json, dtype: str) -> Json:
    """The axes keep their order and names."""
    feature = {**(was if was.get("dtype") == dtype else _without_details(was)), "dtype": dtype}
    if was.get("dtype") in _PICTURES:
        declared = declared_picture(was)
        if declared == field.shape:
            return feature
        if len(flat_names(was.get("names"))) == 3:
            is_turned = list(declared) != list(was.get("shape") or declared)
            return {**feature, "shape": [field.shape[-1], *field.shape[:-1]] if is_turned else list(field.shape)}
    return {**feature, "shape": list(field.shape), "names": ["height", "width", "channels"]}


def _image(field: Field, was: Json) -> Json:
    feature, unit = _picture(field, was, "image"), _depth_unit(field)
    stated = details_of(feature)
    if is_distance(field) and (was.get("dtype") != "image" or stated.get("depth_unit") != unit):
        others = {name: value for name, value in stated.items() if name != "depth_unit"}
        return {**feature, "info": {**others, "is_depth_map": True, **({"depth_unit": unit} if unit else {})}}
    return _without_details(feature) if is_depth(feature) and field.kind != "depth" else feature


def _video(field: Field, was: Json, fps: float, is_copied: bool, is_v3: bool) -> Json:
    feature, settings = _picture(field, was, "video"), video_settings(field, fps)
    stated = details_of(feature)
    facts: Json = {
        "video.height": settings.size[0],
        "video.width": settings.size[1],
        "video.codec": field.encoding if is_copied else settings.codec,
        "video.pix_fmt": stated.get("video.pix_fmt", settings.pixel_format) if is_copied else settings.pixel_format,
        "video.fps": plain_rate(fps),
        "video.channels": field.channels,
        "has_audio": False,
    }
    if not (is_copied and stated):
        # Releases before 0.6, and GR00T, look for the longer spelling.
        facts |= dict.fromkeys(("is_depth_map", "video.is_depth_map"), settings.is_depth)
    added = {} if stated else dict(facts)
    if not is_copied:
        preset = AV1_PRESET if settings.codec == "av1" else None
        added |= {"video.g": settings.keyframe_interval, "video.crf": settings.crf, "video.preset": preset}
    if settings.is_depth and not is_copied:
        codes = {name: getattr(depth_codes(was), name) for name in ("depth_min", "depth_max", "shift", "use_log")}
        added |= {f"video.{name}": value for name, value in codes.items()}
        added |= {"depth_unit": unit} if (unit := _depth_unit(field)) else {}
    if not is_v3 and "video.is_depth_map" not in stated:
        added["video.is_depth_map"] = settings.is_depth
    for section in filter(feature.get, _DETAILS):
        feature[section] = {
            name: facts.get(name, value)
            for name, value in feature[section].items()
            if not name.startswith("audio.") and (is_copied or name not in _OF_ENCODER)
        }
    return {**feature, "info": {**(feature.get("info") or {}), **added}} if added else feature
