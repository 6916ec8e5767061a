"""Small pictures of a frame for people to look at, with its boxes, masks and points drawn on."""

from __future__ import annotations

import base64
import io
import reprlib
from typing import Any

import numpy as np
import simplejpeg
from PIL import Image, ImageDraw

from refold.check.values import channels_last
from refold.data.column import Reading
from refold.data.episode import Episode
from refold.data.field import Field
from refold.data.schema import Schema
from refold.data.values import Array, resolve
from refold.media.video import is_colour
from refold.recipe.plan import Plan

_MARKS = np.array(
    [(66, 133, 244), (244, 140, 6), (18, 184, 134), (240, 62, 110), (151, 117, 250), (250, 204, 21), (34, 184, 207)]
)
_NEAR_TO_FAR = np.array([(252, 232, 90), (243, 130, 55), (182, 55, 121), (84, 28, 130), (24, 18, 70)])
_MOST_MARKS = 100


def cameras_in(schema: Schema) -> list[Field]:
    """The fields that get a picture of their own. A mask is drawn on its camera, where that can be shown."""
    pictures = [f for f in schema.values() if f.is_picture and f.is_numeric and len(f.shape) in (2, 3)]
    shown = (f for f in pictures if f.kind != "mask" or f.camera not in [p.key for p in pictures])
    return sorted(shown, key=lambda field: field.kind != "image")


def element_at(episode: Episode, key: str, frame: int, reading: Reading | None = None) -> Any:
    """Of a window, the present frame."""
    value = episode.read([key], np.array([frame]), reading)[key][0]
    for step in episode.schema[key].present:
        value = None if value is None else value[step]
    return resolve(value)


def value_text(value: Any, field: Field) -> str:
    if isinstance(value, np.ndarray | np.generic) and value.dtype != object:
        if field.kind == "category" and field.names and not np.ndim(value) and 0 <= int(value) < len(field.names):
            return field.names[int(value)]
        return " ".join(np.array2string(np.asarray(value), 200, 4, True, threshold=32, edgeitems=4).split())
    return value if isinstance(value, str) else "" if value is None else reprlib.repr(value)


def output_of(plan: Plan, camera: str) -> str | None:
    """The output that this camera becomes, under its own name or a new one."""
    for field in cameras_in(plan.schema):
        inputs = plan.lineage[field.key].inputs if field.key in plan.lineage else {field.key}
        if camera in inputs and (field.key == camera or field.key not in plan.input):
            return field.key
    return None


def _marks_on(episode: Episode, key: str) -> list[Field]:
    return [f for f in episode.schema.values() if f.camera == key and f.kind in ("mask", "boxes", "points")]


def as_jpeg(
    episode: Episode, key: str, frame: int, longest: int, quality: int, reading: Reading | None = None
) -> bytes | None:
    reading, field = reading or Reading(), episode.schema[key]
    if (
        is_colour(field)
        and field.kind == "image"
        and max(field.size or [longest + 1]) <= longest
        and not _marks_on(episode, key)
    ):
        pixels = element_at(episode, key, frame, reading)  # A player asks for many, and they need no drawing.
    else:
        pixels = shown[0] if (shown := preview(episode, key, frame, longest, reading)) else None
    if pixels is None:
        return None
    return bytes(simplejpeg.encode_jpeg(np.ascontiguousarray(pixels), quality, colorsubsampling="420", fastdct=True))


def preview(
    episode: Episode, key: str, frame: int, longest: int, reading: Reading | None = None
) -> tuple[Image.Image, tuple[int, int]] | None:
    """One camera's frame with no side over `longest`, and its true size. None where the source has no picture."""
    reading = reading or Reading()
    pixels, field = element_at(episode, key, frame, reading), episode.schema[key]
    if pixels is None or not np.size(pixels):
        return None
    image = Image.fromarray(_colours(np.asarray(pixels), field))
    size = image.height, image.width
    marked = _marks_on(episode, key)
    # Lines and labels need room, but enlarging anything else would only cost bytes.
    scale = longest / max(size) if marked else min(1, longest / max(size))
    how = Image.Resampling.BICUBIC if scale < 1 else Image.Resampling.NEAREST
    image = image.resize((max(1, round(size[1] * scale)), max(1, round(size[0] * scale))), how, reducing_gap=2)
    for other in sorted(marked, key=lambda other: other.kind != "mask"):
        if (element := element_at(episode, other.key, frame, reading)) is None or not np.size(element):
            continue
        if other.kind == "mask":
            image = _with_mask(image, np.asarray(element), other)
        elif other.kind == "points":
            _draw_points(image, np.asarray(element, float), scale)
        else:
            _draw_boxes(image, np.asarray(element, float), scale, _labels(episode, other, frame, reading))
    return image, size


