"""The fields that a dataset's features are. Where info.json and the files disagree, the files are right."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from refold.data.field import EPISODE_PREFIX, POSITION, Field, Shape, describe_shape
from refold.data.kinds import infer_kind
from refold.data.schema import Schema
from refold.errors import MetadataError
from refold.formats.lerobot.arrow import layout_of
from refold.formats.lerobot.layout import is_bookkeeping_of_episodes
from refold.formats.lerobot.metadata import EpisodeEntry, Json
from refold.media.codecs import IMAGE_FORMATS, check_pixel_limit, sniff_picture
from refold.media.video.pixels import DepthCodes
from refold.media.video.track import Track

EMBEDDED_FORMATS = (*IMAGE_FORMATS, "tiff")
_POSITIONS = {"timestamp": "seconds", "frame_index": "frames"}


def notes_of(field: Field) -> Mapping[str, Any]:
    """What a LeRobot source said about the field: the `key` it had, and its `feature`."""
    notes: Mapping[str, Any] = field.native.get("lerobot", {})
    return notes


def _native(key: str, feature: Json, **more: Any) -> Json:
    return {"lerobot": {"key": key, "feature": feature, **more}}


def details_of(feature: Mapping[str, Any]) -> Json:
    return {**(feature.get("video_info") or {}), **(feature.get("info") or {})}


def is_depth(feature: Json) -> bool:
    details = details_of(feature)
    return bool(details.get("is_depth_map") or details.get("video.is_depth_map"))


def depth_codes(feature: Mapping[str, Any]) -> DepthCodes:
    details = details_of(feature)
    stated = {name: details.get(f"video.{name}") for name in ("depth_min", "depth_max", "shift", "use_log")}
    return DepthCodes(**{name: value for name, value in stated.items() if value is not None})


def flat_names(names: Any) -> tuple[str, ...]:
    """They come as a list, a list in a list, or a dict of lists."""
    if isinstance(names, Mapping):
        is_numbered = all(isinstance(position, int) for position in names.values())
        return flat_names(sorted(names, key=names.__getitem__) if is_numbered else list(names.values()))
    if isinstance(names, list | tuple):
        return tuple(name for inner in names for name in flat_names(inner))
    return () if names is None else (str(names),)


def declared_picture(feature: Json) -> Shape:
    shape, names = tuple(map(int, feature.get("shape") or ())), flat_names(feature.get("names"))
    if len(shape) == 3 and (shape[0] <= 4 < shape[2] or (shape[2] > 4 and names[:1] in (("channel",), ("channels",)))):
        return (*shape[1:], shape[0])
    return (*shape, 1) if len(shape) == 2 else shape or (None, None, 3)


class Describer:
    """Makes fields, and gathers where the metadata was wrong."""

    def __init__(self, written: Schema) -> None:
        self._written = written
        """What refold.json says was written here. It knows what JSON and bytes cannot tell."""
        self.corrections: list[str] = []
        self.is_miscounted = False
        """One of the corrections is of a size or a count."""

    def _compare(self, key: str, declared: str, found: str) -> None:
        if declared != found:
            self.corrections.append(f"{key!r} is {found}, not {declared}")

    def _compare_size(self, key: str, declared: Shape, found: Shape) -> None:
        self.is_miscounted |= declared[:2] != found[:2]
        self._compare(key, describe_shape(declared[:2]), describe_shape(found[:2]))

    def video(self, key: str, feature: Json, track: Track | None) -> Field:
        details, declared = details_of(feature), declared_picture(feature)
        stated = str(details.get("video.codec") or "")
        stated = {"libsvtav1": "av1", "libx264": "h264", "avc1": "h264", "libx265": "hevc"}.get(stated, stated)
        size, codec = (track.size, track.codec) if track else (declared[:2], stated or "av1")
        self._compare_size(key, declared, size)
        self._compare(key, stated or codec, codec)
        native = _native(key, feature, **({"is_rotated": True} if track and track.is_rotated else {}))
        if is_depth(feature) and ("video.depth_max" in details or declared[2:] == (1,)):
            depth_codes(feature)
            return Field(key, "depth", "uint16", (*size, 1), codec, unit="mm", native=native)
        kind = "depth" if is_depth(feature) else infer_kind(key, "uint8", (*size, 3), stored_as_image=True)
        return Field(key, kind, "uint8", (*size, 3), codec, native=native)

    def image(self, key: str, feature: Json, first: bytes | None) -> Field:
        written, declared = self._written.get(key), declared_picture(feature)
        dtype, shape, encoding = "uint16" if is_depth(feature) else "uint8", declared, "png"
        if written and written.encoding in EMBEDDED_FORMATS and written.shape == declared:
            dtype, encoding = written.dtype, written.encoding
        elif first and (found := sniff_picture(first)):
            dtype, shape, encoding = found
            self._compare_size(key, declared, shape)
        check_pixel_limit((shape[0] or 1, shape[1] or 1))
        kind = "depth" if is_depth(feature) else infer_kind(key, dtype, shape, stored_as_image=True)
        unit = details_of(feature).get("depth_unit") if kind == "depth" else None
        return Field(key, kind, dtype, shape, encoding, unit=unit, native=_native(key, feature))

    def column(self, key: str, feature: Json | None, rows: Any) -> Field:
        """`rows` are the first of the column."""
        dtype, shape = layout_of(rows)
        declared = tuple((feature or {}).get("shape") or ())
        if None in shape and rows.null_count == len(rows) and len(declared) == len(shape):
            shape = declared
        # A single value may be a list of one. Either way lerobot loads it with no axis.
        shape = () if shape == (1,) and (declared in ((), (1,))) else shape
        if feature is None:
            self.corrections.append(f"the column {key!r} is not declared")
            feature = {"dtype": dtype, "shape": list(shape or (1,)), "names": None}
        elif dtype != "opaque":
            found = f"{dtype} {describe_shape(shape or (1,))}"
            self._compare(key, f"{feature['dtype']} {describe_shape(declared or (1,))}", found)
        names = flat_names(feature.get("names"))
        kind = "array" if dtype == "opaque" else infer_kind(key, dtype, shape)
        named = names if shape == (len(names),) else None
        if names and len(shape) == 1 and shape[0] and not named and len(names) > 1:
            self.corrections.append(f"{key!r} has {shape[0]} dimensions, so its {len(names)} names are not used")
        position = {POSITION: {key: _POSITIONS[key]}} if key in _POSITIONS else {}
        return Field(key, kind, dtype, shape, names=named, native=_native(key, feature) | position)

    def of_episodes(self, entries: Sequence[EpisodeEntry]) -> dict[str, Field]:
        """The further columns of the table of episodes, by their names there."""
        fields = {}
        for name in {name: None for entry in entries for name in entry.line}:
            if not is_bookkeeping_of_episodes(name):
                key = EPISODE_PREFIX + name.removeprefix(EPISODE_PREFIX)
                if written := self._written.get(key):
                    fields[name] = Field(key, written.kind, written.dtype, written.shape, written.encoding)
                else:
                    fields[name] = _of_values(key, [entry.line.get(name) for entry in entries])
        return fields


def _of_values(key: str, values: Sequence[Any]) -> Field:
    given = [value for value in values if value is not None]
    if all(isinstance(value, str) for value in given):
        return Field(key, "text", "string")
    if all(isinstance(value, list) and all(isinstance(item, str) for item in value) for value in given):
        return Field(key, "text", "string", (None,))
    if all(isinstance(value, bytes) for value in given):
        return Field(key, dtype="opaque")
    try:
        array = np.array(given)
    except ValueError:
        array = np.array(None)
    if array.dtype.kind in "biuf" and array.size:
        return Field(key, infer_kind(key, array.dtype.name, array.shape[1:]), array.dtype.name, array.shape[1:])
    return Field(key, "text", "string", encoding="json")


def episode_value(value: Any, field: Field) -> Any:
    """What has no shape of its own, such as a dict, is given as JSON text."""
    is_structured = field.encoding == "json" and value is not None and not isinstance(value, str)
    return json.dumps(value, default=str) if is_structured else value


def as_annotations(schema: Schema, modality: Json, tasks: Mapping[int, str]) -> Schema:
    """GR00T's annotation columns number the tasks, so those are their classes."""
    declared = modality.get("annotation") or {}
    keys = {(entry or {}).get("original_key") or f"annotation.{name}" for name, entry in declared.items()}
    keys |= {key for key in schema if key.startswith("annotation.") and modality}
    fields = [
        field
        for key in sorted(keys - {"task_index"})
        if (field := schema.get(key)) and "int" in field.dtype and not field.shape
    ]
    if fields and max(tasks, default=0) > 1_000_000 + len(tasks):
        raise MetadataError(f"the tasks are numbered up to {max(tasks)}. Number them from 0.")
    names = tuple(tasks.get(number, "") for number in range(max(tasks, default=-1) + 1)) if fields else ()
    return schema.with_fields(
        field.replace(kind="category", names=names, native={"lerobot": {**notes_of(field), "is_annotation": True}})
        for field in fields
    )
