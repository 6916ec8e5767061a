"""Change the size of a camera's pictures."""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import Literal

import numpy as np

from refold.data.field import Field, Size
from refold.media.resample import Box, Filter, Interpolation
from refold.media.warp import Fill, Warp
from refold.transforms.base import transform
from refold.transforms.image.cameras import Camera
from refold.transforms.image.geometry import NEAREST, Geometric
from refold.transforms.ops import Note
from refold.transforms.options import ImageSize, option

Align = Literal["center", "top_left", "top_right", "bottom_left", "bottom_right"]


def place(inner: Size, outer: Size, align: Align = "center") -> Box:
    """Where a rectangle of size `inner` lies on `outer`. An odd pixel is left at the bottom or right."""
    spare_height, spare_width = outer[0] - inner[0], outer[1] - inner[1]
    top = spare_height if "bottom" in align else int(spare_height / 2) if align == "center" else 0
    left = spare_width if "right" in align else int(spare_width / 2) if align == "center" else 0
    return Box(left, top, left + inner[1], top + inner[0])


class Resampling(Geometric):
    """The options of steps that change the scale."""

    interpolation: Interpolation = option("lanczos3", "The filter for images. `overlap` is OpenCV's INTER_AREA.")
    antialias: bool = option(True, "Widen the filter when shrinking, so that fine patterns average out.")
    precise: bool = option(
        False, "Round bytes once, as TensorFlow does, and not after each axis. Slower, and truer at saturated edges."
    )
    depth_interpolation: Interpolation = option("nearest", "The filter for depth. Any other blends across edges.")
    depth_rounding: Literal["nearest", "truncate"] = option("nearest", "How blended depth returns to integers.")

    def filter_for(self, field: Field) -> Filter:
        if field.kind == "image":
            return Filter(self.interpolation, self.antialias, precise=self.precise)
        if field.kind == "depth":
            return Filter(self.depth_interpolation, self.antialias, self.depth_rounding == "truncate")
        return NEAREST


class Filling(Geometric):
    """The options of steps that leave parts of the new grid uncovered."""

    value: float | tuple[float, ...] = option(0, "The fill for images: a number, or one for each channel.")
    depth_value: float = option(0, "The fill for depth.")
    mask_value: int = option(0, "The fill for masks.")

    def fill_for(self, field: Field) -> Fill:
        values = {"image": self.value, "depth": self.depth_value, "mask": self.mask_value}
        return Fill(value=values.get(field.kind, 0))


@transform("resize")
class Resize(Filling, Resampling):
    """Bring each camera to a size. Depth, masks, intrinsics, boxes and points follow.

    The inverse is exact for coordinates, and resamples pictures back.

    Example:
        resize: {size: [224, 224], fit: pad}
    """

    size: ImageSize = option(about="[height, width].")
    fit: Literal["outside", "stretch", "pad", "cover", "contain"] = option(
        "stretch",
        "All but `stretch` keep the aspect: `pad` fills the rest, `cover` crops. `contain` and `outside` scale "
        "as those two do, and neither fill nor crop.",
    )
    upscale: bool | None = option(
        None,
        "If false, no side is ever enlarged: such a picture is left alone, or only padded. Unless it is true, "
        "enlarging a dataset's pictures gives a warning.",
    )
    align: Align = option("center", "Where the picture lies, for `pad` and `cover`.")
    size_rounding: Literal["nearest", "down"] = option("nearest", "For the side that the aspect decides.")

    def fixed_size(self) -> Size | None:
        return (
            self.size if self.fit == "pad" or (self.upscale is not False and self.fit in ("stretch", "cover")) else None
        )

    def leaves_fill(self) -> bool:
        return self.fit == "pad"

    def warp(self, size: Size, rng: np.random.Generator | None) -> Warp:
        scaled = self._scaled(size)
        if self.upscale is False and (scaled[0] > size[0] or scaled[1] > size[1]):
            if self.fit != "pad":
                return Warp(size, size)
            scaled = size
        after = scaled if self.fit in ("contain", "outside") else self.size
        return Warp.placing(size, after, target=place(scaled, after, self.align))

    def _scaled(self, size: Size) -> Size:
        if self.fit == "stretch":
            return self.size
        covers = self.fit in ("cover", "outside")
        choose = min if covers else max
        shrink = choose(size[0] / self.size[0], size[1] / self.size[1])
        nudge = 0.5 if self.size_rounding == "nearest" else 0
        least = self.size if covers else (1, 1)
        height, width = (max(low, math.floor(side / shrink + nudge)) for side, low in zip(size, least, strict=True))
        return height, width

    def notes(self, camera: Camera, warp: Warp | None) -> Iterable[Note]:
        if warp and not self.upscale and max(warp.a, warp.e) > 1:
            before = "x".join(map(str, warp.before))
            text = f"{camera.picture.key!r} is enlarged from {before}. `upscale: false` would not."
            yield Note(text, about_storage=True, cause="enlarged")