def data_url(image: Image.Image) -> str:
    buffer = io.BytesIO()
    image.save(buffer, "JPEG", quality=80, optimize=True)
    return as_url(buffer.getvalue())


def as_url(jpeg: bytes) -> str:
    return f"data:image/jpeg;base64,{base64.b64encode(jpeg).decode()}"


def _colours(pixels: Array, field: Field) -> Array:
    if field.kind == "mask":
        labels = _label_map(pixels, field)
        return np.asarray(_MARKS[(labels - 1) % len(_MARKS)] * (labels > 0)[..., None], np.uint8)
    planes = channels_last(pixels, field)
    if field.kind == "depth":
        return _depth_colours(planes[..., 0].astype(np.float64))
    planes = planes[..., :3] if planes.shape[2] >= 3 else planes[..., :1].repeat(3, axis=2)
    if planes.dtype != np.uint8:  # Scaled for a model, in a way that the schema does not record.
        values = np.nan_to_num(planes.astype(np.float64), posinf=0, neginf=0)
        low, high = min(values.min(), 0), max(values.max(), 1)
        planes = ((values - low) * (255 / (high - low))).round().astype(np.uint8)
    return np.ascontiguousarray(planes)


def _depth_colours(depth: Array) -> Array:
    """Near is bright, and what was not measured is black."""
    measured = np.isfinite(depth) & (depth != 0)
    near, far = np.quantile(depth[measured], [0.005, 0.995]) if measured.any() else (0, 1)
    position = np.where(measured, (depth - near) / (far - near or 1), 0)
    stops = np.linspace(0, 1, len(_NEAR_TO_FAR))
    colours = np.stack([np.interp(position, stops, channel) for channel in _NEAR_TO_FAR.T], axis=-1)
    return np.asarray(colours * measured[..., None], np.uint8)


def _label_map(mask: Array, field: Field) -> Array:
    """A whole number for each pixel, with 0 for the background."""
    planes = channels_last(mask, field)
    if planes.shape[2] == 1 and not field.channels_first:
        return np.asarray(np.nan_to_num(planes[..., 0]).astype(np.int64))
    return np.asarray(((planes != 0).argmax(axis=2) + 1) * planes.any(axis=2))


def _with_mask(image: Image.Image, mask: Array, field: Field) -> Image.Image:
    labels = _label_map(mask, field)
    rows, columns = (np.arange(new) * old // new for new, old in zip(image.size[::-1], labels.shape, strict=True))
    labels, pixels = labels[rows[:, None], columns], np.asarray(image)
    tinted = pixels * 0.55 + _MARKS[(labels - 1) % len(_MARKS)] * 0.45
    return Image.fromarray(np.where(labels[..., None] > 0, tinted, pixels).astype(np.uint8))


def _labels(episode: Episode, boxes: Field, frame: int, reading: Reading) -> list[str]:
    for field in episode.schema.values():
        if field.rows == boxes.key and field.kind == "category" and field.names:
            names, numbers = dict(enumerate(field.names)), element_at(episode, field.key, frame, reading)
            return [] if numbers is None else [names.get(int(number), "") for number in np.ravel(numbers)]
    return []


def _draw_boxes(image: Image.Image, boxes: Array, scale: float, labels: list[str]) -> None:
    draw = ImageDraw.Draw(image)
    for row, box in enumerate(boxes.reshape(-1, boxes.shape[-1])[:_MOST_MARKS, :4] * scale):
        if np.isfinite(box).all():
            (left, top), (right, bottom) = np.sort(box.reshape(2, 2).clip(-8, max(image.size) + 8), axis=0)
            colour = tuple(_MARKS[row % len(_MARKS)].tolist())
            draw.rectangle((left, top, right, bottom), outline=colour, width=2)
            if label := "".join(labels[row : row + 1]).encode("ascii", "replace").decode()[:24]:
                draw.rectangle(draw.textbbox((left + 2, top), label, stroke_width=2), fill=colour)
                draw.text((left + 2, top), label, fill="black")


def _draw_points(image: Image.Image, points: Array, scale: float) -> None:
    draw = ImageDraw.Draw(image)
    for x, y in points.reshape(-1, points.shape[-1])[: 10 * _MOST_MARKS, :2] * scale:
        if 0 < x <= image.width and 0 < y <= image.height:
            draw.ellipse((x - 2.5, y - 2.5, x + 2.5, y + 2.5), fill="white", outline="black")
