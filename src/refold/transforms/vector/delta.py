"""Actions relative to the robot's current state."""

from __future__ import annotations

import math
from collections.abc import Iterable
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np
from pydantic import PrivateAttr, StrictBool, model_validator

from refold.data.field import Field, dimension_name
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
from refold.transforms.vector.pairing import pair_beside_poses, pair_by_name, pairing_notes
from refold.transforms.vector.poses import how_to_declare
from refold.transforms.vector.relative_poses import Frame, RelativePoses, pair_poses, pose_notes, previous_steps


class _Pairs(NamedTuple):
    own: Array
    """The dimensions that are subtracted one by one."""
    theirs: Array
    """The state's for each."""
    angles: Array
    """Which of them wrap."""
    poses: RelativePoses
    treated: Array
    """A flag for each of the field's dimensions, those of poses among them."""
    read: Array
    """The state's dimensions that are used."""


@transform("delta")
class Delta(OnDimensions):
    """Subtract the current state from an action, or from every step of a chunk of actions.

    With `frame`, each pose or rotation that the field declares becomes the motion from the state's part of the same
    name, and keeps its form. The inverse adds the state that `apply` saw, to any number of steps. It is exact but
    for rounding, and a wrapped angle comes back within `angle_range`.

    Example:
        delta: {keys: [action], state: observation/state, skip: [-1]}
    """

    state: str | None = option(None, "The field to subtract. By default the one whose role is `state`.")
    state_dims: Dims | None = option(
        None,
        "The state's dimension for each treated one outside poses. By default, that of the same name, or else number.",
    )
    state_step: int | None = option(None, "Which step of a windowed state to subtract. By default, the present frame.")
    wrap: StrictBool | tuple[StrictBool, ...] | Dims = option(
        False, "The angles, whose difference goes the short way round: true for all, a mask, or their numbers or names."
    )
    angle_range: tuple[float, float] = option((-math.pi, math.pi), "One turn, such as [0, 360].")
    frame: Frame | None = option(None, "Whose axes a pose's motion is given along. By default, all is subtracted.")
    stepwise: bool = option(
        False, "After `window`: each step is relative to the one before, and the first to the state."
    )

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
        if self.state_dims is not None or self.frame or all(agree):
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
        fields = self.fields(schema)
        for side in (fields, [state]) if self.frame else ():
            if not any(part.form for field in side for part in field.parts):
                raise UsageError(f"`frame` is for poses, and {side[0].key!r} declares none. {how_to_declare(side[0])}")
        for field in fields:
            if self.stepwise and (not field.window or len(field.shape) > 1):
                raise UsageError(f"`stepwise` takes a chunk of vectors. Put a `window` on {field.key!r} before it.")
            if field.key == state.key and not field.window:
                raise UsageError(f"{field.key!r} less itself is 0. Leave it out of `keys`.")
            pairs = cache(partial(self._pairs, field, state))
            if (width := width_of(field)) and (state_width := width_of(state)):
                own, theirs, *_ = pairs(width, state_width)  # Wrong options fail here, in the plan.
                is_stated = self.state_dims is not None or self.frame is not None
                yield from pairing_notes(field, own, state, theirs, is_stated=is_stated)
                yield from pose_notes(field, own, self.frame)
            relative = float_field(field)
            shift = partial(self._shift, pairs, state)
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

    def _pairs(self, field: Field, state: Field, width: int, state_width: int) -> _Pairs:
        for each, found in ((field, width), (state, state_width)) if self.frame else ():
            if found < (stop := max((part.span[1] for part in each.parts), default=0)):
                raise DataError(f"{each.key!r} has {found} dimensions, but its parts take {stop}. Pass them all.")
        treated = self.treated(field, width)
        poses = list(pair_poses(field, treated, state)) if self.frame else []
        own = np.setdiff1d(np.flatnonzero(treated), [dim for part, _ in poses for dim in part.dims])
        dims = self.state_dims
        if dims is None and poses:
            dims = pair_beside_poses(field, width, own, state, state_width)
        elif dims is None and not self._ignores_names:
            dims = pair_by_name(field, own, state)
        theirs = own if dims is None else np.array(positions(dims, state, state_width), int)
        if len(theirs) != len(own):
            each_one = "one for each treated dimension" + (" outside poses" if poses else "")
            raise UsageError(f"`state_dims` has {len(theirs)} entries. Give {len(own)}: {each_one}.")
        unsaid = dims is None and self.chosen(field, width) is None
        if (theirs >= state_width).any() or (unsaid and width != state_width):
            raise UsageError(
                f"{field.key!r} has {width} dimensions and {state.key!r} has {state_width}. "
                "Say which go together, with `mask` or `state_dims`."
            )
        angles = np.full(width, self.wrap) if isinstance(self.wrap, bool) else flags(self.wrap, field, width)
        if not isinstance(self.wrap, bool) and angles.sum() != angles[own].sum():
            raise UsageError(f"`wrap` names a dimension of {field.key!r} that is not treated. Remove it from there.")
        read = np.array([*theirs, *(dim for _, part in poses for dim in part.dims)], int)
        return _Pairs(own, theirs, angles[own], RelativePoses(poses, self.frame, self.stepwise), treated, read)

    def _shift(self, pairs: Any, of: Field, sign: int, output: Field, values: Array, state: Array) -> Array:
        """Subtract the state, or with a `sign` of 1 add it. `pairs` is `_pairs`, short of the two widths."""
        vectors = as_vectors(values, output).astype(np.float64)
        own, theirs, angles, poses, treated, read = pairs(vectors.shape[-1], state.shape[-1])
        require_finite(output, vectors, treated)
        if not (finite := np.isfinite(state.take(read, -1))).all():
            dim = dimension_name(of, int(read[np.argwhere(~finite)[0, -1]]))
            raise DataError(f"its state {of.key!r} holds NaN or infinity in dimension {dim}. Fix it where it is made.")
        if self.stepwise and vectors.ndim < 3:
            if vectors.ndim < 2:
                raise DataError("a step of its chunk is absent, or of another length. Leave such frames out.")
            vectors = vectors[:, None]  # A lone step is the first.
        state = state.reshape(state.shape[:-1] + (1,) * (vectors.ndim - state.ndim) + state.shape[-1:])
        poses.shift(vectors, state, sign)
        if len(own):
            vectors[..., own] = self._shifted(vectors[..., own], state[..., theirs], sign, angles)
        return restore(vectors, output).reshape(np.shape(values))

    def _shifted(self, numbers: Array, offset: Array, sign: int, angles: Array) -> Array:
        if self.stepwise and sign > 0:
            numbers = numbers.cumsum(-2)
        elif self.stepwise:
            offset = previous_steps(numbers, offset, axis=-2)
        shifted: Array = numbers + sign * offset
        if not angles.any():
            return shifted
        low, high = self.angle_range
        turn = high - low
        start = low if sign > 0 else -turn / 2
        # Pi in float32 lies just past pi. It should not come back a whole turn away.
        inside = np.abs(shifted - start - turn / 2) <= turn * (0.5 + 1e-7) if sign > 0 else np.False_
        return np.where(angles & ~inside, (shifted - start) % turn + start, shifted)
