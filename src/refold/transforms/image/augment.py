"""Random steps. A camera gets one set of parameters for a sample, so all frames of a window change alike."""

from __future__ import annotations

import math
from collections.abc import Iterable
from functools import cache, partial
from typing import Annotated, Any, ClassVar

import numpy as np
from pydantic import AfterValidator, BeforeValidator, PositiveFloat, model_validator

from refold.data.field import Field, Size, describe_shape
from refold.data.schema import Schema
from refold.data.values import Array
from refold.errors import DataError, UsageError, listing
from refold.media.colour import Jitter, jitter
from refold.media.resample import Box
from refold.media.warp import Warp
from refold.transforms.base import Transform, pick, transform
from refold.transforms.image.canvas import Axis, Turning, mirror, turn
from refold.transforms.image.geometry import Geometric
from refold.transforms.image.resize import Resampling
from refold.transforms.image.to_float import SHIFTED
from refold.transforms.ops import Compute, Note, Part
from refold.transforms.options import ImageSize, Keys, option


def _ordered(ends: tuple[float, float]) -> tuple[float, float]:
    if not ends[0] <= ends[1]:
        raise ValueError("expected [low, high]")
    return ends


def _around(centre: float, least: float = -math.inf) -> BeforeValidator:
    """A single number means that far to either side."""
    return BeforeValidator(lambda x: (max(least, centre - x), centre + x) if isinstance(x, int | float) else x)


_Twice = BeforeValidator(lambda given: (given, given) if isinstance(given, int | float) else given)
PositiveRange = Annotated[tuple[PositiveFloat, PositiveFloat], _Twice, AfterValidator(_ordered)]
Factors = Annotated[tuple[float, float], _around(1, least=0), AfterValidator(_ordered)]
Offsets = Annotated[tuple[float, float], _around(0), AfterValidator(_ordered)]


def _uniform(rng: np.random.Generator, *ranges: tuple[float, float]) -> list[float]:
    """What `rng.uniform` gives for each range in turn, in one call."""
    shares = rng.random(len(ranges)).tolist()
    return [low + (high - low) * share for (low, high), share in zip(ranges, shares, strict=True)]


@cache
def _logarithms(ends: tuple[float, float]) -> tuple[float, float]:
    low, high = np.log(ends).tolist()
    return low, high


@transform("random_resized_crop")
class RandomResizedCrop(Resampling):
    """Crop a random rectangle, and resize it. In evaluation mode it is the centre crop of the mean scale.

    The rectangle need not lie on whole pixels. The inverse is exact for coordinates.

    Example:
        random_resized_crop: {size: [224, 224], scale: [0.8, 1.0], ratio: [0.9, 1.1]}
    """

    size: ImageSize | None = option(None, "[height, width]. By default, the picture's own.")
    scale: PositiveRange = option((0.8, 1.0), "The fraction of the area to keep: [low, high].")
    ratio: PositiveRange = option((1.0, 1.0), "The rectangle's aspect, as a multiple of the picture's.")

    is_random: ClassVar[bool] = True

    @model_validator(mode="after")
    def _scale_is_a_fraction(self) -> RandomResizedCrop:
        if self.scale[1] > 1:
            raise ValueError("`scale` is a fraction of the area, so at most 1")
        return self

    def fixed_size(self) -> Size | None:
        return self.size

    def warp(self, size: Size, rng: np.random.Generator | None) -> Warp:
        scale, ratio, across, down = sum(self.scale) / 2, 1.0, 0.5, 0.5
        if rng is not None:
            scale, ratio, across, down = _uniform(rng, self.scale, _logarithms(self.ratio), (0, 1), (0, 1))
            ratio = math.exp(ratio)
        # An aspect at which this much area would not fit gives way, so that the area is as chosen.
        ratio = min(max(ratio, scale), 1 / scale)
        height, width = size[0] * math.sqrt(scale / ratio), size[1] * math.sqrt(scale * ratio)
        left, top = across * (size[1] - width), down * (size[0] - height)
        return Warp.placing(size, self.size or size, source=Box(left, top, left + width, top + height))


