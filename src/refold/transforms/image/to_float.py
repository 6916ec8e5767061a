"""From stored pixels to the floats that a model reads."""

from __future__ import annotations

from functools import lru_cache
from typing import Annotated, Any

import numpy as np
from pydantic import BeforeValidator, PositiveFloat, model_validator

from refold.data.field import Field
from refold.data.values import Array
from refold.errors import UsageError
from refold.media.resample import to_dtype
from refold.transforms.base import FieldTransform, transform
from refold.transforms.options import option

_OneOrMany = BeforeValidator(lambda given: (given,) if isinstance(given, int | float) else given)
SHIFTED = "shifted"
"""The unit of an image whose black is not 0."""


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

    def forward(self, value: Array, field: Field) -> Array:
        divisor, offset = _divisor_and_offset(self.range, self.mean, self.std, field.dtype)
        if self.channels_first:
            # Integers are quicker to reorder than floats.
            result: Array = np.ascontiguousarray(np.atleast_3d(value).transpose(2, 0, 1)).astype(np.float32)
            rows, divisor, offset = result.reshape(len(result), -1), divisor[:, None], offset[:, None]
        else:
            result = value.astype(np.float32, order="C")
            rows = result.reshape(len(result), -1)
            # numpy is slow along an axis of three, so the numbers are repeated along a whole row.
            if len(divisor) > 1:
                divisor, offset = np.tile(divisor, value.shape[1]), np.tile(offset, value.shape[1])
        rows /= divisor
        if self.mean or self.range[0]:
            rows += offset
        return result

    def backward(self, value: Array, field: Field) -> Array:
        divisor, offset = _divisor_and_offset(self.range, self.mean, self.std, field.dtype)
        pixels = np.moveaxis(value, 0, 2) if self.channels_first else np.atleast_3d(value)
        restored = to_dtype((pixels.astype(np.float64) - offset) * divisor, np.dtype(field.dtype))
        return restored[..., 0] if len(field.shape) == 2 else restored


@lru_cache(maxsize=64)
def _divisor_and_offset(ends: tuple[float, float], mean: Any, std: Any, dtype: str) -> tuple[Array, Array]:
    """For each channel, or for all."""
    spread = np.array(std or [1 / (ends[1] - ends[0])])
    offset = -np.array(mean) / spread if mean else np.array([ends[0]])
    divisor, offset = np.broadcast_arrays(spread * np.iinfo(dtype).max, offset)
    return divisor.astype(np.float32), offset.astype(np.float32)
