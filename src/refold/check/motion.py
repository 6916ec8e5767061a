"""What an episode's numbers show over time: gaps in its clock, idle ends, and actions that are only the state."""

from __future__ import annotations

import numpy as np

from refold.check.findings import Fix
from refold.check.pieces import Piece
from refold.check.roles import actions_of, is_clock, states_of
from refold.data.field import Field
from refold.data.schema import Schema
from refold.data.values import Array

_STILL = 0.002
"""Of the most that any dimension of the field moves in the episode."""


def a_while(schema: Schema, length: int) -> float:
    """The frames that a standstill must last: 8 and half a second, or less in a short episode."""
    return min(max(8, (schema.fps or 0) / 2), max(4, 0.4 * length))


def look_at_clock(schema: Schema, numbers: dict[str, Array], piece: Piece) -> None:
    for field in schema.values():
        if not is_clock(field) or field.key not in numbers or numbers[field.key].shape[1] != 1:
            continue
        times = numbers[field.key][:, 0]
        steps = np.diff(times)
        if not len(steps) or not np.isfinite(times).all():
            continue
        in_seconds = schema.fps and field.key == "timestamp"
        usual = 1 / schema.fps if schema.fps and in_seconds else float(np.median(steps))
        # A real clock jitters, and a float is coarse far from zero.
        slack = usual / 2 + (np.abs(times).max() * np.finfo(field.dtype).eps if "float" in field.dtype else 0)
        off = np.abs(steps - usual) > slack
        if usual > 0 and off.any() and (in_seconds or off.mean() <= 0.2):
            at = int(off.argmax())
            others = f" {off.sum():,} of its {len(steps):,} steps are off." if off.sum() > 1 else ""
            message = f"Time goes from {times[at]:.6g} to {times[at + 1]:.6g}, where a step is {usual:.4g}.{others}"
            piece.found("timestamp-gap", field, message, at + 1)
        elif in_seconds and (drifted := np.abs(times - times[0] - usual * np.arange(len(times))) > 2 * slack).any():
            message = f"The clock drifts by over a frame from the {schema.fps:g} fps that the dataset declares."
            piece.found("timestamp-gap", field, message, int(drifted.argmax()))


def moves_among(schema: Schema, piece: Piece, frames: list[int]) -> bool | None:
    """Whether the robot clearly moves in these frames. None if no field can tell."""
    lanes = [piece.numbers[f.key] for f in states_of(schema) or actions_of(schema) if f.key in piece.numbers]
    if not lanes:
        return None
    return any(np.ptp(own[frames], axis=0).max() > 0.1 * np.ptp(own, axis=0).max() for own in lanes)


def look_at_motion(schema: Schema, piece: Piece) -> None:
    def usable(fields: list[Field]) -> list[Field]:
        return [field for field in fields if field.key in piece.numbers and np.isfinite(piece.numbers[field.key]).all()]

    actions, states = usable(actions_of(schema)), usable(states_of(schema))
    if len(piece.origins) < 3 or not actions:
        return
    for action in actions:
        _look_for_copy(action, states, piece)
    _look_for_idle_end("idle-start", actions, states, schema, piece)
    _look_for_idle_end("idle-end", actions, states, schema, piece)


def _look_for_idle_end(code: str, actions: list[Field], states: list[Field], schema: Schema, piece: Piece) -> None:
    length, at_start = len(piece.origins), code == "idle-start"

    def from_that_end(fields: list[Field]) -> list[Array]:
        return [piece.numbers[field.key][:: 1 if at_start else -1] for field in fields]

    # A steady command that is not zero may be a steady speed, so then the state must be still too.
    is_zero = np.mean(np.concatenate([lanes[0] for lanes in from_that_end(actions)]) == 0) > 0.6
    watched = actions if is_zero else actions + states
    count = min(map(_still_frames, from_that_end(watched)))
    if count < a_while(schema, length) or (count == length and not at_start):
        return
    seconds = f" ({count / schema.fps:.1f} s)" if schema.fps else ""
    end = "first" if at_start else "last"
    message = f"The action does not change in the {end} {count:,} of {length:,} frames{seconds}."
    jitter = max(float(np.abs(lanes[:count] - lanes[0]).max()) for lanes in from_that_end(watched))
    piece.found(code, actions[0], message, 0 if at_start else length - count, _trim(watched, jitter))


def _trim(fields: list[Field], jitter: float) -> Fix:
    threshold = float(f"{1.1 * jitter:.2g}")
    fix = Fix.of({"trim": {"idle": [field.key for field in fields], "threshold": threshold}})
    return fix._replace(reach=(-len(fields), threshold))


def _still_frames(lanes: Array) -> int:
    """How many frames at the start are like the first."""
    ordered, spare = np.sort(lanes, axis=0), len(lanes) // 20  # One spike must not make all else look still.
    moved = np.abs(lanes - lanes[0]).max(axis=1) > _STILL * (ordered[-1 - spare] - ordered[spare]).max()
    return int(moved.argmax()) if moved.any() else len(lanes)


def _look_for_copy(action: Field, states: list[Field], piece: Piece) -> None:
    commands = piece.numbers[action.key]
    commands = commands[:, np.ptp(commands, axis=0) > 0]
    for state in states if commands.size else ():
        positions = piece.numbers[state.key]
        near = np.isclose(commands[len(commands) // 2, :, None], positions[len(commands) // 2], 1e-6, 1e-9)
        copied = {a for a, s in np.argwhere(near) if np.allclose(commands[:, a], positions[:, s], 1e-6, 1e-9)}
        # Flags and grippers have so few values that they agree by chance.
        if 2 * len(copied) > commands.shape[1] and any(len(np.unique(commands[:, a])) > 2 for a in copied):
            message = (
                f"{len(copied)} of its {commands.shape[1]} changing dimensions equal {state.key!r} in every frame, "
                "so a policy can learn to stand still. Record the commands, or take the next frame's state."
            )
            piece.found("action-copies-state", action, message)
            return
