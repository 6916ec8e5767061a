"""Steps that move a camera's frame without scaling it: pad, crop, flip and rotate."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Annotated, Literal

import numpy as np
from pydantic import BeforeValidator, NonNegativeInt, model_validator

from refold.data.field import Field, Size, describe_shape
from refold.data.values import Array, box
from refold.errors import DataError
from refold.media.resample import Box, Filter
from refold.media.warp import Fill, PadMode, Warp
from refold.transforms.base import transform
from refold.transforms.image.geometry import NEAREST, Geometric
from refold.transforms.image.resize import Align, Filling, place
from refold.transforms.ops import Compute
from refold.transforms.options import ImageSize, option

Axis = Literal["horizontal", "vertical"]


@transform("pad")
class Pad(Filling):
    """Put each camera's picture on a larger canvas. The inverse is exact.

    Without `size`, a batch of unequal pictures shares the canvas that its largest needs.

    Example:
        pad: {multiple_of: 32, mode: reflect, emit: [pixel_mask]}
    """

    size: ImageSize | None = option(None, "[height, width] of the canvas.")
    square: bool = option(False, "A square as large as the longest side.")
    multiple_of: int = option(32, "Without `size` or `square`, round each side up to a multiple of this.", ge=1)
    align: Annotated[Align, BeforeValidator(lambda name: str(name).replace("-", "_").replace(" ", "_"))] = option(
        "center", "Where the picture lies. An odd pixel goes to the bottom or right."
    )
    mode: PadMode = option("constant", "How images are continued.")
    depth_mode: PadMode = option("constant", "How depth is continued.")

    def keeps_every_pixel(self) -> bool:
        return True

    @model_validator(mode="after")
    def _options_agree(self) -> Pad:
        if self.size and self.square:
            raise ValueError("give `size` or `square`, not both")
        for prefix, mode, value in (("", self.mode, self.value), ("depth_", self.depth_mode, self.depth_value)):
            if mode != "constant" and np.any(value):
                raise ValueError(f"`{prefix}value` has no use with `{prefix}mode: {mode}`. Remove one of them")
        return self

    def fixed_size(self) -> Size | None:
        return self.size

    def leaves_fill(self) -> bool:
        return True

    def fill_for(self, field: Field) -> Fill:
        modes = {"image": self.mode, "depth": self.depth_mode}
        return Fill(modes.get(field.kind, "constant"), super().fill_for(field).value)

    def warp(self, size: Size, rng: np.random.Generator | None) -> Warp:
        return self._onto(size, self._canvas([size]))

    def choose_warp(self, picture: Field, size: Field, into: Field) -> Compute:
        if self.size or picture.size:
            return super().choose_warp(picture, size, into)

        def share_a_canvas(sizes: Array) -> Array:
            canvas = self._canvas([own for own in sizes if own] or [(0, 0)])
            return box(self._onto(own, canvas).to_array() if own else None for own in sizes)

        return Compute(into, [size], share_a_canvas, takes="columns", scope="batch")

    def _canvas(self, sizes: Sequence[Size]) -> Size:
        height, width = (max(sides) for sides in zip(*sizes, strict=True))
        if self.square:
            return max(height, width), max(height, width)
        return self.size or (height + -height % self.multiple_of, width + -width % self.multiple_of)

    def _onto(self, size: Size, canvas: Size) -> Warp:
        if size[0] > canvas[0] or size[1] > canvas[1]:
            raise DataError(
                f"the picture is {describe_shape(size)}, larger than the canvas {describe_shape(canvas)}. "
                "Choose a larger `size`, or use `resize` with `fit: pad`."
            )
        return Warp.placing(size, canvas, target=place(size, canvas, self.align))


@transform("crop")
class Crop(Geometric):
    """Cut a rectangle of whole pixels out of each camera's picture. Give one of `size`, `box` and `area`.

    The inverse is exact for coordinates, and fills what was cut away with 0.

    Example:
        crop: {area: 0.9}
    """

    size: ImageSize | None = option(None, "[height, width], centred.")
    box: tuple[NonNegativeInt, NonNegativeInt, NonNegativeInt, NonNegativeInt] | None = option(
        None, "[x1, y1, x2, y2]."
    )
    area: float | None = option(None, "The fraction of the area to keep, centred, at the same aspect.", gt=0, le=1)

    @model_validator(mode="after")
    def _one_rectangle(self) -> Crop:
        if [self.size, self.box, self.area].count(None) != 2:
            raise ValueError("give exactly one of `size`, `box` and `area`")
        if self.box and (self.box[2] <= self.box[0] or self.box[3] <= self.box[1]):
            raise ValueError("`box` is [x1, y1, x2, y2], with x2 above x1 and y2 above y1")
        return self

    def fixed_size(self) -> Size | None:
        return (self.box[3] - self.box[1], self.box[2] - self.box[0]) if self.box else self.size

    def warp(self, size: Size, rng: np.random.Generator | None) -> Warp:
        scale = math.sqrt(self.area or 1)
        after = self.fixed_size() or (max(1, round(size[0] * scale)), max(1, round(size[1] * scale)))
        kept = Box(*self.box) if self.box else place(after, size)
        if min(kept) < 0 or kept.bottom > size[0] or kept.right > size[1]:
            raise DataError(
                f"the crop reaches outside the picture, which is {describe_shape(size)}. Crop less, or `pad` first."
            )
        return Warp.placing(size, after, source=kept)


def mirror(size: Size, axis: Axis) -> Warp:
    return Warp(size, size, a=-1, c=size[1]) if axis == "horizontal" else Warp(size, size, e=-1, f=size[0])


@transform("flip")
class Flip(Geometric):
    """Mirror each camera's picture. Named key points swap left and right. The inverse is exact.

    Example:
        flip: {axis: horizontal}
    """

    axis: Axis = option("horizontal", "`horizontal` swaps left and right, `vertical` top and bottom.")

    def keeps_every_pixel(self) -> bool:
        return True

    def warp(self, size: Size, rng: np.random.Generator | None) -> Warp:
        return mirror(size, self.axis)


def turn(size: Size, degrees: float, *, expand: bool) -> Warp:
    """Anticlockwise about the centre, onto the same canvas or one that holds the whole picture."""
    height, width = size
    cos, sin = math.cos(math.radians(degrees)), math.sin(math.radians(degrees))
    if degrees % 90 == 0:
        cos, sin = round(cos), round(sin)
    extents = (abs(cos) * height + abs(sin) * width, abs(cos) * width + abs(sin) * height)
    after = (math.ceil(extents[0]), math.ceil(extents[1])) if expand else size
    c = (after[1] - cos * width - sin * height) / 2
    f = (after[0] + sin * width - cos * height) / 2
    return Warp(size, after, cos, sin, c, -sin, cos, f)


class Turning(Filling):
    interpolation: Literal["bilinear", "bicubic", "nearest"] = option("bilinear", "The filter for images.")

    def filter_for(self, field: Field) -> Filter:
        return Filter(self.interpolation) if field.kind == "image" else NEAREST


@transform("rotate")
class Rotate(Turning):
    """Turn each camera's picture about its centre. Quarter turns keep every pixel, and invert exactly.

    After an oblique turn a box is the upright one around its turned corners, so inverting it gives a larger box.

    Example:
        rotate: {degrees: 180}
    """

    degrees: float = option(about="Anticlockwise.", allow_inf_nan=False)
    expand: bool = option(False, "For an oblique turn, grow the canvas so that the corners stay.")

    def keeps_every_pixel(self) -> bool:
        return self.stays_upright()

    def stays_upright(self) -> bool:
        return self.degrees % 90 == 0

    def warp(self, size: Size, rng: np.random.Generator | None) -> Warp:
        return turn(size, self.degrees, expand=self.expand or self.degrees % 90 == 0)
