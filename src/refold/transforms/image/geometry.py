"""The base of geometric steps: one map per camera, which every attached field follows by its kind."""

from __future__ import annotations

import functools
import math
import re
from abc import abstractmethod
from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any, ClassVar, Literal

import numpy as np

from refold.data.field import PICTURE_KINDS, Field, Size, describe_shape, pixel_mask_key
from refold.data.schema import Schema
from refold.data.values import Array, Lazy, box, elements, resolve
from refold.errors import DataError, UsageError, listing
from refold.media.codecs import check_pixel_limit, with_fitting_encoding
from refold.media.outlines import OutlinedMasks
from refold.media.resample import Filter
from refold.media.warp import Fill, Warp, warp_picture
from refold.transforms.base import Transform, pick, require_unused
from refold.transforms.image.cameras import Camera, cameras_of, check_followers, looks_attached
from refold.transforms.image.clipping import clip_boxes
from refold.transforms.ops import Compute, Move, Note, Part, Undo, Warping, scratch
from refold.transforms.options import Keys, option

NEAREST = Filter("nearest")


class Geometric(Transform):
    """Subclasses say which map a picture of a given size gets. The rest is here."""

    keys: Keys | None = option(None, "The cameras, by name or glob. By default, every image and depth field.")
    clip_boxes: bool = option(False, "Cut boxes at the new edges, and drop the emptied ones with their labels.")
    emit: tuple[Literal["pixel_mask", "margins", "sizes"], ...] = option(
        (),
        "Fields to add for each camera: `KEY_pixel_mask` (true for real pixels), `KEY_margins` (left, right, "
        "top, bottom), and with `sizes` both `KEY_original_size` and `KEY_size`.",
    )

    is_random: ClassVar[bool] = False

    @abstractmethod
    def warp(self, size: Size, rng: np.random.Generator | None) -> Warp:
        """The map for a picture of `size`. A random step gets a generator, except in evaluation mode."""

    def fixed_size(self) -> Size | None:
        """The output size, if it is the same for every input."""
        return None

    def keeps_every_pixel(self) -> bool:
        return False

    def leaves_fill(self) -> bool:
        """Whether some of the new grid may lie outside the picture."""
        return not self.stays_upright()

    def stays_upright(self) -> bool:
        return True

    def filter_for(self, field: Field) -> Filter:
        return Filter("bilinear") if field.kind == "image" else NEAREST

    def fill_for(self, field: Field) -> Fill:
        return Fill()

    def notes(self, camera: Camera, warp: Warp | None) -> Iterable[Note]:
        return ()

    def choose_warp(self, picture: Field, size: Field, into: Field) -> Compute:
        """The operation that gives each frame's map, as `Warp.to_array` writes it, from its picture's `size`."""
        reads = [] if picture.size else [size]

        def choose(rng: np.random.Generator | None, measured: Any = picture.size) -> Array:
            return self._checked_warp((int(measured[0]), int(measured[1])), rng).to_array()

        if self.is_random:
            return Compute(into, reads, choose, draws=picture.key)
        return Compute(into, reads, partial(choose, None) if reads else functools.cache(partial(choose, None)))

    def bind(self, schema: Schema) -> Iterable[Part]:
        cameras = cameras_of(schema, pick(schema, self.keys, PICTURE_KINDS if self.keys else ["image", "depth"]))
        warps = {c.picture.key: self._planned_warp(c.picture) for c in cameras}
        moving = [camera for camera in cameras if not self._stays(camera, warps[camera.picture.key])]
        check_followers(schema, moving)
        if not moving and not self.emit:
            yield Note(f"this changes nothing in {listing(warps)}.", about_storage=True)
        yield from self._notes_on_loose_pictures(schema, moving)
        for camera in cameras if self.emit or self.clip_boxes else moving:
            yield from self._bind_camera(schema, camera, warps[camera.picture.key], moves=camera in moving)

    def _planned_warp(self, picture: Field) -> Warp | None:
        try:
            return self._checked_warp(picture.size, None) if picture.size else None
        except DataError as error:
            raise UsageError(error.message, field=picture.key) from None

    def _checked_warp(self, size: Size, rng: np.random.Generator | None) -> Warp:
        if not min(size):
            raise DataError(f"the picture is {describe_shape(size)}, so has no pixels. Check the camera.")
        warp = self.warp(size, rng)
        check_pixel_limit(warp.after)
        return warp

    def _stays(self, camera: Camera, warp: Warp | None) -> bool:
        same_size = all(f.size in (None, camera.picture.size) for f in camera.followers if f.is_picture)
        return warp is not None and warp.is_identity and same_size and not self.is_random

    def _notes_on_loose_pictures(self, schema: Schema, cameras: Sequence[Camera]) -> Iterable[Note]:
        moved = {camera.picture.key for camera in cameras}
        images = [camera.picture for camera in cameras if camera.picture.kind == "image"]
        for field in schema.values():
            if field.key in moved and field.camera not in (None, field.key):
                yield Note(f"{field.key!r} no longer lines up with its camera {field.camera!r}, which stays.")
            if like := next((c.picture for c in cameras if looks_attached(field, c.picture)), None):
                yield Note(
                    f"{field.key!r} is {field.describe()} and stays as it is, though {like.key!r} moves. "
                    f"If it should follow, give its kind under `fields:`, with `channels_first` or `shape` if need be."
                )
            loose = field.kind in ("depth", "mask") and field.camera is None
            twin = next((image for image in images if loose and image.size == field.size), None)
            if twin and (self.is_random or field.key not in moved):
                yield Note(
                    f"{field.key!r} is attached to no camera, so it does not follow {twin.key!r}. "
                    f"If it should, add `fields: {{{field.key}: {{camera: {twin.key}}}}}`."
                )

    def _bind_camera(self, schema: Schema, camera: Camera, warp: Warp | None, moves: bool) -> Iterable[Part]:
        picture = camera.picture
        size = warp.after if warp else self.fixed_size()
        chosen = scratch(picture.key, (10,))
        yield from self.notes(camera, warp)
        measured = scratch(f"size of {picture.key}", (2,), "int64")
        if picture.size is None:
            yield Compute(measured, [picture], partial(_sizes, picture), takes="columns")
        yield self.choose_warp(picture, measured, chosen)
        fills = self.leaves_fill() and not (warp and self.stays_upright() and not any(warp.margins))
        if picture.has_fill and "pixel_mask" in self.emit and pixel_mask_key(picture.key) not in schema:
            yield Note(
                f"an earlier step has padded or turned {picture.key!r}, and the pixel mask counts that fill as real. "
                "Give `emit` to that step: the mask follows the later ones."
            )
        changed = {field.key: field for field in (picture, *camera.followers)}
        for field in (picture, *camera.followers) if moves else ():
            if field.kind in ("intrinsics", "boxes", "points"):
                new = field if field.dtype.startswith("float") else field.replace(dtype="float32")
                forward = backward = partial(_follow_coordinates, field=new)
                bound = math.inf if field.kind == "boxes" and not self.stays_upright() else 1e-3
            else:
                new = with_fitting_encoding(field.with_size(size))
                new = new.replace(camera=None, has_fill=field.has_fill or fills) if field is picture else new
                how, fill = self.filter_for(field), _checked_fill(self.fill_for(field), field)
                forward = partial(_follow_picture, field=field, how=how, fill=fill, fuse=not self.is_random)
                backward = partial(_follow_picture, field=field, how=how, fill=Fill(), fuse=True)
                bound = 0 if self.keeps_every_pixel() else math.inf
            changed[field.key] = new
            bound = math.inf if self.clip_boxes and (field.rows or field.kind == "boxes") else bound
            yield Warping(new, [field, chosen], partial(_forwards, forward), takes="lazy")
            yield Undo(
                Warping(field, [new, chosen], partial(_backwards, backward), takes="lazy", is_inverse=True), bound
            )
        if self.clip_boxes:
            yield from clip_boxes(schema.with_fields(changed.values()), list(changed), chosen)
        yield from self._emitted(schema, changed[picture.key], chosen)

    def _emitted(self, schema: Schema, picture: Field, chosen: Field) -> Iterable[Part]:
        key = picture.key
        added: list[tuple[Field, Any]] = []
        if "margins" in self.emit:
            added.append((Field(f"{key}_margins", dtype="int64", shape=(4,)), lambda warp: warp.margins))
        if "sizes" in self.emit:
            added.append((Field(f"{key}_original_size", dtype="int64", shape=(2,)), lambda warp: warp.before))
            added.append((Field(f"{key}_size", dtype="int64", shape=(2,)), lambda warp: warp.after))
        # One that an earlier step made is attached to the camera, and has followed it already.
        if "pixel_mask" in self.emit and pixel_mask_key(key) not in schema:
            shape = picture.size or (None, None)
            mask = Field(pixel_mask_key(key), dtype="bool", shape=shape, encoding="zlib", camera=key)
            added.append((mask, _real_pixels))
        for field, read_off in added:
            require_unused(schema, field.key)
            yield Compute(field, [chosen], lambda array, read_off=read_off: read_off(load_warp(array)))
            yield Undo(Move(drop=[field.key]))


