"""From files and stored pixels to what a model reads."""

from __future__ import annotations

import math
from collections.abc import Iterable
from functools import lru_cache, partial
from typing import Annotated, Any, Literal

import numpy as np
from pydantic import AfterValidator, BeforeValidator, PositiveFloat, model_validator
from pydantic import Field as Limits

from refold.data.errors import DataError, UsageError
from refold.data.field import Field
from refold.data.kinds import attach_cameras
from refold.data.schema import Schema
from refold.data.storage import Location
from refold.data.values import Array, Lazy
from refold.media.codecs import with_fitting_encoding
from refold.media.photographs import WHITE, Photograph
from refold.media.resample import to_dtype
from refold.transforms.base import FieldTransform, Transform, pick, transform
from refold.transforms.declare import numeric_dtype
from refold.transforms.ops import Compute, Move, Part, Undo
from refold.transforms.options import Keys, option

_OneOrMany = BeforeValidator(lambda given: (given,) if isinstance(given, int | float) else given)
SHIFTED = "shifted"
"""The unit of an image whose black is not 0."""
Byte = Annotated[int, Limits(ge=0, le=255)]


@transform("to_float")
class ToFloat(FieldTransform):
    """Turn integer images into floats: into a range, or standardised by a mean and a deviation.

    The inverse rounds back to the integers, exactly.

    Example:
        to_float: {range: [-1, 1], channels_first: true}
    """

    range: tuple[float, float] = option((0, 1), "Where black and white go.")
    mean: Annotated[tuple[float, ...], _OneOrMany] | None = option(None, "On a scale of 0 to 1; one, or one a channel.")
    std: Annotated[tuple[PositiveFloat, ...], _OneOrMany] | None = option(None, "Goes with `mean`.")
    channels_first: bool = option(False, "Give (channels, height, width).")

    kinds = ("image",)

    @model_validator(mode="after")
    def _one_way(self) -> ToFloat:
        if (self.mean is None) != (self.std is None) or (self.mean and self.range != (0, 1)):
            raise ValueError("give either `range`, or both `mean` and `std`")
        if self.range[0] == self.range[1]:
            raise ValueError("the two ends of `range` must differ")
        return self

    def output(self, field: Field) -> Field:
        if field.dtype not in ("uint8", "uint16") or field.channels_first:
            raise UsageError(f"{field.key!r} is {field.describe()}, and the step takes uint8 or uint16, channels last.")
        for numbers in (self.mean, self.std):
            if numbers and len(numbers) != 1 and field.channels not in (None, len(numbers)):
                raise UsageError(
                    f"{field.key!r} has {field.channels} channels, but `mean` and `std` have {len(numbers)}."
                )
        shape = (field.channels, *field.shape[:2]) if self.channels_first else field.shape
        return field.replace(
            dtype="float32",
            shape=shape,
            channels_first=self.channels_first,
            encoding=None,
            unit=SHIFTED if self.mean or self.range[0] else None,
        )

    def _line(self, field: Field) -> tuple[Array, Array]:
        """The divisor and the offset, for each channel or for all."""
        return _line(self.range, self.mean, self.std, field.dtype)

    def forward(self, value: Array, field: Field) -> Array:
        divisor, offset = self._line(field)
        if self.channels_first:
            planes = np.moveaxis(np.atleast_3d(value), 2, 0)
            result: Array = np.divide(planes, divisor[:, None, None], dtype=np.float32, order="C")
            result += offset[:, None, None]
            return result
        # numpy is slow along an axis of three, so the numbers are repeated along a whole row.
        if len(divisor) > 1:
            divisor, offset = np.tile(divisor, value.shape[1]), np.tile(offset, value.shape[1])
        result = np.divide(value.reshape(len(value), -1), divisor, dtype=np.float32)
        result += offset
        return result.reshape(value.shape)

    def backward(self, value: Array, field: Field) -> Array:
        divisor, offset = self._line(field)
        pixels = np.moveaxis(value, 0, 2) if self.channels_first else np.atleast_3d(value)
        restored = to_dtype((pixels.astype(np.float64) - offset) * divisor, np.dtype(field.dtype))
        return restored[..., 0] if len(field.shape) == 2 else restored


@lru_cache(maxsize=64)
def _line(ends: tuple[float, float], mean: Any, std: Any, dtype: str) -> tuple[Array, Array]:
    spread = np.array(std or [1 / (ends[1] - ends[0])])
    offset = -np.array(mean) / spread if mean else np.array([ends[0]])
    divisor, offset = np.broadcast_arrays(spread * np.iinfo(dtype).max, offset)
    return divisor.astype(np.float32), offset.astype(np.float32)


