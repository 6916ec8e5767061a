"""One map between pixel grids, and how pictures, points, boxes and intrinsics follow it."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal, NamedTuple

import numpy as np

from refold.data.field import Size
from refold.data.values import Array, Lazy, resolve
from refold.media.resample import Box, Filter, can_resample_rgbx, resample, resample_rgbx, to_dtype

PadMode = Literal["constant", "reflect", "replicate", "circular"]
_NUMPY_PAD_MODES: dict[str, Any] = {"reflect": "reflect", "replicate": "edge", "circular": "wrap"}


class Fill(NamedTuple):
    """What the parts of the new grid that the picture does not reach are filled with."""

    mode: PadMode = "constant"
    value: float | tuple[float, ...] = 0


@dataclass(frozen=True)
class Warp:
    """Sends the point (x, y) of a `before` grid to (a x + b y + c, d x + e y + f) on an `after` grid.

    Coordinates are measured from the top-left corner, so the first pixel spans 0 to 1.
    """

    before: Size
    after: Size
    a: float = 1
    b: float = 0
    c: float = 0
    d: float = 0
    e: float = 1
    f: float = 0

    @classmethod
    def placing(cls, before: Size, after: Size, source: Box | None = None, target: Box | None = None) -> Warp:
        """The map that stretches `source` over `target`. Each is its whole grid by default."""
        source = source or Box(0, 0, before[1], before[0])
        target = target or Box(0, 0, after[1], after[0])
        a = (target.right - target.left) / (source.right - source.left)
        e = (target.bottom - target.top) / (source.bottom - source.top)
        return cls(before, after, a, 0, target.left - a * source.left, 0, e, target.top - e * source.top)

    def to_array(self) -> Array:
        return np.array([*self.before, *self.after, self.a, self.b, self.c, self.d, self.e, self.f], np.float64)

    @classmethod
    def from_array(cls, array: Array) -> Warp:
        height, width, new_height, new_width, *coefficients = array.tolist()
        return cls((int(height), int(width)), (int(new_height), int(new_width)), *coefficients)

    @property
    def matrix(self) -> Array:
        return np.array([[self.a, self.b, self.c], [self.d, self.e, self.f], [0, 0, 1]], np.float64)

    @property
    def determinant(self) -> float:
        """The factor by which areas grow. It is negative for a mirror image."""
        return self.a * self.e - self.b * self.d

    @property
    def is_identity(self) -> bool:
        return self.after == self.before and (self.a, self.b, self.c, self.d, self.e, self.f) == (1, 0, 0, 0, 1, 0)

    @property
    def is_upright(self) -> bool:
        """Whether edges stay parallel to the grid's, as they do unless the turn is oblique."""
        return self.b == self.d == 0 or self.a == self.e == 0

    @property
    def only_moves_pixels(self) -> bool:
        keeps_scale = abs(_snap(self.a + self.b)) == 1 == abs(_snap(self.d + self.e))
        return keeps_scale and self.is_upright and _snap(self.c) % 1 == 0 == _snap(self.f) % 1

    def then(self, later: Warp) -> Warp:
        return Warp(self.before, later.after, *(later.matrix @ self.matrix)[:2].ravel().tolist())

    @cached_property
    def inverse(self) -> Warp:
        determinant = self.determinant
        a, b, d, e = self.e / determinant, -self.b / determinant, -self.d / determinant, self.a / determinant
        return Warp(self.after, self.before, a, b, -a * self.c - b * self.f, d, e, -d * self.c - e * self.f)

    @cached_property
    def reach(self) -> Box:
        """The part of the new grid that the old one covers, for an upright map."""
        height, width = self.before
        left, right = sorted((_snap(self.c), _snap(self.a * width + self.b * height + self.c)))
        top, bottom = sorted((_snap(self.f), _snap(self.d * width + self.e * height + self.f)))
        return Box(max(left, 0), max(top, 0), min(right, self.after[1]), min(bottom, self.after[0]))

    @cached_property
    def margins(self) -> tuple[int, int, int, int]:
        """How many pixels of fill an upright map leaves at the left, right, top and bottom."""
        left, top, right, bottom = [math.floor(side + 0.5) for side in self.reach]
        return left, self.after[1] - right, top, self.after[0] - bottom

    @cached_property
    def inner(self) -> Warp:
        """The same map, onto only the part of the new grid that lies inside the margins."""
        left, right, top, bottom = self.margins
        size = (self.after[0] - top - bottom, self.after[1] - left - right)
        return Warp(self.before, size, self.a, self.b, self.c - left, self.d, self.e, self.f - top)

    def points(self, points: Array) -> Array:
        """Map (..., 2) points. Further columns, such as a key point's visibility, are kept."""
        moved = np.array(points, np.float64)
        moved[..., :2] = moved[..., :2] @ self.matrix[:2, :2].T + (self.c, self.f)
        return moved

    def boxes(self, boxes: Array) -> Array:
        """The smallest upright boxes around the mapped (..., 4) ones. Further columns are kept."""
        moved = np.array(boxes, np.float64)
        corners = self.points(moved[..., [[0, 1], [2, 1], [0, 3], [2, 3]]])
        moved[..., :2], moved[..., 2:4] = corners.min(axis=-2), corners.max(axis=-2)
        return moved

    def intrinsics(self, projection: Array, origin: str) -> Array:
        """Map a 3x3 or 3x4 projection, whose (0, 0) is the first pixel's `center` or `corner`."""
        matrix = self.matrix
        if origin == "center":
            matrix[:2, 2] += (matrix[:2, :2].sum(axis=1) - 1) / 2
        result: Array = matrix @ projection
        return result