def size_of(element: Array | Lazy, field: Field) -> Size:
    height, width = element.shape[-2:] if field.channels_first else element.shape[:2]
    return height, width


def _sizes(picture: Field, values: Array) -> Array:
    """One size for each frame, however many pictures its window holds."""
    windows = (elements(values[frame : frame + 1], picture) for frame in range(len(values)))
    return box(next((size_of(one, picture) for one in window if one is not None), None) for window in windows)


def load_warp(array: Array) -> Warp:
    return _cached_warp(np.asarray(array, np.float64).tobytes())


@functools.lru_cache(maxsize=256)
def _cached_warp(data: bytes) -> Warp:
    return Warp.from_array(np.frombuffer(data))


def _forwards(follow: Any, element: Any, warp: Array) -> Any:
    return follow(element, load_warp(warp))


def _backwards(follow: Any, element: Any, warp: Array) -> Any:
    return follow(element, load_warp(warp).inverse)


def _follow_picture(element: Array | Lazy, warp: Warp, *, field: Field, how: Filter, fill: Fill, fuse: bool) -> Any:
    if size_of(element, field) != warp.before:
        raise DataError(
            f"it is {describe_shape(size_of(element, field))}, but its camera's grid is "
            f"{describe_shape(warp.before)} here. If it has a grid of its own, add "
            f"`fields: {{{field.key}: {{camera: null}}}}`."
        )
    if not field.channels_first or len(field.shape) == 2:
        return warp_picture(element, warp, how, fill, fuse=fuse)

    def move_planes(planes: Array) -> Array:
        moved: Array = resolve(warp_picture(np.moveaxis(planes, 0, -1), warp, how, fill, fuse=False))
        return np.moveaxis(moved, -1, 0)

    return element.warped(warp, move_planes) if isinstance(element, OutlinedMasks) else move_planes(resolve(element))


