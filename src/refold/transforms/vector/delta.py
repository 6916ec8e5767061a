"""Actions relative to the robot's current state."""

from __future__ import annotations

import math
from collections.abc import Iterable
from functools import cache, partial
from typing import Any

import numpy as np
from pydantic import PrivateAttr, StrictBool, model_validator

from refold.data.field import Field
from refold.data.schema import Schema
from refold.data.values import Array, dense
from refold.errors import DataError, UsageError
from refold.transforms.base import require_numbers, transform
from refold.transforms.ops import Compute, Part, Undo, scratch
from refold.transforms.options import option
from refold.transforms.vector.dimensions import (
    Dims,
    OnDimensions,
    as_vectors,
    flags,
    float_field,
    positions,
    require_finite,
    restore,
    width_of,
)
from refold.transforms.vector.pairing import pair_by_name, pairing_notes


@transform("delta")
class Delta(OnDimensions):
    """Subtract the current state from an action, or from every step of a chunk of actions.

    The inverse adds the state that `apply` saw, to any number of steps. It is exact but for rounding, and a
    wrapped angle comes back within `angle_range`.

    Example:
        delta: {keys: [action], state: observation/state, skip: [-1]}
    """

    state: str | None = option(None, "The field to subtract. By default the one whose role is `state`.")
    state_dims: Dims | None = option(
        None, "The state's dimension for each treated one. By default, that of the same name, or else number."
    )
    state_step: int | None = option(None, "Which step of a windowed state to subtract. By default, the present frame.")
    wrap: StrictBool | tuple[StrictBool, ...] | Dims = option(
        False, "The angles, whose difference goes the short way round: true for all, a mask, or their numbers or names."
    )
    angle_range: tuple[float, float] = option((-math.pi, math.pi), "One turn, such as [0, 360].")

    changes_units = True
    _ignores_names: bool = PrivateAttr(False)

    @model_validator(mode="after")
    def _rising_range(self) -> Any:
        if not 0 < self.angle_range[1] - self.angle_range[0] < math.inf:
            raise ValueError("`angle_range` takes two rising numbers")
        return self

    def as_first_released(self, schema: Schema) -> Delta:
        """The step as the first release ran it, which paired by position. It is this one if names change nothing."""
        state = self._state_in(schema)
        fields = self.fields(schema)
        treated = {field: np.flatnonzero(self.treated(field, width)) for field in fields if (width := width_of(field))}
        agree = (pair_by_name(field, own, state) in (None, tuple(own)) for field, own in treated.items())
        if self.state_dims is not None or all(agree):
            return self
        dims = sorted({tuple(own.tolist()) for own in treated.values()})
        if len(dims) == 1 and len(treated) == len(fields):  # A recipe can say that, and then matches.
            return self.model_copy(update={"state_dims": dims[0]})
        step = self.model_copy()
        step._ignores_names = True
        return step

    def identity(self) -> Any:
        return ["by position", self.to_dict()] if self._ignores_names else self.to_dict()

    def _state_in(self, schema: Schema) -> Field:
        return schema[self.state] if self.state else schema.only("state", "state: KEY")

    def bind(self, schema: Schema) -> Iterable[Part]:
        state = self._state_in(schema)
        require_numbers(state)
        if len(state.shape) > 1:
            raise UsageError(
                f"the state {state.key!r} is {state.describe()}, not a vector. If its first axes are time, "
                f"add `fields: {{{state.key}: {{shape: [{state.shape[-1]}]}}}}`."
            )
        if self.state_step is None and -1 in state.ahead:
            raise UsageError(
                f"the window on {state.key!r} ends before the present frame. Give it `future: 1`, or set `state_step`."
            )
        if self.state_step is not None and not all(-steps <= self.state_step < steps for steps in state.window):
            raise UsageError(f"{state.key!r} is {state.describe()}, and has no step {self.state_step}. Choose another.")
        current = scratch(state.key, (None,))
        yield Compute(current, [state], partial(self._current, state), takes="columns")
        for field in self.fields(schema):
            if field.key == state.key and not field.window:
                raise UsageError(f"{field.key!r} less itself is 0. Leave it out of `keys`.")
            pairs = cache(partial(self._pairs, field, state))
            if (width := width_of(field)) and (state_width := width_of(state)):
                own, theirs, _ = pairs(width, state_width)  # Wrong options fail here, in the plan.
                yield from pairing_notes(field, own, state, theirs, is_stated=self.state_dims is not None)
            relative = float_field(field)
            shift = partial(self._shift, pairs, state.key)
            yield Compute(relative, [field, current], partial(shift, -1, relative), takes="arrays")
            # Rounding grows with the values, of which no size is known here.
            absolute = Compute(field, [relative, current], partial(shift, 1, field), takes="arrays")
            yield Undo(absolute, math.inf, one_frame=True)

    def _current(self, state: Field, values: Array) -> Array:
        stacked = dense(values, state)
        if stacked is None:
            raise DataError("the state is absent, or of another length, in some frames. Leave those out.")
        vectors = as_vectors(stacked, state)
        ahead = iter(state.ahead)
        while vectors.ndim > 2:
            vectors = vectors[:, -1 - next(ahead, 0) if self.state_step is None else self.state_step]
        return vectors.astype(np.float64)

    def _pairs(self, field: Field, state: Field, width: int, state_width: int) -> tuple[Array, Array, Array]:
        """The treated dimensions, the state's for each, and which of them are angles."""
        own = np.flatnonzero(self.treated(field, width))
        by_name = self.state_dims is None and not self._ignores_names
        dims = pair_by_name(field, own, state) if by_name else self.state_dims
        theirs = own if dims is None else np.array(positions(dims, state, state_width), int)
        if len(theirs) != len(own):
            raise UsageError(
                f"`state_dims` has {len(theirs)} entries. Give {len(own)}: one for each treated dimension."
            )
        unsaid = dims is None and self.chosen(field, width) is None
        if (theirs >= state_width).any() or (unsaid and width != state_width):
            raise UsageError(
                f"{field.key!r} has {width} dimensions and {state.key!r} has {state_width}. "
                "Say which go together, with `mask` or `state_dims`."
            )
        if isinstance(self.wrap, bool):
            return own, theirs, np.full(len(own), self.wrap)
        angles = flags(self.wrap, field, width)
        if angles.sum() != angles[own].sum():
            raise UsageError(f"`wrap` names a dimension of {field.key!r} that is not treated. Remove it from there.")
        return own, theirs, angles[own]

    def _shift(self, pairs: Any, state_key: str, sign: int, output: Field, values: Array, state: Array) -> Array:
        """Subtract the state, or with a `sign` of 1 add it. `pairs` is `_pairs`, short of the two widths."""
        vectors = as_vectors(values, output).astype(np.float64)
        own, theirs, angles = pairs(vectors.shape[-1], state.shape[-1])
        require_finite(vectors, np.bincount(own, minlength=vectors.shape[-1]) > 0)
        offset = state[..., theirs]
        if not np.isfinite(offset).all():
            raise DataError(f"its state {state_key!r} holds NaN or infinity. Fix it where it is made.")
        offset = offset.reshape(offset.shape[:-1] + (1,) * (vectors.ndim - offset.ndim) + offset.shape[-1:])
        shifted = vectors[..., own] + sign * offset
        if angles.any():
            low, high = self.angle_range
            turn = high - low
            start = low if sign > 0 else -turn / 2
            # Pi in float32 lies just past pi. It should not come back a whole turn away.
            inside = np.abs(shifted - start - turn / 2) <= turn * (0.5 + 1e-7) if sign > 0 else np.False_
            shifted = np.where(angles & ~inside, (shifted - start) % turn + start, shifted)
        vectors[..., own] = shifted
        return restore(vectors, output).reshape(np.shape(values))
