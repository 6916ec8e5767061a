"""Turn a gripper's commands to open and to close into the state that they leave it in."""

from __future__ import annotations

import math
from collections.abc import Iterable
from functools import partial
from typing import Any

import numpy as np
from pydantic import FiniteFloat

from refold.data.field import Field
from refold.data.schema import Schema
from refold.data.values import Array
from refold.errors import DataError, UsageError
from refold.transforms.across_frames import AcrossFrames
from refold.transforms.base import transform
from refold.transforms.ops import Compute, Part, Undo
from refold.transforms.options import option
from refold.transforms.vector.dimensions import OnDimensions, as_vectors, require_finite, restore, width_of


@transform("absolute_gripper")
class AbsoluteGripper(OnDimensions):
    """Replace a gripper's relative commands by its state, 1 for open and 0 for closed, as Octo and OpenVLA do.

    A positive command closes it, a negative one opens it, and one near 0 leaves it. Before the first command it is in
    the opposite state, and with none it is open. The inverse gives the command for a state: -1 above 0.5, or else 1.

    Example:
        absolute_gripper: {keys: [action], dims: [-1]}
    """

    changes_units = True

    threshold: FiniteFloat = option(0.1, "A value no further than this from 0 is no command.", ge=0)

    def bind(self, schema: Schema) -> Iterable[Part]:
        for field in self.fields(schema):
            if np.dtype(field.dtype).kind in "bu":
                raise UsageError(f"{field.key!r} is {field.dtype}, so it holds no command to open. Use `binarize`.")
            if (width := width_of(field) or 1) > 1 and self.chosen(field, width) is None:
                raise UsageError(f"{field.key!r} has {width} dimensions. Say which is the gripper, as in `dims: [-1]`.")
            absolute = field.replace(unit=None)
            yield AcrossFrames(absolute, [field], partial(self._states, field))
            yield Undo(Compute(field, [absolute], partial(self._commands, field), takes="arrays"), math.inf)

    def _states(self, field: Field, values: Array | list[Any]) -> Array:
        if isinstance(values, list):
            raise DataError("it is absent, or of another length, in some frames. Leave those episodes out.")
        vectors = as_vectors(values, field)
        treated = self.treated(field, vectors.shape[-1])
        require_finite(field, vectors, treated, np.arange(len(vectors)))
        # In the values' own precision, where a stored 0.1 equals the threshold of 0.1.
        is_command = np.abs(vectors) > np.array(self.threshold, field.dtype if "float" in field.dtype else float)
        opens = is_command & (vectors < 0)
        frames = np.arange(len(vectors)).reshape(-1, *[1] * (vectors.ndim - 1))
        latest = np.maximum.accumulate(np.where(is_command, frames, -1))
        at_first = ~np.take_along_axis(opens, is_command.argmax(axis=0)[None], axis=0)
        is_open = np.where(latest < 0, at_first, np.take_along_axis(opens, latest, axis=0))
        return np.where(treated, is_open, vectors).astype(field.dtype).reshape(np.shape(values))

    def _commands(self, field: Field, values: Array) -> Array:
        vectors = as_vectors(values, field)
        treated = self.treated(field, vectors.shape[-1])
        require_finite(field, vectors, treated)
        return restore(np.where(treated, np.where(vectors > 0.5, -1, 1), vectors), field).reshape(np.shape(values))
