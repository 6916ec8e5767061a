"""Guess what a field means, and which camera it belongs to, where the source does not say."""

from __future__ import annotations

import re
from collections.abc import Collection

from refold.data.field import EPISODE_PREFIX, Field, Kind, Shape, last_name
from refold.data.schema import Schema

INTRINSICS_SHAPES = ((3, 3), (3, 4))
CAMERA_BOUND_KINDS: tuple[Kind, ...] = ("depth", "mask", "intrinsics", "boxes", "points")

_COLOUR_WORDS = {"image", "images", "img", "rgb", "rgba", "bgr", "color", "colour", "pixels", "photo"}
_MASK_WORDS = {"mask", "masks", "seg", "segmentation", "segmask"}
_NOT_A_PICTURE_WORDS = {"point", "points", "cloud", "pointcloud", "pose", "extrinsic", "extrinsics", "flow"}
_ROW_WORDS = {"label", "labels", "class", "classes", "category", "categories", "name", "score", "scores"}
# Words that say what a field is rather than which camera it belongs to.
_KIND_WORDS = _COLOUR_WORDS | _MASK_WORDS | {
    "observation", "episode", "metadata", "camera", "cam", "depth", "depths", "with", "map", "intrinsic",
    "intrinsics", "k", "matrix", "gt", "cv", "box", "boxes", "bbox", "bboxes", "points", "keypoints",
}  # fmt: skip


def _words(key: str) -> list[str]:
    return re.findall(r"[a-z]+|\d+", re.sub(r"(?<=[a-z])(?=[A-Z])", "_", key).lower())


def infer_kind(key: str, dtype: str, shape: Shape, *, stored_as_image: bool = False) -> Kind:
    """The kind that a field's stored class, dtype, shape and name point to."""
    if dtype == "string":
        return "text"
    words = set(_words(key))
    has_colours = dtype == "uint8" and len(shape) == 3 and shape[2] in (3, 4)
    named_colour = bool(_COLOUR_WORDS & set(_words(last_name(key))))
    named_depth = "depth" in last_name(key).lower() or ("depth" in key.lower() and not named_colour)
    if stored_as_image:
        if named_depth or ("depth" in key.lower() and not has_colours):
            return "depth"
        if words & _MASK_WORDS and dtype != "float32":
            return "mask"
        return "depth" if dtype != "uint8" and shape[2:] in ((), (1,)) else "image"
    if "intrinsic" in key.lower():
        # Also in a shape that cannot follow a camera, so that a plan stops rather than leave it stale.
        holds_a_focal_length = shape[-1:] in ((3,), (4,), (9,), (12,), (16,)) and not words & {"dist", "distortion"}
        return "intrinsics" if holds_a_focal_length and shape != (3,) else "array"
    if last_name(key) == "K" or key.endswith(("_K", "camera_matrix")):
        return "intrinsics" if shape[-2:] in INTRINSICS_SHAPES else "array"
    if re.fullmatch(r"(.*_)?boxes(_?2d)?", last_name(key)) and shape[-1:] in ((4,), (5,)) and len(shape) <= 2:
        return "boxes"
    if len(shape) not in (2, 3) or words & _NOT_A_PICTURE_WORDS:
        return "array"
    one_plane = shape[2:] in ((), (1,))
    roomy = all(side is None or side > 4 for side in shape[:2])
    is_a_list_of_vectors = shape[0] is None and not roomy
    if "depth" in key.lower() and one_plane and not is_a_list_of_vectors:
        return "depth"
    if words & _MASK_WORDS and (one_plane or has_colours) and roomy and not dtype.startswith("float"):
        return "mask"
    if len(shape) == 3 and shape[2] in (1, 3, 4) and (named_colour or (has_colours and roomy)):
        return "depth" if named_depth else "image"
    return "array"


def attach_cameras(schema: Schema, settled: Collection[str] = ()) -> Schema:
    """Tie each loose field to the camera that shares its name's stem, or to the only camera.

    Fields in `settled` are left as they are.
    """
    images = [field for field in schema.values() if field.kind == "image"]
    # A goal image does not make a second camera.
    cameras = [image for image in images if not image.key.startswith(EPISODE_PREFIX)] or images
    loose = [
        field
        for field in schema.values()
        if field.kind in CAMERA_BOUND_KINDS and field.camera is None and field.key not in settled
    ]
    depths = [field for field in schema.values() if field.kind == "depth"]
    attached = []
    for field in loose:
        # Without a colour camera, or when it says so itself, a field describes the depth sensor.
        of_depth = not field.is_picture and (not images or "depth" in _words(field.key))
        camera = _camera_of(field, depths, depths) if of_depth else _camera_of(field, images, cameras)
        attached.append(field.replace(camera=camera))
    return schema.with_fields(attached)


def _camera_of(field: Field, pictures: list[Field], cameras: list[Field]) -> str | None:
    namesakes = [picture for picture in pictures if _stem(picture.key) == _stem(field.key)]
    for candidates in (namesakes, [namesake for namesake in namesakes if namesake in cameras], cameras):
        if len(candidates) == 1:
            return candidates[0].key
    return None


def _stem(key: str) -> frozenset[str]:
    return frozenset(_words(key)) - _KIND_WORDS


def attach_rows(schema: Schema) -> Schema:
    """Tie labels, scores and the like to the only boxes beside them, where their lengths agree."""
    attached = []
    for field in schema.values():
        if field.rows is None and field.shape and _ROW_WORDS & set(_words(last_name(field.key))):
            beside = [
                boxes.key
                for boxes in schema.values()
                if boxes.kind == "boxes"
                and boxes.shape[:-1] == field.shape[:1]
                and boxes.key.rpartition("/")[0] == field.key.rpartition("/")[0]
            ]
            if len(beside) == 1 and beside != [field.key]:
                attached.append(field.replace(rows=beside[0]))
    return schema.with_fields(attached)
