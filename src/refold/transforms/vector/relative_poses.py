"""Poses relative to a state's, in the tool's frame or the base's, and back."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Literal

import numpy as np

from refold.data.field import Field
from refold.data.parts import VectorPart
from refold.data.values import Array
from refold.errors import UsageError, listing
from refold.rotations import from_quaternions, inverse, multiply, rotate, shortest
from refold.transforms.ops import Note
from refold.transforms.vector.poses import blocks, how_to_declare, in_pairs, require_not_normalized

Frame = Literal["tool", "base"]


def pair_poses(field: Field, treated: Array, state: Field) -> Iterator[tuple[VectorPart, VectorPart]]:
    """Each treated pose or rotation of the field, with the state's of the same name."""
    theirs = {part.name: part for part in state.parts if part.form}
    for part in field.parts:
        if not part.form or not treated[part.dims].any():
            continue
        if not treated[part.dims].all():
            raise UsageError(
                f"only some of the part {part.name!r} of {field.key!r} is chosen. Take all of it, or none."
            )
        if part.name not in theirs:
            remedy = f"It has {listing(theirs)}. Give both the same name." if theirs else how_to_declare(state)
            raise UsageError(f"the state {state.key!r} has no pose or rotation called {part.name!r}. {remedy}")
        if part.pose and not theirs[part.name].pose:
            raise UsageError(f"{part.name!r} has no position in the state {state.key!r}. Declare it there as a `pose`.")
        require_not_normalized(field, part)
        require_not_normalized(state, theirs[part.name])
        yield part, theirs[part.name]


def pose_notes(field: Field, subtracted: Array, frame: Frame | None) -> Iterator[Note]:
    """Warn where dimensions that are subtracted one by one seem to belong to a pose."""
    parts = [part for part in field.parts if np.isin(part.rotation_dims or part.dims, subtracted).any()]
    if names := [repr(part.name) for part in parts if part.form]:
        yield Note(
            f"the rotation in {listing(names)} of {field.key!r} is subtracted number by number, which does not give "
            "the turn between two rotations. Add `frame: tool` or `frame: base` for that."
        )
    triples = [repr(part.name) for part in parts if len(part.dims) == 3]
    if frame == "tool" and triples and any(part.rotation for part in field.parts):
        yield Note(
            f"{listing(triples)} of {field.key!r} is subtracted, and so stays in the base's frame. If it is the tool's "
            "position, declare it and the rotation after it as one part, with `pose`."
        )


class RelativePoses:
    """Poses of a vector, each paired with a state's."""

    def __init__(self, pairs: Sequence[tuple[VectorPart, VectorPart]], frame: Frame | None, stepwise: bool) -> None:
        self._pairs, self._in_tool_frame, self._stepwise = in_pairs(pairs), frame == "tool", stepwise

    def shift(self, vectors: Array, state: Array, sign: int) -> None:
        """Make the vectors' poses relative, or with a `sign` of 1 absolute, in place. The state has as many axes."""
        for block in blocks(vectors) if self._pairs else ():
            # Transposed, the dimensions come first, and then the steps of a chunk.
            dimensions = np.ascontiguousarray(vectors[block].T)
            (self._add if sign > 0 else self._subtract)(dimensions, (state[block] if len(state) > 1 else state).T)
            vectors[block] = dimensions.T

    def _subtract(self, dimensions: Array, state: Array) -> None:
        for own, theirs in self._pairs:
            rotations, origin = own.read(dimensions), theirs.read(state, "the state's part")
            back = inverse(self._previous(rotations, origin))
            own.write(dimensions, from_quaternions(shortest(self._compose(back, rotations)), own.form))
            if own.positions.size:
                positions = dimensions.take(own.positions, 0)
                moves = positions - self._previous(positions, state.take(theirs.positions, 0))
                dimensions[own.positions] = rotate(back, moves) if self._in_tool_frame else moves

    def _add(self, dimensions: Array, state: Array) -> None:
        for own, theirs in self._pairs:
            turns, origin = own.read(dimensions), theirs.read(state, "the state's part")
            rotations = self._compose(origin, self._accumulated(turns) if self._stepwise else turns)
            own.write(dimensions, from_quaternions(rotations, own.form))
            if own.positions.size:
                moves = dimensions.take(own.positions, 0)
                moves = rotate(self._previous(rotations, origin), moves) if self._in_tool_frame else moves
                dimensions[own.positions] = state.take(theirs.positions, 0) + (
                    moves.cumsum(2) if self._stepwise else moves
                )

    def _compose(self, start: Array, turn: Array) -> Array:
        return multiply(start, turn) if self._in_tool_frame else multiply(turn, start)

    def _previous(self, steps: Array, state: Array) -> Array:
        return previous_steps(steps, state, axis=2) if self._stepwise else state

    def _accumulated(self, turns: Array) -> Array:
        """Each step's turn after all those before it. Doubling the reach takes six products for fifty steps."""
        reach = 1
        while reach < turns.shape[2]:
            turns[:, :, reach:] = self._compose(turns[:, :, :-reach], turns[:, :, reach:])
            reach *= 2
        return turns


def previous_steps(steps: Array, state: Array, axis: int) -> Array:
    """For each step the one before it, and for the first the state."""
    previous = np.roll(steps, 1, axis)
    previous.swapaxes(0, axis)[:1] = state.swapaxes(0, axis)
    return previous
