"""Turn a gripper's opening into open or closed."""

from __future__ import annotations

from collections.abc import Iterable
from functools import partial
from typing import Any, Literal

import numpy as np
from pydantic import FiniteFloat, model_validator

from refold.data.field import Field
from refold.data.schema import Schema
from refold.data.values import Array
from refold.errors import DataError
from refold.transforms.across_frames import AcrossFrames
from refold.transforms.base import transform
from refold.transforms.ops import Compute, Part
from refold.transforms.options import option
from refold.transforms.vector.dimensions import OnDimensions, as_vectors, require_finite


@transform("binarize")
class Binarize(OnDimensions):
    """Replace values by 0 or 1, by a threshold or by the next settled state.

    With `settled`, a value within `between` takes the state that the episode reaches next. If it reaches none,
    those frames all take the episode's last value as it is, as in OpenVLA. There is no inverse.

    Example:
        binarize: {keys: [action], dims: [-1]}
    """

    method: Literal["threshold", "settled"] = option("threshold", "How a value is decided.")
    threshold: FiniteFloat = option(0.5, "A value above it gives 1.")
    between: tuple[float, float] = option((0.05, 0.95), "For `settled`: below the first is 0, above the second is 1.")
    flip: bool = option(False, "Swap 0 and 1 in the result, for a dataset where high means closed.")

    @model_validator(mode="after")
    def _options_agree(self) -> Any:
        has_unused = self.threshold != 0.5 if self.method == "settled" else self.between != (0.05, 0.95)
        if has_unused:
            raise ValueError("`threshold` goes with `method: threshold`, and `between` with `method: settled`")
        if not self.between[0] <= self.between[1]:
            raise ValueError("`between` takes two rising numbers")
        return self

    @property
    def is_idempotent(self) -> bool:
        return not self.flip and 0 <= self.threshold < 1

    def bind(self, schema: Schema) -> Iterable[Part]:
        for field in self.fields(schema):
            if self.method == "settled":
                yield AcrossFrames(field, [field], partial(self._decide, field))
            else:
                yield Compute(field, [field], partial(self._decide, field), takes="arrays")

    def _decide(self, field: Field, values: Array | list[Any]) -> Array:
        if isinstance(values, list):
            raise DataError("it is absent, or of another length, in some frames. Use `method: threshold`.")
        vectors = as_vectors(values, field)
        treated = self.treated(field, vectors.shape[-1])
        require_finite(field, vectors, treated, np.arange(len(vectors)) if self.method == "settled" else None)
        # In the values' own precision, where a stored 0.95 equals the limit of 0.95.
        low, high, threshold = np.array(
            [*self.between, self.threshold], field.dtype if "float" in field.dtype else float
        )
        decided: Array = vectors > threshold
        if self.method == "settled":
            is_open = vectors > high
            settled = is_open | (vectors < low)
            frames = np.arange(len(vectors)).reshape(-1, *[1] * (vectors.ndim - 1))
            following = np.minimum.accumulate(np.where(settled, frames, len(vectors) - 1)[::-1])[::-1]
            decided = np.take_along_axis(np.where(settled, is_open, vectors), following, axis=0)
        decided = 1 - decided if self.flip else decided
        return np.where(treated, decided, vectors).astype(field.dtype).reshape(np.shape(values))