def _follow_coordinates(element: Array, warp: Warp, *, field: Field) -> Array:
    values = resolve(element)
    if field.kind == "intrinsics":
        moved = warp.intrinsics(values, field.origin)
    elif field.kind == "boxes":
        moved = warp.boxes(values)
    else:
        moved = warp.points(values)
        if field.names and values.shape[-2:] == (len(field.names), 3):
            # A key point of visibility 0 has no position to move.
            moved = np.where(values[..., 2:] == 0, values, moved)
        if field.names and warp.determinant < 0 and values.shape[-2:-1] == (len(field.names),):
            moved = moved[..., _mirrored_order(field.names), :]
    return moved.astype(values.dtype if values.dtype.kind == "f" else field.dtype)


@functools.cache
def _mirrored_order(names: tuple[str, ...]) -> list[int]:
    """Pairs are spelt as `left_eye`, `LEye`, `l_eye` or `eye_l`."""
    other = {"left": "right", "right": "left", "l": "r", "r": "l"}
    split = (re.findall(r"[A-Z]{2,}(?![a-z])|[A-Z]?[a-z]+|[A-Z]|\d+", name) for name in names)
    words = [[word.lower() for word in own] for own in split]
    twins = [[other.get(word, word) for word in own] for own in words]
    return [words.index(twin) if twin in words and twin != words[i] else i for i, twin in enumerate(twins)]


def _real_pixels(warp: Warp) -> Array:
    real: Array = resolve(warp_picture(np.ones(warp.before, bool), warp, NEAREST, Fill(), fuse=False))
    return real


def _checked_fill(fill: Fill, field: Field) -> Fill:
    values = np.asarray(fill.value, np.float64)
    with np.errstate(invalid="ignore"):
        fits = field.dtype.startswith("float") or np.array_equal(values.astype(field.dtype), values)
    if not fits or (values.ndim and (len(field.shape) == 2 or field.channels not in (None, values.size))):
        raise UsageError(f"{field.key!r} is {field.describe()}, which cannot be filled with {fill.value}.")
    return fill