@transform("load_image")
class LoadImage(Transform):
    """Turn the path of an image file into its RGB pixels. It has no inverse.

    The picture is turned as its EXIF orientation says. Grey, palette and CMYK become RGB.

    Example:
        load_image: {keys: [image]}
    """

    keys: Keys = option(about="The fields that hold paths.")
    root: str | None = option(None, "A folder that the paths are relative to, and may not leave.")
    background: tuple[Byte, Byte, Byte] = option(WHITE, "What shows through transparent pixels.")

    def bind(self, schema: Schema) -> Iterable[Part]:
        loaded = schema
        for field in pick(schema, self.keys, ["text"]):
            if field.shape:
                raise UsageError(f"{field.key!r} is {field.describe()}, and the step takes one path a frame.")
            image = Field(field.key, "image", "uint8", (None, None, 3), "png", window=field.window)
            yield Compute(image, [field], partial(self._load, image))
            loaded = loaded.with_fields([image])
        # Only now is there a camera for loose boxes and intrinsics to belong to.
        yield Move([(key, field) for key, field in attach_cameras(loaded).items() if field != loaded[key]])

    def _load(self, image: Field, path: str) -> Lazy:
        file = Location.of(path) if self.root is None else Location.of(self.root) / path
        if file.info() is None or file.is_folder():
            raise DataError(f"there is no file at {file}. Mend the path, or give the option `root`.")
        return Photograph(file.read(), image.key, self.background, name=path).as_element(image)


_METRES = {"m": 1.0, "cm": 0.01, "mm": 0.001}
Unit = Literal["m", "cm", "mm"] | PositiveFloat


@transform("convert_depth")
class ConvertDepth(Transform):
    """Change the unit of depth. 0 means no reading: it stays 0, and no real reading is rounded to it.

    In an integer dtype NaN and infinity become 0. The inverse is exact up to the coarser of the two steps.

    Example:
        convert_depth: {from: mm, to: m}
    """

    keys: Keys | None = option(None, "Names or globs. By default, every depth field.")
    source: Unit | None = option(
        None, "The present unit, or its size in metres. By default, the field's.", alias="from"
    )
    to: Unit = option(about="The new unit, or its size in metres.")
    dtype: Annotated[str, AfterValidator(numeric_dtype)] | None = option(
        None, "By default float32 for metres, and uint16 otherwise."
    )

    def bind(self, schema: Schema) -> Iterable[Part]:
        for field in pick(schema, self.keys, ["depth"]):
            stated = None if field.unit is None else _in_metres(field.unit, field)
            source = stated if self.source is None else _in_metres(self.source, field)
            if source is None or stated not in (None, source):
                known = "is not known" if source is None else f"is {field.unit}, not {self.source}"
                raise UsageError(f"the unit of {field.key!r} {known}. Say it once, in `from` or under `fields:`.")
            factor = source / _in_metres(self.to, field)
            dtype = self.dtype or ("float32" if self.to in ("m", 1) else "uint16")
            changed = with_fitting_encoding(field.replace(dtype=dtype, unit=str(self.to)))
            to_floats, from_small_integers = "float" in dtype, field.dtype in ("uint8", "uint16", "int16")
            exact = from_small_integers and (dtype in ("float32", "float64") or (factor % 1 == 0 and not to_floats))
            yield Compute(changed, [field], partial(_rescale, factor=factor, dtype=dtype))
            backward = Compute(field, [changed], partial(_rescale, factor=1 / factor, dtype=field.dtype, clip=True))
            yield Undo(backward, 0 if exact else math.inf if to_floats else max(1 / factor, 1.0 * from_small_integers))


def _in_metres(unit: Any, field: Field) -> float:
    try:
        return _METRES.get(unit) or float(unit)
    except ValueError:
        raise UsageError(f"{field.key!r} has the unit {unit!r}. Use m, cm, mm, or a size in metres.") from None


def _rescale(depth: Array, factor: float, dtype: str, clip: bool = False) -> Array:
    scaled = depth.astype(np.float64) * factor
    if "float" in dtype:
        return scaled.astype(dtype)
    scaled[~np.isfinite(scaled)] = 0
    limits = np.iinfo(dtype)
    if not clip and scaled.size and (scaled.max() > limits.max + 0.5 or scaled.min() < limits.min):
        worst = depth.flat[scaled.argmax() if scaled.max() > limits.max else scaled.argmin()]
        raise DataError(f"the depth {worst} is out of range for {dtype} in the new unit. Choose another `dtype`.")
    # A very near reading must not round to "no reading".
    return to_dtype(np.where((scaled > 0) & (scaled < 1), 1, scaled), np.dtype(dtype))