def _snap(number: float) -> float:
    """Take out the rounding error that composing and inverting maps leaves on a whole number."""
    whole = round(number)
    return whole if abs(number - whole) < 1e-7 else number


def warp_picture(picture: Array | Lazy, warp: Warp, how: Filter, fill: Fill, *, fuse: bool) -> Array | Lazy:
    """Move an (H, W) or (H, W, C) picture to the new grid.

    With `fuse` the work may be put off, so that a following map joins this one in a single resampling.
    """
    if warp.is_identity:
        return picture
    if not warp.is_upright:
        return _turn(resolve(picture), warp, how, fill)
    inner = warp.inner if any(warp.margins) else warp
    if min(inner.after) <= 0:
        return _pad(resolve(picture)[:0, :0], (0, warp.after[1], 0, warp.after[0]), Fill(value=fill.value))
    pending = picture.then(inner, how) if fuse and isinstance(picture, _Pending) else _Pending(picture, inner, how)
    moved = pending if inner.after == warp.after else _Padded(pending, warp, fill)
    return moved if fuse else moved.array()


class _Pending(Lazy):
    """A picture with an upright map still to be applied, which fills the whole of its new grid."""

    def __init__(self, source: Array | Lazy, warp: Warp, how: Filter) -> None:
        self.source = source
        self.warp = warp
        self.how = how

    @property
    def shape(self) -> tuple[int, ...]:
        return (*self.warp.after, *self.source.shape[2:])

    def then(self, later: Warp, how: Filter) -> _Pending:
        if later.only_moves_pixels:
            return _Pending(self.source, self.warp.then(later), self.how)
        if self.warp.only_moves_pixels or how != self.how:
            return _Pending(self, later, how)
        # What a crop has discarded must stay out of the later filter's reach.
        seen = self.warp.inverse.reach
        left, top = math.floor(seen.left), math.floor(seen.top)
        source = resolve(self.source)[top : math.ceil(seen.bottom), left : math.ceil(seen.right)]
        uncrop = Warp((source.shape[0], source.shape[1]), self.warp.before, c=left, f=top)
        return _Pending(source, uncrop.then(self.warp).then(later), how)

    def compute(self) -> Array:
        source, warp = resolve(self.source), self.warp
        if warp.a == 0:
            source = source.swapaxes(0, 1)
            warp = Warp(warp.before[::-1], warp.after, warp.b, 0, warp.c, 0, warp.d, warp.f)
        box = warp.inverse.reach
        if warp.only_moves_pixels:
            moved = source[int(box.top) : int(box.bottom), int(box.left) : int(box.right)]
        else:
            moved = resample(np.atleast_3d(source), box, warp.after, self.how).reshape(self.shape)
        result: Array = moved[:: 1 if warp.e > 0 else -1, :: 1 if warp.a > 0 else -1]
        return result


class _Padded(Lazy):
    """A pending picture, and the fill that goes in the margins of the map that it is the inner part of."""

    def __init__(self, picture: _Pending, warp: Warp, fill: Fill) -> None:
        self.picture = picture
        self.warp = warp
        self.fill = fill

    @property
    def shape(self) -> tuple[int, ...]:
        return (*self.warp.after, *self.picture.shape[2:])

    def compute(self) -> Array:
        return _pad(self.picture.compute(), self.warp.margins, self.fill)