@transform("random_crop")
class RandomCrop(Geometric):
    """Cut a rectangle of whole pixels from a random place. In evaluation mode it is the centre.

    The inverse is exact for coordinates, and fills what was cut away with 0.

    Example:
        random_crop: {fraction: 0.95}
    """

    size: ImageSize | None = option(None, "[height, width].")
    fraction: float | None = option(
        None, "In place of `size`: how much of each side to keep, rounded down.", gt=0, le=1
    )

    is_random: ClassVar[bool] = True

    @model_validator(mode="after")
    def _one_way(self) -> RandomCrop:
        if (self.size is None) == (self.fraction is None):
            raise ValueError("give either `size` or `fraction`")
        return self

    def fixed_size(self) -> Size | None:
        return self.size

    def warp(self, size: Size, rng: np.random.Generator | None) -> Warp:
        height, width = self.size or (max(1, int(side * (self.fraction or 1))) for side in size)
        spare = (size[0] - height, size[1] - width)
        if min(spare) < 0:
            raise DataError(f"it is {describe_shape(size)}, which is smaller than the crop. Resize or pad it first.")
        top, left = (room // 2 if rng is None else int(rng.integers(room + 1)) for room in spare)
        return Warp(size, (height, width), c=-left, f=-top)


@transform("random_flip")
class RandomFlip(Geometric):
    """Mirror a camera's picture, or leave it. In evaluation mode it does nothing. The inverse is exact.

    It does not mirror the robot's action, so the plan warns if there is one.

    Example:
        random_flip: {probability: 0.5}
    """

    axis: Axis = option("horizontal", "`horizontal` swaps left and right, `vertical` top and bottom.")
    probability: float = option(0.5, "The chance of a flip.", ge=0, le=1, validation_alias="p")

    is_random: ClassVar[bool] = True

    def keeps_every_pixel(self) -> bool:
        return True

    def warp(self, size: Size, rng: np.random.Generator | None) -> Warp:
        return mirror(size, self.axis) if rng is not None and rng.random() < self.probability else Warp(size, size)

    def bind(self, schema: Schema) -> Iterable[Part]:
        if actions := [field.key for field in schema.with_role("action")]:
            yield Note(f"the image is mirrored but the action ({listing(actions)}) is not, so they will disagree.")
        yield from super().bind(schema)


@transform("random_rotate")
class RandomRotate(Turning):
    """Turn a camera's picture by a random angle, keeping its size. In evaluation mode it does nothing.

    The inverse is as for `rotate`.

    Example:
        random_rotate: {degrees: 5}
    """

    degrees: Offsets = option(about="[low, high], anticlockwise. One number means that far either way.")

    is_random: ClassVar[bool] = True

    def stays_upright(self) -> bool:
        return False

    def warp(self, size: Size, rng: np.random.Generator | None) -> Warp:
        return Warp(size, size) if rng is None else turn(size, rng.uniform(*self.degrees), expand=False)


@transform("color_jitter")
class ColorJitter(Transform):
    """Vary brightness, contrast, saturation and hue. In evaluation mode it does nothing. It has no inverse.

    Each option is [low, high], or one number for that far to either side of no change. Integer images saturate
    at their limits; float images are not clipped.

    Example:
        color_jitter: {brightness: 0.2, contrast: 0.2, saturation: 0.2, hue: 0.05}
    """

    keys: Keys | None = option(None, "Names or globs. By default, every image.")
    brightness: Factors = option((1, 1), "A factor on every value.")
    contrast: Factors = option((1, 1), "A factor on the distance from the picture's mean grey.")
    saturation: Factors = option((1, 1), "A factor on the distance from each pixel's grey.")
    hue: Offsets = option((0, 0), "A turn around the grey axis, where 1 is a full circle.")

    def bind(self, schema: Schema) -> Iterable[Part]:
        if (self.brightness, self.contrast, self.saturation, self.hue) == ((1, 1), (1, 1), (1, 1), (0, 0)):
            raise UsageError("this would change nothing. Give `brightness`, `contrast`, `saturation` or `hue`.")
        for field in pick(schema, self.keys, ["image"]):
            if field.unit == SHIFTED:
                raise UsageError(f"black is no longer 0 in {field.key!r}. Move this step before `to_float`.")
            yield Compute(field, [field], partial(self._vary, field), takes="lazy", draws=field.camera or field.key)

    def _vary(self, field: Field, rng: np.random.Generator | None, image: Any) -> Array | Any:
        if rng is None:
            return image
        chosen = Jitter(*_uniform(rng, self.brightness, self.contrast, self.saturation, self.hue))
        return jitter(image, chosen, channels_first=field.channels_first)