def resolve_together(cells: Iterable[Any]) -> None:
    """Work out at once the pictures that gain from it, so that `resolve` finds them done."""
    lazy = {id(cell): cell for cell in cells if isinstance(cell, _Pending | _Padded)}
    waiting = [cell for cell in lazy.values() if cell._array is None]
    if len(waiting) > 1 and (together := resolve_as_rgbx(waiting)) is not None:
        # Channel by channel is several times as fast as copying `together[..., :3]`.
        colours = np.stack([together[..., channel] for channel in range(3)], axis=-1)
        for picture, pixels in zip(waiting, colours, strict=True):
            picture._array = pixels


def resolve_as_rgbx(pictures: Sequence[Any] | Array) -> Array | None:
    """Undecoded colour pictures that await one and the same resampling, as (N, H, W, 4). None for any others.

    The colours are those that `resolve` gives. The fourth byte means nothing.
    """
    first = pictures[0] if len(pictures) else None
    if isinstance(first, _Padded):
        return _padded_as_rgbx(pictures, first.warp, first.fill)
    if not isinstance(first, _Pending) or not can_resample_rgbx(first.how):
        return None
    warp, decoders = first.warp, []
    if warp.a <= 0 or warp.e <= 0 or warp.only_moves_pixels:
        return None
    for picture in pictures:
        alike = isinstance(picture, _Pending) and picture.warp is warp and picture.how == first.how
        decoder = picture.source.rgbx_decoder() if alike and isinstance(picture.source, Lazy) else None
        if decoder is None:
            return None
        decoders.append(decoder)
    return resample_rgbx(decoders, warp.before, warp.inverse.reach, warp.after, first.how)


def _padded_as_rgbx(pictures: Sequence[Any] | Array, warp: Warp, fill: Fill) -> Array | None:
    alike = all(isinstance(one, _Padded) and one.warp is warp and one.fill == fill for one in pictures)
    inner = resolve_as_rgbx([one.picture for one in pictures]) if alike and fill.mode == "constant" else None
    if inner is None:
        return None
    colour = np.zeros(4, np.uint8)
    colour[:3] = np.full(3, fill.value, np.uint8)
    # As one number for each pixel, which numpy repeats far sooner than four.
    padded = np.full((len(inner), *warp.after, 1), colour.view(np.uint32)).view(np.uint8)
    left, _, top, _ = warp.margins
    padded[:, top : top + inner.shape[1], left : left + inner.shape[2]] = inner
    return padded


def _pad(picture: Array, margins: tuple[int, int, int, int], fill: Fill) -> Array:
    left, right, top, bottom = margins
    if fill.mode != "constant":
        widths = [(top, bottom), (left, right), (0, 0)][: picture.ndim]
        return np.pad(picture, widths, _NUMPY_PAD_MODES[fill.mode])
    height, width, *channels = picture.shape
    padded = np.full((top + height + bottom, left + width + right, *channels), fill.value, picture.dtype)
    padded[top : top + height, left : left + width] = picture
    return padded


def _turn(picture: Array, warp: Warp, how: Filter, fill: Fill) -> Array:
    from PIL import Image

    back = warp.inverse
    height, width = warp.before

    def sample(plane: Array, resampling: Image.Resampling, outside: int = 0) -> Array:
        coefficients = (back.a, back.b, back.c, back.d, back.e, back.f)
        image = Image.fromarray(np.ascontiguousarray(plane))
        return np.asarray(
            image.transform(warp.after[::-1], Image.Transform.AFFINE, coefficients, resampling, fillcolor=outside)
        )

    # Pillow picks positions and numpy fetches the values, so that every dtype keeps all its bits.
    positions = np.arange(height * width, dtype=np.int32).reshape(height, width)
    nearest = sample(positions, Image.Resampling.NEAREST, outside=-1)
    if how.interpolation == "nearest":
        turned = picture.reshape(height * width, *picture.shape[2:])[nearest]
    else:
        smooth = how.interpolation in ("bicubic", "lanczos3")
        resampling = Image.Resampling.BICUBIC if smooth else Image.Resampling.BILINEAR
        if picture.dtype == np.uint8 and picture.shape[2:] == (3,):
            turned = sample(picture, resampling).copy()
        else:
            planes = np.moveaxis(np.atleast_3d(picture), 2, 0).astype(np.float32)
            blended = np.stack([sample(plane, resampling) for plane in planes], axis=2)
            turned = to_dtype(blended, picture.dtype).reshape(*warp.after, *picture.shape[2:])
    turned[nearest < 0] = fill.value
    return turned
